import jax.numpy as jnp
import numpy as np
import pandas as pd
import patients
import pytest
from reference import LINE, line, line_frame
from scipy import integrate, special, stats

import jaxbql as bql
from jaxbql import Positive, Real


@bql.model(theta={name: line.parameters[name] for name in line.theta}, eta=line.effects)
def with_outputs(theta, eta, subject):
    level = theta.mean + eta.b
    return bql.Normal(level + theta.slope * subject.time, sd=theta.s), dict(b=jnp.exp(level), s=theta.s)


def test_summaries_and_draws_against_a_dense_grid():
    frame = line_frame(6, seed=1, lloq=0.8)
    result, b = bql.individuals(with_outputs.with_init(LINE), frame, 0.8), np.linspace(-6, 6, 24001)
    table, draws = result.table().set_index(["ID", "name"]), result.draws(4000, seed=1)
    assert frame.groupby("ID").CENS.all().any()
    for label, rows in frame.groupby("ID"):
        z = ((rows.DV - 1 + 0.4 * rows.TIME).to_numpy()[:, None] - b) / 0.5
        terms = np.where(rows[["CENS"]] == 1, stats.norm.logcdf(z), stats.norm.logpdf(z))
        weight = special.softmax(terms.sum(0) + stats.norm.logpdf(b / 0.8))
        for name, values in {"eta(b)": b, "b": np.exp(1 + b)}.items():
            mean, sd = weight @ values, np.cov(values, aweights=weight, ddof=0) ** 0.5
            expected = [values[weight.argmax()], mean, sd, *np.interp([0.1, 0.5, 0.9], weight.cumsum(), values)]
            assert table.loc[label, name].to_numpy() == pytest.approx(expected, abs=0.005 * sd)
        own = draws[label == draws.ID]
        assert stats.kstest(np.interp(own["eta(b)"], b, weight.cumsum()), "uniform").pvalue > 0.001
        assert own.b.to_numpy() == pytest.approx(np.exp(1 + own["eta(b)"]))
    assert table.loc[1, "s"].tolist() == [0.5, 0.5, 0, 0.5, 0.5, 0.5]


def test_outputs_change_no_fit_and_censored_records_count_after_any_method(tmp_path):
    frame = line_frame(20)
    omitted = bql.fit(line, frame, "m4-omit")
    loaded = bql.load_fit(omitted.save(tmp_path / "fit.json"), with_outputs, frame)
    table = bql.individuals(loaded).table().query("name == 'eta(b)'")
    assert table["mode"].to_numpy() == pytest.approx(bql.fit(line.fix(omitted.params), frame).etas.b, abs=1e-6)
    assert np.abs(table["mode"].to_numpy() - omitted.etas.b).max() > 0.5


@pytest.mark.parametrize(
    ("outputs", "words"),
    [
        (lambda y: dict(peak=y.max()), "window="),
        (lambda y: dict(two=jnp.ones((2, 2))), "'two' with shape"),
        (lambda y: dict(text="high"), "'text' as"),
        (lambda y: dict(ID=y), "another name"),
    ],
)
def test_outputs_that_are_refused(outputs, words):
    @bql.model(theta=dict(a=Real(1)))
    def model(theta, eta, subject):
        return bql.Normal(theta.a * subject.time, sd=1), outputs(theta.a * subject.time)

    with pytest.raises(bql.ModelError, match=words):
        bql.predict(model, line_frame(2))


@pytest.mark.slow
@pytest.mark.parametrize("name", list(patients.PATIENTS))
def test_hard_patients_against_a_dense_grid(name):
    case = patients.PATIENTS[name]
    assert max(patients.gaps(*case, side={2: 700, 3: 90}[len(case[0].effects[0].names)])) < 0.01


@pytest.mark.slow
def test_a_posterior_on_a_long_thin_curve():
    model = patients.oral(dict(cl=0.3, ka=1.0), ka=0.25, v=20.0, add=0.02, prop=0.05)
    assert max(patients.gaps(model, {4: 1.6}, [1, 24], 0.1, side=900)) < 0.01


