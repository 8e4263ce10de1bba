"""Fills in the path templates of meta/info.json, from the columns of the episode table."""

import itertools
import posixpath
import re
import string
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ingest.arrays import Ints
from ingest.errors import DataError
from ingest.storage.files import Store

_KEY_PLACEHOLDERS = ("video_key", "image_key", "camera_key")
NUMBER_PLACEHOLDERS = ("episode_index", "episode_chunk", "chunk_index", "file_index")
_MAX_UNKNOWN = 3


@dataclass(frozen=True)
class Template:
    """A path with placeholders, which cannot lead outside its dataset."""

    text: str
    fields: tuple[str, ...]  # The placeholders that stand for numbers.

    @classmethod
    def parse(cls, text: str) -> "Template":
        """Parses a template, and raises `ValueError` for a placeholder that cannot be filled."""
        fields: list[str] = []
        for _, name, spec, conversion in string.Formatter().parse(text):
            if name is None:
                continue
            plain = conversion is None and re.fullmatch(r"(0?\d{1,2})?[ds]?", spec or "")
            if not (plain and name.isidentifier()):
                raise ValueError(
                    f"the path template {text!r} has the placeholder {name!r} in a form that "
                    f"cannot be filled; use {', '.join(NUMBER_PLACEHOLDERS)} or video_key"
                )
            if name not in (*_KEY_PLACEHOLDERS, *fields):
                fields.append(name)
        template = cls(text, tuple(fields))
        template.fill("key", dict.fromkeys(fields, 0))
        return template

    def fill(self, key: str, numbers: Mapping[str, int]) -> str:
        """Returns the path for a camera's `key` and a file's `numbers`."""
        values = {**numbers, **dict.fromkeys(_KEY_PLACEHOLDERS, key)}
        name = posixpath.normpath(self.text.format_map(values).replace("\\", "/"))
        if name.split("/")[0] in ("", "..") or "://" in self.text or "\0" in name:
            raise DataError(
                f"The path template {self.text!r} gives {name!r}, which is outside the dataset. "
                "Make it a path below the dataset's folder in meta/info.json."
            )
        return name

    def pattern(self, key: str) -> re.Pattern[str]:
        """Returns what matches this template's paths, with a group for each of `fields`."""
        marks = self._marks()
        pattern = re.escape(self.fill(key, marks))
        for field, mark in marks.items():
            pattern = pattern.replace(str(mark), f"(?P<{field}>[0-9]{{1,18}})", 1)
            pattern = pattern.replace(str(mark), "[0-9]+")
        return re.compile(pattern)

    def _marks(self) -> dict[str, int]:
        """Returns numbers that no real path holds, to show where each placeholder is."""
        return {field: 10**30 + number for number, field in enumerate(self.fields)}

    def stored_numbers(self, store: Store, key: str) -> set[tuple[int, ...]]:
        """Returns the numbers of each stored file that fits, in the order of `fields`."""
        marks = self._marks()
        marked = self.fill(key, marks)
        fixed = marked[: min(marked.index(str(mark)) for mark in marks.values())]
        matches = map(self.pattern(key).fullmatch, store.files_under(posixpath.dirname(fixed)))
        return {tuple(int(match[field]) for field in self.fields) for match in matches if match}


def assign_numbers(
    template: Template, key: str, store: Store, known: Mapping[str, Ints]
) -> dict[str, Ints]:
    """Returns each placeholder's number for each episode. A negative number is unknown.

    `known` has the numbers that the episode table gives, by name. Where it does not settle what a
    placeholder means, every possible reading is tried against the files that are stored, and
    exactly one has to name only files that exist.
    """
    choices = {field: _meanings(field, template, known) for field in template.fields}
    unsettled = [field for field, meanings in choices.items() if not _are_alike(meanings)]
    if not unsettled:
        return {field: next(iter(meanings.values())) for field, meanings in choices.items()}
    readings: dict[bytes, list[Ints]] = {}
    if len(unsettled) <= _MAX_UNKNOWN:
        stored = template.stored_numbers(store, key)
        for at, field in enumerate(template.fields):
            values = {numbers[at] for numbers in stored}
            if not choices[field] and len(values) == 1:  # All files have this same number.
                choices[field] = {field: np.full_like(known["episode_index"], values.pop())}
        for names in itertools.product(*choices.values()):
            reading = [choices[field][name] for field, name in zip(choices, names, strict=True)]
            files = np.stack(reading, 1)
            named = {tuple(file) for file in files.tolist() if min(file) >= 0}
            if len(set(names)) == len(names) and named and named <= stored:
                readings[files.tobytes()] = reading
    if len(readings) != 1:
        listed = " and ".join(f"{{{field}}}" for field in unsettled)
        raise DataError(
            f"The path template {template.text!r} needs {listed}, and the episode table and the "
            f"stored files leave {'several ways' if readings else 'no way'} to fill that in. In "
            "meta/info.json, make the template name the files as they are stored: by "
            "episode_index as in v2, or by chunk_index and file_index as in v3, whose episode "
            "table has to give those."
        )
    return dict(zip(template.fields, readings.popitem()[1], strict=True))


def _are_alike(meanings: dict[str, Ints]) -> bool:
    return len({numbers.tobytes() for numbers in meanings.values()}) == 1


def _meanings(field: str, template: Template, known: Mapping[str, Ints]) -> dict[str, Ints]:
    """Returns the columns that a placeholder may stand for, by name."""
    if field == "episode_chunk" and "episode_index" not in template.fields:
        names = [field, "chunk_index"]  # This is v2's name for a chunk, in a template of v3.
    elif field in known or field in NUMBER_PLACEHOLDERS:
        names = [field]
    elif "chunk" in field.lower():
        names = ["chunk_index"]
    elif "file" in field.lower():
        names = ["file_index"]
    else:
        names = [
            n for n in ("chunk_index", "file_index", "episode_index") if n not in template.fields
        ]
    return {name: known[name] for name in names if name in known}
