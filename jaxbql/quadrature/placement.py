"""`place`: find each subject's modes, and put a rule's nodes about them. No derivative passes through this."""

from collections.abc import Callable

import jax
import numpy as np

from jaxbql.quadrature import modes, rules, sites
from jaxbql.quadrature.frames import Frame
from jaxbql.quadrature.modes import MOST_MODES, Peak, Start
from jaxbql.quadrature.posterior import fit_frames
from jaxbql.quadrature.rules import Centring, QuasiMonteCarlo, Rule
from jaxbql.quadrature.sites import Placement
from jaxbql.quadrature.sums import Detail, Nodes, Sum
from jaxbql.quadrature.tasks import Subjects, search, weigh
from jaxbql.runtime.devices import in_parallel
from jaxbql.runtime.staging import AnyArray, choose, compact, is_traced, namespace, repeat, take, where_needed

# Tolerances of a search, as squared distances in posterior SDs: for a start, for a value, and for its differences.
ROUGHLY, CLOSELY, EXACTLY = 1e-4, 1e-10, 1e-13
MISFIT = 0.3  # nodes that are further than this from a posterior's moments are moved there
NEXT_SEED = 2**32
_MOST_PASSES = 4
_MOST_DRIFT = 3.0  # prior SDs by which a linear prediction may move the start of a search
_SCOUTING = QuasiMonteCarlo(1024)
_EXPLORED_AT_ONCE = 4096  # subjects, to bound the memory


def place(engine: Subjects, rule: Rule, x: AnyArray, subjects: AnyArray, live: AnyArray) -> Placement:
    """The nodes of `rule` for each of `subjects`, at its own row of x (n, p)."""
    d = engine.traits.d
    # In up to three dimensions a lattice's errors are too small to add up, and one shift serves every subject.
    keys = engine.keys[subjects] if d > rules.FEW_EFFECTS or engine.traits.uniforms else 0 * subjects
    placement = sites.on_prior(subjects, live, x, keys + _own_seed(rule), engine.traits.dimensions)
    if rules.centring(rule) is Centring.PRIOR:
        return placement
    placement = explore(engine, placement, x, CLOSELY if rules.centring(rule) is Centring.MODE else ROUGHLY)
    if rules.centring(rule) is Centring.MOMENTS:
        placement = settle(engine, rule, placement.with_rule(rules.pilot(rule, d)), x, placement.live)[0]
    return placement.with_rule(rule)


def compile_kernels(engine: Subjects, rule: Rule, subjects: np.ndarray, p: int) -> None:
    """Compile these subjects' search and sum side by side, where each would otherwise wait for its first use."""
    idle = sites.on_prior(subjects, subjects < 0, np.zeros((len(subjects), p)), 0 * subjects, engine.traits.dimensions)
    rows = idle.subjects, idle.live, idle.nodes.frame.anchor
    jobs: list[Callable[[], object]] = [lambda: follow(engine, *rows, idle.nodes.frame, ROUGHLY)]
    if rules.centring(rule) is not Centring.MODE:
        jobs.append(lambda: weigh(engine, rule, *rows, idle.nodes, Detail.FRAME))
    in_parallel(lambda job: job(), jobs)


def _own_seed(rule: Rule) -> int:
    """Below 2^52, since it crosses to the device as a float."""
    return rule.seed * 0x9E3779B97F4A7C15 % 2**64 >> 12 if isinstance(rule, QuasiMonteCarlo) else 0


def follow(engine: Subjects, subjects: AnyArray, live: AnyArray, x: AnyArray, frame: Frame, tolerance: float) -> Peak:
    """For each row, the mode at x that a search from the frame's centre reaches."""
    xp = namespace(x)
    move = (frame.drift * (x - frame.anchor)[:, None]).sum(2)
    move = move / xp.maximum(1, xp.abs(move).max(1, keepdims=True) / _MOST_DRIFT)
    unknown = xp.zeros_like(move), xp.zeros_like(frame.scale)
    return search(
        engine, subjects, live, x, Start(frame.centre + move, frame.scale, xp.full(len(x), tolerance), unknown)
    )


