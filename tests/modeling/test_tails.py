import jax
import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from jaxbql.modeling.tails import StandardNormal, StandardT, normal_quantile


@jax.jit
def derivatives(z):
    function, values = StandardNormal().log_cdf, []
    for _ in range(4):
        values.append(function(z))
        function = jax.grad(function)
    return values


def exact(z):
    with mpmath.workdps(120):
        z = mpmath.mpf(z)
        r = mpmath.npdf(z) / mpmath.ncdf(z)
        value = mpmath.log(mpmath.ncdf(z)) if z < 0 else mpmath.log1p(-mpmath.ncdf(-z))
        return [float(v) for v in (value, r, -r * (z + r), r * ((z + r) * (z + 2 * r) - 1))]


@pytest.mark.parametrize("z", [-1e8, -1e5, -1e4, -37.6, -20, -5, -1e-9, 0, 1e-9, 3.7, 3.8, 8, 30])
def test_log_cdf_through_the_third_derivative(z):
    assert derivatives(float(z)) == pytest.approx(exact(z), rel=1e-9, abs=0)


@given(st.floats(-60, 35))
def test_log_cdf_anywhere(z):
    assert derivatives(z) == pytest.approx(exact(z), rel=1e-9, abs=0)


@pytest.mark.parametrize("df", [0.5, 1, 4, 7.5, 30, 1000])
def test_student_t(df):
    z = np.array([-30, -8, -2, -0.3, 0, 0.1, 1.5, 6, 25.0])
    value, slope = jax.jit(jax.vmap(jax.value_and_grad(StandardT(df).log_cdf)))(z)
    assert value == pytest.approx(stats.t.logcdf(z, df), rel=1e-10, abs=1e-15)
    assert slope == pytest.approx(stats.t.pdf(z, df) / stats.t.cdf(z, df), rel=1e-10)


@given(st.floats(-37, 12))
def test_the_quantile_of_a_log_probability(exponent):
    log_chance = -np.exp(exponent)
    z, slope = jax.value_and_grad(normal_quantile)(log_chance)
    assert z == pytest.approx(special.ndtri_exp(log_chance), abs=1e-9)
    assert slope == pytest.approx(np.exp(log_chance - stats.norm.logpdf(special.ndtri_exp(log_chance))), rel=1e-6)
