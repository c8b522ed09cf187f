"""Integration rules. Each is a set of points and log weights on the standard-normal scale."""

import enum
import functools
import itertools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxbql.errors import ModelError
from jaxbql.quadrature import lattice
from jaxbql.quadrature.lattice import Dimensions, Lattice
from jaxbql.runtime.devices import in_use, on_cpu, resident
from jaxbql.runtime.staging import AnyArray

MOST_POINTS = 2**20
FINEST = 2**18  # points of the last rule that a default fit will try
FEW_EFFECTS = 3  # up to here, a small grid is nearly exact and a lattice converges fast
_UNIFORMS_ALONE = 2**14  # points, where no random effect absorbs what a run of censored records has in common
_LEAST_TILES = 8  # grids up to this size share one table shape, and so one compiled kernel


def _check_count(name: str, value: object, least: int, most: int) -> None:
    if not isinstance(value, int | np.integer) or isinstance(value, bool) or not least <= value <= most:
        raise ModelError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}.")


@dataclass(frozen=True)
class Laplace:
    """The normal approximation at each subject's highest mode, with the full Hessian."""

    def __str__(self) -> str:
        return "Laplace approximation"


@dataclass(frozen=True)
class GaussHermite:
    """A tensor grid with `nodes` points along each random effect.

    An adaptive grid sits on each subject's posterior: on its mode and curvature up to three nodes, and from four on
    its mean and covariance, which is far more accurate when censoring skews it.
    """

    nodes: int
    adaptive: bool = True

    def __post_init__(self) -> None:
        _check_count("GaussHermite's nodes", self.nodes, 1, 300)

    def __str__(self) -> str:
        return f"{'adaptive' if self.adaptive else 'plain'} Gauss-Hermite quadrature with {self.nodes} nodes"


@dataclass(frozen=True)
class QuasiMonteCarlo:
    """A lattice of up to `points` points on each subject's posterior moments, shifted at random by subject."""

    points: int
    seed: int = 0

    def __post_init__(self) -> None:
        _check_count("QuasiMonteCarlo's points", self.points, 8, MOST_POINTS)
        _check_count("QuasiMonteCarlo's seed", self.seed, 0, 2**63 - 1)

    def __str__(self) -> str:
        return f"adaptive quasi-Monte Carlo with {self.points:,} points"


class FixedNodes:
    """The given `points` (n, d), or (n,) for one random effect, on the standard-normal scale; `weights` add to one."""

    def __init__(self, points: ArrayLike, weights: ArrayLike) -> None:
        given, self.weights = np.array(points, dtype=float), np.array(weights, dtype=float)
        if self.weights.ndim != 1 or given.ndim not in (1, 2) or len(given) != len(self.weights):
            raise ModelError(f"FixedNodes needs n points and n weights, not {given.shape} and {self.weights.shape}.")
        self.points = given if given.ndim == 2 else given[:, None]
        if not (np.isfinite(given).all() and (self.weights >= 0).all() and abs(self.weights.sum() - 1) < 1e-6):
            raise ModelError(
                f"FixedNodes needs finite points and non-negative weights that add to 1, not {self.weights.sum():g}. "
                "Divide the weights by their sum."
            )

    def __str__(self) -> str:
        return f"{len(self.weights)} fixed nodes"


