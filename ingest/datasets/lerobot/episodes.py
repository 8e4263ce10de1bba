"""The episode table of every format version, as one set of arrays.

A faulty entry is noted and not refused here, since its episode may be one that nobody asks for.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from ingest.arrays import Floats, Ints
from ingest.config import limits
from ingest.datasets.lerobot import listing
from ingest.datasets.lerobot.info import Info
from ingest.datasets.lerobot.templates import NUMBER_PLACEHOLDERS, Template, assign_numbers
from ingest.datasets.parquet import is_unfinished
from ingest.errors import DataError
from ingest.storage.files import File, Store

_PLACE_COLUMNS = ("chunk_index", "file_index", "from_timestamp", "to_timestamp")


@dataclass(frozen=True)
class Placement:
    """Where each episode lies among the data files, or among one camera's video files."""

    template: Template
    key: str
    numbers: dict[str, Ints]  # The template's placeholders, per episode.
    faults: dict[int, str]  # By slot: why the table does not say where that episode is.
    # Where the episode would start, and how long its file would be, by the episodes' lengths.
    offset: Ints
    file_length: Ints
    # Seconds in the video file, the end exclusive. None where the table has no such column, and
    # an end is NaN where its entry has none.
    start_s: Floats | None = None
    end_s: Floats | None = None

    def numbers_of(self, episode_slot: int) -> dict[str, int]:
        return {name: int(numbers[episode_slot]) for name, numbers in self.numbers.items()}

    def file(self, episode_slot: int) -> str:
        if episode_slot in self.faults:
            raise DataError(self.faults[episode_slot])
        return self.template.fill(self.key, self.numbers_of(episode_slot))

    def slots_in(self, file: dict[str, int]) -> Ints:
        """The slots of the episodes that the table puts in the file with these numbers."""
        same = np.ones(len(self.offset), bool)
        same[list(self.faults)] = False
        for name, number in file.items():
            same &= self.numbers[name] == number
        return np.flatnonzero(same)


@dataclass(frozen=True)
class EpisodeTable:
    """All of a dataset's episodes, sorted by `index`.

    An episode's *slot* is its index in these arrays. It differs from the episode's own number,
    `index`, where episodes have been deleted: those numbered 0, 2 and 5 have the slots 0, 1 and 2.
    """

    index: Ints
    length: Ints  # 0 for the slots in `faults`.
    first_frame: Ints  # Dataset-wide; stands in for an absent `index` column.
    data: Placement
    videos: dict[str, Placement]
    task_lists: list[tuple[str, ...]]  # The distinct lists of tasks that episodes have.
    task_list: Ints  # Which of those is each episode's.
    faults: dict[int, str]  # By slot: why not even the episode's length is known.
    unfinished_slots: Ints  # The episodes in data files that `skip_unfinished` passed over.
    unfinished_files: list[str]

    def tasks_of(self, episode_slot: int) -> tuple[str, ...]:
        return self.task_lists[self.task_list[episode_slot]]


def read_episodes(
    store: Store,
    info: Info,
    cameras: Collection[str],
    skip_unfinished: bool = False,
    recount: Callable[[EpisodeTable], dict[int, int]] | None = None,
) -> EpisodeTable:
    """Reads the episode table, with the placements of the video features in `cameras` only.

    `recount` gets the table as it is stated, and returns the lengths to use instead, by slot.
    """
    wanted = [
        f"{prefix}/{name}"
        for prefix, (template, _) in _templates(store, info, cameras).items()
        for name in {*_PLACE_COLUMNS, *template.fields}
    ]
    entries = listing.read_listing(store, info, wanted, skip_unfinished)
    skip_unfinished &= not info.is_lance
    table = table_of(entries, store, info, cameras, skip_unfinished)
    if not (recount and (lengths := recount(table))):
        return table
    entries.columns["length"][list(lengths)] = list(lengths.values())
    for key in cameras:
        start_s, end_s = (entries.columns.get(f"videos/{key}/{own}") for own in _PLACE_COLUMNS[2:])
        if start_s is not None and end_s is not None:
            # An end that equals its start was computed from the wrong length.
            for slot in (slot for slot in lengths if end_s[slot] == start_s[slot]):
                end_s[slot] += lengths[slot] / info.fps
    return table_of(entries, store, info, cameras, skip_unfinished)


def _templates(
    store: Store, info: Info, cameras: Collection[str]
) -> dict[str, tuple[Template, str]]:
    """Each kind of file's template and camera, by the prefix of its columns in the table."""
    templates = {"data": (info.data_path, "")}
    for key in cameras:
        if info.video_path is None:
            raise DataError(
                f"{store.label('meta/info.json')} has videos but no video_path. Add it."
            )
        templates[f"videos/{key}"] = info.video_path, key
    return templates


