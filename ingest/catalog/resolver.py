"""Finds each stream's stored features in one dataset."""

from contextlib import suppress

import numpy as np

from ingest.catalog.bindings import Binding, Part, common_dtype
from ingest.catalog.dimension_names import (
    DimensionNames,
    comparable,
    declared_names,
    modality_names,
)
from ingest.config import DatasetConfig, Source, StreamConfig
from ingest.config.curation import Pose
from ingest.datasets.extras import Extras
from ingest.datasets.features import ID_COLUMNS, UNREADABLE_DTYPE, Feature
from ingest.datasets.info import Info
from ingest.errors import ConfigError, DataError, did_you_mean

_CAMERA_PREFIXES = "observation.image", "video."
_MODALITY_PREFIXES = "state.", "action.", "video.", "annotation."


class MissingSourceError(ConfigError):
    """The dataset lacks the feature, or has it switched off. An optional stream allows that."""

    def __init__(self, problem: str, remedy: str = "") -> None:
        super().__init__(f"{problem} {remedy}".rstrip())
        self.problem = problem


class FeatureResolver:
    """Looks up a dataset's features by the names that the config uses, after `rename`."""

    def __init__(self, info: Info, dataset: DatasetConfig, extras: Extras) -> None:
        self._info, self._dataset, self.extras = info, dataset, extras
        features = dict(info.features)
        for stored in dataset.rename:
            if not (found := features.get(stored) or extras.inferred(stored)):
                raise ConfigError(
                    f"rename lists {stored!r}, which it does not have (write stored: as used). "
                    + did_you_mean(stored, [*features, *extras.undeclared()])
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
        """Lists the features that a config without `streams` delivers."""
        return [
            name
            for name, feature in self._features.items()
            if name not in (*ID_COLUMNS, "task")
            and (feature.kind != "unsupported" or feature.dtype == UNREADABLE_DTYPE)
            and not self._is_switched_off(feature)
        ]

    def left_out(self) -> dict[str, str]:
        """Returns the features that cannot be default streams, by stored key, with the reason."""
        return {
            feature.key: _why_undeliverable(feature)
            for name, feature in self._features.items()
            if (feature.kind == "unsupported" and feature.dtype != UNREADABLE_DTYPE)
            or name == "task"
        }

    def names(self) -> list[str]:
        return list(self._features)

    def frame_column(self, name: str) -> Feature | None:
        """Returns the per-frame feature that an expression means by `name`, if there is one."""
        feature = self._deliverable(self._features.get(name))
        if feature is None and name.startswith("annotation.") and name in self.extras.aliases:
            feature = self._info.features.get(self.extras.aliases[name].key)
        return self.extras.as_text(feature, name) if feature else self.extras.language(name)

    def inferred(self, name: str) -> Feature | None:
        """Returns a stored column that the metadata does not declare. This reads a data file."""
        return None if name in self._dataset.rename else self.extras.inferred(name)

    def _deliverable(self, feature: Feature | None) -> Feature | None:
        """Returns the feature, with its type inferred if the declared one is unsupported."""
        if feature is None or feature.kind != "unsupported":
            return feature
        found = self.extras.inferred(feature.key)
        return found if found and found.kind != "unsupported" else feature

    def camera_lag(self) -> dict[str, int]:
        """Validates the dataset's `camera_lag`, and returns it by stored key."""
        cameras = {f.key: f.key for f in self._features.values() if f.is_camera}
        cameras = {n: f.key for n, f in self._features.items() if f.is_camera} | cameras
        for key in self._dataset.camera_lag:
            if key not in cameras:
                raise ConfigError(
                    f"camera_lag lists {key!r}, which is not a stored camera. "
                    + did_you_mean(key, cameras)
                )
        return {cameras[key]: lag for key, lag in self._dataset.camera_lag.items() if lag}

    def bind(self, name: str, stream: StreamConfig, rate: float | None) -> Binding:
        """Binds a stream to its features.

        `rate` is the steps per second that the window counts in. None counts the dataset's rows.
        """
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
            # A window of past actions must not be rounded onto the action that is to be predicted.
            last = -1 if max(stream.window) < 0 else 2**40
            offsets = np.clip(rows, -(2**40), last).astype(np.int64)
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
        names = tuple(n for part in parts for n in self._dimension_names(part))
        return Binding(parts, shape, "float32" if poses else dtype, offsets, poses, names)

    def _dimension_names(self, part: Part) -> DimensionNames:
        """Returns the declared names, or those of GR00T's slices if the former say nothing."""
        if part.feature.kind != "number":
            return ()
        names = declared_names(part.feature)
        if len(names) > 1 and not any(comparable(names)[0]):
            with suppress(DataError):  # A damaged modality.json only costs these names.
                sliced = modality_names(part.feature, self.extras.aliases)
                names = sliced if any(sliced) else names
        return names if part.indices is None else tuple(names[index] for index in part.indices)

    def available_sources(self, stream: StreamConfig, name: str) -> list[str]:
        """Lists the stored keys of those of a stream's default sources that the dataset has."""
        keys = [source.key for source in stream.source] if stream.source else [name]
        found = [self._features[key] for key in keys if key in self._features]
        return [feature.key for feature in found if not self._is_switched_off(feature)]

    def _hint(self, key: str, wants_camera: bool) -> str:
        """Returns a sentence on what a key that the dataset lacks may have meant."""
        if self.extras.has_undeclared_video(key):
            return 'Its videos are stored: declare it in meta/info.json as {"dtype": "video"}.'
        if renamed := self._dataset.rename.get(key):
            return f"It is renamed to {renamed!r}."
        aliases = []
        with suppress(DataError):  # A damaged modality.json matters only if it is used.
            aliases = list(self.extras.aliases)
        if not wants_camera:
            return did_you_mean(key, [*self._features, *aliases, *self.extras.names()])
        cameras = [name for name, feature in self._features.items() if feature.is_camera]
        return did_you_mean(
            key, cameras + [alias for alias in aliases if alias.startswith("video.")]
        )

    def _is_switched_off(self, feature: Feature) -> bool:
        keys = f"{feature.key} {self._dataset.rename.get(feature.key, '')}"
        return feature.is_camera and not self._dataset.tactile and "tactile" in keys.lower()

    def _find(self, source: Source, stream: str, wants_camera: bool) -> Part:
        """Resolves a source: a declared feature, a GR00T alias, an extra or an inferred column."""
        feature, available = self._deliverable(self._features.get(source.key)), None
        may_be_alias = feature is None and source.key.startswith(_MODALITY_PREFIXES)
        if may_be_alias and (alias := self.extras.aliases.get(source.key)):
            feature = self._info.features.get(alias.key) or self.extras.inferred(alias.key)
            available = alias.indices
            if feature is None:
                raise MissingSourceError(
                    f"the stream {stream!r} needs {source.key!r}, which meta/modality.json maps to "
                    f"{alias.key!r}, but meta/info.json has no such feature.",
                    f"{did_you_mean(alias.key, self._info.features)} Correct modality.json, or "
                    "give the stored key as the source.",
                )
        if feature and (self._dataset.annotations == "text" or feature.kind != "number"):
            feature = self.extras.as_text(feature, source.key)
        if feature is None and not wants_camera:
            feature = self.extras.find(source.key)
        feature = feature or self.inferred(source.key)
        if feature is None:
            hint = self._hint(source.key, wants_camera)
            raise MissingSourceError(
                f"the stream {stream!r} needs {source.key!r}, which it does not have.",
                f"{hint} Correct the source, give this dataset a rename or sources entry, or make "
                "the stream optional. `ingest check` suggests the lines.",
            )
        if self._is_switched_off(feature):
            raise MissingSourceError(
                f"the stream {stream!r} needs {feature.key!r}, which tactile: false switches off.",
                "Set tactile: true, remove the stream, or make it optional.",
            )
        if feature.dtype == UNREADABLE_DTYPE:
            fault = feature.declared.get("fault")
            raise DataError(f"{fault} Or leave {feature.key!r} out of sample.streams.")
        if feature.kind == "unsupported":
            raise ConfigError(
                f"{feature.key!r} {_why_undeliverable(feature)}. Remove the stream {stream!r}."
            )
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
    """Raises if the poses overlap, or do not fit in a stream of this shape."""
    free = 0
    for pose in sorted(poses, key=lambda pose: pose.start):
        if len(shape) != 1 or pose.start < free or pose.stop > shape[0]:
            raise ConfigError(
                f"a pose of {name!r} takes the dimensions {pose.start} to {pose.stop - 1}, but the "
                f"stream has the shape {list(shape)}, and poses may not overlap. Correct its start "
                "or its rotation. A source's indices can put position and rotation side by side."
            )
        free = pose.stop


def _why_undeliverable(feature: Feature) -> str:
    if feature.dtype == "language":
        return "has the type 'language' (a source such as language.subtask gives it as text)"
    if feature.kind != "unsupported":
        return "has the name of the task table's text (it can be the source of another stream)"
    problem = f"has the type {feature.dtype!r}, which cannot be delivered"
    if feature.declared["dtype"] in ("image", "video"):
        return f"{problem} (pixels: {{{feature.key}: rgb8}} on this dataset gives its colours)"
    return f"{problem} (binary is never unpickled)" if "binary" in feature.dtype else problem
