"""Reads the episode table's files: usually JSON lines in v2, and parquet files in v3."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa

from ingest.arrays import Floats
from ingest.config import limits
from ingest.datasets.json_files import UnfinishedFileError, json_entries
from ingest.datasets.lerobot.info import LeRobotInfo
from ingest.datasets.lerobot.meta_tables import FOLDER, LINES, PARQUET, find_table
from ingest.datasets.listing import (
    SOURCE_FILE,
    TASKS,
    Listing,
    deduplicate,
    facts_table,
    from_entries,
    number_or_nan,
    task_list_of,
)
from ingest.datasets.parquet import ParquetFile, is_unfinished
from ingest.errors import DataError
from ingest.storage.files import File, Store


def read_listing(
    store: Store, info: LeRobotInfo, wanted: Collection[str], skip_unfinished: bool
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


def _files(store: Store, info: LeRobotInfo) -> list[str]:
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
    """Returns the error for a dataset without frames."""
    return DataError(
        f"Nothing is recorded in {store.location}: {evidence}. Record and save an episode, or "
        "remove the dataset from the mixture."
    )


def _json_entries(store: Store, name: str) -> tuple[list[dict[str, Any]], bool]:
    """Returns the whole lines' entries, and whether a truncated line follows them."""
    entries = []
    try:
        for entry in json_entries(store, name, "episode_index"):
            entries.append(entry)
    except UnfinishedFileError:
        return entries, True
    return entries, False


def read_all_columns(store: Store, info: LeRobotInfo) -> pa.Table:
    """Reads the table with the columns that its writer added, less the features' statistics."""
    names, entries = _files(store, info), []
    if not names[0].endswith(PARQUET):
        return facts_table(_json_entries(store, names[0])[0])
    for name in names:
        if not is_unfinished(stored := File(store, name)):
            file = ParquetFile(stored)
            columns = [column for column in file.columns if not column.startswith("stats/")]
            entries += file.read(columns, limit=limits.TABLE_BYTES).to_pylist()
    return facts_table(entries)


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
            [c for c in (*wanted, TASKS) if c in file.columns], limit=limits.TABLE_BYTES
        )
        part = {column: _numbers(table[column]) for column in wanted if column in file.columns}
        index = part.get("episode_index", np.array([np.nan]))
        if not (index >= 0).all():
            raise DataError(
                f"{store.label(name)} has an entry without an episode_index. Correct the table."
            )
        listed = table[TASKS].to_pylist() if TASKS in file.columns else [None] * len(index)
        part[TASKS] = np.array(
            [lists.setdefault(task_list_of(x), len(lists)) for x in listed], float
        )
        part[SOURCE_FILE] = np.full(len(index), float(len(sources)))
        parts.append(part)
        sources.append(store.label(name))
    if unfinished and not (skip_unfinished and parts):
        raise _unfinished(unfinished[0], sum(len(part[SOURCE_FILE]) for part in parts))
    columns = {
        column: np.concatenate([p.get(column, np.full_like(p[SOURCE_FILE], np.nan)) for p in parts])
        for column in {"length"}.union(*parts)
    }
    return deduplicate(Listing(columns, sources, list(lists), unfinished))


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
    ).with_fix({"skip_unfinished_files": True})


def _numbers(column: pa.ChunkedArray) -> Floats:
    try:
        return np.array(column.cast(pa.float64()).to_numpy())
    except pa.ArrowException:
        return np.array([number_or_nan(value) for value in column.to_pylist()], np.float64)
