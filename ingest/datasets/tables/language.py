"""Derives one text for each frame from the forms in which datasets store language."""

import json
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ingest.arrays import Floats
from ingest.datasets.features import Feature, Kind, scalar
from ingest.datasets.parquet import to_array
from ingest.errors import DataError

PERSISTENT, EVENTS = "language_persistent", "language_events"
# The column of LeRobot's that holds each style of entry.
STYLES = {
    **dict.fromkeys(("subtask", "plan", "memory", "motion", "task_aug"), PERSISTENT),
    **dict.fromkeys(("interjection", "vqa", "trace"), EVENTS),
}
ROLES = "user", "assistant", "system", "tool"
Texts = NDArray[np.object_]


@dataclass(frozen=True)
class TextFeature(Feature):
    """Text that is derived from the stored `column`. This base class gives all of it, as JSON."""

    kind: Kind = "string"
    shape: tuple[int, ...] = ()
    dtype: str = "str"
    declared: dict[str, str] = field(default_factory=lambda: {"dtype": "string"})
    column: str = ""

    def texts(self, column: pa.ChunkedArray, seconds: Floats) -> Texts:
        """Returns each row's text. `seconds` has the rows' timestamps in their episode."""
        return np.array([json.dumps(entries or []) for entries in column.to_pylist()], object)


@dataclass(frozen=True)
class NumberedText(TextFeature):
    """Text that `table` looks up by the column's number. A negative number is no text."""

    table: dict[int, str] = field(default_factory=dict)
    table_label: str = ""

    def texts(self, column: pa.ChunkedArray, seconds: Floats) -> Texts:
        stored = to_array(column, scalar(self.column, "int64"))
        numbers, which = np.unique(stored, return_inverse=True)
        if unknown := [n for n in numbers.tolist() if n >= 0 and n not in self.table]:
            raise DataError(
                f"{self.column!r} has the number {unknown[0]}, for which {self.table_label} has "
                "no text, or several. Give it one there."
            )
        return np.array([self.table.get(n, "") for n in numbers.tolist()], object)[which]


@dataclass(frozen=True)
class StyledText(TextFeature):
    """The text of the entries with one style and role, in a column that lists entries.

    A persistent entry holds from its timestamp until the next one of its style. An event holds for
    its row alone. Entries that hold together each take a line.
    """

    style: str = ""
    role: str | None = None

    def texts(self, column: pa.ChunkedArray, seconds: Floats) -> Texts:
        lists, texts = column.combine_chunks(), np.full(len(column), "", object)
        if pa.types.is_null(lists.type) or (
            hasattr(lists.type, "value_type") and not len(lists.flatten())
        ):
            return texts
        try:
            entries, rows = lists.flatten(), pc.list_parent_indices(lists).to_numpy()
            is_active = _equals(entries, "style", self.style)
            is_active &= pc.struct_field(entries, "content").is_valid().to_numpy(False)
            if self.role:
                is_active &= _equals(entries, "role", self.role)
            if self.column == PERSISTENT:
                since = pc.struct_field(entries, "timestamp").to_numpy(False).astype(np.float32)
                is_active &= since <= seconds.astype(np.float32)[rows]
                latest = np.full(len(texts), -np.inf)
                np.maximum.at(latest, rows[is_active], since[is_active])
                is_active &= since == latest[rows]
            contents = pc.struct_field(entries, "content").filter(pa.array(is_active)).to_pylist()
        except (pa.ArrowException, AttributeError):
            raise DataError(
                f"{self.column!r} is stored as {lists.type}, and not as LeRobot's list of entries "
                "with role, content and style. Write the column again with LeRobot."
            ) from None
        for row, content in zip(rows[is_active].tolist(), contents, strict=True):
            texts[row] = f"{texts[row]}\n{content}" if texts[row] else content
        return texts


def _equals(entries: pa.Array, name: str, wanted: str) -> NDArray[np.bool_]:
    values = pc.struct_field(entries, name).cast(pa.string())
    return np.array(pc.equal(values, wanted).fill_null(False).to_numpy(False))
