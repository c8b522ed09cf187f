"""Array parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from jax.scipy.stats import multivariate_normal

import jaxbql as bql
from jaxbql import Positive, Real

GENERATOR = np.random.default_rng(0)
X, Y = GENERATOR.normal(size=(12, 2)), GENERATOR.normal(size=(12, 3))
FRAME = pd.DataFrame(X, columns=["A", "B"]).assign(ID=range(12)).loc[np.repeat(range(12), 3)]
FRAME = FRAME.assign(TIME=np.tile(range(3), 12), DV=Y.ravel()).reset_index(drop=True)


@bql.model(
    theta=dict(w=Real(GENERATOR.normal(size=(4, 2))), s=Positive(0.9), mean=Real([0.1, 0.2, 0.3], lower=[-1, -2, -3])),
    eta=bql.Diagonal(sd=dict(b=0.5)),
)
def network(theta, eta, subject):
    shift = jnp.tanh(theta.w @ jnp.array([subject.A, subject.B])).sum() / 4
    return bql.Normal(theta.mean[subject.time.astype(int)] + shift + eta.b, sd=theta.s)


@bql.model(theta=dict(w=Real(network.init["w"]), s=Positive(0.9), mean=Real(np.zeros(3))), eta=network.effects)
def through_the_effect(theta, eta, subject):
    """The same, written so that no part of it can be computed before the random effect."""
    shift = jnp.tanh((theta.w + 0 * eta.b) @ jnp.array([subject.A, subject.B])).sum() / 4
    return bql.Normal((theta.mean + eta.b)[subject.time.astype(int)] + shift, sd=theta.s)


def closed_form(p):
    means = p["mean"] + jnp.tanh(X @ p["w"].T).sum(1, keepdims=True) / 4
    return multivariate_normal.logpdf(Y, means, p["s"] ** 2 * np.eye(3) + p["sd(b)"] ** 2)


def assert_alike(found, expected, atol=1e-6):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=atol, strict=True), found, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", [network, pytest.param(through_the_effect, marks=pytest.mark.slow)], ids=lambda model: model.name
)
def test_gradients_scores_and_batches_keep_each_array_whole(model):
    lik, p = bql.Likelihood(model, FRAME), network.init
    total = jax.value_and_grad(lambda p: closed_form(p).sum())
    assert_alike(jax.value_and_grad(lik)(p), total(p))
    assert_alike(lik.scores(p), jax.jacfwd(closed_form)(p))
    many = {name: np.multiply.outer([1.0, 0.8], value) for name, value in p.items()}
    assert_alike(lik.batch(many, grad=True), jax.vmap(total)(many))


@pytest.mark.slow
@pytest.mark.parametrize("rule", [None, bql.Laplace()])
def test_the_hessian_and_a_jitted_gradient(rule):
    lik, p = bql.Likelihood(network, FRAME, integration=rule).near(network.init), network.init
    assert_alike(jax.hessian(lik)(p), jax.hessian(lambda p: closed_form(p).sum())(p), 1e-3)
    moved = p | dict(w=1.05 * p["w"])
    assert_alike(jax.jit(jax.grad(lik))(moved), jax.grad(lambda p: closed_form(p).sum())(moved))


def test_a_fit_has_arrays_and_its_tables_have_entries(tmp_path):
    model = network.fix({"w": 0})
    fit = bql.fit(model, FRAME)
    assert fit.converged and fit.params["w"].shape == fit.se["w"].shape == (4, 2)
    assert fit.params["mean"] == pytest.approx(Y.mean(0), abs=1e-3)
    assert fit.se["mean"] == pytest.approx([np.hypot(fit.params["s"], fit.params["sd(b)"]) / 12**0.5] * 3, rel=0.01)
    assert list(fit.table().index[[1, 2, 9]]) == list(fit.cov.index[[1, 2, 9]]) == ["w[0,1]", "w[1,0]", "mean[0]"]
    assert -2 * fit.likelihood(fit.params) == pytest.approx(fit.minus2ll) and "mean[2]" in repr(fit)
    assert_alike(bql.load_fit(fit.save(tmp_path / "fit.json"), model, FRAME).params, fit.params, 0)
    with pytest.raises(bql.ModelError, match=r"profile\(fit, 'mean\[0\]'\)"):
        bql.profile(fit, "mean")
    assert bql.profile(fit, "mean[1]").interval[0] == pytest.approx(fit.table().lower["mean[1]"], abs=0.1)


@given(arrays(float, (2, 12), elements=st.floats(-5, 5)))
def test_vectors_round_trip_with_an_entry_fixed(vector):
    model = network.fix({"w[1,0]": 7})
    params = model.from_vector(vector)
    assert params["w"].shape == (2, 4, 2) and (params["w"][:, 1, 0] == 7).all()
    assert params["mean"] == pytest.approx(np.exp(vector[:, 8:11]) - [1, 2, 3])
    assert model.to_vector(params) == pytest.approx(vector, abs=1e-9)
    assert model.to_vector(params | {"w[0,1]": 3.0})[:, 1].tolist() == [3, 3]


def closing_over(weights):
    return bql.model(theta=dict(s=Positive(1)))(lambda theta, eta, subject: bql.Normal(weights[0], sd=theta.s))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: network.to_vector(network.init | dict(w=np.ones((2, 4)))), r"w is given with shape \(2, 4\)"),
        (lambda: network.with_init(dict(mean=[1, 2])), r"declares it with shape \(3,\)"),
        (lambda: network.with_init(dict(mean=[0, -5, 0])), r"mean\[1\] starts at -5"),
        (lambda: network.to_vector(dict(s=1)), "lack w, mean, sd"),
        (lambda: Real([1, 2], lower=[0, 0, 0]), "arrays alike"),
        (lambda: Real([]), "no value"),
        (lambda: bql.Diagonal(sd=dict(b=[1, 2])), "Only theta can hold arrays"),
        (lambda: bql.model(theta={"w": Real([1]), "w[0]": Real(1)}), "another name"),
        (lambda: bql.model(theta=dict(w=Real(np.zeros(5001)))), "over the limit of 5,000"),
        (lambda: bql.fit(bql.model(theta=dict(w=Real(np.zeros(1001))))(print), FRAME), "at most 1,000.*optax"),
        (lambda: jax.grad(lambda w: bql.Likelihood(closing_over(w), FRAME)(dict(s=1)))(jnp.ones(2)), r"Real\(array\)"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(bql.ModelError, match=message):
        call()