@dataclass(frozen=True)
class Icosahedral:
    """For three effects, 45 nodes that are exact to degree 9, as Gauss-Hermite's grid of 125 is.

    They are the centre and the corners of two icosahedra and a dodecahedron, whose radii and weights solve the
    equations for the normal distribution's moments.
    """

    def nodes(self) -> tuple[np.ndarray, np.ndarray]:
        """Points (3, 45) and weights."""
        golden = (1 + 5**0.5) / 2

        def corners(*seeds: tuple[float, float, float]) -> np.ndarray:
            signed = [np.multiply(seed, signs) for seed in seeds for signs in itertools.product((1, -1), repeat=3)]
            points = np.unique([np.roll(point, turn) + 0.0 for point in signed for turn in range(3)], axis=0)
            return points / np.linalg.norm(points, axis=1, keepdims=True)

        twelve, twenty = corners((0, 1, golden)), corners((1, 1, 1), (0, golden, 1 / golden))
        points = np.vstack([np.zeros((1, 3)), 3**0.5 * twelve, 15**0.5 * twelve, 3 * twenty])
        return points.T, np.repeat([28 / 135, 25 / 432, 1 / 2160, 1 / 216], [1, 12, 12, 20])

    def __str__(self) -> str:
        return "adaptive Gaussian cubature with 45 nodes"


Rule = Laplace | GaussHermite | QuasiMonteCarlo | FixedNodes | Icosahedral


class Centring(enum.Enum):
    """Where a rule's nodes go."""

    PRIOR = enum.auto()
    MODE = enum.auto()  # on each mode and the curvature there
    MOMENTS = enum.auto()  # on the posterior's mean and covariance, which a first pass about the mode gives


class Grid(NamedTuple):
    """A rule's nodes as kernels take them."""

    table: AnyArray  # (tiles, d + 1, tile size): d coordinates, then the log of weight / standard normal kernel
    tiles: AnyArray  # how many are in use
    adaptive: AnyArray


def resolve(rule: Rule | None, d: int, uniforms: int = 0) -> Rule:
    """The rule to use for d random effects and these further dimensions: the one given, checked, or an accurate one."""
    if rule is not None and not isinstance(rule, Rule):
        raise ModelError(
            f"integration= is {rule!r}. Give GaussHermite(nodes), Laplace(), QuasiMonteCarlo(points) or "
            "FixedNodes(...)."
        )
    if d == 0:
        return resolve(rule or QuasiMonteCarlo(_UNIFORMS_ALONE), 1) if uniforms else GaussHermite(1, adaptive=False)
    if rule is None and uniforms:
        d = max(d, FEW_EFFECTS)
    if rule is None:
        # A grid of the same size can be a hundred times further off when the posterior has an edge or a curved arm.
        return QuasiMonteCarlo({1: 256, 2: 1024, 3: 2048}.get(d, 4096 if d < 7 else 16384))
    if isinstance(rule, GaussHermite) and size(rule, d) > MOST_POINTS:
        raise ModelError(
            f"{rule} for {d} random effects is a grid of {size(rule, d):,} points a subject, over the limit of "
            f"{MOST_POINTS:,}. Use fewer nodes, QuasiMonteCarlo(4096), or leave integration= out."
        )
    if isinstance(rule, FixedNodes) and (rule.points.shape[1] != d or len(rule.points) > MOST_POINTS):
        raise ModelError(
            f"FixedNodes has points of shape {rule.points.shape}. Give at most {MOST_POINTS:,} rows and one column "
            f"for each of the {d} random effects."
        )
    return Laplace() if rule == GaussHermite(1) else rule


def _for_moments(d: int) -> int:
    """The fewest points that measure a posterior's covariance, which has about d^2 / 2 entries."""
    return max(256, 1 << (2 * d**2).bit_length())


@functools.cache
def ladder(d: int) -> tuple[Rule, ...]:
    """Ever finer rules for the default fit: a Gaussian grid where one is small, then lattices.

    Grids of neighbouring orders can agree by accident, so each rule is checked against an unrelated one.
    """
    small: list[Rule] = [GaussHermite(32), GaussHermite(11), Icosahedral()]
    sizes = [{1: 128, 2: 512, 3: 512}.get(d, _for_moments(d)) * 4**k for k in range(10)]
    return (*small[d - 1 : d], *(QuasiMonteCarlo(points) for points in sizes if points <= FINEST))


