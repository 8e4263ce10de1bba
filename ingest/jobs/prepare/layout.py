"""Plans what a prepared dataset holds, and in which files."""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import astuple, replace
from functools import cached_property
from typing import Any

from ingest.catalog import Catalog, DatasetEntry
from ingest.catalog.build import unprocessed_catalog
from ingest.catalog.parallel import io_map
from ingest.config import PictureConfig, StreamConfig
from ingest.datasets.features import Correction
from ingest.datasets.lerobot.prepared import TURN, Origin, applied_turn
from ingest.datasets.recordings.source import RecordingSource
from ingest.datasets.tables.side_tables import SideFeature
from ingest.datasets.videos import video_files_of
from ingest.jobs.partitions import partition_episodes
from ingest.jobs.prepare.columns import Columns
from ingest.jobs.prepare.frames import Camera
from ingest.jobs.prepare.names import Names
from ingest.jobs.prepare.stale import StaleColumns
from ingest.jobs.prepare.video import GOP
from ingest.jobs.write.meta import video_feature
from ingest.samples.cameras.fit import fitted_size, inner_box
from ingest.storage.files import Store

# The videos are H.264 in RGB. At training size 4:2:0 cannot reach 40 dB, and converting 4:4:4 YUV
# takes longer than decoding it.
_ENCODING = {"codec": "h264", "pix_fmt": "gbrp", "g": GOP}
# LeRobot's tools re-encode a video that they cut as info.json declares it, and they reject RGB. So
# it declares the nearest format that they accept.
_DECLARED_ENCODING = _ENCODING | {"pix_fmt": "yuv444p", "crf": 12}
_FILE_FRAMES = 5000
# A part of a converted dataset has at most about so many values: of colour, which decide how long
# it takes, and in its rows, which it holds in memory.
_PART_COLOUR_VALUES, _PART_ROW_VALUES = 4 << 30, 32 << 20
_SIGNED_SETTINGS = ("video_clock", "episodes_overlap", "task_from", "pixels", "format_args")


def is_converted(dataset: DatasetEntry) -> bool:
    """Returns whether a dataset is in a built-in raw format, whose features get LeRobot's keys."""
    return isinstance(dataset.source, RecordingSource)


