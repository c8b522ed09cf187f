"""The tables on individuals, forecasts and the covariate screen in docs/validation.md."""

import harness
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import optimize, special, stats

import jaxbql as bql
from jaxbql import Positive, Real

LEVELS = np.array([0.05, 0.5, 0.95])
ORAL = dict(cl=5.0, v=40.0, ka=1.2, add=0.05, prop=0.15)


def oral(sd, **theta):
    """One compartment with a dose at time 0, effects on the parameters that `sd` names, and two outputs."""
    values = ORAL | theta

    @bql.model(theta={name: Positive(value) for name, value in values.items()}, eta=bql.Diagonal(sd=sd))
    def oral(theta, eta, subject):
        p = {name: theta[name] * (jnp.exp(eta[name]) if name in sd else 1) for name in ("cl", "v", "ka")}
        conc = bql.pk.one_compartment(subject, **p)
        return bql.Normal(conc, add=theta.add, prop=theta.prop), dict(
            cl=p["cl"], half_life=np.log(2) * p["v"] / p["cl"]
        )

    return oral


def patient(samples, later, lloq):
    """A dose of 100, and `samples` by time, of which None is BQL."""
    values = [np.nan, *(lloq if value is None else value for value in samples.values()), *[np.nan] * len(later)]
    frame = pd.DataFrame(dict(ID=1, TIME=[0, *samples, *later], DV=values, LLOQ=lloq))
    frame["CENS"] = frame.TIME.isin([time for time, value in samples.items() if value is None]) * 1
    return frame.assign(AMT=100 * (frame.index == 0)).sort_values("TIME", kind="stable")


# Each has a model, the samples so far, later times and a limit.
PATIENTS = {
    "Only BQL samples": (oral(dict(cl=0.4, v=0.3)), {8: None, 12: None}, [2, 16], 0.6),
    "Two modes: absorption or elimination is the slower": (
        oral(dict(cl=0.3, ka=1.0), ka=0.25, v=20.0, add=0.02, prop=0.05),
        {8: 1.0},
        [1, 24],
        0.1,
    ),
    "Three effects, one of two samples BQL": (oral(dict(cl=0.3, v=0.25, ka=0.5)), {2: 1.9, 24: None}, [6, 12], 0.35),
}


def on_a_grid(model, samples, later, lloq, side=None):
    """The same summaries from SciPy on an even grid: by name (mean, SD, quantiles), and by time the forecast's row."""
    init, names = model.init, model.effects[0].names
    side = side or {2: 1500, 3: 160}[len(names)]
    # The grid is turned, so that no effect takes only a few values on it.
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(len(names),) * 2))[0]
    u = turn @ np.stack(np.meshgrid(*[np.linspace(-6, 6, side)] * len(names))).reshape(len(names), -1)
    eta = {name: init[f"sd({name})"] * each for name, each in zip(names, u, strict=True)}
    cl, v, ka = (init[name] * np.exp(eta.get(name, 0)) for name in ("cl", "v", "ka"))

    def law(time):
        conc = 100 / v * ka * time * np.exp(-np.minimum(ka, cl / v) * time) * special.exprel(-abs(ka - cl / v) * time)
        return conc, np.hypot(init["add"], init["prop"] * conc)

    log_weight = -(u**2).sum(0) / 2
    with np.errstate(all="ignore"):
        for time, value in samples.items():
            log_weight += stats.norm.logcdf(lloq, *law(time)) if value is None else stats.norm.logpdf(value, *law(time))
    weight = special.softmax(np.nan_to_num(log_weight, nan=-np.inf))
    kept = weight > 1e-14
    weight, cl, v, ka = (np.broadcast_to(each, kept.shape)[kept] for each in (weight, cl, v, ka))

    def summary(values):
        mean = weight @ values
        quantiles = np.quantile(values, LEVELS, weights=weight, method="inverted_cdf")
        return np.array([mean, np.sqrt(weight @ (values - mean) ** 2), *quantiles])

    def forecast(time):
        conc, sd = law(time)

        def below(value, level=0):
            return weight @ special.ndtr((value - conc) / sd) - level

        measured = [optimize.brentq(below, -1, 10, level, xtol=1e-6) for level in LEVELS]
        return np.array([*summary(conc)[2:], *measured, below(lloq)])

    quantities = {f"eta({name})": each[kept] for name, each in eta.items()} | dict(cl=cl, half_life=np.log(2) * v / cl)
    return {name: summary(each) for name, each in quantities.items()}, {time: forecast(time) for time in later}


def gaps(model, samples, later, lloq, side=None):
    """The largest of the summaries in their SDs, of the forecasts as a fraction, and of `P_BQL`."""
    frame, (summaries, forecasts) = patient(samples, later, lloq), on_a_grid(model, samples, later, lloq, side)
    table = bql.individuals(model, frame).table().set_index("name").loc[list(summaries), "mean":"upper"].to_numpy()
    ahead = bql.forecast(model, frame).table().set_index("TIME").loc[later, "lower":"P_BQL"].to_numpy()
    expected, coming = np.array(list(summaries.values())), np.array(list(forecasts.values()))
    # A new measurement's lower end can lie near zero, so its gap is set against the median's size too.
    size = np.maximum(np.abs(coming[:, :6]), coming[:, [4]] * (np.arange(6) == 3))
    return (
        np.abs((table - expected) / expected[:, [1]]).max(),
        np.abs((ahead - coming)[:, :6] / size).max(),
        np.abs(ahead - coming)[:, 6].max(),
    )


