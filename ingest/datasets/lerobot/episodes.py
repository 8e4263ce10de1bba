"""Finds each episode's place among the files, in every version of the format.

A faulty entry is recorded and not refused here, since the config may leave its episode out.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import numpy as np

from ingest.arrays import Floats, Ints
from ingest.datasets.episodes import EpisodeTable
from ingest.datasets.lerobot.info import LeRobotInfo
from ingest.datasets.lerobot.listing import read_listing
from ingest.datasets.lerobot.templates import NUMBER_PLACEHOLDERS, Template, assign_numbers
from ingest.datasets.listing import Listing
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
        """Returns the numbers that name an episode's file, by placeholder."""
        return {name: int(numbers[episode_slot]) for name, numbers in self.numbers.items()}

    def file(self, episode_slot: int) -> str:
        """Returns the name of an episode's file, or raises if its entry is faulty."""
        if episode_slot in self.faults:
            raise DataError(self.faults[episode_slot])
        return self.template.fill(self.key, self.numbers_of(episode_slot))

    def slots_in(self, file: dict[str, int]) -> Ints:
        """Returns the slots of the episodes that are in the file with these numbers."""
        same = np.ones(len(self.offset), bool)
        same[list(self.faults)] = False
        for name, number in file.items():
            same &= self.numbers[name] == number
        return np.flatnonzero(same)


@dataclass(frozen=True)
class PlacedEpisodes(EpisodeTable):
    """An episode table with each episode's place in the data files and in the video files."""

    data: Placement
    videos: dict[str, Placement]  # By key, of the cameras that are in use.


def read_episodes(
    store: Store,
    info: LeRobotInfo,
    cameras: Collection[str],
    skip_unfinished: bool = False,
    recount: Callable[[PlacedEpisodes], dict[int, int]] | None = None,
) -> PlacedEpisodes:
    """Reads the episode table, with the placements of the video features in `cameras` only.

    `recount` gets the table as it is stated, and returns the lengths to use instead, by slot.
    """
    wanted = [
        f"{prefix}/{name}"
        for prefix, (template, _) in _templates(store, info, cameras).items()
        for name in {*_PLACE_COLUMNS, *template.fields}
    ]
    entries = read_listing(store, info, wanted, skip_unfinished)
    skip_unfinished &= not info.is_lance
    table = _place_episodes(entries, store, info, cameras, skip_unfinished)
    if not (recount and (lengths := recount(table))):
        return table
    entries.columns["length"][list(lengths)] = list(lengths.values())
    for key in cameras:
        start_s, end_s = (entries.columns.get(f"videos/{key}/{end}") for end in _PLACE_COLUMNS[2:])
        if start_s is not None and end_s is not None:
            # An end that equals its start was computed from the wrong length.
            for slot in (slot for slot in lengths if end_s[slot] == start_s[slot]):
                end_s[slot] += lengths[slot] / info.fps
    return _place_episodes(entries, store, info, cameras, skip_unfinished)


def _templates(
    store: Store, info: LeRobotInfo, cameras: Collection[str]
) -> dict[str, tuple[Template, str]]:
    """Returns each kind of file's template and camera, by the prefix of its table columns."""
    templates = {"data": (info.data_path, "")}
    for key in cameras:
        if info.video_path is None:
            raise DataError(
                f"{store.label('meta/info.json')} has videos but no video_path. Add it."
            )
        templates[f"videos/{key}"] = info.video_path, key
    return templates


def _place_episodes(
    entries: Listing,
    store: Store,
    info: LeRobotInfo,
    cameras: Collection[str],
    skip_unfinished: bool = False,
) -> PlacedEpisodes:
    table = entries.to_table()
    videos = {
        key: _placement(store, info, entries, table.length, prefix, template, key)
        for prefix, (template, key) in _templates(store, info, cameras).items()
    }
    table = replace(table, unplaced={key: list(place.faults) for key, place in videos.items()})
    data = videos.pop("")
    if skip_unfinished:
        names, slots = _unfinished_data(store, data)
        table = replace(table, unfinished_slots=slots, unfinished_files=entries.unfinished + names)
    return PlacedEpisodes(**vars(table), data=data, videos=videos)


def _placement(
    store: Store,
    info: LeRobotInfo,
    entries: Listing,
    length: Ints,
    prefix: str,
    template: Template,
    key: str,
) -> Placement:
    """Places the episodes in one kind of file, whose table columns start with `prefix`."""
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
    offset, file_length = _offsets_in_files(list(numbers.values()), start_s, placed_length)
    return Placement(template, key, numbers, faults, offset, file_length, start_s, end_s)


def _offsets_in_files(
    file_id: list[Ints], start_s: Floats | None, length: Ints
) -> tuple[Ints, Ints]:
    """Lays each file's episodes end to end. Returns each one's offset and its file's length."""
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


def _unfinished_data(store: Store, data: Placement) -> tuple[list[str], Ints]:
    """Returns the data files that were never closed, and the slots of their episodes."""
    slots_by_file: dict[str, list[int]] = {}
    for episode_slot in data.slots_in({}).tolist():
        slots_by_file.setdefault(data.file(episode_slot), []).append(episode_slot)
    cut = [
        name for name in slots_by_file if store.exists(name) and is_unfinished(File(store, name))
    ]
    slots = [slot for name in cut for slot in slots_by_file[name]]
    return list(map(store.label, cut)), np.array(slots, np.int64)
