"""Keeps a robot's recent steps, and cuts the windows that training cut from an episode's rows."""

import logging
import statistics
import time
from collections import deque
from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from ingest.errors import ConfigError
from ingest.samples.numbers.transforms import Values

logger = logging.getLogger("ingest")
_TIMED_TICKS = 9
_RATE_TOLERANCE = 1.4


def in_ticks(name: str, rows: tuple[int, ...], fps: float, tick_fps: float) -> tuple[int, ...]:
    """Converts a window from rows at `fps` to the nearest ticks at `tick_fps`.

    Training rounds its windows to rows, so an error of up to half a row is allowed.
    """
    ticks = np.rint(np.array(rows) * tick_fps / fps)
    errors = np.abs(ticks * fps / tick_fps - rows)
    if errors.max() > 0.5 + 1e-6:
        raise ConfigError(
            f"{name!r} needs the observation from {-rows[errors.argmax()] / fps:.3f} s ago, which "
            f"a robot that observes at {tick_fps:g} Hz does not have. Observe at {fps:g} Hz."
        )
    return tuple(ticks.astype(int).tolist())


class History:
    """The last steps of each stream. `offsets` are in ticks, and none is positive."""

    def __init__(self, offsets: Mapping[str, tuple[int, ...]], fps: float) -> None:
        self._offsets, self._fps = offsets, fps
        self._steps: dict[str, deque[np.ndarray | None]] = {
            name: deque(maxlen=1 - min(window)) for name, window in offsets.items()
        }
        self._times: deque[float] = deque(maxlen=_TIMED_TICKS)
        self._checks_rate = any(min(window) for window in offsets.values())

    def __bool__(self) -> bool:
        return bool(self._times)

    def reset(self) -> None:
        self._times.clear()
        for steps in self._steps.values():
            steps.clear()

    def append(self, values: Values, timestamp: float | None) -> None:
        """Adds a tick, which may lack some streams."""
        for name, steps in self._steps.items():
            steps.append(values.get(name))
        self._times.append(time.monotonic() if timestamp is None else timestamp)
        if self._checks_rate and len(self._times) == _TIMED_TICKS:
            self._check_rate(is_robots_clock=timestamp is not None)

    def update(self, values: Values) -> None:
        """Sets some streams of the latest tick."""
        for name, value in values.items():
            self._steps[name][-1] = value

    def latest(self, name: str) -> np.ndarray | None:
        return self._steps[name][-1]

    def window(self, name: str) -> tuple[np.ndarray, np.ndarray] | None:
        """Returns a stream's steps and which of them are padding, or None if one was not given.

        As in training, the first step of the episode stands in for those before it.
        """
        steps = self._steps[name]
        places = np.array(self._offsets[name]) + len(steps) - 1
        found = [step for at in places.clip(0).tolist() if (step := steps[at]) is not None]
        return (np.stack(found), places < 0) if len(found) == len(places) else None

    def _check_rate(self, is_robots_clock: bool) -> None:
        """Warns once if ticks seem to be left out. A replay may well be faster than the robot."""
        ticks = statistics.median(b - a for a, b in pairwise(self._times)) * self._fps
        if ticks > _RATE_TOLERANCE or (is_robots_clock and ticks < 1 / _RATE_TOLERANCE):
            self._checks_rate = False
            logger.warning(
                "Warning: observations come every %.3f s, but the policy's history expects one "
                "every %.3f s. Call `observe` on each tick without a prediction, or set "
                "observation_fps. A simulator can pass its clock as 'timestamp'.",
                *(ticks / self._fps, 1 / self._fps),
            )
