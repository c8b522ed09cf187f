"""Every speed table in docs/speed.md."""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial

import features
import harness
import jax
import jax.numpy as jnp
import nonmem_runs
import numpy as np
import pandas as pd
import published
import realistic
import studies
from harness import SCRATCH, against, seconds, timed
from studies import TIMES, oral1, simulated, workload

import jaxbql as bql


def warm(function, repeats=3):
    function()
    return timed(function, repeats)


def available(*names):
    """Each name with its model and file. The published cases are left out without the shared folder."""
    for name in names:
        if found := (realistic.case(name) if name in realistic.CASES else workload(name)):
            yield name, *found


def kind(name):
    """The name of a workload's model, here and for the peers."""
    return "occasions" if name.startswith("occasions") else name.split("_")[0]


def tmb():
    for name, model, path in available(
        "oral1_100", "oral1_1000", "oral1_10000", "oral2_100", "oral2_1000", "occasions4_100"
    ):
        repeats = 1 if name in ("oral1_10000", "oral2_1000") else 3
        data, peer = bql.read_data(path), harness.tmb(kind(name), path, repeats)
        quick, laplace = warm(partial(bql.fit, model, data, integration=bql.Laplace()), repeats)
        full, exact = warm(partial(bql.fit, model, data), repeats)
        assert exact.converged and laplace.converged and (not peer or abs(laplace.minus2ll - peer[1]) < 0.01)
        yield {
            "Workload": name,
            "TMB": seconds(peer[0]) if peer else "missing",
            "`Laplace()`": f"{seconds(quick)}, {against(peer, quick)}",
            "Exact": f"{seconds(full)}, {against(peer, full)}",
            "Laplace's -2LL less the exact one": f"{laplace.minus2ll - exact.minus2ll:.1f}",
        }
    model, path = workload("oral1_100")
    peer = harness.tmb_bootstrap("oral1", path, 200)
    took, result = timed(partial(bql.bootstrap, bql.fit(model, path), 200))
    assert result.replicates.converged.all()
    yield {
        "Workload": "`bootstrap` of oral1_100, 200 replicates",
        "TMB": seconds(peer[0]) if peer else "missing",
        "Exact": f"{seconds(took)}, {against(peer, took)}",
    }


def around(fit, count):
    """Parameter vectors from the estimates' normal distribution on the unconstrained scale, as a sampler visits."""
    model, free = fit.model, fit.model.space.free
    slopes = jax.jacfwd(model.from_vector)(jnp.asarray(model.to_vector()))
    inverse = np.linalg.inv([slopes[name] for name in free])
    covariance = inverse @ fit.cov.loc[free, free].to_numpy() @ inverse.T
    return model.from_vector(np.random.default_rng(0).multivariate_normal(model.to_vector(), covariance, count))


def likelihood():
    for name in ("oral1_100", "oral1_1000", "oral2_100"):
        model, path = workload(name)
        fits = {"Exact": bql.fit(model, path), "`Laplace()`": bql.fit(model, path, integration=bql.Laplace())}
        vectors = around(fits["Exact"], 100)
        singles = [{key: float(values[k]) for key, values in vectors.items()} for k in range(100)]
        peer = harness.tmb_gradient(name[:5], path, vectors)

        def beside(took, peer=peer):
            return f"{1e3 * took:.3g} ms, {against(peer and (peer,), took)}"

        row = {"Workload": name, "TMB": f"{1e3 * peer:.3g} ms" if peer else "missing"}
        for label, fit in fits.items():
            function = jax.jit(jax.value_and_grad(fit.likelihood))
            row[label] = beside(warm(lambda f=function, s=singles: [jax.block_until_ready(f(p)) for p in s])[0] / 100)
        yield row | {"`batch`": beside(warm(partial(fits["Exact"].likelihood.batch, vectors))[0] / 100)}


def derivatives():
    calls = {
        "fit": "bql.fit(model, path)",
        "grad": "jax.grad(lik)(model.init)",
        "hessian": "jax.hessian(lik)(model.init)",
    }
    for name in ("oral1_100", "oral1_1000", "oral2_100"):
        model, path = workload(name)
        setting = (
            f"import sys; sys.path.insert(0, {str(harness.HERE)!r}); import jax, outside, jaxbql as bql; "
            f"model, path = outside.{name[:5]}, {str(path)!r}; lik = bql.Likelihood(model, path); "
        )
        cold = {key: script("off", "-c", setting + call)[0] for key, call in calls.items()}
        took = warm(partial(bql.fit, model, bql.read_data(path)))[0]
        afresh = warm(partial(jax.hessian(bql.Likelihood(model, path)), model.init))[0]
        yield {
            "Workload": name,
            "Cold fit": seconds(cold["fit"]),
            "Cold `grad`": f"{cold['grad'] / cold['fit']:.2f}",
            "Cold `hessian`": f"{cold['hessian'] / cold['fit']:.2f}",
            "Warm `hessian`": f"{afresh / took:.2f}",
        }


