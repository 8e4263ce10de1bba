"""`python -m ingest.trainers.lerobot FLAGS` is `lerobot-train FLAGS` on this loader.

It replaces three functions that LeRobot's training script calls: those that make its datasets,
make its loaders, and save a checkpoint.
"""

import functools
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

import ingest
from ingest.trainers import lerobot_data, settings
from ingest.trainers.batches import TrainerLoader, equal_share
from ingest.trainers.launcher import import_seam, launch, refuse, require_calls
from ingest.trainers.lerobot_data import Mixture
from ingest.trainers.options import STATE_FILE, Options
from ingest.trainers.settings import base_config
from ingest.trainers.verify import Place, Samples, verify

TESTED = "lerobot 0.7.1"
_SEAM = {
    "main": [],
    "train": ["cfg"],
    "make_train_eval_datasets": ["cfg"],
    "make_dataloaders": ["cfg", "dataset", "eval_dataset", "step", "parallel_dims"],
}
_REPLACED = "make_train_eval_datasets", "make_dataloaders", "save_checkpoint"
_STATE = Path("training_state", STATE_FILE)


def run(options: Options) -> None:
    script = import_seam("lerobot.scripts.lerobot_train", _SEAM, TESTED)
    require_calls(script.train, _REPLACED, TESTED)
    flags = {flag.partition("=")[0] for flag in sys.argv}
    if options.config and not flags & {"--dataset.repo_id", "--config_path"}:
        sys.argv.append("--dataset.repo_id=ingest/mixture")  # LeRobot insists on one.
    Adapter(script, options).install()
    script.main()


