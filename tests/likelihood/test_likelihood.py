import math

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from reference import LINE, differences, line, line_frame, line_log_likelihood, oral_conditional, oral_log_likelihood
from scipy import special, stats

import jaxbql as bql
from jaxbql.examples import TRUTH, oral

FRAME = line_frame(12)
RULES = [
    bql.Laplace(),
    bql.GaussHermite(2),
    bql.GaussHermite(4),
    bql.GaussHermite(5, adaptive=False),
    bql.QuasiMonteCarlo(64, seed=3),
    bql.FixedNodes([[-1, 0.5], [0, -1], [1, 0.5]], [0.3, 0.4, 0.3]),
]


@bql.model(theta=dict(a=bql.Real(1.0), k=bql.Positive(0.4)), eta=bql.Block(sd=dict(a=0.4, k=0.5), corr=0.3))
def decay(theta, eta, subject):
    return bql.Normal((theta.a + eta.a) * jnp.exp(-theta.k * jnp.exp(eta.k) * subject.time), add=0.4, prop=0.2)


@pytest.mark.parametrize("rule", RULES, ids=str)
def test_derivatives_are_those_of_the_value(rule):
    """Nodes on the posterior's moments are held by `near`; placed afresh, they add the rule's own error."""
    likelihood, params = bql.Likelihood(decay, FRAME, integration=rule), decay.init
    if rule in (bql.GaussHermite(4), bql.QuasiMonteCarlo(64, seed=3)):
        likelihood = likelihood.near(params | {"k": 0.42, "sd(a)": 0.37, "corr(a,k)": 0.2})
    gradient, hessian = jax.grad(likelihood), jax.hessian(likelihood)(params)
    assert gradient(params) == pytest.approx(differences(likelihood, params), rel=1e-5, abs=1e-5)
    for name in params:
        # A mode's gradient itself comes from differences, so it needs a longer step, extrapolated by Richardson's rule.
        long, short = (differences(lambda p, n=name: gradient(p)[n], params, step) for step in (4e-3, 2e-3))
        assert hessian[name] == pytest.approx({n: (4 * short[n] - long[n]) / 3 for n in params}, rel=1e-5, abs=1e-4)


def test_derivatives_of_the_default_rule_placed_afresh():
    likelihood, params = bql.Likelihood(decay, FRAME), decay.init
    gradient, hessian = jax.grad(likelihood), jax.hessian(likelihood)(params)
    assert gradient(params) == pytest.approx(differences(likelihood, params), rel=1e-5, abs=1e-5)
    for name in params:
        assert hessian[name] == pytest.approx(differences(lambda p, n=name: gradient(p)[n], params), rel=1e-5, abs=1e-4)


def test_values_and_scores_against_a_dense_grid():
    likelihood = bql.Likelihood(line, FRAME)
    assert likelihood.per_subject(LINE) == pytest.approx(line_log_likelihood(FRAME, LINE), abs=1e-9)
    kept, omitted = (differences(lambda p, o=omit: line_log_likelihood(FRAME, p, o), LINE) for omit in (False, True))
    scores, dropped = likelihood.scores(LINE), likelihood.dropped_scores(LINE)
    for name in LINE:
        assert scores[name] == pytest.approx(kept[name], abs=1e-6)
        assert dropped[name] == pytest.approx(kept[name] - omitted[name], abs=1e-6)
    complete = (FRAME.groupby("ID").CENS.max() == 0).to_numpy()
    assert complete.any() and not np.any(dropped["mean"][complete])


def test_jit_vmap_and_batch_agree_with_single_calls():
    likelihood = bql.Likelihood(line, FRAME, integration=bql.Laplace())
    many = {name: value * np.linspace(0.7, 1.3, 5) for name, value in LINE.items()}
    singles = [jax.value_and_grad(likelihood)({name: v[k] for name, v in many.items()}) for k in range(5)]
    expected = jax.tree.map(lambda *parts: np.array(parts), *singles)
    for result in (jax.jit(jax.vmap(jax.value_and_grad(likelihood)))(many), likelihood.batch(many, grad=True)):
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-8), result, expected)
    assert likelihood.batch(many | {"s": 0.5})[2] == pytest.approx(likelihood(LINE))
    values = likelihood.batch(many | {"s": np.array([0.5, -1, 0.5, np.nan, 0.5])})
    assert np.isnan(values).tolist() == [False, True, False, True, False]


