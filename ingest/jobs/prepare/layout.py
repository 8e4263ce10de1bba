"""Plans what a prepared dataset holds, and the config entry that reads it."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from ingest.catalog import Catalog, DatasetEntry
from ingest.catalog.build import unprocessed_catalog
from ingest.catalog.split import held_out
from ingest.config import Config, DatasetConfig, Source
from ingest.datasets.lerobot.prepared import Origin
from ingest.datasets.tables.side_tables import SideFeature
from ingest.datasets.videos import video_files_of
from ingest.jobs.partitions import partition_episodes
from ingest.jobs.write.meta import STANDARD_FEATURES, video_feature
from ingest.samples.cameras.fit import fitted_size, inner_box
from ingest.statistics.norm_stats import group_folder
from ingest.storage.files import Store

GOP = 4  # The longest GOP that the loader draws whole, so that it decodes no frame in vain.
# The videos are H.264 in RGB. At training size 4:2:0 cannot reach 40 dB, and converting 4:4:4 YUV
# takes longer than decoding it.
_ENCODING = {"codec": "h264", "pix_fmt": "gbrp", "g": GOP}
# LeRobot's tools re-encode a video that they cut as info.json declares it, and they reject RGB. So
# it declares the nearest format that they accept.
_DECLARED_ENCODING = _ENCODING | {"pix_fmt": "yuv444p", "crf": 12}
_FILE_FRAMES = 5000
# The curation rules may need columns that are not copied, so their results are kept as a table.
CURATION_TABLE = ".prepare/curation.parquet"
_SIGNED_SETTINGS = ("video_clock", "episodes_overlap", "task_from", "pixels", "format_args")
# A dataset's entry loses these settings, which the copy has applied or which no longer hold.
_DROPPED = (
    *("episodes", "exclude_episodes", "tactile", "rename", "sources", "frame_ranges"),
    *("tolerance_s", "skip_timestamp_check", "align", "storage_options", "validation_episodes"),
    *("video_clock", "task_from", "pixels", "skip_unfinished_files", "commit"),
    *("format", "format_args", "grew_at", "camera_lag"),
    *("tables", "where", "frame_weight", "drop_idle"),
)


@dataclass(frozen=True)
class Camera:
    """A camera of the prepared dataset, which stores its frames without their padding."""

    key: str  # The feature's key in the prepared dataset.
    stream: str  # The first stream that it serves.
    box: tuple[slice, slice]  # The part of that stream's frame that is not padding.

    @property
    def size(self) -> tuple[int, int]:
        return self.box[0].stop - self.box[0].start, self.box[1].stop - self.box[1].start


class Layout:
    """The plan of one prepared dataset: `dataset` is read, and `out`, below `root`, is written."""

    def __init__(
        self, catalog: Catalog, dataset: DatasetEntry, root: Store, min_psnr: float
    ) -> None:
        self.dataset, self.min_psnr = dataset, min_psnr
        self.has_rules = bool(catalog.config.mixture.rules(dataset.config))
        self.out = root.subfolder(group_folder(dataset.name))
        self.catalog = unprocessed_catalog(catalog, dataset)  # At training size, without windows.
        self.parts = partition_episodes(dataset, _FILE_FRAMES)  # Each output file's episode slots.
        self.tables = {  # The features that are copied as columns.
            key: feature
            for key, feature in dataset.features.items()
            if not feature.is_camera and key not in STANDARD_FEATURES
        }
        self.cameras: dict[str, Camera] = {}  # By stream. Streams of the same pixels share one.
        self.depth_cameras: dict[str, Camera] = {}  # By key. They are copied as they are.
        self._plan_cameras(catalog)
        self.distinct_cameras = list({c.key: c for c in self.cameras.values()}.values())
        self.depth_files: dict[str, dict[str, int]] = {}  # By key, each source file's new number.
        for key in (key for key, feature in dataset.features.items() if feature.kind == "depth"):
            source, slots = video_files_of(dataset.source), dataset.selection.episode_slots
            names = dict.fromkeys(source.video_place(slot, key).name for slot in slots)
            self.depth_files[key] = {name: number for number, name in enumerate(names)}

    def _plan_cameras(self, catalog: Catalog) -> None:
        """Chooses the key and the size under which each stream's camera is stored."""
        distinct: dict[tuple[Any, ...], Camera] = {}
        for name, binding in self.dataset.bindings.items():
            stream, key, shape = catalog.streams[name], binding.feature.key, binding.feature.shape
            if not stream.is_camera:
                continue
            size, fit = (stream.step_shape[1], stream.step_shape[2]), stream.config.fit
            inner = size if fit == "crop" else fitted_size((shape[1], shape[2]), size, fit)
            if stream.kind == "depth":
                self.depth_cameras[key] = Camera(key, name, inner_box(inner, size, fit))
                continue
            if fitted_size(inner, size, fit) != inner:  # Reading would scale it a second time.
                inner = size
            copies = sum(key == other for other, *_ in distinct)
            new_key = f"{key}.{copies + 1}" if copies else key
            camera = Camera(new_key, name, inner_box(inner, size, fit))
            self.cameras[name] = distinct.setdefault((key, size, fit), camera)

    def features(self, encoding: Mapping[str, Any] = _DECLARED_ENCODING) -> dict[str, Any]:
        """Returns the features of info.json, with videos declared as `encoding`."""
        stored, features = self.dataset.features, {}
        for key, feature in self.tables.items():
            dtype = "string" if feature.kind == "string" else feature.dtype
            shape, names = list(feature.shape or [1]), feature.declared.get("names")
            features[key] = {"dtype": dtype, "shape": shape, "names": names}
        for camera in self.distinct_cameras:
            features[camera.key] = video_feature(*camera.size, self.dataset.info.fps, **encoding)
        return features | {key: stored[key].declared for key in self.depth_cameras}

    def source_files(self) -> list[str]:
        return self.dataset.source.stored_files(self.dataset.selection.episode_slots)

    @cached_property
    def signature(self) -> str:
        """A hash of the source's files and of every setting that changes the output.

        The prepared dataset stores it, and is recognised as this job's only while it stays equal.
        """
        dataset = self.dataset
        fits = [self.catalog.streams[c.stream].config.fit for c in self.distinct_cameras]
        files = [(i.size, i.mtime_ns) for i in map(dataset.store.info, self.source_files())]
        tasks = {number: texts[-1] for number, texts in dataset.source.task_table.texts.items()}
        inputs = [
            *(dataset.store.location, dataset.config.align, tasks, self.min_psnr, fits),
            *(dataset.episodes.index.tolist(), dataset.episodes.length.tolist(), self.parts),
            *(self.features(_ENCODING), files),
        ]
        inputs += [setting for key in _SIGNED_SETTINGS if (setting := getattr(dataset.config, key))]
        sides = [f.table for f in dataset.features.values() if isinstance(f, SideFeature)]
        inputs += sorted({table.digest for table in sides if table})
        return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()

    @property
    def origin(self) -> Origin:
        """The record that the prepared dataset keeps of its source."""
        numbers = self.dataset.episodes.index[self.dataset.selection.episode_slots].tolist()
        return Origin(self.signature, numbers, commit=self.dataset.store.commit)

    def curation_table(self) -> pa.Table:
        """Returns the weight of each prepared frame, which is 0 if the rules exclude it."""
        selection, slots = self.dataset.selection, self.dataset.selection.episode_slots
        lengths = self.dataset.episodes.length[slots]
        firsts, (episode_slot, row) = np.cumsum(lengths) - lengths, selection.frame_indices()
        weight = np.zeros(lengths.sum())
        kept = firsts[np.searchsorted(slots, episode_slot)] + row
        weight[kept] = 1 if selection.weights is None else selection.weights
        episode = np.repeat(np.arange(len(slots)), lengths)
        frame = np.arange(len(weight)) - firsts[episode]
        return pa.table({"episode_index": episode, "frame_index": frame, "weight": weight})

    def entry(self, config: Config) -> DatasetConfig:
        """Returns the dataset's entry in the new config. Its episodes are renumbered from 0."""
        dataset, streams = self.dataset, config.sample.streams or {}
        given, episode_slots = dataset.config, dataset.selection.episode_slots
        entry = given.model_dump(exclude_unset=True, exclude=set(_DROPPED))
        entry |= {"path": self.out.location, "name": dataset.name}
        if config.mixture.has_validation:
            held = held_out(dataset.episodes, given, config.mixture)[episode_slots]
            entry["validation_episodes"] = np.flatnonzero(held).tolist()
        if self.has_rules:
            entry |= {"tables": {"curation": CURATION_TABLE}, "frame_weight": "curation.weight"}
        sources, lags = {}, {}
        for name, binding in dataset.bindings.items():
            stored = [(p.feature.key, p.indices) for p in binding.parts]
            stored = [(self.cameras[name].key, None)] if name in self.cameras else stored
            if lag := dataset.camera_lag.get(binding.feature.key):
                lags[stored[0][0]] = lag
            parts = tuple(Source(key=given.rename.get(k, k), indices=i) for k, i in stored)
            if name in streams and parts != (streams[name].source or (Source(key=name),)):
                sources[name] = parts
        numbers, ranges = dataset.episodes.index[episode_slots].tolist(), given.frame_ranges
        changes = {
            "sources": sources,
            "camera_lag": lags,
            "pixels": {k: v for k, v in given.pixels.items() if k in self.depth_cameras},
            "rename": {k: v for k, v in given.rename.items() if k in dataset.features},
            "frame_ranges": {new: ranges[old] for new, old in enumerate(numbers) if old in ranges},
        }
        return DatasetConfig.model_validate(entry | {k: v for k, v in changes.items() if v})
