"""A placement: the nodes about every mode of every subject, as plain arrays with rows first."""

from typing import NamedTuple

import jax
import numpy as np

from jaxbql.quadrature.frames import Frame
from jaxbql.quadrature.lattice import Dimensions, Lattice
from jaxbql.quadrature.modes import MOST_MODES, Peak
from jaxbql.quadrature.rules import Rule, lattice_of
from jaxbql.quadrature.sums import Nodes
from jaxbql.runtime.staging import AnyArray, Tree, group_maxima, group_sums, namespace, put, stack, take


class Anchor(NamedTuple):
    """By subject, what was measured at the parameters for which its nodes were placed."""

    x: AnyArray  # (n, p)
    value: AnyArray  # the log integral there
    misfit: AnyArray  # of its nodes there, which is their noise
    gap: AnyArray  # how far a finer rule's value lay above that of the subject's nodes
    slope: AnyArray  # (n, p): the same for the score
    reach: AnyArray  # (n, p): how far each parameter may move while that correction holds
    finer: Lattice  # that finer rule, for the same frames further away
    spare: Lattice  # for fresh frames, where the parameters are too far from x for these


class Placement(NamedTuple):
    """A site is one mode of one subject. A subject's sites are adjacent, its highest mode first."""

    subjects: AnyArray  # (n,): which of the engine's
    owner: AnyArray  # (sites,): each site's place in `subjects`
    live: AnyArray  # (sites,): False on padding, which exists only while JAX is tracing
    nodes: Nodes  # by site
    anchor: Anchor | None = None  # None for nodes that are used only where they were placed

    @property
    def first(self) -> np.ndarray:
        """(n,): each subject's first site."""
        return np.searchsorted(self.owner, np.arange(len(self.subjects)))

    @property
    def centres(self) -> np.ndarray:
        return self.nodes.frame.centre[self.first]

    @property
    def dimensions(self) -> Dimensions:
        d = self.nodes.frame.centre.shape[1]
        return Dimensions(d, self.nodes.lattice.generator.shape[1] - d)

    def first_sites(self) -> "Placement":
        """One site a subject, with no anchor."""
        nodes = take(self.nodes, self.first)._replace(shared=np.zeros(len(self.subjects), bool))
        return Placement(self.subjects, np.arange(len(self.subjects)), self.live[self.first], nodes)

    def with_nodes(self, **fields: Tree) -> "Placement":
        return self._replace(nodes=self.nodes._replace(**fields))

    def with_rule(self, rule: Rule) -> "Placement":
        return self.with_nodes(lattice=lattices(rule, self.nodes.frame.centre, self.dimensions))

    def select(self, rows: np.ndarray) -> "Placement":
        """The placement of the subjects at these ascending places."""
        if len(rows) == len(self.subjects):
            return self
        sites = np.flatnonzero(np.isin(self.owner, rows))
        owner = np.searchsorted(rows, self.owner[sites])
        return Placement(self.subjects[rows], owner, self.live[sites], take(self.nodes, sites), take(self.anchor, rows))

    def with_part(self, rows: np.ndarray, part: "Placement") -> "Placement":
        """A copy in which `part`, a selection of these places with the same sites, has its own nodes."""
        return self._replace(nodes=put(self.nodes, np.flatnonzero(np.isin(self.owner, rows)), part.nodes))

    def totals(self, log_mass: AnyArray, score: AnyArray) -> tuple[AnyArray, AnyArray]:
        """Each subject's log integral and score, from those of its sites. The score may be None."""
        xp, count = namespace(log_mass), len(self.subjects)
        if len(self.owner) == count:
            return log_mass, score
        log_mass = xp.where(self.live, log_mass, -np.inf)
        top = group_maxima(xp.maximum(log_mass, -np.finfo(float).max), self.owner, count)
        with np.errstate(invalid="ignore", divide="ignore"):
            mass = xp.exp(log_mass - top[self.owner])
            total = group_sums(mass, self.owner, count)
            if score is not None:
                weighted = xp.where(mass[:, None] == 0, 0.0, mass[:, None] * score)
                score = group_sums(weighted, self.owner, count) / total[:, None]
            return top + xp.log(total), score


def join(parts: list[Placement]) -> Placement:
    """The subjects of all the parts in turn."""
    starts = np.cumsum([0] + [len(part.subjects) for part in parts])
    return stack([part._replace(owner=part.owner + start) for part, start in zip(parts, starts, strict=False)])


def lattices(rule: Rule, rows: AnyArray, dimensions: Dimensions) -> Lattice:
    """The rule's lattice, once for each of `rows`."""
    broadcast = namespace(rows).broadcast_to
    return jax.tree.map(lambda field: broadcast(field, (len(rows), *field.shape)), lattice_of(rule, dimensions))


def on_prior(subjects: AnyArray, live: AnyArray, x: AnyArray, seeds: AnyArray, dimensions: Dimensions) -> Placement:
    """One site a subject, whose nodes lie on the prior whatever the parameters."""
    xp, (n, p), d = namespace(x), x.shape, dimensions.effects

    def repeated(value: np.ndarray) -> AnyArray:
        return xp.broadcast_to(value, (n, *value.shape))

    still = repeated(np.zeros((d, p)))
    frame = Frame(x, xp.zeros((n, d)), repeated(np.eye(d)), repeated(np.zeros((d, d))), still, still)
    grid = Lattice(xp.zeros(n, int), xp.zeros((n, sum(dimensions))), xp.zeros(n), xp.ones(n))
    rivals = repeated(np.zeros((MOST_MODES, d + 1, d + 1)))
    return Placement(subjects, xp.arange(n), live, Nodes(frame, grid, seeds, rivals, xp.zeros(n, bool)))


def on_peaks(x: AnyArray, peak: Peak) -> Frame:
    """Frames on modes found at x, which follow them to first order. They are NaN where the search failed."""
    xp = namespace(x)
    centre = xp.where(xp.isnan(peak.log_mass)[:, None], np.nan, peak.centre)
    return Frame(x, centre, peak.scale, xp.zeros_like(peak.scale), peak.drift, xp.zeros_like(peak.drift))
