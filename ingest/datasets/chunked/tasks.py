"""Finds an episode's instructions, in an attribute or an array of one of the usual names."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ingest.arrays import Ints

# By preference.
TASK_NAMES = (
    *("language_instruction", "instruction", "lang", "language_raw", "language"),
    *("task_description", "prompt", "task"),
)


def stated_tasks(facts: Mapping[str, Any], key: str = "", texts: Sequence[str] = ()) -> list[str]:
    """Returns an episode's instructions: a fact, or the distinct `texts` of its array `key`."""
    for name in TASK_NAMES:
        if name == key and any(text.strip() for text in texts):
            return list(texts)
        if isinstance(text := facts.get(name), str) and text.strip():
            return [text]
    return []


def distinct(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(texts))


def numbered(texts: Iterable[str]) -> Ints:
    """Returns each text's index into `distinct(texts)`."""
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(text, len(numbers)) for text in texts], np.int64)
