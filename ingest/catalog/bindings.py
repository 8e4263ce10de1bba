"""Finds each stream's stored features in one dataset."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingest.arrays import Ints
from ingest.catalog.dimension_names import (
    DimensionNames,
    comparable,
    declared_names,
    modality_names,
)
from ingest.config import DatasetConfig, Source, StreamConfig
from ingest.config.curation import Pose
from ingest.datasets.extras import Extras
from ingest.datasets.features import ID_COLUMNS, Feature
from ingest.datasets.info import Info
from ingest.errors import ConfigError, DataError, nearest

_CAMERA_PREFIXES = "observation.image", "video."
_MODALITY_PREFIXES = "state.", "action.", "video.", "annotation."


class MissingSourceError(ConfigError):
    """The dataset lacks the feature, or has it switched off. An optional stream may."""

    problem = ""  # The message without its remedies.


def _missing(problem: str, remedy: str) -> MissingSourceError:
    error = MissingSourceError(f"{problem} {remedy}")
    error.problem = problem
    return error


@dataclass(frozen=True)
class Part:
    feature: Feature
    indices: tuple[int, ...] | None  # Of the last axis.

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.feature.shape
        return shape if self.indices is None else (*shape[:-1], len(self.indices))

    def take(self, stored: dict[str, NDArray[Any]], rows: Ints) -> NDArray[Any]:
        """Takes the part's values at some of an episode's rows, in their stored type."""
        values = stored[self.feature.key].take(rows, axis=0)
        if self.indices is None:
            return values
        return (values if self.feature.shape else values[..., None]).take(self.indices, axis=-1)


@dataclass(frozen=True)
class Binding:
    """One stream in one dataset."""

    parts: tuple[Part, ...]  # Joined along the last axis.
    shape: tuple[int, ...]  # Of one step, before resizing and padding.
    dtype: str
    offsets: Ints | None  # The window, in this dataset's rows.
    poses: tuple[Pose, ...] = ()
    names: DimensionNames = ()  # Of the last axis, if the stream holds numbers.

    @property
    def feature(self) -> Feature:
        return self.parts[0].feature

    @property
    def delivered_shape(self) -> tuple[int, ...]:
        """`shape`, once the rotations are in the forms that were asked for."""
        if not self.poses:
            return self.shape
        return (*self.shape[:-1], self.shape[-1] + sum(pose.widening for pose in self.poses))

    def gather(self, stored: dict[str, NDArray[Any]], rows: Ints) -> NDArray[Any]:
        """The stream's values at some of an episode's rows, from its stored columns."""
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


class FeatureResolver:
    """A dataset's features under the names that the config uses for them."""

    def __init__(self, info: Info, dataset: DatasetConfig, extras: Extras) -> None:
        self._info, self._dataset, self._extras = info, dataset, extras
        features = dict(info.features)
        for stored in dataset.rename:
            if not (found := features.get(stored) or extras.inferred(stored)):
                raise ConfigError(
                    f"rename lists {stored!r}, which it does not have (write stored: as used). "
                    + nearest(stored, [*features, *extras.undeclared()])
                )
            features[stored] = found
        self._features: dict[str, Feature] = {}
        for stored, feature in features.items():
            used = dataset.rename.get(stored, stored)
            if used in self._features:
                raise ConfigError(
                    f"rename gives both {self._features[used].key!r} and {stored!r} the name "
                    f"{used!r}. Rename one of them to something else."
                )
            self._features[used] = feature

    def default_streams(self) -> list[str]:
        """What no `streams` means: all that can be delivered and is not switched off."""
        return [
            name
            for name, feature in self._features.items()
            if name not in (*ID_COLUMNS, "task")
            and feature.kind != "unsupported"
            and not self._is_off(feature)
        ]

    def left_out(self) -> dict[str, str]:
        """The features that `everything` cannot have, by stored key, each with the reason."""
        return {
            feature.key: _why_not(feature)
            for name, feature in self._features.items()
            if feature.kind == "unsupported" or name == "task"
        }

    def known(self) -> list[str]:
        return list(self._features)

    def of_frames(self, name: str) -> Feature | None:
        """The feature that an expression means by `name`, if the frames themselves have it."""
        feature = self._usable(self._features.get(name))
        if feature is None and name.startswith("annotation.") and name in self._extras.aliases:
            feature = self._info.features.get(self._extras.aliases[name].key)
        return self._extras.as_text(feature, name) if feature else self._extras.language(name)

    def inferred(self, name: str) -> Feature | None:
        """Returns the stored column of that name, if meta/info.json lacks it. This reads data."""
        return None if name in self._dataset.rename else self._extras.inferred(name)

    def _usable(self, feature: Feature | None) -> Feature | None:
        """Returns a feature as it is stored, if its declaration is of no use."""
        if feature is None or feature.kind != "unsupported":
            return feature
        found = self._extras.inferred(feature.key)
        return found if found and found.kind != "unsupported" else feature

    def camera_lag(self) -> dict[str, int]:
        """The dataset's `camera_lag` by stored key."""
        cameras = {f.key: f.key for f in self._features.values() if f.is_camera}
        cameras = {n: f.key for n, f in self._features.items() if f.is_camera} | cameras
        for key in self._dataset.camera_lag:
            if key not in cameras:
                raise ConfigError(
                    f"camera_lag lists {key!r}, which is not a stored camera. "
                    + nearest(key, cameras)
                )
        return {cameras[key]: lag for key, lag in self._dataset.camera_lag.items() if lag}

    def bind(self, name: str, stream: StreamConfig, rate: float | None) -> Binding:
        """`rate` is the steps per second that the window counts in; None for the dataset's own."""
        sources = self._dataset.sources.get(name) or stream.source or (Source(key=name),)
        wants_camera = bool(stream.size) or sources[0].key.startswith(_CAMERA_PREFIXES)
        parts = tuple(self._find(source, name, wants_camera) for source in sources)
        shape, dtype = parts[0].shape, parts[0].feature.dtype
        if len(parts) > 1:
            leading = {part.shape[:-1] for part in parts}
            if len(leading) > 1 or any(part.feature.kind != "number" for part in parts):
                listed = ", ".join(f"{p.feature.key} {list(p.shape)}" for p in parts)
                raise ConfigError(
                    f"the stream {name!r} joins {listed}. "
                    "Join only numbers whose shapes differ in the last axis alone."
                )
            shape = (*shape[:-1], sum((part.shape or (1,))[-1] for part in parts))
            dtype = common_dtype({part.feature.dtype for part in parts})
        offsets = None
        if stream.window is not None:
            scale = 1.0 if rate is None else self._info.fps / rate
            rows = np.rint(np.round(np.array(stream.window) * scale, 9))
            offsets = np.clip(rows, -(2**40), 2**40).astype(np.int64)
        poses = self._dataset.poses.get(name, stream.poses)
        _check_poses(name, poses, shape if parts[0].feature.kind == "number" else ())
        if name in self._dataset.rescale:
            if parts[0].feature.kind != "number":
                raise ConfigError(f"rescale lists {name!r}, which is not numbers. Remove it.")
            dtype = "float32"
        if stream.float_dtype == "float64":
            if poses:
                raise ConfigError(
                    f"the stream {name!r} has poses, which are computed in float32. Remove its "
                    "float_dtype."
                )
            dtype = "float64" if dtype == "float32" and not parts[0].feature.is_camera else dtype
        names = tuple(own for part in parts for own in self._dimension_names(part))
        return Binding(parts, shape, "float32" if poses else dtype, offsets, poses, names)

    def _dimension_names(self, part: Part) -> DimensionNames:
        if part.feature.kind != "number":
            return ()
        names = declared_names(part.feature)
        if len(names) > 1 and not any(comparable(names)[0]):
            with suppress(DataError):  # As in `_aliases_to_offer`.
                sliced = modality_names(part.feature, self._extras.aliases)
                names = sliced if any(sliced) else names
        return names if part.indices is None else tuple(names[at] for at in part.indices)

    def available_sources(self, stream: StreamConfig, name: str) -> list[str]:
        """The stored keys of those of a stream's default sources that the dataset has."""
        keys = [source.key for source in stream.source] if stream.source else [name]
        found = [self._features[key] for key in keys if key in self._features]
        return [feature.key for feature in found if not self._is_off(feature)]

    def _cameras(self) -> list[str]:
        stored = [name for name, feature in self._features.items() if feature.is_camera]
        return stored + [alias for alias in self._aliases_to_offer() if alias.startswith("video.")]

    def _aliases_to_offer(self) -> list[str]:
        with suppress(DataError):  # A damaged modality.json matters only to one who uses its names.
            return list(self._extras.aliases)
        return []

    def _is_off(self, feature: Feature) -> bool:
        keys = f"{feature.key} {self._dataset.rename.get(feature.key, '')}"
        return feature.is_camera and not self._dataset.tactile and "tactile" in keys.lower()

    def _find(self, source: Source, stream: str, wants_camera: bool) -> Part:
        feature, available = self._usable(self._features.get(source.key)), None
        may_be_alias = feature is None and source.key.startswith(_MODALITY_PREFIXES)
        if may_be_alias and (alias := self._extras.aliases.get(source.key)):
            feature = self._info.features.get(alias.key) or self._extras.inferred(alias.key)
            available = alias.indices
            if feature is None:
                raise _missing(
                    f"the stream {stream!r} needs {source.key!r}, which meta/modality.json maps to "
                    f"{alias.key!r}, but meta/info.json has no such feature.",
                    f"{nearest(alias.key, self._info.features)} Correct modality.json, or give "
                    "the stored key as the source.",
                )
        if feature and (self._dataset.annotations == "text" or feature.kind != "number"):
            feature = self._extras.as_text(feature, source.key)
        if feature is None and not wants_camera:
            feature = self._extras.find(source.key)
        feature = feature or self.inferred(source.key)
        if feature is None:
            renamed = self._dataset.rename.get(source.key)
            others = [*self._features, *self._aliases_to_offer(), *self._extras.names()]
            known = self._cameras() if wants_camera else others
            hint = f"It is renamed to {renamed!r}." if renamed else nearest(source.key, known)
            if self._extras.has_undeclared_video(source.key):
                hint = 'Its videos are stored: declare it in meta/info.json as {"dtype": "video"}.'
            raise _missing(
                f"the stream {stream!r} needs {source.key!r}, which it does not have.",
                f"{hint} Correct the source, give this dataset a rename or sources entry, or make "
                "the stream optional. `ingest check` suggests the lines.",
            )
        if self._is_off(feature):
            raise _missing(
                f"the stream {stream!r} needs {feature.key!r}, which tactile: false switches off.",
                "Set tactile: true, remove the stream, or make it optional.",
            )
        if feature.kind == "unsupported":
            raise ConfigError(f"{feature.key!r} {_why_not(feature)}. Remove the stream {stream!r}.")
        if source.indices is None and available is None:
            return Part(feature, None)
        if feature.kind != "number":
            raise ConfigError(f"{feature.key!r} is not numbers. Remove indices from {stream!r}.")
        chosen = np.arange((feature.shape or (1,))[-1])
        for indices in (available, source.indices):
            try:
                chosen = chosen if indices is None else chosen[list(indices)]
            except IndexError:
                raise ConfigError(
                    f"the stream {stream!r} takes the indices {list(indices or ())} of "
                    f"{source.key!r}, which is {len(chosen)} wide. Count from 0."
                ) from None
        return Part(feature, tuple(chosen.tolist()))


