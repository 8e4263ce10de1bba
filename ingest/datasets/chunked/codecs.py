"""Unpacks chunks. Only the codecs listed here are run, so nothing is ever unpickled."""

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from ingest.config import limits
from ingest.errors import SetupError

Buffer: TypeAlias = Any  # Bytes, or an array.
# Undoes one codec. It gets the most bytes that it may return, and raises if the data is damaged.
Step: TypeAlias = Callable[[Buffer, int], Buffer]
SPARE_BYTES = 64  # For checksums and headers inside the compression.

# imagecodecs' decoders write into a given buffer, where numcodecs' allocate what the data asks for.
_COMPRESSORS: dict[str, tuple[str, dict[str, Any]]] = {
    "blosc": ("blosc", {"numthreads": 1}),
    "bz2": ("bz2", {}),
    "gzip": ("gzip", {}),
    "lz4": ("lz4", {"header": True}),
    "lz4h5": ("lz4h5", {}),
    "lzf": ("lzf", {}),
    "lzma": ("lzma", {}),
    "raw_deflate": ("deflate", {"raw": True}),
    "zlib": ("deflate", {}),  # libdeflate, which is over twice as fast as zlib.
    "zstd": ("zstd", {}),
}
_IMAGE_CODECS: dict[str, tuple[str, dict[str, Any]]] = {
    "jpeg": ("jpeg8", {}),
    "jpeg2k": ("jpeg2k", {}),
    "jpegxl": ("jpegxl", {"numthreads": 1}),
    "png": ("png", {}),
    "webp": ("webp", {}),
}
_FILTERS = ("astype", "delta", "fixedscaleoffset", "packbits", "quantize")
_CHECKSUMS = ("adler32", "crc32", "jenkins_lookup3")
VARIABLE_LENGTH = ("vlen-bytes", "vlen-utf8")


class UnknownCodecError(Exception):
    """An array names a codec that is not run. The message is its name."""


@dataclass(frozen=True)
class Packing:
    """How the chunks of an array are stored."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    steps: tuple[Step, ...] = ()  # In the order of unpacking.
    axes: tuple[int, ...] | None = None  # The stored order of the axes, if it is not C's.
    room: int = 0  # The most bytes that a step may return.

    @classmethod
    def of(
        cls,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        codecs: Sequence[tuple[str, Mapping[str, Any]]],
        axes: tuple[int, ...] | None = None,
    ) -> "Packing":
        """Takes each codec's name and options, in the order in which they were applied."""
        stored = tuple(shape[axis] for axis in axes) if axes else shape
        steps = tuple(step_for(name, options, stored, dtype) for name, options in codecs[::-1])
        room = math.prod(shape) * dtype.itemsize
        if dtype.hasobject:
            room = limits.CHUNK_BYTES
        elif any(name in _FILTERS for name, _ in codecs):  # They may store a wider type.
            room = min(8 * room, limits.CHUNK_BYTES)
        return cls(shape, dtype, steps, axes, room + SPARE_BYTES)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def unpack(self, data: Buffer, steps: Sequence[Step]) -> NDArray[Any]:
        """Returns a chunk's values, or raises `ValueError` if `steps` do not yield them."""
        data = run_steps(data, steps, self.room)
        if not self.dtype.hasobject:
            data = np.frombuffer(data, np.uint8)
            if len(data) != self.nbytes:
                raise ValueError(f"it holds {len(data):,} bytes in place of {self.nbytes:,}")
            data = data.view(self.dtype)
        values: NDArray[Any] = data
        if self.axes is None:
            return values.reshape(self.shape)
        return values.reshape([self.shape[a] for a in self.axes]).transpose(np.argsort(self.axes))


