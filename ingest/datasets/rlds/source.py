"""The source of an RLDS dataset."""

import posixpath
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from ingest.arrays import Ints
from ingest.config import DatasetConfig, LoaderConfig, PictureConfig, limits
from ingest.datasets.features import STANDARD_COLUMNS, Feature
from ingest.datasets.file_cache import FileCache
from ingest.datasets.info import parsing
from ingest.datasets.json_files import parse_json
from ingest.datasets.pictures import Footage, PictureHint, Pictures, as_picture
from ingest.datasets.recordings import layouts
from ingest.datasets.recordings.scans import Scan
from ingest.datasets.recordings.source import Description, Recording, RecordingSource
from ingest.datasets.rlds.index import IndexedRecord, Schema, scan_shard
from ingest.datasets.rlds.specs import STEPS, Spec, parse_specs
from ingest.datasets.rlds.splits import Shard, choose, parse_splits
from ingest.datasets.rlds.tasks import find_tasks, task_keys
from ingest.errors import DataError, counted
from ingest.storage.files import File, Store, changed_in_use

_METADATA = "episode_metadata/"
_TAKEN_BY_SAMPLES = (*STANDARD_COLUMNS, "task", "position", "dataset_index")
_TAKEN_BY_FACTS = (*_TAKEN_BY_SAMPLES, "split", "file", "length")
# By the start of a public dataset's name. Both are only offered to the user.
_USUAL_FPS = {"bridge": 5.0, "droid": 15.0, "fractal": 3.0, "language_table": 10.0}
_SWAPPED_CAMERAS = {  # The end of their keys.
    "berkeley_autolab_ur5": "hand_image",
    **dict.fromkeys(("berkeley_fanuc", "fmb", "stanford_hydra", "utaustin_mutex"), ""),
}


