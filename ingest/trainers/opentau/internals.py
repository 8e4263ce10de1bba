"""Runs OpenTau's own `__getitem__` in the workers, on rows and frames that we have read.

That method holds OpenTau's whole contract: its resizing, padding, subgoals and dropout rules. It
reads through private methods, for which there is no public seam. This file replaces them, and is
the only one to name them. `SEAM` refuses a release in which they have moved.
"""

import copy
import functools
import inspect
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import ingest
from ingest.trainers import settings
from ingest.trainers.batches import Sample, SampleMapper, TrainerLoader, equal_share, unpack
from ingest.trainers.launcher import refuse

TESTED = "opentau 0.14.0"
SEAM = {
    "LeRobotDataset.__getitem__": ["self", "idx"],
    "LeRobotDataset.get_episodes_file_paths": ["self"],
    "LeRobotDataset._get_feature_mapping_key": ["self"],
    "LeRobotDataset._get_name_map": ["self", "strict"],
    "LeRobotDataset._resolve_task": ["self", "task_idx"],
    "LeRobotDataset._query_hf_dataset": ["self", "hard_indices"],
    "LeRobotDataset._query_videos": ["self", "query_timestamps", "ep_idx"],
}
_IDS = "index", "episode_index", "frame_index", "task_index"
_READ_IF_THERE = "timestamp", "response", "memory", "mistake"
# OpenTau casts to float32 itself, and features that share a stream need not mean the same.
_AS_STOCK = {"float_dtype": "float32", "allow_name_mismatch": True}
Offsets = dict[str, tuple[int, ...]]  # By stored feature: the rows around a sample that it needs.


@dataclass(frozen=True)
class Member:
    """One dataset of an OpenTau mixture."""

    number: int
    tagged: Any  # As the mixture holds it.
    dataset: Any  # The `LeRobotDataset` inside that.
    rows: np.ndarray | None  # Those of this split, or None for all.
    tags: dict[str, Any]
    weight: float

    @property
    def frames(self) -> int:
        return len(self.tagged)

    @property
    def name(self) -> str:
        return str(self.tags["dataset_repo_id"])

    def cameras(self) -> dict[str, str | None]:
        """Each camera of the policy, with its stored feature. Without one it is blank."""
        roles = (f"camera{number}" for number in range(self.dataset.num_cams))
        return {role: self.dataset._get_name_map().get(role) for role in roles}

    def numbers(self) -> dict[str, Any]:
        """The sources of the state and the actions, as in a config of ours."""
        dataset, mapping = self.dataset, self.dataset._get_name_map()
        indices = {"state": dataset.state_index, "actions": dataset.action_index}
        return {role: {"key": mapping[role], "indices": own} for role, own in indices.items()}

    def entry(self) -> dict[str, Any]:
        """The dataset's entry in a config of ours."""
        dataset = self.dataset
        return {
            "path": str(dataset.root),
            "name": self.name,
            "weight": self.weight,
            "episodes": dataset.episodes,
            "tolerance_s": dataset.tolerance_s,
            "skip_timestamp_check": dataset.skip_timestamp_check,
        }

    def offsets(self) -> Offsets:
        dataset, mapping = self.dataset, self.dataset._get_name_map()
        cameras = set(self.cameras().values())
        others = {key for role, key in mapping.items() if "camera" not in role}
        found = {}
        for key in dataset.features:
            seconds = dataset.delta_timestamps_params[0].get(key, [0.0])
            rows = np.round(np.asarray(seconds) * dataset.fps, 6)
            if key in cameras:  # A time between two frames may round to either.
                nearest = {*np.ceil(rows - 0.5), *np.floor(rows + 0.5)}
                found[key] = tuple(sorted(map(int, nearest)))
            elif key in {*others, *_READ_IF_THERE} and key not in _IDS:
                found[key] = tuple(range(math.floor(min(0, *rows)), math.ceil(max(0, *rows)) + 1))
        return found

    def frame_ranges(self, given: Mapping[int, Sequence[tuple[int, int]]]) -> dict[int, list[Any]]:
        """Each episode's stretches of this split's rows, within those that the user has `given`."""
        assert self.rows is not None
        is_in = np.zeros(len(self.dataset), bool)
        is_in[self.rows] = True
        found = {}
        for episode in self.dataset.episodes:
            start, stop = _bounds(self.dataset, episode)
            is_given = np.zeros(stop - start, bool)
            for first, last in given.get(episode, [(0, stop - start)]):
                is_given[first:last] = True
            edges = np.diff(is_in[start:stop] & is_given, prepend=False, append=False)
            found[episode] = np.flatnonzero(edges).reshape(-1, 2).tolist()
        return found

    def stock_sample(self, episode: int, frame: int) -> Sample:
        row = _bounds(self.dataset, episode)[0] + frame
        return dict(self.tagged[row if self.rows is None else int(np.argmax(self.rows == row))])


