"""Parses the metadata of an array, in version 2 or 3 of Zarr's specification."""

import base64
import json
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from ingest.datasets.chunked.codecs import VARIABLE_LENGTH

Codecs = tuple[tuple[str, dict[str, Any]], ...]  # Names and options, in the order of packing.
_TEXT_TYPES = "string", "variable_length_bytes", "bytes"
_SIZED_TYPES = {"fixed_length_utf32": ("<U", 4), "null_terminated_bytes": ("S", 1)}


@dataclass(frozen=True)
class Sharding:
    """How version 3 keeps several chunks in one file, with an index of them."""

    shape: tuple[int, ...]  # Of a file.
    index_codecs: Codecs
    is_index_first: bool


@dataclass(frozen=True)
class Metadata:
    """An array's metadata."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunk: tuple[int, ...]
    codecs: Codecs
    axes: tuple[int, ...] | None  # Their stored order, if it is not C's.
    fill: Any
    prefix: str  # Of a chunk's name.
    separator: str
    # Whether its writer leaves out the chunks that are all the fill value. zarr-python does so
    # from release 3 on. Release 2, which Diffusion Policy and UMI use, stores every chunk.
    omits_chunks: bool
    sharding: Sharding | None = None

    @property
    def file_shape(self) -> tuple[int, ...]:
        """The part of the array that one file holds."""
        return self.sharding.shape if self.sharding else self.chunk

    @property
    def is_pickled(self) -> bool:
        """Whether it holds Python's objects, other than strings."""
        return self.dtype.hasobject and not any(name in VARIABLE_LENGTH for name, _ in self.codecs)


def parse_metadata(content: bytes, attributes: bytes | None) -> Metadata | None:
    """Parses .zarray with its .zattrs, or zarr.json. Call it within `parsing`.

    Returns:
        None for a group.
    """
    raw = json.loads(content)
    if raw.get("node_type") == "group":
        return None
    # zarr-python 3 always writes a .zattrs, and starts with the shape. Release 2 sorts the keys.
    is_recent = attributes is not None and next(iter(raw)) == "shape"
    found = _version_2(raw, is_recent) if raw["zarr_format"] == 2 else _version_3(raw)
    outer = found.file_shape
    if not (
        all(type(side) is int and 0 <= side < 2**62 for side in found.shape)
        and len(found.chunk) == len(outer) == len(found.shape)
        and all(type(side) is int and 0 < side < 2**62 for side in (*found.chunk, *outer))
        and not any(whole % part for whole, part in zip(outer, found.chunk, strict=True))
    ):
        raise ValueError(f"the shape {[*found.shape]} and the chunks {[*found.chunk]} do not fit")
    if found.separator not in (".", "/"):
        raise ValueError(f"its chunks' names have the separator {found.separator!r}")
    if found.axes is not None and sorted(found.axes) != [*range(len(found.shape))]:
        raise ValueError(f"its axes have the order {found.axes}")
    return replace(found, fill=_fill_value(found))


def _version_2(raw: dict[str, Any], omits_chunks: bool) -> Metadata:
    shape, listed = tuple(raw["shape"]), [*(raw.get("filters") or ()), raw.get("compressor")]
    return Metadata(
        shape=shape,
        dtype=np.dtype(raw["dtype"] if isinstance(raw["dtype"], str) else "V1"),
        chunk=tuple(raw["chunks"]),
        codecs=tuple(_codec(codec["id"], codec) for codec in listed if codec),
        axes=tuple(reversed(range(len(shape)))) if raw.get("order") == "F" else None,
        fill=raw.get("fill_value"),
        prefix="",
        separator=raw.get("dimension_separator") or ".",
        omits_chunks=omits_chunks,
    )


def _version_3(raw: dict[str, Any]) -> Metadata:
    grid, grid_options = _named(raw["chunk_grid"])
    naming, options = _named(raw["chunk_key_encoding"])
    if grid != "regular" or naming not in ("default", "v2") or raw.get("storage_transformers"):
        raise ValueError("only regular chunks, under their usual names, are read")
    separator = options.get("separator", "/" if naming == "default" else ".")
    chunk, codecs, sharding = tuple(grid_options["chunk_shape"]), _codecs(raw["codecs"]), None
    if [name for name, _ in codecs] == ["sharding_indexed"]:
        inner = codecs[0][1]
        is_index_first = inner.get("index_location") == "start"
        sharding = Sharding(chunk, _codecs(inner["index_codecs"]), is_index_first)
        chunk, codecs = tuple(inner["chunk_shape"]), _codecs(inner["codecs"])
    dtype, axes = _data_type(*_named(raw["data_type"])), None
    if codecs and codecs[0][0] == "transpose":
        axes, codecs = tuple(codecs[0][1]["order"]), codecs[1:]
    order: Literal["<", ">"] = ">" if ("bytes", {"endian": "big"}) in codecs else "<"
    for _, settings in codecs:  # A filter works on values, so its own byte order does not count.
        for key in [key for key in settings if key.endswith("type") and settings[key]]:
            settings[key] = np.dtype(settings[key]).newbyteorder(order).str
    return Metadata(
        shape=tuple(raw["shape"]),
        dtype=dtype.newbyteorder(order),
        chunk=chunk,
        codecs=tuple(codec for codec in codecs if codec[0] != "bytes"),
        axes=axes,
        fill=raw.get("fill_value"),
        prefix=f"c{separator}" if naming == "default" else "",
        separator=separator,
        omits_chunks=True,
        sharding=sharding,
    )


def _named(entry: str | dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if isinstance(entry, str):
        return entry, {}
    return entry["name"], entry.get("configuration", {})


def _codecs(entries: list[Any]) -> Codecs:
    return tuple(_codec(*_named(entry)) for entry in entries)


def _codec(name: str, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    return name.removeprefix("numcodecs.").removeprefix("imagecodecs_"), dict(options)


def _data_type(name: str, options: dict[str, Any]) -> np.dtype[Any]:
    if name in _SIZED_TYPES:
        kind, item_bytes = _SIZED_TYPES[name]
        return np.dtype(f"{kind}{options['length_bytes'] // item_bytes}")
    is_number = name.startswith(("bool", "int", "uint", "float")) and name in np.sctypeDict
    return np.dtype("O" if name in _TEXT_TYPES else name if is_number else "V1")


def _fill_value(metadata: Metadata) -> Any:
    stated, dtype = metadata.fill, metadata.dtype
    if dtype.kind not in "biuf":
        text = stated if isinstance(stated, str) else ""
        if dtype.kind == "S" or "vlen-bytes" in dict(metadata.codecs):
            with suppress(ValueError):
                return base64.b64decode(text)
        return text
    if isinstance(stated, str) and stated.startswith("0x"):  # The bits of a float.
        return np.frombuffer(bytes.fromhex(stated[2:]), dtype.newbyteorder(">"))[0]
    try:
        return dtype.type(float(stated) if isinstance(stated, str) else stated or 0)
    except OverflowError:
        raise ValueError(f"its fill value {stated} is no {dtype}") from None
