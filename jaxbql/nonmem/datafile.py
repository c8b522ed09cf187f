"""$INPUT and $DATA: the cells of the data file as NM-TRAN splits them, and which rows each IGNORE or ACCEPT removes."""

import operator
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxbql.data.sources import MAX_ROWS
from jaxbql.errors import DataError
from jaxbql.nonmem.stream import Option, Record, Stream, expanded, read_text, unquoted

DATES = ("DATE", "DAT1", "DAT2", "DAT3")
RESERVED = ("ID", "TIME", "DV", "MDV", "EVID", "AMT", "RATE", "II", "ADDL", "SS", "CMT", *DATES)
_MOST_UNLABELLED = 200  # further columns, among which a BQL flag or a limit may be found by its header
_UNSUPPORTED = {
    "L2": "Remove it, and correlate those records with Joint in the converted model.",
    **dict.fromkeys(("CONT", "CALL", "RPT_"), "Drop it, and give each event one record."),
    **dict.fromkeys(("RAW_", "MRG_"), "Drop it, and remove the records that it marks."),
}
_WITHOUT_EFFECT = ("WIDE", "NOWIDE", "REWIND", "NOREWIND", "NOOPEN", "CHECKOUT", "LRECL", "BLANKOK", "NOFDATACSV")
_CONDITION = re.compile(r"""[\s,]*(\w+)\s*(\.[A-Za-z]+\.|[=/<>]=?)?\s*('[^']*'|"[^"]*"|[^\s,]+)[\s,]*""")
_SIGNS = {"=": "EQ", "==": "EQ", "": "EQ", "/=": "NE", "<": "LT", "<=": "LE", ">": "GT", ">=": "GE"}
_NUMERIC = dict(EQN=operator.eq, NEN=operator.ne, LT=operator.lt, LE=operator.le, GT=operator.gt, GE=operator.ge)


class Removal(NamedTuple):
    words: str  # as in IGNORE(BLQ.EQ.1)
    rows: np.ndarray
    label: str | None = None  # of the column that it reads


def as_numbers(cells: pd.Series) -> np.ndarray:
    """As Fortran reads them, with an empty cell as 0. Anything else is NaN."""
    values = pd.to_numeric(cells, errors="coerce").to_numpy(float, copy=True)
    if (odd := np.isnan(values)).any():
        spelled = cells[odd].replace(["", ".", "+", "-"], "0")
        spelled = spelled.str.replace(r"(?<=[0-9.])(?:[dD]|(?=[-+]))", "E", regex=True)
        values[odd] = pd.to_numeric(spelled, errors="coerce")
    return np.where(np.isinf(values), np.nan, values)