def test_pure_whatever_came_before():
    likelihood = bql.Likelihood(line, FRAME)
    first = likelihood(LINE)
    likelihood(LINE | {"mean": 40.0})
    assert likelihood(LINE) == first


def test_default_rule_on_the_oral_model(study):
    frame = study.to_frame().query("ID <= 12")
    assert bql.Likelihood(oral, frame).per_subject(TRUTH) == pytest.approx(oral_log_likelihood(frame, TRUTH), abs=3e-4)


def test_order_padding_and_units_change_nothing(study):
    frame = study.to_frame().query("ID <= 12")
    values = np.asarray(bql.Likelihood(oral, frame).per_subject(TRUTH))
    backwards = frame.sort_values("ID", ascending=False, kind="stable")
    assert bql.Likelihood(oral, backwards).per_subject(TRUTH) == pytest.approx(values[::-1], abs=1e-10)

    short = frame[(frame.ID != 3) | (frame.TIME < 1)]
    doses_only = frame.head(1).assign(ID=99)
    padded = bql.Likelihood(oral, pd.concat([doses_only, short])).per_subject(TRUTH)
    assert padded[0] == 0 and np.delete(padded, [0, 3]) == pytest.approx(np.delete(values, 2), abs=1e-10)
    assert padded[3] == pytest.approx(oral_log_likelihood(short.query("ID == 3"), TRUTH)[0], abs=3e-4)

    scaled = frame.assign(DV=frame.DV * 1e6, LLOQ=frame.LLOQ * 1e6, AMT=frame.AMT * 1e6)
    jacobian = frame.query("EVID == 0 and CENS == 0").groupby("ID").size().to_numpy() * np.log(1e6)
    assert bql.Likelihood(oral, scaled).per_subject(TRUTH | {"add": 5e4}) + jacobian == pytest.approx(values, abs=1e-8)


@pytest.mark.slow
def test_flip_flop_counts_both_modes():
    params = TRUTH | {"ka": 0.15, "sd(ka)": 0.8, "sd(v)": 0.7, "prop": 0.05, "add": 0.01}
    data = bql.simulate(oral, bql.examples.design(8, lloq=0.1), params, seed=5)
    fit, frame = bql.fit(oral.fix(params), data), data.to_frame()
    expected = [grid_integral(rows, params) for _, rows in frame.query("EVID == 0").groupby("ID")]
    assert bql.integration_check(fit).subjects["modes"].max() == 2
    assert bql.Likelihood(oral, data).per_subject(params) == pytest.approx(expected, abs=2e-3)
    assert fit.minus2ll == pytest.approx(-2 * sum(expected), abs=0.02)


def grid_integral(rows, params):
    """The trapezoidal rule on a fine grid over the box in which a coarse grid finds any mass."""
    low, high = np.full(3, -6.0), np.full(3, 6.0)
    for count in (50, 90):
        u = np.stack(np.meshgrid(*np.linspace(low, high, count).T), axis=-1).reshape(-1, 3)
        terms = np.nan_to_num(oral_conditional(rows, params, u), nan=-np.inf) + stats.norm.logpdf(u).sum(1)
        step, kept = (high - low) / (count - 1), u[terms > terms.max() - 15]
        low, high = kept.min(0) - step, kept.max(0) + step
    return special.logsumexp(terms) + np.log(step).sum()


