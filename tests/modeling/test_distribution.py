"""`Distribution`, against SciPy, lme4 and survival."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import other_laws
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

import jaxbql as bql


def one_law(law):
    """With parameters a and b, and no random effect."""
    declared = bql.model(theta=dict(a=bql.Positive(2), b=bql.Positive(1.5)))
    return declared(lambda theta, eta, subject: bql.Distribution(law(theta.a * (1 + subject.time), theta.b)))


class Bare:
    """An exponential law with nothing but a density."""

    def __init__(self, mean, _):
        self._mean = mean

    def log_prob(self, value):
        return -value / self._mean - jnp.log(self._mean)


class WithSurvival(Bare):
    def log_survival(self, value):
        return -value / self._mean


POISSON, WEIBULL = one_law(lambda a, b: dist.Poisson(a * b)), one_law(dist.Weibull)
# Quantified, below, above, in intervals from either side, and between the support's end and a limit.
RECORDS = pd.DataFrame(
    dict(ID=range(6), TIME=0, DV=[2, 2, 3, 4, 1, 3], CENS=[0, 1, -1, 1, -1, 1], LIMIT=[None, None, None, 2, 3, 0])
)


@functools.cache
def likelihood(model):
    return bql.Likelihood(model, RECORDS)


def expected(model, a, b):
    if model is POISSON:  # a count at a limit would have been quantified
        p = stats.poisson(a * b).pmf(np.arange(5))
        return np.log([p[2], p[:2].sum(), stats.poisson(a * b).sf(3), p[2:4].sum(), p[2:4].sum(), p[:3].sum()])
    law = stats.weibull_min(b, scale=a)
    return np.log([law.pdf(2), law.cdf(2), law.sf(3), law.sf(2) - law.sf(4), law.sf(1) - law.sf(3), law.cdf(3)])


@pytest.mark.slow
@pytest.mark.parametrize("model", [POISSON, WEIBULL], ids=["poisson", "weibull"])
@given(a=st.floats(1, 5), b=st.floats(0.5, 2))
def test_each_kind_of_record_and_its_score(model, a, b):
    lik = likelihood(model)
    assert np.asarray(lik.per_subject(dict(a=a, b=b))) == pytest.approx(expected(model, a, b), abs=1e-9)
    slopes = (expected(model, a, b + 1e-6) - expected(model, a, b - 1e-6)) / 2e-6
    assert np.asarray(lik.scores(dict(a=a, b=b))["b"]) == pytest.approx(slopes, abs=1e-5)


def test_log_survival_keeps_a_far_tail():
    lik = bql.Likelihood(one_law(WithSurvival), pd.DataFrame(dict(ID=[1, 2], TIME=0, DV=[2000, 1], CENS=[-1, 1])))
    assert np.asarray(lik.per_subject(dict(a=2, b=1))) == pytest.approx([-1000, np.log(-np.expm1(-0.5))])


@pytest.mark.parametrize(
    ("model", "data", "method", "message"),
    [
        (one_law(Bare), RECORDS, "m3", r"row 1 \(ID 1\): this record is censored.*no CDF"),
        (one_law(dist.NegativeBinomial2), RECORDS, "m3", "no CDF that JAX can differentiate"),
        (WEIBULL, RECORDS, "m4-beal", "truncated distribution"),
        (POISSON, RECORDS.head(1).assign(DV=2.5), "m3", "ID 0.*no probability.*whole numbers"),
        (one_law(lambda a, b: dist.Categorical(jnp.array([0.5, 0.5]))), RECORDS.head(1), "m3", "categories start at 0"),
        (one_law(lambda a, b: dist.Poisson(jnp.ones((4, 7)))), RECORDS, "m3", "not one law for each"),
        (one_law(lambda a, b: dist.Poisson), RECORDS, "m3", "needs an object with log_prob"),
        (bql.model()(lambda *_: dist.Poisson(1.0)), RECORDS, "m3", r"in Distribution\("),
    ],
)
def test_refusals(model, data, method, message):
    with pytest.raises(bql.ModelError, match=message):
        bql.Likelihood(model, data, method)


@pytest.mark.slow
def test_a_response_beside_concentrations_shares_their_effect():
    """The response's rate is 0 at the first concentration, and its logit exactly 0 at its own first record."""

    @bql.model(theta=dict(k=bql.Real(0)), eta=bql.Diagonal(sd=dict(b=0.4)))
    def three(theta, eta, subject):
        level = subject.time * jnp.exp(eta.b)
        counts, binary = dist.Poisson(level), dist.Bernoulli(logits=theta.k * (1 + level))
        return {1: bql.Normal(level, sd=0.5), 2: bql.Distribution(counts), 3: bql.Distribution(binary)}

    def exact(k):
        def joint(b):
            level, chance = np.exp(b), 1 / (1 + np.exp(-k * (1 + 3 * np.exp(b))))
            pk = stats.norm.pdf(0.1, 0, 0.5) * stats.norm.cdf(0.7, level, 0.5)
            return pk * stats.poisson.pmf(4, 2 * level) * chance * stats.norm.pdf(b, 0, 0.4)

        return np.log(integrate.quad(joint, -4, 4, epsabs=0)[0])

    frame = pd.DataFrame(dict(ID=1, TIME=range(4), DVID=[1, 1, 2, 3], DV=[0.1, 0.7, 4, 1], CENS=[0, 1, 0, 0]))
    value, gradient = jax.value_and_grad(bql.Likelihood(three, frame))(three.init)
    assert value == pytest.approx(exact(0), abs=1e-6)
    assert gradient["k"] == pytest.approx((exact(1e-4) - exact(-1e-4)) / 2e-4, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("law", "minus2ll", "estimates", "se"),
    [  # from benchmarks/peers/laws.R, with lme4 2.0.6 and survival 3.8.12
        ("poisson", 1904.33831, [-0.226236, 0.178389, -0.157415, 0.914662], [0.115452, 0.0177127, 0.0907489]),
        ("binomial", 744.55868, [-0.398137, 0.269457, -0.595855, 1.080182], [0.200076, 0.057285, 0.15708]),
        ("weibull", 426.92255, [0.982216, 0.543469, -0.515489, 1.59399], [0.0782263, 0.0550187, 0.103118]),
    ],
)
def test_against_glmer_and_survreg(law, minus2ll, estimates, se):
    fit = bql.fit(other_laws.MODELS[law], other_laws.study(law))
    assert fit.converged and fit.minus2ll == pytest.approx(minus2ll, abs=1e-3)
    assert fit.table().estimate.tolist() == pytest.approx(estimates, abs=1e-3)
    assert fit.se["b"] == pytest.approx(se, rel=0.005)


