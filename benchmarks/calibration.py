"""The long simulations in docs/validation.md, and predicted against refitted omission shifts."""

import itertools

import features
import harness
import jax.numpy as jnp
import numpy as np
import pandas as pd
from outside import CASES, oral1, oral2
from studies import TRUTH, simulated, workload

import jaxbql as bql

FORTY_PERCENT = 0.85  # the limit that censors about 40% of the oral1 design


def omission():
    cases = {"UTI": (CASES["UTI, left"].model, CASES["UTI, left"].data(harness.SHARED))} if harness.SHARED else {}
    for name, (model, data) in (
        cases | {name: workload(name) for name in ("oral1_100", "oral1_1000", "oral1_10000", "oral2_100", "oral2_1000")}
    ).items():
        fit, refit = bql.fit(model, data), bql.fit(model, data, "m4-omit")
        table = bql.omission_impact(fit).table()
        true = np.array([(refit.params[key] - fit.params[key]) / fit.se[key] for key in table.index])
        middling, large, k = (abs(true) > 0.2) & (abs(true) <= 1), abs(true) > 1, abs(true).argmax()
        row = {"Data": name, "Largest shift": table.index[k], "Refitted": f"{true[k]:+.2f}"}
        for label, column in (("Predicted", "shift_se"), ("One step", "one_step_se")):
            ratio = table[column].to_numpy() / true
            worst = f"{abs(ratio[middling] - 1).max():.0%} of {middling.sum()}" if middling.any() else "none"
            row |= {label: f"{table[column].iloc[k]:+.2f}", f"{label}: worst miss, 0.2 to 1 SE": worst}
            row |= {f"{label}: signs right, over 1 SE": f"{(ratio[large] > 0).sum()} of {large.sum()}"}
        yield row


def study():
    result = bql.simulation_study(oral1, workload("oral1_100")[1], 500, params=TRUTH[oral1], seed=1)
    table, good = result.table(), result.replicates.groupby(level="method").converged.sum()
    for name in oral1.init:
        row = {"Parameter": name}
        for method, label in (("m3", "M3"), ("m4-omit", "Omission"), ("m5", "LLOQ/2")):
            cell = table.loc[(method, name)]
            row |= {
                f"{label} bias ({good[method]} fits)": f"{cell['bias%']:+.1f}%",
                f"{label} coverage": f"{cell['coverage%']:.1f}%",
            }
        yield row


def serial():
    model, design = features.serial(), features.serial_design(100)
    studies = [bql.simulate(model, design, features.SERIAL_TRUTH, seed=k) for k in range(300)]
    columns = {}
    for label, fitted in (("Modelled", model), ("Ignored", oral1)):
        tables = pd.concat([fit.table() for fit in bql.fit_many(fitted, studies) if fit.converged])
        true = tables.index.map(features.SERIAL_TRUTH).to_numpy(float)
        bias, covered = tables.estimate / true - 1, ((tables.lower <= true) & (true <= tables.upper))[tables.se.notna()]
        count = len(tables) // len(fitted.parameters)
        columns[f"{label}: bias ({count} fits)"] = bias.groupby(level=0).mean().map("{:+.1%}".format)
        columns[f"{label}: coverage"] = covered.groupby(level=0).mean().map("{:.1%}".format)
    yield from pd.DataFrame(columns).reindex(list(model.init)).rename_axis("Parameter").reset_index().to_dict("records")


def serial_npde():
    model = features.serial()
    studies = [bql.simulate(model, features.serial_design(1000), features.SERIAL_TRUTH, seed=k) for k in range(4)]
    for label, fitted in (("The true one", model.fix(features.SERIAL_TRUTH)), ("Fitted without `Serial`", oral1)):
        tables = [bql.npde(bql.fit(fitted, data), seed).table() for seed, data in enumerate(studies)]
        table = pd.concat([each.assign(before=each.groupby("ID").NPDE.shift()) for each in tables], ignore_index=True)
        yield {
            "Model": label,
            "NPDE mean (SE 0.005)": f"{table.NPDE.mean():+.3f}",
            "Variance (SE 0.006)": f"{table.NPDE.var():.3f}",
            "Correlation at lag 1 (SE 0.005)": f"{table.NPDE.corr(table.before):+.3f}",
        }


