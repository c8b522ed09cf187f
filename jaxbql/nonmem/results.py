"""What NONMEM wrote: the listing, the .ext and .phi files, and the tables."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from jaxbql.errors import DataError
from jaxbql.nonmem.datafile import as_numbers
from jaxbql.nonmem.declarations import Declarations, Estimates, Matrix
from jaxbql.nonmem.estimation import Estimation
from jaxbql.nonmem.stream import Stream, read_text

_LISTINGS = (".lst", ".res", ".out")
_FINAL = -1_000_000_000  # the iteration under which .ext has the final estimates
_COUNTS = dict(
    records="NO. OF DATA RECS IN DATA SET", observations="TOT. NO. OF OBS RECS", subjects="TOT. NO. OF INDIVIDUALS"
)
_FLOAT = r"-?[0-9]\.[0-9]+E[-+][0-9]{2}"


class Results:
    """Each attribute is None, or empty, if no file gives it."""

    def __init__(self, stream: Stream, declared: Declarations, given: Path | None) -> None:
        self._stream, self._declared = stream, declared
        if given is not None and not given.exists():
            raise DataError(f"There are no results at {given}. Give the run's listing, its .ext file or their folder.")
        path = stream.path
        self._bases = [path, path.parent / path.stem / path.name]
        if given is not None:
            self._bases = [given / path.name] if given.is_dir() else [given]
        stated = given if given and given.is_file() and given.suffix.lower() not in (".ext", ".phi") else None
        self.listing = stated or self._beside(*_LISTINGS)
        if (file := Estimation(stream).file) and re.fullmatch(r"[\w. -]{1,200}\w", file):
            self._bases += [self._bases[0].with_name(file)]
        self.ext = self._beside(".ext")
        self.folders = list(dict.fromkeys([path.parent, *(each.parent for each in (self.listing, self.ext) if each)]))

        self.counts: dict[str, int] = {}
        self.estimates: Estimates | None = None
        self.ofv: float | None = None
        self.digits = 0  # of each estimate
        self.history = np.zeros(0)  # the objective function at each iteration
        if self.listing:
            self._read_listing(self.listing)
        if self.ext:
            self._read_ext(self.ext)

    def _beside(self, *suffixes: str) -> Path | None:
        paths = (base.with_suffix(suffix) for base in self._bases for suffix in suffixes)
        return next((path for path in paths if path.is_file()), None)

    def _read_listing(self, path: Path) -> None:
        text = re.split(r"PROBLEM NO\.: +2\b", read_text(path))[0]
        for name, words in _COUNTS.items():
            if match := re.search(rf"{re.escape(words)}: *([0-9]{{1,9}})", text):
                self.counts[name] = int(match[1])
        before, found, final = text.rpartition("FINAL PARAMETER ESTIMATE")
        if not found:
            return
        values = re.findall(r"\*{20} +(-?[0-9]+\.[0-9]+) +\*{20}", before)
        self.ofv = float(values[-1]) if values else None
        pieces = re.split(r"(THETA - VECTOR|OMEGA - COV|SIGMA - COV|OMEGA - CORR|\*{100})", final)
        sections = dict(zip(pieces[-2::-2], pieces[:0:-2], strict=False))  # the first of each
        numbers = [
            re.findall(_FLOAT, sections.get(title, "")) for title in ("THETA - VECTOR", "OMEGA - COV", "SIGMA - COV")
        ]
        if self.ext is None:
            self.estimates, self.digits = self._arranged(path, *(np.array(each, float) for each in numbers)), 3
            self._refine(before.rpartition("#METH")[2])

    def _refine(self, search: str) -> None:
        """The listing rounds to three digits. Its last iteration has five, and what never moved is in the stream."""
        assert self.estimates is not None
        declared = self._declared
        iterations = re.findall(rf"NPARAMETR:((?:\s*{_FLOAT})+)", search)
        evaluated = "ESTIMATION STEP OMITTED: YES" in " ".join(search.split()) or "(Evaluation)" in search
        for by_row in (True, False) if iterations or evaluated else ():
            finer = Estimates(*map(np.copy, declared.initial))
            places = [(finer.theta, [k]) for k, theta in enumerate(declared.thetas) if not theta.fixed]
            places += _free_places(finer.omega, declared.omega, by_row) + _free_places(
                finer.sigma, declared.sigma, by_row
            )
            last = re.findall(_FLOAT, iterations[-1]) if iterations else []
            for (array, indices), value in zip(places, last, strict=False):
                for index in indices:
                    array[index] = float(value)
            if all(np.allclose(a, b, rtol=5.1e-3, atol=0) for a, b in zip(finer, self.estimates, strict=True)):
                self.estimates, self.digits = finer, 5 if iterations else 15
                return

    def _read_ext(self, path: Path) -> None:
        table = _last_table(path, "ITERATION")
        if table is None or _FINAL not in (iterations := as_numbers(table["ITERATION"])):
            line = read_text(path).count("\n") + 1
            raise DataError(
                f"{path.name} line {line}: it ends without final estimates. Let the run finish, or remove it."
            )
        cells = table[iterations == _FINAL].iloc[0]
        kinds = cells.index[1:-1].str.extract(r"^(OMEGA|SIGMA)", expand=False).fillna("THETA")
        values = as_numbers(cells)
        self.estimates = self._arranged(path, *(values[1:-1][kinds == kind] for kind in ("THETA", "OMEGA", "SIGMA")))
        self.ofv, self.digits = float(values[-1]), _digits(cells.iloc[1])
        self.history = as_numbers(table.iloc[:, -1])[iterations >= 0]

    def _arranged(self, path: Path, theta: np.ndarray, omega: np.ndarray, sigma: np.ndarray) -> Estimates:
        """From the rows of the lower triangles. NONMEM writes a placeholder for a matrix that a stream lacks."""
        arrays = []
        for name, values, initial in zip(Estimates._fields, (theta, omega, sigma), self._declared.initial, strict=True):
            places = np.tril_indices(len(initial)) if initial.ndim == 2 else (np.arange(len(initial)),)
            array = np.zeros_like(initial)
            if len(initial) and (len(values) != len(places[0]) or not np.isfinite(values).all()):
                line = self._stream.required(name.upper()).line
                raise DataError(
                    f"{self._stream.path.name} line {line}: ${name.upper()} has {len(places[0])} values, but "
                    f"{path.name} has {np.isfinite(values).sum()}. Give this stream's own results, or run it again."
                )
            array[places] = array.T[places] = values[: len(places[0])]
            arrays.append(array)
        return Estimates(*arrays)

    def table_with(self, column: str, records: int) -> tuple[str, pd.DataFrame] | None:
        """The name and cells of the first of the stream's tables that has this column and a row for each record."""
        for key, value, _ in self._stream.options("TABLE"):
            paths = [folder / value for folder in self.folders[::-1]] if key == "FILE" and value.isprintable() else []
            for path in (path for path in paths if len(value) < 200 and path.is_file()):
                table = _last_table(path, column, first=True)
                if table is not None and len(table) == records:
                    return path.name, table
        return None

    def _phi(self, subjects: int) -> pd.DataFrame | None:
        path = self._beside(".phi")
        table = _last_table(path, "SUBJECT_NO") if path else None
        return table if table is not None and len(table) == subjects else None

    def objectives(self, subjects: int) -> np.ndarray | None:
        """Each subject's share of the objective function."""
        table = self._phi(subjects)
        return None if table is None else as_numbers(table.iloc[:, -1])

    def modes(self, first: np.ndarray) -> np.ndarray | None:
        """(subjects, ETAs), with NaN for an ETA that no file has. `first` marks each subject's first record."""
        if (table := self._phi(first.sum())) is not None:
            own = table.loc[:, table.columns.str.startswith("ETA(")]
            table = own.set_axis([f"ETA{k}" for k in range(1, own.shape[1] + 1)], axis=1)
        elif found := self.table_with("ETA1", len(first)):
            table = found[1][first]
        else:
            return None
        numbers = range(1, len(self._declared.omega.values) + 1)
        columns = [as_numbers(table[f"ETA{k}"]) if f"ETA{k}" in table else np.full(len(table), np.nan) for k in numbers]
        return np.array(columns).T if np.nan_to_num(columns).any() else None


