"""MCAP bags as a dataset: rows at `fps`, each with every topic's latest message."""

import posixpath
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingest.arrays import Ints
from ingest.config import DatasetConfig, LoaderConfig, PictureConfig, limits
from ingest.datasets import sync
from ingest.datasets.features import Feature
from ingest.datasets.file_cache import FileCache
from ingest.datasets.mcap import folders
from ingest.datasets.mcap.bag import Bag
from ingest.datasets.mcap.cameras import CameraRows
from ingest.datasets.mcap.listing import ListedBag, bag_label, list_bags
from ingest.datasets.mcap.rows import BagRows
from ingest.datasets.mcap.scan import scan_file
from ingest.datasets.mcap.survey import typed_facts
from ingest.datasets.pictures import Deferred, Footage, PictureHint, Pictures
from ingest.datasets.recordings.scans import Scan
from ingest.datasets.recordings.source import Description, Recording, RecordingSource
from ingest.datasets.row_faults import RowFaults
from ingest.errors import ConfigError, DataError, did_you_mean
from ingest.storage.files import File, Store
from ingest.storage.retries import retrying

# A topic, a field or a key of the metadata with such a name holds the instruction.
_TASK_NAMES = "task", "instruction", "language_instruction", "task_description", "prompt"


@dataclass
class _DriverOnly:
    """Holds the listing for `list_episodes`. A worker gets it empty."""

    bags: Sequence[ListedBag] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return _DriverOnly, ()


