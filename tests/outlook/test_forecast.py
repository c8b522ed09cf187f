import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from reference import LINE, line, line_frame
from scipy import optimize, special, stats

import jaxbql as bql
from jaxbql.runtime import cache

LEVELS = [0.05, 0.5, 0.95]
ROWS = pd.DataFrame(dict(ID=1, TIME=[0, 1, 2, 3, 6], DV=[0.9, 0.1, 0.1, None, None], CENS=[0, 1, 1, 0, 0]))
B = np.linspace(-6, 6, 6001)


def mixture_quantiles(weight, cdf, low=-30, high=60):
    return [optimize.brentq(lambda y, level=level: weight @ cdf(y) - level, low, high) for level in LEVELS]


@pytest.mark.slow
def test_against_a_dense_grid_with_the_limit_from_each_source():
    fit = bql.fit(line.fix(LINE), line_frame(lloq=-0.3))
    z = (np.array([[0.9 - 1], [0.1 - 0.6], [0.1 - 0.2]]) - B) / 0.5
    weight = special.softmax(stats.norm.logpdf(z[0]) + stats.norm.logcdf(z[1:]).sum(0) + stats.norm.logpdf(B / 0.8))
    new = stats.norm(-0.2 + B, 0.5)
    row = bql.forecast(fit, ROWS).table().set_index("TIME").loc[3]
    assert row["lower":"upper"].tolist() == pytest.approx(np.interp(LEVELS, weight.cumsum(), B - 0.2), abs=0.003)
    assert row["DV_lower":"DV_upper"].tolist() == pytest.approx(mixture_quantiles(weight, new.cdf), abs=0.001)
    assert pytest.approx((0.1, weight @ new.cdf(0.1)), abs=1e-4) == (row.LLOQ, row.P_BQL)

    planned = ROWS.assign(EVID=[0, 0, 0, 2, 2], LLOQ=[0.1, 0.1, 0.1, -1, None])
    assert bql.forecast(fit, planned).table().LLOQ.tolist() == [0.1, 0.1, 0.1, -1, -1]
    unsampled = bql.forecast(fit, pd.DataFrame(dict(ID=1, TIME=[0, 1], EVID=2))).table()
    assert unsampled.P_BQL.to_numpy() == pytest.approx(stats.norm.cdf(-0.3, [1, 0.6], np.hypot(0.8, 0.5)), abs=1e-4)

    compiled, before = [], set(cache._memory)
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: compiled.append("compile" in name))
    bql.forecast(fit, ROWS.assign(ID="next", DV=[0.2, 3, None, None, None], CENS=0))
    assert not any(compiled) and set(cache._memory) == before


def test_a_column_that_the_fit_was_told_of_is_not_passed_over():
    fit = bql.fit(line.fix(LINE), bql.read_data(line_frame().rename(columns={"DV": "CP"}), dv="CP"))
    plain = ROWS.drop(columns="CENS")
    assert bql.forecast(fit, plain.rename(columns={"DV": "CP"})).table().equals(bql.forecast(fit, plain).table())


@pytest.mark.slow
@pytest.mark.parametrize("share", [1, 0.7])
def test_serial_residuals_carry_over_from_quantified_and_censored_samples(share):
    @bql.model(eta=bql.Diagonal(sd=dict(b=0.8)))
    def serial(theta, eta, subject):
        corr = bql.Serial(0.8) if share == 1 else bql.Serial(0.8, share=share)
        return bql.Normal(1 - 0.4 * subject.time + eta.b, sd=0.5, corr=corr)

    time = ROWS.TIME.to_numpy()[:4]
    cov = 0.64 + 0.25 * np.where(np.eye(4), 1, share * 0.8 ** np.abs(time - time[:, None]))
    mean = (1 - 0.4 * time + cov[0] / cov[0, 0] * (0.9 - 1))[1:]
    given = stats.multivariate_normal(mean, (cov - np.outer(cov[0], cov[0]) / cov[0, 0])[1:, 1:], seed=0)
    row = bql.forecast(serial, ROWS).table().set_index("TIME").loc[3]
    chances = [given.cdf([0.1, 0.1, y]) / given.cdf([0.1, 0.1, 50]) for y in (*row["DV_lower":"DV_upper"], 0.1)]
    assert chances == pytest.approx([*LEVELS, row.P_BQL], abs=0.004)


