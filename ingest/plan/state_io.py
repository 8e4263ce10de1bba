"""Reads saved data states, and merges those of several ranks."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import TypeAdapter

from ingest.errors import ConfigError
from ingest.plan import migration
from ingest.plan.ranges import Pairs, Ranges
from ingest.plan.state import VERSION, DataState, LoaderState, SavedState
from ingest.plan.state_packing import unpacked

_PAIRS = TypeAdapter(Pairs)


def read_state(saved: SavedState) -> DataState:
    """Validates one saved state or several ranks', and returns their combined progress."""
    try:
        states = _as_list(saved)
        first, common = _validate(states[0]), _common_part(states[0])
        # Of hundreds of ranks' large states, only what differs from the first is validated.
        others = [
            _with_progress_of(first, state) if _common_part(state) == common else _validate(state)
            for state in states[1:]
        ]
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        version = saved.get("version") if isinstance(saved, Mapping) else None
        if version not in (None, *range(1, VERSION + 1)):
            raise ConfigError(
                f"The data state has format version {version}, and this release reads up to "
                f"version {VERSION}. Upgrade ingest."
            ) from None
        raise ConfigError(
            f"This is not a saved data state. Pass what state_dict() returned. ({error})"
        ) from None
    phase = first.model_copy(update={"done": []})
    if any(other.model_copy(update={"done": []}) != phase for other in others):
        raise ConfigError("These data states are of different runs. Pass one checkpoint's states.")
    return first.with_done(Ranges.union(Ranges(other.done) for other in others))


def read_loader_state(saved: SavedState, batch_size: int) -> LoaderState:
    """Returns what a `Loader` added to a state. One that `Batches` saved gives the defaults."""
    if not (loader := _merge_loader_sections(saved)):
        return LoaderState()
    return LoaderState(
        epoch=loader["epoch"],
        ended=loader["ended"],
        world_size=loader["world_size"],
        ranks=tuple(loader["ranks"]),
        block_size=loader["block_size"],
        last_round=migration.last_round(loader, read_state(saved), batch_size),
        batches_left=loader.get("batches_left"),
        batch_size=loader.get("batch_size"),
    )


def require_all_ranks(saved: SavedState | None) -> None:
    """Raises if a valid state lacks some ranks, whose samples would then come again."""
    loader = None if saved is None else _merge_loader_sections(saved)
    if loader and len(loader["ranks"]) < loader["world_size"]:
        raise ConfigError(
            f"This data state covers only the ranks {loader['ranks']} of {loader['world_size']}, "
            "so the others' samples would come again. Pass a list of all ranks' states, or save "
            "state_dict(all_ranks=True) of ingest.batches. To resume with those repeats, delete "
            "'loader' from the state."
        )


def merge_states(states: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Merges the ranks' data states.

    Args:
        states: Each rank's `state_dict()` of one checkpoint.

    Returns:
        One small state, which resumes with any number of ranks.

    Raises:
        ConfigError: They are not data states, or are of different runs.
    """
    merged, loader = read_state(states).to_dict(), _merge_loader_sections(states)
    return merged | {"loader": loader} if loader else merged


def _validate(saved: Mapping[str, Any]) -> DataState:
    return DataState.model_validate(migration.upgrade_keys(unpacked(saved)))


def _common_part(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a saved state without what each rank has of its own."""
    parts = {**saved.get("packed", {}), "done": None}
    return {
        **saved,
        "done": None,
        "loader": (saved.get("loader") or {}).get("epoch"),
        "packed": parts,
    }


def _with_progress_of(state: DataState, saved: Mapping[str, Any]) -> DataState:
    parts = {key: text for key, text in saved.get("packed", {}).items() if key == "done"}
    done = unpacked({"done": saved.get("done", []), "packed": parts})["done"]
    return state.model_copy(update={"done": _PAIRS.validate_python(done)})


def _as_list(saved: SavedState) -> Sequence[Mapping[str, Any]]:
    return [saved] if isinstance(saved, Mapping) else saved


def _merge_loader_sections(saved: SavedState) -> dict[str, Any] | None:
    sections = [state.get("loader") or {} for state in _as_list(saved)]
    if not sections[0]:
        return None
    ended = all(section.get("ended") for section in sections)
    ranks = sorted({rank for section in sections for rank in section.get("ranks", ())})
    return {**sections[0], "ended": ended, "ranks": ranks}
