"""The tables of agreement with outside results in docs/validation.md. JAXBQL_SHARED names the folder of cases."""

import harness
import other_laws
from outside import CASES

import jaxbql as bql


def agreement():
    for name, case in CASES.items():
        row = {"Case": name, "Reference": case.source, "Theirs": f"{case.value:.10g}"}
        if harness.SHARED is None or not (harness.SHARED / case.path).exists():
            yield row | {"Ours": "data missing"}
        else:
            ours = getattr(case.fit(harness.SHARED), case.measure)
            yield row | {"Ours": f"{ours:.4f}", "Difference": f"{ours - case.value:+.4f}"}


def laws():
    for law, model in other_laws.MODELS.items():
        package, call = ("survival", "`survreg`") if law == "weibull" else ("lme4", "`glmer`, 25 nodes")
        row = {"Law": law.capitalize(), "Reference": f"{package} {harness.version_of(package) or 'missing'}: {call}"}
        if theirs := harness.other_law(law, other_laws.study(law)):
            fit = bql.fit(model, other_laws.study(law))
            table = fit.table()
            row |= {
                "Their -2LL": f"{theirs[0]:.4f}",
                "Ours": f"{fit.minus2ll:.4f}",
                "Worst estimate": f"{((table.estimate - theirs[1:5]) / table.se).abs().max():.4f} SE",
                "Worst coefficient's SE": f"{abs(fit.se['b'] / theirs[5:] - 1).max():.2%}",
            }
        yield row


if __name__ == "__main__":
    harness.main("validation.md", [agreement, laws])
