"""The base class of the formats that keep each feature in an array."""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingest.arrays import Ints
from ingest.config import DatasetConfig, LoaderConfig
from ingest.datasets.chunked.array import StoredArray
from ingest.datasets.chunked.features import as_text, is_number
from ingest.datasets.chunked.frames import CameraArray
from ingest.datasets.features import Feature
from ingest.datasets.file_cache import FileCache
from ingest.datasets.pictures import Deferred, Footage, Gops, Picture, Pictures
from ingest.datasets.recordings.source import RecordingSource
from ingest.errors import ConfigError, DataError, did_you_mean
from ingest.storage.files import Store


class ArraySource(RecordingSource):
    """A dataset in which an episode is a range of rows of an array, for each feature.

    Args:
        sparse: The features whose chunks, where they are not stored, stand for the fill value.
        white: The value of white in pictures of floats. None tells 1 from 255 by some frames.
        trim: Whether to ignore the rows that an array has past the last step.
        follow_symlinks: Whether links within a Zarr store may lead outside it.
    """

    def __init__(
        self,
        store: Store,
        config: DatasetConfig,
        loader: LoaderConfig,
        *,
        sparse: Sequence[str] = (),
        white: float | None = None,
        trim: bool = False,
        follow_symlinks: bool = False,
    ) -> None:
        if not (isinstance(sparse, list | tuple) and all(isinstance(key, str) for key in sparse)):
            raise ConfigError(f"format_args.sparse is {sparse!r}. Give a list of features' keys.")
        if white is not None and not (type(white) in (int, float) and white > 0):
            raise ConfigError(f"format_args.white is {white!r}. Give a number, such as 1 or 255.")
        for name, value in {"trim": trim, "follow_symlinks": follow_symlinks}.items():
            if not isinstance(value, bool):
                raise ConfigError(f"format_args.{name} is {value!r}. Give true or false.")
        self.sparse, self.white = frozenset(sparse), white
        self.trims, self.follows_symlinks = trim, follow_symlinks
        super().__init__(store, config, loader)
        if unknown := sorted(self.sparse - self.info.features.keys()):
            raise ConfigError(
                f"format_args.sparse lists {unknown[0]!r}, which is not stored. "
                + did_you_mean(unknown[0], self.info.features)
            )

    @abstractmethod
    def camera_rows(self, files: FileCache, episode_slot: int, key: str) -> tuple[StoredArray, int]:
        """Returns a camera's array, whose length has been checked, and the episode's first row."""

    @abstractmethod
    def camera_version(self, files: FileCache, episode_slot: int, key: str) -> str:
        """Returns text that changes with an episode's frames, or raises if some are not stored."""

    def scan_settings(self) -> object:
        return None

    def deferred_pictures(
        self, files: FileCache, episode_slot: int, camera: Feature, frames: Ints
    ) -> Pictures | Sequence[Deferred]:
        return self._fetch(files, episode_slot, camera, frames)

    def pictures(
        self, files: FileCache, episode_slot: int, camera: Feature, frames: Ints
    ) -> Pictures:
        return [_writable(load()) for load in self._fetch(files, episode_slot, camera, frames)]

    def footage(self, files: FileCache, episode_slot: int, camera: Feature) -> Footage:
        array, first = self.camera_rows(files, episode_slot, camera.key)
        length, chunk = int(self.episodes.length[episode_slot]), array.rows_per_chunk
        version = self.camera_version(files, episode_slot, camera.key)
        version += f"|{camera.declared.get('white')}"
        footage = Footage(length, (episode_slot,), version)
        if chunk == 1 or not length:
            return footage
        bounds = np.unique([0, *range(-first % chunk, length, chunk), length])
        return replace(footage, gop=min(chunk, length), gops=Gops(bounds))

    def probe_gop(self, episode_slot: int, camera: Feature) -> int:
        files = FileCache(self.loader)
        with suppress(DataError):  # The episode's own samples report it, and can be skipped.
            array, _ = self.camera_rows(files, episode_slot, camera.key)
            return min(array.rows_per_chunk, max(1, int(self.episodes.length[episode_slot])))
        return 1

    def checked_values(self, array: StoredArray, values: NDArray[Any]) -> NDArray[Any]:
        """Returns an episode's numbers or text, if they are of the kind that the others have."""
        feature, step = self.info.features[array.key], array.shape[1:]
        is_text = array.dtype.kind in "SUO"
        is_alike = is_text if feature.kind == "string" else is_number(array.dtype)
        if not is_alike or (() if step == (1,) else step) != feature.shape:
            raise DataError(
                f"{array.label} has rows of {array.dtype} {list(step)}, where other episodes have "
                f"{feature.declared['dtype']} {list(feature.shape)}. Correct the array, or leave "
                "it out of sample.streams."
            )
        return as_text(array, values) if is_text else values

    def _fetch(
        self, files: FileCache, episode_slot: int, camera: Feature, frames: Ints
    ) -> list[Deferred]:
        array, first = self.camera_rows(files, episode_slot, camera.key)
        return CameraArray(array, camera, self.white, self.loader.retry_s).fetch(first + frames)


def _writable(picture: Picture) -> Picture:
    return picture if isinstance(picture, bytes) or picture.flags.writeable else picture.copy()
