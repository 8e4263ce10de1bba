"""Plans the columns of numbers and text that a prepared dataset holds."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingest.arrays import Ints
from ingest.catalog import DatasetEntry
from ingest.catalog.bindings import Part, common_dtype
from ingest.catalog.dimension_names import Name, declared_names
from ingest.config import Source
from ingest.datasets.features import STANDARD_COLUMNS, Feature
from ingest.datasets.rows import Rows
from ingest.jobs.prepare.names import VECTORS, Names, action_lead, find_vector


@dataclass(frozen=True)
class Column:
    """A stored feature as it is, or entries of several, side by side."""

    parts: tuple[Part, ...]
    lead: int = 0  # Each row has the values of so many rows later, or of the episode's last.

    @property
    def whole(self) -> Feature | None:
        """The feature, if the column is all of one."""
        first, *others = self.parts
        return None if others or first.indices is not None else first.feature

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(part.feature.key for part in self.parts))

    def declaration(self) -> dict[str, Any]:
        """Returns the column's entry in the features of info.json."""
        if feature := self.whole:
            dtype = "string" if feature.kind == "string" else feature.dtype
            shape, names = list(feature.shape or [1]), feature.declared.get("names")
            return {"dtype": dtype, "shape": shape, "names": names}
        found: list[Name | None] = []
        for part in self.parts:
            own = declared_names(part.feature)
            found += own if part.indices is None else [own[index] for index in part.indices]
        shape = [*self.parts[0].shape[:-1], len(found)]
        texts = [name.text if name else f"dim_{dim}" for dim, name in enumerate(found)]
        return {
            "dtype": common_dtype({part.feature.dtype for part in self.parts}),
            "shape": shape,
            "names": texts if any(found) and len(shape) == 1 else None,
        }

    def source_rows(self, length: int) -> Ints:
        """Returns the source's row for each row of an episode."""
        return np.minimum(np.arange(length) + self.lead, length - 1)

    def values(self, rows: Rows) -> NDArray[Any]:
        """Returns an episode's values, at their stored precision."""
        taken = self.source_rows(len(rows.seconds))
        if feature := self.whole:
            return rows.values[feature.key][taken] if self.lead else rows.values[feature.key]
        parts = [part.take(rows.values, taken) for part in self.parts]
        joined = np.concatenate([part[:, None] if part.ndim == 1 else part for part in parts], -1)
        return joined[:, 0] if joined.shape[1:] == (1,) else joined


class Columns:
    """A prepared dataset's columns by key, and where each stream that is no camera finds its own.

    Without `names`, each feature keeps its key. `are_listed` says whether the config lists streams.
    """

    def __init__(self, dataset: DatasetEntry, names: Names | None, are_listed: bool) -> None:
        self.by_key: dict[str, Column] = {}
        self.sources: dict[str, tuple[Source, ...]] = {}
        self._names, self._keys = names, dict[tuple[Any, ...], str]()
        for role, key in VECTORS.items() if names else ():
            if streams := find_vector(role, dataset.bindings, are_listed):
                parts = tuple(part for binding in streams for part in binding.parts)
                self.by_key[key] = Column(parts, action_lead(streams) if role == "action" else 0)
                if not self.by_key[key].lead:  # A stream's own window would add to the lead.
                    self._keys.setdefault(_identity(parts), key)
        for stream, binding in dataset.bindings.items():
            if binding.feature.is_camera:
                continue
            found = self._keys.get(_identity(binding.parts))
            is_new = not found and binding.feature.kind == "number"
            if names and is_new and (found := names.of_stream(stream)):
                self.by_key[found] = Column(binding.parts)
                self._keys[_identity(binding.parts)] = found
            if found:
                # A column of the width 1 is read as a scalar.
                indices = (0,) if binding.shape == (1,) else None
                self.sources[stream] = (Source(key=found, indices=indices),)
            else:
                self.sources[stream] = tuple(
                    Source(key=self._key_of(part.feature), indices=part.indices)
                    for part in binding.parts
                )

    def _key_of(self, feature: Feature) -> str:
        """Returns the key of the column that is all of a feature, which it adds if need be."""
        if feature.key in STANDARD_COLUMNS:
            return feature.key
        column = Column((Part(feature, None),))
        if (identity := _identity(column.parts)) not in self._keys:
            self._keys[identity] = self._names.of_column(feature) if self._names else feature.key
            self.by_key[self._keys[identity]] = column
        return self._keys[identity]


def _identity(parts: tuple[Part, ...]) -> tuple[Any, ...]:
    return tuple((part.feature.key, part.indices) for part in parts)