class DataFile:
    """`cells` has a row for each line of the file, by its number, and a column for each place on a line."""

    def __init__(self, stream: Stream, folders: list[Path], given: Path | None, encoding: str) -> None:
        """The stream's file is sought in `folders`, unless another is `given`."""
        self._stream = stream
        self.places: dict[str, int] = {}  # by label, dropped ones included
        self.names: dict[str, str] = {}  # the labels that code may read, and what each is called here
        self.width = 0
        self._read_labels()
        self.divisors: dict[str, tuple[float, int]] = {}  # from TRANSLATE, with the decimals that are kept
        written, options = self._file_and_options()
        self.path = given or self._found(written, folders)
        if not self.path.is_file():
            raise DataError(f"There is no data file {self.path}. Check the path.")
        lines = read_text(self.path, encoding).rstrip("\x1a").split("\n")
        if len(lines) > MAX_ROWS:
            raise DataError(f"{self.path.name} has {len(lines):,} lines; the limit is {MAX_ROWS:,}. Split it.")
        whole = pd.Series(lines, range(1, len(lines) + 1), dtype=object)
        self._lines = whole[whole.str.strip(", \t\f") != ""]
        split = [re.split(r" *[,\t] *| +", line.strip(" ")) for line in self._lines]
        width = min(max([self.width, *map(len, split)]), self.width + _MOST_UNLABELLED)
        self.cells = pd.DataFrame(
            [(row + [""] * width)[:width] for row in split], self._lines.index, range(width), object
        )
        self.comments = self._lines.str.startswith("#").to_numpy(bool, copy=True)
        self.removals: list[Removal] = []
        self._apply(options)
        self.kept = ~np.any([self.comments, *(removal.rows for removal in self.removals)], axis=0)
        if not self.kept.any():
            line = stream.required("DATA").line
            raise stream.error(line, f"no record of {self.path.name} is left. Check the file, IGNORE and ACCEPT.")

    def _read_labels(self) -> None:
        stream = self._stream
        stream.required("INPUT")
        for key, value, line in stream.options("INPUT"):
            both = ["ID" if label == "L1" else label for label in (key, value.upper()) if label]
            labels = [label for label in both if label not in ("DROP", "SKIP")]
            if not all(re.fullmatch(r"[A-Z][A-Z0-9_]*", label) for label in both):
                raise stream.error(line, f"{'='.join(both)!r:.40} is no label. Use letters, digits and _.")
            name = next((label for label in labels if label in (*RESERVED, *_UNSUPPORTED)), next(iter(labels), ""))
            if labels == both:
                if name in _UNSUPPORTED:
                    raise stream.error(line, f"the data item {name} cannot be converted. {_UNSUPPORTED[name]}")
                if twice := self.names.keys() & labels:
                    raise stream.error(line, f"$INPUT has {min(twice)} twice. Drop or rename one.")
                self.places |= dict.fromkeys(labels, self.width)
                self.names |= {} if name in DATES else dict.fromkeys(labels, name)
            elif labels:
                self.places.setdefault(name, self.width)
            self.width += 1
        for label in ("ID", "DV"):
            if self.names.get(label) != label:
                raise stream.error(stream.required("INPUT").line, f"$INPUT has no {label}. Label that column.")

    def _file_and_options(self) -> tuple[str, list[Option]]:
        first, *others = [self._stream.required("DATA"), *self._stream.all("DATA")[1:]]
        start = next((k for k, line in enumerate(first.lines) if line.text.strip()), 0)
        match = re.match(r"""\s*('[^']*'|"[^"]*"|[^\s,]*)""", first.lines[start].text)
        assert match
        rest = Record(
            "DATA", [first.lines[start]._replace(text=match.string[match.end() :]), *first.lines[start + 1 :]]
        )
        return unquoted(match[1]), [option for record in (rest, *others) for option in record.options()]

    def _found(self, written: str, folders: list[Path]) -> Path:
        for folder in folders:
            path = folder / written.replace("\\", "/")
            if len(written) < 256 and "\0" not in written and path.is_file():
                return path
        raise DataError(
            f"{self._stream.path.name} line {self._stream.required('DATA').line}: there is no data file "
            f"{written!r:.200} from the folder {folders[0]}. Put it there, or name it with data= or --data."
        )

    def _apply(self, options: list[Option]) -> None:
        stream, accepted = self._stream, []
        waiting = options[::-1]
        while waiting:
            key, value, line = waiting.pop()
            name = expanded(key, ("IGNORE", "ACCEPT", "NULL", "RECORDS", "NRECORDS", "TRANSLATE", *_WITHOUT_EFFECT))
            if name == "IGNORE" and not value and waiting:
                value = waiting.pop().key
            if name == "IGNORE" and len(value) == 1:
                mark = r"\s*[A-Za-z@#]" if value == "@" else re.escape(value)
                self.removals.append(Removal(f"IGNORE={value}", self._lines.str.match(mark).to_numpy(bool)))
            elif name == "IGNORE":
                self.removals += [each._replace(words=f"IGNORE({each.words})") for each in self._met(value, line)]
            elif name == "ACCEPT":
                accepted += self._met(value, line)
            elif name == "NULL" and len(value) == 1:
                self.cells = self.cells.replace(["", "."], value)
            elif name in ("RECORDS", "NRECORDS"):
                marked = [removal.rows for removal in self.removals if removal.label is None]
                records = ~np.any([self.comments, *marked], axis=0)
                self.comments |= records.cumsum() > stream.count(value, line, MAX_ROWS)
            elif name == "TRANSLATE":
                self._read_divisors(value, line)
            elif name not in _WITHOUT_EFFECT:
                raise stream.error(
                    line, f"{key or value!r:.40} in $DATA cannot be converted. Remove it, and edit the data to match."
                )
        if accepted:
            words, labels = ", ".join(each.words for each in accepted), {each.label for each in accepted}
            refused = ~np.any([each.rows for each in accepted], axis=0)
            self.removals.append(Removal(f"ACCEPT({words})", refused, labels.pop() if len(labels) == 1 else ""))

    def _met(self, text: str, line: int) -> list[Removal]:
        """The rows that meet each condition of a list. EQ and NE compare text, as NM-TRAN does."""
        listed = text.startswith("(") and ".AND." not in text.upper()
        inside, start = re.sub(r"(?i)\.OR\.", ",", text[1:-1]) if listed else "", 0
        found: list[Removal] = []
        while start < len(inside) or not found:
            match = _CONDITION.match(inside, start)
            relation = match and _SIGNS.get(match[2] or "", (match[2] or "").upper().strip("."))
            if not match or relation not in (*_NUMERIC, "EQ", "NE") or match[1].upper() not in self.places:
                raise self._stream.error(
                    line, f"{text!r:.60} is no list of conditions on labels of $INPUT. Write it as in (BLQ.EQ.1)."
                )
            label, value, start = match[1].upper(), unquoted(match[3]), match.end()
            cells = self.cells[self.places[label]]
            if relation in _NUMERIC:
                if np.isnan(number := as_numbers(pd.Series([value]))[0]):
                    raise self._stream.error(line, f"{label} is compared with {value!r:.40}. Give a number.")
                rows = _NUMERIC[relation](as_numbers(cells), number)
            else:
                rows = (cells == value).to_numpy(bool) == (relation == "EQ")
            found.append(Removal(f"{label}.{relation}.{value}", rows, label))
        return found

    def _read_divisors(self, text: str, line: int) -> None:
        for part in text.upper().strip("()").split(","):
            match = re.fullmatch(r"(\w+)/([0-9]*\.?[0-9]+|[0-9]+\.)(?:/([0-9]))?", "".join(part.split()))
            if not match or self.names.get(match[1]) not in ("TIME", "II") or not float(match[2]):
                raise self._stream.error(line, f"TRANSLATE cannot take {part!r:.40}. Write it as in (TIME/24, II/24).")
            decimals = int(match[3]) if match[3] else max(len(match[2].partition(".")[2]), 2)
            self.divisors[self.names[match[1]]] = float(match[2]), decimals

    def column(self, label: str) -> pd.Series | None:
        """The cells under a label of $INPUT or, failing that, under a header in the file."""
        if label.upper() in self.places:
            return self.cells[self.places[label.upper()]]
        above = self.cells.iloc[: int(self.kept.argmax())]
        places = np.nonzero(above.map(str.upper).to_numpy() == label.upper())[1]
        return self.cells[places[0]] if len(places) else None
