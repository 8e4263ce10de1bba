"""Reads the rows and frames that `prepare` copies, which include those that no sample sees."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from ingest.arrays import Ints
from ingest.catalog import Catalog
from ingest.errors import DataError
from ingest.jobs.prepare.layout import Camera
from ingest.samples.cameras.decoding import CameraDecoder
from ingest.samples.columns import blank
from ingest.samples.read.episode import Episode
from ingest.samples.read.reader import Reader
from ingest.storage.retries import retrying

_CHUNK_BYTES = 64 << 20


class FrameReader:
    """Reads the one dataset of an `unprocessed_catalog`. An error names its episode."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._dataset, self._reader = catalog, catalog.datasets[0], Reader(catalog)
        self.files = self._reader.files

    def label(self, slot: int) -> str:
        return f"Dataset {self._dataset.name!r}, episode {self._dataset.episodes.index[slot]}"

    @contextmanager
    def naming(self, slot: int) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            raise DataError(
                f"{self.label(slot)}: {error} To leave the episode out, add it to the dataset's "
                "exclude_episodes. `ingest check --deep` lists every fault."
            ) from None

    def episode(self, slot: int) -> Episode:
        with self.naming(slot):
            with_retries = retrying(self._catalog.config.loader.retry_s)
            return with_retries(self._reader.episode, self._dataset, slot)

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
        if canvas.dtype == np.uint8 and np.count_nonzero(inner[0]) != np.count_nonzero(canvas[0]):
            raise DataError(
                f"Dataset {self._dataset.name!r}: the frames of {camera.source_key!r} have another "
                f"shape than {self._dataset.info.declared_in} declares. Correct it there."
            )
        return inner

    @cached_property
    def _decoder(self) -> CameraDecoder:
        return CameraDecoder(self._catalog.streams, self._catalog.config.loader)
