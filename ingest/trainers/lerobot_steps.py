"""The processor steps that a checkpoint holds where LeRobot has no step for the job.

Checkpoints name these classes by their import path, so they stay here and keep their arguments.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from lerobot.processor import ObservationProcessorStep, PolicyActionProcessorStep

import ingest
from ingest.trainers.lerobot.robots import Stream


@dataclass
class _ByRobot:
    robots: dict[str, dict[str, dict[str, Any]]]  # A `Stream`'s fields, by robot and policy's key.

    def get_config(self) -> dict[str, Any]:
        return {"robots": self.robots}

    def transform_features(self, features: Any) -> Any:
        return features

    def _streams(self) -> list[dict[str, Stream]]:
        return [{key: Stream(**fields) for key, fields in r.items()} for r in self.robots.values()]

    def _choice_error(self, problem: str) -> ingest.ConfigError:
        return ingest.ConfigError(
            f"{problem} Give make_pre_post_processors one robot's files, as in "
            f"preprocessor_config_filename='policy_preprocessor.{next(iter(self.robots))}.json' "
            f"and postprocessor_config_filename likewise. The robots are {list(self.robots)}."
        )


class RobotInputs(_ByRobot, ObservationProcessorStep):
    """Selects, rescales, pads and resizes as training did, for the robot with matching keys."""

    def observation(self, observation: dict[str, Any]) -> dict[str, Any]:
        matches = [m for r in self._streams() if (m := _match(r, observation)) is not None]
        if not matches:
            raise self._choice_error("The observation has the widths of no robot of the training.")
        best = [match for match in matches if len(match) == max(map(len, matches))]
        if any(match != best[0] for match in best):
            raise self._choice_error(
                "The observation fits several robots, which need unlike steps."
            )
        used = {source for stream in best[0].values() for source, _ in stream.sources}
        others = {key: value for key, value in observation.items() if key not in used}
        return others | {key: stream.apply(observation) for key, stream in best[0].items()}


class RobotActions(_ByRobot, PolicyActionProcessorStep):
    """Undoes the padding, the rescaling and the reordering of the actions."""

    def action(self, action: torch.Tensor) -> torch.Tensor:
        first, *others = self._streams()
        if others:
            raise self._choice_error("The robots of the training take unlike actions.")
        return first["action"].undo(action)


def _match(robot: dict[str, Stream], observation: dict[str, Any]) -> dict[str, Stream] | None:
    """Returns the robot's streams that the observation has, or None if a width does not match."""
    present = {}
    for key, stream in robot.items():
        if all(source in observation for source, _ in stream.sources):
            for (source, _), shape in zip(stream.sources, stream.shapes, strict=True):
                if len(shape) == 1 and observation[source].shape[-1] != shape[0]:
                    return None
            is_camera = len(stream.shapes[0]) == 3  # The resize takes frames of any size.
            present[key] = replace(stream, shapes=[[0, 0, 0]]) if is_camera else stream
    return present