def explore(engine: Subjects, placement: Placement, x: AnyArray, tolerance: float) -> Placement:
    """From one site a subject, a site on every mode that searches from there and from far out find."""
    n, xp = len(x), namespace(x)
    if n > _EXPLORED_AT_ONCE and not is_traced(x):
        parts = np.array_split(np.arange(n), -(-n // _EXPLORED_AT_ONCE))
        return sites.join([explore(engine, placement.select(rows), x[rows], tolerance) for rows in parts])

    near = follow(engine, placement.subjects, placement.live, x, placement.nodes.frame, tolerance)
    far = _from_far(engine, placement, x, near, tolerance)
    several = placement.live & ~(
        xp.where(xp.isnan(far.log_mass), -np.inf, far.log_mass).max(1) < near.log_mass + modes.NEGLIGIBLE
    )
    alone = jax.tree.map(lambda field: xp.repeat(field[:, None], MOST_MODES, 1), (near, placement.nodes.rivals))
    alone = alone[0]._replace(log_mass=xp.where(np.arange(MOST_MODES) == 0, alone[0].log_mass, -np.inf)), alone[1]
    peaks, rivals = where_needed(several, _distinct, (near, far), alone)

    real = (peaks.log_mass > -np.inf) | (np.arange(MOST_MODES) == 0)
    live = (real & placement.live[:, None]).ravel()
    by_site = jax.tree.map(lambda field: field.reshape(n * MOST_MODES, *field.shape[2:]), (peaks, rivals))
    owner, (peaks, rivals), live = compact((xp.repeat(xp.arange(n), MOST_MODES), by_site, live), live)
    lattice, seed = take((placement.nodes.lattice, placement.nodes.seed), owner)
    nodes = Nodes(sites.on_peaks(x[owner], peaks), lattice, seed, rivals, real[owner, 1])
    return Placement(placement.subjects, owner, live, nodes)


def _from_far(engine: Subjects, placement: Placement, x: AnyArray, near: Peak, tolerance: float) -> Peak:
    """Searches (n, starts, ...) that give up when they head for the mode that is already known."""
    xp, (n, d), seeds = namespace(x), near.centre.shape, placement.nodes.seed
    starts = modes.far_starts(near.centre, engine.traits.families)
    if any(engine.traits.sharp):  # no gradient leads across a jump, so one more search starts where the mass is
        prior = sites.on_prior(placement.subjects, placement.live, x, seeds, placement.dimensions).with_rule(_SCOUTING)
        scouted = weigh(engine, _SCOUTING, prior.subjects, prior.live, x, prior.nodes, Detail.FRAME)
        starts = xp.concatenate([starts, scouted.mean[:, None]], axis=1)
    count = starts.shape[1]
    row = xp.repeat(xp.arange(n), count)
    whitener = xp.moveaxis(modes.whitener(xp.moveaxis(near.scale, 0, -1)), -1, 0)
    known = choose(xp.isnan(near.log_mass), (xp.zeros((n, d)), xp.zeros((n, d, d))), (near.centre, whitener))
    unit = xp.broadcast_to(np.eye(d), (len(row), d, d))
    start = Start(starts.reshape(-1, d), unit, xp.full(len(row), tolerance), take(known, row))
    peaks = search(engine, placement.subjects[row], placement.live[row], x[row], start)
    return jax.tree.map(lambda field: field.reshape(n, count, *field.shape[1:]), peaks)


def _distinct(live: AnyArray, near: Peak, far: Peak) -> tuple[Peak, AnyArray]:
    """The highest modes (n, MOST_MODES, ...) among all the searches, and what divides the mass among them."""
    xp = namespace(live)
    searches = jax.tree.map(lambda a, b: xp.moveaxis(xp.concatenate([a[:, None], b], 1), (0, 1), (-1, -2)), near, far)
    with np.errstate(invalid="ignore"):
        found = modes.distinct(searches, MOST_MODES)
        return jax.tree.map(lambda field: xp.moveaxis(field, (-1, -2), (0, 1)), (found, modes.rivalry(found)))


def settle(
    engine: Subjects, rule: Rule, placement: Placement, x: AnyArray, which: AnyArray
) -> tuple[Placement, AnyArray]:
    """Move the sites that `which` marks to the posterior moments that their nodes give at x, until they stay.

    Also returns which sites were still moving after the last pass.
    """

    def move(live: AnyArray, subjects: AnyArray, x: AnyArray, nodes: Nodes) -> tuple[Nodes, AnyArray]:
        total = weigh(engine, rule, subjects, live, x, nodes, Detail.FRAME)
        return moved(engine, nodes, x, total), total.misfit > MISFIT + total.noise

    def one_pass(state: tuple[Nodes, AnyArray]) -> tuple[Nodes, AnyArray]:
        nodes, moving = state
        return where_needed(moving, move, (placement.subjects[placement.owner], x[placement.owner], nodes), state)

    nodes, moving = repeat(one_pass, (placement.nodes, which), _MOST_PASSES)
    return placement._replace(nodes=nodes), moving


def moved(engine: Subjects, nodes: Nodes, x: AnyArray, total: Sum) -> Nodes:
    """The nodes in frames fitted to their sums at x, with a new shift: points that chose a frame are biased in it."""
    xp = namespace(total.log_mass)
    frame = fit_frames(engine.traits, xp.broadcast_to(x, nodes.frame.anchor.shape), total.moments)
    usable = xp.isfinite(total.log_mass + sum(field.reshape(len(field), -1).sum(1) for field in frame[1:]))
    return nodes._replace(frame=choose(usable, frame, nodes.frame), seed=nodes.seed + NEXT_SEED)
