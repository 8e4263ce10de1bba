"""`--ingest.verify` for openpi: each dataset's samples and statistics, against openpi's own."""

import dataclasses
import os
from collections.abc import Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any, NoReturn

import numpy as np
import torch

import ingest
from ingest.trainers import settings
from ingest.trainers.batches import Batch, Sample, TrainerLoader, flatten, seed_generators, unpack
from ingest.trainers.openpi.data import Data, stored_sources
from ingest.trainers.openpi.samples import NORMALISED
from ingest.trainers.openpi.statistics import NAMES
from ingest.trainers.serving import NO_SERVING
from ingest.trainers.verify import Check, Place, Samples, Skipped, Statistics, alone, verify

_MEASURED_FRAMES = 200  # The stock loader decodes video for its statistics too.
_HISTOGRAM_BINS = 5000  # From which openpi takes its quantiles.
_NOT_IN_STOCK = "transform", "rescale", "poses", "prompts", "camera_lag"


def verify_data(stock: ModuleType, data: Data) -> NoReturn:
    """Compares each dataset that the stock loader can read, and exits."""
    config, switched_off = _comparable(data.config)
    datasets = ingest.describe(config)["datasets"]
    used = {number: dataset for number, dataset in enumerate(datasets) if dataset["share"]}
    shown = {number: _shown_images(data, config, datasets, number) for number in used}
    cameras = sorted(set[str]().union(*shown.values()))

    def checks() -> Iterator[Check]:
        if switched_off:
            yield Skipped(", ".join(switched_off), "Switched off, as the stock loader lacks it.")
        for number, dataset in used.items():
            name = dataset["name"]
            if not (dataset["version"].startswith("v2.") and os.path.isdir(dataset["path"])):
                yield Skipped(name, "The stock loader reads only v2.0 and v2.1 from a folder.")
                continue
            try:
                theirs = _StockDataset(stock, data, config, number, dataset["path"])
                is_padded = theirs.is_padded()
            except Exception as error:
                cause = f"{type(error).__name__}: {error}".splitlines()[0]
                yield Skipped(name, f"The stock loader cannot read it ({cause}).")
                continue
            if data.options.serve == NO_SERVING and is_padded:
                yield Skipped(name, "The stock loader has no pad_to.")
                continue
            loader = data.loader(alone(config, number), False, format="numpy", rank=0, world_size=1)
            blank = dict.fromkeys({*cameras} - shown[number], "this dataset has no such camera")
            yield Samples(name, TrainerLoader(loader, unpack), theirs.batch, blank)
            yield from theirs.statistics(name)

    verify(checks(), data.options.verify, cameras)


def _comparable(config: ingest.Config) -> tuple[ingest.Config, list[str]]:
    """Switches off the settings that change samples in a way that the stock side cannot repeat."""
    tree = settings.as_tree(config)
    sample, datasets = tree["sample"], tree["mixture"]["datasets"]
    found = [f"sample.{key}" for key in ("hook", "transforms") if sample.pop(key, None)]
    found += ["sample.fps"] if sample.get("fps") not in (None, "native") else []
    sample["fps"] = "native"
    for section in (*datasets, *sample["streams"].values()):
        found += [key for key in _NOT_IN_STOCK if section.pop(key, None)]
        for key in ("inverse_transform", "delta", "delta_dims"):  # They belong to those.
            section.pop(key, None)
    for stream in sample["streams"].values():
        stream["allow_unlike_units"] = True
    return ingest.parse_config(tree), list(dict.fromkeys(found))


def _shown_images(
    data: Data, config: ingest.Config, datasets: list[dict[str, Any]], number: int
) -> set[str]:
    """Returns the keys of the model's images that are not masked in a dataset."""
    first = sum(dataset["frames"] for dataset in datasets[:number])
    with suppress(ingest.DataError):  # Comparing will report it.
        sample = ingest.dataset(config)[first] | {"episode_row": 0, "position": 0}
        made = unpack(data.transform()(sample))
        return {f"image/{key}" for key in made["image"] if made["image_mask"].get(key, True)}
    return set()


