"""Path templates, which name a dataset's files by camera and by numbers."""

import posixpath
import re
import string
from collections.abc import Mapping
from dataclasses import dataclass

from ingest.arrays import Ints
from ingest.errors import DataError
from ingest.storage.files import Store

_KEY_PLACEHOLDERS = ("video_key", "image_key", "camera_key")
NUMBER_PLACEHOLDERS = ("episode_index", "episode_chunk", "chunk_index", "file_index")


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
                "Make it a path below the dataset's folder."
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


def episode_numbers(index: Ints, chunks_size: int) -> dict[str, Ints]:
    """Returns the numbers of `NUMBER_PLACEHOLDERS` where each episode has a file, as in v2."""
    chunk = index // chunks_size
    return dict(zip(NUMBER_PLACEHOLDERS, (index, chunk, chunk, index), strict=True))
