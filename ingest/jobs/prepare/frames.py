"""Reads the rows and frames that `prepare` copies, which include those that no sample sees."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np

from ingest.arrays import Ints
from ingest.catalog import Catalog
from ingest.datasets.pictures import Picture
from ingest.datasets.row_faults import RowFaults
from ingest.errors import DataError
from ingest.samples.cameras.decoding import CameraDecoder
from ingest.samples.columns import blank
from ingest.samples.read.episode import Episode
from ingest.samples.read.reader import Reader
from ingest.storage.retries import retrying

_CHUNK_BYTES = 64 << 20


@dataclass(frozen=True)
class Camera:
    """A camera of the prepared dataset, which stores its frames without their padding."""

    key: str  # The feature's key in the prepared dataset.
    source_key: str
    stream: str  # The first stream that it serves.
    box: tuple[slice, slice]  # The part of that stream's frame that is not padding.

    @property
    def size(self) -> tuple[int, int]:
        return self.box[0].stop - self.box[0].start, self.box[1].stop - self.box[1].start


class FrameReader:
    """Reads the one dataset of an `unprocessed_catalog`. An error names its episode."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._dataset, self._reader = catalog, catalog.datasets[0], Reader(catalog)
        self.files, self._retrying = self._reader.files, retrying(catalog.config.loader.retry_s)

    def label(self, slot: int) -> str:
        return f"Dataset {self._dataset.name!r}, episode {self._dataset.episodes.index[slot]}"

    @contextmanager
    def naming(self, slot: int) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            remedy = "To leave the episode out, add it to the dataset's exclude_episodes. "
            remedy *= "exclude_episodes" not in str(error)
            raise DataError(
                f"{self.label(slot)}: {error} {remedy}`ingest check --deep` lists every fault."
            ) from None

    def episode(self, slot: int) -> Episode:
        with self.naming(slot):
            return self._retrying(self._reader.episode, self._dataset, slot)

    def faults(self, slot: int) -> Mapping[str, RowFaults]:
        """Returns an episode's stale rows, and reads nothing else."""
        source, keys = self._dataset.source, self._dataset.features.keys()
        with self.naming(slot):
            return self._retrying(source.row_faults, self.files, slot, keys)

    def pictures(self, key: str, slot: int, rows: Ints) -> list[Picture]:
        """Returns some rows' frames of a camera that is not a video, as they are stored."""
        source, feature = self._dataset.source, self._dataset.features[key]
        frames, at = np.unique(self.episode(slot).frames_at(key, rows), return_inverse=True)
        with self.naming(slot):
            pictures = self._retrying(source.pictures, self.files, slot, feature, frames)
        return [cast(Picture, pictures[index]) for index in at]

    def chunks(self, rows: Ints) -> list[Ints]:
        """Splits rows so that a camera's frames of one chunk, as read and resized, stay small."""
        sizes = [1]
        for name, binding in self._dataset.bindings.items():
            if binding.feature.is_camera:
                stored = math.prod(binding.shape) * np.dtype(binding.dtype).itemsize
                sizes.append(self._catalog.columns[name].nbytes + stored * binding.feature.is_image)
        step = max(1, _CHUNK_BYTES // max(sizes))
        return np.split(rows, range(step, len(rows), step))

    def read(self, camera: Camera, slot: int, rows: Ints) -> np.ndarray:
        """Returns a camera's frames at some rows, as [rows, channels, *camera.size]."""
        frames = self.episode(slot).frames_at(camera.source_key, rows)
        canvas = blank(self._catalog.columns[camera.stream], len(rows))
        with self.naming(slot):
            found = self._reader.read_frames(self._dataset, slot, camera.stream, frames)
            self._decoder.decode_into(found, {camera.stream: canvas})
        inner: np.ndarray = canvas[(..., *camera.box)]
        if canvas.dtype == np.uint8 and _is_cut(canvas, camera.box):
            raise DataError(
                f"{self.label(slot)}: frames of {camera.source_key!r} have another shape than "
                f"{self._dataset.info.declared_in} declares. If that is wrong, correct it there. "
                f"If the shapes vary, give {camera.stream!r} the fit crop or stretch, or add the "
                "episode to exclude_episodes."
            )
        return inner

    @cached_property
    def _decoder(self) -> CameraDecoder:
        return CameraDecoder(self._catalog.streams, self._catalog.config.loader)


def _is_cut(frames: np.ndarray, box: tuple[slice, slice]) -> bool:
    """Returns whether any frame has pixels outside the box."""
    rows, columns = box
    beside = frames[..., : columns.start], frames[..., columns.stop :]
    return any(
        a.any() for a in (frames[..., : rows.start, :], frames[..., rows.stop :, :], *beside)
    )
