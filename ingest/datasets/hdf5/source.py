"""Reads HDF5 recordings in place: a single file, or all the files below a folder."""

import posixpath
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import h5py
import pyarrow as pa
from numpy.typing import NDArray

from ingest.arrays import Ints
from ingest.config import PictureConfig
from ingest.datasets.chunked.array import StoredArray
from ingest.datasets.chunked.features import as_text, is_camera
from ingest.datasets.chunked.source import ArraySource
from ingest.datasets.chunked.tasks import numbered, stated_tasks
from ingest.datasets.features import Feature
from ingest.datasets.file_cache import FileCache
from ingest.datasets.hdf5 import episodes
from ingest.datasets.hdf5.arrays import open_array
from ingest.datasets.hdf5.file import Hdf5File, find
from ingest.datasets.hdf5.survey import Survey
from ingest.datasets.pictures import PictureHint
from ingest.datasets.recordings.scans import Scan
from ingest.datasets.recordings.source import Description, Recording
from ingest.errors import DataError
from ingest.storage.files import File

_CONVENTION = "macros_image_convention"


@dataclass(frozen=True)
class _Arrays:
    """Some arrays of one episode, or why each cannot be read."""

    by_key: dict[str, StoredArray | DataError]

    @property
    def nbytes(self) -> int:
        return sum(2000 + getattr(array, "nbytes", 0) for array in self.by_key.values())

    def __getitem__(self, key: str) -> StoredArray:
        if isinstance(array := self.by_key[key], DataError):
            raise array.with_context("")  # A copy, as the cached one would gather tracebacks.
        return array


