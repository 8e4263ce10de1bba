"""Replaces the functions with which LeRobot's script makes its datasets, loaders and checkpoints.

Before LeRobot 0.7 the script makes its loaders inline. There ours are swapped in when the stock
ones are passed to `Accelerator.prepare`, before any has started a worker.
"""

import functools
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

import ingest
from ingest.trainers import settings
from ingest.trainers.batches import TrainerLoader
from ingest.trainers.bench import StockLoader, bench
from ingest.trainers.distributed import equal_shard
from ingest.trainers.launcher import import_seam, incompatible_release, refuse, require_names
from ingest.trainers.lerobot import data, releases, serving, statistics
from ingest.trainers.lerobot.batches import make_loader, replay_of
from ingest.trainers.lerobot.data import Mixture
from ingest.trainers.lerobot.verify import dataset_checks, mixture_checks, required_cameras
from ingest.trainers.options import STATE_FILE, Options, remedies_as_flags
from ingest.trainers.record import record_mixture
from ingest.trainers.sample_logs import free_output, log_to_output
from ingest.trainers.verify import run_checks

TESTED = "lerobot 0.4.4 to 0.7.1"
_SCRIPT = "lerobot.scripts.lerobot_train"
_MAKE_DATALOADERS = ["cfg", "dataset", "eval_dataset", "step", "parallel_dims"]
_STATE = Path("training_state", STATE_FILE)
_NOT_SHOWN = (
    "After the loader, LeRobot's preprocessor normalises the batch and tokenises the task, and the "
    "policy may resize or crop the pictures. That is not shown."
)
_DEVICE_AUGMENTATION = " Nor are this run's image transforms, which LeRobot applied on the device."


def run(options: Options) -> None:
    """Patches LeRobot's training script, and runs it."""
    script = import_seam(_SCRIPT, {"main": []}, TESTED)
    flags = {flag.partition("=")[0] for flag in sys.argv}
    if options.config and not flags & {"--dataset.repo_id", "--config_path"}:
        sys.argv.append("--dataset.repo_id=ingest/mixture")  # LeRobot requires one.
    Adapter(script, options).install()
    releases.backfill_attributes()
    script.main()


