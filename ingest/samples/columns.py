"""Assembles a block's columns from its episode slices: values, the hook, then padding."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ingest.arrays import Ints
from ingest.catalog import Catalog, Column, DatasetEntry
from ingest.errors import ConfigError
from ingest.samples.numbers.padding import padded
from ingest.samples.numbers.transforms import Values, call_user
from ingest.samples.read.reader import EpisodeSlice


def blank(column: Column, count: int) -> np.ndarray:
    """Returns a column of zeros, or of empty strings."""
    if column.dtype == "str":
        return np.full((count, *column.shape), "", object)
    return np.zeros((count, *column.shape), column.dtype)


def by_dataset(
    episode_slices: Sequence[EpisodeSlice],
) -> Iterator[tuple[DatasetEntry, Ints, Values, Values]]:
    """Yields each dataset with its rows of the block, its standard columns and its numbers."""
    for _, group in itertools.groupby(
        episode_slices, lambda episode_slice: episode_slice.dataset.number
    ):
        slices = list(group)
        ids = {key: np.concatenate([p.ids[key] for p in slices]) for key in slices[0].ids}
        values = {key: np.concatenate([p.values[key] for p in slices]) for key in slices[0].values}
        yield (
            slices[0].dataset,
            np.concatenate([episode_slice.block_rows for episode_slice in slices]),
            ids,
            values,
        )


def assemble(
    catalog: Catalog,
    episode_slices: Sequence[EpisodeSlice],
    cameras: Values,
    position: Ints,
) -> Values:
    """Returns the columns of a whole block. Rows that no slice fills stay blank."""
    count = len(position)
    columns = {
        name: cameras[name] if name in cameras else blank(column, count)
        for name, column in catalog.columns.items()
    }
    columns["position"] = position
    for dataset, block_rows, ids, values in by_dataset(episode_slices):
        for key, array in ids.items():
            columns[key][block_rows] = array
        columns["dataset_index"][block_rows] = dataset.number
        for name, stream in catalog.streams.items():
            if stream.config.optional:
                columns[f"{name}_mask"][block_rows] = name in dataset.bindings
            if stream.time_axis and name not in dataset.bindings:
                columns[f"{name}_is_pad"][block_rows] = True
        if hook := catalog.config.sample.hook:
            _run_hook(hook, catalog, dataset, columns, block_rows, values)
        else:
            for name, array in values.items():
                _put(catalog, dataset, columns, name, block_rows, array)
    return columns


def _put(
    catalog: Catalog,
    dataset: DatasetEntry,
    columns: Values,
    name: str,
    block_rows: Ints,
    array: np.ndarray,
) -> None:
    """Writes one dataset's values into their rows of a column, padded if the stream asks."""
    out, stream = columns[name], catalog.streams.get(name)
    if stream and stream.config.pad_to:
        array, columns[f"{name}_dim_mask"][block_rows] = padded(
            array, name, stream.config, dataset.name
        )
    if array.shape[1:] != out.shape[1:] or not np.can_cast(array.dtype, out.dtype, "same_kind"):
        raise ConfigError(
            f"Dataset {dataset.name!r}: a transform or the hook made {name!r} {array.dtype} "
            f"{list(array.shape[1:])}, but it is {out.dtype} {list(out.shape[1:])}. Keep its type "
            "and shape; only a stream with pad_to may change its width."
        )
    out[block_rows] = array


def _run_hook(
    hook: str,
    catalog: Catalog,
    dataset: DatasetEntry,
    columns: Values,
    block_rows: Ints,
    values: Values,
) -> None:
    """Calls `sample.hook` on each of one dataset's samples, and writes the results."""
    masks = {f"{name}_dim_mask" for name in catalog.streams}
    names = [name for name in catalog.columns if name not in masks]
    for number, block_row in enumerate(block_rows.tolist()):
        sample: dict[str, Any] = {
            name: values[name][number] if name in values else columns[name][block_row]
            for name in names
        }
        for name, value in call_user(hook, "sample.hook", sample).items():
            if name == "position" or (name in catalog.streams and name not in dataset.bindings):
                continue  # Resuming relies on `position`, and an absent stream stays blank.
            array = np.asarray(value, object if isinstance(value, str) else None)[None]
            if name not in columns:
                dtype = "str" if array.dtype.kind in "OU" else array.dtype.name
                columns[name] = blank(Column(array.shape[1:], dtype), len(columns["position"]))
            _put(catalog, dataset, columns, name, block_rows[number : number + 1], array)
