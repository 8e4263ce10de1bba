"""Reads meta/: info.json, and the tables of episodes, tasks and subtasks.

The tables are usually JSON Lines in v2 and parquet in v3, but either form is read in both.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from ingest.config import Pixels, limits
from ingest.datasets.episodes import TASKS, Columns, EpisodeTable, Listing, columns_of, facts_table
from ingest.datasets.info import Info, parse_info, parsing
from ingest.datasets.json_files import UnfinishedFileError, json_entries, parse_json
from ingest.datasets.lerobot.diagnosis import CONVERT_V1, INFO, no_dataset
from ingest.datasets.parquet import ParquetFile
from ingest.datasets.tasks import Texts, canonical_text, common_texts, listed_texts
from ingest.datasets.templates import Template
from ingest.errors import DataError
from ingest.storage.files import File, Store

# What follows a table's name. FOLDER stands for the parquet files below a folder of that name.
LINES, PARQUET, FOLDER = ".jsonl", ".parquet", "/"
_FORMS = (FOLDER, PARQUET, LINES, ".json")


@dataclass(frozen=True)
class LeRobotInfo(Info):
    """A dataset's declaration, with how its files are named and stored."""

    chunks_size: int
    data_path: Template
    video_path: Template | None
    is_lance: bool
    declares_episodes: bool  # False if total_episodes is 0.

    @property
    def is_v3(self) -> bool:
        """Whether the layout is v3's, by the version or else by the path of the data files."""
        by_file = "file_index" in self.data_path.fields
        return self.version.startswith("v3") or (
            by_file and "episode_index" not in self.data_path.fields
        )


def read_info(store: Store, pixels: Mapping[str, Pixels]) -> LeRobotInfo:
    """Reads and validates meta/info.json. `pixels` is the dataset's setting of that name."""
    if not store.exists(INFO):
        raise no_dataset(store)
    raw = parse_json(store, INFO, limits.INFO_BYTES)
    with parsing(store.label(INFO)):
        return LeRobotInfo(
            **vars(parse_info(raw, pixels, _supported_version(raw), INFO)),
            chunks_size=int(raw.get("chunks_size") or 1000),
            data_path=Template.parse(raw["data_path"]),
            video_path=Template.parse(raw["video_path"]) if raw.get("video_path") else None,
            is_lance=raw.get("storage_format") == "lance",
            declares_episodes=raw.get("total_episodes") != 0,
        )


def _supported_version(raw: dict[str, Any]) -> str:
    """Returns the format's version, or raises if it or the storage format cannot be read."""
    version = "v" + str(raw["codebase_version"]).strip().lower().removeprefix("v")
    if not version[1:2].isdigit():
        raise ValueError(f"codebase_version is {raw['codebase_version']!r}, not v2.0, v2.1 or v3.0")
    if version.split(".")[0] not in ("v2", "v3"):
        remedy = CONVERT_V1 if version.startswith("v1") else "Export it as v3.0, or upgrade ingest"
        raise DataError(
            f"codebase_version is {version}, and only v2.0, v2.1 and v3.0 are read. {remedy}."
        )
    if raw.get("storage_format") not in (None, "parquet", "lerobot", "lance"):
        raise DataError(f"{raw['storage_format']} storage is not read. Export it as parquet.")
    return version


def read_listing(
    store: Store, info: LeRobotInfo, wanted: Collection[str], skip_unfinished: bool
) -> Listing:
    """Reads the episode table, with those of the `wanted` columns that any of its entries has."""
    names = _episode_files(store, info)
    if names[0].endswith(PARQUET):
        needed = {"episode_index", "length", TASKS, *wanted}
        files, unfinished = _parquet_entries(store, names, lambda column: column in needed)
    else:
        entries, unfinished = _json_entries(store, names[0])
        # A v2 dataset that was made from a v3 one may still list its places in the old files.
        files = {store.label(names[0]): columns_of(entries, wanted if info.is_v3 else ())}
    whole = sum(len(columns.get("episode_index", ())) for columns in files.values())
    if unfinished and not (skip_unfinished and whole):
        raise _unfinished(unfinished[0], whole)
    return Listing(files, unfinished)


