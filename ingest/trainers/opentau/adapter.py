"""`python -m ingest.trainers.opentau FLAGS` is `opentau-train FLAGS` on this loader.

It wraps `make_dataset_mixture` in OpenTau's training script. The mixtures keep their metadata and
statistics, and make their loaders with us.
"""

import argparse
import os
import sys
import time
from pathlib import Path
from typing import Any

import ingest
from ingest.trainers.bench import Stock, bench
from ingest.trainers.launcher import import_seam, require_calls
from ingest.trainers.opentau import mixture as opentau_config
from ingest.trainers.opentau.checks import check_serving
from ingest.trainers.opentau.internals import SEAM, TESTED, loader_for, members_of
from ingest.trainers.opentau.verify import verify_mixture
from ingest.trainers.options import STATE_FILE, Options
from ingest.trainers.record import record_mixture

_MAKE = {"make_dataset_mixture": ["cfg", "return_advantage_input"]}


def run(options: Options) -> None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--accelerate-config")
    own, sys.argv[1:] = parser.parse_known_args()
    is_launched = {"ACCELERATE_MIXED_PRECISION", "LOCAL_RANK"} & os.environ.keys()
    if not (is_launched or options.verify or options.bench):
        # As `opentau-train` does, since accelerate's own config says how many ranks there are.
        if "PYTORCH_ALLOC_CONF" not in os.environ:
            os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
        config = ["--config_file", own.accelerate_config] if own.accelerate_config else []
        line = [sys.executable, "-m", "accelerate.commands.launch", *config]
        os.execv(sys.executable, [*line, "-m", "ingest.trainers.opentau", *options.command_line])
    import_seam("opentau.datasets.lerobot_dataset", SEAM, TESTED)
    if options.verify or options.bench:
        return _verify_or_bench(options)
    script = import_seam("opentau.scripts.train", _MAKE | {"train": ["cfg"]}, TESTED)
    require_calls(script.train, [*_MAKE, "get_dataloader", "get_combined_val_dataloader"], TESTED)
    vars(script)["make_dataset_mixture"] = lambda cfg: make_dataset_mixture(cfg, options)
    script.train()


def make_dataset_mixture(cfg: Any, options: Options) -> Any:
    """What OpenTau's function of this name returns, but with our loaders."""
    from opentau.utils.accelerate_utils import get_proc_accelerator

    accelerator = get_proc_accelerator()
    if cfg.resume:
        options = options.resumed(Path(cfg.checkpoint_path, STATE_FILE))
    found, config = opentau_config.open_mixtures(cfg, options)
    train, held_out = found if isinstance(found, tuple) else (found, None)
    rank, world_size = accelerator.process_index, accelerator.num_processes
    where = {"rank": rank, "world_size": world_size, "device": accelerator.device}
    ingest.keep_quiet()
    members = members_of(train)
    batches = loader_for(config, members, **where)
    check_serving(batches.loader.config, options)
    batches.announce()
    if options.state:
        batches.loader.load_state_dict(options.state)

    def save_data_state(models: object, weights: object, folder: str) -> None:
        if accelerator.is_main_process:
            options.save(batches.loader.state_dict(), Path(folder, STATE_FILE))
            record_mixture(Path(folder), batches.loader, config)

    accelerator.register_save_state_pre_hook(save_data_state)
    if deepspeed := accelerator.state.deepspeed_plugin:  # It would ask a DataLoader for this.
        deepspeed.deepspeed_config["train_micro_batch_size_per_gpu"] = batches.batch_size
    train.get_dataloader = lambda: batches
    if held_out:
        members = members_of(held_out)
        validation = loader_for(config, members, once=True, **where) if members else None
        if validation is not None:
            validation.validate_beside(batches)
        held_out.get_combined_val_dataloader = lambda: validation
    return found


def _verify_or_bench(options: Options) -> None:
    from opentau.configs import parser
    from opentau.configs.train import TrainPipelineConfig
    from opentau.datasets import factory

    @parser.wrap()
    def parsed(cfg: TrainPipelineConfig) -> Any:
        cfg.output_dir = None  # Nothing is written, so it may exist.
        cfg.validate()
        return cfg

    cfg = parsed()
    if cfg.resume:
        options = options.resumed(Path(cfg.checkpoint_path, STATE_FILE))
    ingest.keep_quiet()
    started_at = time.perf_counter()
    found, config = opentau_config.open_mixtures(cfg, options)
    opening_s = time.perf_counter() - started_at
    if options.verify:
        verify_mixture(_for_training(found), config, options.verify)
    stock = Stock(
        lambda: _for_training(factory.make_dataset_mixture(cfg)).get_dataloader(),
        cfg.num_workers,
        lambda batch: len(batch["state"]),
    )
    members = members_of(_for_training(found))
    bench(
        options.bench,
        None if any("://" in dataset.path for dataset in config.mixture.datasets) else stock,
        # Subgoals would come from the user's own cache, which may be warm.
        lambda: loader_for(config, members, caches_subgoals=False, rank=0, world_size=1),
        opening_s,
    )


def _for_training(found: Any) -> Any:
    return found[0] if isinstance(found, tuple) else found
