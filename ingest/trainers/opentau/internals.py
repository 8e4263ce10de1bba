"""Runs OpenTau's `__getitem__` in the workers, on rows and frames that we have read.

That method defines OpenTau's samples: its resizing, padding, subgoals and dropout rules. It reads
through private methods, and has no public extension point. This module replaces them, and is the
only one to name them. `check_seam` refuses a release in which they have changed.
"""

import copy
import functools
import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import ingest
from ingest.trainers.batches import Sample
from ingest.trainers.launcher import import_seam, refuse, require_names
from ingest.trainers.settings import applied_pictures

TESTED = "opentau 0.14.0"
_SEAM = {
    "LeRobotDataset.__getitem__": ["self", "idx"],
    "LeRobotDataset.get_episodes_file_paths": ["self"],
    "LeRobotDataset._get_feature_mapping_key": ["self"],
    "LeRobotDataset._get_name_map": ["self", "strict"],
    "LeRobotDataset._resolve_task": ["self", "task_idx"],
    "LeRobotDataset._query_hf_dataset": ["self", "hard_indices"],
    "LeRobotDataset._query_videos": ["self", "query_timestamps", "ep_idx"],
}
_IDS = "index", "episode_index", "frame_index", "task_index"
_OPTIONAL_FEATURES = "timestamp", "response", "memory", "mistake"
Offsets = dict[str, tuple[int, ...]]  # By stored feature, the offsets of the rows that it reads.


def check_seam() -> None:
    """Raises unless OpenTau has the private methods and attributes that this module uses."""
    dataset = import_seam("opentau.datasets.lerobot_dataset", _SEAM, TESTED).LeRobotDataset
    require_names(dataset.__init__, ["_overlay"], TESTED)
    require_names(dataset._get_name_map, ["_data_features_name_mapping"], TESTED)
    wrapper = {"_TaggedDataset.__getitem__": ["self", "idx"]}
    tagged = import_seam("opentau.datasets.dataset_mixture", wrapper, TESTED)._TaggedDataset
    require_names(tagged.__getitem__, ["_base"], TESTED)


@dataclass(frozen=True)
class Member:
    """One dataset of an OpenTau mixture."""

    index: int
    tagged: Any  # The wrapper that the mixture holds.
    dataset: Any  # The `LeRobotDataset` inside that.
    rows: np.ndarray | None  # The rows of this split, or None for all.
    tags: dict[str, Any]  # The keys that the wrapper adds to each sample.
    weight: float

    @property
    def name(self) -> str:
        return str(self.tags["dataset_repo_id"])

    def cameras(self) -> dict[str, str | None]:
        """Returns each camera of the policy with its stored feature, or None if it is blank."""
        roles = (f"camera{number}" for number in range(self.dataset.num_cams))
        return {role: self.dataset._get_name_map().get(role) for role in roles}

    def numeric_sources(self) -> dict[str, Any]:
        """Returns the `sources` of the state and the actions, for an ingest config."""
        dataset, mapping = self.dataset, self.dataset._get_name_map()
        indices = {"state": dataset.state_index, "actions": dataset.action_index}
        return {role: {"key": mapping[role], "indices": dims} for role, dims in indices.items()}

    def config_entry(self) -> dict[str, Any]:
        """Returns the dataset's entry for an ingest config."""
        dataset = self.dataset
        return {
            "path": str(dataset.root),
            "name": self.name,
            "weight": self.weight,
            "episodes": dataset.episodes,
            "tolerance_s": dataset.tolerance_s,
            "skip_timestamp_check": dataset.skip_timestamp_check,
            **applied_pictures(dataset.meta.features),
        }

    def offsets(self) -> Offsets:
        """Returns the window of each stored feature that OpenTau's sample reads."""
        dataset, mapping = self.dataset, self.dataset._get_name_map()
        cameras = set(self.cameras().values())
        others = {key for role, key in mapping.items() if "camera" not in role}
        offsets = {}
        for key in dataset.features:
            seconds = dataset.delta_timestamps_params[0].get(key, [0.0])
            rows = np.round(np.asarray(seconds) * dataset.fps, 6)
            if key in cameras:  # A time between two frames may round to either.
                nearest = {*np.ceil(rows - 0.5), *np.floor(rows + 0.5)}
                offsets[key] = tuple(sorted(map(int, nearest)))
            elif key in {*others, *_OPTIONAL_FEATURES} and key not in _IDS:
                offsets[key] = tuple(range(math.floor(min(0, *rows)), math.ceil(max(0, *rows)) + 1))
        return offsets

    def frame_ranges(self, given: Mapping[int, Sequence[tuple[int, int]]]) -> dict[int, list[Any]]:
        """Returns each episode's frame ranges that are both in this split and in `given`."""
        assert self.rows is not None
        is_in = np.zeros(len(self.dataset), bool)
        is_in[self.rows] = True
        ranges = {}
        for episode in self.dataset.episodes:
            start, stop = _row_range(self.dataset, episode)
            is_given = np.zeros(stop - start, bool)
            for first, last in given.get(episode, [(0, stop - start)]):
                is_given[first:last] = True
            edges = np.diff(is_in[start:stop] & is_given, prepend=False, append=False)
            ranges[episode] = np.flatnonzero(edges).reshape(-1, 2).tolist()
        return ranges

    def worker_copy(self) -> Any:
        """Returns the dataset without its rows, and independent of OpenTau's global name table."""
        dataset, light = self.dataset, copy.copy(self.dataset)
        light.hf_dataset, light._data_features_name_mapping = None, dataset._get_name_map()
        light._get_feature_mapping_key = functools.partial(str, dataset._get_feature_mapping_key())
        return light

    def stock_sample(self, episode: int, frame: int) -> Sample:
        row = _row_range(self.dataset, episode)[0] + frame
        return dict(self.tagged[row if self.rows is None else int(np.argmax(self.rows == row))])


