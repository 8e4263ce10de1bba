"""Replaces `create_data_loader` and wraps `normalize.save`, which both training scripts call."""

import argparse
import dataclasses
import functools
import itertools
import os
import runpy
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, Literal, NoReturn

import torch.distributed as dist

import ingest
from ingest.trainers.batches import Batch, TrainerLoader, unpack
from ingest.trainers.bench import StockLoader, bench
from ingest.trainers.launcher import import_seam, incompatible_release, refuse
from ingest.trainers.openpi.data import TrainingData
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
_NOT_SHOWN = (
    "These are the samples that openpi's transforms got. Those convert and normalise the numbers, "
    "resize the pictures and tokenise the prompt, and the model then crops, rotates and recolours "
    "the pictures at random. That is not shown."
)


def run(options: Options) -> None:
    """Patches openpi, and runs the script that the first argument names, or else the usual one."""
    stock = import_seam("openpi.training.data_loader", _LOADER_SEAM, TESTED)
    normalize = import_seam("openpi.shared.normalize", _NORMALIZE_SEAM, TESTED)
    remedy = f"An openpi checkpoint is not made for one dataset. Remove it, or give {NO_SERVING}."
    refuse_robot_choice(options, remedy)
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
    ) -> "DataLoader":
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
        loader = data.make_loader(data.config, convert.format, skip_norm_stats, world_size > 1)
        batches = TrainerLoader(loader, convert)
        batches.use_for_training(self.options.state)
        self._training = TrainingLoader(data, convert, num_batches, skip_norm_stats, steps, batches)
        return self._training

    def save(self, stock_save: Callable[..., None], directory: Any, norm_stats: Any) -> None:
        """Saves the statistics, and records the mixture beside those of a checkpoint."""
        stock_save(directory, norm_stats)
        if self._training and norm_stats is self._training.data_config().norm_stats:
            record_mixture(Path(directory), self._training.batches.loader)


class BatchConverter:
    """Converts a batch into openpi's observation and actions, and for JAX shards it to devices."""

    def __init__(self, framework: str, sharding: Any = None) -> None:
        import jax

        self.is_jax = framework == "jax"
        self.format: Literal["numpy", "torch"] = "numpy" if self.is_jax else "torch"
        if not self.is_jax:  # openpi resizes with JAX, which would reserve most of the GPU.
            jax.config.update("jax_platforms", "cpu")
        refuse({"several JAX processes": self.is_jax and jax.process_count() > 1}, "Use one host.")
        if self.is_jax and sharding is None:
            mesh = jax.sharding.Mesh(jax.devices(), "batch")
            sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("batch"))
        self._sharding = sharding

    def __call__(self, packed: Batch) -> tuple[Any, Any]:
        import jax
        from openpi.models.model import Observation

        batch = jax.device_put(unpack(packed), self._sharding) if self.is_jax else unpack(packed)
        return Observation.from_dict(batch), batch["actions"]


class StepCounter:
    """Counts the delivered batches, and knows after which of them the script saves a checkpoint."""

    def __init__(self, config: Any, is_jax: bool) -> None:
        self._config, self.folder = config, Path(config.checkpoint_dir)
        # JAX's script names a checkpoint after the last step's number, which counts from 0.
        self._name_offset = int(is_jax)
        names = [int(p.name) for p in self.folder.glob("*") if p.name.isdecimal()]
        newest = max(names, default=0) if config.resume else 0
        self.checkpoint = self.folder / str(newest) if newest else None  # The one to resume.
        self.delivered = newest + self._name_offset if newest else 0

    def checkpoint_is_due(self) -> bool:
        """Tells whether the script saves a checkpoint after the batch that was delivered last."""
        name = self.delivered - self._name_offset
        is_last = name == self._config.num_train_steps - 1
        return bool(is_last or (name and name % self._config.save_interval == 0))

    def state_file(self) -> Path:
        return self.folder / "ingest" / f"after-{self.delivered}-batches.json"


@dataclasses.dataclass(eq=False)
class DataLoader:
    """An endless, unshuffled iterable of observations and actions, like openpi's `DataLoader`."""

    data: TrainingData
    convert: BatchConverter
    num_batches: int | None
    skip_norm_stats: bool

    def data_config(self) -> Any:
        return self.data.data_config

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return itertools.islice(self._endless(), self.num_batches)

    def _endless(self) -> Iterator[tuple[Any, Any]]:
        """Starts workers only at the second batch: the PyTorch script takes just one, to log it."""
        config = self.data.config.replace({"loader.shuffle": False})
        in_process = {"loader.decode_workers": 0, "loader.decode_device": "cpu"}
        in_process["loader.block_size"] = config.loader.batch_size
        first = config if config.loader.runtime_env else config.replace(in_process)
        with self.data.make_loader(first, self.convert.format, self.skip_norm_stats) as loader:
            batch, state = next(iter(loader)), loader.state_dict()
        yield self.convert(batch)
        with loader.replace(config) as rest:
            rest.load_state_dict(state)
            yield from map(self.convert, rest)


@dataclasses.dataclass(eq=False)
class TrainingLoader(DataLoader):
    """The shuffled loader. openpi keeps no data state, so this saves one for each checkpoint."""

    steps: StepCounter
    batches: TrainerLoader

    def _endless(self) -> Iterator[tuple[Any, Any]]:
        loader = self.batches.loader
        log = loader.log_samples(self.steps.folder, note=_NOT_SHOWN)
        for batch in self.batches:
            # Both scripts count steps from 0, and take one batch more than they train on.
            if self.steps.delivered < self.data.train_config.num_train_steps:
                log.record(self.steps.delivered)
            self.steps.delivered += 1
            if self.steps.checkpoint_is_due() and loader.rank == 0:
                self.data.options.save(loader.state_dict(), self.steps.state_file())
            yield batch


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
        return TrainerLoader(data.make_loader(data.config, convert.format), convert)

    def make_stock() -> Any:
        with_statistics = SimpleNamespace(create=lambda *_: data.data_config)
        config = dataclasses.replace(data.train_config, data=with_statistics)
        return stock.create_data_loader(config, shuffle=True, framework=framework)

    workers = data.train_config.num_workers
    bench(options.bench, None if options.config else StockLoader(make_stock, workers), make_ours)
