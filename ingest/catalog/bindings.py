"""A stream bound to its stored features in one dataset, and how to take its values from rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingest.arrays import Ints
from ingest.catalog.dimension_names import DimensionNames
from ingest.config.curation import Pose
from ingest.datasets.features import Feature
from ingest.errors import DataError


@dataclass(frozen=True)
class Part:
    """A stored feature, or some entries of its last axis."""

    feature: Feature
    indices: tuple[int, ...] | None  # Entries of the last axis. None takes all.

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.feature.correction.turned(self.feature.shape)
        return shape if self.indices is None else (*shape[:-1], len(self.indices))

    def take(self, stored: dict[str, NDArray[Any]], rows: Ints) -> NDArray[Any]:
        """Takes the part's values at some of an episode's rows, in their stored type."""
        values = stored[self.feature.key].take(rows, axis=0)
        if self.indices is None:
            return values
        return (values if self.feature.shape else values[..., None]).take(self.indices, axis=-1)


@dataclass(frozen=True)
class Binding:
    """How one stream is read from one dataset."""

    parts: tuple[Part, ...]  # They are concatenated along the last axis.
    shape: tuple[int, ...]  # One step's shape, before resizing and padding.
    dtype: str
    offsets: Ints | None  # The window, in this dataset's rows.
    poses: tuple[Pose, ...] = ()
    names: DimensionNames = ()  # The names along the last axis, if the stream holds numbers.

    @property
    def feature(self) -> Feature:
        return self.parts[0].feature

    @property
    def delivered_shape(self) -> tuple[int, ...]:
        """One step's shape after the poses' rotations have been converted."""
        if not self.poses:
            return self.shape
        return (*self.shape[:-1], self.shape[-1] + sum(pose.widening for pose in self.poses))

    def gather(self, stored: dict[str, NDArray[Any]], rows: Ints) -> NDArray[Any]:
        """Returns the stream's values at some of an episode's rows, from its stored columns."""
        parts = []
        for part in self.parts:
            values = part.take(stored, rows)
            if values.dtype == np.uint64 and self.dtype == "int64":
                values = _as_int64(values, part.feature.key, rows)
            parts.append(values[..., None] if self.shape and not part.shape else values)
        with np.errstate(over="ignore"):  # What float32 cannot hold becomes infinite.
            if len(parts) > 1:
                return np.concatenate(parts, -1, dtype=self.dtype)
            is_float = parts[0].dtype.kind == "f"
            return parts[0].astype(self.dtype, copy=False) if is_float else parts[0]


def _as_int64(values: NDArray[Any], key: str, rows: Ints) -> Ints:
    if len(large := np.argwhere(values >= np.uint64(2**63))):
        raise DataError(
            f"{key!r} is {values[tuple(large[0])]} in row {rows[tuple(large[0][: rows.ndim])]}, "
            "which int64 cannot hold. Leave it out of sample.streams."
        )
    return values.astype(np.int64)


def common_dtype(dtypes: set[str]) -> str:
    """Returns the widest of these types."""
    widest_first = "float64", "float32", "int64", "bool", "uint8", "str"
    return next(dtype for dtype in widest_first if dtype in dtypes)
