"""The rows and columns of the chunks that a robot gets: when each is due, and what it moves."""

from dataclasses import dataclass

import numpy as np

from ingest.errors import ConfigError
from ingest.samples.serving.robot import Robot
from ingest.samples.serving.streams import ServedStream


@dataclass(frozen=True)
class ChunkLayout:
    """How a predicted stream becomes the robot's commands."""

    steps: list[int]  # The window's steps that are not in the past, in order of time.
    times: tuple[float, ...]  # Of those steps, in seconds after the observation.
    fps: float | None  # None if the steps are unevenly spaced.
    order: list[int] | None  # Restores the stored order of the dimensions, if it differs.
    columns: tuple[tuple[str, int], ...]  # Each one's stored key, and its index there.
    names: tuple[str | None, ...]

    @classmethod
    def of(
        cls, robot: Robot, stream: ServedStream, window_fps: float, is_stored: bool
    ) -> "ChunkLayout":
        """`window_fps` is the rate that the config's windows count in.

        Without `is_stored`, the actions stay transformed, and their columns are unknown.
        """
        bound, window = robot.streams[stream.name], stream.config.window or (0,)
        step_of = {offset: at for at, offset in enumerate(window) if offset >= 0}
        if not step_of:
            raise ConfigError(
                f"The window of {stream.name!r} lies wholly in the past, so a robot cannot play it."
            )
        offsets = sorted(step_of)
        steps, gaps = [step_of[offset] for offset in offsets], set(np.diff(offsets).tolist())
        times = tuple((bound.offsets or (0,))[step] / robot.fps for step in steps)
        fps = None if len(gaps) > 1 else window_fps / gaps.pop() if gaps else robot.fps
        if not is_stored:
            return cls(steps, times, fps, None, (), ())
        widths = {p.key: (robot.features[p.key].shape or (1,))[-1] for p in bound.parts}
        columns = [(p.key, at) for p in bound.parts for at in p.indices or range(widths[p.key])]
        stored = [(key, at) for key, width in widths.items() for at in range(width)]
        names, order = bound.names or (None,) * len(columns), None
        if columns != stored and sorted(columns) == sorted(stored):
            place = {column: at for at, column in enumerate(columns)}
            order = [place[column] for column in stored]
            columns, names = stored, tuple(names[at] for at in order)
        return cls(steps, times, fps, order, tuple(columns), names)

    def arrange(self, actions: np.ndarray) -> np.ndarray:
        """Turns [the window's steps, ...] into [steps, ..., columns]."""
        actions = (actions[:, None] if actions.ndim == 1 else actions)[self.steps]
        return np.ascontiguousarray(actions if self.order is None else actions[..., self.order])
