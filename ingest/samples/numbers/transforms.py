"""Applies the steps on a dataset's numbers, from its transform to normalising and padding."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ingest.catalog.poses import poses_of
from ingest.catalog.streams import check_width
from ingest.config import Config, StreamConfig
from ingest.config.curation import Pose, Rescale, rotation_width
from ingest.config.imports import import_callable
from ingest.errors import ConfigError, IngestError
from ingest.samples.numbers.poses import converted
from ingest.statistics.norm_stats import StatsFiles
from ingest.statistics.normalise import Array, Normaliser, load_normalisers

Values = dict[str, Array]


def call_user(path: str, setting: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Runs a transform or a hook, which must return at least the keys that it was given."""
    result = import_callable(path, setting)(dict(values))
    require_keys(f"{setting} {path!r}", values, result)
    return dict(result)


def require_keys(function: str, given: Mapping[str, Any], result: Any) -> None:
    """Raises unless a user's function has returned a mapping with all the keys it was given."""
    if missing := given.keys() - (result.keys() if isinstance(result, Mapping) else set()):
        raise ConfigError(f"{function} did not return {sorted(missing)}. Return the whole dict.")


def padded(
    values: np.ndarray, name: str, stream: StreamConfig, dataset: str
) -> tuple[np.ndarray, np.ndarray]:
    """Pads values that have a batch axis with zeros. Returns them and a mask of the real dims."""
    assert stream.pad_to is not None
    leading_axes = 1 if stream.window is None else 2
    if values.ndim == leading_axes:  # A scalar stream is one wide.
        values = values[..., None]
    width = values.shape[-1]
    check_width(name, dataset, width, stream.pad_to)
    result = np.zeros((*values.shape[:-1], stream.pad_to), values.dtype)
    result[..., :width] = values
    return result, np.arange(stream.pad_to) < width


