"""Tells from an array's shape, type and first bytes whether it is a camera, numbers or text."""

import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingest.config import limits
from ingest.datasets.chunked.array import StoredArray
from ingest.datasets.features import UNREADABLE_DTYPE
from ingest.errors import DataError

Declaration = dict[str, Any]  # In LeRobot's notation.
_IMAGE_START = re.compile(rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP", re.DOTALL)
_SMALLEST_IMAGE_BYTES = 64
# A smaller grid is taken for numbers, such as poses or keypoints, unless its name says otherwise.
_SMALLEST_SIDE = 32
_COLOUR_NAME = re.compile("rgb|image|img|colou?r", re.IGNORECASE)


def declare(arrays: Sequence[StoredArray]) -> Declaration:
    """Declares a feature as most of some episodes' arrays have it."""
    common = Counter(array.shape[1:] for array in arrays).most_common(1)[0][0]
    arrays = [array for array in arrays if array.shape[1:] == common]
    first, step = arrays[0], list(common)
    if size := picture_shape(first.key, common, first.dtype):
        if max(size) > limits.IMAGE_SIDE:
            return undeliverable(f"pictures over the limit of {limits.IMAGE_SIDE} pixels a side")
        declared: Declaration = {"dtype": "image", "shape": size}
        if size[2] == 3 and first.dtype.kind == "f":
            declared["white"] = _white(arrays)
        return declared
    is_text = first.dtype.kind in "SUO" and step in ([], [1])
    for value in _some_rows(arrays) if may_hold_images(first) else ():
        is_text &= isinstance(value, str | bytes)
        if _IMAGE_START.match(data := as_bytes(value)):
            if size := _encoded_shape(data):
                return {"dtype": "image", "shape": size}
        elif data.strip(b"\0"):
            break
    if is_text:
        return {"dtype": "string", "shape": [1]}
    if kinds := [array.dtype for array in arrays if is_number(array.dtype)]:
        return {"dtype": np.result_type(*kinds).name, "shape": step or [1]}
    return undeliverable(f"an array of {first.dtype} {step}")


def undeliverable(what: str) -> Declaration:
    """Declares a feature that no stream can use. `what` stands as its type in messages."""
    return {"dtype": what, "shape": [1]}


def unreadable(error: object) -> Declaration:
    """Declares a feature that is refused, with the message for a config that uses it."""
    return {"dtype": UNREADABLE_DTYPE, "shape": [1], "fault": str(error)}


def is_number(dtype: np.dtype[Any]) -> bool:
    """Returns whether a column can hold this type. None holds a long double."""
    return dtype.kind in "biuf" and dtype.itemsize <= 8


def is_camera(declared: Declaration) -> bool:
    return bool(declared["dtype"] == "image")


def picture_shape(key: str, step: tuple[int, ...], dtype: np.dtype[Any]) -> list[int] | None:
    """Returns height, width and 3 or 1 channels, if rows of this shape and type are pictures."""
    is_matrix = len(step) == 2
    step = (*step, 1) if is_matrix else step
    if len(step) != 3 or dtype.kind not in "iuf":
        return None
    height, width, channels = step if step[2] in (1, 3, 4) else (*step[1:], step[0])
    if channels in (3, 4) and (dtype == np.uint8 or dtype.kind == "f"):
        channels, is_likely = 3, dtype == np.uint8 or bool(_COLOUR_NAME.search(key))
    elif channels == 1 and (dtype.kind == "f" or np.can_cast(dtype, np.int32)):
        is_likely = "depth" in key.lower()
        is_vector = is_matrix and dtype.kind == "f" and height * width <= limits.VECTOR_WIDTH
        if is_vector and not is_likely:  # Such as embeddings, or a tactile array.
            return None
    else:
        return None
    is_large = min(height, width) >= (5 if is_likely else _SMALLEST_SIDE)
    return [height, width, channels] if is_large else None


def may_hold_images(array: StoredArray) -> bool:
    """Returns whether each row is a string of bytes that could be an image file."""
    if array.dtype == np.uint8:
        return len(array.shape) == 2 and array.shape[1] >= _SMALLEST_IMAGE_BYTES
    is_long = array.dtype.kind in "SV" and array.dtype.itemsize >= _SMALLEST_IMAGE_BYTES
    return len(array.shape) == 1 and (is_long or array.dtype.kind == "O")


def as_bytes(value: Any) -> bytes:
    """Returns a row of an array of which `may_hold_images` is true."""
    if isinstance(value, np.ndarray | np.void):
        return value.tobytes()
    return bytes(value) if isinstance(value, bytes) else str(value).encode(errors="replace")


def as_text(array: StoredArray, values: NDArray[Any]) -> NDArray[np.object_]:
    """Decodes the rows of an array of strings."""
    try:
        texts = [v if isinstance(v, str) else v.decode() for v in values.ravel().tolist()]
    except (UnicodeError, AttributeError):
        raise DataError(
            f"{array.label} holds something other than UTF-8 text. Leave it out of sample.streams. "
            "Binary is never unpickled."
        ) from None
    return np.array(texts, object)


def _some_rows(arrays: Sequence[StoredArray]) -> Iterable[Any]:
    """Yields the middle, first and last row of each array, as far as they can be read."""
    for array in arrays:
        count = array.shape[0]
        for row in dict.fromkeys([count // 2, 0, count - 1] if count else []):
            with suppress(DataError):  # It is reported when a sample needs the row.
                yield array.read(row, row + 1)[0]


def _white(arrays: Sequence[StoredArray]) -> int:
    """Returns whether floats run to 1 or to 255. Every frame that is read is checked against it."""
    is_lit = False
    for frame in _some_rows(arrays):
        if (brightest := frame.max()) > 2:
            return 255
        is_lit |= brightest > 0
    return 1 if is_lit else 255


def _encoded_shape(data: bytes) -> list[int] | None:
    import PIL.Image

    with suppress(ValueError, OSError, PIL.Image.DecompressionBombError):
        image = PIL.Image.open(io.BytesIO(data), formats=["JPEG", "PNG", "WEBP"])
        return [image.height, image.width, 1 if image.mode.startswith(("I", "F")) else 3]
    return None
