"""Gives each stream one shape and type across a mixture, and lists the columns of a sample."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeVar

import numpy as np

from ingest.catalog.bindings import Binding, common_dtype
from ingest.config import StreamConfig, limits
from ingest.datasets.features import ID_COLUMNS, Feature
from ingest.errors import ConfigError

T = TypeVar("T")
_STREAM_KINDS = {"video": "rgb", "image": "rgb", "depth_image": "depth"}


@dataclass(frozen=True)
class Column:
    """One value of a sample, without the batch axis."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        """Its size in memory, counting 64 bytes for each string."""
        return math.prod(self.shape) * (
            64 if self.dtype == "str" else np.dtype(self.dtype).itemsize
        )


STANDARD_COLUMNS = {
    "task": Column((), "str"),
    **dict.fromkeys((*ID_COLUMNS, "dataset_index", "position"), Column((), "int64")),
}


@dataclass(frozen=True)
class StreamSpec:
    """A stream as samples hold it. `step_shape` is after resizing and padding."""

    name: str
    config: StreamConfig
    kind: Literal["number", "string", "rgb", "depth"]
    step_shape: tuple[int, ...]
    dtype: str

    @property
    def is_camera(self) -> bool:
        return self.kind in ("rgb", "depth")

    @property
    def time_axis(self) -> tuple[int, ...]:
        window = self.config.window
        return () if window is None else (len(window),)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.time_axis, *self.step_shape)

    def columns(self) -> dict[str, Column]:
        """Returns the stream's column and those of its masks, by key."""
        columns = {self.name: Column(self.shape, self.dtype)}
        if self.time_axis:
            columns[f"{self.name}_is_pad"] = Column(self.time_axis, "bool")
        if self.config.pad_to:
            columns[f"{self.name}_dim_mask"] = Column((self.config.pad_to,), "bool")
        if self.config.optional:
            columns[f"{self.name}_mask"] = Column((), "bool")
        return columns


def stream_kind(feature: Feature) -> str:
    return _STREAM_KINDS.get(feature.kind, feature.kind)


def unify_stream(
    name: str, config: StreamConfig, bindings: Mapping[str, Binding], transformed: set[str]
) -> StreamSpec:
    """Returns the spec that all datasets' bindings share, or raises if they differ.

    `bindings` is by dataset name. `transformed` names the datasets whose `transform` may still
    change a stream's width.
    """
    path = f"sample.streams.{name}"
    if not bindings:
        if config.size is None:
            raise ConfigError(
                f"{path} is optional, and no dataset has it. Check its source, or give a size "
                "to get a blank camera."
            )
        return StreamSpec(name, config, "rgb", (3, *config.size), "uint8")

    def require_equal(by_dataset: Mapping[str, T], remedy: str) -> T:
        examples = {value: dataset for dataset, value in reversed(list(by_dataset.items()))}
        if len(examples) > 1:
            listed = " and ".join(f"{value} in {d!r}" for value, d in list(examples.items())[:4])
            raise ConfigError(f"The stream {name!r} is {listed}. {remedy}")
        return next(iter(examples))

    kinds = {dataset: stream_kind(binding.feature) for dataset, binding in bindings.items()}
    kind = require_equal(kinds, "Point it at features of one kind.")
    is_camera = kind in ("rgb", "depth")
    applies = {"size": is_camera} | dict.fromkeys(
        ("pad_to", "delta", "normalize"), kind == "number"
    )
    for setting, fits in applies.items():
        if getattr(config, setting) is not None and not fits:
            raise ConfigError(f"{path}.{setting} does not apply to a {kind} stream. Remove it.")

    shapes = {dataset: binding.delivered_shape for dataset, binding in bindings.items()}
    for dataset, shape in shapes.items():
        if config.size:
            shapes[dataset] = (shape[0], *config.size)
        elif config.pad_to:
            if dataset not in transformed:
                check_width(name, dataset, (shape or (1,))[-1], config.pad_to)
            shapes[dataset] = (*shape[:-1], config.pad_to)
        if is_camera and max(shape) > limits.IMAGE_SIDE:
            raise ConfigError(
                f"Dataset {dataset!r} declares {name!r} as {list(shape[1:])} pixels, over the "
                f"limit of {limits.IMAGE_SIDE} a side. Correct "
                f"{bindings[dataset].feature.declared_in}, or scale it down."
            )
    shape = require_equal(
        shapes, f"Set {path}.{'size' if is_camera else 'pad_to'} to give it one shape."
    )
    dtypes = {binding.dtype for binding in bindings.values()}
    computed = config.normalize or config.delta
    return StreamSpec(name, config, kind, shape, "float32" if computed else common_dtype(dtypes))  # type: ignore[arg-type]


def check_width(stream: str, dataset: str, width: int, pad_to: int) -> None:
    """Raises if a stream is wider than its `pad_to`."""
    if width > pad_to:
        raise ConfigError(
            f"Dataset {dataset!r}: the stream {stream!r} is {width} wide, over its pad_to of "
            f"{pad_to}, and is never cut. Raise pad_to to {width}, or choose indices."
        )
