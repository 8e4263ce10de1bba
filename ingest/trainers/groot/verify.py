"""GR00T's own loader, for `--ingest.verify` and `--ingest.bench`."""

import copy
import functools
import itertools
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ingest.trainers.batches import Batch, TrainerLoader, seed_generators
from ingest.trainers.bench import Stock
from ingest.trainers.groot.data import Data
from ingest.trainers.verify import Check, Known, Place, Samples, Skipped, Statistics, alone

PIXELS = "inputs/pixel_values"
_SUMS = {"mean": 1e-3, "std": 1e-3}  # GR00T adds up a whole dataset in float32.
_CHANGE_SAMPLES = "transform", "rescale", "prompts", "camera_lag"
_WRAPS = (
    "where history starts before an episode does, the stock loader wraps to the episode's end, "
    "and so shows the future. ingest repeats the first frame."
)
_ANY_TASK = "the stock loader draws any of an episode's tasks. ingest gives the frame's own."


@dataclass
class StockData:
    """It writes statistics into a dataset, so it gets a folder of links in `scratch` for each."""

    build: Callable[[Any, Any], Any]  # The stock one, given a GR00T `Config` and a processor.
    config: Any
    processor: Any
    data: Data
    scratch: Path

    def checks(self, loader: Callable[..., TrainerLoader]) -> Iterator[Check]:
        """Yields each dataset's samples and statistics, and then those of the mixture."""
        data, compared = self.data, 0
        for number, own in enumerate(data.datasets):
            name = f"dataset {own['name']!r}"
            if problem := self._problem(number) or self._changes(number):
                yield Skipped(name, problem)
                continue
            (dataset,) = self._opened([number]).datasets
            ours = loader(alone(data.config, number), rank=0, world_size=1)
            stock_batch = functools.partial(self._batch, dataset)
            yield Samples(name, ours, stock_batch, known=list(self._known(dataset)))
            if data.uses_all_frames(number):
                found, stock = data.statistics_of(number), dataset.get_dataset_statistics()
                yield _statistics(name, found, stock)
                compared += 1
            else:
                yield Skipped(f"the statistics of {name}", "Ours are of the frames in use.")
        if compared == len(data.datasets) > 1 and data.has_groots_weights:
            mixture = self._opened(range(compared))
            yield _statistics("the mixture", data.statistics(), mixture.global_stats[data.tag])
            shares = [own["share"] for own in data.datasets], mixture.weights
            our_shares, stock = (
                {"datasets": {"share": np.divide(own, sum(own))}} for own in shares
            )
            yield Statistics("the mixture's weights", our_shares, stock)

    def to_time(self) -> Stock | None:
        """The loader that `Gr00tTrainer` makes, or None if it cannot read some dataset."""
        numbers, training = range(len(self.data.datasets)), self.config.training
        if any(map(self._problem, numbers)):
            return None
        mixture, workers = self._opened(numbers), training.dataloader_num_workers
        mixture.weights = [own["share"] for own in self.data.datasets]
        mixture.reset_seed(mixture.seed)
        make = functools.partial(
            torch.utils.data.DataLoader,
            mixture,
            self.data.config.loader.batch_size,
            collate_fn=self.processor.collator,
            num_workers=workers,
            multiprocessing_context=self.config.data.multiprocessing_context if workers else None,
        )
        shard = min(min(dataset.shard_lengths) for dataset in mixture.datasets)
        return Stock(make, workers, prefetched=int(shard) * max(workers, 1))

    def _problem(self, number: int) -> str | None:
        own = self.data.datasets[number]
        if not own["version"].startswith("v2"):
            return f"The stock loader cannot read {own['version']}."
        if not Path(own["path"], "meta/modality.json").is_file():
            return "The stock loader needs a local folder with meta/modality.json."
        try:
            self._opened([number]).datasets[0].episode_loader[0]
        except (KeyError, AssertionError, OSError, ValueError) as error:
            return f"The stock loader cannot read it: {error!r}"
        return None

    def _changes(self, number: int) -> str | None:
        sample, dataset = self.data.config.sample, self.data.config.mixture.datasets[number]
        used = [f"sample.{name}" for name in ("hook", "transforms") if getattr(sample, name)]
        used += [name for name in _CHANGE_SAMPLES if getattr(dataset, name)]
        used += ["sample.fps"] * (sample.fps not in ("native", self.data.datasets[number]["fps"]))
        used += ["size"] * any(own.size for own in (sample.streams or {}).values())
        return f"The stock loader has nothing like its {' and '.join(used)}." if used else None

    def _opened(self, numbers: Sequence[int]) -> Any:
        """The stock mixture of some datasets. The processor keeps our statistics."""
        config = copy.deepcopy(self.config)
        config.data.datasets[0].dataset_paths = [str(self._linked(number)) for number in numbers]
        mixture, _ = self.build(config, SimpleNamespace(set_statistics=lambda *_, **__: None))
        for dataset in mixture.datasets:
            dataset.set_processor(self.processor)
        return mixture

    def _linked(self, number: int) -> Path:
        root, links = Path(self.data.datasets[number]["path"]), self.scratch / f"dataset-{number}"
        if not links.exists():
            (links / "meta").mkdir(parents=True)
            for entry in root.iterdir():
                if entry.name != "meta":
                    (links / entry.name).symlink_to(entry.absolute())
            for file in filter(Path.is_file, (root / "meta").iterdir()):
                shutil.copyfile(file, links / "meta" / file.name)
        return links

    def _batch(self, dataset: Any, places: list[Place]) -> Batch:
        episodes, samples = dataset.episode_loader, {}
        at = {own["episode_index"]: n for n, own in enumerate(episodes.episodes_metadata)}
        for episode, own in itertools.groupby(sorted(places), lambda place: place.episode_index):
            rows = episodes[at[episode]]
            for place in own:
                seed_generators(self.data.config.loader.seed, place.position)
                samples[place] = dataset.get_datapoint(rows, place.frame_index)
        return dict(self.processor.collator([samples[place] for place in places]))

    def _known(self, dataset: Any) -> Iterator[Known]:
        modalities = self.data.modalities
        keys = {"video": PIXELS, "state": "inputs/state", "action": "inputs/action"}
        history = {key: -min(modalities[name].delta_indices) for name, key in keys.items()}
        if max(history.values()) > 0 and not dataset.allow_padding:
            yield Known(_WRAPS, lambda key, place: place.frame_index < history.get(key, 0))
        if modalities["language"].modality_keys[0] == "task" and any(
            len(episode["tasks"]) > 1 for episode in dataset.episode_loader.episodes_metadata
        ):
            yield Known(_ANY_TASK, lambda key, _: key.endswith(("input_ids", "attention_mask")))


def _statistics(name: str, ours: Mapping[str, Any], stock: Mapping[str, Any]) -> Statistics:
    """A dataset's files may also hold relative actions that this run does not have."""
    keys = {f"{modality}.{key}": (modality, key) for modality in ours for key in ours[modality]}
    found, expected = ({k: own[m][key] for k, (m, key) in keys.items()} for own in (ours, stock))
    return Statistics(name, found, expected, _SUMS)