def bolus(**keywords):
    @bql.model(theta=dict(cl=Positive(5), v=Positive(40)), eta=bql.Diagonal(sd=dict(cl=0.3)))
    def bolus(theta, eta, subject):
        cl = theta.cl * jnp.exp(eta.cl)
        return bql.LogNormal(bql.pk.one_compartment(subject, cl=cl, v=theta.v, **keywords), sd=0.1), dict(cl=cl)

    return bolus


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dosing", "lag", "earlier"), [(dict(ADDL=3), 0, 0), (dict(ADDL=3, RATE=50), 0, 0), (dict(ADDL=3, SS=1), 0.7, 60)]
)
def test_exposure_against_closed_forms(dosing, lag, earlier):
    regimen = pd.DataFrame(dict(ID=[1], TIME=0, AMT=100, II=12) | dosing)
    draws = bql.individuals(bolus(**dict(lag=lag) if lag else {}), regimen, window=(6, 36)).draws(3)
    starts, length = 12.0 * np.arange(-earlier, 4) + lag, 100 / dosing.get("RATE", 1e9)
    for row in draws.itertuples():

        def conc(time, k=row.cl / 40):
            since = time - starts[starts < time]
            given = np.minimum(since, length)
            return (2.5 / (k * length) * -np.expm1(-k * given) * np.exp(-k * (since - given))).sum()

        area = integrate.quad(conc, 6, 36, points=[*starts[-3:], *(starts[-3:] + length)][:5], limit=200)[0]
        expected = area, conc(24 + lag + length), conc(12 + lag), conc(36)
        assert (row.AUC, row.Cmax, row.Cmin, row.Ctrough) == pytest.approx(expected, rel=0.005)


@pytest.mark.slow
def test_occasions_restarts_and_covariates_that_change():
    @bql.model(theta=dict(cl=Positive(5)), eta=[bql.Diagonal(sd=dict(v=0.2)), bql.Diagonal(sd=dict(cl=0.3), per="OCC")])
    def crossover(theta, eta, subject):
        cl = theta.cl * subject.WT / 70 * jnp.exp(eta.cl)
        return bql.LogNormal(bql.pk.one_compartment(subject, cl=cl, v=40 * jnp.exp(eta.v)), sd=0.1), dict(cl=cl)

    frame = pd.DataFrame(
        dict(ID=[1] * 5 + [2] * 2 + [3], TIME=[0, 2, 8, 0, 8, 0, 8, 0], OCC=[1, 1, 1, 2, 2, 1, 1, 1])
        | dict(WT=[70, 70, 70, 80, 80, 70, 70, 35], DV=[0, 2, 1, 0, 0.5, 0, 0.9, 0], EVID=[4, 0, 0, 4, 0, 4, 0, 4])
    )
    result = bql.individuals(crossover, frame.assign(AMT=frame.EVID * 25), window=(0, 400))
    draws, table = result.draws(5), result.table().set_index(["ID", "name"])
    first = draws[draws.ID == 1]
    assert first["cl[2]"].to_numpy() == pytest.approx(5 * 80 / 70 * np.exp(first["eta(cl)[2]"]))
    assert first[["AUC[1]", "AUC[2]"]].to_numpy() == pytest.approx(100 / first[["cl[1]", "cl[2]"]].to_numpy(), 0.003)
    assert draws[draws.ID == 2]["cl[2]"].isna().all() and (2, "eta(cl)[2]") not in table.index
    # A subject without samples has the population's distribution, at its own weight.
    assert table.loc[(3, "cl[1]"), "lower":"upper"].tolist() == pytest.approx(
        2.5 * np.exp(0.3 * stats.norm.ppf([0.05, 0.5, 0.95])), 0.002
    )


@pytest.mark.slow
def test_a_failed_integral_is_named_and_bad_input_refused():
    @bql.model(eta=bql.Diagonal(sd=dict(b=1)))
    def rooted(theta, eta, subject):
        return bql.Normal(jnp.sqrt(subject.X + eta.b), sd=1)

    frame = pd.DataFrame(dict(ID=["a", "b"], TIME=0, DV=[10, 1], X=[100, 0.5]))
    for result in (bql.individuals(rooted, frame), bql.forecast(rooted, frame)):
        assert result.table()["median"].isna().tolist() == [False, True] and "NaN, for ID b" in result.verdict
    for keywords, words in [(dict(level=90), "level is 90"), (dict(window=(5, 1)), "later end")]:
        with pytest.raises(bql.ModelError, match=words):
            bql.individuals(rooted, frame, **keywords)
    with pytest.raises(bql.DataError, match="has no data"):
        bql.individuals(rooted)
