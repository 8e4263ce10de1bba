"""The actor that turns a stretch of positions into a block, and a block back into arrays."""

import functools
import gc
import importlib

import numpy as np
import pyarrow as pa
from ray.data.block import BlockAccessor
from ray.data.extensions import ArrowTensorArray

from ingest.blocks.maker import BlockMaker
from ingest.blocks.report import Report
from ingest.catalog import Catalog
from ingest.plan.plan import Plan
from ingest.values.steps import Steps, Values

_REPORT = b"ingest.report"


class ReadAndDecode:
    def __init__(self, catalog: Catalog, plan: Plan, steps: dict[int, Steps]) -> None:
        self._plan, self._has_cameras = plan, catalog.has_cameras
        self._maker = BlockMaker(catalog, steps)

    def __call__(self, work: pa.Table) -> pa.Table:
        if self._has_cameras:  # Not in the constructor, whose errors Ray reports as a dead actor.
            _import_decoder()
        report = Report()
        with report.timing("plan"):
            start = work["start"][0].as_py()
            if "indices" in work.column_names:
                samples = self._plan.indexed(start, np.array(work["indices"][0].values))
            else:
                samples = self._plan.samples(start, work["stop"][0].as_py())
        columns = self._maker.make(samples, report)
        with report.timing("pack"):
            table = pa.table({name: _to_arrow(column) for name, column in columns.items()})
        return table.replace_schema_metadata({_REPORT: report.model_dump_json()})


@functools.cache
def _import_decoder() -> None:
    """Keeps torch's objects from the cycle collector, which takes tenths of a second over them."""
    gc.disable()
    try:
        importlib.import_module("ingest.decode.cameras")
        gc.freeze()
    finally:
        gc.enable()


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


def unpack(table: pa.Table) -> tuple[Values, Report]:
    """A block's columns, as read-only views where Arrow allows, and its report."""
    stored = (table.schema.metadata or {}).get(_REPORT)
    report = Report.model_validate_json(stored) if stored else Report()
    return (BlockAccessor.for_block(table).to_numpy() if table.num_rows else {}), report