class Hdf5Source(ArraySource):
    """Episodes that are whole files, as ALOHA's are, or groups such as robomimic's data/demo_0."""

    format = "hdf5"
    scan_revision = 2

    def describe(self, files: FileCache) -> Description:
        self._file_names: list[str] | None = self.list_files()
        survey = Survey(self.sparse)
        survey.sample(self._file_names, partial(self.file, files))
        features, facts = survey.features(), survey.facts
        self._convention, hints = facts.get(_CONVENTION), {}
        recorder = "Mobile ALOHA" if facts.get("compress") else None
        if any(key.startswith("joint_action/") for key in features):
            recorder = "RoboTwin"
        for key in (key for key, declared in features.items() if is_camera(declared)):
            if self._convention == "opengl":
                reason = f"its {_CONVENTION} is opengl, in which rows count from the bottom"
                hints[key] = PictureHint(PictureConfig(flip="vertical"), reason)
            elif recorder and survey.is_encoded(key) and features[key]["shape"][2] == 3:
                reason = f"{recorder}, whose layout it has, gives RGB to OpenCV's JPEG encoder"
                hints[key] = PictureHint(PictureConfig(channels="bgr"), reason)
        depths = [key for key, f in features.items() if is_camera(f) and f["shape"][2] == 1]
        self._depth_has_floats = {key: survey.has_floats(key) for key in depths}
        usual_fps = 50 if "observations/qpos" in features else 20 if "actions" in features else None
        return Description(features, episodes.stated_rate(facts), usual_fps, pictures=hints)

    def scan(self, file: File) -> Scan:
        return Scan(episodes.scan_file(file))

    def list_episodes(self, files: FileCache, cameras: Collection[Feature]) -> list[Recording]:
        # The workers get this source, and have no use for the names.
        names, self._file_names = self._file_names or self.list_files(), None
        listed: list[Recording] = []
        places: dict[tuple[str, str], int] = {}  # Each distinct group, with the key of its tasks.
        for name, summary in zip(names, self.summaries(files, names), strict=True):
            if isinstance(summary, DataError):
                summary = {"facts": {}, "masks": {}, "episodes": [{"fault": str(summary)}]}
            for entry, recording in self._recordings(name, summary):
                place = entry.get("group", ""), entry.get("task_key", "")
                part = places.setdefault(place, len(places))
                listed.append(replace(recording, part=part, name=place[0]))
        self._groups, self._task_keys = (pa.array([p[at] for p in places]) for at in (0, 1))
        self._cameras = tuple(camera.key for camera in cameras)
        masks = {key: False for r in listed for key in r.facts if key.startswith("mask_")}
        return [replace(r, facts=masks | dict(r.facts)) for r in listed] if masks else listed

    def read(
        self, files: FileCache, episode_slot: int, keys: Sequence[str]
    ) -> Mapping[str, NDArray[Any]]:
        arrays, length = self._open(files, episode_slot, keys), self.episodes.length[episode_slot]
        return {k: self.checked_values(arrays[k], arrays[k].read(0, int(length))) for k in keys}

    def task_numbers(self, files: FileCache, episode_slot: int) -> Ints:
        key = self._task_keys[self.part(episode_slot)].as_py()
        array = self._open(files, episode_slot, [key])[key]
        return numbered(as_text(array, array.read(0, int(self.episodes.length[episode_slot]))))

    def rows_version(self, files: FileCache, episode_slot: int) -> str:
        version = self.file(files, self.file_name(episode_slot)).version()
        return f"{version}|{self._group(episode_slot)}"

    def camera_rows(self, files: FileCache, episode_slot: int, key: str) -> tuple[StoredArray, int]:
        keys = self._cameras if key in self._cameras else (key,)
        cache_key = self.store.run_id, "cameras", episode_slot, keys
        return files.memory.get(cache_key, partial(self._open, files, episode_slot, keys))[key], 0

    def camera_version(self, files: FileCache, episode_slot: int, key: str) -> str:
        array, _ = self.camera_rows(files, episode_slot, key)
        array.require_stored(0, int(self.episodes.length[episode_slot]))
        return self.rows_version(files, episode_slot)

    def _recordings(
        self, name: str, summary: dict[str, Any]
    ) -> Iterator[tuple[dict[str, Any], Recording]]:
        shared, masks = summary["facts"], {k: {*names} for k, names in summary["masks"].items()}
        for entry in summary["episodes"]:
            if fault := entry.get("fault") or self._disagreement(name, shared | entry["facts"]):
                yield entry, Recording(name, fault=fault)
                continue
            group, own = posixpath.basename(entry["group"]), entry["facts"]
            nearest = own if group else shared | own
            tasks = stated_tasks(nearest, entry.get("task_key", ""), entry["tasks"])
            tasks = tasks or stated_tasks(shared)
            facts = shared | own | ({"demo": group} if group else {})
            facts |= {f"mask_{key}": group in names for key, names in masks.items()}
            yield entry, Recording(name, entry["length"], tasks=tasks, facts=facts)

    def _disagreement(self, name: str, facts: dict[str, Any]) -> str | None:
        """Says how a file's rate or orientation differs from the dataset's, if it does."""
        rate, convention = episodes.stated_rate(facts), facts.get(_CONVENTION)
        if rate and self.stated_fps and not self.config.fps and _differ(rate, self.stated_fps):
            problem = f"was recorded at {rate:g} fps, and the first file at {self.stated_fps:g}"
        elif convention and self._convention and convention != self._convention:
            problem = f"has the {_CONVENTION} {convention}, and the first file {self._convention}"
        else:
            return None
        return f"{self.store.label(name)} {problem}. Make such files a dataset of their own."

    def _group(self, episode_slot: int) -> str:
        return str(self._groups[self.part(episode_slot)].as_py())

    def _open(self, files: FileCache, episode_slot: int, keys: Sequence[str]) -> _Arrays:
        """Locates some arrays of an episode, and checks their lengths."""
        file, path = self.file(files, self.file_name(episode_slot)), self._group(episode_slot)
        length = int(self.episodes.length[episode_slot])

        def locate(key: str, root: h5py.Group) -> StoredArray:
            if not isinstance(found := find(root, f"{path}/{key}", file.label), h5py.Dataset):
                raise DataError(
                    f"{file.label} has no array {posixpath.join('/', path, key.lstrip('/'))!r}, "
                    "though other episodes have one. Add it, or leave it out of sample.streams."
                )
            array = open_array(file, found, key, key in self.sparse)
            if (rows := array.shape[0]) < length or (rows > length and not self.trims):
                advice = " If the spare rows come last, set format_args: {trim: true} instead."
                is_stated = "num_samples" in find(root, path, file.label).attrs
                raise DataError(
                    f"{array.label} has {rows:,} rows, but the episode has {length:,} steps"
                    f"{' (the fewer of num_samples and its actions)' * is_stated}. Cut its arrays "
                    f"to one length.{advice * (rows > length)}"
                )
            has_floats = array.dtype.kind == "f"
            if has_floats != self._depth_has_floats.get(key, has_floats):
                raise DataError(
                    f"{array.label} has {array.dtype}, where other episodes have "
                    f"{'integers' if has_floats else 'floats'}, so its unit may differ, as metres "
                    "do from millimetres. Store all episodes in one type and unit."
                )
            return array

        arrays: dict[str, StoredArray | DataError] = {}
        with Hdf5File(file) as opened:
            for key in keys:
                try:
                    arrays[key] = opened.run(partial(locate, key))
                except DataError as error:
                    arrays[key] = error.with_context("")
        return _Arrays(arrays)


def _differ(rate: float, other: float) -> bool:
    """Allows for a recorder that notes the rate which it measured."""
    return abs(rate / other - 1) > 0.05
