"""Timing, peers and table output, for every benchmark."""

import argparse
import functools
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import pandas as pd

from jaxbql.runtime.devices import cores, device_name

HERE = Path(__file__).parent
SHARED = Path(os.environ["JAXBQL_SHARED"]) if os.environ.get("JAXBQL_SHARED") else None
SCRATCH = Path(os.environ.get("JAXBQL_BENCH") or Path(tempfile.gettempdir(), f"jaxbql-bench-{os.getuid()}"))
SCRATCH.mkdir(mode=0o700, exist_ok=True)
RSCRIPT = shlex.split(os.environ.get("RSCRIPT", "Rscript"))
TMB_PARAMETERS = {  # in the order of the C++ templates
    "oral1": ["cl", "v", "ka", "sd(cl)", "sd(v)", "sd(ka)", "add", "prop"],
    "oral2": ["cl", "v", "q", "vp", "ka", "sd(cl)", "sd(v)", "sd(q)", "sd(vp)", "sd(ka)", "s"],
}


def timed(function, repeats=1):
    """The shortest time over the repeats, and the result."""
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        result = jax.block_until_ready(function())
        times.append(time.perf_counter() - began)
    return min(times), result


@functools.cache
def version_of(package):
    """Of an R package, or None if it is not installed."""
    ask = [*RSCRIPT, "-e", f'cat(format(packageVersion("{package}")))']
    return (shutil.which(RSCRIPT[0]) and subprocess.run(ask, capture_output=True, text=True).stdout.strip()) or None


def _rscript(script, package, *arguments):
    """The peer's seconds, -2LL and any estimates, or None if it is not installed."""
    if version_of(package) is None:
        return None
    done = subprocess.run([*RSCRIPT, HERE / "peers" / script, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    return tuple(map(float, done.stdout.strip().splitlines()[-1].split()))


def _tmb(script, model, path, *arguments):
    for source in (HERE / "peers").glob("*.[ch]*"):
        shutil.copy2(source, SCRATCH)
    return _rscript(script, "TMB", model, path, SCRATCH, *arguments)


def tmb(model, path, repeats=3):
    return _tmb("tmb.R", model, path, *[cores(), 1, cores()][:repeats])


def tmb_gradient(model, path, vectors):
    """TMB's seconds for one Laplace value and gradient, averaged over `vectors`, or None if it is not installed.

    `vectors` maps each parameter to an array on the natural scale. They are visited in turn after a fit, so that the
    search for the modes starts warm. The time is the best of three repeats, on one thread and on all cores.
    """
    file = SCRATCH / f"{model}_vectors.csv"
    pd.DataFrame({name: np.asarray(vectors[name]) for name in TMB_PARAMETERS[model]}).to_csv(file, index=False)
    printed = _tmb("tmb_gradient.R", model, path, file.resolve(), *sorted({1, cores()}))
    return printed[0] if printed else None


def tmb_optimum(model, path):
    """-2LL at TMB's Laplace optimum and each parameter's (estimate, SE), or None if it is not installed."""
    printed = _tmb("tmb_optimum.R", model, path)
    if printed is None:
        return None
    names = TMB_PARAMETERS[model]
    estimates, errors = printed[1 : 1 + len(names)], printed[1 + len(names) :]
    return printed[0], dict(zip(names, zip(estimates, errors, strict=True), strict=True))


def tmb_bootstrap(model, path, replicates):
    return _tmb("tmb_bootstrap.R", model, path, cores(), replicates)


def nlmixr2(model, path):
    return _rscript("nlmixr2.R", "nlmixr2", model, path, cores())


def other_law(law, frame):
    """-2LL, the estimates and the three coefficients' standard errors, from lme4 or survival."""
    frame.to_csv(SCRATCH / f"{law}.csv", index=False)
    return _rscript("laws.R", "survival" if law == "weibull" else "lme4", law, SCRATCH / f"{law}.csv")


def seconds(value):
    return f"{value:.3g} s" if value < 100 else f"{value:.0f} s"


def against(peer, ours):
    return f"**{peer[0] / ours:.1f}x**" if peer else "missing"


def markdown(table):
    table = pd.DataFrame(table).fillna("")
    rows = [list(table), ["---"] * table.shape[1], *table.to_numpy().tolist()]
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in rows)


def main(page, sections):
    """Run the sections named on the command line, by default all; with --write, put their tables into `page`."""
    parser = argparse.ArgumentParser()
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(s.__name__ for s in sections))
    parser.add_argument("--write", action="store_true", help=f"replace the tables in docs/{page}")
    options = parser.parse_args()
    if unknown := set(options.sections) - {section.__name__ for section in sections}:
        parser.error(f"no section {unknown.pop()}")
    cpu = (
        re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) if Path("/proc/cpuinfo").exists() else None
    )
    versions = f"Python {platform.python_version()}, JAX {jax.__version__}"
    machine = f"Measured with {versions}, {cpu[1] if cpu else platform.processor()}, {device_name()}."
    path = HERE.parent / "docs" / page
    once = "<!-- machine -->" in path.read_text()  # the page names its machine once, and not under each table
    for section in sections:
        if section.__name__ in (options.sections or [section.__name__]):
            table = markdown(_shown(section()))
            print(f"\n## {section.__name__}\n\n{table}\n\n{machine}", flush=True)
            if options.write and f"<!-- {section.__name__} -->" in path.read_text():
                _replace(path, section.__name__, table if once else f"{table}\n\n{machine}")
    if options.write and once:
        peers = " and ".join(f"{name} {version_of(name) or 'missing'}" for name in ("TMB", "nlmixr2"))
        _replace(path, "machine", f"{machine} The peers are {peers}.")


def _shown(rows):
    """Each row as it comes, since a section can take many minutes."""
    for row in rows:
        print(row, file=sys.stderr, flush=True)
        yield row


def _replace(path, name, text):
    mark = f"<!-- {name} -->"
    before, _, after = path.read_text().split(mark)
    path.write_text(f"{before}{mark}\n{text}\n{mark}{after}")
