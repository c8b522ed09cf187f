import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxbql as bql
from jaxbql import Block, Diagonal, Positive, Real

THETA = dict(a=Positive(2), b=Positive(0.2, upper=1), c=Real(-1), d=Real(0, upper=3), e=Real(5, fixed=True))
MODEL = bql.model(theta=THETA, eta=[Block(var=dict(x=0.04, y=0.09, z=1), corr=0.2), Diagonal(sd=dict(w=0.5))])(print)


def test_names_and_starting_values():
    assert list(MODEL.init)[5:] == ["sd(x)", "sd(y)", "sd(z)", "corr(x,y)", "corr(x,z)", "corr(y,z)", "sd(w)"]
    assert MODEL.init["sd(y)"] == pytest.approx(0.3)
    changed = MODEL.with_init({"a": 3}).fix({"c": 0})
    assert (changed.init["a"], changed.init["c"], MODEL.init["a"]) == (3, 0, 2)
    assert set(MODEL.space.free) - set(changed.space.free) == {"c"}
    assert "e" in MODEL.free("e").space.free


@given(st.lists(st.floats(-4, 4), min_size=11, max_size=11))
def test_any_vector_is_a_valid_set_of_parameters(vector):
    params = MODEL.from_vector(np.array(vector))
    assert MODEL.with_init(params).to_vector() == pytest.approx(vector, abs=1e-9)  # with_init checks the bounds
    x = MODEL.space.for_kernel(MODEL.complete(params))
    root = np.array([draws[0] for draws in MODEL.space.etas(list(x[5:]), list(np.eye(4)), (1, 1)).values()])
    assert (root @ root.T)[1, 2] == pytest.approx(params["corr(y,z)"] * params["sd(y)"] * params["sd(z)"], abs=1e-9)


def test_one_correlation_can_be_held():
    model = MODEL.fix({"corr(y,z)": 0.1})
    assert model.from_vector(np.linspace(-0.5, 0.5, 10))["corr(y,z)"] == 0.1
    slope = jax.jit(jax.grad(lambda z: model.from_vector(z)["a"]))(model.to_vector())
    assert slope[0] == pytest.approx(2)


@pytest.mark.parametrize(
    ("declare", "words"),
    [
        (lambda: bql.model(theta=dict(a=Positive(-1)))(print), "a starts at -1"),
        (lambda: bql.model(theta=dict(a=3.0)), "Positive"),
        (lambda: Diagonal(sd=dict(a=1), var=dict(a=1)), "either"),
        (lambda: Diagonal(var=dict(a=-1)), r"var\(a\)"),
        (lambda: bql.model(eta=[Diagonal(sd=dict(a=1))] * 2), "twice"),
        (lambda: bql.model(eta=Block(sd=dict(a=1, b=1, c=1), corr=-0.9))(print), "positive definite"),
        (lambda: MODEL.with_init({"aa": 1}), "no parameter 'aa'"),
        (lambda: MODEL.complete({"a": 1}), "lack b"),
        (lambda: bql.Normal(0.0, sd=1, add=1), "either"),
        (lambda: bql.StudentT(0.0, df=0, sd=1), "df"),
    ],
)
def test_bad_declarations(declare, words):
    with pytest.raises(bql.ModelError, match=words):
        declare()


def test_vectors_with_leading_axes_come_back_in_their_shape():
    theta = dict(a=bql.Positive(1), b=bql.Real(0.5, 0, 1), c=bql.Real(2, fixed=True))
    model = bql.model(theta=theta, eta=bql.Block(sd=dict(u=1, v=1, w=1)))(None)
    z = np.random.default_rng(0).normal(size=(2, 3, 8))
    np.testing.assert_allclose(model.to_vector(model.from_vector(z)), z, atol=1e-12)
