"""$OMEGA blocks that repeat by SAME become one block, which is drawn afresh for each occasion."""

import numpy as np
import pandas as pd

from jaxbql.nonmem.declarations import Block
from jaxbql.nonmem.event_table import EventTable
from jaxbql.nonmem.expressions import Expression, Leaf, keys
from jaxbql.nonmem.on_rows import Values, reach
from jaxbql.nonmem.stream import Stream


def as_first_repeat(block: Block) -> dict[Leaf, Expression]:
    first = block.starts[0]
    return {Leaf("eta", start + k): Leaf("eta", first + k) for start in block.starts for k in range(block.size)}


def occasions_of(
    block: Block, stream: Stream, table: EventTable, roots: list[tuple[Expression, np.ndarray]]
) -> tuple[str, np.ndarray]:
    """The column of occasions, and each row's repeat of the block, from 0. Each root comes with its rows."""
    reached = reach(roots, Values(table.size, table.read))
    acting = np.array([[reached[Leaf("eta", start + k)] for k in range(block.size)] for start in block.starts]).any(1)
    if (several := acting.sum(0) > 1).any():
        raise stream.error(
            block.line,
            f"two repeats of this block, by SAME, act on {table.place(several)}, so they are not occasions. Fix their "
            "variances at 1, and scale those ETAs by one THETA.",
        )
    on, repeat = acting.any(0), acting.argmax(0)
    for name in keys("column", *(root for root, _ in roots)):  # one of the stream's own will do, if it says the same
        column = table.columns[name]
        values, repeats = np.unique([column[on], repeat[on]], axis=1)
        if len(values) == len(set(values)) == len(set(repeats)) == len(set(column)):
            return name, repeats[np.searchsorted(values, column)].astype(int)
    # A row on which none acts may belong to any of its subject's occasions.
    known = pd.Series(np.where(on, repeat, np.nan)).groupby(table.subject).bfill()
    repeat = known.groupby(table.subject).ffill().fillna(0).to_numpy(int)
    return table.add("OCC", repeat + 1).key, repeat
