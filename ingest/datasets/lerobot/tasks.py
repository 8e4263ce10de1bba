"""An episode's instructions, which a dataset states twice.

Each row has a task_index, which the task table turns into text, and the episode table lists each
episode's tasks as text. Datasets that were merged or edited by hand often leave the two at odds.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from ingest.config import limits
from ingest.datasets.json_files import json_entries
from ingest.datasets.lerobot.episodes import EpisodeTable
from ingest.datasets.lerobot.info import Info
from ingest.datasets.lerobot.meta_tables import LINES, PARQUET, find_table
from ingest.datasets.parquet import ParquetFile
from ingest.errors import AmbiguousDataError, DataError
from ingest.storage.files import File, Store

Belief = Literal["task_table", "episode_table"] | None
# What converters write where they have no instruction, such as "", "n/a" or "task_3".
_FILLER = re.compile(
    r"[\W\d_]|task|episode|default|dummy|placeholder|unknown|none|null|nan|n/?a|todo|tbd"
)


@dataclass(frozen=True)
class TaskTable:
    label: str
    texts: dict[int, tuple[str, ...]]  # By task_index. Several, if it is listed with unlike texts.
    believe: Belief
    # False if the episodes' lists as a whole say nothing about which task is whose.
    lists_count: bool

    def of_episode(self, numbers: Sequence[int], listed: Sequence[str]) -> dict[int, str]:
        """The text of each of an episode's task `numbers`, given the episode's own list."""
        listed = _real(listed)
        return {number: self._text(number, listed, len(numbers) == 1) for number in numbers}

    def numbers_of(self, listed: Sequence[str]) -> list[int]:
        """The task_index of each task in the table that the episode's list also has."""
        return [
            n for n, texts in self.texts.items() if len(self.texts) == 1 or _shared(texts, listed)
        ]

    def _text(self, number: int, listed: list[str], is_only_task: bool) -> str:
        texts = self.texts.get(number, ())
        agreed = _shared(texts, listed)
        if self.believe == "episode_table" and listed:
            if len(agreed) == 1 or (is_only_task and len(listed) == 1):
                return (agreed or listed)[0]
            raise DataError(
                f"the episode table lists its tasks as {_quoted(listed)}, which does not say which "
                f"of them has the task_index {number}. Correct {self.label}."
            )
        if not texts:
            raise DataError(f"task_index {number} is not in the task table. Add its text there.")
        if len(texts) > 1:
            problem = f"{self.label} gives its task_index {number} to {_quoted(texts)}."
            if len(agreed) != 1:
                raise DataError(f"{problem} Give each text a number of its own.")
            raise DataError(
                f"{problem} Set task_from: episode_table on this dataset to believe the episode "
                f"table, which says {agreed[0]!r}."
            ).with_fix({"task_from": "episode_table"})
        if listed and not agreed and self.lists_count and self.believe is None:
            raise AmbiguousDataError(
                f"its rows have the task {texts[0]!r} by {self.label}, but the episode table "
                f"lists {_quoted(listed)}. Say which to believe on this dataset: task_from: "
                "task_table, or task_from: episode_table."
            )
        return texts[0]


def read_tasks(store: Store, info: Info, episodes: EpisodeTable, believe: Belief) -> TaskTable:
    label, texts = read_task_texts(store, info)
    return TaskTable(label, texts, believe, _lists_count(texts, episodes))


def read_task_texts(store: Store, info: Info) -> tuple[str, dict[int, tuple[str, ...]]]:
    """The task table's label, and its texts by task_index."""
    return _read_texts(store, "task", PARQUET if info.is_v3 else LINES)


def read_subtasks(store: Store) -> tuple[str, dict[int, tuple[str, ...]]]:
    """The same of the table that `subtask_index` points into."""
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
        if not (known and _shared(known, [text])):
            texts[number] = (*known, text)
    return store.label(names[0]), texts


def listed_texts(episodes: EpisodeTable) -> list[str]:
    """Every instruction that some episode lists."""
    return _real(dict.fromkeys(text for listed in episodes.task_lists for text in listed))


def _lists_count(texts: dict[int, tuple[str, ...]], episodes: EpisodeTable) -> bool:
    """The lists are placeholders if they are in other words than the table, and know no more.

    That covers one text that a converter gave to all episodes, and a task table that was
    reworded later. One episode alone is too little to tell by.
    """
    listed = listed_texts(episodes)
    in_table = [text for own in texts.values() for text in own]
    distinct = {re.sub(r"\d+", "", _plain(text)) for text in listed}
    return bool(_shared(listed, in_table)) or len(distinct) > len(texts) or len(episodes.index) < 2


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


def _plain(text: str) -> str:
    """Case, spacing and a final full stop do not make another instruction."""
    return " ".join(text.casefold().split()).rstrip(".")


def _shared(texts: Iterable[str], others: Iterable[str]) -> list[str]:
    """Those of `texts` that `others` has too."""
    plain = set(map(_plain, others))
    return [text for text in texts if _plain(text) in plain]


def _real(listed: Iterable[str]) -> list[str]:
    return [text for text in listed if _FILLER.sub("", _plain(text))]


def _quoted(texts: Sequence[str]) -> str:
    return " and ".join(map(repr, texts[:4]))
