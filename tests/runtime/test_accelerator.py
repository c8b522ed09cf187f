"""The layout that an 80 GB accelerator gets, run on whatever device is here, and what can be counted of it."""

import collections

import jax
import numpy as np
import pandas as pd
import pytest
from reference import LINE, line, line_frame, line_log_likelihood, oral_log_likelihood

import jaxbql as bql
from jaxbql.examples import oral
from jaxbql.likelihood.engine import Engine
from jaxbql.quadrature import refinement, sums
from jaxbql.quadrature.sums import Detail
from jaxbql.runtime import cache, devices
from jaxbql.runtime.rows import RowKernel


@pytest.fixture(scope="module")
def on_cpu():
    fit = bql.fit(oral, bql.examples.study())
    assert fit.data.n_subjects == 100
    return fit


@pytest.fixture(scope="module")
def counts(on_cpu):
    """Switches to the accelerator's layout, and counts the calls, the nodes that are wanted and those computed."""
    counted, side_by_side, run, call = collections.Counter(), sums.side_by_side, Engine.run, RowKernel.__call__

    def counting_steps(tile, shape, tiles, rows, width):
        def counting(numbers):
            counted["tiles"] += numbers.size
            return np.zeros_like(numbers)

        def spied(number, least, row):
            return tile(number + jax.pure_callback(counting, number, number, vmap_method="expand_dims"), least, row)

        return side_by_side(spied, shape, tiles, rows, width)

    def counting_nodes(engine, task, subjects, live, inputs, shared, nodes):
        if isinstance(task, Detail):
            counted["tile size"] = shared.table.shape[-1]
            jax.debug.callback(lambda wanted: counted.update(wanted=int(wanted)), (live * nodes).sum())
        return run(engine, task, subjects, live, inputs, shared, nodes)

    def counting_calls(*arguments):
        counted["calls"] += 1
        return call(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "platform", lambda: "gpu")
        patch.setattr(devices, "memory", lambda: 80 * 2**30)
        patch.setattr(cache, "_memory", collections.OrderedDict())
        patch.setattr(cache, "_path", lambda key: None)
        patch.setattr(sums, "side_by_side", counting_steps)
        patch.setattr(Engine, "run", counting_nodes)
        patch.setattr(RowKernel, "__call__", counting_calls)
        yield counted
    jax.clear_caches()


def padding(counts):
    jax.effects_barrier()
    return 1 - counts["wanted"] / (counts["tiles"] * counts["tile size"])


@pytest.fixture(scope="module")
def fit(on_cpu, counts):
    fit = bql.fit(oral, on_cpu.data)
    return fit, counts["calls"], padding(counts)


def test_a_small_fit_is_the_same_in_few_calls_with_little_padding(on_cpu, fit):
    fit, calls, share = fit
    assert fit.params == pytest.approx(on_cpu.params, rel=1e-5)
    assert fit.se == pytest.approx(on_cpu.se, rel=1e-3, nan_ok=True)
    assert calls < 120 and share < 0.5


def test_one_hard_subject_fills_the_device_in_bounded_memory(fit, counts):
    likelihood = fit[0].likelihood
    hard = refinement.at_levels(likelihood.placement.select(np.array([0])), np.array([5]))
    counts.clear()
    value = refinement.sums_at(likelihood.engine, hard, fit[0].x)[1][0, 0]
    expected = oral_log_likelihood(fit[0].data.to_frame().query("ID == 1"), fit[0].params, 2**14)
    assert value == pytest.approx(expected[0], abs=1e-4)
    assert counts["wanted"] > 10**5 and counts["calls"] == 1 and padding(counts) < 0.1


@pytest.mark.slow
def test_a_bootstrap_shares_its_calls(fit, counts):
    counts.clear()
    assert bql.bootstrap(fit[0], 40).replicates.converged.all()
    assert counts["calls"] < 200 and padding(counts) < 0.1


@pytest.mark.slow
def test_a_batch_is_one_program_with_little_padding(counts):
    frame, means = line_frame(100), np.linspace(0.9, 1.1, 700)
    likelihood = bql.Likelihood(line, frame).near(LINE)
    counts.clear()
    likelihood.batch(LINE | {"mean": means})
    assert counts["calls"] == 0 and padding(counts) < 0.1

    means[-1] = 9  # so far off that its nodes are placed afresh
    expected = [line_log_likelihood(frame, LINE | {"mean": mean}, reach=80).sum() for mean in means[[0, -1]]]
    assert np.asarray(likelihood.batch(LINE | {"mean": means}))[[0, -1]] == pytest.approx(expected, abs=0.01)


@pytest.mark.slow
def test_the_widest_kernel_needs_a_small_part_of_the_memory(fit, counts, monkeypatch):
    def analysed(key, lower, quick):
        raise StopIteration(lower().compile().memory_analysis().temp_size_in_bytes)

    monkeypatch.setattr("jaxbql.runtime.rows.executable", analysed)
    likelihood = fit[0].likelihood
    many = refinement.sites.join([refinement.at_levels(likelihood.placement, np.ones(100, int))] * 660)
    with pytest.raises(StopIteration) as stopped:
        refinement.sums_at(likelihood.engine, many._replace(anchor=None), fit[0].x)
    assert 10**8 < stopped.value.value < 2 * 2**30


@pytest.mark.slow
@pytest.mark.parametrize("share", [1, 1 - 1e-12], ids=["chain", "factored"])
def test_correlated_runs_and_arrays_in_this_layout(counts, share):
    @bql.model(theta=dict(w=bql.Real([0.0, 0.0])))
    def runs(theta, eta, subject):
        return bql.Normal(theta.w.sum(), sd=1.0, corr=bql.Serial(0.8, share=share))

    frame = pd.DataFrame(dict(ID=[1, 1, 2, 2, 2], TIME=[0, 1, 0, 1, 2], DV=[-1, -1, 0.5, -1, 0], CENS=[1, 1, 0, 1, 0]))
    values = bql.Likelihood(runs, frame).per_subject(runs.init)
    assert np.asarray(values) == pytest.approx([-2.32650368, -7.31612732], abs=1e-5)


@pytest.mark.slow
def test_individuals_and_a_forecast_are_those_of_the_cpu(on_cpu, counts):
    patient = on_cpu.data.to_frame().query("ID == 1")
    table = bql.individuals(on_cpu.model, patient, window=(0, 24)).table().set_index("name")
    assert table["mode"].iloc[:3].to_numpy() == pytest.approx(on_cpu.etas.loc[1], abs=1e-5)
    assert table["mode"]["Ctrough"] == pytest.approx(bql.predict(on_cpu, times=[24], eta=on_cpu.etas).IPRED[0], 1e-4)
    assert bql.forecast(on_cpu.model, patient).table()["median"][8] == pytest.approx(table["median"]["Ctrough"], 0.01)
