"""$THETA, $OMEGA and $SIGMA."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jaxbql.nonmem.stream import Record, Stream, Word, expanded
from jaxbql.nonmem.syntax import replacements

MOST_THETAS, MOST_EFFECTS = 1000, 200
_NO_BOUND = 1e6  # NONMEM's infinity
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([ED][-+]?[0-9]+)?|[-+]?INF(INITY)?")
_FORMS = ("FIXED", "SD", "STANDARD", "VARIANCE", "CORRELATION", "COVARIANCE", "CHOLESKY")
_WITHOUT_EFFECT = ("ABORT", "NOABORT", "NOABORTFIRST")


class Theta(NamedTuple):
    lower: float
    upper: float
    fixed: bool
    label: str  # from CL=(0,1), NAMES or REPLACE
    comment: str
    line: int


class Block(NamedTuple):
    """A block of OMEGA or SIGMA; each entry of a diagonal is one."""

    size: int
    fixed: bool
    line: int
    starts: list[int]  # the number of its first effect, from 1, and that of each SAME block


class Estimates(NamedTuple):
    theta: np.ndarray
    omega: np.ndarray
    sigma: np.ndarray


@dataclass
class Matrix:
    """$OMEGA or $SIGMA."""

    blocks: list[Block] = field(default_factory=list)
    values: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))
    labels: dict[str, int] = field(default_factory=dict)
    comments: dict[int, str] = field(default_factory=dict)

    def append(self, values: np.ndarray) -> int:
        """The number of the first effect that was added."""
        old = len(self.values)
        self.values = np.pad(self.values, (0, len(values)))
        self.values[old:, old:] = values
        return old + 1

    def place(self, number: int) -> tuple[Block, int]:
        """An effect's block, and the number of the effect that it repeats by SAME, or else its own."""
        block, start = next((b, start) for b in self.blocks for start in b.starts if start <= number < start + b.size)
        return block, block.starts[0] + number - start


class Declarations:
    def __init__(self, stream: Stream) -> None:
        self.thetas: list[Theta] = []
        values: list[float] = []
        for record in stream.all("THETA"):
            for item in _items(stream, record, MOST_THETAS - len(values)):
                theta, value = _theta(stream, item)
                self.thetas.append(theta)
                values.append(value)
        for old, new in replacements(stream).items():
            label, number = re.fullmatch(r"(?:THETA[(_])?(\w+)\)?", old), re.fullmatch(r"THETA\(([0-9]{1,4})\)", new)
            if label and number and 0 < (k := int(number[1])) <= len(values):
                self.thetas[k - 1] = self.thetas[k - 1]._replace(label=label[1])
        self.omega, self.sigma = _matrix(stream, "OMEGA"), _matrix(stream, "SIGMA")
        self.initial = Estimates(np.array(values), self.omega.values, self.sigma.values)


class _Item(NamedTuple):
    """A number, or several in parentheses, with the options that follow."""

    numbers: list[float]
    forms: set[str]
    label: str
    comment: str
    line: int


def _numbers(stream: Stream, word: Word) -> tuple[list[float], set[str]]:
    """An empty place between two commas gives NaN."""
    numbers, forms = [], set()
    for text in re.findall(
        r"[^\s,]+", re.sub(r",\s*(?=,)", ",?", word.text.strip("()").upper()).replace("FIX", " FIX")
    ):
        if _NUMBER.fullmatch(text):
            numbers.append(float(text.replace("D", "E")))
        elif text == "?":
            numbers.append(math.nan)
        elif form := expanded(text, _FORMS):
            forms.add(form)
        else:
            raise stream.error(word.line, f"{text!r:.40} is no number or option that can be converted. Correct it.")
    return numbers, forms


def _items(stream: Stream, record: Record, most: int, words: list[Word] | None = None) -> list[_Item]:
    comments = {line.number: line.comment for line in record.lines}
    waiting, labels = (record.words() if words is None else words)[::-1], []
    items: list[_Item] = []
    while waiting:
        word = waiting.pop()
        text = word.text.upper()
        if waiting and waiting[-1].text == "=":
            labels.append(text)
            waiting.pop()
        elif waiting and expanded(text, ["NAMES"]):
            labels += re.findall(r"\w+", waiting.pop().text.upper())
        elif items and re.fullmatch(r"X[0-9]*", text):
            times = text[1:] or (waiting.pop().text if waiting else "")
            items += [items[-1]] * (stream.count(times, word.line, most) - 1)
        elif not expanded(text, _WITHOUT_EFFECT):
            numbers, forms = _numbers(stream, word)
            if numbers:
                items.append(_Item(numbers, forms, labels.pop(0) if labels else "", comments[word.line], word.line))
            elif items and forms:
                items[-1].forms.update(forms)
            else:
                raise stream.error(word.line, f"{word.text!r:.40} stands where a value should. Put the value first.")
        if len(items) > most:
            raise stream.error(word.line, f"${record.name} has too many values. Declare fewer.")
    return items


