import os
import signal
import threading
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_all_start_methods, get_context

import numpy as np
import pandas as pd
import pytest
from reference import LINE, line, line_fit, line_frame

import jaxbql as bql
from jaxbql.fitting.job import Job
from jaxbql.likelihood.engine import Engine

FRAME = line_frame().assign(ARM=lambda f: np.where(f.ID <= 10, "a", "b"))


@pytest.fixture(scope="module")
def fit():
    return bql.fit(line, FRAME)


def test_fit_many_equals_single_fits_and_survives_failures():
    datasets = [FRAME, FRAME.assign(CENS=2), line_frame(25, seed=1, times=(0, 2, 4)), FRAME.assign(DV=1e200, CENS=0)]
    fits = bql.fit_many(line, datasets)
    assert [fit.converged for fit in fits] == [True, False, True, False] and "CENS" in fits[1].verdict
    for k in (0, 2):
        alone = bql.fit(line, datasets[k])
        assert fits[k].params == pytest.approx(alone.params, rel=1e-9) and fits[k].se == pytest.approx(
            alone.se, rel=1e-6
        )


@pytest.mark.slow
def test_compare_methods():
    result = bql.compare_methods(line, FRAME.drop(columns="LLOQ").eval("DV = DV + 5"))
    assert list(result.fits) == ["m3", "m4-omit", "m4-beal", "m5", "m6", "m7"] and "lloq=" in result.skipped["m2"]
    assert result.table().loc[("slope", "m4-omit"), "estimate"] == pytest.approx(
        line_fit(FRAME, True)[0]["slope"], abs=1e-3
    )
    assert "minus2ll" not in result.table() and "not comparable" in str(result) and len(result.plot().axes) == 4


def test_a_bootstrap_replicate_is_the_fit_of_its_resample(fit):
    result = bql.bootstrap(fit, 100, seed=1, strata="ARM")
    counts = result.weights(3).astype(int)
    assert (counts[:10].sum(), counts.sum()) == (10, 40)
    copies = [FRAME[label == FRAME.ID].assign(ID=k) for k, label in enumerate(np.repeat(range(1, 41), counts))]
    assert result.replicates.loc[3, list(LINE)].to_dict() == pytest.approx(line_fit(pd.concat(copies))[0], abs=2e-3)
    sandwich = bql.fit(line, FRAME, covariance="sandwich").se
    assert result.table().se.to_dict() == pytest.approx(sandwich, rel=0.25) and len(result.plot().axes) == 4


@pytest.mark.parametrize("pool", [ThreadPoolExecutor, partial(ProcessPoolExecutor, mp_context=get_context("spawn"))])
def test_same_result_however_the_work_is_split(fit, pool):
    with pool(2) as executor:
        spread = bql.bootstrap(fit, 20, seed=5, executor=executor)
    pd.testing.assert_frame_equal(spread.replicates, bql.bootstrap(fit, 30, seed=5).replicates.head(20), rtol=1e-8)


