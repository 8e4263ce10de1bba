"""Converts the values of a user's episode to columns without loss, or raises an error."""

import io
import itertools
import sys
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageOps
import pyarrow as pa
from numpy.typing import NDArray

from ingest.config import limits
from ingest.errors import ConfigError, DataError
from ingest.jobs.write.encoding import embed_images
from ingest.jobs.write.statistics import sampling_step

_IMAGE_FORMATS = ["PNG", "JPEG", "TIFF", "WEBP"]
_GRAY_MODES = ("1", "L", "I", "I;16", "I;16B", "I;16L", "F")
_BYTES = bytes | bytearray | memoryview
_KEY_BYTES = 255  # A camera's key names a folder.


@dataclass(frozen=True)
class Images:
    """A camera that was given as image files."""

    column: pa.Array  # The files, as LeRobot embeds them.
    sampled: NDArray[Any]  # Some of them decoded, as [N, H, W, channels].


Column = NDArray[Any] | Images


def to_columns(episode: Mapping[Any, Any]) -> tuple[int, dict[str, Column]]:
    """Returns an episode's length and its columns. A single value is repeated in every row.

    An array holds numbers, or `str` objects. It may share its memory with the episode's value.
    """
    arrays = {}
    for key, value in episode.items():
        _check_key(key)
        try:
            arrays[key] = _to_array(value)
        except DataError as error:
            raise error.with_context(f"{key!r} ") from None
    lengths = {key: len(array) for key, array in arrays.items() if array.ndim}
    length = max(lengths.values(), default=0)
    if len(set(lengths.values())) != 1 or not 0 < length <= limits.FILE_FRAMES:
        raise DataError(
            f"its features have the lengths {lengths}. Give each one row per frame, of which an "
            f"episode has 1 to {limits.FILE_FRAMES:,}."
        )
    return length, {
        key: _to_column(key, array if array.ndim else array.repeat(length))
        for key, array in arrays.items()
    }


def is_video(column: Column) -> bool:
    """Returns whether a column is uint8 [N, H, W, 3]."""
    return isinstance(column, np.ndarray) and column.dtype == np.uint8 and column.shape[3:] == (3,)


def _check_key(key: Any) -> None:
    is_name = isinstance(key, str) and key.isprintable() and len(key.encode()) <= _KEY_BYTES
    if not is_name or key in ("", ".", "..") or "/" in key or "\\" in key:
        raise ConfigError(f"The feature {key!r} cannot be a folder's name. Rename it.")


def _to_array(value: Any) -> NDArray[Any]:
    """Converts like `np.asarray`, but never truncates text, rounds integers or drops a mask."""
    if isinstance(value, str | _BYTES):
        return np.array(str.__str__(value) if isinstance(value, str) else bytes(value), object)
    if isinstance(value, Mapping):
        raise DataError('holds a dict. Give each entry as a feature of its own, or under "facts".')
    torch = sys.modules.get("torch")  # It is slow to import, and without it there is no tensor.
    if torch and isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if isinstance(value, PIL.Image.Image) and value.mode not in ("RGB", "RGBA", *_GRAY_MODES):
        raise DataError(f"holds an image of the mode {value.mode}. Convert it to RGB.")
    if np.ma.is_masked(value):
        raise DataError("has masked values. Fill them in, and give the mask as another feature.")
    if isinstance(value, Iterable) and not (isinstance(value, Set) or hasattr(value, "__array__")):
        return _stack_rows(value)
    array = np.asarray(value)
    if array.dtype.kind in "biuf" and array.dtype.type is not np.longdouble:
        return array.astype(array.dtype.newbyteorder("="), copy=False)
    is_plain = array.dtype.kind in "OSTUV" and not array.dtype.names
    if is_plain and (content := array.tolist()) is not value:
        return _to_array(content)
    if isinstance(value, int):
        raise DataError("holds an integer of over 64 bits. Give it as text.")
    kind = type(value).__name__ if array.dtype == object else array.dtype
    raise DataError(
        f"holds a value of the type {kind}. Give booleans, integers or floats of up to 64 bits, "
        "text, or image files."
    )


