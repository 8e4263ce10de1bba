"""Infers features from a few episodes' stored data, where the declaration does not settle them."""

import copy
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ingest.datasets.features import STANDARD_COLUMNS, Feature, parse_feature, puts_width_first
from ingest.datasets.file_cache import FileCache
from ingest.datasets.info import Info
from ingest.datasets.parquet import nesting_levels
from ingest.datasets.source import DatasetSource
from ingest.errors import DataError


class StoredData:
    """Inspects a dataset's first, middle and last episode, lazily.

    It skips what is damaged. That is reported when the episode is read for its samples.
    """

    def __init__(self, source: DatasetSource, files: FileCache) -> None:
        self._source, self._files = source, files

    @cached_property
    def columns(self) -> list[str]:
        """The names of the stored columns. Empty if no episode can be read."""
        found: set[str] = set()
        for source, slot in self._episodes:
            with suppress(DataError):
                found.update(source.columns(self._files, slot)[1])
        return sorted(found)

    def feature(self, key: str) -> Feature | None:
        """Returns the feature that a column amounts to, or None if there is no such column."""
        if (column := self._first_column(key)) is None:
            return None
        feature = parse_feature(key, declared := _declaration(column))
        if feature.is_camera and (size := self.picture_size(feature)):
            feature = parse_feature(key, declared | {"shape": [*size, 3]})
        return replace(feature, declared_in=self._source.info.declared_in)

    def picture_size(self, camera: Feature) -> tuple[int, int] | None:
        """Returns the height and width of a camera's first picture that decodes."""
        for source, slot in self._sampled([camera]) if camera.is_video else self._episodes:
            with suppress(DataError):
                if size := source.picture_size(self._files, slot, camera):
                    return size
        return None

    @cached_property
    def _episodes(self) -> list[tuple[DatasetSource, int]]:
        return self._sampled([])

    def _sampled(self, videos: list[Feature]) -> list[tuple[DatasetSource, int]]:
        """Returns the episodes to inspect, each with a source that has read its metadata."""
        source = copy.copy(self._source)  # The original's metadata depends on the cameras in use.
        try:
            source.read_metadata(videos)
        except DataError:
            return []
        episodes = source.episodes
        slots = np.flatnonzero((episodes.length > 0) & episodes.requested(source.config)).tolist()
        chosen = {*slots[:1], *slots[len(slots) // 2 :][:1], *slots[-1:]}
        return [(source, slot) for slot in sorted(chosen)]

    def _first_column(self, key: str) -> pa.ChunkedArray | None:
        """Returns the column in the first episode that has it."""
        for source, slot in self._episodes:
            with suppress(DataError):
                stored = source.columns(self._files, slot)[1]
                if key in stored:
                    wanted = [name for name in {key, "episode_index"} if name in stored]
                    if len(column := source.rows(self._files, slot, wanted)[key]):
                        return column
        return None


def with_stored_shapes(source: DatasetSource, files: FileCache) -> Info:
    """Returns the source's info, with stored shapes in place of doubtful declared ones.

    Reads nothing unless a feature has no shape, or `names` that put the width first. Those are
    often mere labels on a shape that has the height first.
    """
    features, stored = dict(source.info.features), StoredData(source, files)
    for feature in [f for f in features.values() if _is_in_doubt(f, source)]:
        dtype = f"{feature.declared['dtype']} without a shape"
        unusable = replace(feature, kind="unsupported", dtype=dtype)
        if feature.is_camera:
            size, declared = stored.picture_size(feature), feature.shape[1:]
            if size and (size == declared[::-1] or not all(declared)):
                features[feature.key] = replace(feature, shape=(feature.shape[0], *size))
            elif not all(declared):
                features[feature.key] = unusable
        elif stored.columns:
            found = stored.feature(feature.key)
            if not (found and (found.kind, found.shape) == (feature.kind, ())):
                features[feature.key] = unusable
    return replace(source.info, features=features)


def _is_in_doubt(feature: Feature, source: DatasetSource) -> bool:
    if feature.is_camera:
        _, height, width = feature.shape
        return not (height and width) or (height != width and puts_width_first(feature.declared))
    if feature.key in STANDARD_COLUMNS or feature.kind == "unsupported":
        return False
    return source.is_self_describing and feature.declared.get("shape") is None


def _declaration(column: pa.ChunkedArray) -> dict[str, Any]:
    """Returns the declaration that fits a column. A length that varies is None."""
    *lists, values = nesting_levels(column)
    lengths = (pc.unique(pc.list_value_length(level).drop_null()).to_pylist() for level in lists)
    shape = [found[0] if len(found) == 1 else None for found in lengths]
    kind = values.type
    if pa.types.is_struct(kind) and {field.name for field in kind} == {"bytes", "path"}:
        return {"dtype": "image", "shape": None}
    names = {"halffloat": "float16", "float": "float32", "double": "float64"}
    dtype = names.get(str(kind), str(kind).removeprefix("large_"))
    return {"dtype": dtype, "shape": shape or [1]}
