"""The model's parameters and random effects: which there are, what they are called, and their values."""

import keyword
import re
from collections import Counter
from collections.abc import Container, Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components

from jaxbql.modeling.parameters import Real
from jaxbql.nonmem.declarations import Block, Declarations, Estimates
from jaxbql.nonmem.expressions import Expression, Leaf, keys, parts, variables

_LONGEST_NAME = 24
_INSIDE = 1e-6  # how far a value that has rounded to its bound is moved from it, as a share of its size
_NUMBERING = re.compile(r"^[\s;]*(?:(?:THETA|TH)?\s*\(?[0-9]+\)?[\s.:-]*)?", re.IGNORECASE)


class Parameter(NamedTuple):
    name: str
    label: str  # NONMEM's, as in THETA(4)
    comment: str
    declared: Real


class Effects(NamedTuple):
    """One `Block`, or a single effect."""

    names: list[str]
    numbers: list[int]  # of its ETAs; under SAME, those of the first occasion
    block: Block
    covariance: np.ndarray
    per: str | None  # the column of occasions
    comment: str

    @property
    def correlation(self) -> np.ndarray:
        """Moved just inside, if rounding has left it on the edge of being singular or beyond."""
        sd = np.sqrt(np.diag(self.covariance))
        matrix = self.covariance / np.outer(sd, sd)
        shortfall = max(_INSIDE - np.linalg.eigvalsh(matrix)[0], 0)
        return (matrix + shortfall * np.eye(len(sd))) / (1 + shortfall)

    def pairs(self) -> Iterator[tuple[int, int, str]]:
        for i, j in combinations(range(len(self.names)), 2):
            yield i, j, f"corr({self.names[i]},{self.names[j]})"


def free_name(name: str, taken: Container[str]) -> str:
    return next(each for k in range(1, 100_000) if (each := name if k == 1 else f"{name}_{k}") not in taken)


def checked_name(text: str) -> str | None:
    """A Python name from the first words of a label or comment, if they make one."""
    text = re.sub(r"(?i)\b(LN|LOG)\((\w+)\)", r"\1 \2", _NUMBERING.sub("", text))
    words = re.findall(r"[A-Za-z0-9_]+", re.split(r"[(;,:=<>]| - ", text)[0])
    name = "_".join(words)
    fits = name[:1].isalpha() and len(words) <= 3 and len(name) <= _LONGEST_NAME
    return name if fits and not keyword.iskeyword(name) else None


def named_parameters(declared: Declarations, values: Estimates, roots: list[Expression]) -> dict[Leaf, Parameter]:
    """The THETAs and the parts of SIGMA that the roots read. A THETA is named by its comment, or by its variable."""
    aliases = {v.value: v.name for v in variables(roots)[::-1] if not v.name.startswith("MU_")}
    proposed = {k: checked_name(theta.label or theta.comment) for k, theta in enumerate(declared.thetas, 1)}
    counts = Counter(proposed.values())
    found: dict[Leaf, Parameter] = {}

    def add(leaf: Leaf, name: str, label: str, comment: str, parameter: Real) -> None:
        found[leaf] = Parameter(free_name(name, [each.name for each in found.values()]), label, comment, parameter)

    for k in keys("theta", *roots):
        theta, leaf, own = declared.thetas[k - 1], Leaf("theta", k), proposed[k]
        name = own if own and counts[own] == 1 else checked_name(aliases.get(leaf, "")) or f"THETA{k}"
        value = _inside(values.theta[k - 1], theta.lower, theta.upper, theta.fixed)
        add(leaf, name, f"THETA({k})", theta.comment, value)
    sd = np.sqrt(np.diag(values.sigma))
    for k in keys("sd", *roots):
        value = _inside(sd[k - 1], 0, np.inf, declared.sigma.place(k)[0].fixed)
        add(Leaf("sd", k), f"sd_EPS{k}", f"sqrt SIGMA({k},{k})", declared.sigma.comments.get(k, ""), value)
    for i, j in keys("corr", *roots):
        value = _inside(values.sigma[i - 1, j - 1] / (sd[i - 1] * sd[j - 1]), -1, 1, declared.sigma.place(i)[0].fixed)
        add(Leaf("corr", (i, j)), f"corr_EPS{i}_EPS{j}", f"corr SIGMA({j},{i})", "", value)
    return found


def _inside(value: float, lower: float, upper: float, fixed: bool) -> Real:
    margin = 0 if fixed else _INSIDE * min(abs(value) or 1, upper - lower)
    return Real(np.clip(value, lower + margin, upper - margin), lower, upper, fixed=fixed)


def named_effects(
    declared: Declarations, omega: np.ndarray, roots: list[Expression], per: dict[int, str]
) -> list[Effects]:
    """The ETAs that the roots read, each named after the variable that first does. `per` is by a block's first ETA."""
    names = {k: checked_name(label) for label, k in declared.omega.labels.items()}
    for variable in variables(roots):
        for part in parts(variable.value):
            if isinstance(part, Leaf) and part.kind == "eta" and part.key not in names:
                name = checked_name(variable.name)
                varying = name in names.values() and declared.omega.place(part.key)[0].starts[0] in per
                names[part.key] = f"{name}_IOV" if varying else None if name in names.values() else name

    used, found = keys("eta", *roots), []
    taken: list[str] = []
    for block in declared.omega.blocks:
        numbers = np.array([k for k in used if 0 <= k - block.starts[0] < block.size], int)
        # NONMEM holds a covariance at zero if it starts there.
        _, groups = connected_components(declared.omega.values[np.ix_(numbers - 1, numbers - 1)] != 0)
        for group in dict.fromkeys(groups):
            own = numbers[groups == group]
            for k in own:
                taken.append(free_name(names.get(k) or f"ETA{k}", taken))
            covariance = omega[np.ix_(own - 1, own - 1)]
            covariance = np.where(np.eye(len(own)) * (covariance <= 0), _INSIDE**2, covariance)
            comment = declared.omega.comments.get(own[0], "") if len(own) == 1 else ""
            found.append(
                Effects(taken[-len(own) :], own.tolist(), block, covariance, per.get(block.starts[0]), comment)
            )
    return found