def script(cache, *arguments):
    """Seconds for a whole process, and what it printed."""
    environment = os.environ | {"JAXBQL_CACHE": str(cache)}
    return timed(lambda: subprocess.check_output([sys.executable, *map(str, arguments)], env=environment, text=True))


def one_fit(cache, name, path, *options):
    """What one_fit.py measured, with the seconds of its whole process before any report."""
    took, printed = script(cache, harness.HERE / "one_fit.py", name, path, *options)
    measured = json.loads(printed.splitlines()[-1])
    return measured | {"process": took - measured.get("report", 0)}


def audit():
    if not harness.SHARED:
        return
    stream = harness.SHARED / "nonmem/expo1_106" / nonmem_runs.index().stream["expo1_106"]
    with tempfile.TemporaryDirectory() as out:
        whole = script("off", "-m", "jaxbql", "audit", stream, "--read", "lloq=10", "--out", out)[0]
        alone = script("off", "-m", "jaxbql", "fit", f"{out}/model.py", f"{out}/data.csv", "--method", "m4-omit")[0]
    yield {
        "`jaxbql fit`, with no report": seconds(alone),
        "`jaxbql audit`": seconds(whole),
        "Ratio": f"{whole / alone:.1f}",
    }


def nlmixr2():
    peers = {}
    for name, _, path in available("oral1_100", "saturable_100", "pkpd", "turnover", "nimotuzumab"):
        theirs = "turnover" if name == "pkpd" else kind(name)
        if theirs not in peers:
            peers[theirs] = harness.nlmixr2(theirs, path)
        with tempfile.TemporaryDirectory() as cache:
            ours = one_fit(cache, kind(name), path)
        yield {
            "Workload": name,
            "nlmixr2": seconds(peers[theirs][0]) if peers[theirs] else "missing",
            "First run": f"{seconds(ours['process'])}, {against(peers[theirs], ours['process'])}",
            "Converged": "yes" if ours["converged"] else "no",
        }


def reports():
    for name, _, path in available("oral1_100", "saturable_100", "occasions4_100", "pkpd"):
        with tempfile.TemporaryDirectory() as cache:
            ours = one_fit(cache, kind(name), path, "--report")
        yield {
            "Workload": name,
            "Report": seconds(ours["report"]),
            "Over the first fit": f"{ours['report'] / ours['fit']:.2f}",
        }


def designs():
    os.environ["JAXBQL_CACHE"] = "off"
    borrowed = [(name, *run()) for name, run in published.RUNS.items() if harness.SHARED]
    for name, model, data in [*studies.untuned(), *borrowed]:
        bql.runtime.cache._memory.clear()
        cold, _ = timed(partial(bql.fit, model, data))
        took, fit = timed(partial(bql.fit, model, data))
        yield {
            "Design": name,
            "Cold": seconds(cold),
            "Warm": seconds(took),
            "Converged": "yes" if fit.converged else "no",
        }
    del os.environ["JAXBQL_CACHE"]


