"""A control stream as records, and a record as words and options. Nothing here knows what they mean."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from jaxbql.errors import ModelError

MOST_BYTES = 1_000_000

_READ = (
    *("PROBLEM", "INPUT", "DATA", "SUBROUTINES", "MODEL", "ABBREVIATED", "PK", "DES", "ERROR", "PRED"),
    *("THETA", "OMEGA", "SIGMA", "ESTIMATION", "SIMULATION", "TABLE"),
)
_WITHOUT_EFFECT = ("COVARIANCE", "SCATTERPLOT", "SIZES", "WARNINGS", "NONPARAMETRIC", "TOL", "ETAS", "PHIS", "ANNEAL")
_ALIASES = {
    **dict(INFILE="DATA", SUBS="SUBROUTINES", ESTM="ESTIMATION", ESTIMATE="ESTIMATION", COVR="COVARIANCE"),
    **dict(SIML="SIMULATION", SIMULATE="SIMULATION", THTA="THETA", THETAS="THETA", OMEGAS="OMEGA", SIGMAS="SIGMA"),
    **dict(TABLES="TABLE", SCATTERS="SCATTERPLOT", SCATTERGRAMS="SCATTERPLOT", PROBLEMS="PROBLEM"),
}
_REMEDIES = {
    "MIX": "Convert each subpopulation as a run of its own.",
    "PRIOR": "Remove the prior and its values; a penalty can be added to the converted model's Likelihood.",
    "MSFI": "Write the values out in $THETA, $OMEGA and $SIGMA.",
    "AES": "Solve the equations inside $DES.",
    "INFN": "Remove it, and make any change to the data in the data file.",
    "BIND": "Remove it, and use pk.at_dose in the converted model.",
    "LEVEL": "Remove the level above the subject.",
}
_WORD = re.compile(r"""'[^'\n]*'|"[^"\n]*"|\((?:[^()]|\([^()]*\))*\)|[^\s,=()]+|[=()]""")


class Line(NamedTuple):
    number: int
    text: str
    comment: str


class Word(NamedTuple):
    """A word, a quoted text, an equals sign, or all that stands between two parentheses, with them."""

    text: str
    line: int


class Option(NamedTuple):
    key: str  # in capitals; empty before parentheses that follow no word
    value: str  # as written, without quotes; empty if there is none
    line: int


class Record(NamedTuple):
    name: str
    lines: list[Line]

    @property
    def line(self) -> int:
        return self.lines[0].number

    def words(self) -> list[Word]:
        text, words, line, end = "\n".join(line.text for line in self.lines), [], self.line, 0
        for match in _WORD.finditer(text):
            line, end = line + text.count("\n", end, match.start()), match.start()
            words.append(Word(match[0], line))
        return words

    def options(self) -> list[Option]:
        """KEY, KEY=value and KEY(value)."""
        options: list[Option] = []
        assigning = False
        for text, line in self.words():
            if text == "=":
                assigning = True
                continue
            if options and (assigning or (text[0] == "(" and not options[-1].value)):
                options[-1] = options[-1]._replace(value=unquoted(text))
            else:
                options.append(Option("", text, line) if text[0] == "(" else Option(text.upper(), "", line))
            assigning = False
        return options


def unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def expanded(word: str, names: Iterable[str]) -> str | None:
    """The one of `names` that `word` is, or else the first that it abbreviates to three letters or more."""
    matches = [name for name in names if name == word or (len(word) >= 3 and name.startswith(word))]
    return word if word in matches else next(iter(matches), None)


class Stream:
    """The records of a control stream's first problem."""

    def __init__(self, path: Path, encoding: str) -> None:
        self.path = path
        if not path.is_file():
            raise ModelError(f"There is no control stream {path}. Give the path of a .mod or .ctl file.")
        if path.stat().st_size > MOST_BYTES:
            raise ModelError(f"{path.name} has over {MOST_BYTES:,} bytes, which is the limit for a control stream.")
        self.records: list[Record] = []
        for number, whole in enumerate(read_text(path, encoding).split("\n"), 1):
            text, _, comment = whole.partition(";")
            if start := re.match(r"\s*\$([A-Za-z]*)", text):
                name = self._record_name(start[1].upper(), number)
                if name == "PROBLEM" and self.all(name):
                    break
                self.records.append(Record(name, []))
                text = text[start.end() :]
            if self.records:
                self.records[-1].lines.append(Line(number, text, comment))

    def _record_name(self, word: str, line: int) -> str:
        if known := expanded(word, (*_READ, *_WITHOUT_EFFECT, *_ALIASES)):
            return _ALIASES.get(known, known)
        remedy = _REMEDIES.get(expanded(word, _REMEDIES) or "", "Check its spelling, or remove it.")
        raise self.error(line, f"the record ${word} cannot be converted. {remedy}")

    def all(self, name: str) -> list[Record]:
        return [record for record in self.records if record.name == name]

    def required(self, name: str) -> Record:
        if not self.all(name):
            last = self.records[-1].lines[-1].number if self.records else 1
            raise self.error(last, f"the problem ends without a ${name} record. Add one, or give a control stream.")
        return self.all(name)[0]

    def options(self, name: str) -> list[Option]:
        """Of every record with this name, in order."""
        return [option for record in self.all(name) for option in record.options()]

    def error(self, line: int, message: str) -> ModelError:
        return ModelError(f"{self.path.name} line {line}: {message}")

    def count(self, text: str, line: int, most: int) -> int:
        """A whole number from 1 to `most`, in parentheses or not."""
        digits = text.strip("() \t\n")
        if not re.fullmatch(r"[0-9]{1,9}", digits) or not 1 <= int(digits) <= most:
            raise self.error(line, f"found {text!r:.40} in place of a whole number from 1 to {most:,}. Correct it.")
        return int(digits)


def read_text(path: Path, encoding: str = "utf-8") -> str:
    """NONMEM reads only ASCII, so a byte that cannot be decoded lies in a comment or a dropped column."""
    return path.read_text(encoding, errors="replace").removeprefix("\ufeff")
