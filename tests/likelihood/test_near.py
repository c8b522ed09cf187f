"""Likelihoods whose nodes were placed once, by `near` or by a fit, and likelihoods as pytrees."""

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import LINE, differences, line, line_frame, line_log_likelihood, oral_log_likelihood

import jaxbql as bql

FRAME = line_frame(30)
FAR = {"mean": -3.0, "slope": 0.5, "s": 0.1, "sd(b)": 4.0}


@pytest.fixture(scope="module")
def near():
    return bql.Likelihood(line, FRAME).near(LINE)


def test_a_fit_returns_the_function_that_it_maximised(fitted):
    value, gradient = jax.value_and_grad(fitted.likelihood)(fitted.params)
    assert -2 * value == pytest.approx(fitted.minus2ll, abs=1e-9)
    assert fitted.likelihood.integration_error == fitted.integration_error
    assert all(abs(gradient[name]) * se < 0.01 for name, se in fitted.se.items())
    hessian = (
        pd.DataFrame(jax.hessian(fitted.likelihood)(fitted.params)).astype(float).loc[list(fitted.se), list(fitted.se)]
    )
    assert np.sqrt(np.diag(np.linalg.inv(-hessian))) == pytest.approx(list(fitted.se.values()), rel=0.05)


@pytest.mark.parametrize("distance", [1.5, 8], ids=["near", "far"])
def test_a_fits_likelihood_away_from_the_estimates(fitted, distance):
    steps = distance * np.resize([1, -1, 1], len(fitted.se)) * [se / fitted.params[n] for n, se in fitted.se.items()]
    params = {
        name: value * np.exp(np.clip(step, -1, 1))
        for (name, value), step in zip(fitted.params.items(), steps, strict=True)
    }
    exact = oral_log_likelihood(fitted.data.to_frame(), params, 2**13).sum()
    assert 2 * fitted.likelihood(params) == pytest.approx(2 * exact, abs=fitted.tolerance)


@pytest.mark.slow
@given(st.floats(-6, 6), st.floats(-2, 1), st.floats(-1.5, 2), st.floats(-4, 1.5))
def test_right_wherever_it_is_called(near, mean, slope, log_s, log_sd):
    params = {"mean": mean, "slope": slope, "s": np.exp(log_s), "sd(b)": np.exp(log_sd)}
    expected = line_log_likelihood(FRAME, params, reach=80)
    assert near.per_subject(params) == pytest.approx(expected, abs=1e-3)


def test_it_states_its_error_and_so_does_a_rough_rule(near):
    exact = line_log_likelihood(FRAME, LINE).sum()
    assert 2 * abs(near(LINE) - exact) <= near.integration_error + 1e-9 < 0.1
    laplace = bql.Likelihood(line, FRAME, integration=bql.Laplace())
    assert laplace.integration_error is None
    assert laplace.near(LINE).integration_error == pytest.approx(2 * abs(float(laplace(LINE)) - exact), abs=1e-3)
    assert laplace.near(LINE)(FAR) == pytest.approx(float(laplace(FAR)), rel=1e-9)


@pytest.mark.slow
def test_transformations_agree_near_and_far(near):
    both = {name: np.array([1.05 * value, FAR[name]]) for name, value in LINE.items()}
    singles = [{name: values[k] for name, values in both.items()} for k in (0, 1)]
    expected = jax.tree.map(lambda *parts: np.array(parts), *map(jax.value_and_grad(near), singles))
    for result in (jax.jit(jax.vmap(jax.value_and_grad(near)))(both), near.batch(both, grad=True)):
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-8), result, expected)
    assert near.batch(both) == pytest.approx(expected[0], rel=1e-12)
    assert cloudpickle.loads(cloudpickle.dumps(near))(singles[0]) == expected[0][0]


@pytest.mark.slow
def test_the_hessian_against_a_dense_grid(near):
    params = LINE | {"mean": 1.1, "s": 0.55}
    hessian = jax.jit(jax.hessian(near))(params)
    for name in LINE:
        expected = differences(
            lambda p, n=name: differences(lambda q: line_log_likelihood(FRAME, q).sum(), p, 1e-3)[n], params, 1e-3
        )
        assert hessian[name] == pytest.approx(expected, rel=1e-3, abs=1e-2)


@pytest.mark.slow
def test_as_an_argument_it_compiles_once_for_studies_of_one_shape(near):
    traces, other = [], line_frame(30, seed=1)

    @jax.jit
    def value(likelihood, params):
        traces.append(None)
        return likelihood(params)

    assert value(near, LINE) == pytest.approx(line_log_likelihood(FRAME, LINE).sum(), abs=1e-4)
    second = bql.Likelihood(line, other).near(LINE)
    assert value(second, LINE) == pytest.approx(line_log_likelihood(other, LINE).sum(), abs=1e-4) and len(traces) == 1

    rebuilt = jax.tree.map(jnp.asarray, near)
    assert rebuilt(LINE) == near(LINE) and rebuilt.data is near.data
    assert rebuilt.integration_error == near.integration_error


def test_what_cannot_be_traced_is_refused(near):
    with pytest.raises(bql.ModelError, match="plain numbers"):
        jax.jit(lambda params: near.near(params)(params))(LINE)
    with pytest.raises(bql.ModelError, match="holds only its arrays"):
        jax.jit(lambda likelihood: likelihood.under("m5")(LINE))(near)
    with pytest.raises(bql.ModelError, match="parameters alone"):
        jax.grad(lambda likelihood: likelihood(LINE), allow_int=True)(near)
    with pytest.raises(bql.ModelError, match="third"):
        jax.grad(jax.grad(jax.grad(lambda mean: near(LINE | {"mean": mean}))))(1.0)
    with pytest.raises(bql.ModelError, match="bounds"):
        near.near(LINE | {"s": -1})


def test_typical_values_are_read_from_the_model():
    def function(t, e, s):
        product = t.a * (s.WT / 70) ** t.power * jnp.exp(e.product + e.occasion)
        summed = jax.nn.sigmoid(t.b + t.power * s.WT - 2 * e.summed)
        inside = bql.pk.ode(lambda _, y: [-t.c * jnp.exp(e.inside) * y.y], s, init=dict(y=1)).y
        return bql.Normal(product + summed + inside + t.a * jnp.sin(e.none), sd=1)

    effects = [
        bql.Diagonal(sd=dict(product=1, summed=1, inside=1, none=1)),
        bql.Diagonal(sd=dict(occasion=1), per="ID"),
    ]
    model = bql.model(theta=dict.fromkeys(["a", "b", "c", "power"], bql.Real(1)), eta=effects)(function)
    (part,) = bql.Likelihood(model, pd.DataFrame(dict(ID=1, TIME=[1, 2], DV=1, WT=35))).engine.parts
    x, data = jnp.array([2.0, 3.0, 5.0, 0.5, *[1] * 5]), part.kernels.unpacked(part.table.matrix.T)
    typical = np.ravel(part.kernels._conditional.integrand.typical(x[:, None], data))
    assert typical == pytest.approx([np.log(2 * 0.5**0.5), -(3 + 0.5 * 35) / 2, np.log(5), 0, 0])
