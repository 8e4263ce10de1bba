"""Measures the range of each stored dimension, in as many episodes as a few seconds allow."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingest.catalog import Catalog, DatasetEntry
from ingest.catalog.bindings import Part
from ingest.catalog.parallel import io_map
from ingest.datasets.file_cache import FileCache
from ingest.errors import DataError
from ingest.samples.read.episode import selected_row_numbers
from ingest.storage.retries import retrying

_BUDGET_S = 3.0  # For all datasets together. Each gets at least one episode.
_READS_AT_ONCE = 64
_Key = tuple[str, int]  # A stream, and the number of one of its parts.
Extremes = dict[_Key, tuple[NDArray[Any], NDArray[Any]]]  # NaN where there is no finite value.


@dataclass
class _Measured:
    """The extremes of a dataset's episodes that have been read."""

    episodes: int = 0
    frames: int = 0
    extremes: Extremes = field(default_factory=dict)

    def add(self, other: "_Measured") -> None:
        self.episodes += other.episodes
        self.frames += other.frames
        for key, (low, high) in other.extremes.items():
            old_low, old_high = self.extremes.get(key, (low, high))
            self.extremes[key] = np.fmin(low, old_low), np.fmax(high, old_high)


def measure_ranges(catalog: Catalog) -> list[dict[str, Any]]:
    """Returns each dataset's `dimensions` and `ranges_of`, as `describe` documents them.

    Stored statistics are not used, since they are often stale and cover frames that are left out.
    """
    loader, read_all = catalog.config.loader, io_map(catalog.config)
    streams = [name for name, stream in catalog.streams.items() if stream.kind == "number"]
    datasets = [dataset.with_streams(streams) for dataset in catalog.datasets]
    files, deadline = FileCache(loader), time.monotonic() + _BUDGET_S
    measured = {dataset.number: _Measured() for dataset in datasets}

    def read(episode: tuple[DatasetEntry, int, int]) -> _Measured:
        dataset, turn, slot = episode
        if turn and time.monotonic() > deadline:
            return _Measured()
        try:
            return retrying(loader.retry_s)(_measure_episode, files, dataset, slot)
        except DataError:  # `check` reports it.
            return _Measured()

    episodes = _in_turn([dataset for dataset in datasets if dataset.bindings])
    while some := list(itertools.islice(episodes, _READS_AT_ONCE)):
        if some[0][1] and time.monotonic() > deadline:
            break
        for (dataset, _, _), found in zip(some, read_all(read, some), strict=True):
            measured[dataset.number].add(found)
    return [_summary(dataset, measured[dataset.number]) for dataset in datasets]


def _in_turn(datasets: list[DatasetEntry]) -> Iterator[tuple[DatasetEntry, int, int]]:
    """Yields (dataset, turn, episode slot). In each turn, every dataset gives a random episode."""
    random = np.random.default_rng(0)
    left = [(dataset, random.permutation(dataset.selection.episode_slots)) for dataset in datasets]
    for turn in itertools.count():
        if not (left := [(dataset, slots) for dataset, slots in left if turn < len(slots)]):
            return
        yield from ((dataset, turn, int(slots[turn])) for dataset, slots in left)


def _measure_episode(files: FileCache, dataset: DatasetEntry, slot: int) -> _Measured:
    rows, extremes = dataset.rows(files, slot), Extremes()
    selected = selected_row_numbers(dataset, slot)
    for key, part in _parts(dataset):
        is_absent = rows.absent.get(part.feature.key)
        present = selected if is_absent is None else selected[~is_absent[selected]]
        values = part.take(rows.values, present)
        if values.size:
            values = values.reshape(-1, _width(part))
            if values.dtype.kind == "f":
                values = np.where(np.isfinite(values), values, np.nan)
            extremes[key] = np.fmin.reduce(values), np.fmax.reduce(values)
    return _Measured(1, len(selected), extremes)


def _parts(dataset: DatasetEntry) -> Iterator[tuple[_Key, Part]]:
    for stream, binding in dataset.bindings.items():
        yield from (((stream, number), part) for number, part in enumerate(binding.parts))


def _width(part: Part) -> int:
    return (part.shape or (1,))[-1]


def _summary(dataset: DatasetEntry, measured: _Measured) -> dict[str, Any]:
    dimensions = {}
    for stream, binding in dataset.bindings.items():
        lows, highs = [], []
        for number, part in enumerate(binding.parts):
            unknown = np.full(_width(part), np.nan)
            low, high = measured.extremes.get((stream, number), (unknown, unknown))
            lows += _numbers(low)
            highs += _numbers(high)
        dimensions[stream] = [
            {"name": name and name.text, "min": low, "max": high}
            for name, low, high in itertools.zip_longest(binding.names, lows, highs)
        ]
    settings = dataset.config
    before = [name for name in ("transform", "rescale") if getattr(settings, name)]
    ranges_of = {"episodes": measured.episodes, "frames": measured.frames, "before": before}
    return {"dimensions": dimensions, "ranges_of": ranges_of}


def _numbers(array: NDArray[Any]) -> list[float | None]:
    """Converts to JSON's numbers: integers stay exact, booleans are 0 or 1, and NaN is None."""
    return [None if np.isnan(value) else value.item() + 0 for value in array]