def _free_places(array: np.ndarray, matrix: Matrix, by_row: bool) -> list[tuple[np.ndarray, list]]:
    """For each estimated entry in turn, the array and all the places in it that hold that entry."""
    places = []
    for block in (block for block in matrix.blocks if not block.fixed):
        pairs = np.tril_indices(block.size) if by_row else np.triu_indices(block.size)
        for i, j in zip(*pairs, strict=True):
            corners = [start - 1 for start in block.starts]
            if array[corners[0] + i, corners[0] + j]:
                places.append((array, [(c + a, c + b) for c in corners for a, b in ((i, j), (j, i))]))
    return places


def _digits(cell: str) -> int:
    return len(re.sub(r"\D", "", cell.upper().partition("E")[0]))


def rounding(cells: pd.Series) -> np.ndarray:
    """Half a unit in the last place of each number."""
    parts = cells.str.upper().str.extract(r"(?:\.([0-9]*))?(?:E([-+]?[0-9]+))?$").fillna("")
    return 0.5 * 10.0 ** (as_numbers(parts[1]) - parts[0].str.len().to_numpy(float))


def _last_table(path: Path, column: str, *, first: bool = False) -> pd.DataFrame | None:
    """The cells of the first problem's last table with this column. With `first`, one table runs through the file."""
    header = None
    rows: list[list[str]] = []
    for line in read_text(path).split("\n"):
        if line.startswith("TABLE NO"):
            if re.search(r"\bProblem=(?!1\b)", line):
                break
        elif re.match(r"[\s,]*[A-Za-z]", line):
            names = re.findall(r"[^\s,(]+(?:\([^)]*\))?", line.upper())
            if column in names and not (first and header):
                header, rows = names, []
        elif header and len(cells := line.replace(",", " ").split()) == len(header):
            rows.append(cells)
    if header is None:
        return None
    table = pd.DataFrame(rows, columns=header, dtype=object)
    return table.loc[:, ~table.columns.duplicated()]