@pytest.mark.slow
def test_joint_endpoints_by_name_where_only_one_was_measured():
    @bql.model(eta=bql.Diagonal(sd=dict(b=1)))
    def both(theta, eta, subject):
        return bql.Joint({"parent": bql.Normal(eta.b, sd=1), "metabolite": bql.Normal(2 * eta.b, sd=1)}, corr=0.6)

    frame = pd.DataFrame(dict(ID=1, TIME=[0, 0, 1], DVID=["parent", "metabolite", "Metabolite"], DV=[1, None, None]))
    table = bql.forecast(both, frame).table()
    assert table.DVID.str.lower().tolist() == frame.DVID.str.lower().tolist()
    for row, covariance in ((1, 2.6), (2, 2)):
        expected = stats.norm.ppf(LEVELS, covariance / 2, np.sqrt(5 - covariance**2 / 2))
        assert table.loc[row, "DV_lower":"DV_upper"].tolist() == pytest.approx(expected, abs=0.003)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("law", "reference", "method"),
    [
        (lambda m: bql.LogNormal(m, sd=0.3), lambda m: stats.lognorm(0.3, scale=m), "m3"),
        (lambda m: bql.StudentT(m, df=4, sd=0.5), lambda m: stats.t(4, m, 0.5), "m3"),
        (lambda m: bql.Normal(m, sd=2.0), lambda m: stats.truncnorm(-m / 2, np.inf, m, 2), "m4-beal"),
        (lambda m: bql.Distribution(dist.Poisson(m)), stats.poisson, "m3"),
    ],
)
def test_other_laws_against_a_dense_grid(law, reference, method):
    model = bql.model(eta=bql.Diagonal(sd=dict(b=0.5)))(lambda theta, eta, subject: law(3 * jnp.exp(eta.b)))
    frame = pd.DataFrame(dict(ID=1, TIME=[0, 1], DV=[4, None], LLOQ=2))
    row, each = (
        bql.forecast(bql.fit(model.fix("sd(b)"), frame, method), frame).table().iloc[1],
        reference(3 * np.exp(B / 2)),
    )
    weight = special.softmax((each.logpmf if reference is stats.poisson else each.logpdf)(4) - B**2 / 2)
    assert row["DV_lower":"DV_upper"].tolist() == pytest.approx(mixture_quantiles(weight, each.cdf), rel=0.003)
    assert row["median"] == pytest.approx(3 * np.exp(np.interp(0.5, weight.cumsum(), B) / 2), rel=0.003)
    assert pytest.approx(weight @ each.cdf(2 - 1e-9), abs=1e-4) == row.P_BQL


@pytest.mark.slow
def test_an_ode_under_further_doses_matches_the_closed_form_and_no_drug_is_certain():
    def model(conc):
        @bql.model(eta=bql.Diagonal(sd=dict(cl=0.3)))
        def patient(theta, eta, subject):
            return bql.Normal(conc(subject, 5 * jnp.exp(eta.cl)), prop=0.1)

        return patient

    closed = model(lambda subject, cl: bql.pk.one_compartment(subject, cl=cl, v=40))
    solved = model(lambda subject, cl: bql.pk.ode(lambda t, y: dict(a=-cl / 40 * y.a), subject, init=dict(a=0)).a / 40)
    frame = pd.DataFrame(dict(ID=1, TIME=[0, 0, 8, 24, 30, 72], AMT=[0, 100, 0, 200, 0, 0], II=12, LLOQ=0.1))
    frame = frame.assign(DV=[None, None, 0.7, None, None, None], ADDL=[0, 0, 0, 3, 0, 0])
    result = bql.forecast(closed, frame)
    pd.testing.assert_frame_equal(bql.forecast(solved, frame).table(), result.table(), rtol=0.002, atol=1e-5)
    assert result.table().loc[0, "lower":].tolist() == pytest.approx([0] * 6 + [1]) and "NaN" not in result.verdict
    assert len(result.plot().axes) == 1
