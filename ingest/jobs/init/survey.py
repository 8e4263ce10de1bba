"""Lists one dataset's candidates for the cameras, the state and the action."""

from dataclasses import dataclass

from ingest.errors import DataError, abridged
from ingest.jobs.check.guesses.cameras import ranked_cameras
from ingest.jobs.check.guesses.vectors import Role
from ingest.jobs.check.missing_streams import Inventory

STATE, ACTIONS = "state", "actions"


@dataclass(frozen=True)
class Survey:
    """What a dataset offers to a policy. Each list has the best candidate first."""

    inventory: Inventory
    scene: list[str]
    wrist: list[str]
    vectors: dict[str, list[list[str]]]  # By stream. A candidate is one or several columns.

    @property
    def name(self) -> str:
        return self.inventory.name


def survey(inventory: Inventory) -> Survey:
    """Reads a few episodes to rank a dataset's features.

    Raises:
        DataError: It has no action, or nothing to predict one from.
    """

    def options(stream: str, role: Role) -> list[list[str]]:
        if given := inventory.entry.sources.get(stream):
            return [[source.key for source in given]]
        return inventory.vector_options(role)

    cameras = inventory.unused("rgb")
    scene, wrist = ranked_cameras(cameras, "scene"), ranked_cameras(cameras, "wrist")
    vectors = {STATE: options(STATE, "state"), ACTIONS: options(ACTIONS, "action")}
    if inventory.is_recording:  # A hand-held gripper, such as UMI's, gets no commands.
        vectors[ACTIONS] = vectors[ACTIONS] or vectors[STATE]
    if not vectors[ACTIONS]:
        raise DataError(f"No readable column is named like an action. {_hint(inventory, ACTIONS)}")
    if not (scene or wrist or vectors[STATE]):
        why = inventory.explain_unreadable("rgb") or _hint(inventory, STATE)
        raise DataError(f"It has no readable colour camera or state to act on. {why}")
    return Survey(inventory, scene, wrist, vectors)


def _hint(inventory: Inventory, stream: str) -> str:
    columns = abridged(inventory.unused("number"), 12) or "none"
    return (
        f"Its columns of numbers: {columns}. To use one, run `ingest init` with "
        f"mixture.datasets.{inventory.number}.sources.{stream}=KEY. "
        f"{inventory.explain_unreadable('number')}"
    ).rstrip()