class Layout:
    """The plan of one prepared dataset: `dataset` is read, and `out` is written."""

    def __init__(
        self, catalog: Catalog, dataset: DatasetEntry, out: Store, min_psnr: float, full_size: bool
    ) -> None:
        self.dataset, self.out, self.min_psnr = dataset, out, min_psnr
        self.has_rules = bool(catalog.config.mixture.rules(dataset.config))
        names = Names() if is_converted(dataset) else None
        self.columns = Columns(dataset, names, are_listed=bool(catalog.config.sample.streams))
        # It has the sizes to store, and no windows.
        self.catalog = unprocessed_catalog(_unsized(catalog) if full_size else catalog, dataset)
        self.cameras: dict[str, Camera] = {}  # By stream. Streams of the same pixels share one.
        self._plan_cameras(names)
        distinct = {camera.key: camera for camera in self.cameras.values()}.values()
        kinds = {c.key: dataset.features[c.source_key].kind for c in distinct}
        self.colour_cameras = [c for c in distinct if kinds[c.key] in ("video", "image")]
        # Depth is copied as it is stored.
        self.depth_images = [c for c in distinct if kinds[c.key] == "depth_image"]
        self.depth_videos = [c for c in distinct if kinds[c.key] == "depth"]
        self.depth_cameras = [c for c in distinct if c not in self.colour_cameras]
        self.depth_files: dict[str, dict[str, int]] = {}  # By key, each source file's new number.
        for camera in self.depth_videos:
            source, slots = video_files_of(dataset.source), dataset.selection.episode_slots
            files = dict.fromkeys(source.video_place(s, camera.source_key).name for s in slots)
            self.depth_files[camera.key] = {name: number for number, name in enumerate(files)}
        # The source's keys that each new key is made of.
        self.sources = {key: column.keys for key, column in self.columns.by_key.items()}
        self.sources |= {camera.key: [camera.source_key] for camera in distinct}
        self.stale = StaleColumns(self.catalog, self.sources)
        self.parts = partition_episodes(dataset, self._part_frames())  # Each one's episode slots.

    def _plan_cameras(self, names: Names | None) -> None:
        """Chooses the key and the size under which each stream's camera is stored."""
        distinct: dict[tuple[Any, ...], Camera] = {}
        for name, binding in self.dataset.bindings.items():
            stream, key, shape = self.catalog.streams[name], binding.feature.key, binding.shape
            if not stream.is_camera:
                continue
            size, fit = (stream.step_shape[1], stream.step_shape[2]), stream.config.fit
            inner = size if fit == "crop" else fitted_size((shape[1], shape[2]), size, fit)
            is_depth = stream.kind == "depth"
            if not is_depth and fitted_size(inner, size, fit) != inner:
                inner = size  # Reading would scale it a second time.
            if (form := (key,) if is_depth else (key, size, fit)) not in distinct:
                copies = sum(key == other for other, *_ in distinct)
                kept = f"{key}.{copies + 1}" if copies else key
                new_key = names.of_camera(name) if names else kept
                distinct[form] = Camera(new_key, key, name, inner_box(inner, size, fit))
            self.cameras[name] = distinct[form]

    def _part_frames(self) -> int:
        if not is_converted(self.dataset):  # These parts are signed, so they never change.
            return _FILE_FRAMES
        colour = sum(3 * math.prod(camera.size) for camera in self.colour_cameras)
        features = [f for f in self.dataset.features.values() if f.kind not in ("video", "image")]
        in_rows = sum(math.prod(feature.shape) for feature in features)
        limits = _PART_COLOUR_VALUES // max(colour, 1), _PART_ROW_VALUES // max(in_rows, 1)
        return max(1, min(_FILE_FRAMES, *limits))

    def turn_of(self, camera: Camera) -> dict[str, Any]:
        """Returns the `rotate` and `flip` that lead from a robot's frames to the copy's."""
        given = self.dataset.config.pictures.get(camera.source_key, PictureConfig())
        if not given.applied and (
            earlier := applied_turn(self.dataset.features[camera.source_key])
        ):
            given = _in_sequence(earlier, given)
        return given.model_dump(include={"rotate", "flip"}, exclude_defaults=True)

    def features(self, encoding: Mapping[str, Any] = _DECLARED_ENCODING) -> dict[str, Any]:
        """Returns the features of info.json, with videos declared as `encoding`."""
        features = {key: column.declaration() for key, column in self.columns.by_key.items()}
        for camera in self.colour_cameras:
            features[camera.key] = video_feature(*camera.size, self.dataset.info.fps, **encoding)
            if turn := self.turn_of(camera):
                features[camera.key]["info"][TURN] = turn
        for camera in self.depth_cameras:
            stored = self.dataset.features[camera.source_key]
            axes = {"shape": [*stored.shape[1:], 1], "names": ["height", "width", "channels"]}
            features[camera.key] = stored.declared | (axes if is_converted(self.dataset) else {})
        return features | self.stale.features()

    @cached_property
    def _source_files(self) -> tuple[str, int]:
        """The signature, and the size of the source's files, which takes a request for each."""
        dataset = self.dataset
        names = dataset.source.stored_files(dataset.selection.episode_slots)
        found = io_map(self.catalog.config)(dataset.store.info, names)
        files = [(info.size, info.mtime_ns) for info in found]
        return self._signature(files), sum(size or 0 for size, _ in files)

    @property
    def source_bytes(self) -> int:
        return self._source_files[1]

    def _signature(self, files: list[tuple[int, int]]) -> str:
        """Hashes the source's files and every setting that changes the output.

        The prepared dataset stores it, and is recognised as this job's only while it stays equal.
        """
        dataset = self.dataset
        fits = [self.catalog.streams[c.stream].config.fit for c in self.colour_cameras]
        tasks = {number: texts[-1] for number, texts in dataset.source.task_table.texts.items()}
        inputs = [
            *(dataset.store.location, dataset.config.align, tasks, self.min_psnr, fits),
            *(dataset.episodes.index.tolist(), dataset.episodes.length.tolist(), self.parts),
            *(self.features(_ENCODING), files),
        ]
        inputs += [setting for key in _SIGNED_SETTINGS if (setting := getattr(dataset.config, key))]
        sides = [f.table for f in dataset.features.values() if isinstance(f, SideFeature)]
        inputs += sorted({table.digest for table in sides if table})
        cameras = [dataset.features[camera.source_key] for camera in self.colour_cameras]
        inputs += [[c.key, *astuple(c.correction)] for c in cameras if c.correction != Correction()]
        if is_converted(dataset):
            parts = [column.parts for column in self.columns.by_key.values()]
            inputs += [dataset.info.version, dataset.info.fps, dataset.config.max_age_s]
            inputs += [[(part.feature.key, part.indices) for part in own] for own in parts]
            inputs += [column.lead for column in self.columns.by_key.values() if column.lead]
            inputs += [camera.source_key for camera in self.cameras.values()]
        return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()

    @property
    def origin(self) -> Origin:
        """The record that the prepared dataset keeps of its source."""
        numbers = self.dataset.episodes.index[self.dataset.selection.episode_slots].tolist()
        return Origin(self._source_files[0], numbers, commit=self.dataset.store.commit)


def _in_sequence(first: PictureConfig, second: PictureConfig) -> PictureConfig:
    """Returns the one rotation and flip that do what these two do in turn."""
    # A flip reverses the rotation that follows it, and two unlike flips are half a rotation.
    degrees = first.rotate + (-second.rotate if first.flip else second.rotate)
    flips = [flip for flip in (first.flip, second.flip) if flip]
    degrees += 180 * (len(set(flips)) == 2)
    flip = flips[0] if len(flips) == 1 else None
    return PictureConfig.model_validate({"rotate": degrees % 360, "flip": flip})


def _unsized(catalog: Catalog) -> Catalog:
    """Returns the catalog with each camera at its stored size."""
    cameras = {
        k: replace(s, config=StreamConfig()) for k, s in catalog.streams.items() if s.is_camera
    }
    return replace(catalog, streams=catalog.streams | cameras)
