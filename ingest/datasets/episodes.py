"""A dataset's episodes: as its files list them, and then as one set of arrays."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ingest.arrays import Floats, Ints
from ingest.config import DatasetConfig, limits
from ingest.errors import DataError

# One file's entries. All columns but `tasks` should hold numbers.
Columns: TypeAlias = Mapping[str, list[Any] | pa.ChunkedArray]
TASKS = "tasks"
_FILE = "source file"


@dataclass(frozen=True)
class EpisodeTable:
    """All of a dataset's episodes, sorted by `index`.

    An `episode_slot` is an index into these arrays. It differs from the episode's number, `index`,
    where episodes have been deleted: those numbered 0, 2 and 5 have the slots 0, 1 and 2.

    A faulty entry is recorded and not refused here, since the config may leave its episode out.
    """

    index: Ints
    length: Ints  # In rows. 0 for the slots in `faults`.
    first_frame: Ints  # Dataset-wide. It stands in for an absent `index` column.
    task_lists: list[tuple[str, ...]]  # The distinct lists of tasks that episodes have.
    task_list: Ints  # Each episode's index into `task_lists`.
    faults: dict[int, str]  # By slot: why the episode's length is unknown.
    # By a camera's key, or by "" for the rows: the slots for which the metadata names no file.
    unplaced: Mapping[str, Collection[int]]
    unfinished_slots: Ints  # The episodes in the files that `skip_unfinished_files` skipped.
    unfinished_files: list[str]
    # Those of `faults` that `on_error: skip` leaves out, as `exclude_episodes` would.
    skipped_slots: tuple[int, ...] = field(default=(), kw_only=True)
    # Where episodes are numbered by the order of their files: a hash of each one's place. It tells
    # a resumed run that a new file has renumbered them, even if all are equally long.
    identities: Ints | None = field(default=None, kw_only=True)

    def tasks_of(self, episode_slot: int) -> tuple[str, ...]:
        return self.task_lists[self.task_list[episode_slot]]

    def requested(self, config: DatasetConfig) -> NDArray[np.bool_]:
        """Returns whether the dataset's settings include each episode, in either split."""
        is_requested = ~np.isin(self.index, config.exclude_episodes)
        if config.episodes is not None:
            is_requested &= np.isin(self.index, config.episodes)
        is_requested[[*self.unfinished_slots, *self.skipped_slots]] = False
        return is_requested


