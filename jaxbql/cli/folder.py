"""The folder of results: what may be in it, and writing to it."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import pandas as pd

from jaxbql.diagnostics.omission import OmissionImpact
from jaxbql.errors import DataError
from jaxbql.files import write_together
from jaxbql.fitting import saving
from jaxbql.fitting.outcome import Fit
from jaxbql.fitting.printout import as_page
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
    "check",
    "nonmem",
    "put_back",
)
RESULTS = ("fit.json", "report.html", *(f"{name}.csv" for name in _TABLES))
CONVERTED = ("model.py", "data.csv")


def check(folder: Path | None, overwrite: bool, names: Collection[str], sources: Iterable[Path] = ()) -> None:
    """Refuse before any work is done, so that no fit is lost for want of somewhere to put it."""
    if folder is None:
        return
    if not next(path for path in (folder, *folder.absolute().parents) if path.exists()).is_dir():
        raise DataError(f"--out {folder} is not a folder. Choose another name.")
    present = [folder / name for name in names if (folder / name).exists()]
    for source in sources:
        if source.exists() and any(path.samefile(source) for path in present):
            raise DataError(f"The results would replace {source}. Choose another --out.")
    if present and not overwrite:
        raise DataError(
            f"{present[0]} already exists. Choose another --out, or add --overwrite to replace the results."
        )


def write(folder: Path, contents: Mapping[str, bytes], obsolete: Iterable[str] = ()) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_together({folder / name: content for name, content in contents.items()}, [folder / name for name in obsolete])


def save(folder: Path, result: Fit, others: Mapping[str, bytes]) -> None:
    """Put the fit in place of any earlier results, before the diagnostics, which may take long or be interrupted."""
    tables = as_files({"estimates": result.table(), "etas": result.etas})
    # A file left from the results being replaced would pass for one of these.
    write(folder, {"fit.json": saving.dumps(result), **tables, **others}, obsolete=RESULTS)


def add_report(folder: Path, result: Fit, sections: dict[str, Result | str], warning: str = "") -> None:
    tables = {name: section.table() for name, section in sections.items() if isinstance(section, Result)}
    if isinstance(omission := sections.get("omission"), OmissionImpact):
        tables |= {"omission_subjects": omission.subjects, "omission_records": omission.records}
    write(folder, as_files(tables) | {"report.html": as_page(result, sections, warning)})
    print(f"\nWrote {folder / 'report.html'}, with the tables and the saved fit beside it.")


def as_files(tables: Mapping[str, pd.DataFrame]) -> dict[str, bytes]:
    return {f"{name}.csv": as_csv(table) for name, table in tables.items() if name in _TABLES}
