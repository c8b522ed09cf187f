import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.scipy.stats import norm
from scipy import integrate, stats

import jaxbql as bql
from jaxbql.quadrature import lattice, rules


def test_worked_example_with_three_nodes():
    rule = bql.FixedNodes([-1, 0, 1], [0.25, 0.5, 0.25])
    value = bql.integrate(
        lambda eta: jnp.log(jnp.interp(eta[0], rule.points[:, 0], np.array([12, 28.8, 20]) * 1e-5)), 1.0, rule
    )
    assert np.exp(value) == pytest.approx(0.000224, rel=1e-12)


def test_the_product_is_formed_before_integrating():
    def both(eta):
        return jnp.log(jnp.where(eta[0] < 0, jnp.array([0.1, 0.8]), jnp.array([0.8, 0.1]))).sum()

    assert np.exp(bql.integrate(both, [[1.0]], bql.FixedNodes([-1, 1], [0.5, 0.5]))) == pytest.approx(0.08)


@pytest.mark.parametrize("rule", [bql.Laplace(), bql.GaussHermite(2), bql.QuasiMonteCarlo(512)])
def test_normal_integrand_is_exact(rule):
    cov, y = np.array([[1.0, 0.6], [0.6, 2.0]]), np.array([4.0, -3.0])
    value = bql.integrate(lambda eta: norm.logpdf(y, eta, 0.1).sum(), cov, rule)
    expected = stats.multivariate_normal.logpdf(y, cov=cov + 0.01 * np.eye(2))
    assert value == pytest.approx(expected, abs=1e-5 if isinstance(rule, bql.QuasiMonteCarlo) else 1e-9)


def test_gradient_reaches_captured_values_and_the_covariance():
    def value(shift, variance):
        return bql.integrate(lambda eta: norm.logpdf(1.0, eta[0] + shift, 0.5), variance, bql.Laplace())

    expected = jax.grad(lambda m, v: norm.logpdf(1.0, m, jnp.sqrt(v + 0.25)), (0, 1))(0.3, 2.0)
    assert jax.grad(value, (0, 1))(0.3, 2.0) == pytest.approx(np.array(expected), rel=1e-7)


def test_two_modes_from_a_saddle():
    """The search starts where the gradient is zero and the curvature has the wrong sign."""
    value = bql.integrate(lambda eta: norm.logpdf(2.0, eta[0] ** 2, 0.1), 1.0, bql.GaussHermite(9))
    half = integrate.quad(lambda u: stats.norm.pdf(2, u * u, 0.1) * stats.norm.pdf(u), 0, 4, points=[2**0.5])[0]
    assert value == pytest.approx(np.log(2 * half), abs=1e-6)


def test_an_undefined_integrand_gives_nan():
    assert np.isnan(bql.integrate(lambda eta: jnp.log(eta[0] + 1), 1.0))


def test_bad_rules_are_refused_at_once():
    with pytest.raises(bql.ModelError, match="QuasiMonteCarlo"):
        bql.integrate(lambda eta: 0.0, np.eye(12), bql.GaussHermite(15))
    with pytest.raises(bql.ModelError, match="add to 1"):
        bql.FixedNodes([0, 1], [1, 1])
    with pytest.raises(bql.ModelError, match="one column"):
        bql.integrate(lambda eta: 0.0, np.eye(2), bql.FixedNodes([0], [1]))
    with pytest.raises(bql.ModelError, match="whole number"):
        bql.GaussHermite(2.5)


def test_lattice_shifts_are_uniform_and_follow_the_seed_and_size():
    def shifts(seeds, points):
        return np.asarray(lattice.shifts(jnp.asarray(seeds), lattice.construct(points, 3)))

    many = shifts(np.arange(4000), 64)
    assert stats.kstest(many.ravel(), "uniform").pvalue > 0.01
    assert np.array_equal(shifts([7], 64)[:, 0], many[:, 7])
    assert abs(np.corrcoef(many.ravel(), shifts(np.arange(4000), 256).ravel())[0, 1]) < 0.03


@given(st.lists(st.integers(0, 9), min_size=3, max_size=3).filter(lambda powers: sum(powers) <= 9))
def test_the_icosahedral_rule_has_the_normal_moments_to_degree_nine(powers):
    points, weights = rules.Icosahedral().nodes()
    expected = np.prod([stats.norm.moment(power) for power in powers])
    assert weights @ np.prod(points.T**powers, axis=1) == pytest.approx(expected, abs=1e-9)


@pytest.mark.slow
def test_the_derivative_by_a_variance_sees_a_jump():
    def value(variance):
        return bql.integrate(lambda eta: jnp.where(eta[0] > 1, 0.0, -3.0), variance, bql.QuasiMonteCarlo(4096))

    def exact(variance):
        return jnp.log(np.exp(-3) + (1 - np.exp(-3)) * norm.sf(1 / jnp.sqrt(variance)))

    assert jax.value_and_grad(value)(2.0) == pytest.approx(np.array(jax.value_and_grad(exact)(2.0)), abs=3e-3)
