"""Finds each episode's place among the files, in every version of the format.

A faulty entry is recorded and not refused here, since the config may leave its episode out.
"""

import itertools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from ingest.arrays import Floats, Ints
from ingest.datasets.episodes import EpisodeTable, Listing
from ingest.datasets.lerobot.meta import LeRobotInfo, read_listing
from ingest.datasets.parquet import is_unfinished
from ingest.datasets.templates import NUMBER_PLACEHOLDERS, Template, episode_numbers
from ingest.errors import DataError
from ingest.storage.files import File, Store

_PLACE_COLUMNS = ("chunk_index", "file_index", "from_timestamp", "to_timestamp")
_MAX_UNKNOWN = 3  # No more placeholders than this are guessed from the stored files.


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
    skip_unfinished: bool,
    recount: Callable[[PlacedEpisodes], dict[int, int]],
) -> PlacedEpisodes:
    """Reads the episode table, with the placements of the video features in `cameras` only.

    `recount` gets the table as it is stated, and returns the lengths to use instead, by slot.
    """
    templates = {"": info.data_path}
    if info.video_path:
        templates |= dict.fromkeys(cameras, info.video_path)
    elif cameras:
        raise DataError(f"{store.label('meta/info.json')} has videos but no video_path. Add it.")
    wanted = [
        f"{_prefix(key)}/{name}"
        for key, template in templates.items()
        for name in {*_PLACE_COLUMNS, *template.fields}
    ]
    entries = read_listing(store, info, wanted, skip_unfinished)

    def place() -> PlacedEpisodes:
        table = entries.to_table()
        videos = {
            key: _placement(store, info, entries, table.length, template, key)
            for key, template in templates.items()
        }
        table = replace(table, unplaced={key: list(found.faults) for key, found in videos.items()})
        data = videos.pop("")
        if skip_unfinished and not info.is_lance:
            table = _with_unfinished_data(table, store, data)
        return PlacedEpisodes(**vars(table), data=data, videos=videos)

    if not (lengths := recount(stated := place())):
        return stated
    entries.columns["length"][list(lengths)] = list(lengths.values())
    for key in cameras:
        start_s, end_s = (entries.columns.get(f"videos/{key}/{end}") for end in _PLACE_COLUMNS[2:])
        if start_s is not None and end_s is not None:
            # An end that equals its start was computed from the wrong length.
            for slot in (slot for slot in lengths if end_s[slot] == start_s[slot]):
                end_s[slot] += lengths[slot] / info.fps
    return place()


def _prefix(key: str) -> str:
    """Returns what the table's columns start with, for a camera or, with no key, for the rows."""
    return f"videos/{key}" if key else "data"


def _placement(
    store: Store, info: LeRobotInfo, entries: Listing, length: Ints, template: Template, key: str
) -> Placement:
    """Places the episodes in a camera's files or, with no key, in the data files."""
    prefix, index = _prefix(key), entries.columns["episode_index"].astype(np.int64)
    known = episode_numbers(index, info.chunks_size)
    if not info.version.startswith("v2") or f"{prefix}/file_index" in entries.columns:
        del known["chunk_index"], known["file_index"]
    for name in {*NUMBER_PLACEHOLDERS, *template.fields} - known.keys():
        if (stated := entries.columns.get(f"{prefix}/{name}")) is not None:
            known[name] = np.where((stated >= 0) & (stated < 2**53), stated, -1).astype(np.int64)
    numbers = _assign_numbers(template, key, store, known)

    what, faults = f"video of {key!r}" if key else "data", {}
    start_s = entries.columns.get(f"{prefix}/from_timestamp")
    end_s = entries.columns.get(f"{prefix}/to_timestamp", np.full(len(index), np.nan))
    if start_s is not None:
        usable = (start_s > -1) & (start_s < 1e9) & ~(end_s < start_s) & ~(end_s >= 1e9)
        for slot in np.flatnonzero(~usable).tolist():
            faults[slot] = (
                f"{entries.source_of(slot)} puts its {what} at {start_s[slot]} to {end_s[slot]} s. "
                "Correct the entry."
            )
    for values in numbers.values():
        for slot in np.flatnonzero(values < 0).tolist():
            faults[slot] = (
                f"{entries.source_of(slot)} does not say which file holds its {what}, as when a "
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


def _with_unfinished_data(table: EpisodeTable, store: Store, data: Placement) -> EpisodeTable:
    """Adds the data files that were never closed, and their episodes, to the unfinished ones."""
    names = {slot: data.file(slot) for slot in data.slots_in({}).tolist()}
    stored = filter(store.exists, dict.fromkeys(names.values()))
    cut = {name: store.label(name) for name in stored if is_unfinished(File(store, name))}
    slots = np.array([slot for slot, name in names.items() if name in cut], np.int64)
    labels = [*table.unfinished_files, *cut.values()]
    return replace(table, unfinished_slots=slots, unfinished_files=labels)


def _assign_numbers(
    template: Template, key: str, store: Store, known: Mapping[str, Ints]
) -> dict[str, Ints]:
    """Returns each placeholder's number for each episode. A negative number is unknown.

    `known` has the numbers that the episode table gives, by name. Where it does not settle what a
    placeholder means, every possible reading is tried against the files that are stored, and
    exactly one has to name only files that exist.
    """
    choices = {field: _meanings(field, template, known) for field in template.fields}
    unsettled = [field for field, meanings in choices.items() if not _are_alike(meanings)]
    if not unsettled:
        return {field: next(iter(meanings.values())) for field, meanings in choices.items()}
    readings: dict[bytes, list[Ints]] = {}
    if len(unsettled) <= _MAX_UNKNOWN:
        stored = template.stored_numbers(store, key)
        for at, field in enumerate(template.fields):
            values = {numbers[at] for numbers in stored}
            if not choices[field] and len(values) == 1:  # All files have this same number.
                choices[field] = {field: np.full_like(known["episode_index"], values.pop())}
        for names in itertools.product(*choices.values()):
            reading = [choices[field][name] for field, name in zip(choices, names, strict=True)]
            files = np.stack(reading, 1)
            named = {tuple(file) for file in files.tolist() if min(file) >= 0}
            if len(set(names)) == len(names) and named and named <= stored:
                readings[files.tobytes()] = reading
    if len(readings) != 1:
        listed = " and ".join(f"{{{field}}}" for field in unsettled)
        raise DataError(
            f"The path template {template.text!r} needs {listed}, and the episode table and the "
            f"stored files leave {'several ways' if readings else 'no way'} to fill that in. In "
            "meta/info.json, make the template name the files as they are stored: by "
            "episode_index as in v2, or by chunk_index and file_index as in v3, whose episode "
            "table has to give those."
        )
    return dict(zip(template.fields, readings.popitem()[1], strict=True))


def _are_alike(meanings: dict[str, Ints]) -> bool:
    return len({numbers.tobytes() for numbers in meanings.values()}) == 1


def _meanings(field: str, template: Template, known: Mapping[str, Ints]) -> dict[str, Ints]:
    """Returns the columns that a placeholder may stand for, by name."""
    if field == "episode_chunk" and "episode_index" not in template.fields:
        names = [field, "chunk_index"]  # This is v2's name for a chunk, in a template of v3.
    elif field in known or field in NUMBER_PLACEHOLDERS:
        names = [field]
    elif "chunk" in field.lower():
        names = ["chunk_index"]
    elif "file" in field.lower():
        names = ["file_index"]
    else:
        names = [
            n for n in ("chunk_index", "file_index", "episode_index") if n not in template.fields
        ]
    return {name: known[name] for name in names if name in known}
