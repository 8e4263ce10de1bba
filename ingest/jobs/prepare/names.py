"""Chooses the keys under which a raw format's features are stored in LeRobot's.

LeRobot refuses a `/` in a key, and its policies find their inputs and their target by name:

    observations/images/top, /top/image_raw    observation.images.top
    obs/joint_pos + obs/gripper_qpos           observation.state
    actions                                    action
    observations/qvel                          observation.qvel
    observation/instruction                    instruction (text is no input of a policy)
"""

import re
from collections.abc import Mapping

from ingest.catalog.bindings import Binding
from ingest.datasets.features import STANDARD_COLUMNS, Feature
from ingest.jobs.check.guesses.vectors import Role, rank_vectors, whole_role

VECTORS: dict[Role, str] = {"state": "observation.state", "action": "action"}
_CAMERAS = "observation.images."
# LeRobot or the loader gives these a meaning of their own.
_RESERVED = *STANDARD_COLUMNS, *VECTORS.values(), "task", "language_persistent", "language_events"
_OBSERVATION = "obs", "observation", "observations"
_CAMERA_FILLERS = re.compile(r"obs|observations?|images?|image_\D*|colou?r|rgb|compressed|h26[45]")
_LEROBOT_KEY = re.compile(r"(observation|action|next)\.[\w.-]{1,100}", re.ASCII)
_MAX_LENGTH = 60  # A camera's key names a folder, of at most 255 bytes.


class Names:
    """Hands out keys, each once."""

    def __init__(self) -> None:
        self._taken = set(_RESERVED)

    def of_stream(self, name: str) -> str | None:
        """Returns a stream's name as a key, if the user has named it in LeRobot's way."""
        return self._unique(name) if _LEROBOT_KEY.fullmatch(name) else None

    def of_camera(self, name: str) -> str:
        """Returns a key for the camera of the stream `name`."""
        if name.startswith("observation.image") and (key := self.of_stream(name)):
            return key
        steps = _steps(name.removeprefix(_CAMERAS))
        telling = [step for step in steps if not _CAMERA_FILLERS.fullmatch(step)] or steps[-1:]
        telling = [step for step in telling if step not in ("camera", "cameras")] or telling
        return self._unique(_CAMERAS + "_".join(telling)[-_MAX_LENGTH:])

    def of_column(self, feature: Feature) -> str:
        """Returns a key for numbers or text. LeRobot normalises all that starts `observation`."""
        steps = _steps(feature.key)
        if steps[0] in _OBSERVATION and steps[1:]:
            steps = ["observation"] * (feature.dtype == "float32") + steps[1:]
        steps[0] += "_" * (steps[0] == "stale")  # Such columns mark stale rows.
        return self._unique(".".join(steps))

    def _unique(self, wanted: str) -> str:
        key, copies = wanted, 1
        while key in self._taken:
            copies += 1
            key = f"{wanted}_{copies}"
        self._taken.add(key)
        return key


def find_vector(role: Role, bindings: Mapping[str, Binding], are_listed: bool) -> list[Binding]:
    """Returns the streams that make up the state or the action, or none if none is named like it.

    A stream that the user has listed under such a name decides. Otherwise it is `init`'s guess.
    """
    streams = {name: b for name, b in bindings.items() if b.feature.kind == "number"}
    named = [name for name in streams if are_listed and whole_role(name) == role]
    if name := next((n for n in (VECTORS[role], *named) if n in streams), None):
        return [streams[name]]
    by_key = {b.feature.key: b for b in streams.values()}
    for columns in (streams, by_key):
        if options := rank_vectors(role, columns):
            return [columns[key] for key in options[0]]
    return []


def action_lead(streams: list[Binding]) -> int:
    """Returns how many rows ahead an action lies, if it is made of states that follow its row."""
    if rank_vectors("action", {part.feature.key: b for b in streams for part in b.parts}):
        return 0
    return max(0, min(0 if b.offsets is None else int(b.offsets.min()) for b in streams))


def _steps(key: str) -> list[str]:
    """Splits a key at its slashes and dots, and replaces the characters that a path may mind."""
    return [re.sub(r"[^\w-]", "_", step) for step in re.split(r"[/.]", key) if step] or ["_"]
