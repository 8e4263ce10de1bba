"""Turns one observation, under the robot's stored keys, into one step of each stream."""

import difflib
import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ingest.catalog.stream_layout import StreamLayout
from ingest.catalog.streams import STANDARD_COLUMNS
from ingest.config import StreamConfig
from ingest.errors import ConfigError, abridged
from ingest.samples.numbers.transforms import Values
from ingest.samples.serving.robot import Robot
from ingest.samples.serving.streams import ServedStream, as_array

logger = logging.getLogger("ingest")
_ASPECT_TOLERANCE = 0.02


class RobotKeys:
    """Reads some streams from the robot's keys, as the loader reads them from a dataset's row."""

    def __init__(self, robot: Robot, streams: Mapping[str, ServedStream]) -> None:
        self._robot, self._streams = robot, streams
        self._bindings = {name: robot.binding(name) for name in streams}
        self._known = {*robot.features, *robot.other_keys, *STANDARD_COLUMNS, "timestamp"}
        self._warned: set[str] = set()

    def of(self, streams: Collection[str]) -> dict[str, tuple[int, ...]]:
        """Returns the keys that these streams are read from, each with its recorded shape."""
        shapes = {}
        for name in streams:
            for feature in (part.feature for part in self._bindings[name].parts):
                shapes[feature.key] = feature.shape
                if feature.is_camera:
                    recorded = self._streams[name].correction.turned(self._bindings[name].shape)
                    shapes[feature.key] = (*recorded[1:], recorded[0])
        return shapes

    def read(self, observation: Mapping[str, Any]) -> Values:
        """Returns a copy of each stream whose keys are all given. Cameras are resized."""
        if not isinstance(observation, Mapping):
            raise ConfigError(
                f"An observation cannot be a {type(observation).__name__}. Pass a dict with the "
                f"robot's keys: {abridged(self.of(self._streams), 12)}."
            )
        return {
            name: self._frame(name, observation)
            if stream.is_camera
            else self._row(name, observation)
            for name, stream in self._streams.items()
            if all(observation.get(key) is not None for key in self.of([name]))
        }

    def require(self, observation: Mapping[str, Any], streams: Collection[str]) -> None:
        """Raises if a stream's key is missing. An optional one may be, unless it seems misspelt."""
        unknown = [str(key) for key in observation if key not in self._known]
        for name in streams:
            stream = self._streams[name]
            for key in (key for key in self.of([name]) if observation.get(key) is None):
                meant = self._meant_for(key, stream, unknown, observation)
                if stream.config.optional and (key in observation or not meant):
                    self._warn(f"The observation lacks {key!r}, so {name!r} is blank and masked.")
                    continue
                hint = f" Is that its {meant!r}?" if meant else ""
                blank = f" To do without it, pass {key!r}: None." * stream.config.optional
                raise ConfigError(
                    f"The observation lacks {key!r}.{hint} Pass the keys that the dataset stores: "
                    f"{abridged(self.of(streams), 12)}.{blank}"
                )

    def _meant_for(
        self, key: str, stream: ServedStream, unknown: list[str], observation: Mapping[str, Any]
    ) -> str | None:
        """Returns the unknown key that probably stands for a missing one."""
        names = [k for k in unknown if k == stream.name or k in stream.stored_keys]
        if stream.is_camera:  # Any spare image is suspect, since its name may be quite another.
            unknown = [k for k in unknown if len(getattr(observation.get(k), "shape", ())) >= 2]
        close = difflib.get_close_matches(key, unknown, 1, 0 if stream.is_camera else 0.6)
        return next(iter(names + close), None)

    def _row(self, name: str, observation: Mapping[str, Any]) -> np.ndarray:
        stored = {}
        for key in self.of([name]):
            feature, value = self._robot.features[key], as_array(observation[key])
            # Only the stream says whether floats are rounded to float32.
            dtype = "float64" if feature.dtype == "float32" else feature.dtype
            value = value[0, ...] if (value.shape, feature.shape) == ((1,), ()) else value
            stored[key] = _one_step(key, feature.kind, feature.shape, dtype).validate(value)[None]
        row = self._bindings[name].gather(stored, np.zeros(1, np.int64))[0, ...]
        is_checked = row.dtype.kind == "f" and not self._streams[name].config.allow_nonfinite
        if is_checked and not np.isfinite(row).all():
            raise ConfigError(
                f"The observation's {' or '.join(map(repr, stored))} has a NaN or an infinity, "
                "which training refuses too. Check the sensor."
            )
        return row

    def _frame(self, name: str, observation: Mapping[str, Any]) -> np.ndarray:
        (key,), config = self.of([name]), self._streams[name].config
        layout, image = self._robot.layouts[name], as_array(observation[key])
        if layout.kind == "depth" and image.dtype.kind in "iuf":
            image = (image[None] if image.ndim == 2 else image).astype(np.float32)
        step = _one_step(key, layout.kind, layout.shape, layout.dtype, config)
        correction = self._streams[name].correction
        frame = replace(step, correction=correction).validate(image)
        if config.size and all(layout.shape) and layout.shape[1:] != config.size:
            height, width = correction.turned(layout.shape[1:])
            rows, columns = image.shape[1:] if len(image) == len(frame) else image.shape[:2]
            if abs(columns * height / (rows * width) - 1) > _ASPECT_TOLERANCE:
                self._warn(
                    f"{key!r} is {rows} high and {columns} wide, but was recorded {height} high "
                    f"and {width} wide. The policy was trained on another aspect ratio."
                )
        return frame

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("Warning: %s", message)


def _one_step(
    key: str, kind: str, shape: tuple[int, ...], dtype: str, camera: StreamConfig | None = None
) -> ServedStream:
    """Returns a stream without a window that validates one of the robot's values."""
    config = StreamConfig(size=camera.size, fit=camera.fit) if camera else StreamConfig()
    layout = StreamLayout(sources=(), kind=kind, dtype=dtype, shape=shape, stored_dtype=dtype)
    return ServedStream(key, config, (), frozenset(), layout, shape)
