"""A dataset's list of episodes as it is stated, before it becomes an `EpisodeTable`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from ingest.arrays import Floats
from ingest.config import limits
from ingest.datasets.episodes import EpisodeTable

TASKS = "tasks"
SOURCE_FILE = "source file"


@dataclass
class Listing:
    """One entry per episode, sorted by episode_index. NaN stands where an entry has no number."""

    columns: dict[str, Floats]
    sources: list[str]  # The table's files, as messages name them.
    task_lists: list[tuple[str, ...]]  # The distinct ones. The column `tasks` indexes them.
    unfinished: list[str]  # The table's files that were passed over.
    # For an episode whose entries disagree, by its index in `columns`: what is wrong.
    conflicts: dict[int, str] = field(default_factory=dict)

    def source_of(self, episode_slot: int) -> str:
        """Returns the name of the file that has an episode's entry."""
        return self.sources[int(self.columns[SOURCE_FILE][episode_slot])]

    def to_table(self) -> EpisodeTable:
        """Returns the episode table. An entry without a usable length is recorded as a fault."""
        stated = self.columns["length"]
        usable = (stated >= 0) & (stated <= limits.FILE_FRAMES)
        faults = {}
        for slot in np.flatnonzero(~usable).tolist():
            found = "no length" if np.isnan(stated[slot]) else f"a length of {stated[slot]:,.0f}"
            faults[slot] = self.conflicts.get(slot) or (
                f"{self.source_of(slot)} gives it {found}; the limit is 0 to "
                f"{limits.FILE_FRAMES:,} frames. Correct the entry."
            )
        length = np.where(usable, stated, 0).astype(np.int64)
        return EpisodeTable(
            index=self.columns["episode_index"].astype(np.int64),
            length=length,
            first_frame=np.cumsum(length) - length,
            task_lists=self.task_lists,
            task_list=self.columns[TASKS].astype(np.int64),
            faults=faults,
            unplaced={},
            unfinished_slots=np.zeros(0, np.int64),
            unfinished_files=self.unfinished,
        )


def from_entries(
    entries: Sequence[Mapping[str, Any]], label: str, wanted: Collection[str] = ()
) -> Listing:
    """Builds a listing from mappings, with those of the `wanted` numbers that any of them has."""
    lists, rows = dict[tuple[str, ...], int](), []
    for entry in entries:
        tasks = lists.setdefault(task_list_of(entry.get(TASKS)), len(lists))
        rows.append((entry["episode_index"], number_or_nan(entry.get("length")), tasks, 0))
    values = np.array(rows, np.float64).reshape(-1, 4).T
    columns = dict(zip(("episode_index", "length", TASKS, SOURCE_FILE), values, strict=True))
    for name in wanted:
        if any(name in entry for entry in entries):
            columns[name] = np.array([number_or_nan(entry.get(name)) for entry in entries])
    return deduplicate(Listing(columns, [label], list(lists), []))


def facts_table(entries: Sequence[Mapping[str, Any]]) -> pa.Table:
    """Returns entries as a table. A column whose values are of unlike types becomes text."""
    columns = {}
    for name in dict.fromkeys(name for entry in entries for name in entry):
        values = [entry.get(name) for entry in entries]
        try:
            columns[name] = pa.array(values)
        except (pa.ArrowException, OverflowError):
            columns[name] = pa.array([None if value is None else str(value) for value in values])
    return pa.table(columns)


def deduplicate(listing: Listing) -> Listing:
    """Sorts a listing, with one entry per episode. One whose entries differ gets no numbers."""
    order = np.argsort(listing.columns["episode_index"], kind="stable")
    columns = {name: values[order] for name, values in listing.columns.items()}
    index = columns["episode_index"]
    _, firsts, counts = np.unique(index, return_index=True, return_counts=True)
    listing.columns = {name: values[firsts] for name, values in columns.items()}
    for episode_slot in np.flatnonzero(counts > 1).tolist():
        entries = slice(firsts[episode_slot], firsts[episode_slot] + counts[episode_slot])
        differing = sorted(
            name
            for name, values in columns.items()
            if name != SOURCE_FILE and len(np.unique(values[entries])) > 1
        )
        if not differing:
            continue
        files = dict.fromkeys(
            listing.sources[int(number)] for number in columns[SOURCE_FILE][entries]
        )
        listing.conflicts[episode_slot] = (
            f"it is listed {counts[episode_slot]} times, in "
            f"{' and '.join(files)}, and the entries differ "
            f"in {', '.join(differing)}. Remove the wrong entry."
        )
        for name in columns.keys() - {"episode_index", TASKS, SOURCE_FILE}:
            listing.columns[name][episode_slot] = np.nan
    return listing


def number_or_nan(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return np.nan


def task_list_of(listed: Any) -> tuple[str, ...]:
    """Returns an entry's distinct tasks, whether it has a list of them or one."""
    listed = listed if isinstance(listed, list) else [listed]
    return tuple(dict.fromkeys(text for text in listed if isinstance(text, str)))
