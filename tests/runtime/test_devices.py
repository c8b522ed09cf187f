import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxbql as bql
from jaxbql.runtime import devices
from jaxbql.runtime.lanes import map_last
from jaxbql.runtime.logarithm import vector_log

PROGRAM = """
import json, jax, numpy as np, jaxbql as bql
from reference import LINE, line, line_frame
fit = bql.fit(line, line_frame(41))
values = fit.likelihood.batch(LINE | {"mean": np.linspace(0, 2, 50)}).tolist()
replicates = bql.bootstrap(fit, 5).replicates["minus2ll"].tolist()
print(json.dumps([fit.device, [*fit.params.values(), *fit.se.values(), *values, *replicates]]))
"""


def environment(**settings):
    return os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])} | settings


def run(**settings):
    return json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment(**settings)))


@pytest.mark.slow
def test_sharded_results_equal_those_of_one_device():
    (name, sharded), (_, single) = (run(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=count) for count in "31")
    assert name.startswith("3 x") and sharded == pytest.approx(single, rel=1e-7)


@pytest.mark.gpu
@pytest.mark.skipif(jax.default_backend() != "gpu", reason="no GPU")
def test_gpu_results_equal_the_cpus():
    (name, gpu), (_, cpu) = run(), run(JAX_PLATFORMS="cpu")
    assert jax.devices()[0].device_kind in name and gpu == pytest.approx(cpu, rel=1e-5)


@bql.model(theta=dict(k=bql.Positive(1)), eta=bql.Diagonal(sd=dict(k=0.3)))
def saturable(theta, eta, subject):
    states = bql.pk.ode(lambda t, y: dict(y=-theta.k * jnp.exp(eta.k) * y.y / (1 + y.y)), subject, init=dict(y=0))
    return bql.Normal(states.y, add=1)


@pytest.mark.parametrize("model", [bql.examples.oral, saturable], ids=["closed form", "ODE"])
def test_kernels_lower_for_cuda_without_callbacks(model, monkeypatch):
    monkeypatch.setattr(devices, "platform", lambda: "gpu")
    frame = pd.DataFrame(dict(ID=1, TIME=[0, 1, 2], AMT=[9, 0, 0], DV=[None, 1, 1], CENS=[0, 0, 1], WT=70))
    likelihood = bql.Likelihood(model, frame)
    exported = jax.export.export(jax.jit(jax.value_and_grad(likelihood)), platforms=["cuda"])(model.init)
    assert exported.platforms == ("cuda",) and "custom_call" not in exported.mlir_module()


def test_map_last_equals_vmap():
    def function(a, b):
        looped = jax.lax.scan(lambda total, entry: (total * a + entry,) * 2, a, b)[1]
        return jnp.log(jnp.outer(b, looped)).sum(0), jnp.where(b > 1, a, 2.0)[::-1], b.sum()

    a, b = jnp.linspace(0.5, 2, 7), jnp.array([0.5, 1.5, 3])
    result = jax.jit(lambda a, b: map_last(function, a, b, mapped=(True, False)))(a, b)
    jax.tree.map(np.testing.assert_allclose, result, jax.vmap(function, (0, None), -1)(a, b))


def test_map_last_keeps_loops_of_unequal_length_and_their_derivative_rules():
    @jax.custom_jvp
    def halved(a, floor):
        return jax.lax.while_loop(lambda y: y > floor, lambda y: y / 2, a)

    halved.defjvp(lambda primals, tangents: (halved(*primals), 7 * primals[0] * tangents[0]))

    def mapped(a):
        return map_last(halved, a, jnp.asarray(1.0), mapped=(True, False))

    a = jnp.array([0.5, 3.0, 20.0])
    np.testing.assert_array_equal(mapped(a), [0.5, 0.75, 0.625])
    np.testing.assert_allclose(jax.grad(lambda a: mapped(a).sum())(a), 7 * a)


@given(st.one_of(st.floats(1e-300, 1e300), st.floats(0.5, 2), st.sampled_from([0.0, -1.0, np.inf, np.nan])))
def test_vector_log(x):
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(jax.jit(vector_log)(x), np.log(x), rtol=1e-15)


@pytest.mark.slow
def test_the_default_device_is_respected():
    program = """
import jax, pytest, jaxbql as bql
from jaxbql.runtime import cache
from reference import LINE, line, line_frame
with jax.default_device(jax.devices()[1]):
    fit = bql.fit(line, line_frame(41))
    assert bql.bootstrap(fit, 2).replicates.converged.all()
assert fit.device.startswith("CPU")
used = {device for kernel in cache._memory.values() for sharding in jax.tree.leaves(kernel.result().output_shardings)
        for device in sharding.device_set}
assert used == {jax.devices()[1]}, used
assert -2 * fit.likelihood(fit.params) == pytest.approx(fit.minus2ll)  # now on both
"""
    subprocess.run(
        [sys.executable, "-c", program], env=environment(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2"), check=True
    )
