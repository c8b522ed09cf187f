"""A second opinion on a fit's integrals."""

from functools import partial

import numpy as np
import pandas as pd

from jaxbql.fitting.outcome import Fit
from jaxbql.likelihood.marginal import Likelihood
from jaxbql.quadrature import refinement, rules
from jaxbql.quadrature.polish import exact_at
from jaxbql.report import parameter_plots
from jaxbql.report.result import Result

_RUNGS = 3
_OWN_DRAW = 1000  # makes the lattices independent of those that the fit used


class IntegrationCheck(Result):
    """`.table()` gives -2LL at the estimates under each rule; `.subjects` ranks the subjects by difficulty."""

    def __init__(self, fit: Fit) -> None:
        engine, scored, x = fit.likelihood.engine, fit.likelihood.scored, fit.x
        ladder, level = rules.ladder(engine.traits.d), np.zeros(len(scored), int)
        laplace = Likelihood.of(fit.likelihood.study, fit.method, rules.Laplace())
        values = {str(laplace.integration): np.asarray(laplace.per_subject(fit.params))[scored]}
        placement = refinement.redrawn(refinement.place_afresh(engine, scored, x), _OWN_DRAW)
        for step, rule in enumerate(ladder[:_RUNGS]):
            placement, results = refinement.track(engine, refinement.at_levels(placement, level + step), x)
            values[str(rule)] = results[:, 0]
        # The fit refines its hardest subjects, so the last rule must too, or it could be the rougher of the two.
        refined, exact = exact_at(engine, placement, x, fit.tolerance / 3)
        finer = ", more for hard subjects" if refined.check.level.max() >= _RUNGS or exact.points is not None else ""
        values[f"{ladder[_RUNGS]}{finer}"] = exact.values
        each = -2 * pd.DataFrame(values, pd.Index(fit.data.ids[scored], name="ID"))
        finest = each.iloc[:, -1]
        gaps = {"last_gap": each.iloc[:, -2] - finest, "laplace_error": each.iloc[:, 0] - finest}
        modes = np.bincount(placement.owner)
        self.subjects = pd.DataFrame({"minus2ll": finest, **gaps, "modes": modes}).sort_values(
            "last_gap", key=abs, ascending=False
        )

        totals = pd.concat([pd.Series({"as fitted": fit.minus2ll}), each.sum(skipna=False)])
        table = pd.DataFrame({"minus2ll": totals, "from_finest": totals - totals.iloc[-1]}).rename_axis("rule")
        off = abs(table["from_finest"].iloc[0])
        verdict = (
            f"The fitted -2LL is {off:.2g} from the finest rule's, "
            f"{'within' if off <= fit.tolerance else 'NOT within'} "
            f"the tolerance of {fit.tolerance:g}. Hardest subjects: ID {', '.join(map(str, self.subjects.index[:3]))}."
        )
        draw = partial(parameter_plots.bars, values=table["from_finest"].iloc[:-1], label="-2LL less the finest rule's")
        super().__init__("Integration check", table, verdict, draw)

    def summary(self) -> pd.DataFrame:
        return self._table.assign(minus2ll=self._table["minus2ll"].map("{:.3f}".format))


def integration_check(fit: Fit) -> IntegrationCheck:
    """-2LL at the estimates under coarser, finer and independent rules, and the subjects that are hardest."""
    return IntegrationCheck(fit)
