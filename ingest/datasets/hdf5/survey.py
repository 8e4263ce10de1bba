"""Declares the features of HDF5 recordings, from a few episodes that are spread over them."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, TypeVar

import h5py
import numpy as np

from ingest.datasets.chunked.array import StoredArray
from ingest.datasets.chunked.features import (
    Declaration,
    declare,
    is_camera,
    undeliverable,
    unreadable,
)
from ingest.datasets.features import STANDARD_COLUMNS
from ingest.datasets.hdf5.arrays import open_array, require_own_storage
from ingest.datasets.hdf5.episodes import read_header, scan_episode
from ingest.datasets.hdf5.file import Hdf5File, arrays_below, find
from ingest.errors import DataError, counted
from ingest.storage.files import File

T = TypeVar("T")
_EPISODES, _TRIED_FILES = 5, 50
# These have no row for each step, even where their length happens to be the episode's.
_NOT_STEPS = "compress_len", "initial_state/"


class Survey:
    """The arrays of a few episodes. It passes over damage, which their own entries report."""

    def __init__(self, sparse: Collection[str]) -> None:
        self.facts: dict[str, Any] = {}  # Of the first episode, with those of its file.
        self._sparse, self._episodes = sparse, 0
        self._arrays: dict[str, list[tuple[StoredArray, int]]] = {}  # With the episode's length.
        self._refused: dict[str, DataError] = {}
        self._errors: list[DataError] = []

    def sample(self, names: Sequence[str], open_file: Callable[[str], File]) -> None:
        """Looks into some of the files, and raises the first one's error if none can be read."""
        chosen = _spread(names, _EPISODES)
        for name in dict.fromkeys([*chosen, *_spread(names, _TRIED_FILES)]):
            if self._episodes and name not in chosen:
                break
            try:
                with Hdf5File(open_file(name)) as opened:
                    self._sample_file(opened, -(-_EPISODES // len(chosen)))
            except DataError as error:
                self._errors.append(error)
        if not self._episodes:
            empty = DataError(f"{open_file(names[0]).label} holds no steps. Check the path.")
            raise self._errors[0] if self._errors else empty

    def features(self) -> dict[str, Declaration]:
        features = {key: unreadable(error) for key, error in self._refused.items()}
        for key, found in self._arrays.items():
            first, length = found[0]
            # An array of nearly the episode's length is a feature with a fault.
            arrays = [a for a, steps in found if abs(a.shape[0] - steps) <= max(1, steps // 2)]
            features[key] = declare(arrays or [first])
            if key.startswith(_NOT_STEPS):
                del features[key]
            elif not (arrays or is_camera(features[key])):
                rows = counted(first.shape[0], "row")
                features[key] = undeliverable(f"an array of {rows}, for {counted(length, 'step')}")
            elif key == "states" and len({array.shape[1:] for array in arrays}) > 1:
                features[key] = undeliverable("a simulator's state, whose width varies by scene")
        return features

    def is_encoded(self, camera: str) -> bool:
        return len(self._arrays[camera][0][0].shape) < 3

    def has_floats(self, key: str) -> bool:
        """Returns whether most episodes store a feature as floats."""
        kinds = [array.dtype.kind for array, _ in self._arrays[key]]
        return 2 * kinds.count("f") > len(kinds)

    def _sample_file(self, opened: Hdf5File, count: int) -> None:
        (groups, facts), before = read_header(opened), self._episodes
        chosen = _spread(groups, count)
        for group in dict.fromkeys([*chosen, *_spread(groups, _TRIED_FILES)]):
            if self._episodes > before and group not in chosen:
                break
            entry = scan_episode(opened, group)
            if "fault" in entry:
                self._errors.append(DataError(entry["fault"]))
            elif entry["length"]:
                for key, array in opened.run(partial(self._open_arrays, opened.file, group)):
                    if isinstance(array, DataError):
                        self._refused.setdefault(key, array)
                    else:
                        self._arrays.setdefault(key, []).append((array, entry["length"]))
                self.facts = self.facts if self._episodes else facts | entry["facts"]
                self._episodes += 1

    def _open_arrays(
        self, file: File, group: str, root: h5py.Group
    ) -> list[tuple[str, StoredArray | DataError]]:
        arrays: list[tuple[str, StoredArray | DataError]] = []
        for path, dataset in arrays_below(find(root, group, file.label), file.label):
            key = f"/{path}" if path in STANDARD_COLUMNS else path
            try:
                if isinstance(dataset, DataError):
                    raise dataset
                require_own_storage(dataset, f"{dataset.name!r} in {file.label}")
                if dataset.shape:
                    arrays.append((key, open_array(file, dataset, key, key in self._sparse)))
            except DataError as error:
                arrays.append((key, error))
            except TypeError:  # NumPy has no such type.
                continue
        return arrays


def _spread(items: Sequence[T], count: int) -> list[T]:
    """Returns up to `count` evenly spaced items, starting with the first."""
    places = np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)
    return [items[at] for at in places]
