"""Optima and standard errors on sparse, kinked, jumping and badly scaled designs, and from distant starts."""

import hard
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import sweep
from reference import line, line_frame
from scipy import optimize, special, stats

import jaxbql as bql
from jaxbql import Positive
from jaxbql.examples import TRUTH, oral
from jaxbql.fitting import control


@pytest.mark.parametrize("name", hard.CASES)
def test_against_reference_fits_however_the_subjects_are_numbered(shared, name):
    case = hard.CASES[name]
    first, second = (bql.fit(case.model, case.data(shared, numbering)) for numbering in (0, 1))
    for fit in (first, second):
        minus2ll, estimate, se = case.errors(fit, shared)
        assert fit.converged and minus2ll < 0.15 and estimate < 0.15 and se < (0.12 if name == "warfarin" else 0.06)
    assert first.se_error < 0.05


@pytest.mark.parametrize("number", [3, 8], ids=["one sample each", "random lag"])
@pytest.mark.slow
def test_simulated_studies_against_an_independent_integrator(number):
    check = sweep.check(number)
    assert check.fit.converged and not check.findings()["Any miss"], str(check)


def test_renumbering_changes_nothing(fitted):
    frame = fitted.data.to_frame()
    again = bql.fit(oral, frame.assign(ID=1000 - frame.ID))
    assert (again.params, again.se) == (fitted.params, fitted.se)


def test_with_almost_no_residual_error_the_subjects_are_known():
    truth = TRUTH | dict(add=1e-6, prop=1e-4)
    fit = bql.fit(oral, bql.simulate(oral, bql.examples.design(30, 0.01), truth, seed=2))
    for name in ("cl", "v", "ka"):
        sd = fit.params[f"sd({name})"]
        assert fit.se[name] == pytest.approx(fit.params[name] * sd / 30**0.5, rel=0.01)
        assert fit.se[f"sd({name})"] == pytest.approx(sd / 60**0.5, rel=0.01)


@pytest.mark.parametrize(("unit", "slope"), [(1e4, bql.Real(0)), (1e-4, bql.Real(0)), (1, bql.Real(1e-3, -1e6, 1e6))])
def test_units_and_bounds_change_no_standard_error_in_a_small_study(unit, slope):
    frame = line_frame(8)
    expected = bql.fit(line, frame)
    model = bql.model(theta=dict(mean=bql.Real(0), slope=slope, s=Positive(1)), eta=line.effects)(line.function)
    fit = bql.fit(model, frame.assign(TIME=unit * frame.TIME))
    assert fit.converged and fit.se == pytest.approx(expected.se | {"slope": expected.se["slope"] / unit}, rel=0.005)


TIMES = np.arange(0, 13, 2.0)


def onset_frame():
    generator = np.random.default_rng(3)
    values = 4.0 * (5 * np.exp(generator.normal(0, 0.35, (40, 1))) < TIMES) + generator.normal(0, 0.8, (40, 7))
    return pd.DataFrame(dict(ID=np.repeat(range(40), 7), TIME=np.tile(TIMES, 40), DV=values.ravel()))


def test_a_jump_at_a_random_time():
    """The likelihood is a finite sum over the intervals in which the onset can lie."""
    frame = onset_frame()

    @bql.model(theta=dict(onset=Positive(4), a=Positive(3), s=Positive(0.5)), eta=bql.Diagonal(sd=dict(onset=0.3)))
    def step(theta, eta, subject):
        return bql.Normal(jnp.where(subject.time > theta.onset * jnp.exp(eta.onset), theta.a, 0), sd=theta.s)

    def minus2ll(logs):
        onset, a, s, sd = np.exp(logs)
        chances = np.diff(stats.lognorm.cdf([*TIMES, np.inf], sd, scale=onset))
        fits = stats.norm.logpdf(frame.DV.to_numpy().reshape(-1, 1, 7), a * (TIMES[:, None] < TIMES), s).sum(2)
        return -2 * special.logsumexp(fits, b=chances, axis=1).sum()

    fit, best = bql.fit(step, frame), optimize.minimize(minus2ll, np.log([5, 4, 0.8, 0.35]))
    hessian = optimize.approx_fprime(best.x, lambda z: optimize.approx_fprime(z, minus2ll, 1e-4), 1e-4) / 2
    se = np.exp(best.x) * np.sqrt(np.diag(np.linalg.inv(hessian)))
    assert fit.converged and fit.minus2ll == pytest.approx(best.fun, abs=0.1)
    assert (abs(list(fit.params.values()) - np.exp(best.x)) < 0.1 * se).all()
    assert list(fit.se.values()) == pytest.approx(se, rel=0.05)


def test_a_jump_that_no_derivative_sees_is_named():
    model = bql.model(theta=dict(onset=Positive(3.9), a=Positive(3), s=Positive(0.5)))(
        lambda t, e, s: bql.Normal(jnp.where(s.time > t.onset, t.a, 0), sd=t.s)
    )
    fit = bql.fit(model, onset_frame())
    assert not fit.converged and "The model jumps as onset changes" in fit.verdict


def test_standard_errors_that_no_rule_fixes_spoil_the_verdict_but_not_the_profile(monkeypatch):
    monkeypatch.setattr(control, "SE_TOLERANCE", 1e-30)
    fit = bql.fit(line, line_frame(4))
    assert not fit.converged and "numerical error" in fit.verdict and "standard errors" in fit.verdict
    monkeypatch.undo()
    assert np.isfinite(bql.profile(fit, "mean").interval).all()


def test_laplaces_standard_errors_are_measured_against_the_exact_ones():
    frame = line_frame(times=(1, 3), lloq=0.5)
    laplace, exact = bql.fit(line, frame, integration=bql.Laplace()), bql.fit(line, frame)
    assert exact.se_error < 0.005 < laplace.se_error < 0.5
    assert np.isnan(bql.fit(line, frame, covariance=None).se_error)


@pytest.mark.slow
def test_the_higher_of_two_flip_flop_maxima_is_found_and_the_other_reported():
    model, data = hard.two_compartment, hard.two_compartment_study(8)
    fit = bql.fit(model.with_init(dict(cl=8.2, v=12, q=5.8, vp=84, ka=0.5)), data)
    assert fit.converged and fit.minus2ll == pytest.approx(bql.fit(model, data).minus2ll, abs=0.1)
    assert abs(fit.params["v"] - model.init["v"]) < 2 * fit.se["v"]
    ((minus2ll, params),) = fit.other_maxima
    assert minus2ll > fit.minus2ll + 4 and params["v"] < 15 and "Other maxima" in str(fit)


@pytest.mark.slow
def test_an_ode_model_is_searched_too():
    @bql.model(
        theta=dict(cl=Positive(5), v=Positive(40), ka=Positive(1.2), s=Positive(0.1)), eta=bql.Diagonal(sd=dict(v=0.4))
    )
    def model(theta, eta, subject):
        v = theta.v * jnp.exp(eta.v)
        y = bql.pk.ode(
            lambda t, y: [-theta.ka * y.a, theta.ka * y.a - theta.cl / v * y.c], subject, init=dict(a=0, c=0)
        )
        return bql.LogNormal(y.c / v, sd=theta.s)

    data = bql.simulate(model, bql.examples.design(12, 0.05), seed=1)
    fit = bql.fit(model.with_init({"v": 4, "ka": 0.125}), data)
    assert fit.converged and all(abs(fit.params[n] - model.init[n]) < 3 * fit.se[n] for n in model.theta)
