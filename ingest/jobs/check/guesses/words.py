"""Splits the names of features and dimensions into words, in any naming style."""

import re

_WORD = re.compile(r"\d+[dD]\b|\d+|[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z]+")
_SIDES = {"left": "left", "l": "left", "right": "right", "r": "right"}


def words_of(name: str) -> list[str]:
    """Returns lower-case words: `obs/robot0_leftWrist` gives obs, robot, 0, left and wrist."""
    spaced = re.sub(r"(?i)(left|right|wrist|depth)", lambda m: f" {m[0].lower()} ", name)
    return [word.lower() for word in _WORD.findall(spaced.replace("_", " "))]


def side_of(words: list[str]) -> str | None:
    """Returns the first of "left" and "right" that the words name."""
    return next((_SIDES[word] for word in words if word in _SIDES), None)


def vocabulary(text: str) -> frozenset[str]:
    """Returns the words of a text, each with its plural."""
    return frozenset(word + ending for word in text.split() for ending in ("", "s"))
