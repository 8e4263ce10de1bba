"""Decodes a record's list, or one step of it, as its spec says. Each raises `ValueError`."""

import io
import zlib
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from ingest.config import limits
from ingest.datasets.pictures import Picture
from ingest.datasets.rlds.records import BYTES_LIST, FLOAT_LIST, INT64_LIST, Span, values_of
from ingest.datasets.rlds.specs import Spec


def list_kind(spec: Spec) -> int:
    """Returns the kind of list that holds a feature. A plain float64 is stored as float32."""
    if spec.encoding != "none" or spec.dtype == "string":
        return BYTES_LIST
    return FLOAT_LIST if "float" in spec.dtype else INT64_LIST


def count_values(spec: Spec, data: bytes, spans: list[Span]) -> int:
    """Returns how many strings or numbers a list has, given `values_of` it."""
    if (kind := list_kind(spec)) == BYTES_LIST:
        return len(spans)
    if kind == FLOAT_LIST:
        return sum(stop - start for start, stop in spans) // 4
    return sum(int(np.count_nonzero(_ends_integer(data, span))) for span in spans)


def step_spans(spec: Spec, data: bytes, spans: list[Span]) -> list[Span]:
    """Returns the place of each step in a list, given `values_of` it."""
    if (kind := list_kind(spec)) == BYTES_LIST or not spans:
        return spans
    if len(spans) > 1:
        raise ValueError("its numbers are not packed")
    ((start, stop),) = spans
    if kind == FLOAT_LIST:
        bounds = np.arange(start, stop + 1, 4 * spec.size)
    else:
        ends = np.flatnonzero(_ends_integer(data, (start, stop)))[spec.size - 1 :: spec.size]
        bounds = np.r_[start, start + ends + 1]
    return list(zip(bounds[:-1].tolist(), bounds[1:].tolist(), strict=True))


def decode_list(spec: Spec, data: bytes, message: Span) -> NDArray[Any]:
    """Returns a list's numbers or text as [steps, *shape]."""
    values = [data[start:stop] for start, stop in values_of(data, message)]
    if spec.dtype != "string":
        return _numbers(spec, values)
    try:
        return np.array([value.decode() for value in values], object)
    except UnicodeError:
        raise ValueError("it is binary, and not UTF-8 text") from None


def decode_picture(spec: Spec, data: bytes) -> Picture:
    """Returns one step of a camera. An ordinary image file is left for the decoders."""
    if spec.encoding != "image" and spec.dtype != "string":
        array = _numbers(spec, [data])[0]
        return array.astype(np.float64) if array.dtype.itemsize > 4 else np.array(array)
    if spec.dtype != "float32":
        return data
    try:  # The four bytes of each float are the channels of a PNG.
        image = PIL.Image.open(io.BytesIO(data), formats=["PNG"])
        if image.mode != "RGBA" or max(image.size) > limits.IMAGE_SIDE:
            raise ValueError(f"it is no RGBA PNG of up to {limits.IMAGE_SIDE} pixels a side")
        return np.array(image).view("<f4")
    except (OSError, SyntaxError, PIL.Image.DecompressionBombError) as error:
        raise ValueError(f"an image does not decode: {error}") from None


def _numbers(spec: Spec, values: list[bytes]) -> NDArray[Any]:
    kind, dtype = list_kind(spec), np.dtype(spec.dtype.replace("bfloat", "uint")).newbyteorder("<")
    array: NDArray[Any]
    if kind == FLOAT_LIST:
        array = np.frombuffer(b"".join(values), "<f4")
    elif kind == INT64_LIST:
        stored = _integers(b"".join(values))
        array = stored.astype(dtype)
        if dtype.itemsize < 8 and not np.array_equal(array, stored):
            raise ValueError(f"it has values that are no {spec.dtype}")
    else:
        size = spec.size * dtype.itemsize
        if size * len(values) > limits.CHUNK_BYTES:
            raise ValueError(
                f"it unpacks to {size * len(values):,} bytes, over the limit of "
                f"{limits.CHUNK_BYTES >> 20} MiB"
            )
        array = np.frombuffer(b"".join(_unpacked(spec, value, size) for value in values), dtype)
        if spec.dtype == "bfloat16":  # It is the upper half of a float32.
            array = (array.astype(np.uint32) << 16).view(np.float32)
        elif spec.dtype == "float16":
            array = array.astype(np.float32)
    return array.reshape(-1, *spec.shape)


def _unpacked(spec: Spec, value: bytes, size: int) -> bytes:
    """Returns one step's bytes. It never unpacks more than its shape takes."""
    if spec.encoding == "zlib":
        try:
            value = (unpacker := zlib.decompressobj()).decompress(value, size + 1)
        except zlib.error as error:
            raise ValueError(f"a step does not unpack: {error}") from None
        if len(value) == size and not unpacker.eof:
            raise ValueError("a step's zlib stream has no end")
    if len(value) != size:
        found = f"{len(value):,}" if len(value) < size else "more"
        raise ValueError(f"its shape takes {size:,} bytes, but a step has {found}")
    return value


def _ends_integer(data: bytes, span: Span) -> NDArray[np.bool_]:
    """Returns whether each byte is the last of a variable-length integer."""
    return np.frombuffer(data, np.uint8, span[1] - span[0], span[0]) < 0x80


def _integers(packed: bytes) -> NDArray[np.int64]:
    """Decodes variable-length integers: 7 bits in each byte, the lowest first."""
    bits = np.frombuffer(packed, np.uint8) & 0x7F
    last = np.flatnonzero(_ends_integer(packed, (0, len(packed))))
    values, sizes = bits[last].astype(np.int64), np.diff(last, prepend=-1)
    for place in range(1, min(int(sizes.max(initial=0)), 10)):
        longer = np.flatnonzero(sizes > place)
        values[longer] = values[longer] << 7 | bits[last[longer] - place]
    return values