def growth():
    def row(case, took, base):
        return {"Case": case, "Time": seconds(took), "Ratio": f"{took / base:.1f}"}

    def held(data):
        return bql.fit(oral1.fix(bql.examples.TRUTH), data)

    def fit_time(model, data, repeats=3):
        return warm(partial(bql.fit, model, data), repeats)[0]

    few, many = (
        one_fit(SCRATCH / "kernels", "oral1", studies.as_file("many", simulated(oral1, n))) for n in (10**4, 10**5)
    )
    yield row(f"100,000 subjects, in {many['memory']:.1f} GB, over 10,000", many["fit"], few["fit"])
    regimens = (simulated(oral1, 20, np.linspace(3, 12 * n - 3, n // 2), II=12, ADDL=n - 1) for n in (730, 73))
    yield row("730 doses and 365 samples a subject, over a tenth", *(warm(partial(held, data))[0] for data in regimens))
    uneven = simulated(oral1, 1000, lambda k: TIMES[1::2] if k else np.linspace(0.25, 36, 1000))
    even = simulated(oral1, 1000, TIMES[[0, 1, 3, 5, 7, 9]])
    yield row(
        "One subject with 1,000 records among 999 with 5, over even", fit_time(oral1, uneven), fit_time(oral1, even)
    )
    if cases := list(available("occasions12_50", "occasions4_100")):
        yield row("occasions12_50 over occasions4_100", *(fit_time(model, path, 1) for _, model, path in cases))
    series = (held(simulated(oral1, 100, np.geomspace(0.25, 36, n))) for n in (100, 10))
    yield row("`npde` with 100 records a subject, over 10", *(warm(partial(bql.npde, fit), 1)[0] for fit in series))
    path = studies.as_file("million", simulated(oral1, 91_000))
    readers = (timed(partial(read, path), 2)[0] for read in (bql.read_data, pd.read_csv))
    yield row("`read_data` of a million rows, over `pandas.read_csv`", *readers)


def correlation():
    def row(case, took, base):
        return {"Case": case, "Time": seconds(took), "Ratio": f"{took / base:.1f}"}

    def fits(*pairs):
        return [warm(partial(bql.fit, *pair))[0] for pair in pairs]

    serial = features.serial()
    if harness.SHARED:
        data, loads = bql.read_data(harness.SHARED / "workloads/serial_100.csv"), features.viral_loads(harness.SHARED)
        yield row("Fit of serial_100 with `Serial`, over independent residuals", *fits((serial, data), (oral1, data)))
        yield row(
            "The same for the UTI viral loads", *fits((features.viral("VISIT"), loads), (features.viral(), loads))
        )
    designs = (features.serial_design(100, np.geomspace(0.5, 36, n)) for n in (120, 12))
    long, short = (bql.simulate(serial, design, features.SERIAL_TRUTH, seed=0) for design in designs)
    gradients = (partial(jax.grad(bql.Likelihood(serial, data)), features.SERIAL_TRUTH) for data in (long, short))
    yield row("Gradient with `Serial` and 120 records a subject, over 12", *(warm(each)[0] for each in gradients))
    yield row("The same for a fit", *fits((serial, long), (serial, short)))

    path = workload("oral1_100")[1]
    models = features.network, features.three_effects
    for label, made in (("`Likelihood`", bql.Likelihood), ("`near`", lambda m, d: bql.Likelihood(m, d).near(m.init))):
        cold, hot = [], []
        for model in models:
            gradient = partial(jax.jit(jax.grad(made(model, path))), model.init)
            cold.append(timed(gradient)[0])
            hot.append(timed(gradient, 20)[0])
        yield row(f"`jit(grad)` of {label} with a 500-weight network, over three covariate effects", *hot)
        yield row("Its compilation", *cold)


def patients():
    model, path = workload("oral1_100")
    data = bql.read_data(path)
    fit = bql.fit(model, data)
    regimen = dict(TIME=[0, 2, 24, 24, 26, 36, 48, 72, 96], AMT=[100, 0, 0, 150, *[0] * 5], ADDL=[0, 0, 0, 2, *[0] * 5])

    def patient(weight, first, second):
        frame = pd.DataFrame(regimen).assign(ID=weight, WT=weight, II=24, LLOQ=0.35)
        return frame.assign(DV=[np.nan, first, second, *[np.nan] * 6])

    calls = {
        "`forecast` for one patient: 2 samples, 3 further doses, 5 further times": partial(
            bql.forecast, fit, patient(70, 1.9, 0.1)
        ),
        "`individuals`": partial(bql.individuals, fit),
        "The same with `window=(0, 24)`": partial(bql.individuals, fit, window=(0, 24)),
        "`screen_covariates`": partial(bql.screen_covariates, fit),
        "`simulate` with `n=1000` and `uncertainty=True`": partial(bql.simulate, fit, n=1000, uncertainty=True),
    }
    for name, call in calls.items():
        call()
        # In turn, so that a slow spell of the machine touches both.
        own, base = np.median(
            [[timed(each)[0] for each in (call, partial(bql.fit, model, data))] for _ in range(15)], 0
        )
        yield {"Call": name, "Time": seconds(own), "Over a warm fit": f"{own / base:.2f}"}
    compilations = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: compilations.append("compile" in name))
    kernels = len(bql.runtime.cache._memory)
    took = timed(partial(bql.forecast, fit, patient(95, 1.1, 0.6)))[0]
    count = sum(compilations) + len(bql.runtime.cache._memory) - kernels
    yield {"Call": f"`forecast` for the next patient, with {count} compilations", "Time": seconds(took)}


if __name__ == "__main__":
    harness.main(
        "speed.md", [tmb, nlmixr2, likelihood, derivatives, correlation, patients, reports, audit, designs, growth]
    )
