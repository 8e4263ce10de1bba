"""Puts the dimensions of like robots in one order, and leaves those of unlike robots as stored."""

from collections.abc import Sequence

from ingest.catalog.dimension_order import BoundDataset, first_conflict
from ingest.jobs.check.mismatches import reorder, with_sources
from ingest.jobs.check.missing_streams import Inventory
from ingest.jobs.init.draft import Draft
from ingest.jobs.init.survey import ACTIONS, STATE


def align_dimensions(draft: Draft, datasets: Sequence[Inventory]) -> None:
    """Adds reordering `sources` to the datasets' fixes, and allows the conflicts that remain.

    Two arms of unlike length may both end in `gripper`. That is no reason to shuffle one's joints.
    """
    for name, stream in (draft.config.sample.streams or {}).items():
        if name not in (STATE, ACTIONS):
            continue
        for family in _families(name, [(d, with_sources(d, {name: stream})) for d in datasets]):
            for dataset, _, _ in reorder({name: stream}, family):
                text = f"The dimensions of {name} are reordered by name, to match the others."
                draft.notify(dataset.name, "sources", text)
        bound = [with_sources(dataset, {name: stream}) for dataset in datasets]
        if conflict := first_conflict({name: stream}, bound):
            place = "streams", name, "allow_name_mismatch"
            draft.config = draft.config.replace({("sample", *place): True})
            reason = f"these are unlike robots, so each keeps its order. {conflict.problem}"
            draft.guess(place, reason, ["order the dimensions with a source's `indices`"])


def _families(
    stream: str, datasets: Sequence[tuple[Inventory, BoundDataset]]
) -> list[list[Inventory]]:
    """Groups the datasets that share over half of the names of the narrower one's dimensions."""
    families: dict[frozenset[str], list[Inventory]] = {}
    for dataset, bound in datasets:
        binding = bound.bindings.get(stream)
        if binding and (names := frozenset(name.words for name in binding.names if name)):
            alike = (n for n in families if 2 * len(n & names) > min(len(n), len(names)))
            families.setdefault(next(alike, names), []).append(dataset)
    return list(families.values())
