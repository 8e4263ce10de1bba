"""Serves one robot tick by tick: its own observations come in, and its own commands go out."""

import logging
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ingest.datasets.features import ID_COLUMNS, STANDARD_COLUMNS
from ingest.datasets.sync import automatic_max_age_s, configured_max_age_s
from ingest.errors import ConfigError, abridged
from ingest.samples.numbers.transforms import Values
from ingest.samples.serving.chunk import ChunkLayout
from ingest.samples.serving.dataset import ServedDataset
from ingest.samples.serving.history import History, in_ticks
from ingest.samples.serving.keys import RobotKeys
from ingest.samples.serving.placeholders import Sample, are_equal
from ingest.samples.serving.robot import Robot
from ingest.samples.serving.streams import as_array
from ingest.samples.serving.synchronizer import Synchronizer

logger = logging.getLogger("ingest")


class Session:
    """One robot's observations since the start of its episode. `Preprocessor.session` makes it.

    Attributes:
        observation_fps: The rate at which it expects observations.
        observation_shapes: The keys that it needs, with the shapes at which they were recorded.
        chunk: The `times`, `fps`, `columns` and `names` of what `actions` returns.
    """

    def __init__(
        self,
        dataset: ServedDataset,
        robot: Robot,
        action: str,
        inputs: Collection[str],
        chunk: ChunkLayout,
        observation_fps: float | None,
        preprocess: Callable[[Sample], Sample],
        postprocess: Callable[[np.ndarray, Sample], np.ndarray],
    ) -> None:
        fps = robot.fps if observation_fps is None else observation_fps
        if not (isinstance(fps, int | float) and 0 < fps < math.inf):
            raise ConfigError(f"observation_fps is {fps!r}. Give a positive rate in Hz.")
        self.observation_fps, self.chunk = fps, chunk
        self._dataset, self._robot, self._action = dataset, robot, dataset.streams[action]
        self._preprocess, self._postprocess = preprocess, postprocess
        streams, self._inputs = dataset.streams, set(inputs)
        needed = self._inputs | {streams[name].config.delta for name in (*inputs, action)}
        self._offsets: dict[str, tuple[int, ...]] = {}
        for name, bound in robot.streams.items():
            rows = bound.offsets or (0,)
            if name in inputs and max(rows) > 0:
                raise ConfigError(
                    f"The model takes {name!r}, whose window reaches into the future, so no robot "
                    "can observe it. Train without that stream, or with a window up to 0."
                )
            # A transform or the hook may read a stream that the model does not.
            if name in needed or (name != action and max(rows) <= 0):
                rows = tuple(min(row, 0) for row in rows)  # A delta uses only the current step.
                self._offsets[name] = in_ticks(name, rows, robot.fps, fps)
        self._needed = [name for name in self._offsets if name in needed]
        self._keys = RobotKeys(robot, {name: streams[name] for name in self._offsets})
        self._history = History(self._offsets, fps)
        self._columns: Sample = {}  # The latest observation's task and indices.
        self._unanswered: Sample = {}  # Its values, until there is a prediction for it.
        self.observation_shapes = self._keys.of(self._needed)
        if lagged := [key for key in robot.camera_lag if key in self.observation_shapes]:
            logger.warning(
                "Warning: training corrected the lag of %s. Serving takes an observation's values "
                "as simultaneous, so correct any lag that the robot still has.",
                abridged(lagged, 4),
            )

    def synchronizer(self) -> Synchronizer:
        """Starts to make observations from stamped messages, with training's limits and joints."""
        robot, setting, limits = self._robot, self._dataset.settings.max_age_s, {}
        for key in (key for key in self.observation_shapes if key not in STANDARD_COLUMNS):
            is_text = robot.features[key].kind == "string"
            limit = configured_max_age_s(setting, key, is_text) or robot.max_age_s.get(key)
            limits[key] = limit or (None if is_text else automatic_max_age_s(1 / robot.fps))
        streams = self._dataset.streams
        required = self._keys.of([n for n in self._needed if not streams[n].config.optional])
        return Synchronizer(limits, robot.names, limits.keys() - required.keys())

    def reset(self) -> None:
        """Forgets all observations, at the start of an episode."""
        self._history.reset()
        self._columns, self._unanswered = {}, {}

    def observe(self, observation: Mapping[str, Any]) -> None:
        """Adds a tick. It needs only the keys of the streams that have a history."""
        values = self._keys.read(observation)
        windows = {name: self._offsets[name] for name in self._needed}
        self._keys.require(observation, [k for k, w in windows.items() if min(w) < max(w) == 0])
        self._append(observation, values)
        self._unanswered = {k: observation.get(k) for k in (*self._keys.of(values), "timestamp")}

    def update(self, values: Mapping[str, Any]) -> None:
        """Adds keys to the latest tick, such as the action that was then sent."""
        self._require_tick()
        if not (steps := self._keys.read(values)):
            raise ConfigError(
                f"No stream is read from {abridged(values, 12) or 'nothing'}. The policy takes "
                f"{abridged(self.observation_shapes, 12)}."
            )
        self._history.update(steps)

    def inputs(
        self, observation: Mapping[str, Any] | None = None, task: str | None = None
    ) -> Sample:
        """Adds a tick if one is given, and returns the model's inputs, without a batch axis.

        `task` applies if the observation has none.
        """
        if observation is not None:
            values = self._keys.read(observation)
            self._keys.require(observation, [k for k in self._needed if 0 in self._offsets[k]])
            if self._was_just_observed(observation, values):
                self._columns |= _standard_columns(observation)
                self._history.update(values)
            else:
                self._append(observation, values)
        self._unanswered = {}
        given = self._streams() | _standard_columns({"task": task}) | self._columns
        sample = self._preprocess(given | {"dataset_index": np.int64(self._dataset.number)})
        streams = self._dataset.streams.items()
        unused = {key for name, s in streams if name not in self._inputs for key in s.keys}
        return {key: value for key, value in sample.items() if key not in unused} | self._masks()

    def actions(self, chunk: ArrayLike) -> np.ndarray:
        """Turns the model's whole chunk for the latest tick into commands, as [steps, width]."""
        array, stream = as_array(chunk), self._action
        if (known := stream.real_shape) is not None:
            padded = (*known[:-1], stream.config.pad_to) if stream.config.pad_to else known
            if array.shape not in [(*stream.time_axis, *step) for step in (known, padded)]:
                raise ConfigError(
                    f"The model's chunk has the shape {list(array.shape)}, but {stream.name!r} had "
                    f"{[*stream.time_axis, *padded]} in training. Return that for each sample."
                )
        actions = self._postprocess(array, self._streams())
        return self.chunk.arrange(actions if stream.time_axis else actions[None])

    def _append(self, observation: Mapping[str, Any], values: Values) -> None:
        columns, clock = _standard_columns(observation), as_array(observation.get("timestamp"))
        is_time = clock.size == 1 and clock.dtype.kind in "iuf"
        self._history.append(values, clock.item() if is_time else None)
        self._columns = columns

    def _was_just_observed(self, observation: Mapping[str, Any], values: Values) -> bool:
        """Returns whether `observe` has just had these very objects, with these contents."""
        last = self._unanswered
        if not last or any(observation.get(key) is not value for key, value in last.items()):
            return False
        stored = {name: self._history.latest(name) for name in values}
        return all(old is None or are_equal(old, values[name]) for name, old in stored.items())

    def _require_tick(self) -> None:
        if not self._history:
            raise ConfigError("Nothing has been observed since the reset. Pass an observation.")

    def _streams(self) -> Sample:
        """Returns the streams of the latest tick, as a dataset stores them."""
        self._require_tick()
        values: Sample = {}
        for name, offsets in self._offsets.items():
            stream = self._dataset.streams[name]
            if window := self._history.window(name):
                steps, is_pad = window
                values[name] = steps if stream.time_axis else steps[0]
                values |= {f"{name}_is_pad": is_pad} if stream.time_axis else {}
            elif name in self._needed and not stream.config.optional:
                remedy = "Pass it in the observation."
                if max(offsets) < 0:
                    remedy = (
                        "Pass it on every tick, to `update` if it is known only afterwards. The "
                        "first observation needs it too, as the value before the episode."
                    )
                raise ConfigError(
                    f"The policy needs {abridged(self._keys.of([name]), 12)}, which was not given. "
                    + remedy
                )
        return values

    def _masks(self) -> Sample:
        """Returns those masks of the predicted stream that depend on the robot alone."""
        stream, masks = self._action, Sample()
        if stream.config.optional:
            masks[f"{stream.name}_mask"] = np.True_
        if stream.config.pad_to and stream.real_shape is not None:
            width = (stream.real_shape or (1,))[-1]
            masks[f"{stream.name}_dim_mask"] = np.arange(stream.config.pad_to) < width
        return masks


def _standard_columns(observation: Mapping[str, Any]) -> Sample:
    """Returns the task and the indices, which the hook, a transform or the model may read."""
    columns = {k: observation[k] for k in ("task", *ID_COLUMNS) if observation.get(k) is not None}
    if not isinstance(columns.get("task", ""), str):
        raise ConfigError(f"The task is a {type(columns['task']).__name__}. Pass it as one string.")
    return columns