def _check_poses(name: str, poses: tuple[Pose, ...], shape: tuple[int, ...]) -> None:
    free = 0
    for pose in sorted(poses, key=lambda pose: pose.start):
        if len(shape) != 1 or pose.start < free or pose.stop > shape[0]:
            raise ConfigError(
                f"a pose of {name!r} takes the dimensions {pose.start} to {pose.stop - 1}, but the "
                f"stream has the shape {list(shape)}, and poses may not overlap. Correct its start "
                "or its rotation. A source's indices can put position and rotation side by side."
            )
        free = pose.stop


def _why_not(feature: Feature) -> str:
    if feature.dtype == "language":
        return "has the type 'language' (a source such as language.subtask gives it as text)"
    if feature.kind != "unsupported":
        return "has the name of the task table's text (it can be the source of another stream)"
    problem = f"has the type {feature.dtype!r}, which cannot be delivered"
    if feature.declared["dtype"] in ("image", "video"):
        return f"{problem} (pixels: {{{feature.key}: rgb8}} on this dataset gives its colours)"
    return f"{problem} (binary is never unpickled)" if "binary" in feature.dtype else problem


def common_dtype(dtypes: set[str]) -> str:
    widest_first = "float64", "float32", "int64", "bool", "uint8", "str"
    return next(dtype for dtype in widest_first if dtype in dtypes)
