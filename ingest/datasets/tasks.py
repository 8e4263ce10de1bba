"""An episode's instructions, which a dataset may state twice.

Each row has a task_index, which the task table turns into text, and the episode table lists each
episode's tasks as text. Datasets that were merged or edited by hand often leave the two at odds.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ingest.datasets.episodes import EpisodeTable
from ingest.errors import AmbiguousDataError, DataError

TaskFrom = Literal["task_table", "episode_table"] | None
Texts = dict[int, tuple[str, ...]]  # By task_index. Several, if it is listed with unlike texts.
# What converters write where they have no instruction, such as "", "n/a" or "task_3".
_PLACEHOLDER = re.compile(
    r"[\W\d_]|task|episode|default|dummy|placeholder|unknown|none|null|nan|n/?a|todo|tbd"
)


@dataclass(frozen=True)
class TaskTable:
    """The text of each task_index, and the rule for a mismatch with the episode table."""

    label: str  # Names the table in messages.
    texts: Texts
    task_from: TaskFrom  # The dataset's setting.
    # False if the episodes' lists as a whole say nothing about which task is whose.
    are_lists_informative: bool
    default: str = ""  # What stands in for each placeholder.

    def with_default(self, task: str) -> "TaskTable":
        """Returns the table with `task` in place of each text that is blank or a placeholder."""
        texts = {n: tuple(_without_placeholders(some)) or (task,) for n, some in self.texts.items()}
        return replace(self, texts=texts, default=task)

    def of_episode(self, numbers: Sequence[int], listed: Sequence[str]) -> dict[int, str]:
        """Returns the text of each of an episode's task `numbers`, given its `listed` tasks."""
        return {number: self._text(number, listed, len(numbers) == 1) for number in numbers}

    def numbers_of(self, listed: Sequence[str]) -> list[int]:
        """Returns the task_index of each task in the table that is also `listed`."""
        return [
            n
            for n, texts in self.texts.items()
            if len(self.texts) == 1 or common_texts(texts, listed)
        ]

    def _text(self, number: int, stated: Sequence[str], is_only_task: bool) -> str:
        texts, listed = self.texts.get(number, ()), _without_placeholders(stated)
        agreed = common_texts(texts, listed)
        if self.task_from == "episode_table" and listed:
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
        if len(listed) < len(stated) and _without_placeholders(texts) in ([], [self.default]):
            return texts[0]  # Both say that some rows have no instruction.
        if listed and not agreed and self.are_lists_informative and self.task_from is None:
            raise AmbiguousDataError(
                f"its rows have the task {texts[0]!r} by {self.label}, but the episode table "
                f"lists {_quoted(listed)}. Say which to believe on this dataset: task_from: "
                "task_table, or task_from: episode_table."
            )
        return texts[0]


def listed_texts(episodes: EpisodeTable) -> list[str]:
    """Returns every instruction that some episode lists."""
    return _without_placeholders(
        dict.fromkeys(text for listed in episodes.task_lists for text in listed)
    )


def canonical_text(text: str) -> str:
    """Returns an instruction without differences of case, spacing or a final full stop."""
    return " ".join(text.casefold().split()).rstrip(".")


def common_texts(texts: Iterable[str], others: Iterable[str]) -> list[str]:
    """Returns those of `texts` that `others` has too."""
    plain = set(map(canonical_text, others))
    return [text for text in texts if canonical_text(text) in plain]


def _without_placeholders(listed: Iterable[str]) -> list[str]:
    return [text for text in listed if _PLACEHOLDER.sub("", canonical_text(text))]


def _quoted(texts: Sequence[str]) -> str:
    return " and ".join(map(repr, texts[:4]))