@pytest.mark.skipif("fork" not in get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_pool_that_forks_is_refused_before_it_can_deadlock(fit):
    with ProcessPoolExecutor(1, get_context("fork")) as executor, pytest.raises(bql.ModelError, match="spawn"):
        bql.bootstrap(fit, 2, executor=executor)


def test_whole_fits_come_back_from_an_executor(fit):
    with ThreadPoolExecutor(1) as executor:
        (other,) = bql.fit_many(line, FRAME, executor=executor)
    assert other.params == pytest.approx(fit.params) and other.likelihood(LINE) == pytest.approx(fit.likelihood(LINE))


@pytest.mark.slow
def test_dask_cluster_that_loses_a_worker(fit):
    from distributed import Client, LocalCluster

    options = dict(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        victim, executor, killed = next(iter(client.run(os.getpid).values())), client.get_executor(), threading.Lock()
        submit = executor.submit

        def submit_and_watch(*args):
            future = submit(*args)
            future.add_done_callback(lambda _: killed.acquire(blocking=False) and os.kill(victim, signal.SIGKILL))
            return future

        executor.submit = submit_and_watch
        spread = bql.bootstrap(fit, 80, seed=5, executor=executor)
    assert killed.locked()
    pd.testing.assert_frame_equal(spread.replicates, bql.bootstrap(fit, 80, seed=5).replicates, rtol=1e-8)


@pytest.fixture
def interruptible():
    """A background job inherits an ignored SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("cancel", [True, False], ids=["cancelled", "shut down"])
def test_an_executor_that_gives_up_loses_no_finished_fit(fit, cancel):
    class GivesUp(Executor):
        submitted = 0

        def submit(self, function, *args):
            self.submitted += 1
            future = Future()
            if self.submitted == 1:
                future.set_result(function(*args))
            elif cancel:
                future.cancel()
            else:
                raise RuntimeError("cannot schedule new futures after shutdown")
            return future

    result = bql.bootstrap(fit, 20, seed=5, executor=GivesUp())
    pd.testing.assert_frame_equal(result.replicates.head(8), bql.bootstrap(fit, 8, seed=5).replicates, rtol=1e-8)
    assert result.verdict == "8 of 20 fits converged; 12 failed and are left out."


def test_an_error_in_a_shared_kernel_call_fails_only_the_fit_at_fault(fit, monkeypatch):
    run = Engine.run

    def fails_for_the_second(engine, task, subjects, *args):
        if ((subjects >= 40) & (subjects < 80)).any():
            raise MemoryError("no room")
        return run(engine, task, subjects, *args)

    monkeypatch.setattr(Engine, "run", fails_for_the_second)
    first, second, third = bql.fit_many(line, [FRAME] * 3)
    assert first.params == third.params == pytest.approx(fit.params) and "no room" in second.verdict


def test_ctrl_c_keeps_finished_replicates(fit, monkeypatch, interruptible):
    run, ended = Job.run, []

    def run_and_interrupt(*args):
        result = run(*args)
        ended.append(None)
        if len(ended) == 10:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return result

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="Interrupted"):
        patch.setattr(Job, "run", run_and_interrupt)
        stopped = bql.bootstrap(fit, 5000, seed=5)
    kept = stopped.replicates[stopped.replicates.converged]
    assert 5 <= len(kept) < 500 and "interrupted" in stopped.verdict
    pd.testing.assert_frame_equal(
        kept, bql.bootstrap(fit, kept.index.max() + 1, seed=5).replicates.loc[kept.index], rtol=1e-8
    )


def test_profile_interval_ends_where_the_likelihood_ratio_does(fit):
    result = bql.profile(fit, "sd(b)")
    rises = [bql.fit(line.fix({"sd(b)": end}), FRAME).minus2ll - fit.minus2ll for end in result.interval]
    assert (
        rises == pytest.approx([3.841, 3.841], abs=0.05)
        and result.interval[0] < fit.params["sd(b)"] < result.interval[1]
    )
    assert len(result.plot().axes) == 1


@pytest.mark.parametrize(("unit", "start"), [(1, 1), (1, 1e-5), (1e4, 1e4), (1e-4, 1e-4)])
def test_profile_of_a_variance_at_zero_from_any_start_and_in_any_unit(unit, start):
    frame = line_frame(params=LINE | {"sd(b)": 0.0}, lloq=-9).drop(columns=["CENS", "LLOQ"])
    frame["DV"] = unit * (frame.DV - frame.groupby("ID").DV.transform("mean") / 2)
    model = line.with_init({"s": unit, "sd(b)": start})
    fit = bql.fit(model, frame)
    lower, upper = bql.profile(fit, "sd(b)").interval
    rise = bql.fit(model.fix({"sd(b)": upper}), frame).minus2ll - fit.minus2ll
    assert lower == 0 and rise == pytest.approx(3.841, abs=0.1)


def test_simulation_study_shows_the_cost_of_omission():
    result = bql.simulation_study(line, FRAME, 60, ["m3", "m4-omit"], seed=1, params=LINE)
    kept, omitted = (result.table().loc[(method, "slope")] for method in ("m3", "m4-omit"))
    assert abs(kept["bias%"]) < 4 and kept["coverage%"] > 85 and omitted["bias%"] > 15 and omitted["coverage%"] < 40
    estimates, se = result.replicates.loc["m3", "slope"], result.errors.loc["m3", "slope"]
    assert kept["coverage%"] == pytest.approx(100 * (abs(estimates + 0.4) < 1.959964 * se).mean())
    assert len(result.plot().axes) == 2


def test_a_parameter_named_like_a_column_is_refused():
    theta = dict(status=bql.Real(0), distance=bql.Positive(1))
    model = bql.model(theta=theta)(lambda t, e, s: bql.Normal(t.status, sd=t.distance))
    fit = bql.fit(model, FRAME)
    for call in (
        lambda: bql.bootstrap(fit),
        lambda: bql.profile(fit, "status"),
        lambda: bql.simulation_study(model, FRAME),
        lambda: bql.influence(fit),
    ):
        with pytest.raises(bql.ModelError, match="another name"):
            call()
