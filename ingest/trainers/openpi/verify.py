"""Compares each dataset's samples and statistics with openpi's, for `--ingest.verify`."""

import dataclasses
import os
from collections.abc import Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any, NoReturn

import numpy as np
import torch

import ingest
from ingest.trainers import settings, verify
from ingest.trainers.batches import Batch, Sample, TrainerLoader, unpack
from ingest.trainers.openpi.data import TrainingData
from ingest.trainers.openpi.samples import NORMALISED
from ingest.trainers.openpi.statistics import NAMES
from ingest.trainers.options import NO_SERVING
from ingest.trainers.verify import Check, SampleCheck, SampleId, Skipped, StatisticsCheck

_MEASURED_FRAMES = 200  # The stock loader decodes video for its statistics too.
_HISTOGRAM_BINS = 5000  # openpi takes its quantiles from a histogram.


def verify_data(stock: ModuleType, data: TrainingData) -> NoReturn:
    """Compares each dataset that the stock loader can read, and exits."""
    config, switched_off = verify.without_extensions(data.config, "rescale")
    switched_off += ["sample.fps"] if config.sample.fps not in (None, "native") else []
    config = config.replace({"sample.fps": "native", "sample.streams.*.allow_unlike_units": True})
    datasets = ingest.describe(config)["datasets"]
    used = {index: dataset for index, dataset in enumerate(datasets) if dataset["share"]}
    unmasked = {index: _unmasked_images(data, config, datasets, index) for index in used}
    cameras = sorted(set[str]().union(*unmasked.values()))

    def checks() -> Iterator[Check]:
        if switched_off:
            yield Skipped(", ".join(switched_off), "Switched off, as the stock loader lacks it.")
        for index, dataset in used.items():
            name = dataset["name"]
            if not (dataset["version"].startswith("v2.") and os.path.isdir(dataset["path"])):
                yield Skipped(name, "The stock loader reads only v2.0 and v2.1 from a folder.")
                continue
            try:
                reference = _StockDataset(stock, data, config, index, dataset["path"])
                is_padded = reference.is_padded()
            except Exception as error:
                yield Skipped(
                    name, f"The stock loader cannot read it ({verify.format_error(error)})."
                )
                continue
            if data.options.serve == NO_SERVING and is_padded:
                yield Skipped(name, "The stock loader has no pad_to.")
                continue
            loader = data.make_loader(verify.draw_only_from(config, index), "numpy")
            blank = dict.fromkeys({*cameras} - unmasked[index], "this dataset has no such camera")
            yield SampleCheck(name, TrainerLoader(loader, unpack), reference.stock_batch, blank)
            yield from reference.statistics_checks(name)

    verify.run_checks(checks(), data.options.verify, cameras)


def _unmasked_images(
    data: TrainingData, config: ingest.Config, datasets: list[dict[str, Any]], index: int
) -> set[str]:
    """Returns the keys of the model's images that are not masked in a dataset."""
    first = sum(dataset["frames"] for dataset in datasets[:index])
    with suppress(ingest.DataError):  # The comparison will report it.
        sample = ingest.dataset(config)[first] | {"episode_row": 0, "position": 0}
        mapped = unpack(data.make_mapper()(sample))
        return {f"image/{key}" for key in mapped["image"] if mapped["image_mask"].get(key, True)}
    return set()