def members_of(mixture: Any, with_empty: bool = False) -> list[Member]:
    found = []
    for number, (tagged, name) in enumerate(
        zip(mixture.datasets, mixture.dataset_names, strict=True)
    ):
        dataset, rows = tagged._base, None
        if isinstance(dataset, torch.utils.data.Subset):
            rows, dataset = np.array(dataset.indices, np.int64), dataset.dataset
        refuse(
            {f"the videos.source_repo of {name!r}": dataset._overlay},
            "It reads videos from a dataset's own folder. Copy them there.",
        )
        tags = {"dataset_repo_id": name, "dataset_index": mixture.meta.dataset_to_norm_index[name]}
        found.append(Member(number, tagged, dataset, rows, tags, mixture.dataset_weights[number]))
    return [member for member in found if member.frames or with_empty]


def loader_for(
    config: ingest.Config,
    members: list[Member],
    *,
    once: bool = False,
    caches_subgoals: bool = True,
    **where: Any,
) -> TrainerLoader:
    """Batches as a DataLoader over the members gives them: endless, or each frame `once`.

    `where` has the rank, the world size and the device.
    """
    offsets = [member.offsets() for member in members]
    windowed, names = _with_streams(config, members, offsets)
    for entry, member in zip(windowed["mixture"]["datasets"], members, strict=True):
        if member.rows is not None:
            entry["frame_ranges"] = member.frame_ranges(
                config.mixture.datasets[member.number].frame_ranges
            )
    # A subgoal is a frame from up to a whole segment later, which is fetched when it is drawn.
    cameras: list[Offsets] = [
        {k: (0,) for k in own if k in m.dataset.meta.camera_keys}
        for m, own in zip(members, offsets, strict=True)
    ]
    single, single_names = _with_streams(config, members, cameras)
    single["mixture"] = settings.without_rules(single["mixture"])
    for entry in single["mixture"]["datasets"]:
        entry |= {"frame_ranges": {}, "drop_first": 0, "drop_last": 0, "camera_lag": {}}
    for entry in windowed["mixture"]["datasets"] if once else ():
        entry |= {"prompts": {}, "weight": None}
    windowed["sample"]["transforms"] = () if once else config.sample.transforms
    if not caches_subgoals:
        single.setdefault("loader", {})["frame_cache_gb"] = 0
    by_index = ingest.dataset(ingest.parse_config(single), split="all")
    starts = np.cumsum([0, *(len(member.dataset) for member in members)]).tolist()
    ours = ingest.parse_config(windowed)
    sources = [
        _Source(
            _without_rows(m.dataset), m.tags, offsets[n], names[n], single_names[n], starts[n], own
        )
        for n, (m, own) in enumerate(zip(members, ours.mixture.datasets, strict=True))
    ]
    if once:
        frames = range(ingest.describe(ours)["frames"])
        where |= {
            "split": "all",
            "sampler": equal_share(frames, where["rank"], where["world_size"]),
        }
    in_workers = SampleMapper(functools.partial(_finish, sources, by_index), ours.loader.seed)
    return TrainerLoader(ingest.loader(ours, map_sample=in_workers, **where), unpack)


def _with_streams(
    config: ingest.Config, members: list[Member], offsets: list[Offsets]
) -> tuple[settings.Tree, list[dict[str, str]]]:
    """Our settings for the members, and for each of them the stream of each stored feature.

    A stream has one shape, and OpenTau gives its samples theirs only afterwards. So features share
    a stream if their type, shape and window are alike, and a dataset leaves the others blank.
    """
    tree = settings.as_tree(config)
    entries = [tree["mixture"]["datasets"][member.number] for member in members]
    streams, names = {}, []
    for entry, member, own in zip(entries, members, offsets, strict=True):
        seen: Counter[str] = Counter()
        names.append(dict[str, str]())
        for key, window in own.items():
            feature = member.dataset.features[key]
            kind = f"{feature['dtype']} {list(feature['shape'])} at {hash(window):x}"
            seen[kind] += 1
            name = names[-1][key] = f"{kind} #{seen[kind]}"
            streams[name] = {"offsets": list(window), "optional": True, **_AS_STOCK}
        entry["sources"] = {name: key for key, name in names[-1].items()}
        if entry.get("weight") is None:
            entry["weight"] = member.weight
    tree["mixture"]["datasets"], tree["sample"] = entries, {"streams": streams, "fps": "native"}
    return tree, names


def _without_rows(dataset: Any) -> Any:
    """A copy for the workers, which also lack OpenTau's global table of name mappings."""
    light = copy.copy(dataset)
    light.hf_dataset, light._data_features_name_mapping = None, dataset._get_name_map()
    light._get_feature_mapping_key = functools.partial(str, dataset._get_feature_mapping_key())
    return light


def _bounds(dataset: Any, episode: int) -> tuple[int, int]:
    """An episode's first row in the dataset, and one past its last."""
    index, at = dataset.episode_data_index, dataset.epi2idx[episode]
    return int(index["from"][at]), int(index["to"][at])


