"""Infers features from a few episodes' stored data, where meta/info.json does not settle them."""

import copy
import io
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ingest.datasets.features import STANDARD_COLUMNS, Feature, parse_feature, puts_width_first
from ingest.datasets.file_cache import FileCache
from ingest.datasets.images import images_of
from ingest.datasets.info import Info
from ingest.datasets.source import DatasetSource
from ingest.errors import DataError
from ingest.storage.files import File
from ingest.storage.read_ahead import ReadAhead

_EXIF_ORIENTATION, _QUARTER_TURNS = 0x0112, (5, 6, 7, 8)


class StoredData:
    """Looks at a dataset's first, middle and last episode, when it is first asked.

    It passes over what is damaged. That is reported when the episode is read for its samples.
    """

    def __init__(self, source: DatasetSource, files: FileCache) -> None:
        self._source, self._files = source, files

    @cached_property
    def columns(self) -> list[str]:
        """The names of the stored columns. Empty if no episode can be read."""
        found: set[str] = set()
        for source, slot in self._episodes:
            with suppress(DataError):
                found.update(source.stored_columns(self._files, slot)[1])
        return sorted(found)

    def feature(self, key: str) -> Feature | None:
        """Returns the feature that a column amounts to, or None if there is no such column."""
        for column in self._values(key):
            declared = _declaration(column)
            if declared["dtype"] == "image" and (size := self._image_size(key)):
                declared["shape"] = [*size, 3]
            return parse_feature(key, declared)
        return None

    def picture_size(self, camera: Feature) -> tuple[int, int] | None:
        """Returns the height and width of a camera's first picture that decodes."""
        if camera.is_image:
            return self._image_size(camera.key)
        for source, slot in self._sampled([camera.key]):
            with suppress(DataError):
                name = source.episodes.videos[camera.key].file(slot)
                if size := _frame_size(source.open_video(name)):
                    return size
        return None

    @cached_property
    def _episodes(self) -> list[tuple[DatasetSource, int]]:
        return self._sampled([])

    def _sampled(self, cameras: list[str]) -> list[tuple[DatasetSource, int]]:
        source = copy.copy(self._source)  # The original's metadata depends on the cameras in use.
        try:
            source.read_metadata(cameras)
        except DataError:
            return []
        episodes, config = source.episodes, source.config
        is_used = (episodes.length > 0) & ~np.isin(episodes.index, config.exclude_episodes)
        if config.episodes is not None:
            is_used &= np.isin(episodes.index, config.episodes)
        slots = np.flatnonzero(is_used).tolist()
        chosen = {*slots[:1], *slots[len(slots) // 2 :][:1], *slots[-1:]}
        return [(source, slot) for slot in sorted(chosen)]

    def _values(self, key: str) -> Iterator[pa.ChunkedArray]:
        """Yields the column in each episode that has it."""
        for source, slot in self._episodes:
            with suppress(DataError):
                stored = source.stored_columns(self._files, slot)[1]
                if key in stored:
                    wanted = [name for name in {key, "episode_index"} if name in stored]
                    if len(column := source.stored_rows(self._files, slot, wanted)[key]):
                        yield column

    def _image_size(self, key: str) -> tuple[int, int] | None:
        import PIL.Image

        for column in self._values(key):
            with suppress(ValueError, OSError, PIL.Image.DecompressionBombError):
                first = images_of(self._files, self._source.store, key, column[:1])[0].as_py()
                image = PIL.Image.open(io.BytesIO(first), formats=["PNG", "TIFF", "JPEG", "WEBP"])
                is_turned = image.getexif().get(_EXIF_ORIENTATION) in _QUARTER_TURNS
                return image.size if is_turned else (image.height, image.width)
        return None


def settled_info(source: DatasetSource, files: Callable[[], FileCache]) -> Info:
    """Returns the source's info, with the stored shapes of features whose own are in doubt.

    Reads nothing unless a feature has no shape, or `names` that put the width first. Those are
    often mere labels on a shape that has the height first.
    """
    features = dict(source.info.features)
    doubtful = [own for own in features.values() if _is_in_doubt(own, source)]
    if not doubtful:
        return source.info
    stored = StoredData(source, files())
    for feature in doubtful:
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
    if source.config.format or feature.key in STANDARD_COLUMNS or feature.kind == "unsupported":
        return False
    return feature.declared.get("shape") is None


def _declaration(column: pa.ChunkedArray) -> dict[str, Any]:
    """Describes a column as meta/info.json would. A length that varies is None."""
    values, shape = column.combine_chunks(), []
    while hasattr((values := getattr(values, "storage", values)).type, "value_type"):
        if pa.types.is_dictionary(values.type):
            values = values.dictionary_decode()
            continue
        lengths = pc.unique(pc.list_value_length(values).drop_null()).to_pylist()
        shape.append(lengths[0] if len(lengths) == 1 else None)
        values = values.flatten()
    kind = values.type
    if pa.types.is_struct(kind) and {field.name for field in kind} == {"bytes", "path"}:
        return {"dtype": "image", "shape": None}
    names = {"halffloat": "float16", "float": "float32", "double": "float64"}
    dtype = names.get(str(kind), str(kind).removeprefix("large_"))
    return {"dtype": dtype, "shape": shape or [1]}


def _frame_size(file: File) -> tuple[int, int] | None:
    import av

    containers = {"format_whitelist": "mov,matroska,avi"}
    with (
        suppress(av.FFmpegError, IndexError),
        av.open(ReadAhead(file), "r", container_options=containers) as container,
    ):
        for frame in container.decode(video=0):
            is_turned = round(frame.rotation / 90) % 2
            return (frame.width, frame.height) if is_turned else (frame.height, frame.width)
    return None
