"""The episode table as it is stored: JSON lines in v2, and parquet files in v3."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from ingest import limits
from ingest.arrays import Floats
from ingest.errors import DataError
from ingest.formats.parquet import ParquetFile, UnfinishedFileError, is_unfinished
from ingest.formats.storage import File, Store

SKIP_UNFINISHED = {"skip_unfinished_files": True}
_V2_TABLE = "meta/episodes.jsonl"
_TASKS = "tasks"
_SOURCE = "source file"


@dataclass
class Listing:
    """One entry per episode, sorted by episode_index. NaN stands where an entry has no number."""

    columns: dict[str, Floats]
    sources: list[str]  # The table's files, as messages name them.
    task_lists: list[tuple[str, ...]]  # The distinct ones. `task_list` says which is an entry's.
    unfinished: list[str]  # The table's files that were passed over.
    # For an episode whose entries disagree, by its index in `columns`: what is wrong.
    conflicts: dict[int, str] = field(default_factory=dict)

    @property
    def task_list(self) -> Floats:
        return self.columns[_TASKS]

    def source_of(self, episode_slot: int) -> str:
        return self.sources[int(self.columns[_SOURCE][episode_slot])]


def read_v2(store: Store, skip_unfinished: bool) -> Listing:
    label = store.label(_V2_TABLE)
    entries, is_cut = _v2_entries(store)
    if is_cut and not skip_unfinished:
        raise _unfinished(f"the last line of {label}", len(entries))
    listing = from_entries(entries, label)
    listing.unfinished = [f"the last line of {label}"] if is_cut else []
    return listing


def _v2_entries(store: Store) -> tuple[list[dict[str, Any]], bool]:
    """The whole lines' entries, and whether a line that was cut short follows them."""
    entries = []
    try:
        for entry in json_lines(store, _V2_TABLE, "episode_index"):
            entries.append(entry)
    except UnfinishedFileError:
        return entries, True
    return entries, False


def from_entries(entries: Iterable[Mapping[str, Any]], label: str) -> Listing:
    lists, rows = dict[tuple[str, ...], int](), []
    for entry in entries:
        tasks = lists.setdefault(_texts(entry.get(_TASKS)), len(lists))
        rows.append((entry["episode_index"], _number(entry.get("length")), tasks, 0))
    values = np.array(rows, np.float64).reshape(-1, 4).T
    columns = dict(zip(("episode_index", "length", _TASKS, _SOURCE), values, strict=True))
    return _one_each(Listing(columns, [label], list(lists), []))


def read_all_columns(store: Store, is_v3: bool) -> pa.Table:
    """The table with the columns that its writer added, but without the statistics of features."""
    if not is_v3:
        return as_table(_v2_entries(store)[0])
    entries = []
    for name in store.files_under("meta/episodes"):
        if name.endswith(".parquet") and not is_unfinished(stored := File(store, name)):
            file = ParquetFile(stored)
            columns = [column for column in file.columns if not column.startswith("stats/")]
            entries += file.read(columns, limit=limits.TABLE_BYTES).to_pylist()
    return as_table(entries)


def as_table(entries: Sequence[Mapping[str, Any]]) -> pa.Table:
    """A column whose values are of unlike types becomes text."""
    columns = {}
    for name in dict.fromkeys(name for entry in entries for name in entry):
        values = [entry.get(name) for entry in entries]
        try:
            columns[name] = pa.array(values)
        except (pa.ArrowException, OverflowError):
            columns[name] = pa.array([None if value is None else str(value) for value in values])
    return pa.table(columns)


