"""The commands' arguments, and their exit codes."""

import argparse
import sys
import traceback
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from jaxbql.cli import commands
from jaxbql.errors import DataError, ModelError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("jaxbql", description="Exact mixed-effects fits to data with BQL records.")
    parser.add_argument("--version", action="version", version=f"jaxbql {metadata.version('jaxbql')}")
    choices = parser.add_subparsers(required=True, metavar="COMMAND")
    demo = choices.add_parser("demo", help="simulate a study, and fit it with and without its BQL records")
    demo.set_defaults(run=commands.demo)
    fitting = choices.add_parser("fit", help="fit the model in a Python file to a data file")
    fitting.set_defaults(run=commands.fit_file)
    convert = choices.add_parser("convert", help="write a NONMEM run as model.py and data.csv")
    convert.set_defaults(run=commands.convert)
    audit = choices.add_parser("audit", help="reproduce a NONMEM run, fit it exactly, and put its BQL records back")
    audit.set_defaults(run=commands.audit)

    fitting.add_argument("model", type=Path, metavar="MODEL.py", help="a file that defines one model")
    fitting.add_argument("data", type=Path, metavar="DATA.csv")
    fitting.add_argument("--method", default="m3", help="m3 (the default), m4-omit, m2, m4-beal, m5, m6 or m7")
    fitting.add_argument(
        "--laplace", action="store_true", help="use Laplace's approximation instead of the exact integral"
    )
    fitting.add_argument("--sandwich", action="store_true", help="report sandwich standard errors")
    fitting.add_argument("--start", type=Path, metavar="FIT.json", help="go on from this saved fit's estimates")
    for command in (convert, audit):
        command.add_argument("stream", type=Path, metavar="RUN.mod", help="a control stream")
        command.add_argument("--results", type=Path, metavar="RUN.lst", help="its listing, if that has another name")
        command.add_argument("--data", type=Path, metavar="FILE", help="its data, if they are not where $DATA says")
    for command in (fitting, audit):
        command.add_argument("--tolerance", type=float, metavar="ERROR", help="the error allowed in -2LL")
        command.add_argument(
            "--time-limit", type=float, metavar="SECONDS", help="stop then, with the best point so far"
        )
    for command in (fitting, convert, audit):
        command.add_argument(
            "--read", action="append", default=[], metavar="KEY=VALUE", help="a keyword of read_data, such as lloq=0.1"
        )
    for command in (demo, fitting, convert, audit):
        command.add_argument(
            "--out", type=Path, metavar="DIR", required=command is convert, help="write the files here"
        )
        command.add_argument("--overwrite", action="store_true", help="replace results that DIR already holds")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Exit with 0 for success, 1 for a failed check or fit, 2 for bad input and 130 after Ctrl-C."""
    options = _parser().parse_args(arguments)
    try:
        return options.run(options)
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
