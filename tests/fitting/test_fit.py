import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from reference import LINE, differences, line, line_fit, line_frame, line_log_likelihood, oral_log_likelihood

import jaxbql as bql
from jaxbql import Positive, Real
from jaxbql.examples import TRUTH, oral

FRAME = line_frame()


@pytest.fixture(scope="module")
def expected():
    return line_fit(FRAME)


def test_estimates_and_both_covariances_against_scipy(expected):
    params, minus2ll = expected
    fit = bql.fit(line, FRAME)
    assert fit.converged and fit.params == pytest.approx(params, abs=2e-4)
    assert abs(fit.minus2ll - minus2ll) < fit.integration_error + 1e-6 < 0.1
    assert fit.ofv == pytest.approx(minus2ll - (FRAME.CENS == 0).sum() * np.log(2 * np.pi), abs=1e-3)
    assert (fit.aic, fit.bic) == pytest.approx((minus2ll + 8, minus2ll + 4 * np.log(40)), abs=1e-3)

    def scores(p):
        return np.array(list(differences(lambda q: line_log_likelihood(FRAME, q), p, 1e-4).values()))

    cov = np.linalg.inv(-np.array(list(differences(lambda p: scores(p).sum(1), params, 1e-4).values())))
    scale = np.sqrt(np.outer(np.diag(cov), np.diag(cov)))
    assert fit.cov.to_numpy() / scale == pytest.approx(cov / scale, abs=0.005)
    sandwich = np.sqrt(np.diag(cov @ scores(params) @ scores(params).T @ cov))
    assert list(bql.fit(line, FRAME, covariance="sandwich").se.values()) == pytest.approx(sandwich, rel=0.01)


def test_oral_fit_against_independent_integration(fitted):
    exact = -2 * oral_log_likelihood(fitted.data.to_frame(), fitted.params, 2**14).sum()
    assert abs(fitted.minus2ll - exact) < fitted.integration_error < 0.1
    assert all(abs(fitted.params[name] - true) < 3 * fitted.se[name] for name, true in TRUTH.items())
    text = str(fitted)
    assert all(
        word in text for word in ("60 subjects", "below the limit", "CV%", "shrinkage", "OFV", "BIC", "Converged.")
    )


@pytest.mark.parametrize("rule", [bql.Laplace(), bql.GaussHermite(3)], ids=str)
def test_a_given_rule_is_maximised_and_its_error_measured(rule):
    fit = bql.fit(line, FRAME, integration=rule)
    assert -2 * fit.likelihood(fit.params) == pytest.approx(fit.minus2ll, abs=1e-6)
    assert all(abs(slope * fit.se[name]) < 2e-3 for name, slope in jax.grad(fit.likelihood)(fit.params).items())
    error = abs(fit.minus2ll + 2 * line_log_likelihood(FRAME, fit.params).sum())
    assert error <= fit.integration_error < error + 0.1


@pytest.mark.parametrize("optimizer", [optax.adam(0.05), optax.lbfgs()])
def test_any_optax_optimiser(expected, optimizer):
    fit = bql.fit(line, FRAME, optimizer=optimizer)
    assert fit.converged and fit.minus2ll == pytest.approx(expected[1], abs=0.01)


def test_an_optimiser_that_fails_does_not_look_like_success():
    fit = bql.fit(line, FRAME, optimizer=optax.sgd(1e9))
    assert not fit.converged and "NOT converged" in str(fit)


def test_fixed_and_bounded_parameters():
    bounded = bql.model(
        theta=dict(mean=Real(0.2, 0, 0.5), slope=Real(-0.4, fixed=True), s=Positive(1)), eta=line.effects
    )
    fit = bql.fit(bounded(line.function), FRAME)
    assert fit.converged and fit.flags == {"mean": "boundary"}
    assert fit.params["mean"] == pytest.approx(0.5, abs=1e-4) and (fit.params["slope"], fit.se["slope"]) == (-0.4, 0)


def test_variance_at_zero_is_named_and_a_tiny_start_recovers(expected):
    frame = line_frame(params=LINE | {"sd(b)": 0.0}, lloq=-9)
    frame["DV"] -= frame.groupby("ID").DV.transform("mean")
    fit = bql.fit(line, frame)
    assert fit.converged and fit.flags == {"sd(b)": "boundary"} and "sd(b)" in fit.verdict
    assert bql.fit(line.with_init({"sd(b)": 1e-5}), FRAME).minus2ll == pytest.approx(expected[1], abs=0.01)


@pytest.mark.parametrize("subjects", [40, 8])
def test_unidentifiable_parameters_are_named(subjects):
    @bql.model(theta=dict(a=Positive(1), b=Positive(1), unused=Real(1), slope=Real(0), s=Positive(1)), eta=line.effects)
    def model(theta, eta, subject):
        return bql.Normal(theta.a * theta.b + theta.slope * subject.time + eta.b, sd=theta.s)

    frame = FRAME[subjects >= FRAME.ID]
    fit = bql.fit(model, frame)
    assert not fit.converged and "Unidentifiable from these data: a, b, unused." in fit.verdict
    assert np.isnan(fit.se["a"]) and fit.se["slope"] == pytest.approx(bql.fit(line, frame).se["slope"], rel=0.02)


@pytest.mark.slow
def test_unmet_tolerance_is_named():
    """The conditional likelihood oscillates far faster than any rule can follow."""
    rough = bql.model(eta=bql.Diagonal(sd=dict(a=1, b=1, c=1, d=1), fixed=True))
    model = rough(lambda t, e, s: bql.Normal(jnp.floor(50 * (e.a + e.b + e.c + e.d) % 300) % 300, sd=0.2))
    fit = bql.fit(model, pd.DataFrame(dict(ID=range(20), DV=150.0)))
    assert not fit.converged and "tolerance" in fit.verdict


def test_non_finite_start_names_the_row():
    model = bql.model(theta=dict(a=Real(2.5)))(lambda t, e, s: bql.Normal(jnp.log(t.a - s.time), sd=1))
    with pytest.raises(bql.ModelError, match=r"row 3 \(ID 1\).*starting values"):
        bql.fit(model, FRAME)


def test_what_a_flagged_row_holds_is_irrelevant():
    frame = FRAME.rename(columns={"CENS": "BLQ"}).astype({"DV": object})
    fits = [bql.fit(line, frame.assign(DV=frame.DV.where(frame.BLQ == 0, held))) for held in (0, -0.5, ".", 999)]
    assert all(fit.params == fits[0].params and bql.npde(fit).table().equals(bql.npde(fits[0]).table()) for fit in fits)


def test_progress_bar(capsys):
    bql.fit(line, FRAME, progress=True)
    assert "compiling" in capsys.readouterr().err
    bql.fit(line, FRAME, progress=False)
    assert not capsys.readouterr().err


def test_scattered_starts_on_the_example(fitted):
    start = {name: value * 3 ** (-1) ** k for k, (name, value) in enumerate(fitted.params.items())}
    assert bql.fit(oral.with_init(start), fitted.data).minus2ll == pytest.approx(fitted.minus2ll, abs=0.1)
