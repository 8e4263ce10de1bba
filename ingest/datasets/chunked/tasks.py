"""Finds an episode's instructions, in an attribute or an array of one of the usual names."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ingest.arrays import Ints

# By preference.
TASK_NAMES = (
    *("language_instruction", "instruction", "lang", "language_raw", "language"),
    *("task_description", "prompt", "task"),
)


def stated_task(facts: Mapping[str, Any]) -> list[str]:
    """Returns the instruction that an episode's facts give, if any."""
    texts = [facts.get(name) for name in TASK_NAMES]
    return [text for text in texts if isinstance(text, str) and text.strip()][:1]


def distinct(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(texts))


def numbered(texts: Iterable[str]) -> Ints:
    """Returns each text's index into `distinct(texts)`."""
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(text, len(numbers)) for text in texts], np.int64)