def read_facts(store: Store, info: LeRobotInfo) -> pa.Table:
    """Reads the episode table with the columns that its writer added, less the statistics."""
    names = _episode_files(store, info)
    if not names[0].endswith(PARQUET):
        return facts_table(_json_entries(store, names[0])[0])
    files, _ = _parquet_entries(store, names, lambda column: not column.startswith("stats/"))
    return facts_table([entry for file in files.values() for entry in pa.table(file).to_pylist()])


def _episode_files(store: Store, info: LeRobotInfo) -> list[str]:
    if names := _find_table(store, "episodes", FOLDER if info.is_v3 else LINES):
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


def _json_entries(store: Store, name: str) -> tuple[list[dict[str, Any]], list[str]]:
    """Returns the whole lines' entries, and a label for the last line if that is truncated."""
    entries = []
    try:
        for entry in json_entries(store, name, "episode_index"):
            entries.append(entry)
    except UnfinishedFileError:
        return entries, [f"the last line of {store.label(name)}"]
    return entries, []


def _parquet_entries(
    store: Store, names: list[str], is_wanted: Callable[[str], bool]
) -> tuple[dict[str, Columns], list[str]]:
    """Returns the wanted columns of each whole file by its label, and the other files' labels."""
    files, unfinished = dict[str, Columns](), []
    for name in names:
        try:
            file = ParquetFile(File(store, name))
        except UnfinishedFileError:
            unfinished.append(store.label(name))
            continue
        table = file.read(list(filter(is_wanted, file.columns)), limit=limits.TABLE_BYTES)
        files[store.label(name)] = {column: table[column] for column in table.column_names}
    return files, unfinished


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


def read_task_texts(store: Store, info: LeRobotInfo) -> tuple[str, Texts]:
    """Returns the task table's label, and its texts by task_index."""
    return _read_texts(store, "task", PARQUET if info.is_v3 else LINES)


def read_subtasks(store: Store) -> tuple[str, Texts]:
    """Returns the label and the texts of the table that `subtask_index` points into."""
    return _read_texts(store, "subtask", PARQUET)


def _read_texts(store: Store, what: str, usual_form: str) -> tuple[str, Texts]:
    if not (names := _find_table(store, f"{what}s", usual_form)):
        raise DataError(
            f"{store.label(f'meta/{what}s{usual_form}')} is missing. If this is a partial copy, "
            f"download it. Otherwise write it, with the columns {what}_index and {what}."
        )
    read = _parquet_texts if names[0].endswith(PARQUET) else _json_texts
    texts: Texts = {}
    for number, text in (pair for name in names for pair in read(store, name, what)):
        known = texts.get(number, ())
        if not (known and common_texts(known, [text])):
            texts[number] = (*known, text)
    return store.label(names[0]), texts


def are_lists_informative(texts: Texts, episodes: EpisodeTable) -> bool:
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


def _json_texts(store: Store, name: str, what: str) -> Iterator[tuple[int, str]]:
    for entry in json_entries(store, name, f"{what}_index"):
        if entry.get(what) is not None:
            yield entry[f"{what}_index"], str(entry[what])


def _parquet_texts(store: Store, name: str, what: str) -> Iterator[tuple[int, str]]:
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


def _find_table(store: Store, table: str, usual_form: str) -> list[str]:
    """Returns the names of a table's files: some parquet files, one JSON file, or none."""
    stem = f"meta/{table}"
    is_lines = usual_form == LINES
    for form in dict.fromkeys([usual_form, *(reversed(_FORMS) if is_lines else _FORMS)]):
        if form == FOLDER:
            if names := [name for name in store.files_under(stem) if name.endswith(PARQUET)]:
                return names
        elif store.exists(stem + form):
            return [stem + form]
    starts = f"{stem}.", f"{stem.removesuffix('s')}."
    beside = [f"meta/{entry.base_name}" for entry in store.entries("meta")]
    if others := [n for n in beside if n.lower().startswith(starts)] + store.files_under(stem):
        raise DataError(
            f"{store.label(others[0])} is not in a form or under a name that is read. Store the "
            f"table as {stem}{LINES} or {stem}{PARQUET}."
        )
    if strays := [name for name in (table + LINES, table + PARQUET) if store.exists(name)]:
        raise DataError(f"{store.label(strays[0])} is outside meta/. Move it to meta/{strays[0]}.")
    return []