@dataclass(frozen=True)
class ValueTransforms:
    """One dataset's steps on its numbers.

    With only the dataset's name there are no steps, and values stay as they are stored.
    Values have a batch axis, then a time axis if the stream has a window, and no padding.
    """

    dataset: str
    streams: dict[str, StreamConfig] = field(default_factory=dict)
    normalisers: dict[str, Normaliser] = field(default_factory=dict)
    transform: str | None = None
    delta_dims: dict[str, tuple[int, ...]] = field(default_factory=dict)
    poses: dict[str, tuple[Pose, ...]] = field(default_factory=dict)
    rescale: dict[str, Rescale] = field(default_factory=dict)

    @classmethod
    def of(
        cls, config: Config, number: int, name: str, present: list[str], files: StatsFiles
    ) -> "ValueTransforms":
        """Builds the steps of one dataset, with the statistics of the streams in `present`."""
        entry, streams = config.mixture.datasets[number], config.sample.streams or {}
        normalisers = load_normalisers(config, number, name, present, files)
        poses = {key: found for key in streams if (found := poses_of(streams, entry, key))}
        return cls(
            name, streams, normalisers, entry.transform, entry.delta_dims, poses, entry.rescale
        )

    def apply(self, values: Values) -> Values:
        """Runs all steps in order."""
        return self.finish(self.apply_rescale(self.apply_transform(values)))

    def finish(self, values: Values) -> Values:
        """Runs the steps after `rescale`. A delta subtracts its reference's unnormalised value."""
        result = dict(values)
        for name in (name for name in self.streams if name in values):
            if self.streams[name].delta:
                result[name] = self.apply_delta(name, values[name], values, -1)
            if name in self.poses:
                result[name] = self.apply_poses(name, result[name], values)
            if normaliser := self.normalisers.get(name):
                result[name] = normaliser.apply(result[name], self.is_scalar(name, values[name]))
        return result

    def apply_rescale(self, values: Values, *, undo: bool = False) -> Values:
        """Applies the dataset's `rescale`, or undoes it."""
        result = dict(values)
        for name in self.rescale.keys() & values.keys():
            array, stream = values[name], self.streams.get(name, StreamConfig())
            scale, offset = np.array(self.rescale[name].scale), np.array(self.rescale[name].offset)
            width = array.shape[-1] if array.ndim > 1 + bool(stream.window) else 1
            if wrong := {len(scale), len(offset)} - {1, width}:
                raise ConfigError(
                    f"Dataset {self.dataset!r}: the rescale of {name!r} lists {min(wrong)} "
                    f"numbers, but the stream is {width} wide before padding. Give one number, "
                    "or one for each dimension."
                )
            array = (array - offset) / scale if undo else array * scale + offset
            result[name] = array.astype(stream.float_dtype or np.float32)
        return result

    def is_scalar(self, name: str, values: Array) -> bool:
        return values.ndim == (1 if self.streams[name].window is None else 2)

    def apply_poses(self, name: str, values: Array, others: Values, *, undo: bool = False) -> Array:
        """Converts a stream's poses to the configured form or, with `undo`, to the stored one."""
        current = self._reference_value(name, others) if self.streams[name].delta else None
        try:
            return converted(values, self.poses[name], current, undo=undo)
        except IngestError as error:
            context = f"Dataset {self.dataset!r}, in the poses of {name!r}: "
            raise error.with_context(context) from None

    def _reference_value(self, name: str, others: Values) -> Array:
        """Returns [samples, width]: the current value of the stream that `name` is a delta from."""
        reference = self.streams[name].delta
        if reference is None or reference not in others:
            raise ConfigError(
                f"Dataset {self.dataset!r}: {name!r} is a delta from {reference!r}, which is "
                "not among its numbers. Give it a source for that stream."
            )
        current = others[reference]
        if window := self.streams[reference].window:
            current = current[:, window.index(0)]
        return current[:, None] if current.ndim == 1 else current

    def apply_delta(self, name: str, values: Array, others: Values, sign: int) -> Array:
        """Subtracts the reference stream's current value if `sign` is -1, and adds it if +1."""
        stream, current = self.streams[name], self._reference_value(name, others)
        result = values.astype(np.float32)
        wide = result[..., None] if self.is_scalar(name, values) else result
        current = current if stream.window is None else current[:, None]
        dims = self.delta_dims.get(name, stream.delta_dims)
        chosen = list(range(wide.shape[-1]) if dims is None else dims)
        if poses := self.poses.get(name):
            chosen = list(dims or ())  # What is beside a pose, such as a gripper, stays absolute.
            if any(pose.start <= dim < pose.stop for pose in poses for dim in chosen):
                raise ConfigError(
                    f"Dataset {self.dataset!r}: the delta_dims of {name!r} reach into one of its "
                    "poses. List only the other dimensions that are to be subtracted."
                )
            spans = [(p.reference_start or 0, p.reference_rotation or p.rotation) for p in poses]
            if any(at <= d < at + 3 + rotation_width(form) for at, form in spans for d in chosen):
                raise ConfigError(
                    f"Dataset {self.dataset!r}: the delta_dims of {name!r} would subtract part of "
                    f"a pose of {stream.delta!r}. Order the two streams' dimensions alike, with "
                    "their sources' indices."
                )
        last = max(chosen, default=0)
        if current.ndim != wide.ndim or last >= min(wide.shape[-1], current.shape[-1]):
            raise ConfigError(
                f"Dataset {self.dataset!r}: the delta of {name!r} ({wide.shape[-1]} wide) from "
                f"{stream.delta!r} ({current.shape[-1]} wide) reaches dimension {last}. Set "
                "delta_dims to dimensions that both have, on the stream or on this dataset."
            )
        wide[..., chosen] += sign * current[..., chosen].astype(np.float32)
        return result

    def apply_transform(self, values: Values) -> Values:
        """Runs the dataset's `transform`, if it has one, and validates the shapes of the result."""
        if not (path := self.transform):
            return values
        setting = f"the transform of dataset {self.dataset!r},"
        result = {key: np.asarray(value) for key, value in call_user(path, setting, values).items()}
        for key, value in result.items():
            if key not in values:
                raise ConfigError(f"{setting} {path!r} added {key!r}. Add keys in sample.hook.")
            old, new = values[key].shape, value.shape
            if new[:1] + new[1:-1] != old[:1] + old[1:-1]:
                raise ConfigError(
                    f"{setting} {path!r} turned {key!r} from shape {list(old)} to {list(new)}. It "
                    "may change the last axis only."
                )
        return result
