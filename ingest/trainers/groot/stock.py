"""Opens GR00T's stock loader, for `--ingest.verify` and `--ingest.bench`."""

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

from ingest.trainers import verify
from ingest.trainers.batches import Batch, TrainerLoader
from ingest.trainers.bench import StockLoader
from ingest.trainers.groot.data import TrainingData
from ingest.trainers.settings import single_dataset
from ingest.trainers.verify import Check, SampleCheck, SampleId, Skipped, StatisticsCheck

PIXELS = "inputs/pixel_values"
_BOUNDS = {"mean": 1e-3, "std": 1e-3}  # GR00T adds up a whole dataset in float32.
_WRAPS = (
    "where history starts before an episode does, the stock loader wraps to the episode's end, "
    "and so shows the future. ingest repeats the first frame."
)
_ANY_TASK = "the stock loader draws any of an episode's tasks. ingest gives the frame's own."


@dataclass
class StockData:
    """The run's datasets, as the stock loader reads them.

    It writes statistics into a dataset, so for each it gets a folder of links in `scratch`.
    """

    build: Callable[[Any, Any], Any]  # The stock `DatasetFactory.build`, which is unbound.
    factory: Any  # The script's `DatasetFactory`, which holds GR00T's `Config`.
    processor: Any
    data: TrainingData
    scratch: Path

    def checks(self, loader: Callable[..., TrainerLoader]) -> Iterator[Check]:
        """Yields each dataset's samples and statistics, and then those of the mixture."""
        data, compared = self.data, 0
        for index, described in enumerate(data.datasets):
            name = f"dataset {described['name']!r}"
            if reason := self._why_unreadable(index) or self._why_different(index):
                yield Skipped(name, reason)
                continue
            (dataset,) = self._open([index]).datasets
            ours = loader(verify.draw_only_from(data.config, index), rank=0, world_size=1)
            stock_batch = functools.partial(self._batch, dataset)
            yield SampleCheck(name, ours, stock_batch, exemptions=self._exemptions(dataset))
            if data.uses_all_frames(index):
                stock = dataset.get_dataset_statistics()
                yield _statistics_check(name, data.dataset_statistics(index), stock)
                compared += 1
            else:
                yield Skipped(f"the statistics of {name}", "Ours are of the frames in use.")
        if compared == len(data.datasets) > 1 and data.has_stock_weights:
            mixture = self._open(range(compared))
            stock = mixture.global_stats[data.tag]
            yield _statistics_check("the mixture", data.merged_statistics(), stock)
            weights = [d["share"] for d in data.datasets], mixture.weights
            our_shares, stock = ({"datasets": {"share": np.divide(w, sum(w))}} for w in weights)
            yield StatisticsCheck("the mixture's weights", our_shares, stock)

    def loader_to_time(self) -> StockLoader | None:
        """Returns the loader that `Gr00tTrainer` makes, or None if it cannot read some dataset."""
        indices, config = range(len(self.data.datasets)), self.factory.config
        if any(map(self._why_unreadable, indices)):
            return None
        mixture, workers = self._open(indices), config.training.dataloader_num_workers
        mixture.weights = [d["share"] for d in self.data.datasets]
        mixture.reset_seed(mixture.seed)
        make = functools.partial(
            torch.utils.data.DataLoader,
            mixture,
            self.data.config.loader.batch_size,
            collate_fn=self.processor.collator,
            num_workers=workers,
            multiprocessing_context=config.data.multiprocessing_context if workers else None,
        )
        shard = min(min(dataset.shard_lengths) for dataset in mixture.datasets)
        return StockLoader(make, workers, prefetched=int(shard) * max(workers, 1))

    def _why_unreadable(self, index: int) -> str | None:
        described = self.data.datasets[index]
        if not described["version"].startswith("v2"):
            return f"The stock loader cannot read {described['version']}."
        if not Path(described["path"], "meta/modality.json").is_file():
            return "The stock loader needs a local folder with meta/modality.json."
        try:
            self._open([index]).datasets[0].episode_loader[0]
        except (KeyError, AssertionError, OSError, ValueError) as error:
            return f"The stock loader cannot read it: {error!r}"
        return None

    def _why_different(self, index: int) -> str | None:
        """Names the dataset's settings that the stock loader lacks, or returns None."""
        config = single_dataset(self.data.config, index)
        _, used = verify.without_extensions(config, "rescale", "size")
        if config.sample.fps not in ("native", self.data.datasets[index]["fps"]):
            used.append("sample.fps")
        return f"The stock loader has nothing like its {' and '.join(used)}." if used else None

    def _open(self, indices: Sequence[int]) -> Any:
        """Opens the stock mixture of some datasets. The processor keeps our statistics."""
        factory = copy.deepcopy(self.factory)
        factory.config.data.datasets[0].dataset_paths = [str(self._link_folder(i)) for i in indices]
        mixture, _ = self.build(factory, SimpleNamespace(set_statistics=lambda *_, **__: None))
        for dataset in mixture.datasets:
            dataset.set_processor(self.processor)
        return mixture

    def _link_folder(self, index: int) -> Path:
        root, links = Path(self.data.datasets[index]["path"]), self.scratch / f"dataset-{index}"
        if not links.exists():
            (links / "meta").mkdir(parents=True)
            for entry in root.iterdir():
                if entry.name != "meta":
                    (links / entry.name).symlink_to(entry.absolute())
            for file in filter(Path.is_file, (root / "meta").iterdir()):
                shutil.copyfile(file, links / "meta" / file.name)
        return links

    def _batch(self, dataset: Any, ids: list[SampleId]) -> Batch:
        episodes, samples = dataset.episode_loader, {}
        positions = {e["episode_index"]: i for i, e in enumerate(episodes.episodes_metadata)}
        for episode, group in itertools.groupby(sorted(ids), lambda sample: sample.episode_index):
            rows = episodes[positions[episode]]
            for sample in verify.seed_each(group, self.data.config.loader.seed):
                samples[sample] = dataset.get_datapoint(rows, sample.frame_index)
        return dict(self.processor.collator([samples[sample] for sample in ids]))

    def _exemptions(self, dataset: Any) -> verify.Exemptions:
        exemptions: verify.Exemptions = {}
        keys = {"video": PIXELS, "state": "inputs/state", "action": "inputs/action"}
        history = {
            key: -min(self.data.modalities[name].delta_indices) for name, key in keys.items()
        }
        if max(history.values()) > 0 and not dataset.allow_padding:
            exemptions[_WRAPS] = lambda key, sample: sample.frame_index < history.get(key, 0)
        episodes = dataset.episode_loader.episodes_metadata
        if self.data.language == "task" and any(len(episode["tasks"]) > 1 for episode in episodes):
            exemptions[_ANY_TASK] = lambda key, _: key.endswith(("input_ids", "attention_mask"))
        return exemptions


def _statistics_check(
    name: str, ours: Mapping[str, Any], stock: Mapping[str, Any]
) -> StatisticsCheck:
    """Compares only our keys, as a dataset's files may hold relative actions of other runs."""
    keys = {f"{modality}.{key}": (modality, key) for modality in ours for key in ours[modality]}
    flat = [{k: stats[m][key] for k, (m, key) in keys.items()} for stats in (ours, stock)]
    return StatisticsCheck(name, flat[0], flat[1], _BOUNDS)
