"""NONMEM runs by other people: each is converted and checked, and its exact objective is set beside NONMEM's."""

import time

import harness
import pandas as pd

import jaxbql as bql
from jaxbql.nonmem import approximations
from jaxbql.runtime import deadline

EXACT_SECONDS = 1800


def index():
    return pd.read_csv(harness.SHARED / "nonmem/index.csv", index_col="name")


def read(name, **options):
    entry, folder = index().loc[name], harness.SHARED / "nonmem" / name
    return bql.read_nonmem(folder / entry.stream, folder / entry.results, **options)


def exact(run):
    """The exact objective at NONMEM's estimates, with its stated error."""
    try:
        with deadline.until(time.monotonic() + EXACT_SECONDS):
            value, error = approximations.exact(bql.Likelihood(run.model, run.data))
    except deadline.OutOfTimeError:
        return f"over {EXACT_SECONDS} s"
    return "an integral fails" if pd.isna(value) else f"{value:.2f} ± {error:.2f}"


def nonmem():
    for name, entry in index().sort_values("required", ascending=False, kind="stable").iterrows():
        row = {"Run": name, "Routine": entry.advan.replace("PRED", "$PRED")}
        try:
            run = read(name)
        except bql.ModelError as error:
            yield row | {
                "Check": "refused: " + str(error).split(": ", 1)[1].split(" cannot be")[0].split(",")[0].split(". ")[0]
            }
            continue
        check = run.check()
        compared = [label.split(" (")[0] for label in check.table().index[3:]]
        yield row | {
            "Method": check.method,
            "NONMEM": f"{run.ofv:.3f}",
            "Ours": f"{check.ofv:.3f}",
            "Exact": exact(run),
            "Check": ("agrees: " if check.passed else "fails: ") + ", ".join(compared),
        }


if __name__ == "__main__":
    harness.main("validation.md", [nonmem])