@dataclass(frozen=True)
class _Source:
    """What a worker knows of one member."""

    dataset: Any
    tags: dict[str, Any]
    offsets: Offsets
    streams: dict[str, str]  # By stored feature, in a sample.
    single_streams: dict[str, str]  # The same, in a sample that was fetched by index.
    first_index: int
    config: ingest.DatasetConfig


def _finish(sources: list[_Source], by_index: ingest.IndexedDataset, sample: Sample) -> Sample:
    source = sources[sample["dataset_index"]]
    dataset, reads = source.dataset, _Reads(source, by_index, sample)
    dataset.hf_dataset, dataset._query_hf_dataset = reads, reads.query_rows
    dataset._query_videos = reads.query_videos
    if source.config.prompts:
        dataset._resolve_task = lambda task_idx: sample["task"]
    # Unwrapped, since OpenTau answers any error by taking another sample at random.
    get_item = inspect.unwrap(type(dataset).__getitem__)
    return dict(get_item(dataset, reads.row)) | source.tags


class _Reads:
    """Answers OpenTau's reads for one sample. Rows are numbered as in its dataset."""

    def __init__(self, source: _Source, by_index: ingest.IndexedDataset, sample: Sample) -> None:
        self._source, self._by_index, self._sample = source, by_index, sample
        self._meta = source.dataset.meta
        self._start, self._stop = _bounds(source.dataset, int(sample["episode_index"]))
        self.row = self._start + int(sample["episode_row"])
        self._fetched: dict[int, Sample] = {}

    def __getitem__(self, row: int) -> Sample:
        """A row of the table. Of any row but the sample's, only images are ever asked for."""
        images = [key for key in self._meta.image_keys if key in self._source.streams]
        if row != self.row:
            return {key: self._frame(key, row) for key in images}
        item: Sample = {key: torch.tensor(self._sample[key]) for key in _IDS}
        for key, stream in self._source.streams.items():
            if key in images:
                item[key] = self._frame(key, row)
            elif key not in self._meta.video_keys:
                value = self._sample[stream][self._source.offsets[key].index(0)]
                item[key] = value if isinstance(value, str) else torch.tensor(value)
        # OpenTau augments even the cameras that it then throws away.
        unused = [key for key in self._meta.camera_keys if key not in self._source.streams]
        return item | {key: torch.zeros(3, 8, 8) for key in unused}

    def select(self, rows: list[int]) -> dict[str, list[torch.Tensor]]:
        """OpenTau looks up a window's episode in this way."""
        return {"episode_index": [torch.tensor(self._sample["episode_index"])]}

    def query_rows(self, rows: Mapping[str, np.ndarray]) -> dict[str, torch.Tensor]:
        found = {}
        for key in rows.keys() & self._source.streams.keys() - set(self._meta.video_keys):
            if key in self._meta.image_keys:
                found[key] = torch.stack([self._frame(key, row) for row in rows[key].tolist()])
                continue
            # With linear resampling, OpenTau may reach one row further, and give it no weight.
            offsets = self._source.offsets[key]
            steps = np.clip(rows[key] - self.row, offsets[0], offsets[-1]) - offsets[0]
            found[key] = torch.from_numpy(self._sample[self._source.streams[key]][steps])
        return found

    def query_videos(self, seconds: Mapping[str, np.ndarray], episode: int) -> dict[str, Any]:
        found, fps = {}, self._source.dataset.fps
        for key in seconds.keys() & self._source.streams.keys():
            # OpenTau rounds on the file's clock, which decides a time midway between two frames.
            first_s = self._meta.episodes[episode].get(f"videos/{key}/from_timestamp") or 0.0
            in_file = ((np.asarray(seconds[key], np.float64) + first_s) * fps).round()
            rows = self._start + in_file.astype(int) - round(first_s * fps)
            # OpenTau's resize rounds by the layout in memory, so this is that of its own decoder.
            is_torchcodec = self._source.dataset.video_backend == "torchcodec"
            layout = torch.channels_last if is_torchcodec else torch.contiguous_format
            frames = torch.cat([self._bytes(key, row)[None] for row in rows.tolist()])
            frames = frames.contiguous(memory_format=layout)
            found[key] = (frames / 255).squeeze(0)
        return found

    def _frame(self, key: str, row: int) -> torch.Tensor:
        return self._bytes(key, row).contiguous() / 255

    def _bytes(self, key: str, row: int) -> torch.Tensor:
        source = self._source
        held = [min(max(self.row + o, self._start), self._stop - 1) for o in source.offsets[key]]
        if row in held:
            pixels = self._sample[source.streams[key]][held.index(row)]
        else:
            row = min(max(row + source.config.camera_lag.get(key, 0), self._start), self._stop - 1)
            if row not in self._fetched:
                self._fetched[row] = self._by_index[source.first_index + row]
            pixels = self._fetched[row][source.single_streams[key]][0]
        return torch.from_numpy(pixels)