class RldsSource(RecordingSource):
    """A version folder of TensorFlow Datasets, or its parent.

    Args:
        store: The dataset's folder.
        config: Its entry in the mixture.
        loader: The settings of the caches.
        split: The splits to read. By default that is `train`.
        task_key: The feature that has the instruction. By default it is found by its name.
    """

    format = "rlds"
    scan_revision = 2

    def __init__(
        self,
        store: Store,
        config: DatasetConfig,
        loader: LoaderConfig,
        *,
        split: str | list[str] | None = None,
        task_key: str | None = None,
    ) -> None:
        folder = layouts.rlds_folder(store, [entry.base_name for entry in store.entries()]) or ""
        self._info_name = posixpath.join(folder, "dataset_info.json")
        self._features_name = posixpath.join(folder, "features.json")
        info = parse_json(store, self._info_name, limits.INFO_BYTES)
        with parsing(store.label(self._info_name)):
            self._name, splits = str(info["name"]), parse_splits(info, folder)
        self._shards = choose(splits, split)
        tree = parse_json(store, self._features_name, limits.INFO_BYTES)
        with parsing(store.label(self._features_name)):
            specs = parse_specs(tree)
        readable = {key: spec for key, spec in specs.items() if not spec.unsupported}
        self._schema = Schema(readable, task_keys(readable, task_key))
        self._digest = xxhash.xxh3_128_hexdigest(ascii(self._schema).encode())
        self._paths = {_feature_key(path): path for path in specs if path.startswith(STEPS)}
        self._specs = specs
        super().__init__(store, config, loader)
        features = self.info.features.items()
        declared = {key: replace(f, declared_in=self._features_name) for key, f in features}
        self.info = replace(self.info, declared_in=self._features_name, features=declared)

    def describe(self, files: FileCache) -> Description:
        binary = self._binary_strings(files)
        features = {
            key: _declaration(self._specs[path], binary.get(path))
            for key, path in self._paths.items()
        }
        hint = PictureHint(PictureConfig(channels="bgr"), "its public release is known to be BGR")
        end = self._by_name(_SWAPPED_CAMERAS)
        colour = [k for k, f in features.items() if f["dtype"] == "image" and f["shape"][2] == 3]
        hints = {key: hint for key in colour if end is not None and key.endswith(end)}
        return Description(features, usual_fps=self._by_name(_USUAL_FPS), pictures=hints)

    def scan(self, file: File) -> Scan:
        return scan_shard(file, self._schema)

    def scan_settings(self) -> object:
        return self._digest

    @property
    def identity(self) -> tuple[object, ...]:
        return *super().identity, self._digest

    def read_metadata(self, cameras: Collection[Feature]) -> None:
        super().read_metadata(cameras)
        numbers = np.concatenate([shard.first + places for shard, places in self._shards])
        self.episodes = replace(self.episodes, index=numbers)

    def list_episodes(self, files: FileCache, cameras: Collection[Feature]) -> Iterator[Recording]:
        names = _fact_names([key for key in self._schema.specs if not key.startswith(STEPS)])
        summaries = self.summaries(files, [shard.name for shard, _ in self._shards])
        for (shard, places), summary in zip(self._shards, summaries, strict=True):
            entries, rest = self._entries(shard, summary)
            for place in places.tolist():
                entry = entries[place] if place < len(entries) else rest
                if isinstance(entry, str):
                    yield Recording(shard.name, 0, place, facts={"split": shard.split}, fault=entry)
                    continue
                length, tasks, stored = entry
                facts = {"split": shard.split, **dict(zip(names, stored, strict=True))}
                yield Recording(shard.name, length, place, tasks, facts)

    def read(
        self, files: FileCache, episode_slot: int, keys: Sequence[str]
    ) -> Mapping[str, NDArray[Any]]:
        found = self._record(files, episode_slot).read([self._paths[key] for key in keys])
        return {key: found[self._paths[key]] for key in keys}

    def task_numbers(self, files: FileCache, episode_slot: int) -> Ints:
        record = self._record(files, episode_slot)
        keys = [key for key in self._schema.task_keys if record.has(key)]
        return find_tasks(keys, lambda key: record.read([key])[key])[1]

    def footage(self, files: FileCache, episode_slot: int, camera: Feature) -> Footage:
        self._record(files, episode_slot).require(self._paths[camera.key])
        return super().footage(files, episode_slot, camera)

    def pictures(
        self, files: FileCache, episode_slot: int, camera: Feature, frames: Ints
    ) -> Pictures:
        found = self._record(files, episode_slot).pictures(self._paths[camera.key], frames)
        return [as_picture(picture, camera) for picture in found]

    def stored_files(self, episode_slots: Ints) -> list[str]:
        return [self._info_name, self._features_name, *super().stored_files(episode_slots)]

    def _record(self, files: FileCache, episode_slot: int) -> IndexedRecord:
        if fault := self.episodes.faults.get(episode_slot):
            raise DataError(fault)
        name, place = self.file_name(episode_slot), self.part(episode_slot)
        file, scan = self.file(files, name), self.scanned(files, name)
        length, entries = int(self.episodes.length[episode_slot]), scan.summary["records"]
        entry = entries[place] if place < len(entries) else scan.summary["rest"]
        if not isinstance(entry, list) or entry[0] != length:  # This node has another copy.
            raise DataError(entry) if isinstance(entry, str) else changed_in_use(file.label)
        return IndexedRecord(file, scan, self._schema, place, length)

    def _entries(self, shard: Shard, summary: Any) -> tuple[list[Any], str]:
        """Returns the entries of a shard's records, and the fault of any that it lacks."""
        if isinstance(summary, DataError):
            advice = ""
            if shard.first_in_split:
                setting = f"format_args: {{split: '{shard.split}[:{shard.first_in_split}]'}}"
                advice = f" To read only the shards before it, set {setting}."
            return [], f"{summary}{advice}"
        entries = summary["records"]
        mismatch = (
            f"{self.store.label(shard.name)} holds {counted(len(entries), 'episode')}, but "
            f"{self._info_name} lists {shard.count:,}. Copy it again, or correct its shardLengths."
        )
        if len(entries) > shard.count:
            return [], mismatch
        return entries, summary["rest"] or mismatch

    def _binary_strings(self, files: FileCache) -> dict[str, Any]:
        """Returns what the first intact shard has in the strings that are not text."""
        schema = self._schema
        if any(schema.specs[key].is_text and key not in schema.task_keys for key in schema.columns):
            for shard, _ in self._shards:
                with suppress(DataError):
                    summary = self.scanned(files, shard.name).summary
                    if any(isinstance(entry, list) for entry in summary["records"]):
                        return dict(summary["binary"])
        return {}

    def _by_name(self, table: Mapping[str, Any]) -> Any:
        return next((value for start, value in table.items() if self._name.startswith(start)), None)


def _feature_key(path: str) -> str:
    key = path.removeprefix(STEPS)
    return path if key in _TAKEN_BY_SAMPLES else key


def _fact_names(paths: Sequence[str]) -> list[str]:
    """Drops `episode_metadata/` from each path, unless the rest already names something else."""
    names = []
    for path in paths:
        name = path.removeprefix(_METADATA)
        is_taken = name in _TAKEN_BY_FACTS or (name != path and name in paths)
        names.append(_METADATA + name if is_taken else name)
    return names


def _declaration(spec: Spec, binary: Any) -> dict[str, Any]:
    """Returns a step feature in LeRobot's notation. `binary` is as in a scan's summary."""
    if spec.unsupported or binary == "binary":
        return {"dtype": f"a TFDS {spec.unsupported or 'tensor of binary strings'}", "shape": [1]}
    if binary or spec.is_picture:
        shape = [*binary, 3] if binary else [*spec.shape, 1][:3]
        return {"dtype": "image", "shape": shape, "names": ["height", "width", "channels"]}
    return {"dtype": spec.dtype, "shape": [1] if spec.is_text else list(spec.shape) or [1]}
