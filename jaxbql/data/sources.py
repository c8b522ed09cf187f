"""From a file or DataFrame to a frame of records under their own headers, indexed by their place in the source."""

import bz2
import gzip
import io
import lzma
import os
import zipfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from jaxbql.data import cells, comments, delimited
from jaxbql.data.names import spelling
from jaxbql.errors import DataError

MAX_ROWS = 20_000_000
CHUNK = 2**24  # characters read between two looks at the row limit
OPENERS: dict[str, Callable[[Path], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
SAS_FORMATS = {".xpt": "xport", ".sas7bdat": "sas7bdat"}
SUMMARY = r"(?i)(?:grand )?(?:totals?|sum|mean|median|average):?"

Source: TypeAlias = str | os.PathLike[str] | IO[str] | pd.DataFrame


class Table(NamedTuple):
    """Records as the source holds them, less empty and comment rows."""

    source: str
    unit: str  # what the index of `frame` counts: "line" or "row"
    frame: pd.DataFrame
    comments: int = 0


def load(
    source: Source | Table,
    named: Collection[str],
    ids: Collection[str],
    encoding: str,
    decimal: str | None,
    sheet: str | int,
    comment: str | None,
) -> Table:
    """Read `source`. `named` are headers that the user expects; those spelled as in `ids` are read as text."""
    if isinstance(source, Table):
        return source
    if isinstance(source, pd.DataFrame):
        numbered = source.index.dtype.kind in "iu" and source.index.is_unique
        # An index that has a name, as after set_index("ID"), is data.
        levels = [level for level in source.index.names if level is not None and level not in source.columns]
        frame = source.reset_index(levels) if levels else source.copy()
        frame.index = source.index.rename(None) if numbered and not levels else pd.RangeIndex(len(frame))
        return _tidy(Table("DataFrame", "row", frame), comment)
    if not isinstance(source, str | os.PathLike | io.TextIOBase):
        raise DataError(f"read_data takes a path, an open text file or a DataFrame, not {type(source).__name__}.")
    name = "text" if isinstance(source, io.TextIOBase) else Path(source).name
    unit = "line"
    try:
        if isinstance(source, io.TextIOBase):
            content = io.StringIO(source.read(), newline=None).read()
            _check_size(content.count("\n") - 1, name)
        else:
            content, unit = _content(Path(source).expanduser(), encoding, sheet)
    except DataError:
        raise
    except UnicodeError as error:
        raise DataError(
            f"{name} is not {encoding} text. Save it as CSV in UTF-8, or name its encoding, as in encoding='cp1252' "
            "or encoding='utf-16'. If it is compressed, end its name in .gz, .zip, .bz2 or .xz."
        ) from error
    except Exception as error:  # each reader has its own kinds of failure
        raise DataError(f"{name} cannot be read: {error}. Check the path and the format.") from error
    if isinstance(content, pd.DataFrame):
        # pandas reads a transport file's zero as 16**-65, the smallest IBM float.
        return _tidy(Table(name, "row", content.replace(16.0**-65, 0.0).set_axis(range(1, len(content) + 1))), comment)
    return _tidy(Table(name, unit, *delimited.parse(content, name, unit, named, ids, decimal, comment)), comment)


def _content(path: Path, encoding: str, sheet: str | int) -> tuple[str | pd.DataFrame, str]:
    """What a file holds, and whether its places are lines or rows."""
    stream, suffix = _unpacked(path)
    with stream:
        if suffix in SAS_FORMATS:
            return pd.read_sas(io.BytesIO(stream.read()), format=SAS_FORMATS[suffix], encoding=encoding), "row"
        if suffix in (".xlsx", ".xlsm", ".xls"):
            from jaxbql.data import workbook  # its libraries are slow to import

            return workbook.as_csv(stream.read(), sheet), "row"
        text, chunks, lines = io.TextIOWrapper(stream, encoding), [], 0
        while chunk := text.read(CHUNK):
            if lines - 1 > MAX_ROWS:  # a small archive can hold more than the memory does
                raise DataError(
                    f"{path.name} has over {MAX_ROWS:,} rows; the limit is {MAX_ROWS:,}. Split it by subject."
                )
            chunks.append(chunk)
            lines += chunk.count("\n")
        _check_size(lines - 1, path.name)
        return "".join(chunks), "line"


def _unpacked(path: Path) -> tuple[IO[bytes], str]:
    """The file, open and uncompressed, and the suffix of what is inside."""
    suffix = path.suffix.lower()
    if suffix in OPENERS:
        return OPENERS[suffix](path), Path(path.stem).suffix.lower()
    if suffix != ".zip":
        return path.open("rb"), suffix
    with zipfile.ZipFile(path) as archive:
        # Leave out folders, and the hidden files that macOS adds.
        members = [name for name in archive.namelist() if not name.endswith("/") and Path(name).name[0] != "."]
        if len(members) != 1:
            raise DataError(
                f"{path.name} holds {len(members)} files, not one: {members!s:.200}. Unpack the one to read."
            )
        return archive.open(members[0]), Path(members[0]).suffix.lower()


def _check_size(rows: int, source: str) -> None:
    if rows > MAX_ROWS:
        raise DataError(f"{source} has {rows:,} rows; the limit is {MAX_ROWS:,}. Split it by subject.")


def _tidy(table: Table, comment: str | None) -> Table:
    """Trim the headers, and drop empty rows, comment rows and empty columns without a name."""
    source, unit, frame, skipped = table
    _check_size(len(frame), source)
    filled = frame.notna().to_numpy(dtype=bool)
    headers = pd.Index([str(header).strip() or f"Unnamed: {i}" for i, header in enumerate(frame.columns)])
    if headers.has_duplicates:
        raise DataError(f"{source} has two columns named {headers[headers.duplicated()][0]}. Rename or remove one.")
    frame.columns = headers
    keep = filled.any(axis=1)
    if keep.any() and frame.dtypes.iloc[0].kind == "O":
        codes, texts = cells.distinct(frame.iloc[:, 0])
        marked = texts.str.match(comments.mark(headers[0], comment)).to_numpy()[codes]
        keep, skipped = keep & ~marked, skipped + int(marked.sum())
        last = np.flatnonzero(keep)[-1:]
        if texts.iloc[codes[last]].str.fullmatch(SUMMARY).any() and (codes == codes[last]).sum() == 1:
            raise DataError(f"{source} {unit} {frame.index[last[0]]} is a summary row. Remove it, or start it with #.")
        if comment is None and spelling(headers[0]) == "C" and (other := keep & cells.parse(frame.iloc[:, 0])[1]).any():
            row = int(other.argmax())
            raise DataError(
                f"{source} {unit} {frame.index[row]}: C is {frame.iat[row, 0]!r}. Write C to skip a row and . to "
                "keep it, or rename the column if it is a covariate."
            )
        if comment is None and keep.any():
            _refuse_unclear_marks(Table(source, unit, frame.iloc[keep, :1]))
    if not keep.any():
        raise DataError(f"{source} has no records{', only comment rows' if skipped else ''}.")
    nameless = headers[headers.str.startswith("Unnamed: ") & ~filled.any(axis=0)]
    frame = frame.drop(columns=nameless) if len(nameless) else frame
    return Table(source, unit, frame if keep.all() else frame[keep], skipped)


def _refuse_unclear_marks(table: Table) -> None:
    """A C1 among numbers may be a row that NONMEM was told to ignore, or a label of its own."""
    header = table.frame.columns[0]
    codes, texts = cells.distinct(table.frame[header])
    unclear = comments.doubtful(header, texts if (codes < 0).any() else texts[:-1])[codes]
    if unclear.any():
        row = int(unclear.argmax())
        cell = texts.iloc[codes[row]]
        raise DataError(
            f"{table.source} {table.unit} {table.frame.index[row]}: {header} is {cells.show(cell)}, which looks like a "
            f"row that is commented out. Pass comment={cell[0]!r} to skip the rows that start so, as NONMEM's IGNORE "
            "does, or comment='' to read them as data."
        )
