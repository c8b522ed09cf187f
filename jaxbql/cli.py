"""The command line: arguments in, files out."""

import argparse
import ast
import itertools
import runpy
import sys
import traceback
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import pandas as pd

from jaxbql import examples
from jaxbql.data import read_data
from jaxbql.diagnostics.omission import OmissionImpact
from jaxbql.errors import DataError, ModelError
from jaxbql.files import write_together
from jaxbql.fitting import saving
from jaxbql.fitting.job import fit
from jaxbql.fitting.outcome import Fit, load_fit
from jaxbql.fitting.printout import as_page
from jaxbql.fitting.status import Status
from jaxbql.modeling.model import Model
from jaxbql.quadrature.rules import Laplace
from jaxbql.repeats.many import compare_methods
from jaxbql.report.result import Result, as_csv

_TABLES = (
    "estimates",
    "etas",
    "individuals",
    "covariates",
    "omission",
    "omission_subjects",
    "omission_records",
    "pattern",
    "vpc",
    "npde",
    "autocorrelation",
    "residuals",
    "influence",
    "integration",
    "methods",
    "data",
)
_OUTPUTS = ("fit.json", "report.html", *(f"{name}.csv" for name in _TABLES))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("jaxbql", description="Exact mixed-effects fits to data with BQL records.")
    parser.add_argument("--version", action="version", version=f"jaxbql {metadata.version('jaxbql')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    demo = commands.add_parser("demo", help="simulate a study, and fit it with and without its BQL records")
    demo.set_defaults(run=_demo)
    fitting = commands.add_parser("fit", help="fit the model in a Python file to a data file")
    fitting.set_defaults(run=_fit)
    fitting.add_argument("model", type=Path, metavar="MODEL.py", help="a file that defines one model")
    fitting.add_argument("data", type=Path, metavar="DATA.csv")
    fitting.add_argument("--method", default="m3", help="m3 (the default), m4-omit, m2, m4-beal, m5, m6 or m7")
    fitting.add_argument(
        "--laplace", action="store_true", help="use Laplace's approximation instead of the exact integral"
    )
    fitting.add_argument("--sandwich", action="store_true", help="report sandwich standard errors")
    fitting.add_argument("--tolerance", type=float, metavar="ERROR", help="the error allowed in -2LL")
    fitting.add_argument("--time-limit", type=float, metavar="SECONDS", help="stop then, with the best point so far")
    fitting.add_argument("--start", type=Path, metavar="FIT.json", help="go on from this saved fit's estimates")
    fitting.add_argument(
        "--read",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a keyword of read_data, such as lloq=0.1 or dv=CONC",
    )
    for command in (demo, fitting):
        command.add_argument("--out", type=Path, metavar="DIR", help="write the report, tables and saved fit here")
        command.add_argument("--overwrite", action="store_true", help="replace results that DIR already holds")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Exit with 0 for a converged fit, 1 for one that is not, 2 for bad input and 130 after Ctrl-C."""
    options = _parser().parse_args(arguments)
    try:
        result = options.run(options)
        interrupted = any(problem.status is Status.INTERRUPTED for problem in result.problems)
        return 130 if interrupted else 0 if result.converged else 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except Exception as error:
        own = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(getattr(options, "model", ""))]
        if not (own or isinstance(error, DataError | ModelError | OSError | SyntaxError)):
            raise
        place = f"{options.model} line {own[-1].lineno}: " if own and "line" not in str(error) else ""
        print(f"{type(error).__name__}: {place}{error}", file=sys.stderr)
        return 2


def _fit(options: argparse.Namespace) -> Fit:
    _check_folder(options.out, options.overwrite, options.data)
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
        _save(options.out, result, {})
    if options.out and result.stopped:
        print(f"\nTo go on, run the same command with --start {options.out / 'fit.json'} --overwrite.")
    elif options.out:
        _add_report(options.out, result, result.diagnostics())
    return result


def _keyword(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise DataError(f"--read {text} has no value. Write KEY=VALUE, as in --read lloq=0.1.")
    try:
        return key, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return key, value


def _demo(options: argparse.Namespace) -> Fit:
    names = (Path("jaxbql-demo" if k == 1 else f"jaxbql-demo-{k}") for k in itertools.count(1))
    folder = options.out or next(name for name in names if options.overwrite or not name.exists())
    _check_folder(folder, options.overwrite)
    print(
        "Simulating a study from",
        ", ".join(f"{name} = {value:g}" for name, value in examples.TRUTH.items()),
        "\n",
        flush=True,
    )
    comparison = compare_methods(examples.oral, examples.study(), ["m3", "m4-omit"])
    result = comparison.fits["m3"]
    _save(folder, result, {"data": result.data.to_frame()})
    sections = result.diagnostics()
    print(result, sections["omission"], comparison, sep="\n\n", flush=True)
    _add_report(folder, result, {"omission": sections["omission"], "methods": comparison} | sections)
    return result


def _check_folder(folder: Path | None, overwrite: bool, source: Path | None = None) -> None:
    """Refuse before any work is done, so that no fit is lost for want of somewhere to put it."""
    if folder is None:
        return
    if not next(path for path in (folder, *folder.absolute().parents) if path.exists()).is_dir():
        raise DataError(f"--out {folder} is not a folder. Choose another name.")
    present = [
        folder / name for name in _OUTPUTS if (folder / name).exists() and (name != "data.csv" or source is None)
    ]
    if source is not None and source.exists() and any(path.samefile(source) for path in present):
        raise DataError(f"The results would replace {source}. Choose another --out.")
    if present and not overwrite:
        raise DataError(
            f"{present[0]} already exists. Choose another --out, or add --overwrite to replace the results."
        )


def _save(folder: Path, result: Fit, tables: dict[str, pd.DataFrame]) -> None:
    """Put the fit in place of any earlier results, before the diagnostics, which may take long or be interrupted."""
    folder.mkdir(parents=True, exist_ok=True)
    contents = _as_files(folder, tables | {"estimates": result.table(), "etas": result.etas})
    # A file left from the results being replaced would pass for one of these. data.csv may be the user's own.
    obsolete = [folder / name for name in _OUTPUTS if name != "data.csv"]
    write_together({folder / "fit.json": saving.dumps(result)} | contents, obsolete)


def _add_report(folder: Path, result: Fit, sections: dict[str, Result | str]) -> None:
    tables = {name: section.table() for name, section in sections.items() if isinstance(section, Result)}
    if isinstance(omission := sections.get("omission"), OmissionImpact):
        tables |= {"omission_subjects": omission.subjects, "omission_records": omission.records}
    write_together(_as_files(folder, tables) | {folder / "report.html": as_page(result, sections)})
    print(f"\nWrote {folder / 'report.html'}, with the tables and the saved fit beside it.")


def _as_files(folder: Path, tables: dict[str, pd.DataFrame]) -> dict[Path, bytes]:
    return {folder / f"{name}.csv": as_csv(table) for name, table in tables.items() if name in _TABLES}
