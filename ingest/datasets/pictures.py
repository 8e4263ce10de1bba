"""The forms in which a source provides a camera's pictures."""

import io
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ingest.arrays import Floats, Ints
from ingest.config import PictureConfig, limits
from ingest.datasets.features import Feature
from ingest.errors import DataError
from ingest.video.clips import Clip

# An image file, such as a PNG or a JPEG, or an array of [height, width, channels].
Picture: TypeAlias = bytes | NDArray[Any]
# Unpacks a picture when it is due to be drawn. It may raise `DataError`.
Deferred: TypeAlias = Callable[[], Picture]
# The answer to a request for frames: a picture for each, or clips that together hold them all.
Pictures: TypeAlias = Sequence[Picture] | Sequence[Clip]

# However long a GOP is, it is decoded for the frame cache only this far beyond what a block needs.
KEPT_FRAMES = 1024
_EXIF_ORIENTATION, _QUARTER_TURNS = 0x0112, (5, 6, 7, 8)


@dataclass(frozen=True)
class PictureHint:
    """What a dataset's files say about a camera's channel order or orientation."""

    settings: PictureConfig
    reason: str  # A clause for the user, such as "its encoding is bgr8".
    # True if the files state `channels`, which is then the default. Any other hint is only offered.
    is_stated: bool = False


@dataclass(frozen=True)
class FrameTimes:
    """When a camera recorded its frames of one episode."""

    label: str  # Names the video in messages.
    seconds: Floats  # From the episode's start, which is usually its first frame.
    reach_s: float  # A row this far past the last frame is beyond the video.
    rounding: float  # How far the file's clock may have moved a frame's time, in seconds.
    origin_s: float  # The first frame's time on the file's clock, or 0 in a shared file.
    counts: str  # A sentence that gives the numbers and rates of frames and of rows.
    is_faster: bool  # The rows are a subsample of the frames.


@dataclass(frozen=True)
class Gops:
    """Which of an episode's frames are decoded from the same keyframe."""

    bounds: Ints  # The first frame of each GOP, starting with 0, and then the number of frames.
    earlier: tuple[int, ...] = ()  # The slots of other episodes that end in the first GOP.
    later: tuple[int, ...] = ()  # Those that start in the last GOP.


@dataclass(frozen=True)
class Footage:
    """Describes one camera's frames of one episode, which count from 0."""

    count: int
    identity: tuple[object, ...]  # Tells them from the camera's frames of other episodes.
    version: str  # Changes whenever their pixels may have.
    gop: int = 1  # The frame cache keeps so many neighbouring frames together.
    times: FrameTimes | None = None  # None if frame n belongs to row n.
    warning: str | None = None
    gops: Gops | None = None  # None if each frame is decoded by itself.


def as_picture(value: Any, camera: Feature) -> Picture:
    """Validates an image file or an array. Returns an array as a view with the channels last.

    Raises:
        DataError: An array's shape or dtype does not suit the camera.
    """
    if isinstance(value, dict):  # Hugging Face's datasets give an image file as bytes and a path.
        value = value.get("bytes")
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    array = np.asarray(value)
    if camera.kind == "image":
        channels = (1, 3, 4) if camera.may_lose_bits else (3,)
        has_dtype, expected = array.dtype == np.uint8, "uint8 [H, W, 3]"
    else:  # `prepare` copies depth into image files, which hold no wider integers.
        has_dtype = array.dtype.kind == "f" or np.can_cast(array.dtype, np.int32)
        channels, expected = (1,), "[H, W] of floats, uint8, uint16 or int32"
    picture = array[..., None] if array.ndim == 2 else array
    if picture.ndim == 3 and picture.shape[2] not in channels:
        picture = np.moveaxis(picture, 0, 2)
    if not (has_dtype and picture.ndim == 3 and picture.shape[2] in channels and picture.size):
        raise DataError(
            f"a frame of {camera.key!r} is {array.dtype.name} {list(array.shape)}. Give each frame "
            f"as an array of {expected}, or as the bytes of a PNG or JPEG."
        )
    if max(picture.shape) > limits.IMAGE_SIDE:
        raise DataError(
            f"a frame of {camera.key!r} is {list(picture.shape[:2])} pixels, over the limit of "
            f"{limits.IMAGE_SIDE} a side. Scale it down."
        )
    return picture


def size_of(picture: Picture) -> tuple[int, int] | None:
    """Returns a picture's height and width as it is shown, or None if it does not decode."""
    import PIL.Image

    if isinstance(picture, np.ndarray):
        return picture.shape[0], picture.shape[1]
    with suppress(ValueError, OSError, PIL.Image.DecompressionBombError):
        image = PIL.Image.open(io.BytesIO(picture), formats=["PNG", "TIFF", "JPEG", "WEBP"])
        is_turned = image.getexif().get(_EXIF_ORIENTATION) in _QUARTER_TURNS
        return image.size if is_turned else (image.height, image.width)
    return None