class Adapter:
    def __init__(self, script: ModuleType, options: Options) -> None:
        self._script, self._options = script, options
        self._stock = {name: getattr(script, name) for name in ("train", *_REPLACED)}
        self._train: TrainerLoader | None = None

    def install(self) -> None:
        from lerobot.configs import parser
        from lerobot.configs.train import TrainPipelineConfig

        @parser.wrap()
        def train(cfg: TrainPipelineConfig) -> None:
            refuse({"--job.target": cfg.job.is_remote}, "Run this command on that machine.")
            (self._verify if self._options.verify else self._stock["train"])(cfg)

        vars(self._script).update({name: getattr(self, name) for name in _REPLACED}, train=train)

    def make_train_eval_datasets(self, cfg: Any) -> tuple[Any, Any]:
        refuse(
            {"--dataset.streaming": cfg.dataset.streaming},
            "To read from the Hub without a download, give an hf:// path in --ingest.config.",
        )
        if cfg.resume:
            self._options = self._options.resumed(cfg.checkpoint_path / _STATE)
        if self._options.config:
            train, validation = lerobot_data.open_mixture(cfg, self._options)
            self._options = replace(self._options, statistics=train.statistics)
            return train, validation
        dataset, held_out = self._stock["make_train_eval_datasets"](cfg)
        layout = dataset.meta.storage_format
        refuse(
            {f"the storage format {layout!r}": layout != "lerobot"},
            "Use the dataset's parquet and MP4 form.",
        )
        refuse(
            {"a language recipe": dataset.meta.has_language_columns and _has_recipe(cfg)},
            "It does not deliver LeRobot's language columns. Train this policy with lerobot-train.",
        )
        config = self._options.overrides and self._config(cfg, dataset, drops_frames=False)
        if config and lerobot_data.has_user_code(config):  # meta/stats.json is of stored values.
            statistics = lerobot_data.set_statistics(dataset.meta, config, self._options)
            self._options = replace(self._options, statistics=statistics)
        return dataset, held_out

    def make_dataloaders(
        self, cfg: Any, dataset: Any, eval_dataset: Any, step: int, parallel_dims: Any
    ) -> tuple[TrainerLoader, TrainerLoader | None]:
        refuse(
            {"context parallelism": parallel_dims.cp_size > 1},
            "It cannot give several ranks the same batches. Use data parallelism.",
        )
        ingest.keep_quiet()
        rank, world_size = parallel_dims.dp_rank, parallel_dims.dp_world_size
        device = torch.device(parallel_dims.device_type)
        where = {"rank": rank, "world_size": world_size, "device": device}
        config = self._config(cfg, dataset)
        plain = lerobot_data.loader_for(config, dataset, **where)
        self._train = _ResumableLoader(plain.loader, plain.convert)
        self._train.announce()
        if self._options.state:
            self._train.loader.load_state_dict(self._options.state)
        if eval_dataset is None:
            return self._train, None
        if isinstance(eval_dataset, Mixture):
            config, frames = self._config(cfg, eval_dataset), eval_dataset.num_frames
            count = min(frames, cfg.max_eval_samples or frames)
            indices, split = (np.arange(count) * frames // count).tolist(), "validation"
        else:
            _, stock = self._stock["make_dataloaders"](cfg, dataset, eval_dataset, 0, parallel_dims)
            config = self._config(cfg, eval_dataset, drops_frames=False)
            config = _for_stock_validation(config)
            indices, split = _indices_of(stock.dataset), "all"
        sampler = equal_share(indices, rank, world_size)
        held_out = lerobot_data.loader_for(
            config, eval_dataset, sampler=sampler, split=split, **where
        )
        held_out.validate_beside(self._train)
        return self._train, held_out

    def save_checkpoint(self, checkpoint_dir: Path, **others: Any) -> None:
        assert self._train is not None
        if self._train.loader.rank == 0:
            self._options.save(self._train.loader.state_dict(), checkpoint_dir / _STATE)
        self._stock["save_checkpoint"](checkpoint_dir=checkpoint_dir, **others)

    def _config(self, cfg: Any, dataset: Any, drops_frames: bool = True) -> ingest.Config:
        if isinstance(dataset, Mixture):
            config = dataset.config
        else:
            entry = {
                "path": str(dataset.root),
                "name": dataset.repo_id,
                "episodes": dataset.episodes,
            }
            entry |= lerobot_data.dropped_frames(cfg) if drops_frames else {}
            own = {"datasets": [entry], "tolerance_s": cfg.tolerance_s}
            config = base_config(self._options, own, cfg.batch_size, cfg.seed)
        return lerobot_data.for_policy(config, cfg, dataset.meta, self._options)

    def _verify(self, cfg: Any) -> None:
        refuse(
            {"--ingest.verify with --ingest.config": self._options.config},
            "LeRobot's own loader reads no mixture. Verify one v3.0 dataset, with --dataset.root.",
        )
        cfg.validate()
        if cfg.dataset.image_transforms.enable:
            print("The random image transforms are off on both sides for this comparison.")
            cfg.dataset.image_transforms.enable = False
        dataset, _ = self.make_train_eval_datasets(cfg)
        ingest.keep_quiet()
        config = self._config(cfg, dataset)
        ours = lerobot_data.loader_for(config, dataset, rank=0, world_size=1)
        unused = set(dataset.meta.features) - set(ingest.describe(config)["shapes"])
        unused |= {f"{key}_is_pad" for key in unused & set(dataset.delta_timestamps or ())}
        stock = functools.partial(_stock_batch, dataset, unused)
        left_out = dict.fromkeys(unused, "the policy does not use them")
        verify([Samples(dataset.repo_id, ours, stock, left_out)], self._options.verify)


class _ResumableLoader(TrainerLoader):
    """LeRobot asks its sampler for an epoch when it resumes. Our data state has all of that."""

    @property
    def sampler(self) -> "_ResumableLoader":
        return self

    def state_dict(self) -> dict[str, int]:
        return {"epoch": 0}

    def set_epoch(self, epoch: int) -> None:
        """The stream has no epochs."""


def _has_recipe(cfg: Any) -> bool:
    return getattr(cfg.trainable_config, "recipe", None) is not None


def _for_stock_validation(config: ingest.Config) -> ingest.Config:
    """LeRobot's indices count every held-out frame, and validation is not augmented."""
    tree = settings.as_tree(config)
    tree["mixture"] = settings.without_rules(tree["mixture"])
    tree["mixture"]["datasets"][0]["prompts"] = {}
    refuse(
        {
            "sample.transforms": config.sample.transforms,
            "camera_lag": config.mixture.datasets[0].camera_lag,
        },
        "With --dataset.eval_split, give it and the dataset in --ingest.config.",
    )
    return ingest.parse_config(tree)


def _indices_of(dataset: Any) -> list[int]:
    """The frames of a dataset that a `Subset`, or a subset of one, stands for."""
    if not isinstance(dataset, torch.utils.data.Subset):
        return list(range(len(dataset)))
    inner = _indices_of(dataset.dataset)
    return [inner[index] for index in dataset.indices]


def _stock_batch(dataset: Any, unused: set[str], places: list[Place]) -> dict[str, Any]:
    starts, relative = dataset.meta.episodes["dataset_from_index"], dataset.absolute_to_relative_idx
    rows = [starts[place.episode_index] + place.frame_index for place in places]
    samples = [dataset[row if relative is None else relative[row]] for row in rows]
    batch: dict[str, Any] = torch.utils.data.default_collate(
        [{key: sample[key] for key in sample.keys() - unused} for sample in samples]
    )
    return batch


if __name__ == "__main__":
    launch(run)