class Listing:
    """The stated entries, one per episode and sorted. NaN stands where an entry has no number.

    Args:
        files: Each file's entries, by the name that messages give the file.
        unfinished: The names of the files that were skipped.
    """

    def __init__(self, files: Mapping[str, Columns], unfinished: Sequence[str] = ()) -> None:
        self._labels, self._unfinished = list(files), list(unfinished)
        self._task_lists: dict[tuple[str, ...], int] = {}  # The column `tasks` has these numbers.
        self._conflicts: dict[int, str] = {}  # By slot: how an episode's entries disagree.
        parts = [self._parse(number, columns) for number, columns in enumerate(files.values())]
        stated = {
            name: np.concatenate([p.get(name, np.full_like(p[_FILE], np.nan)) for p in parts])
            for name in {"length"}.union(*parts)
        }
        index = stated["episode_index"]
        _, firsts, counts = np.unique(index, return_index=True, return_counts=True)
        self.columns = {name: values[firsts] for name, values in stated.items()}
        order, stops = np.argsort(index, kind="stable"), np.cumsum(counts)
        for slot in np.flatnonzero(counts > 1).tolist():
            rows = order[stops[slot] - counts[slot] : stops[slot]]
            self._compare(slot, {name: values[rows] for name, values in stated.items()})

    def source_of(self, episode_slot: int) -> str:
        """Returns the name of the file that has an episode's entry."""
        return self._labels[int(self.columns[_FILE][episode_slot])]

    def to_table(self) -> EpisodeTable:
        """Returns the episode table. An entry without a usable length is recorded as a fault."""
        stated = self.columns["length"]
        usable = (stated >= 0) & (stated <= limits.FILE_FRAMES)
        faults = {}
        for slot in np.flatnonzero(~usable).tolist():
            found = "no length" if np.isnan(stated[slot]) else f"a length of {stated[slot]:,.0f}"
            faults[slot] = self._conflicts.get(slot) or (
                f"{self.source_of(slot)} gives it {found}; the limit is 0 to "
                f"{limits.FILE_FRAMES:,} frames. Correct the entry."
            )
        length = np.where(usable, stated, 0).astype(np.int64)
        return EpisodeTable(
            index=self.columns["episode_index"].astype(np.int64),
            length=length,
            first_frame=np.cumsum(length) - length,
            task_lists=list(self._task_lists),
            task_list=self.columns[TASKS].astype(np.int64),
            faults=faults,
            unplaced={},
            unfinished_slots=np.zeros(0, np.int64),
            unfinished_files=self._unfinished,
        )

    def _parse(self, number: int, columns: Columns) -> dict[str, Floats]:
        """Converts the entries of the file with this `number` to numbers."""
        part = {name: _numbers(values) for name, values in columns.items() if name != TASKS}
        index = part.get("episode_index")
        if index is None or not (index >= 0).all():
            raise DataError(
                f"{self._labels[number]} has an entry without an episode_index of 0 or more. "
                "Correct the table."
            )
        listed, known = columns.get(TASKS, [None] * len(index)), self._task_lists
        lists = map(_task_list, listed if isinstance(listed, list) else listed.to_pylist())
        part[TASKS] = np.array([known.setdefault(tasks, len(known)) for tasks in lists], float)
        return part | {_FILE: np.full(len(index), float(number))}

    def _compare(self, episode_slot: int, entries: dict[str, Floats]) -> None:
        """Records a conflict, and forgets an episode's numbers, if its several entries differ."""
        files = [self._labels[int(number)] for number in entries.pop(_FILE)]
        if differing := sorted(name for name in entries if len(np.unique(entries[name])) > 1):
            self._conflicts[episode_slot] = (
                f"it is listed {len(files)} times, in {' and '.join(dict.fromkeys(files))}, and "
                f"the entries differ in {', '.join(differing)}. Remove the wrong entry."
            )
            for name in entries.keys() - {"episode_index", TASKS}:
                self.columns[name][episode_slot] = np.nan


def columns_of(entries: Sequence[Mapping[str, Any]], wanted: Collection[str] = ()) -> Columns:
    """Returns the columns that every listing has, and those `wanted` that some entry has."""
    found = [name for name in wanted if any(name in entry for entry in entries)]
    names = "episode_index", "length", TASKS, *found
    return {name: [entry.get(name) for entry in entries] for name in names}


def as_written(values: NDArray[Any]) -> NDArray[Any]:
    """Widens short floats by their decimal digits, so that a fact of 0.7 is not 0.699999988."""
    is_short = values.dtype.kind == "f" and values.itemsize < 8
    return values.astype(str).astype(np.float64) if is_short else values


def facts_table(entries: Sequence[Mapping[str, Any]]) -> pa.Table:
    """Returns entries as a table. A column whose values are of unlike types becomes text."""
    columns = {}
    for name in dict.fromkeys(name for entry in entries for name in entry):
        values = [entry.get(name) for entry in entries]
        if bool in map(type, values) and all(value in (None, 0, 1) for value in values):
            values = [None if value is None else bool(value) for value in values]  # True, or 1.
        try:
            columns[name] = pa.array(values)
        except (pa.ArrowException, OverflowError):
            columns[name] = pa.array([None if value is None else str(value) for value in values])
    return pa.table(columns)


def _numbers(column: list[Any] | pa.ChunkedArray) -> Floats:
    """Converts a column to floats, with NaN for what is no number."""
    if isinstance(column, pa.ChunkedArray):
        with suppress(pa.ArrowException):
            return np.array(column.cast(pa.float64()).to_numpy())
        column = column.to_pylist()
    return np.array([_number_or_nan(value) for value in column], np.float64)


def _number_or_nan(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return np.nan


def _task_list(listed: Any) -> tuple[str, ...]:
    """Returns an entry's distinct tasks, whether it has a list of them or one."""
    listed = listed if isinstance(listed, list) else [listed]
    return tuple(dict.fromkeys(text for text in listed if isinstance(text, str)))