class McapSource(RecordingSource, sync.SyncedSource):
    """A bag, or a folder of bags.

    Args:
        log_time: The topics whose stamps are ignored.
    """

    format = "mcap"
    scan_revision = 2
    is_self_describing = True  # So that a stream may name a feature that is not declared.

    def __init__(
        self,
        store: Store,
        config: DatasetConfig,
        loader: LoaderConfig,
        *,
        log_time: Sequence[str] = (),
    ) -> None:
        if not (isinstance(log_time, list | tuple) and all(isinstance(t, str) for t in log_time)):
            raise ConfigError(f"format_args.log_time is {log_time!r}. Give a list of topics.")
        self._by_log_time = tuple(log_time)
        super().__init__(store, config, loader)
        if self._named_task:  # The setting names a topic, and is no instruction itself.
            self.config = config.model_copy(update={"task": None})

    def scan(self, file: File) -> Scan:
        if posixpath.basename(file.name) == folders.METADATA:
            return Scan(folders.read_metadata(file))
        found = scan_file(file)
        overview = Bag(file.label, [found]).overview(self._by_log_time)
        return replace(found, summary=found.summary | {"overview": overview})

    def describe(self, files: FileCache) -> Description:
        bags, survey = list_bags(self, files, self._by_log_time)
        if all(bag.fault for bag in bags):
            raise DataError(f"episode 0: {bags[0].fault}")
        self._listed, self._features = _DriverOnly(bags), survey.features()
        self.warnings = survey.warnings(self._features)
        self._clocks = list(dict.fromkeys(bag.clocks for bag in bags))
        numbers = {clocks: number for number, clocks in enumerate(self._clocks)}
        self._clocks_of = np.array([numbers[bag.clocks] for bag in bags], np.int32)
        self._splits = {slot: bag.names for slot, bag in enumerate(bags) if len(bag.names) > 1}
        self._check_topics()
        self.max_ages = self._max_ages()
        self._named_task, self._task_keys = self._find_tasks()
        declared = {key: f for key, f in self._features.items() if f.is_declared}
        intervals = [f.interval_s for f in declared.values() if f.is_camera and f.interval_s]
        others = [f.interval_s for f in declared.values() if f.interval_s]
        interval_s = max(intervals, default=0.0) or min(others, default=0.0)
        return Description(
            {key: feature.declared for key, feature in declared.items()},
            usual_fps=float(f"{1 / interval_s:.2g}") if interval_s else None,
            pictures={
                key: PictureHint(PictureConfig(channels=f.channels), "its messages say so", True)
                for key, f in declared.items()
                if f.channels
            },
        )

    def list_episodes(self, files: FileCache, cameras: Collection[Feature]) -> Iterable[Recording]:
        bags, fps = self._listed.bags or list_bags(self, files, self._by_log_time)[0], self.info.fps
        facts = typed_facts([bag.facts for bag in bags])
        starts = [bag.span.first_row(fps) for bag in bags]
        self._starts = np.array(starts, np.int64)
        for slot, (bag, start) in enumerate(zip(bags, starts, strict=True)):
            # The last row is the first that takes the last message.
            stop = min(
                bag.span.stop, bag.span.last + round(sync.SECOND / fps) - 2 * sync.ROUNDING_NS
            )
            length = sync.row_count(start, max(stop, start), fps)
            found = Recording(bag.names[0], length, facts=facts[slot], fault=bag.fault)
            try:
                if length > limits.FILE_FRAMES:
                    raise DataError(
                        f"{bag_label(self.store, bag.names)} spans {length / fps:,.0f} s, over the "
                        f"limit of {limits.FILE_FRAMES:,} rows. If its clock jumps, cut it there."
                    )
                yield found if bag.fault else replace(found, tasks=self._tasks(slot, bag, length))
            except DataError as error:
                yield replace(found, fault=str(error))

    def columns(self, files: FileCache, episode_slot: int) -> tuple[str, Collection[str]]:
        return bag_label(self.store, self._names_of(episode_slot)), {*self._features, "task_index"}

    def read(
        self, files: FileCache, episode_slot: int, keys: Sequence[str]
    ) -> Mapping[str, NDArray[Any]]:
        rows = self._rows(files, episode_slot)
        return {key: rows.values(key) for key in keys}

    def task_numbers(self, files: FileCache, episode_slot: int) -> Ints:
        rows = self._rows(files, episode_slot)
        return rows.instructions(next(k for k in self._task_keys if k in rows.bag.offers))[1]

    def row_faults(
        self, files: FileCache, episode_slot: int, keys: Collection[str]
    ) -> dict[str, RowFaults]:
        rows = self._rows(files, episode_slot)
        return {k: found for k in keys if k in self._features and (found := rows.faults(k))}

    def topics(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for key, feature in self._features.items():
            found.setdefault(feature.topic, []).append(key)
        return found

    def timing(self, files: FileCache, episode_slot: int, key: str) -> sync.Timing:
        return self._rows(files, episode_slot).timing(key)

    def pictures(
        self, files: FileCache, episode_slot: int, camera: Feature, frames: Ints
    ) -> Pictures:
        names = self._names_of(episode_slot)
        found = self._camera(files, episode_slot, camera)
        return found.pictures(camera, frames, lambda number: self.file(files, names[number]))

    def deferred_pictures(
        self, files: FileCache, episode_slot: int, camera: Feature, frames: Ints
    ) -> Pictures | Sequence[Deferred]:
        # Remote reads are not deferred, since the decoding would wait for each of them.
        if self.store.is_remote or not self._camera(files, episode_slot, camera).form.step:
            return self.pictures(files, episode_slot, camera, frames)
        read = partial(retrying(self.loader.retry_s), self.pictures, files, episode_slot, camera)

        def picture(at: int) -> Any:
            return read(frames[at : at + 1])[0]

        return [partial(picture, at) for at in range(len(frames))]

    def footage(self, files: FileCache, episode_slot: int, camera: Feature) -> Footage:
        footage = super().footage(files, episode_slot, camera)
        found = self._camera(files, episode_slot, camera)
        return replace(footage, gop=found.gop, gops=found.gops()) if camera.is_video else footage

    def probe_gop(self, episode_slot: int, camera: Feature) -> int:
        return self._camera(FileCache(self.loader), episode_slot, camera).gop

    def picture_size(
        self, files: FileCache, episode_slot: int, camera: Feature
    ) -> tuple[int, int] | None:
        form = self._camera(files, episode_slot, camera).form
        return form.height, form.width

    def rows_version(self, files: FileCache, episode_slot: int) -> str:
        return "|".join(self.file(files, name).version() for name in self._names_of(episode_slot))

    def stored_files(self, episode_slots: Ints) -> list[str]:
        return [name for slot in np.unique(episode_slots).tolist() for name in self._names_of(slot)]

    def _names_of(self, episode_slot: int) -> list[str]:
        return self._splits.get(int(episode_slot)) or [self.file_name(episode_slot)]

    def _rows(self, files: FileCache, episode_slot: int) -> BagRows:
        names, length = self._names_of(episode_slot), int(self.episodes.length[episode_slot])
        build = partial(self._new_rows, files, episode_slot, names, length)
        return files.memory.get((self.store.run_id, "bag", int(episode_slot)), build)

    def _new_rows(self, files: FileCache, slot: int, names: list[str], length: int) -> BagRows:
        scans = [self.scanned(files, name) for name in names]
        bag = Bag(bag_label(self.store, names), scans, self._clocks[self._clocks_of[slot]])
        times = sync.row_times(int(self._starts[slot]), length, self.info.fps)
        return BagRows(bag, times, self._features, self.max_ages)

    def _camera(self, files: FileCache, episode_slot: int, camera: Feature) -> CameraRows:
        key = self.store.run_id, "camera", int(episode_slot), camera.key
        return files.memory.get(key, lambda: CameraRows(self._rows(files, episode_slot), camera))

    def _check_topics(self) -> None:
        """Refuses a setting that names a topic which no bag has."""
        topics, ages = {f.topic for f in self._features.values()}, self.config.max_age_s
        for setting, names, known in (
            ("format_args.log_time", self._by_log_time, topics),
            ("max_age_s", ages if isinstance(ages, dict) else (), {*topics, *self._features}),
        ):
            if unknown := [name for name in names if name not in known]:
                raise ConfigError(
                    f"{setting} lists {unknown[0]!r}, which no bag has. "
                    + did_you_mean(unknown[0], topics)
                )

    def _max_ages(self) -> dict[str, float]:
        found = {}
        for key, feature in self._features.items():
            limit = sync.configured_max_age_s(self.config.max_age_s, key, feature.is_text)
            if limit or not feature.is_text:
                found[key] = limit or sync.automatic_max_age_s(feature.interval_s)
        return found

    def _find_tasks(self) -> tuple[bool, list[str]]:
        """Returns whether `task` names a topic, and the features that may hold the instruction."""
        texts = {key: f.topic for key, f in self._features.items() if f.is_text}
        task = self.config.task or ""
        if task in texts:
            return True, [task]
        if re.fullmatch(r"/[\w/.]+", task):
            raise ConfigError(
                f"task is {task!r}, but no bag has such a text. {did_you_mean(task, texts)}"
            )
        last_words = {key: re.split("[/.]", key.removesuffix(".data"))[-1] for key in texts}
        found = [key for name in _TASK_NAMES for key in texts if last_words[key] == name]
        return False, sorted(found, key=lambda key: key.count("/"))  # /task before /planner/task.

    def _tasks(self, slot: int, bag: ListedBag, length: int) -> list[str]:
        """Returns a bag's instructions: those of a topic, or else that of its metadata."""
        key = next((key for key in self._task_keys if key in bag.texts), None)
        if key is None and self._named_task:
            raise DataError(
                f"{bag_label(self.store, bag.names)} has no message of {self._task_keys[0]!r}, "
                "which task names. Give task the instruction itself."
            )
        if key is None or bag.texts[key] == "":
            return [bag.facts[name] for name in _TASK_NAMES if name in bag.facts][:1]
        if (text := bag.texts[key]) is not None:  # It holds throughout, whenever it was sent.
            return [text]
        return self._new_rows(FileCache(self.loader), slot, bag.names, length).instructions(key)[0]
