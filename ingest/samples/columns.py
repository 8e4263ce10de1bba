"""Assembles a block's columns from its episode slices: tasks, values, the hook, then padding."""

import itertools
from collections.abc import Sequence

import numpy as np

from ingest.arrays import Ints
from ingest.catalog import Catalog, Column
from ingest.errors import ConfigError
from ingest.hashing import below, hash64, text_key
from ingest.plan.plan import Samples
from ingest.samples.numbers.transforms import Values, call_user, padded
from ingest.samples.read.reader import EpisodeSlice


def blank(column: Column, count: int) -> np.ndarray:
    """Returns a column of zeros, or of empty strings."""
    if column.dtype == "str":
        return np.full((count, *column.shape), "", object)
    return np.zeros((count, *column.shape), column.dtype)


def column_of(array: np.ndarray) -> Column:
    """Returns the shape and the type of one sample of a batch."""
    return Column(array.shape[1:], "str" if array.dtype.kind in "OU" else array.dtype.name)


def by_dataset(episode_slices: Sequence[EpisodeSlice]) -> list[list[EpisodeSlice]]:
    """Groups slices, which are in dataset order."""
    groups = itertools.groupby(episode_slices, lambda episode_slice: episode_slice.dataset.number)
    return [list(slices) for _, slices in groups]


def concatenated(batches: Sequence[Values]) -> Values:
    return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}


def paraphrase(episode_slices: Sequence[EpisodeSlice], samples: Samples) -> None:
    """Changes the `task` of those slices whose datasets have `prompts`."""
    with_prompts = [item for item in episode_slices if item.dataset.config.prompts]
    if not with_prompts:
        return
    keys = hash64(samples.keys(), text_key("prompts"))
    for episode_slice in with_prompts:
        prompts, tasks = episode_slice.dataset.config.prompts, episode_slice.ids["task"]
        drawn = tasks.copy()
        for task in prompts.keys() & set(tasks):
            has_task, choices = tasks == task, np.array(prompts[task], object)
            drawn[has_task] = choices[below(keys[episode_slice.block_rows[has_task]], len(choices))]
        episode_slice.ids["task"] = drawn


def assemble(
    catalog: Catalog, episode_slices: Sequence[EpisodeSlice], cameras: Values, position: Ints
) -> Values:
    """Returns the columns of a whole block. Rows that no slice fills stay blank."""
    count = len(position)
    columns = {
        name: cameras[name] if name in cameras else blank(column, count)
        for name, column in catalog.columns.items()
    }
    columns["position"] = position
    for slices in by_dataset(episode_slices):
        _fill(catalog, columns, slices)
    return columns


def _fill(catalog: Catalog, columns: Values, slices: list[EpisodeSlice]) -> None:
    """Writes one dataset's slices into their rows of the block, through `sample.hook` if set."""
    dataset, values = slices[0].dataset, concatenated([item.values for item in slices])
    block_rows = np.concatenate([item.block_rows for item in slices])

    def put(name: str, rows: Ints, array: np.ndarray) -> None:
        out, stream = columns[name], catalog.streams.get(name)
        if stream and stream.config.pad_to:
            array, mask = padded(array, name, stream.config, dataset.name)
            columns[f"{name}_dim_mask"][rows] = mask
        if array.shape[1:] != out.shape[1:] or not np.can_cast(array.dtype, out.dtype, "same_kind"):
            raise ConfigError(
                f"Dataset {dataset.name!r}: a transform or the hook made {name!r} {array.dtype} "
                f"{list(array.shape[1:])}, but it is {out.dtype} {list(out.shape[1:])}. Keep its "
                "type and shape; only a stream with pad_to may change its width."
            )
        out[rows] = array

    for key, array in concatenated([item.ids for item in slices]).items():
        columns[key][block_rows] = array
    columns["dataset_index"][block_rows] = dataset.number
    for name, stream in catalog.streams.items():
        if stream.config.optional:
            columns[f"{name}_mask"][block_rows] = name in dataset.bindings
        if stream.time_axis and name not in dataset.bindings:
            columns[f"{name}_is_pad"][block_rows] = True
    if not (hook := catalog.config.sample.hook):
        for name, array in values.items():
            put(name, block_rows, array)
        return
    masks = {f"{name}_dim_mask" for name in catalog.streams}
    names = [name for name in catalog.columns if name not in masks]
    for number, row in enumerate(block_rows.tolist()):
        sample = {k: values[k][number] if k in values else columns[k][row] for k in names}
        for name, value in call_user(hook, "sample.hook", sample).items():
            if name == "position" or (name in catalog.streams and name not in dataset.bindings):
                continue  # Resuming relies on `position`, and an absent stream stays blank.
            array = np.asarray(value, object if isinstance(value, str) else None)[None]
            if name not in columns:
                columns[name] = blank(column_of(array), len(columns["position"]))
            put(name, block_rows[number : number + 1], array)
