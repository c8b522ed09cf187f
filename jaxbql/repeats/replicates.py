"""What is kept of each of many fits, and the table of them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from jaxbql.errors import ModelError
from jaxbql.fitting.outcome import Fit

INTERRUPTED = "Interrupted before it finished."
Entropy: TypeAlias = Any  # of a NumPy SeedSequence
MOST_FITS = 1_000_000
OUTCOME_COLUMNS = ("converged", "status", "minus2ll")


class Replicate(NamedTuple):
    """A fit's numbers, without its likelihood."""

    converged: bool
    status: str
    minus2ll: float
    params: dict[str, float]
    se: dict[str, float]

    @classmethod
    def of(cls, fit: Fit) -> "Replicate":
        return cls(
            fit.converged,
            " ".join(map(str, fit.problems)) or "Converged.",
            fit.minus2ll,
            fit.estimates,
            fit.standard_errors,
        )


def check_count(n: object) -> int:
    if not isinstance(n, int | np.integer) or not 1 <= n <= MOST_FITS:
        raise ModelError(f"n is {n!r}. Give a whole number of replicates from 1 to {MOST_FITS:,}.")
    return int(n)


def replicate_generator(seed: Entropy, replicate: int) -> np.random.Generator:
    """A stream of its own for each replicate, so that the result does not depend on how the work is split."""
    return np.random.default_rng([seed, replicate])


def replicate_table(outcomes: Sequence[Replicate | str], names: Sequence[str]) -> pd.DataFrame:
    """A row for each replicate, or for the reason that there is none."""
    rows = [
        {"converged": False, "status": outcome}
        if isinstance(outcome, str)
        else {name: getattr(outcome, name) for name in OUTCOME_COLUMNS} | outcome.params
        for outcome in outcomes
    ]
    return pd.DataFrame(rows, columns=[*OUTCOME_COLUMNS, *names])


def tally(table: pd.DataFrame) -> str:
    """How many replicates count, in words."""
    stopped = int((table["status"] == INTERRUPTED).sum())
    failed = int((~table["converged"]).sum()) - stopped
    words = [f"{table['converged'].sum()} of {len(table)} fits converged"]
    if failed:
        words.append(f"{failed} failed and are left out")
    if stopped:
        words.append(f"{stopped} were interrupted")
    return "; ".join(words) + "."