def _theta(stream: Stream, item: _Item) -> tuple[Theta, float]:
    numbers = item.numbers
    if len(numbers) > 3 or item.forms - {"FIXED"}:
        raise stream.error(item.line, "a THETA is (lower, initial, upper), with FIX if it is fixed. Write it so.")
    lower, value, upper = [-math.inf, *numbers, math.inf][len(numbers) > 1 :][:3]
    lower, upper = -math.inf if lower <= -_NO_BOUND else lower, math.inf if upper >= _NO_BOUND else upper
    if not (lower <= value <= upper and math.isfinite(value)):
        raise stream.error(item.line, "this THETA needs an initial value between its bounds. Give it one.")
    return Theta(lower, upper, "FIXED" in item.forms or lower == upper, item.label, item.comment, item.line), value


def _matrix(stream: Stream, name: str) -> Matrix:
    matrix = Matrix()
    for record in stream.all(name):
        for line, values, fixed, items in _blocks(stream, record, matrix):
            if len(matrix.values) + len(values) > MOST_EFFECTS:
                raise stream.error(line, f"${name} has over {MOST_EFFECTS} rows, which is the limit. Declare fewer.")
            start = matrix.append(values)
            if fixed is None:
                matrix.blocks[-1].starts.append(start)
                continue
            if not np.isfinite(values).all() or (values.any() and np.linalg.eigvalsh(values)[0] <= 0):
                raise stream.error(
                    line, f"these values of ${name} are not positive definite. Correct them, or give more digits."
                )
            matrix.blocks.append(Block(len(values), fixed or not values.any(), line, [start]))
            matrix.comments |= {number: item.comment for number, item in enumerate(items, start)}
            matrix.labels |= {item.label: number for number, item in enumerate(items, start) if item.label}
    return matrix


def _blocks(
    stream: Stream, record: Record, matrix: Matrix
) -> Iterator[tuple[int, np.ndarray, bool | None, list[_Item]]]:
    """Each block's line and values; whether it is fixed, or None for SAME; and the items on its diagonal."""
    heads: dict[str, str] = {}
    forms, rest, waiting = set(), [], record.words()[::-1]
    while waiting:
        word = waiting.pop()
        if head := expanded(word.text.upper(), ("BLOCK", "DIAGONAL", "SAME", "VALUES")):
            heads[head] = waiting.pop().text if waiting and waiting[-1].text[0] == "(" else ""
        elif "BLOCK" in heads and (form := expanded(word.text.upper(), _FORMS)):
            forms.add(form)
        else:
            rest.append(word)
    items = _items(stream, record, MOST_EFFECTS**2, rest)

    if "SAME" in heads:
        size = matrix.blocks[-1].size if matrix.blocks else 0
        if items or not size or stream.count(heads.get("BLOCK") or str(size), record.line, MOST_EFFECTS) != size:
            raise stream.error(record.line, "SAME must follow a block of its size, and has no values. Correct it.")
        for _ in range(stream.count(heads["SAME"] or "1", record.line, MOST_EFFECTS)):
            yield record.line, matrix.values[-size:, -size:], None, []
    elif "BLOCK" in heads:
        size = stream.count(heads["BLOCK"], record.line, MOST_EFFECTS)
        rows, columns = np.tril_indices(size)
        each = [item for item in items for _ in item.numbers]
        numbers = [number for item in items for number in item.numbers]
        if "VALUES" in heads and len(pair := _numbers(stream, Word(heads["VALUES"], record.line))[0]) == 2:
            numbers += np.where(rows == columns, *pair).tolist()
        if len(numbers) != len(rows):
            raise stream.error(record.line, f"BLOCK({size}) needs {len(rows)} values, not {len(numbers)}. Correct it.")
        forms = forms.union(*(item.forms for item in items))
        lower = np.zeros((size, size))
        lower[rows, columns] = numbers
        diagonal = [item for item, i, j in zip(each, rows, columns, strict=False) if i == j]
        yield record.line, _covariance(lower, forms), "FIXED" in forms, diagonal
    else:
        for item in items:
            for number in item.numbers:
                yield item.line, _covariance(np.array([[number]]), item.forms), "FIXED" in item.forms, [item]


def _covariance(lower: np.ndarray, forms: set[str]) -> np.ndarray:
    with np.errstate(all="ignore"):
        if "CHOLESKY" in forms:
            return lower @ lower.T
        variance = np.diag(lower) ** (2 if forms & {"SD", "STANDARD"} else 1)
        below = np.tril(lower, -1) * (np.sqrt(np.outer(variance, variance)) if "CORRELATION" in forms else 1)
        return np.diag(variance) + below + below.T
