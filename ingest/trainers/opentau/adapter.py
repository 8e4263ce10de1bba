"""Wraps `make_dataset_mixture` in OpenTau's training script, so that mixtures use our loaders."""

import argparse
import os
import sys
import time
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import ingest
from ingest.trainers.bench import StockLoader, bench
from ingest.trainers.launcher import import_seam, require_names
from ingest.trainers.opentau.internals import TESTED, check_seam, members_of
from ingest.trainers.opentau.loaders import make_loader, replay_of
from ingest.trainers.opentau.mixture import as_splits, open_mixtures
from ingest.trainers.opentau.verify import verify_mixture
from ingest.trainers.options import STATE_FILE, Options
from ingest.trainers.record import record_mixture
from ingest.trainers.sample_logs import free_output, log_to_output
from ingest.trainers.serving import refuse_robot_choice, require_stock_serving

_MAKE = {"make_dataset_mixture": ["cfg", "return_advantage_input"]}
_CALLED = *_MAKE, "get_dataloader", "get_combined_val_dataloader", "update_policy"
_NOT_SHOWN = (
    "After the loader, OpenTau's policy normalises the numbers and tokenises the text. That is not "
    "shown. The loss of rank 0 is OpenTau's mean over all ranks."
)


def run(options: Options) -> None:
    """Patches OpenTau's training script, and runs it under `accelerate launch`."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--accelerate-config")
    flags, sys.argv[1:] = parser.parse_known_args()
    is_launched = {"ACCELERATE_MIXED_PRECISION", "LOCAL_RANK"} & os.environ.keys()
    if not (is_launched or options.verify or options.bench):
        # `opentau-train` does the same, since accelerate's config says how many ranks there are.
        if "PYTORCH_ALLOC_CONF" not in os.environ:
            os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
        config = ["--config_file", flags.accelerate_config] if flags.accelerate_config else []
        command = [sys.executable, "-m", "accelerate.commands.launch", *config]
        os.execv(sys.executable, [*command, "-m", "ingest.trainers.opentau", *options.command_line])
    check_seam()
    if options.verify or options.bench:
        _verify_or_bench(options)
    script = import_seam("opentau.scripts.train", _MAKE | {"train": ["cfg"]}, TESTED)
    require_names(script.train, _CALLED, TESTED)
    _train(script, options)


def _train(script: ModuleType, options: Options) -> None:
    """Runs the script with our loaders, and logs the samples of its steps."""
    from opentau.configs import parser
    from opentau.configs.train import TrainPipelineConfig

    logs: list[ingest.SampleLog] = []
    stock_update = script.update_policy

    def update_policy(*arguments: Any, **others: Any) -> Any:
        """Runs for each batch. OpenTau counts optimiser steps, from 1."""
        metrics = stock_update(*arguments, **others)
        logs[-1].record(metrics.steps + 1, metrics.loss.val if metrics.loss.count else None)
        return metrics

    @parser.wrap()
    def train(cfg: TrainPipelineConfig) -> None:
        free_output(cfg, trains=True)
        script.train(cfg)

    vars(script)["make_dataset_mixture"] = lambda cfg: make_dataset_mixture(cfg, options, logs)
    vars(script)["update_policy"] = update_policy
    train()


def make_dataset_mixture(cfg: Any, options: Options, logs: list[ingest.SampleLog]) -> Any:
    """Returns what OpenTau's function of this name does, but with our loaders.

    It adds the training loader's sample log to `logs`.
    """
    from opentau.utils.accelerate_utils import get_proc_accelerator

    accelerator = get_proc_accelerator()
    train, held_out, config, options = open_mixtures(cfg, options)
    rank, world_size = accelerator.process_index, accelerator.num_processes
    placement = {"rank": rank, "world_size": world_size, "device": accelerator.device}
    batches = make_loader(config, members_of(train), **placement)
    remedy = "OpenTau's checkpoint serves all its datasets. Choose one there, with dataset_repo_id."
    refuse_robot_choice(options, remedy)
    require_stock_serving(batches.loader.config, options, {})
    batches.use_for_training(options.state)
    logs.append(log_to_output(batches.loader, cfg, note=_NOT_SHOWN, replay=replay_of(cfg)))

    def save_data_state(models: object, weights: object, folder: str) -> None:
        if accelerator.is_main_process:
            options.save(batches.loader.state_dict(), Path(folder, STATE_FILE))
            record_mixture(Path(folder), batches.loader, config)

    accelerator.register_save_state_pre_hook(save_data_state)
    if deepspeed := accelerator.state.deepspeed_plugin:  # It would ask a DataLoader for this.
        deepspeed.deepspeed_config["train_micro_batch_size_per_gpu"] = batches.batch_size
    train.get_dataloader = lambda: batches
    if held_out is None:
        return train
    validation = None
    if members := members_of(held_out):
        validation = make_loader(config, members, is_validation=True, **placement)
        validation.use_for_validation(batches)
    held_out.get_combined_val_dataloader = lambda: validation
    return train, held_out


def _verify_or_bench(options: Options) -> NoReturn:
    from opentau.configs import parser
    from opentau.configs.train import TrainPipelineConfig
    from opentau.datasets import factory

    @parser.wrap()
    def parse(cfg: TrainPipelineConfig) -> Any:
        cfg.output_dir = None  # Nothing is written, so the folder may exist already.
        cfg.validate()
        return cfg

    cfg, started_at = parse(), time.perf_counter()
    train, _, config, options = open_mixtures(cfg, options)
    opening_s = time.perf_counter() - started_at
    if options.verify:
        verify_mixture(train, config, options.verify)
    stock = StockLoader(
        lambda: as_splits(factory.make_dataset_mixture(cfg))[0].get_dataloader(),
        cfg.num_workers,
        lambda batch: len(batch["state"]),
    )
    bench(
        options.bench,
        None if any("://" in dataset.path for dataset in config.mixture.datasets) else stock,
        # Subgoals would come from the user's cache, which may be warm.
        lambda: make_loader(config, members_of(train), caches_subgoals=False, rank=0, world_size=1),
        opening_s,
    )
