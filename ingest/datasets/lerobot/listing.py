"""The episode table as it is stored: usually JSON lines in v2, and parquet files in v3."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from ingest.arrays import Floats
from ingest.config import limits
from ingest.datasets.json_files import UnfinishedFileError, json_entries
from ingest.datasets.lerobot.info import Info
from ingest.datasets.lerobot.meta_tables import FOLDER, LINES, PARQUET, find_table
from ingest.datasets.parquet import ParquetFile, is_unfinished
from ingest.errors import DataError
from ingest.storage.files import File, Store

SKIP_UNFINISHED = {"skip_unfinished_files": True}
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


def read_listing(
    store: Store, info: Info, wanted: Collection[str], skip_unfinished: bool
) -> Listing:
    """Reads the episode table, with those of the `wanted` columns that any of its entries has."""
    names = _files(store, info)
    if names[0].endswith(PARQUET):
        return _from_parquet(store, names, wanted, skip_unfinished)
    label = store.label(names[0])
    entries, is_cut = _json_entries(store, names[0])
    if is_cut and not skip_unfinished:
        raise _unfinished(f"the last line of {label}", len(entries))
    # A v2 dataset that was made from a v3 one may still list its places in the old files.
    listing = from_entries(entries, label, wanted if info.is_v3 else ())
    listing.unfinished = [f"the last line of {label}"] if is_cut else []
    return listing


def _files(store: Store, info: Info) -> list[str]:
    if names := find_table(store, "episodes", FOLDER if info.is_v3 else LINES):
        return names
    if not (info.declares_episodes or store.files_under("data")):
        raise nothing_recorded(store, "total_episodes is 0, and it has no episode table or data")
    usual = "meta/episodes/" if info.is_v3 else "meta/episodes.jsonl"
    raise DataError(
        f"{store.label(usual)}, the episode table, is missing. If this is a partial copy, download "
        "it. If the recorder died before it wrote the table, that has to be rebuilt."
    )


def nothing_recorded(store: Store, evidence: str) -> DataError:
    return DataError(
        f"Nothing is recorded in {store.location}: {evidence}. Record and save an episode, or "
        "remove the dataset from the mixture."
    )


def _json_entries(store: Store, name: str) -> tuple[list[dict[str, Any]], bool]:
    """The whole lines' entries, and whether a line that was cut short follows them."""
    entries = []
    try:
        for entry in json_entries(store, name, "episode_index"):
            entries.append(entry)
    except UnfinishedFileError:
        return entries, True
    return entries, False


def from_entries(
    entries: Sequence[Mapping[str, Any]], label: str, wanted: Collection[str] = ()
) -> Listing:
    lists, rows = dict[tuple[str, ...], int](), []
    for entry in entries:
        tasks = lists.setdefault(_texts(entry.get(_TASKS)), len(lists))
        rows.append((entry["episode_index"], _number(entry.get("length")), tasks, 0))
    values = np.array(rows, np.float64).reshape(-1, 4).T
    columns = dict(zip(("episode_index", "length", _TASKS, _SOURCE), values, strict=True))
    for name in wanted:
        if any(name in entry for entry in entries):
            columns[name] = np.array([_number(entry.get(name)) for entry in entries])
    return _one_each(Listing(columns, [label], list(lists), []))


def read_all_columns(store: Store, info: Info) -> pa.Table:
    """The table with the columns that its writer added, but without the statistics of features."""
    names, entries = _files(store, info), []
    if not names[0].endswith(PARQUET):
        return as_table(_json_entries(store, names[0])[0])
    for name in names:
        if not is_unfinished(stored := File(store, name)):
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


def _from_parquet(
    store: Store, names: list[str], wanted: Collection[str], skip_unfinished: bool
) -> Listing:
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
    ).with_fix(SKIP_UNFINISHED)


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