class Adapter:
    """Each public method but `install` replaces the script's function of the same name."""

    def __init__(self, script: ModuleType, options: Options) -> None:
        self._script, self._options = script, options
        self._stock = dict(vars(script))
        self._train: TrainerLoader | None = None
        self._log: ingest.SampleLog | None = None
        self._datasets: tuple[Any, Any] = None, None
        self._steps: tuple[serving.AddedSteps, ...] = ()

    def install(self) -> None:
        """Checks the script's seam, and patches it."""
        has_split = "make_train_eval_datasets" in self._stock  # LeRobot 0.4.4 has no validation.
        has_inline_loaders = "make_dataloaders" not in self._stock  # Before LeRobot 0.7.
        seam = {"make_train_eval_datasets" if has_split else "make_dataset": ["cfg"]}
        seam |= {} if has_inline_loaders else {"make_dataloaders": _MAKE_DATALOADERS}
        import_seam(_SCRIPT, seam, TESTED)
        replaced = [*seam, "save_checkpoint", "make_pre_post_processors", "update_policy"]
        require_names(self._script.train, [*replaced, "prepare"], TESTED)

        from lerobot.configs import parser
        from lerobot.configs.train import TrainPipelineConfig

        @parser.wrap()
        def train(cfg: TrainPipelineConfig) -> None:
            refuse({"--job.target": cfg.job.is_remote}, "Run this command on that machine.")
            free_output(cfg, trains=not (self._options.verify or self._options.bench))
            with remedies_as_flags(lambda: not self._options.config):
                if self._options.verify:
                    self._verify(cfg)
                if self._options.bench:
                    self._bench(cfg)
                with self._patch_prepare(cfg) if has_inline_loaders else nullcontext():
                    self._stock["train"](cfg)

        vars(self._script).update({name: getattr(self, name) for name in replaced}, train=train)

    def make_dataset(self, cfg: Any) -> Any:
        return self.make_train_eval_datasets(cfg)[0]

    def make_train_eval_datasets(self, cfg: Any) -> tuple[Any, Any]:
        self._datasets = self._open_datasets(cfg)
        return self._datasets

    def make_dataloaders(
        self, cfg: Any, dataset: Any, eval_dataset: Any, step: int, parallel_dims: Any
    ) -> tuple[TrainerLoader, TrainerLoader | None]:
        refuse(
            {"context parallelism": parallel_dims.cp_size > 1},
            "It cannot give several ranks the same batches. Use data parallelism.",
        )
        eval_subset = None
        if eval_dataset is not None and not isinstance(eval_dataset, Mixture):
            stock = self._stock["make_dataloaders"](cfg, dataset, eval_dataset, 0, parallel_dims)
            eval_subset = stock[1].dataset
        rank, world_size = parallel_dims.dp_rank, parallel_dims.dp_world_size
        device = torch.device(parallel_dims.device_type)
        return self._make_loaders(cfg, eval_subset, rank, world_size, device)

    def make_pre_post_processors(self, policy_cfg: Any, **arguments: Any) -> Any:
        """Returns processors that add our steps whenever they are saved or pushed to the Hub."""
        if pretrained := arguments.get("pretrained_path"):
            arguments |= serving.training_files(pretrained, arguments.get("pretrained_revision"))
        processors = self._stock["make_pre_post_processors"](policy_cfg=policy_cfg, **arguments)
        for index, processor in enumerate(processors):
            processor.save_pretrained = functools.partial(self._save_processor, processor, index)
        return processors

    def update_policy(self, *arguments: Any, **others: Any) -> Any:
        """Logs the step. LeRobot counts batches from 1, also under gradient accumulation."""
        assert self._log is not None
        metrics, outputs = self._stock["update_policy"](*arguments, **others)
        self._log.record(metrics.steps + 1, metrics.loss.val)
        return metrics, outputs

    def save_checkpoint(self, checkpoint_dir: Path, **others: Any) -> None:
        assert self._train is not None
        if self._train.loader.rank == 0:
            self._options.save(self._train.loader.state_dict(), checkpoint_dir / _STATE)
            record_mixture(checkpoint_dir / "pretrained_model", self._train.loader)
        self._stock["save_checkpoint"](checkpoint_dir=checkpoint_dir, **others)

    def _save_processor(self, processor: Any, index: int, folder: Path, **others: Any) -> Any:
        """Saves the preprocessor (`index` 0) or the postprocessor (1), with our steps."""
        assert self._train is not None
        result = type(processor).save_pretrained(processor, folder, **others)
        if self._steps:
            self._steps[index].add_to(Path(folder, f"{processor.name}.json"), first=index == 0)
        if index == 0:  # A push to the Hub does not go through `save_checkpoint`.
            record_mixture(Path(folder), self._train.loader)
        return result

    def _open_datasets(self, cfg: Any) -> tuple[Any, Any]:
        """Returns the training and the validation data, each a `Mixture` or a `LeRobotDataset`."""
        refuse(
            {"--dataset.streaming": cfg.dataset.streaming},
            "To read from the Hub without a download, give an hf:// path in --ingest.config.",
        )
        if cfg.resume:
            self._options = self._options.resumed(cfg.checkpoint_path / _STATE)
        if self._options.config:
            train, validation = data.open_mixture(cfg, self._options)
            self._options = replace(self._options, statistics=train.statistics)
            return train, validation
        data.refuse_other_formats(cfg.dataset.root)
        dataset, held_out = self._open_stock_datasets(cfg)
        layout = dataset.meta.storage_format
        refuse(
            {f"the storage format {layout!r}": layout != "lerobot"},
            "Use the dataset's parquet and MP4 form.",
        )
        config = self._options.overrides and self._config(cfg, dataset, drops_frames=False)
        if config and statistics.may_change_numbers(config):  # meta/stats.json would not fit.
            computed = statistics.set_statistics(cfg, dataset.meta, config, self._options)
            self._options = replace(self._options, statistics=computed)
        return dataset, held_out

    def _open_stock_datasets(self, cfg: Any) -> tuple[Any, Any]:
        make = self._stock.get("make_train_eval_datasets")
        return make(cfg) if make else (self._stock["make_dataset"](cfg), None)

    def _config(self, cfg: Any, dataset: Any, drops_frames: bool = True) -> ingest.Config:
        if isinstance(dataset, Mixture):
            return data.config_for_policy(dataset.config, cfg, dataset.meta, self._options)
        return data.config_for_dataset(cfg, dataset, self._options, drops_frames)

    def _patch_prepare(self, cfg: Any) -> AbstractContextManager[Any]:
        """Returns a context in which `Accelerator.prepare` swaps DataLoaders for ours."""
        from accelerate import Accelerator

        stock_prepare = Accelerator.prepare

        def prepare(accelerator: Any, *objects: Any, **others: Any) -> Any:
            stock = [item for item in objects if isinstance(item, torch.utils.data.DataLoader)]
            if len(stock) != sum(dataset is not None for dataset in self._datasets):
                raise incompatible_release(f"{_SCRIPT} prepares {len(stock)} loaders", TESTED)
            placement = accelerator.process_index, accelerator.num_processes, accelerator.device
            ours = iter(self._make_loaders(cfg, stock[-1].dataset, *placement))
            swapped = (next(ours) if item in stock else item for item in objects)
            return stock_prepare(accelerator, *swapped, **others)

        return patch.object(Accelerator, "prepare", prepare)

    def _make_loaders(
        self, cfg: Any, eval_subset: Any, rank: int, world_size: int, device: torch.device
    ) -> tuple[TrainerLoader, TrainerLoader | None]:
        """Makes both loaders. `eval_subset` is what LeRobot would validate one dataset on."""
        dataset, eval_dataset = self._datasets
        make = functools.partial(make_loader, rank=rank, world_size=world_size, device=device)
        config = self._config(cfg, dataset)
        self._train = make(config, dataset)
        # A resumed script copies its sampler's epoch to the loader, but ours has no epochs.
        sampler = SimpleNamespace(state_dict=lambda: {"epoch": 0})
        vars(self._train).update(sampler=sampler, set_epoch=lambda epoch: None)
        if rank == 0:  # No other rank saves the processors.
            self._steps = serving.make_steps(cfg, config, self._options)
        self._train.use_for_training(self._options.state)
        replay = replay_of(config, dataset, augmentation := cfg.dataset.image_transforms)
        note = _NOT_SHOWN + _DEVICE_AUGMENTATION * (augmentation.enable and not replay)
        self._log = log_to_output(self._train.loader, cfg, note=note, replay=replay)
        if eval_dataset is None:
            return self._train, None
        config = self._config(cfg, eval_dataset, drops_frames=False)
        if isinstance(eval_dataset, Mixture):
            count = min(frames := eval_dataset.num_frames, cfg.max_eval_samples or frames)
            indices, split = (np.arange(count) * frames // count).tolist(), "validation"
        else:
            config, indices, split = _for_stock_split(config), _frame_indices(eval_subset), "all"
        shard = equal_shard(indices, rank, world_size)
        validation = make(config, eval_dataset, sampler=shard, split=split)
        validation.use_for_validation(self._train)
        return self._train, validation

    def _verify(self, cfg: Any) -> None:
        cfg.validate()
        if cfg.dataset.image_transforms.enable:
            print("The random image transforms are off on both sides for this comparison.")
            cfg.dataset.image_transforms.enable = False
        dataset, _ = self._open_datasets(cfg)
        config = self._config(cfg, dataset)
        if isinstance(dataset, Mixture):
            checks = mixture_checks(cfg, config, dataset, self._options)
        else:
            stock = self._open_stock_datasets(cfg)[0] if self._options.statistics else dataset
            checks = dataset_checks(config, dataset, stock.meta.stats)
        run_checks(checks, self._options.verify, required_cameras(cfg, dataset.meta))

    def _bench(self, cfg: Any) -> None:
        def make_ours() -> TrainerLoader:
            dataset, _ = self._open_datasets(cfg)
            return make_loader(self._config(cfg, dataset), dataset, rank=0, world_size=1)

        def make_stock() -> Any:
            dataset, _ = self._open_stock_datasets(cfg)
            if make := self._stock.get("make_dataloaders"):
                return make(cfg, dataset, None, 0, SimpleNamespace(device_type="cpu"))[0]
            return releases.make_inline_loader(cfg, dataset)

        cfg.validate()
        saved = self._options.resumed(cfg.checkpoint_path / _STATE) if cfg.resume else self._options
        stock = StockLoader(make_stock, cfg.num_workers, lambda batch: len(batch["index"]))
        bench(self._options.bench, None if saved.config else stock, make_ours)


def _for_stock_split(config: ingest.Config) -> ingest.Config:
    """Removes rules, trimming and prompts: LeRobot's indices count every frame, unaugmented."""
    refuse(
        {
            "sample.transforms": config.sample.transforms,
            "camera_lag": config.mixture.datasets[0].camera_lag,
            "whole_windows": config.sample.whole_streams(),
        },
        "With --dataset.eval_split, give it and the dataset in --ingest.config.",
    )
    return settings.edit_datasets(
        settings.without_rules(config), prompts={}, **settings.WHOLE_EPISODES
    )


def _frame_indices(dataset: Any) -> list[int]:
    """Resolves nested `Subset`s into indices of the innermost dataset."""
    if not isinstance(dataset, torch.utils.data.Subset):
        return list(range(len(dataset)))
    inner = _frame_indices(dataset.dataset)
    return [inner[index] for index in dataset.indices]