def members_of(mixture: Any, with_empty: bool = False) -> list[Member]:
    """Unwraps the datasets of a mixture. Those with no frames need `with_empty`."""
    members = []
    for index, tagged in enumerate(mixture.datasets):
        name, dataset, rows = mixture.dataset_names[index], tagged._base, None
        if isinstance(dataset, torch.utils.data.Subset):
            rows, dataset = np.array(dataset.indices, np.int64), dataset.dataset
        refuse(
            {f"the videos.source_repo of {name!r}": dataset._overlay},
            "It reads videos from a dataset's own folder. Copy them there.",
        )
        tags = {"dataset_repo_id": name, "dataset_index": mixture.meta.dataset_to_norm_index[name]}
        members.append(Member(index, tagged, dataset, rows, tags, mixture.dataset_weights[index]))
    return [member for member in members if len(member.tagged) or with_empty]


def _row_range(dataset: Any, episode: int) -> tuple[int, int]:
    """Returns an episode's first row in the dataset, and one past its last."""
    bounds, index = dataset.episode_data_index, dataset.epi2idx[episode]
    return int(bounds["from"][index]), int(bounds["to"][index])


@dataclass(frozen=True)
class WorkerMember:
    """What a worker needs of one `Member`."""

    dataset: Any
    tags: dict[str, Any]
    offsets: Offsets
    streams: dict[str, str]  # Each stored feature's stream in a sample.
    subgoal_streams: dict[str, str]  # The same, in a sample that was fetched by index.
    first_index: int  # Of this dataset's first frame, among those that are fetched by index.
    config: ingest.DatasetConfig


def make_sample(
    members: list[WorkerMember], by_index: ingest.IndexedDataset, sample: Sample
) -> Sample:
    """Makes OpenTau's sample from ours. `by_index` fetches the frames outside its windows."""
    member = members[sample["dataset_index"]]
    dataset, reader = member.dataset, _SampleReader(member, by_index, sample)
    dataset.hf_dataset, dataset._query_hf_dataset = reader, reader.query_rows
    dataset._query_videos = reader.query_videos
    if member.config.prompts:
        dataset._resolve_task = lambda task_idx: sample["task"]
    # The method's decorator is skipped, since it answers any error with another, random sample.
    get_item = inspect.unwrap(type(dataset).__getitem__)
    return dict(get_item(dataset, reader.row)) | member.tags


