"""The steps of `jaxbql audit` after the check: the exact fit beside NONMEM's, and what became of the BQL records."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from jaxbql.data.cells import count
from jaxbql.fitting.outcome import Fit
from jaxbql.likelihood.prediction import Predicted, kernel_vector
from jaxbql.likelihood.study import Study
from jaxbql.nonmem.restoring import AS_MEASURED
from jaxbql.nonmem.run import Run
from jaxbql.report import parameter_plots
from jaxbql.report.result import Result, as_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LISTED_LINES = 12
_SAME = 1e-5  # as a share: further records move an ODE solver's steps
_NOTABLE = 0.5  # standard errors


def omission_is_the_run(run: Run, restored: Run) -> bool:
    """Whether omitting the restored run's BQL records gives the run's own likelihood, so that one fit serves both.

    It does not if the run scored any of them, or if a further row changes the covariates between two others.
    """
    if run.data.rows.cens.any() or restored.data.counts.quantified != run.data.counts.quantified:
        return False

    def laws(each: Run) -> np.ndarray:
        study = Study(each.model, each.data)
        u = np.ones((each.data.n_subjects, max(study.effects, 1)))
        predicted = Predicted(study, kernel_vector(each.model, None), u)
        return np.array([predicted.value, predicted.scale])[:, ~np.isnan(each.data.rows.dv)]

    return bool(np.allclose(laws(run), laws(restored), rtol=_SAME, atol=0, equal_nan=True))


def beside_nonmem(run: Run, fit: Fit, restored: Run) -> Result:
    """The exact fit to the run's own records beside NONMEM's. Its verdict goes on to say which were put back."""
    free, theirs = fit.model.space.free, run.model.init
    table = pd.DataFrame(
        {
            "label": [run.labels[name] for name in free],
            "nonmem": [theirs[name] for name in free],
            "exact": [fit.estimates[name] for name in free],
            "se": [fit.standard_errors[name] for name in free],
        },
        pd.Index(free, name="parameter"),
    )
    table["difference_se"] = ((table["exact"] - table["nonmem"]) / table["se"]).round(2)
    shifts = table["difference_se"]
    moved = shifts[shifts.abs() >= _NOTABLE].sort_values(key=abs, ascending=False)
    words = [fit.verdict]
    if run.params is None:
        table = table.rename(columns={"nonmem": "initial"})
    if not fit.converged:
        table = table.rename(columns={"exact": "unconverged"})
    else:
        against = "" if run.ofv is None else f", against NONMEM's {run.ofv:.1f}"
        words.append(f"The exact objective function is {fit.ofv:.1f}{against}.")
        if run.params is not None and len(moved):
            words.append(f"It moves {', '.join(f'{name} ({shift:+.1f} SE)' for name, shift in moved.items())}.")
        elif run.params is not None and shifts.notna().any():
            words.append("No estimate with a standard error moves by half of it.")

    def draw(figure: "Figure") -> None:
        other = "the initial value" if run.params is None else "NONMEM's"
        parameter_plots.bars(figure, shifts, f"estimate less {other}, in standard errors")

    return Result(
        "The exact fit to the run's own records", table, f"{' '.join(words)}\n\n{_rows_put_back(restored)}", draw
    )


def _rows_put_back(restored: Run) -> str:
    """In words, with the first lines of each kind."""
    assert restored.put_back is not None
    sentences = []
    for reason, rows in restored.put_back.groupby("reason", sort=False):
        samples, lines = rows["limit"].dropna(), ", ".join(map(str, rows.index[:_LISTED_LINES]))
        limits = " to ".join(dict.fromkeys(f"{limit:g}" for limit in (samples.min(), samples.max())))
        what = count(len(samples), "BQL record") + (f", below {limits}," if len(samples) else "")
        what += f" and {count(len(rows) - len(samples), 'other row')}" * (len(rows) > len(samples))
        done = (
            f"Censored {what} that the run had {reason}"
            if reason == AS_MEASURED
            else f"Put back {what} that {reason} had removed"
        )
        sentences.append(f"{done}: {restored.data.source} lines {lines}{' and more' * (len(rows) > _LISTED_LINES)}.")
    if sentences:
        return "\n".join(sentences)
    if below := restored.data.counts.below:
        return f"The run scores its {count(below, 'BQL record')} as censored, and leaves none out."
    return (
        f"No BQL record was found in {restored.data.source}. If it has some, name their flag with --read blq=COLUMN, "
        "or give the limit with --read lloq=."
    )


def with_labels(run: Run, impact: Result | str) -> str:
    """The printout of a result by parameter, with NONMEM's name for each."""
    if isinstance(impact, str):
        return impact
    table = impact.summary().copy()
    table.insert(0, "label", table.index.map(run.labels))
    return f"{impact.title}\n\n{as_text(table)}\n\n{impact.verdict}"
