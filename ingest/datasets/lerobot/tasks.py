"""Reads the tables of tasks and of subtasks in meta/."""

import re
from collections.abc import Iterator

from ingest.config import limits
from ingest.datasets.episodes import EpisodeTable
from ingest.datasets.json_files import json_entries
from ingest.datasets.lerobot.info import LeRobotInfo
from ingest.datasets.lerobot.meta_tables import LINES, PARQUET, find_table
from ingest.datasets.parquet import ParquetFile
from ingest.datasets.tasks import TaskFrom, TaskTable, canonical_text, common_texts, listed_texts
from ingest.errors import DataError
from ingest.storage.files import File, Store


def read_tasks(
    store: Store, info: LeRobotInfo, episodes: EpisodeTable, task_from: TaskFrom
) -> TaskTable:
    label, texts = read_task_texts(store, info)
    return TaskTable(label, texts, task_from, _are_lists_informative(texts, episodes))


def read_task_texts(store: Store, info: LeRobotInfo) -> tuple[str, dict[int, tuple[str, ...]]]:
    """Returns the task table's label, and its texts by task_index."""
    return _read_texts(store, "task", PARQUET if info.is_v3 else LINES)


def read_subtasks(store: Store) -> tuple[str, dict[int, tuple[str, ...]]]:
    """Returns the label and the texts of the table that `subtask_index` points into."""
    return _read_texts(store, "subtask", PARQUET)


def _read_texts(store: Store, what: str, usual_form: str) -> tuple[str, dict[int, tuple[str, ...]]]:
    if not (names := find_table(store, f"{what}s", usual_form)):
        raise DataError(
            f"{store.label(f'meta/{what}s{usual_form}')} is missing. If this is a partial copy, "
            f"download it. Otherwise write it, with the columns {what}_index and {what}."
        )
    read = _from_parquet if names[0].endswith(PARQUET) else _from_json
    pairs = (pair for name in names for pair in read(store, name, what))
    texts: dict[int, tuple[str, ...]] = {}
    for number, text in pairs:
        known = texts.get(number, ())
        if not (known and common_texts(known, [text])):
            texts[number] = (*known, text)
    return store.label(names[0]), texts


def _are_lists_informative(texts: dict[int, tuple[str, ...]], episodes: EpisodeTable) -> bool:
    """Returns False if the episodes' lists are worded unlike the table, and add nothing to it.

    That covers one text that a converter gave to all episodes, and a task table that was reworded
    later. One episode alone is too little to tell by.
    """
    listed = listed_texts(episodes)
    in_table = [text for listed_as in texts.values() for text in listed_as]
    distinct = {re.sub(r"\d+", "", canonical_text(text)) for text in listed}
    return (
        bool(common_texts(listed, in_table))
        or len(distinct) > len(texts)
        or len(episodes.index) < 2
    )


def _from_json(store: Store, name: str, what: str) -> Iterator[tuple[int, str]]:
    for entry in json_entries(store, name, f"{what}_index"):
        if entry.get(what) is not None:
            yield entry[f"{what}_index"], str(entry[what])


def _from_parquet(store: Store, name: str, what: str) -> Iterator[tuple[int, str]]:
    file, index = ParquetFile(File(store, name)), f"{what}_index"
    columns = [column for column in (what, "__index_level_0__") if column in file.columns]
    table = file.read([*columns, *({index} & file.columns)], limit=limits.TABLE_BYTES)
    numbers = table[index].to_pylist() if index in file.columns else range(table.num_rows)
    for column in columns:
        pairs = zip(numbers, table[column].to_pylist(), strict=True)
        found = [(number, text) for number, text in pairs if isinstance(text, str)]
        if found or not table.num_rows:
            return iter(found)
    raise DataError(f"{store.label(name)} has no {what} text. Add it as a column named {what!r}.")