class _SampleReader:
    """Answers OpenTau's reads for one sample. Rows are numbered as in its dataset."""

    def __init__(
        self, member: WorkerMember, by_index: ingest.IndexedDataset, sample: Sample
    ) -> None:
        self._member, self._by_index, self._sample = member, by_index, sample
        self._meta = member.dataset.meta
        self._start, self._stop = _row_range(member.dataset, int(sample["episode_index"]))
        self.row = self._start + int(sample["episode_row"])
        self._fetched: dict[int, Sample] = {}

    def __getitem__(self, row: int) -> Sample:
        """Returns a row of the table. OpenTau reads only images from any row but the sample's."""
        images = [key for key in self._meta.image_keys if key in self._member.streams]
        if row != self.row:
            return {key: self._frame(key, row) for key in images}
        item: Sample = {key: torch.tensor(self._sample[key]) for key in _IDS}
        for key, stream in self._member.streams.items():
            if key in images:
                item[key] = self._frame(key, row)
            elif key not in self._meta.video_keys:
                value = self._sample[stream][self._member.offsets[key].index(0)]
                item[key] = value if isinstance(value, str) else torch.tensor(value)
        # OpenTau augments even the cameras that it then throws away.
        unused = [key for key in self._meta.camera_keys if key not in self._member.streams]
        return item | {key: torch.zeros(3, 8, 8) for key in unused}

    def select(self, rows: list[int]) -> dict[str, list[torch.Tensor]]:
        """Returns the sample's episode, which is all that OpenTau selects rows for."""
        return {"episode_index": [torch.tensor(self._sample["episode_index"])]}

    def query_rows(self, rows: Mapping[str, np.ndarray]) -> dict[str, torch.Tensor]:
        values = {}
        for key in rows.keys() & self._member.streams.keys() - set(self._meta.video_keys):
            if key in self._meta.image_keys:
                values[key] = torch.stack([self._frame(key, row) for row in rows[key].tolist()])
                continue
            # With linear resampling, OpenTau may reach one row further, and give it no weight.
            offsets = self._member.offsets[key]
            steps = np.clip(rows[key] - self.row, offsets[0], offsets[-1]) - offsets[0]
            values[key] = torch.from_numpy(self._sample[self._member.streams[key]][steps])
        return values

    def query_videos(self, seconds: Mapping[str, np.ndarray], episode: int) -> dict[str, Any]:
        values, fps = {}, self._member.dataset.fps
        for key in seconds.keys() & self._member.streams.keys():
            # OpenTau rounds on the file's clock, which decides a time midway between two frames.
            first_s = self._meta.episodes[episode].get(f"videos/{key}/from_timestamp") or 0.0
            in_file = ((np.asarray(seconds[key], np.float64) + first_s) * fps).round()
            rows = self._start + in_file.astype(int) - round(first_s * fps)
            # OpenTau's resize rounds by the layout in memory, so this matches its decoder's.
            is_torchcodec = self._member.dataset.video_backend == "torchcodec"
            layout = torch.channels_last if is_torchcodec else torch.contiguous_format
            frames = torch.cat([self._bytes(key, row)[None] for row in rows.tolist()])
            frames = frames.contiguous(memory_format=layout)
            values[key] = (frames / 255).squeeze(0)
        return values

    def _clamp(self, row: int) -> int:
        return min(max(row, self._start), self._stop - 1)

    def _frame(self, key: str, row: int) -> torch.Tensor:
        return self._bytes(key, row).contiguous() / 255

    def _bytes(self, key: str, row: int) -> torch.Tensor:
        """Returns a uint8 frame [C, H, W] from the sample's window, or else fetches it."""
        member = self._member
        window_rows = [self._clamp(self.row + offset) for offset in member.offsets[key]]
        if row in window_rows:
            pixels = self._sample[member.streams[key]][window_rows.index(row)]
        else:
            row = self._clamp(row + member.config.camera_lag.get(key, 0))
            if row not in self._fetched:
                self._fetched[row] = self._by_index[member.first_index + row]
            pixels = self._fetched[row][member.subgoal_streams[key]][0]
        return torch.from_numpy(pixels)