def table_of(
    entries: listing.Listing,
    store: Store,
    info: Info,
    cameras: Collection[str],
    skip_unfinished: bool = False,
) -> EpisodeTable:
    templates = _templates(store, info, cameras)
    index = entries.columns["episode_index"].astype(np.int64)
    length, faults = _lengths(entries)
    placements = {
        prefix: _placement(store, info, entries, length, prefix, template, key)
        for prefix, (template, key) in templates.items()
    }
    data = placements.pop("data")
    cut_files, cut_slots = _unfinished_data(store, data) if skip_unfinished else ([], [])
    return EpisodeTable(
        index=index,
        length=length,
        first_frame=np.cumsum(length) - length,
        data=data,
        videos={placement.key: placement for placement in placements.values()},
        task_lists=entries.task_lists,
        task_list=entries.task_list.astype(np.int64),
        faults=faults,
        unfinished_slots=np.array(cut_slots, np.int64),
        unfinished_files=entries.unfinished + cut_files,
    )


def _lengths(entries: listing.Listing) -> tuple[Ints, dict[int, str]]:
    stated = entries.columns["length"]
    usable = (stated >= 0) & (stated <= limits.FILE_FRAMES)
    faults = {}
    for episode_slot in np.flatnonzero(~usable).tolist():
        found = (
            "no length"
            if np.isnan(stated[episode_slot])
            else f"a length of {stated[episode_slot]:,.0f}"
        )
        faults[episode_slot] = entries.conflicts.get(episode_slot) or (
            f"{entries.source_of(episode_slot)} gives it {found}; the limit is 0 to "
            f"{limits.FILE_FRAMES:,} frames. Correct the entry."
        )
    return np.where(usable, stated, 0).astype(np.int64), faults


def _placement(
    store: Store,
    info: Info,
    entries: listing.Listing,
    length: Ints,
    prefix: str,
    template: Template,
    key: str,
) -> Placement:
    """`prefix` starts the names of the columns that are about these files."""
    index = entries.columns["episode_index"].astype(np.int64)
    known = {"episode_index": index, "episode_chunk": index // info.chunks_size}
    if info.version.startswith("v2") and f"{prefix}/file_index" not in entries.columns:
        known |= {"chunk_index": known["episode_chunk"], "file_index": index}
    for name in {*NUMBER_PLACEHOLDERS, *template.fields} - known.keys():
        if (stated := entries.columns.get(f"{prefix}/{name}")) is not None:
            known[name] = np.where((stated >= 0) & (stated < 2**53), stated, -1).astype(np.int64)
    numbers = assign_numbers(template, key, store, known)

    what, faults = f"video of {key!r}" if key else "data", {}
    start_s = entries.columns.get(f"{prefix}/from_timestamp")
    end_s = entries.columns.get(f"{prefix}/to_timestamp", np.full(len(index), np.nan))
    if start_s is not None:
        usable = (start_s > -1) & (start_s < 1e9) & ~(end_s < start_s) & ~(end_s >= 1e9)
        for episode_slot in np.flatnonzero(~usable).tolist():
            faults[episode_slot] = (
                f"{entries.source_of(episode_slot)} puts its {what} at "
                f"{start_s[episode_slot]} to {end_s[episode_slot]} s. "
                "Correct the entry."
            )
    for values in numbers.values():
        for episode_slot in np.flatnonzero(values < 0).tolist():
            faults[episode_slot] = (
                f"{entries.source_of(episode_slot)} does not say "
                f"which file holds its {what}, as when a "
                "recording ends before that is written. Correct the entry."
            )
    placed_length = length.copy()
    placed_length[list(faults)] = 0
    offset, file_length = _stack_up(list(numbers.values()), start_s, placed_length)
    return Placement(template, key, numbers, faults, offset, file_length, start_s, end_s)


def _stack_up(file_id: list[Ints], start_s: Floats | None, length: Ints) -> tuple[Ints, Ints]:
    """Lays the episodes of each file end to end: each one's offset, and its file's length."""
    order = np.lexsort([np.arange(len(length)) if start_s is None else start_s, *file_id])
    opens_file = np.arange(len(length)) == 0
    for numbers in file_id:
        opens_file[1:] |= np.diff(numbers[order]) != 0
    file = np.cumsum(opens_file) - 1
    before = np.cumsum(length[order]) - length[order]
    offset, file_length = np.empty_like(length), np.empty_like(length)
    offset[order] = before - before[opens_file][file]
    file_length[order] = np.bincount(file, length[order]).astype(np.int64)[file]
    return offset, file_length


def _unfinished_data(store: Store, data: Placement) -> tuple[list[str], list[int]]:
    """The data files that were never closed, and the slots of their episodes."""
    slots_by_file: dict[str, list[int]] = {}
    for episode_slot in data.slots_in({}).tolist():
        slots_by_file.setdefault(data.file(episode_slot), []).append(episode_slot)
    cut = [
        name for name in slots_by_file if store.exists(name) and is_unfinished(File(store, name))
    ]
    return list(map(store.label, cut)), [
        episode_slot for name in cut for episode_slot in slots_by_file[name]
    ]
