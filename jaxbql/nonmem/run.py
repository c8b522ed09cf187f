"""`read_nonmem`, and the `Run` that it returns."""

import codecs
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxbql.data import read_data
from jaxbql.data.sources import Table
from jaxbql.errors import DataError
from jaxbql.modeling.model import Model
from jaxbql.nonmem.checking import Check
from jaxbql.nonmem.datafile import DataFile
from jaxbql.nonmem.declarations import Declarations
from jaxbql.nonmem.estimation import Estimation
from jaxbql.nonmem.event_table import EventTable
from jaxbql.nonmem.pyfile import ModelFile
from jaxbql.nonmem.restoring import BqlRecords
from jaxbql.nonmem.results import Results
from jaxbql.nonmem.stream import Stream
from jaxbql.nonmem.translation import Translation

_PASSED_ON = ("logged", "missing")
_OPTIONS = ("lloq", "blq", *_PASSED_ON, "date_order", "encoding")
_SETTLED = dict(mdv_bql="include", repeated_ids="split", carry_forward=False)  # as they are for every run


class Run:
    """A NONMEM run, converted. `source` is the model file, `model` what it defines, and `data` the run's records."""

    def __init__(
        self,
        stream: Stream,
        declared: Declarations,
        results: Results,
        file: DataFile,
        options: dict[str, Any],
        bql: BqlRecords | None = None,
    ) -> None:
        self.stream, self.results, self.file, self._options = stream, results, file, options
        self._bql, self.put_back = bql, None if bql is None else bql.table()
        limits = None if self.put_back is None else self.put_back["limit"]
        table = EventTable(file, not stream.all("PRED"), options.get("date_order"), limits)
        self.translation = Translation(stream, declared, results.estimates, table)
        self.source = ModelFile(self.translation).text()
        names: dict[str, Any] = {"__name__": "converted"}
        exec(compile(self.source, f"<{self.translation.name}>", "exec"), names)
        self.model: Model = names[self.translation.name]
        frame, bases = self.translation.frame, self.translation.logged
        logged = bases if "DVID" in frame else next(iter(bases.values()), None)
        self.keywords: dict[str, Any] = {"logged": logged} if logged else {}  # what `read_data` needs for its table
        self.keywords |= {key: options[key] for key in _PASSED_ON if key in options}
        records = Table(file.path.name, "line", frame if bql is None else bql.stated(frame))
        self.data = read_data(records, repeated_ids="split", **self.keywords)
        self.ofv = results.ofv

    @property
    def params(self) -> dict[str, float] | None:
        """NONMEM's final estimates under the model's names; None without results."""
        return None if self.results.estimates is None else self.model.init

    @cached_property
    def labels(self) -> dict[str, str]:
        """What NONMEM calls each of the model's parameters."""
        labels = {parameter.name: parameter.label for parameter in self.translation.parameters.values()}
        for effects in self.translation.effects:
            numbers = effects.numbers
            labels |= {f"sd({name})": f"sqrt OMEGA({k},{k})" for name, k in zip(effects.names, numbers, strict=True)}
            labels |= {name: f"corr OMEGA({numbers[j]},{numbers[i]})" for i, j, name in effects.pairs()}
        return labels

    def to_frame(self) -> pd.DataFrame:
        """The records as `jaxbql convert` writes them, where an ID that returns has a label of its own."""
        return self.data.frame.assign(ID=self.data.labels("ID")[np.argsort(self.data.rows.position)])

    def check(self) -> Check:
        """Our counts, PRED, modes and objective function beside NONMEM's, at its estimates."""
        return Check(self.translation, self.model, self.data, self.results, Estimation(self.stream))

    def with_bql(self) -> "Run":
        """The run with the BQL records that IGNORE or MDV removed put back as censored. `put_back` lists them."""
        bql = self._bql or BqlRecords(self.file, self.translation, self._options)
        return Run(self.stream, self.translation.declared, self.results, self.file, self._options, bql)

    def __repr__(self) -> str:
        found = [path.name for path in (self.results.listing, self.results.ext) if path]
        results = f"{Estimation(self.stream).name}, OFV {self.ofv:.3f}" if self.ofv is not None else "no results"
        files = f" ({', '.join(found)})" if found else ""
        return f"NONMEM run {self.stream.path.name}: {results}{files}\n{self.data}"


def read_nonmem(
    stream: str | os.PathLike[str],
    results: str | os.PathLike[str] | None = None,
    *,
    data: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Run:
    """Convert the first problem of a control stream. What cannot be converted is refused, with its line.

    results: the listing, the .ext file or their folder, if they do not lie beside the stream under its name.
    data: the data file, if it is not where $DATA says.
    options: keywords of `read_data`. `lloq` and `blq` describe the BQL records for `Run.with_bql`.
    """
    for key, value in options.items():
        if key not in _OPTIONS and (key, value) not in _SETTLED.items():
            raise DataError(
                f"The stream says how to read its data, so {key}= has no use. These do: {', '.join(_OPTIONS)}."
            )
    try:
        encoding = codecs.lookup(str(options.get("encoding", "utf-8"))).name
    except LookupError as error:
        raise DataError(f"{error}. Give one such as encoding='cp1252'.") from None
    records = Stream(Path(stream).expanduser(), encoding)
    declared = Declarations(records)
    found = Results(records, declared, None if results is None else Path(results).expanduser())
    file = DataFile(records, found.folders, None if data is None else Path(data).expanduser(), encoding)
    return Run(records, declared, found, file, options)