def _stack_rows(values: Iterable[Any]) -> NDArray[Any]:
    """Stacks rows of one shape, in a dtype that holds all their values exactly."""
    # A generator may fill one buffer again and again, so each row is copied as it comes.
    rows = [_to_array(row).copy() for row in itertools.islice(values, limits.FILE_FRAMES + 1)]
    if not rows:
        return np.empty(0)
    if len(shapes := sorted({row.shape for row in rows})) > 1:
        raise DataError(
            f"is ragged: it has parts of the shapes {list(shapes[0])} and {list(shapes[-1])}. Pad "
            "them to one shape. If they are image files, give each as bytes."
        )
    types = {row.dtype for row in rows}
    if len(types) > 1 and np.dtype(object) in types:
        raise DataError("mixes numbers with text or bytes. Give values of one type.")
    if types == {np.dtype(np.int64), np.dtype(np.uint64)} and all((r >= 0).all() for r in rows):
        return np.stack([row.astype(np.uint64) for row in rows])
    stacked = np.stack(rows)
    for given, stored in zip(rows, stacked, strict=True) if len(types) > 1 else ():
        # Python compares an integer with a float exactly, and NumPy does not.
        if given.dtype.kind in "iu" and given.tolist() != stored.tolist():
            raise DataError(
                f"mixes integers with other numbers, and {stacked.dtype} would round them. Give "
                "an array of the type that you want, or text."
            )
    return stacked


def _to_column(key: str, array: NDArray[Any]) -> Column:
    """Validates an array with one entry per frame, and turns image files into `Images`."""
    if not array.size:
        raise DataError(f"{key!r} has the shape {list(array.shape)}, so no values. Leave it out.")
    if is_video(array) and max(array.shape[1:3]) > limits.IMAGE_SIDE:
        raise DataError(f"{key!r} is over {limits.IMAGE_SIDE} pixels a side. Scale it down.")
    if array.dtype != object:
        return array
    if array.ndim == 1 and all(isinstance(value, bytes) for value in array):
        return _images(key, array.tolist())
    if not all(isinstance(value, str) for value in array.flat):
        raise DataError(
            f"{key!r} holds bytes, but not one image file per frame. Decode text, and give each "
            "camera as a feature of its own."
        )
    try:
        "".join(array.flat).encode()
    except UnicodeEncodeError:
        raise DataError(f"{key!r} holds text that is not valid Unicode. Decode it again.") from None
    return array


def _images(key: str, files: list[bytes]) -> Images:
    """Decodes every file, so that none is stored that cannot be read."""
    sampled: list[NDArray[Any]] = []
    for row, content in enumerate(files):
        try:
            pixels = _decode_image(content)
        except (OSError, SyntaxError, ValueError, PIL.Image.DecompressionBombError) as error:
            reason = "" if isinstance(error, PIL.UnidentifiedImageError) else f" ({error})"
            raise DataError(
                f"row {row} of {key!r} holds bytes that are no readable PNG, JPEG, TIFF or WebP "
                f"file{reason}. Decode text, and give other bytes as an array: np.frombuffer."
            ) from None
        if sampled and pixels.shape != sampled[0].shape:
            raise DataError(
                f"the image in row {row} of {key!r} has the shape {list(pixels.shape)}, but the "
                f"first has {list(sampled[0].shape)}. Give a camera's images one shape."
            )
        if row % sampling_step(len(files)) == 0:
            sampled.append(pixels)
    return Images(embed_images(files), np.stack(sampled))


def _decode_image(content: bytes) -> NDArray[Any]:
    """Returns [H, W, channels] as the reader gives it: one channel as stored, or else RGB."""
    image = PIL.Image.open(io.BytesIO(content), formats=_IMAGE_FORMATS)
    if max(image.size) > limits.IMAGE_SIDE:
        raise ValueError(f"it is over {limits.IMAGE_SIDE} pixels a side")
    if image.mode in _GRAY_MODES:
        return np.array(image)[..., None]
    PIL.ImageOps.exif_transpose(image, in_place=True)
    return np.array(image.convert("RGB"))