class _StockDataset:
    """openpi's own dataset, with the names, the sizes and the padding that the mixture gives it."""

    def __init__(
        self, stock: ModuleType, data: Data, config: ingest.Config, number: int, path: str
    ) -> None:
        from lerobot.common.datasets.lerobot_dataset import LeRobotDatasetMetadata

        self._stock, self._data, self._config, self._number = stock, data, config, number
        self._streams = config.sample.streams or {}
        meta = LeRobotDatasetMetadata(path)  # An absolute path serves as a repo_id.
        sources = {key: stored_sources(config, number, key) for key in self._streams}
        self._sources = {
            key: own for key, own in sources.items() if all(k in meta.features for k, _ in own)
        }
        sequences = [
            stored
            for key in data.data_config.action_sequence_keys
            for stored, _ in self._sources.get(key, ())
        ]
        own = dataclasses.replace(data.data_config, repo_id=path, action_sequence_keys=sequences)
        model = data.train_config.model
        self._rows = stock.create_torch_dataset(own, model.action_horizon, model)
        self._lengths = {number: episode["length"] for number, episode in meta.episodes.items()}
        starts = np.cumsum([0, *self._lengths.values()]).tolist()
        self._starts = dict(zip(self._lengths, starts, strict=False))
        # The stock side takes a mixture's absent cameras as a served policy does.
        self._data_config = dataclasses.replace(
            data.data_config, repack_transforms=data.repacking()
        )

    def __getitem__(self, index: int) -> Sample:
        item = self._rows[index]
        streams = {key: self._stream(item, key) for key in self._streams}
        for key, ((stored, _), *_) in self._sources.items():
            if f"{stored}_is_pad" in item:
                streams[f"{key}_is_pad"] = item[f"{stored}_is_pad"]
        return {**item, **streams}

    def is_padded(self) -> bool:
        item = self[0]
        widths = {key: self._streams[key].pad_to for key in self._sources}
        return any(width and item[key].shape[-1:] != (width,) for key, width in widths.items())

    def batch(self, places: list[Place]) -> Batch:
        dataset = self._stock.transform_dataset(self, self._data_config)
        samples = []
        for place in places:
            seed_generators(self._config.loader.seed, place.position)
            samples.append(flatten(dataset[self._starts[place.episode_index] + place.frame_index]))
        return {"/".join(k): np.stack([np.asarray(s[k]) for s in samples]) for k in samples[0]}

    def statistics(self, name: str) -> Iterator[Statistics]:
        """Computes both sides' statistics of the end of one episode."""
        from openpi import transforms
        from openpi.shared.normalize import RunningStats

        tree = settings.as_tree(self._config)
        mixture = settings.without_rules(tree["mixture"] | {"validation_fraction": 0})
        dataset = mixture["datasets"][self._number]
        allowed = set(dataset.get("episodes") or self._lengths)
        episode = max(
            allowed - set(dataset.get("exclude_episodes", ())), key=self._lengths.__getitem__
        )
        frames = range(self._lengths[episode])[-_MEASURED_FRAMES:]
        mixture["datasets"] = [dict(own, weight=0) for own in mixture["datasets"]]
        mixture["datasets"][self._number] |= {
            "weight": 1,
            "episodes": [episode],
            "exclude_episodes": [],
            "validation_episodes": None,
            "drop_first": frames.start,
            "drop_last": 0,
            "frame_ranges": {},
        }
        ours = self._data.measure(ingest.parse_config(tree | {"mixture": mixture}), len(frames))
        own = self._data_config
        chain = transforms.compose([*own.repack_transforms.inputs, *own.data_transforms.inputs])
        samples = (chain(self[self._starts[episode] + frame]) for frame in frames)
        numbers = [
            {key: np.asarray(sample[key], float) for key in NORMALISED} for sample in samples
        ]
        for key in NORMALISED if len(frames) > 1 else ():
            rows = np.vstack([sample[key] for sample in numbers])
            running = RunningStats()
            running.update(rows)
            theirs = {what: getattr(running.get_statistics(), what) for what in NAMES}
            theirs |= {"min": rows.min(axis=0), "max": rows.max(axis=0)}
            bounds = {"q01": _quantile_bound(rows, 0.01), "q99": _quantile_bound(rows, 0.99)}
            title = f"{name}'s {key} in {len(frames)} frames of episode {episode}"
            own_width = {what: ours[key][what][: rows.shape[1]] for what in theirs}
            yield Statistics(title, {key: own_width}, {key: theirs}, bounds)

    def _stream(self, item: Sample, key: str) -> Any:
        if key not in self._sources:
            return None
        parts = [
            item[stored] if indices is None else item[stored][..., list(indices)]
            for stored, indices in self._sources[key]
        ]
        value, stream = parts[0] if len(parts) == 1 else torch.cat(parts, -1), self._streams[key]
        if stream.size and key in self._data.cameras and value.shape[-2:] != stream.size:
            frames = (value * 255).round().to(torch.uint8)
            return torch.from_numpy(ingest.resize(frames, stream.size, stream.fit)).float() / 255
        return value


def _quantile_bound(rows: np.ndarray, level: float) -> Any:
    """We interpolate between two values, and openpi takes the edge of a bin that holds one."""
    low, high = (np.quantile(rows, level, axis=0, method=own) for own in ("lower", "higher"))
    whole = np.ptp(rows, axis=0)
    return (high - low) / np.where(whole > 0, whole, 1) + 2 / _HISTOGRAM_BINS
