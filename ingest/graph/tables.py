"""A block as the Arrow table that passes through Ray's object store."""

import json

import numpy as np
import pyarrow as pa
from ray.data.block import BlockAccessor
from ray.data.extensions import ArrowTensorArray

from ingest.samples.block import Block
from ingest.samples.numbers.transforms import Values
from ingest.samples.report import Report

# In the schema's metadata: the epoch, and what the block cost. A user's operators may drop them.
_NOTES = b"ingest.block"
COSTS = {"seconds", "decoder", "frames", "cached_frames"}  # The fields of a `Report` that go there.


def to_table(columns: Values) -> pa.Table:
    return pa.table({name: _to_arrow(column) for name, column in columns.items()})


def with_notes(table: pa.Table, epoch: int, report: Report) -> pa.Table:
    return table.replace_schema_metadata(
        {_NOTES: json.dumps([epoch, report.model_dump(include=COSTS)])}
    )


def to_block(table: pa.Table) -> Block:
    """The columns are read-only views of the table, where Arrow allows."""
    notes = (table.schema.metadata or {}).get(_NOTES)
    epoch, costs = json.loads(notes) if notes else (0, {})
    columns = BlockAccessor.for_block(table).to_numpy() if table.num_rows else {}
    return Block(columns, Report(**costs), epoch)


def _to_arrow(column: np.ndarray) -> pa.Array:
    if column.dtype == object:
        text = pa.array(column.ravel(), pa.string())
        return (
            text if column.ndim == 1 else pa.FixedSizeListArray.from_arrays(text, column.shape[1])
        )
    if column.ndim == 1:
        return pa.array(column)
    # Ray cannot tell a tensor's type from no rows.
    filled = column if len(column) else np.zeros((1, *column.shape[1:]), column.dtype)
    return ArrowTensorArray.from_numpy(filled).slice(0, len(column))
