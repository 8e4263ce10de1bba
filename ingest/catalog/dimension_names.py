"""Reads the names of a feature's dimensions, in each of the forms that datasets declare them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ingest.config import Source
from ingest.datasets.features import Feature

# Such a name only repeats the index, unless a feature has them out of order.
_GENERIC = re.compile(
    r"((motor|dim|dimension|axis|state|action|obs|observation|feature|value|index|dof)s?_?){0,3}\d*"
    r"|[adsx]_?\d+"
)
_NUMBER = re.compile(r"\d+")


@dataclass(frozen=True)
class Name:
    """A dimension's name. Two are equal if they stand for the same thing."""

    text: str = field(compare=False)  # As declared.
    words: str  # In lower case, with underscores between them.
    # The lowest number among names like this one. Where joints count from 0 in one dataset and
    # from 1 in another, joint_1 is not the same joint in both.
    counts_from: int | None = None
    is_generic: bool = field(default=False, compare=False)  # Such as motor_3.
    is_shuffled: bool = field(default=False, compare=False)  # Generic, and not declared in order.


DimensionNames = tuple[Name | None, ...]


def declared_names(feature: Feature) -> DimensionNames:
    """Returns a name for each entry of the last axis, or None where it has none."""
    width, raw = (feature.shape or (1,))[-1], feature.declared.get("names")
    if len(feature.shape) > 1:  # A flat list then names the axes.
        raw = raw[-1] if isinstance(raw, list) and raw and isinstance(raw[-1], list) else None
    texts = _flatten(raw)
    if len(texts) != width:
        return (None,) * width
    words = [re.sub(r"[\W_]+", "_", text.lower()).strip("_") for text in texts]
    lowest: dict[str, int] = {}
    for word in words:
        if number := _NUMBER.search(word):
            family = _NUMBER.sub("#", word, 1)
            lowest[family] = min(lowest.get(family, int(number[0][:9])), int(number[0][:9]))
    generic = [word for word in words if _GENERIC.fullmatch(word) and _NUMBER.search(word)]
    numbers = [int(digits[:9]) for digits in _NUMBER.findall(" ".join(generic))]
    is_shuffled = len(set(numbers)) == len(numbers) and numbers != sorted(numbers)
    names: list[Name | None] = []
    for text, word in zip(texts, words, strict=True):
        is_generic, first = bool(_GENERIC.fullmatch(word)), lowest.get(_NUMBER.sub("#", word, 1))
        is_meaningless = is_generic and first is None
        names.append(
            None
            if is_meaningless
            else Name(text, word, first, is_generic, is_generic and is_shuffled)
        )
    return tuple(names)


def comparable(*sides: DimensionNames) -> list[DimensionNames]:
    """Replaces generic names with None, unless one side has them out of order."""
    if any(name and name.is_shuffled for side in sides for name in side):
        return list(sides)
    return [tuple(None if name and name.is_generic else name for name in side) for side in sides]


def modality_names(feature: Feature, aliases: Mapping[str, Source]) -> DimensionNames:
    """Names the dimensions after GR00T's slices of the feature, such as left_arm[0]."""
    names: list[Name | None] = [None] * (feature.shape or (1,))[-1]
    for alias, source in aliases.items():
        for number, index in enumerate(source.indices or () if source.key == feature.key else ()):
            if 0 <= index < len(names):
                text = f"{alias.partition('.')[2]}[{number}]"
                names[index] = Name(text, text.lower())
    return tuple(names)


def _flatten(raw: Any) -> list[str]:
    """Flattens [a, b], [[a, b]], {motors: [a, b]} and {a: 0, b: 1}."""
    if isinstance(raw, dict):
        if all(type(index) is int for index in raw.values()):
            return sorted(raw, key=raw.__getitem__)
        groups = {key: _flatten(value) for key, value in raw.items()}
        texts = [text for group in groups.values() for text in group]
        if len(set(texts)) == len(texts):
            return texts
        return [f"{key}.{text}" for key, group in groups.items() for text in group]
    if isinstance(raw, list):
        return [text for value in raw for text in _flatten(value)]
    return [raw if isinstance(raw, str) else ""]