def grid():
    for name, case in PATIENTS.items():
        summaries, forecasts, chance = gaps(*case)
        yield {
            "Patient": name,
            "Summaries, in SDs": f"{summaries:.2%}",
            "Forecasts": f"{forecasts:.2%}",
            "`P_BQL`": f"{chance:.4f}",
        }


def coverage(subjects=4000, lloq=0.33):
    """Three samples after the first dose forecast the trough after the fourth."""
    model, times = oral(dict(cl=0.3, v=0.25, ka=0.5)), [0, 2, 12, 24, 96]
    design = pd.DataFrame(dict(ID=np.repeat(np.arange(subjects), 5), TIME=np.tile(times, subjects)))
    design = design.assign(**{name: (design.TIME == 0) * value for name, value in dict(AMT=100, II=24, ADDL=3).items()})
    truth = bql.simulate(model, design, n=1, seed=1).table()
    frame = design.merge(truth[["ID", "TIME", "DV"]], how="left")
    below = (lloq > frame.DV) & (frame.TIME < 96)
    frame = frame.assign(DV=frame.DV.mask(below, lloq).mask(frame.TIME == 96), CENS=below * 1, LLOQ=lloq)
    truth, affected = truth[truth.TIME == 96].reset_index(), below.groupby(frame.ID).any().to_numpy()
    for label, given in (("Counted", frame), ("Dropped", frame[~below])):
        table = bql.forecast(model, given).table().query("TIME == 96").reset_index()
        yield {
            f"BQL samples ({below.sum() / (3 * subjects):.0%})": label,
            "Trough in its 90% interval": f"{truth.IPRED.between(table.lower, table.upper).mean():.1%}",
            "Measurement in its own": f"{truth.DV.between(table.DV_lower, table.DV_upper).mean():.1%}",
            "Median forecast over truth": f"{np.median((table['median'] / truth.IPRED)[affected]):.2f}",
            "Mean `P_BQL`": f"{table.P_BQL.mean():.1%}",
            "Share that is BQL": f"{(lloq > truth.DV).mean():.1%}",
        }


def screen(studies=400):
    """Weight is in the model. Age goes with it, and sex and site do not; none of the three has any effect."""
    free, generator = bql.examples.oral.with_init(bql.examples.TRUTH), np.random.default_rng(0)
    for label, model, subjects, times in (
        ("30 subjects, 10 samples", free, 30, None),
        ("100 subjects, 3 samples, residual error known", free.fix(["add", "prop"]), 100, [0, 1, 6, 24]),
    ):
        frame = bql.examples.design(subjects).to_frame()
        frame = frame[frame.TIME.isin(times or frame.TIME)]
        designs = []
        for _ in range(studies):
            age, sex, site = generator.normal(0, 0.2, subjects), *(generator.integers(k, size=subjects) for k in (2, 4))
            own = frame.ID.to_numpy() - 1
            designs.append(frame.assign(AGE=40 * frame.WT / 70 * np.exp(age[own]), SEX=sex[own], SITE=site[own]))
        fits = bql.fit_many(
            model, [bql.simulate(model, each, seed=k) for k, each in enumerate(designs)], covariance=None
        )
        tables = [bql.screen_covariates(fit, ["AGE", "SEX", "SITE"]).table() for fit in fits if fit.converged]
        p = pd.concat(tables).dropna(subset="p_value")
        rates = (p.p_value < 0.05).groupby(p.covariate).mean()
        yield (
            {"Design": label, "Studies": len(tables)}
            | {name: f"{rate:.1%}" for name, rate in rates.items()}
            | {
                "All, at 1%": f"{(p.p_value < 0.01).mean():.1%}",
                "Any, adjusted": f"{np.mean([(table.p_adjusted < 0.05).any() for table in tables]):.1%}",
            }
        )


PAIRS = [f"{covariate} on {effect}" for covariate in ("WGT", "APGR") for effect in ("cl", "v")]


@bql.model(
    theta=dict(cl=Positive(0.006), v=Positive(1.4), prop=Positive(0.12)) | dict.fromkeys(PAIRS, Real(0, fixed=True)),
    eta=bql.Diagonal(sd=dict(cl=0.3, v=0.3)),
)
def phenobarbital(theta, eta, subject):
    def individual(name):
        powers = (subject.WGT / 1.3) ** theta[f"WGT on {name}"] * (subject.APGR / 7) ** theta[f"APGR on {name}"]
        return theta[name] * powers * jnp.exp(eta[name])

    return bql.Normal(bql.pk.one_compartment(subject, cl=individual("cl"), v=individual("v")), prop=theta.prop)


def against_refits(model, data):
    """The screen's table, with each pair's fall in -2LL when it is added and fitted."""
    base = bql.fit(model, data)
    table = bql.screen_covariates(base, ["WGT", "APGR"]).table().dropna(subset="statistic")
    table.index = table.covariate + " on " + table.effect
    return table.assign(refit=[base.minus2ll - bql.fit(base.model.free(pair), data).minus2ll for pair in table.index])


def ranking():
    data = bql.read_data(harness.SHARED / "nonmem/pheno_focei/pheno.dta")
    bases = {"No covariate": [], "WGT on v": PAIRS[1:2], "WGT on both": PAIRS[:2]}
    for label, free in bases.items():
        for pair, row in against_refits(phenobarbital.free(free), data).iterrows():
            figures = {"`statistic`": row.statistic, "`predicted_fall`": row.predicted_fall, "Refit": row.refit}
            yield {"Model": label, "Added": pair} | {name: f"{value:.2f}" for name, value in figures.items()}


if __name__ == "__main__":
    harness.main("validation.md", [grid, coverage, screen, *[ranking] * bool(harness.SHARED)])