class _StockDataset:
    """openpi's dataset, with the names and the sizes that the mixture gives its features."""

    def __init__(
        self, stock: ModuleType, data: TrainingData, config: ingest.Config, index: int, path: str
    ) -> None:
        from lerobot.common.datasets.lerobot_dataset import LeRobotDatasetMetadata

        self._stock, self._data, self._config, self._index = stock, data, config, index
        self._streams = config.sample.streams or {}
        meta = LeRobotDatasetMetadata(path)  # An absolute path serves as a repo_id.
        sources = {key: settings.stored_sources(config, index, key) for key in self._streams}
        self._sources = {
            key: s for key, s in sources.items() if all(k in meta.features for k, _ in s)
        }
        sequences = [
            stored
            for key in data.data_config.action_sequence_keys
            for stored, _ in self._sources.get(key, ())
        ]
        local = dataclasses.replace(data.data_config, repo_id=path, action_sequence_keys=sequences)
        model = data.train_config.model
        self._rows = stock.create_torch_dataset(local, model.action_horizon, model)
        self._lengths = {n: episode["length"] for n, episode in meta.episodes.items()}
        starts = np.cumsum([0, *self._lengths.values()]).tolist()
        self._starts = dict(zip(self._lengths, starts, strict=False))
        # The stock side must treat a mixture's absent cameras as a served policy does.
        self._data_config = dataclasses.replace(
            data.data_config, repack_transforms=data.repack_transforms()
        )

    def __getitem__(self, row: int) -> Sample:
        item = self._rows[row]
        streams = {key: self._stream(item, key) for key in self._streams}
        for key, ((stored, _), *_) in self._sources.items():
            if f"{stored}_is_pad" in item:
                streams[f"{key}_is_pad"] = item[f"{stored}_is_pad"]
        return {**item, **streams}

    def is_padded(self) -> bool:
        """Tells whether `pad_to` widens any stream of this dataset."""
        item = self[0]
        widths = {key: self._streams[key].pad_to for key in self._sources}
        return any(width and item[key].shape[-1:] != (width,) for key, width in widths.items())

    def stock_batch(self, ids: list[SampleId]) -> Batch:
        dataset = self._stock.transform_dataset(self, self._data_config)
        samples = [
            verify.flatten_keys(dataset[self._starts[sample.episode_index] + sample.frame_index])
            for sample in verify.seed_each(ids, self._config.loader.seed)
        ]
        return {key: np.stack([np.asarray(s[key]) for s in samples]) for key in samples[0]}

    def statistics_checks(self, name: str) -> Iterator[StatisticsCheck]:
        """Computes both sides' statistics over the end of the longest episode."""
        from openpi import transforms
        from openpi.shared.normalize import RunningStats

        entry = self._config.mixture.datasets[self._index]
        allowed = set(entry.episodes or self._lengths) - set(entry.exclude_episodes)
        episode = max(allowed, key=self._lengths.__getitem__)
        frames = range(self._lengths[episode])[-_MEASURED_FRAMES:]
        selection = {"episodes": [episode], "exclude_episodes": [], "drop_first": frames.start}
        config = settings.without_rules(settings.without_validation(self._config))
        config = settings.with_padded_windows(config)
        config = settings.edit_datasets(config, self._index, **settings.WHOLE_EPISODES | selection)
        ours = self._data.measure(verify.draw_only_from(config, self._index), len(frames))
        data = self._data_config
        chain = transforms.compose([*data.repack_transforms.inputs, *data.data_transforms.inputs])
        samples = (chain(self[self._starts[episode] + frame]) for frame in frames)
        numbers = [{key: np.asarray(s[key], float) for key in NORMALISED} for s in samples]
        for key in NORMALISED if len(frames) > 1 else ():
            rows = np.vstack([sample[key] for sample in numbers])
            running = RunningStats()
            running.update(rows)
            stock = {what: getattr(running.get_statistics(), what) for what in NAMES}
            stock |= {"min": rows.min(axis=0), "max": rows.max(axis=0)}
            bounds = {"q01": _quantile_bound(rows, 0.01), "q99": _quantile_bound(rows, 0.99)}
            title = f"{name}'s {key} in {len(frames)} frames of episode {episode}"
            unpadded = {what: ours[key][what][: rows.shape[1]] for what in stock}
            yield StatisticsCheck(title, {key: unpadded}, {key: stock}, bounds)

    def _stream(self, item: Sample, key: str) -> Any:
        if key not in self._sources:
            return None
        parts = [
            item[stored] if indices is None else item[stored][..., indices]
            for stored, indices in self._sources[key]
        ]
        value, stream = parts[0] if len(parts) == 1 else torch.cat(parts, -1), self._streams[key]
        if stream.size and key in self._data.cameras and value.shape[-2:] != stream.size:
            frames = (value * 255).round().to(torch.uint8)
            return torch.from_numpy(ingest.resize(frames, stream.size, stream.fit)).float() / 255
        return value


def _quantile_bound(rows: np.ndarray, level: float) -> Any:
    """Returns how far a quantile may differ, as a fraction of each dimension's range.

    We interpolate between two values, and openpi takes the edge of a bin that holds one of them.
    """
    low, high = (np.quantile(rows, level, axis=0, method=m) for m in ("lower", "higher"))
    whole = np.ptp(rows, axis=0)
    return (high - low) / np.where(whole > 0, whole, 1) + 2 / _HISTOGRAM_BINS