@pytest.mark.slow
def test_counts_are_simulated_checked_and_saved(tmp_path):
    model = other_laws.MODELS["poisson"].fix({"b": [0.5, 0.1, 0.0], "sd(u)": 0.5})
    data = bql.simulate(model, other_laws.study("poisson"), seed=1)
    assert data.rows.dv.mean() == pytest.approx(np.exp(0.625 + 0.1 * np.arange(6)).mean(), rel=0.15)
    fit = bql.fit(model, data)
    assert stats.kstest(bql.npde(fit).table().NPDE, "norm").pvalue > 0.01
    assert bql.vpc(fit).table().query("statistic == 'mean'").outside.sum() <= 1
    fit.save(tmp_path / "fit.json")
    assert bql.load_fit(tmp_path / "fit.json", model, data).ofv == fit.minus2ll


@pytest.mark.slow
def test_the_report_goes_on_where_diagnostics_do_not_apply(tmp_path):
    values = np.random.default_rng(0).exponential(3, 40)
    fit = bql.fit(one_law(Bare).fix("b"), pd.DataFrame(dict(ID=range(40), TIME=0, DV=values)))
    assert fit.params["a"] == pytest.approx(values.mean(), rel=1e-4)
    page = fit.report(tmp_path / "report.html").read_text("utf-8")
    assert all(reason in page for reason in ("needs a CDF", "needs a sample method", "has no mean", "Influence"))
