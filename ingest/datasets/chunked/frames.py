"""Turns a camera's rows into pictures, each only when it is due to be drawn.

So a block holds its frames packed, or not at all, and never all of them at full size.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingest.arrays import Ints
from ingest.datasets.chunked.array import StoredArray
from ingest.datasets.chunked.features import as_bytes, may_hold_images, picture_shape
from ingest.datasets.features import Feature
from ingest.datasets.pictures import Deferred, Picture, as_picture
from ingest.errors import DataError, StorageError
from ingest.storage.retries import retrying

_OVERSHOOT = 0.02  # A resize or a lossy codec may take floats this far out of their range.


@dataclass(frozen=True)
class CameraArray:
    """The array of one camera."""

    array: StoredArray
    camera: Feature
    white: float | None  # The user's word on what floats run to.
    retry_s: float

    def require_pictures(self) -> None:
        """Raises unless the rows are pictures of the camera's kind. Their size may differ."""
        array = self.array
        shape = picture_shape(array.key, array.shape[1:], array.dtype)
        if not (may_hold_images(array) or (shape and shape[2] == self.camera.declared["shape"][2])):
            raise DataError(
                f"{array.label} has rows of {array.dtype} {list(array.shape[1:])}, where other "
                f"episodes have pictures of {self.camera.declared['shape']}. Correct the array."
            )

    def fetch(self, rows: Ints) -> list[Deferred]:
        """Reads ascending, distinct rows, and returns a function for each one's picture."""
        self.require_pictures()
        numbers, pictures = iter(rows.tolist()), list[Deferred]()
        for count, unpack in self.array.fetch(rows):
            take = _Unpacked(unpack).take
            pictures += (partial(self._picture, take, at, next(numbers)) for at in range(count))
        return pictures

    def _picture(self, take: Callable[[int], Any], at: int, row: int) -> Picture:
        try:
            value = take(at)
        except StorageError:  # Making the policy costs too much to do for every frame.
            value = retrying(self.retry_s)(take, at)
        if len(self.array.shape) < 3:
            return self._image_file(as_bytes(value), row)
        if value.ndim == 3:
            value = (value if value.shape[2] in (1, 3, 4) else value.transpose(1, 2, 0))[..., :3]
            if value.dtype.kind == "f" and value.shape[2] == 3:
                value = self._as_uint8(value, row)
        return as_picture(value, self.camera)

    def _image_file(self, data: bytes, row: int) -> bytes:
        """Strips the padding, which a decoder would take for the rest of a JPEG that is cut off."""
        if data.startswith(b"\xff\xd8"):
            if (end := data.rfind(b"\xff\xd9")) < 0:
                raise self.array.damaged(row, "its JPEG is cut short")
            return data[: end + 2]
        if not data.strip(b"\0"):
            raise self.array.damaged(row, "it holds no image")
        return data

    def _as_uint8(self, frame: NDArray[Any], row: int) -> NDArray[np.uint8]:
        white = self.white or self.camera.declared.get("white", 255)
        low, high = float(frame.min()), float(frame.max())
        is_inside = low >= -_OVERSHOOT * white and high <= (1 + _OVERSHOOT) * white
        is_too_dark = not self.white and white > 1 and 0 < high <= 1 and (frame % 1).any()
        if not is_inside or is_too_dark:
            raise DataError(
                f"{self.array.label} has values from {low:g} to {high:g} in row {row:,}, but is "
                f"read as colours from 0 to {white:g}. Store all frames on one scale from 0, and "
                "set format_args: {white: N} on this dataset to its top. If it is no picture, "
                "leave it out of sample.streams."
            )
        scaled = frame * np.float32(255 / white)
        if low < 0 or high > white:
            scaled = scaled.clip(0, 255)
        pixels: NDArray[np.uint8] = np.rint(scaled, out=scaled).astype(np.uint8)
        return pixels


class _Unpacked:
    """The rows of a batch. It unpacks them for the first taker, and holds each until its own."""

    def __init__(self, unpack: Callable[[], NDArray[Any]]) -> None:
        self._unpack, self._rows, self._lock = unpack, dict[int, Any](), threading.Lock()

    def take(self, at: int) -> Any:
        with self._lock:
            if at not in self._rows:
                self._rows = dict(enumerate(self._unpack()))
            return self._rows.pop(at)
