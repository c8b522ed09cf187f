"""What every diagnostic and repeated fit returns."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import pandas as pd

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Captions(NamedTuple):
    """For the axes of plots."""

    time: str
    values: dict[object, str]  # by DVID

    @property
    def after_dose(self) -> str:
        unit = re.search(r" ?[(\[].*[)\]]$", self.time)
        return "time after dose" + (f" {unit[0].strip()}" if unit else "")

    def value(self, dvid: object) -> str:
        return self.values.get(dvid, f"DVID {dvid}")


def number(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return "" if pd.isna(value) else f"{value:.0f}" if 1e4 <= abs(value) < 1e8 else f"{value + 0.0:.4g}"


def flattened(table: pd.DataFrame) -> pd.DataFrame:
    """The table with a named index turned into columns, and any other index dropped."""
    return table.reset_index(drop=not any(table.index.names))


def as_text(table: pd.DataFrame, most: int = 48) -> str:
    text = flattened(table.head(most)).map(number).to_string(index=False) if len(table) else "(none)"
    rest = f"\n... and {len(table) - most} more rows in .table()" if len(table) > most else ""
    return "\n".join(line.rstrip() for line in text.splitlines()) + rest


def as_csv(table: pd.DataFrame) -> bytes:
    """CSV in which text that a spreadsheet would run as a formula starts with an apostrophe."""

    def inert(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    table = flattened(table).rename(columns=inert)
    text = {name: table[name].map(inert) for name in table if not pd.api.types.is_numeric_dtype(table[name])}
    return table.assign(**text).to_csv(index=False).encode()


class Result:
    """A titled table with a verdict in words and a plot."""

    def __init__(self, title: str, table: pd.DataFrame, verdict: str, draw: Callable[[Figure], None]) -> None:
        self.title, self.verdict = title, verdict
        self._table, self._draw = table, draw

    def table(self) -> pd.DataFrame:
        return self._table.copy()

    def summary(self) -> pd.DataFrame:
        """The part of the table that is printed."""
        return self._table

    def plot(self, figure: Figure | None = None) -> Figure:
        """Draw on a matplotlib figure, by default a new pyplot one, and return it."""
        from jaxbql.report.style import drawing

        with drawing(figure) as figure:
            self._draw(figure)
        return figure

    def __repr__(self) -> str:
        return f"{self.title}\n\n{as_text(self.summary())}\n\n{self.verdict}".rstrip()