def size(rule: Rule, d: int) -> int:
    if isinstance(rule, GaussHermite):
        return int(rule.nodes) ** d
    if isinstance(rule, FixedNodes):
        return len(rule.weights)
    if isinstance(rule, Icosahedral):
        return 45
    return rule.points if isinstance(rule, QuasiMonteCarlo) else 1


def centring(rule: Rule) -> Centring:
    if isinstance(rule, FixedNodes) or (isinstance(rule, GaussHermite) and not rule.adaptive):
        return Centring.PRIOR
    if isinstance(rule, Laplace) or (isinstance(rule, GaussHermite) and rule.nodes < 4):
        return Centring.MODE
    return Centring.MOMENTS


def pilot(rule: Rule, d: int) -> Rule:
    """The rule that finds the moments on which `rule` is placed."""
    if isinstance(rule, QuasiMonteCarlo):
        return QuasiMonteCarlo(max(rule.points // 8, min(rule.points, _for_moments(d))))
    return rule


def for_curvature(rule: Rule, d: int) -> Rule:
    """The rule for a Hessian, which takes a sum for each parameter. The large default lattices give it a quarter."""
    if isinstance(rule, QuasiMonteCarlo) and d >= 3 and rule == resolve(None, d):
        return QuasiMonteCarlo(rule.points // 4)
    return rule


def tile_size(d: int) -> int:
    """Nodes that are evaluated together."""
    return {1: 32, 3: 64}.get(d, 128)


def lattice_of(rule: Rule, dimensions: Dimensions) -> Lattice:
    if isinstance(rule, QuasiMonteCarlo):
        return lattice.construct(rule.points, *dimensions)
    return Lattice(np.int64(0), np.zeros(sum(dimensions)), np.float64(0), np.float64(1))


def _gridded(rule: Rule, d: int) -> Rule:
    """Lattices and Laplace's approximation have no grid. They get the ladder's, whose kernels they then share."""
    return ladder(d)[0] if isinstance(rule, QuasiMonteCarlo | Laplace) else rule


def grid_of(rule: Rule, d: int, *, snug: bool = False) -> Grid:
    """With `snug`, a small grid has a tile to fit it. That needs its own kernel, in which lattices run slower
    on a CPU.
    """
    gridded, tile = _gridded(rule, d), tile_size(d)
    if size(gridded, d) == 1 and centring(gridded) is Centring.PRIOR:
        tile = 1
    elif snug or not on_cpu():
        tile = min(tile, -(-size(gridded, d) // 8) * 8)
    return _tabulate(gridded, d, tile, in_use())


def grid_size(rule: Rule, d: int) -> int:
    return size(_gridded(rule, d), d)


@functools.lru_cache(32)
def _tabulate(rule: Rule, d: int, tile: int, devices: Hashable) -> Grid:
    if isinstance(rule, FixedNodes):
        points, weights = rule.points.T, rule.weights
    elif isinstance(rule, Icosahedral):
        points, weights = rule.nodes()
    else:
        line, line_weights = np.polynomial.hermite_e.hermegauss(rule.nodes if isinstance(rule, GaussHermite) else 1)
        index = np.indices((len(line),) * d).reshape(d, -1) if len(line) > 1 else np.zeros((d, 1), int)
        points, weights = line[index], (line_weights / line_weights.sum())[index].prod(0)
    with np.errstate(divide="ignore"):
        log_weights = np.log(weights) + (points**2).sum(0) / 2
    adaptive = centring(rule) is not Centring.PRIOR
    tiles = -(-len(weights) // tile)
    table = np.zeros((d + 1, max(tiles, _LEAST_TILES) * tile))
    table[d] = -np.inf  # the padding has no weight
    table[:, : len(weights)] = [*points, log_weights]
    table = np.ascontiguousarray(table.reshape(d + 1, -1, tile).swapaxes(0, 1))
    return resident(Grid(table, np.int64(tiles), np.bool_(adaptive)))