def checks():
    data = simulated(oral1, 5000, lloq=FORTY_PERCENT)
    share = f"{data.counts.below / 50_000:.0%} BQL"
    for method in ("m3", "m4-omit"):
        scores = np.array(list(bql.Likelihood(oral1, data, method).scores(TRUTH[oral1]).values()))
        z = scores.mean(1) / scores.std(1) * 5000**0.5
        yield {
            "Check": f"Mean {method} score in SEs, 8 parameters, 5,000 subjects, {share}",
            "Result": f"{z.min():+.1f} to {z.max():+.1f}",
        }
    errors = bql.npde(bql.fit(oral1.fix(TRUTH[oral1]), data)).table().NPDE
    yield {
        "Check": "NPDE mean (SE 0.004) and variance (SE 0.006), the same data",
        "Result": f"{errors.mean():+.3f}, {errors.var():.3f}",
    }

    held = oral1.with_init(TRUTH[oral1]).fix("ka")
    fits = bql.fit_many(held, [simulated(oral1, 100, lloq=FORTY_PERCENT, seed=k) for k in range(500)])
    p = np.array([bql.score_test(fit, "ka").p_value for fit in fits if fit.converged])
    yield {
        "Check": f"Score test of the true ka: rejections at 5% (SE 1%), {len(p):,} studies of 100",
        "Result": f"{(p < 0.05).mean():.1%}",
    }

    data = bql.read_data(workload("oral2_100")[1])
    for label, model in (("one compartment (wrong)", oral1), ("two compartments (right)", oral2)):
        fit = bql.fit(model, data)
        p, outside = bql.npde(fit).summary().filter(like="p_").min().min(), bql.vpc(fit).table().outside.mean()
        yield {
            "Check": f"oral2_100 fitted with {label}: smallest NPDE p-value; VPC points outside",
            "Result": f"{p:.2g}; {outside:.0%}",
        }


SLOPES = ["a", "b", "c", "d"]


@bql.model(
    theta=dict(level=bql.Positive(2), k=bql.Positive(0.1), sd=bql.Positive(0.1), **dict.fromkeys(SLOPES, bql.Real(0))),
    eta=bql.Diagonal(sd=dict(level=0.3)),
)
def decay(theta, eta, subject):
    shift = sum(theta[name] * subject[name] for name in SLOPES)
    return bql.LogNormal(theta.level * jnp.exp(shift + eta.level - theta.k * subject.time), sd=theta.sd)


def decay_study(subjects, lloq, effect, generator):
    times, covariates = np.array([0.5, 1, 2, 4, 8, 12]), generator.normal(size=(subjects, len(SLOPES)))
    level = effect * covariates[:, :1] + generator.normal(0, 0.3, (subjects, 1))
    values = 2 * np.exp(level - 0.1 * times + generator.normal(0, 0.1, (subjects, len(times))))
    frame = pd.DataFrame(covariates, columns=SLOPES).assign(ID=range(subjects)).loc[np.repeat(range(subjects), 6)]
    return bql.read_data(frame.assign(TIME=np.tile(times, subjects), DV=values.ravel()), lloq=lloq)


def rejections(studies):
    """The shares of `studies` in which the score and likelihood-ratio tests reject: for one slope, then for all."""
    nested = (bql.fit_many(decay.fix(held), studies, covariance=None) for held in (SLOPES, SLOPES[1:], []))
    p = []
    for seed, (none, one, every) in enumerate(zip(*nested, strict=True)):
        if none.converged and one.converged and every.converged:
            score = bql.score_test(none, SLOPES, seed).table().p_value
            ratio = [bql.likelihood_ratio_test(none, larger).p_value for larger in (one, every)]
            p.append([score.iloc[0], ratio[0], score.iloc[-1], ratio[1]])
    return (np.array(p) < 0.05).mean(0), len(p)


def score():
    for subjects, lloq in itertools.product((12, 24, 50), (None, 1.2)):
        generator, row, counts = np.random.default_rng(subjects), {"Subjects": subjects}, []
        for what, effect, count in (("Size", 0.0, 1000), ("Power", 0.8 / subjects**0.5, 400)):
            studies = [decay_study(subjects, lloq, effect, generator) for _ in range(count)]
            row.setdefault("BQL", f"{np.mean([each.counts.below for each in studies]) / (6 * subjects):.0%}")
            shares, used = rejections(studies)
            row[f"{what}, one effect"], row[f"{what}, all four"] = (
                f"{a:.1%} ({b:.1%})" for a, b in shares.reshape(2, 2)
            )
            counts.append(f"{used:,}")
        yield row | {"Studies": " and ".join(counts)}


if __name__ == "__main__":
    harness.main("validation.md", [omission, study, serial, serial_npde, checks, score])
