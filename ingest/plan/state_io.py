"""Reads and merges saved data states."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from ingest.errors import ConfigError
from ingest.plan.ranges import Ranges
from ingest.plan.state import DataState, LoaderState, SavedState


def read_state(saved: SavedState) -> DataState:
    try:
        given = [saved] if isinstance(saved, Mapping) else saved
        first, *others = (DataState.model_validate(state) for state in given)
    except (ValidationError, AttributeError, TypeError, ValueError) as error:
        version = saved.get("version") if isinstance(saved, Mapping) else None
        if version not in (None, 1):
            raise ConfigError(
                f"The data state has format version {version}, and this release reads version 1. "
                "Upgrade ingest."
            ) from None
        raise ConfigError(
            f"This is not a saved data state. Pass what state_dict() returned. ({error})"
        ) from None
    phase = first.model_copy(update={"done": []})
    if any(other.model_copy(update={"done": []}) != phase for other in others):
        raise ConfigError("These data states are of different runs. Pass one checkpoint's states.")
    return first.with_done(Ranges.union(Ranges(other.done) for other in others))


def merge_states(states: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Joins the ranks' data states.

    Args:
        states: Each rank's `state_dict()` of one checkpoint.

    Returns:
        One small state, which resumes with any number of ranks.

    Raises:
        ConfigError: They are not data states, or are of different runs.
    """
    merged, layout = read_state(states).to_dict(), LoaderState.read(states)
    return merged | {"loader": layout.to_dict()} if layout.world_size else merged
