"""Converts a block to and from the Arrow table that passes through Ray's object store."""

import json

import numpy as np
import pyarrow as pa
from ray.data.block import BlockAccessor
from ray.data.extensions import ArrowTensorArray

from ingest.samples.block import Block
from ingest.samples.numbers.transforms import Values
from ingest.samples.report import Report

# The schema's metadata holds the block's epoch and these fields of its `Report`. A user's operators
# may drop it, so whatever affects the data state goes through the coordinator instead.
_METADATA_KEY = b"ingest.block"
COST_FIELDS = {"seconds", "decoder", "frames", "cached_frames"}


def to_table(columns: Values) -> pa.Table:
    """Returns the columns, each of shape [samples, ...], as a table of one row per sample."""
    return pa.table({name: _to_arrow(column) for name, column in columns.items()})


def with_metadata(table: pa.Table, epoch: int, report: Report) -> pa.Table:
    """Returns the table with its block's epoch and costs in the schema's metadata."""
    costs = report.model_dump(include=COST_FIELDS) | {"samples": table.num_rows}
    return table.replace_schema_metadata({_METADATA_KEY: json.dumps([epoch, costs])})


def to_block(table: pa.Table) -> Block:
    """Returns a worker's table as a block. Its columns are read-only views where Arrow allows."""
    metadata = (table.schema.metadata or {}).get(_METADATA_KEY)
    epoch, costs = json.loads(metadata) if metadata else (0, {})
    columns = BlockAccessor.for_block(table).to_numpy() if table.num_rows else {}
    report = Report(**costs)
    if report.samples:  # Ray may have cut the table up, and each piece keeps all of the metadata.
        report = report.part(table.num_rows)
    return Block(columns, report, epoch)


def _to_arrow(column: np.ndarray) -> pa.Array:
    """Converts one column: text to strings or lists of them, and arrays to Ray's tensor type."""
    if column.dtype == object:
        text = pa.array(column.ravel(), pa.string())
        return (
            text if column.ndim == 1 else pa.FixedSizeListArray.from_arrays(text, column.shape[1])
        )
    if column.ndim == 1:
        return pa.array(column)
    # Ray cannot infer a tensor type from an empty array, so a dummy row is added and sliced off.
    filled = column if len(column) else np.zeros((1, *column.shape[1:]), column.dtype)
    return ArrowTensorArray.from_numpy(filled).slice(0, len(column))