@pytest.mark.slow
def test_one_long_subject_gets_a_bucket_of_its_own():
    long = line_frame(1, times=np.linspace(0, 4, 400)).assign(ID=0)
    frame = pd.concat([line_frame(40), long, line_frame(40, seed=1).eval("ID = ID + 40")], ignore_index=True)
    likelihood = bql.Likelihood(line, frame)
    assert len(likelihood.study.buckets) == 2
    assert likelihood.per_subject(LINE) == pytest.approx(line_log_likelihood(frame, LINE), abs=1e-8)


def test_occasions_against_the_multivariate_normal():
    effects = [bql.Diagonal(sd=dict(b=0.8)), bql.Diagonal(sd=dict(visit=0.6), per="OCC")]
    model = bql.model(eta=effects)(lambda theta, eta, subject: bql.Normal(eta.b + eta.visit, sd=0.5))
    frame = pd.DataFrame(dict(ID=[1] * 5 + [2] * 2, OCC=list("aabcb") + list("cc"), DV=[1, 2, 0.5, -1, 0, 1, 3]))
    expected = [
        stats.multivariate_normal.logpdf(
            rows.DV, cov=0.64 + 0.36 * np.equal.outer(*[np.array(rows.OCC)] * 2) + 0.25 * np.eye(len(rows))
        )
        for _, rows in frame.groupby("ID")
    ]
    assert bql.Likelihood(model, frame, integration=bql.Laplace()).per_subject(model.init) == pytest.approx(expected)


def test_one_law_for_two_compartments_observations_is_refused():
    frame = FRAME.assign(CMT=2 + (FRAME.TIME == 4))
    with pytest.raises(bql.ModelError, match=r'row 4 .*several values of CMT.*dvid="CMT"'):
        bql.Likelihood(line, frame)
    reads_it = bql.model()(lambda theta, eta, subject: bql.Normal(subject.CMT, sd=1))
    frame = frame.assign(DV=frame.CMT, CENS=0)
    assert bql.Likelihood(reads_it, frame)({}) == pytest.approx(60 * stats.norm.logpdf(0))


def test_each_endpoint_has_its_own_law_and_limit():
    model = bql.model(theta=dict(m=bql.Real(2)))(
        lambda t, e, s: {1: bql.LogNormal(t.m, sd=0.3), 2: bql.Normal(-t.m, add=2)}
    )
    frame = pd.DataFrame(dict(ID=1, DVID=[1, 2, 1, 2], DV=[3, -1, 0.5, -9]))
    value = bql.Likelihood(model, bql.read_data(frame, lloq={1: 1, 2: -4}))(model.init)
    first, second = stats.lognorm(0.3, scale=2), stats.norm(-2, 2)
    assert value == pytest.approx(first.logpdf(3) + second.logpdf(-1) + first.logcdf(1) + second.logcdf(-4))


@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (lambda t, e, s: t.vc, bql.ModelError, "theta.vc, which is not declared. Declared: m"),
        (lambda t, e, s: e.cl, bql.ModelError, "eta.cl"),
        (lambda t, e, s: s.AGE, bql.ModelError, "subject.AGE.*no such column"),
        (lambda t, e, s: s.WT, bql.DataError, r"row 1 \(ID 1\): WT is missing"),
        (lambda t, e, s: 1 if t.m > 0 else 2, bql.ModelError, r"Python `if`.*line \d+.*jnp.where"),
        (lambda t, e, s: math.exp(t.m), bql.ModelError, "jnp.exp"),
        (lambda t, e, s: t.m, bql.ModelError, "must return a law"),
        (lambda t, e, s: bql.Normal(jnp.ones(7), sd=1), bql.ModelError, "shape of subject.time"),
        (lambda t, e, s: {2: bql.Normal(t.m, sd=1)}, bql.ModelError, "row 0.*DVID"),
    ],
)
def test_mistakes_in_a_model(function, error, words):
    with pytest.raises(error, match=words):
        bql.Likelihood(
            bql.model(theta=dict(m=bql.Real(0)))(function), pd.DataFrame(dict(ID=1, DV=[1, 2], WT=[70, None]))
        )
