"""What each command does. Each returns its exit code."""

import argparse
import ast
import itertools
import runpy
import shlex
import sys
from functools import partial
from pathlib import Path
from typing import Any

from jaxbql import examples
from jaxbql.cli import folder
from jaxbql.data import read_data
from jaxbql.diagnostics.omission import omission_impact
from jaxbql.errors import DataError, ModelError
from jaxbql.fitting.job import fit
from jaxbql.fitting.outcome import Fit, load_fit
from jaxbql.fitting.status import Status
from jaxbql.modeling.model import Model
from jaxbql.nonmem import auditing
from jaxbql.nonmem.run import Run, read_nonmem
from jaxbql.quadrature.rules import Laplace
from jaxbql.repeats.many import compare_methods
from jaxbql.report.result import Result, as_csv


def _exit_code(*fits: Fit) -> int:
    if any(problem.status is Status.INTERRUPTED for each in fits for problem in each.problems):
        return 130
    return 0 if all(each.converged for each in fits) else 1


def fit_file(options: argparse.Namespace) -> int:
    folder.check(options.out, options.overwrite, folder.RESULTS, [options.data])
    if not options.model.is_file():
        raise ModelError(f"There is no model file {options.model}. Give a Python file that defines one @bql.model.")
    sys.path.insert(0, str(options.model.resolve().parent))  # as when it is run as a script
    found = {value: name for name, value in runpy.run_path(str(options.model)).items() if isinstance(value, Model)}
    if len(found) != 1:
        raise ModelError(
            f"{options.model} defines {len(found)} models ({', '.join(found.values()) or 'none'}). It must define "
            "exactly one @bql.model."
        )
    data = read_data(options.data, **dict(map(_keyword, options.read)))
    model = next(iter(found))
    result = fit(
        load_fit(options.start, model, data).model if options.start else model,
        data,
        options.method,
        Laplace() if options.laplace else None,
        covariance="sandwich" if options.sandwich else "information",
        tolerance=options.tolerance,
        time_limit=options.time_limit,
    )
    print(result, flush=True)
    if options.out:
        folder.save(options.out, result, {})
    if options.out and result.stopped:
        print(f"\nTo go on, run the same command with --start {options.out / 'fit.json'} --overwrite.")
    elif options.out:
        folder.add_report(options.out, result, result.diagnostics())
    return _exit_code(result)


def _keyword(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise DataError(f"--read {text} has no value. Write KEY=VALUE, as in --read lloq=0.1.")
    try:
        return key, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return key, value


def demo(options: argparse.Namespace) -> int:
    names = (Path("jaxbql-demo" if k == 1 else f"jaxbql-demo-{k}") for k in itertools.count(1))
    out = options.out or next(name for name in names if options.overwrite or not name.exists())
    folder.check(out, options.overwrite, (*folder.RESULTS, "data.csv"))
    print(
        "Simulating a study from",
        ", ".join(f"{name} = {value:g}" for name, value in examples.TRUTH.items()),
        "\n",
        flush=True,
    )
    comparison = compare_methods(examples.oral, examples.study(), ["m3", "m4-omit"])
    result = comparison.fits["m3"]
    folder.save(out, result, {"data.csv": as_csv(result.data.to_frame())})
    sections = result.diagnostics()
    print(result, sections["omission"], comparison, sep="\n\n", flush=True)
    folder.add_report(out, result, {"omission": sections["omission"], "methods": comparison} | sections)
    return _exit_code(result)


def _read_run(options: argparse.Namespace, names: tuple[str, ...]) -> Run:
    run = read_nonmem(options.stream, options.results, data=options.data, **dict(map(_keyword, options.read)))
    folder.check(options.out, options.overwrite, names, [run.file.path, options.stream])
    return run


def _converted(run: Run) -> dict[str, bytes]:
    return {"model.py": run.source.encode(), "data.csv": as_csv(run.to_frame())}


def _fit_command(run: Run, out: Path) -> str:
    words = ["jaxbql", "fit", str(out / "model.py"), str(out / "data.csv")]
    for key, value in run.keywords.items():
        words += ["--read", f"{key}={value}"]
    return shlex.join(words)


def convert(options: argparse.Namespace) -> int:
    run = _read_run(options, folder.CONVERTED)
    folder.write(options.out, _converted(run))
    print(f"{run}\n\nWrote model.py and data.csv. `jaxbql audit` checks them against NONMEM's output. To fit:")
    print(f"  {_fit_command(run, options.out)}")
    return 0


def audit(options: argparse.Namespace) -> int:
    run, out = _read_run(options, (*folder.RESULTS, *folder.CONVERTED)), options.out
    check = run.check()
    warning = "" if check.passed else check.verdict
    print(*filter(None, (warning, run, check)), sep="\n\n", flush=True)

    # Where it can, one fit serves both for the run's own records and for what omitting the others does.
    restored, exact = run.with_bql(), partial(fit, tolerance=options.tolerance, time_limit=options.time_limit)
    assert restored.put_back is not None
    changed = len(restored.put_back) > 0
    shared = not changed or auditing.omission_is_the_run(run, restored)
    fitted = restored if shared else run
    own = result = exact(fitted.model, fitted.data, "m4-omit" if changed and shared else "m3")
    sections: dict[str, Result | str] = {"check": check, "nonmem": auditing.beside_nonmem(run, own, restored)}
    print("", sections["nonmem"], sep="\n", flush=True)
    if not shared and not own.stopped:
        fitted, result = restored, exact(restored.model, restored.data)
        print("\nWith those records as censored:", result, sep="\n\n", flush=True)

    if out:
        tables = {"check": check.table(), "put_back": restored.put_back}
        folder.save(out, result, _converted(fitted) | folder.as_files(tables))
    if result.stopped:
        if out:
            again = f"--method {result.method} --start {shlex.quote(str(out / 'fit.json'))}"
            print(f"\nTo go on with this fit: {_fit_command(fitted, out)} {again}")
        return _exit_code(own, result)
    sections |= result.diagnostics() if out else {}
    if result.data.counts.below and result.converged:
        impact = sections.get("omission") or omission_impact(result)
        print("", auditing.with_labels(run, impact), sep="\n")
    if out:
        folder.add_report(out, result, sections, warning)
        print(f"To fit it{' by M3' * bool(fitted.data.counts.below)}: {_fit_command(fitted, out)}")
    return _exit_code(own, result) or int(not check.passed)