def run_steps(data: Buffer, steps: Sequence[Step], room: int) -> Buffer:
    """Runs the steps in turn, and raises whatever goes wrong with the data as `ValueError`."""
    try:
        for step in steps:
            data = step(data, room)
    except (RuntimeError, TypeError, IndexError, OverflowError, struct.error) as error:
        raise ValueError(f"it does not unpack to its declared size: {error}") from None
    except ImportError as error:
        raise SetupError(
            f"A chunk needs a codec that is not installed ({error}). Run `pip install --upgrade "
            "imagecodecs` on every node."
        ) from None
    return data


def step_for(
    name: str, options: Mapping[str, Any], shape: tuple[int, ...], dtype: np.dtype[Any]
) -> Step:
    """Returns the step that undoes a codec, by its name in numcodecs, for chunks of this form."""
    if name in _COMPRESSORS:
        return partial(decompress, name)
    if name in _IMAGE_CODECS and not dtype.hasobject:
        return partial(_decode_image, name, shape, dtype)
    if name == "shuffle":
        return partial(_unshuffle, max(1, int(options.get("elementsize", 4))))
    if name in ("fletcher32", "crc32c"):
        return partial(_verify, name, options.get("location") == "start")
    if name == "bitround":  # It only zeroes bits.
        return lambda data, room: data
    types = [value for key, value in options.items() if key.endswith("type") and value]
    if name in (*_FILTERS, *_CHECKSUMS, *VARIABLE_LENGTH) and all(
        np.dtype(kind).kind in "biuf" for kind in types
    ):
        import numcodecs  # Only Zarr has these.

        codec = numcodecs.get_codec({**options, "id": name})
        if name in VARIABLE_LENGTH:
            return partial(_split_items, codec, math.prod(shape))
        return lambda data, room: np.frombuffer(codec.decode(data), np.uint8)
    raise UnknownCodecError(name)


def decompress(name: str, data: Buffer, room: int) -> Buffer:
    library_name, options = _COMPRESSORS[name]
    decode = getattr(imagecodecs, f"{library_name}_decode")
    return decode(data, out=np.empty(room, np.uint8), **options)


def _decode_image(
    name: str, shape: tuple[int, ...], dtype: np.dtype[Any], data: Buffer, room: int
) -> Buffer:
    data = bytes(data)
    if name == "jpeg" and not data.endswith(b"\xff\xd9"):  # libjpeg would fill the rest with grey.
        raise ValueError("its JPEG is cut short")
    if name == "jpeg2k":  # OpenJPEG allocates by this header, before the shapes are compared.
        header = data.index(b"\xff\x4f\xff\x51")
        width, height, channels = struct.unpack_from(">II24xH", data, header + 8)
        if width * height * channels > room:
            raise ValueError(f"it holds an image of {height} by {width} pixels")
    library_name, options = _IMAGE_CODECS[name]
    decode = getattr(imagecodecs, f"{library_name}_decode")
    return decode(data, out=np.empty(shape, dtype), **options)


def _unshuffle(item_bytes: int, data: Buffer, room: int) -> Buffer:
    stored = np.frombuffer(data, np.uint8)
    if item_bytes == 1:
        return stored
    whole, values = len(stored) - len(stored) % item_bytes, stored.copy()
    values[:whole].reshape(-1, item_bytes)[...] = stored[:whole].reshape(item_bytes, -1).T
    return values


def _verify(name: str, is_at_start: bool, data: Buffer, room: int) -> Buffer:
    stored = bytes(data)
    checksum, content = (stored[:4], stored[4:]) if is_at_start else (stored[-4:], stored[:-4])
    if name == "crc32c":
        import google_crc32c  # Only Zarr has it.

        found = google_crc32c.value(content)
    else:
        found = imagecodecs.h5checksum_fletcher32(content)
    if found.to_bytes(4, "little") != checksum:
        raise ValueError(f"its {name} checksum is wrong")
    return content


def _split_items(codec: Any, count: int, data: Buffer, room: int) -> Buffer:
    """Decodes strings or byte strings. Their number comes first, and numcodecs allocates by it."""
    if (stated := struct.unpack_from("<I", data)[0]) != count:
        raise ValueError(f"it holds {stated:,} items in place of {count:,}")
    return codec.decode(data)
