"""The types and shapes of one dataset's streams, which serving needs and a config does not state.

`ingest stats` records them in norm_stats.json, so that a robot does not need the datasets.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import BaseModel

from ingest.catalog import Catalog, DatasetEntry
from ingest.catalog.bindings import common_dtype
from ingest.config import Source, StreamConfig
from ingest.datasets.file_cache import FileCache

_SPACED_EXAMPLES, _MAX_EXAMPLES = 8, 40


class StreamLayout(BaseModel):
    """How one dataset stores one stream."""

    sources: tuple[Source, ...]
    kind: str  # number, string, rgb or depth.
    dtype: str  # The mixture's common type, before deltas and normalisation.
    # One step's stored shape or, if this dataset lacks the stream, the shape that another delivers.
    shape: tuple[int, ...]
    stored_dtype: str | None  # None if this dataset lacks the stream.
    examples: list[Any] = []  # Stored rows on which to try the dataset's transform, if it has one.


Layouts = dict[str, StreamLayout]


def read_layouts(catalog: Catalog, dataset: DatasetEntry, files: FileCache) -> Layouts:
    """Describes each stream of `catalog`. Rows are read only if the dataset has a transform."""
    examples = _read_examples(dataset, files) if dataset.config.transform else {}
    layouts = {}
    for name, stream in catalog.streams.items():
        binding = dataset.bindings.get(name)
        others = [other.bindings[name] for other in catalog.datasets if name in other.bindings]
        shape = others[0].delivered_shape if others else stream.step_shape
        layouts[name] = StreamLayout(
            sources=catalog.config.sources_of(dataset.config, name),
            kind=stream.kind,
            dtype=common_dtype({other.dtype for other in others}) if others else stream.dtype,
            shape=binding.shape if binding else shape,
            stored_dtype=binding.dtype if binding else None,
            examples=examples.get(name, []),
        )
    return layouts


def example_batch(layouts: Layouts, streams: Mapping[str, StreamConfig]) -> dict[str, np.ndarray]:
    """Builds what a transform takes from the example rows. A window cycles through them."""
    batch = {}
    for name, layout in layouts.items():
        if layout.examples and name in streams:
            dtype = object if layout.kind == "string" else layout.stored_dtype
            rows, window = np.array(layout.examples, dtype), streams[name].window
            index = np.arange(len(rows))
            batch[name] = rows[
                (index[:, None] + np.arange(len(window))) % len(index) if window else index
            ]
    return batch


def _read_examples(dataset: DatasetEntry, files: FileCache) -> dict[str, list[Any]]:
    """Reads example rows from the first and last range: evenly spaced ones, and the extremes."""
    dataset = dataset.with_streams(
        [k for k, b in dataset.bindings.items() if not b.feature.is_camera]
    )
    selection, parts = dataset.selection, []
    for index in (0, -1):
        stored = dataset.rows(files, int(selection.episode_slot[index])).values
        rows = selection.start[index] + np.arange(selection.length[index])
        parts.append(
            {name: binding.gather(stored, rows) for name, binding in dataset.bindings.items()}
        )
    columns = {name: np.concatenate([part[name] for part in parts]) for name in dataset.bindings}
    count = int(selection.length[[0, -1]].sum())
    chosen = (np.arange(_SPACED_EXAMPLES) * count // _SPACED_EXAMPLES).tolist()
    for name, values in columns.items():
        if values.dtype.kind in "iuf":
            columns[name] = np.nan_to_num(values, posinf=0, neginf=0)  # JSON has no NaN.
            flat = columns[name].reshape(count, -1)
            chosen += np.ravel([flat.argmin(0), flat.argmax(0)], "F").tolist()
    chosen = list(dict.fromkeys(chosen))[:_MAX_EXAMPLES]
    return {name: values[chosen].tolist() for name, values in columns.items()}