def read_v3(store: Store, wanted: Collection[str], skip_unfinished: bool) -> Listing:
    """Has those of the `wanted` columns that any of the table's files has."""
    names = [name for name in store.files_under("meta/episodes") if name.endswith(".parquet")]
    if not names:
        raise DataError(f"{store.label('meta/episodes')} has no parquet files. Restore them.")
    wanted = ["episode_index", "length", *wanted]
    parts, sources, unfinished, lists = [], list[str](), [], dict[tuple[str, ...], int]()
    for name in names:
        try:
            file = ParquetFile(File(store, name))
        except UnfinishedFileError:
            unfinished.append(store.label(name))
            continue
        table = file.read(
            [c for c in (*wanted, _TASKS) if c in file.columns], limit=limits.TABLE_BYTES
        )
        part = {column: _numbers(table[column]) for column in wanted if column in file.columns}
        index = part.get("episode_index", np.array([np.nan]))
        if not (index >= 0).all():
            raise DataError(
                f"{store.label(name)} has an entry without an episode_index. Correct the table."
            )
        listed = table[_TASKS].to_pylist() if _TASKS in file.columns else [None] * len(index)
        part[_TASKS] = np.array([lists.setdefault(_texts(x), len(lists)) for x in listed], float)
        part[_SOURCE] = np.full(len(index), float(len(sources)))
        parts.append(part)
        sources.append(store.label(name))
    if unfinished and not (skip_unfinished and parts):
        raise _unfinished(unfinished[0], sum(len(part[_SOURCE]) for part in parts))
    columns = {
        column: np.concatenate([p.get(column, np.full_like(p[_SOURCE], np.nan)) for p in parts])
        for column in {"length"}.union(*parts)
    }
    return _one_each(Listing(columns, sources, list(lists), unfinished))


def json_lines(store: Store, name: str, number_key: str) -> Iterator[dict[str, Any]]:
    """Each line's object, in which `number_key` is a whole number."""
    lines = store.read(name, limits.TABLE_BYTES).splitlines(keepends=True)
    for number, line in enumerate(lines, 1):
        if not line.strip(b" \t\r\n\xef\xbb\xbf"):
            continue
        try:
            entry = json.loads(line)
            entry[number_key] = int(np.int64(entry[number_key]))
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            damage = File(store, name).damaged("JSON lines", f"line {number}: {reason}")
            is_cut = line.startswith(b"{") and not line.rstrip(b" ").endswith((b"\n", b"\r", b"}"))
            raise (UnfinishedFileError(str(damage)) if is_cut else damage) from None
        yield entry


def _unfinished(what: str, whole: int) -> DataError:
    problem = (
        f"The episode table is truncated: {what} was never finished, as when a recorder dies "
        "before it closes its files. The entries that it held are lost."
    )
    if not whole:
        return DataError(f"{problem} No other entries remain, so the table has to be rebuilt.")
    return DataError(
        f"{problem} Set skip_unfinished_files: true on this dataset to read the {whole} episodes "
        "that are listed whole."
    ).cured_by(SKIP_UNFINISHED)


def _one_each(listing: Listing) -> Listing:
    """Keeps one entry of an episode that is listed twice. If they differ, it keeps no numbers."""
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
            if name != _SOURCE and len(np.unique(values[entries])) > 1
        )
        if not differing:
            continue
        files = dict.fromkeys(listing.sources[int(number)] for number in columns[_SOURCE][entries])
        listing.conflicts[episode_slot] = (
            f"it is listed {counts[episode_slot]} times, in "
            f"{' and '.join(files)}, and the entries differ "
            f"in {', '.join(differing)}. Remove the wrong entry."
        )
        for name in columns.keys() - {"episode_index", _TASKS, _SOURCE}:
            listing.columns[name][episode_slot] = np.nan
    return listing


def _numbers(column: pa.ChunkedArray) -> Floats:
    try:
        return np.array(column.cast(pa.float64()).to_numpy())
    except pa.ArrowException:
        return np.array([_number(value) for value in column.to_pylist()], np.float64)


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return np.nan


def _texts(listed: Any) -> tuple[str, ...]:
    listed = listed if isinstance(listed, list) else [listed]
    return tuple(dict.fromkeys(text for text in listed if isinstance(text, str)))
