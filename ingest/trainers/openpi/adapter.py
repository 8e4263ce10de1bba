"""Replaces `create_data_loader` and wraps `normalize.save`, which both training scripts call."""

import argparse
import dataclasses
import functools
import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

import torch.distributed as dist

import ingest
from ingest.trainers.batches import TrainerLoader
from ingest.trainers.bench import StockLoader, bench
from ingest.trainers.launcher import import_seam, incompatible_release, refuse
from ingest.trainers.openpi.data import TrainingData
from ingest.trainers.openpi.loaders import BatchConverter, DataLoader, StepCounter, TrainingLoader
from ingest.trainers.openpi.serving import require_servable
from ingest.trainers.openpi.statistics import MAX_FRAMES, set_statistics, write_assets
from ingest.trainers.openpi.verify import verify_data
from ingest.trainers.options import NO_SERVING, Options, remedies_as_flags
from ingest.trainers.record import MIXTURE_FILE, record_mixture
from ingest.trainers.serving import refuse_robot_choice

TESTED = "openpi at commit 15a9616"
_CREATE = ["config", "sharding", "shuffle", "num_batches", "skip_norm_stats", "framework"]
_LOADER_SEAM = {
    "create_data_loader": _CREATE,
    "create_torch_dataset": ["data_config", "action_horizon", "model_config"],
    "transform_dataset": ["dataset", "data_config", "skip_norm_stats"],
}
_NORMALIZE_SEAM = {"save": ["directory", "norm_stats"]}


def run(options: Options) -> None:
    """Patches openpi, and runs the script that the first argument names, or else the usual one."""
    stock = import_seam("openpi.training.data_loader", _LOADER_SEAM, TESTED)
    normalize = import_seam("openpi.shared.normalize", _NORMALIZE_SEAM, TESTED)
    remedy = f"An openpi checkpoint is not made for one dataset. Remove it, or give {NO_SERVING}."
    refuse_robot_choice(options, remedy)
    ingest.keep_quiet()
    adapter = Adapter(options)
    script = sys.argv.pop(1) if sys.argv[1:] and sys.argv[1].endswith(".py") else None
    script = script or _default_script(Path(str(stock.__file__)))
    with remedies_as_flags(lambda: not adapter.options.config):
        if Path(script).name == "compute_norm_stats.py":
            return _compute_norm_stats(options)
        if options.verify:
            verify_data(stock, _data_from_command_line(options))
        if options.bench:
            _bench(stock, options, "pytorch" if "pytorch" in Path(script).name else "jax")
        if not Path(script).is_file():
            raise ingest.SetupError(f"There is no {script}. Give the training script's path first.")
        if "create_data_loader(" not in Path(script).read_text(encoding="utf-8"):
            raise incompatible_release(f"{script} does not call create_data_loader", TESTED)
        vars(stock)["create_data_loader"] = adapter.create_data_loader
        vars(normalize)["save"] = functools.partial(adapter.save, normalize.save)
        sys.path.insert(0, str(Path(script).resolve().parent))  # As when Python runs the script.
        runpy.run_path(script, run_name="__main__")


class Adapter:
    """The functions that replace openpi's, and the state that their calls share."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._training: TrainingLoader | None = None

    def create_data_loader(
        self,
        config: Any,
        *,
        sharding: Any = None,
        shuffle: bool = False,
        num_batches: int | None = None,
        skip_norm_stats: bool = False,
        framework: str = "jax",
    ) -> DataLoader:
        """Makes the training loader of all ranks if `shuffle`, or else one for this rank alone."""
        convert = BatchConverter(framework, sharding)
        world_size = dist.get_world_size() if dist.is_initialized() and not convert.is_jax else 1
        known = self._training.data if self._training and not shuffle else None
        if known and known.train_config is config and known.data_config.norm_stats is not None:
            return DataLoader(known, convert, num_batches, skip_norm_stats)
        steps = StepCounter(config, convert.is_jax)
        if shuffle and steps.checkpoint:
            self.options = self.options.resumed(steps.state_file())
            has_record = skip_norm_stats or any(steps.checkpoint.glob(f"assets/**/{MIXTURE_FILE}"))
            # Release 0.1 wrote no record, and passed padding to the transforms, as serve=none does.
            if self.options.state and not has_record:
                self.options = dataclasses.replace(self.options, serve=NO_SERVING)
        data = TrainingData(config, self.options, config.batch_size // world_size)
        if shuffle:
            require_servable(data)
        if not skip_norm_stats:
            set_statistics(data, steps.checkpoint, all_ranks=shuffle and world_size > 1)
        if not shuffle:
            return DataLoader(data, convert, num_batches, skip_norm_stats)
        self._training = TrainingLoader(
            data, convert, num_batches, skip_norm_stats, steps, world_size
        )
        return self._training

    def save(self, stock_save: Callable[..., None], directory: Any, norm_stats: Any) -> None:
        """Saves the statistics, and records the mixture beside those of a checkpoint."""
        stock_save(directory, norm_stats)
        if self._training and norm_stats is self._training.data_config().norm_stats:
            record_mixture(Path(directory), self._training.batches.loader)


def _default_script(loader_file: Path) -> str:
    """Finds the training script. openpi is installed from a clone, with `scripts` beside `src`."""
    name = "train_pytorch.py" if "LOCAL_RANK" in os.environ else "train.py"
    in_clone = loader_file.parents[3] / "scripts" / name
    return str(in_clone if in_clone.exists() else Path("scripts", name))


def _compute_norm_stats(options: Options) -> None:
    from openpi.training.config import get_config

    parser = argparse.ArgumentParser("compute_norm_stats.py")
    parser.add_argument("--config-name", "--config_name", required=True)
    parser.add_argument("--max-frames", "--max_frames", type=int, default=MAX_FRAMES)
    arguments = parser.parse_args()
    config = get_config(arguments.config_name)
    refuse(
        {"--ingest.config here": options.config},
        "A mixture's statistics are computed when its training starts. Run that instead.",
    )
    write_assets(TrainingData(config, options, 1), arguments.max_frames)


def _data_from_command_line(options: Options) -> TrainingData:
    from openpi.training.config import cli

    config = cli()
    data = TrainingData(config, options, config.batch_size)
    set_statistics(data)
    return data


def _bench(stock: ModuleType, options: Options, framework: str) -> NoReturn:
    convert = BatchConverter(framework)
    data = _data_from_command_line(options)

    def make_ours() -> TrainerLoader:
        return TrainerLoader(data.make_local_loader(data.config, convert.format), convert)

    def make_stock() -> Any:
        with_statistics = SimpleNamespace(create=lambda *_: data.data_config)
        config = dataclasses.replace(data.train_config, data=with_statistics)
        return stock.create_data_loader(config, shuffle=True, framework=framework)

    workers = data.train_config.num_workers
    bench(options.bench, None if options.config else StockLoader(make_stock, workers), make_ours)
