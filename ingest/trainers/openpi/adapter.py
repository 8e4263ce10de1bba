"""`python -m ingest.trainers.openpi [SCRIPT] ARGUMENTS` runs an openpi script on this loader.

It replaces `create_data_loader` and wraps `normalize.save`, which both training scripts call.
"""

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
from typing import Any, NoReturn

import torch.distributed as dist

import ingest
from ingest.trainers.batches import Batch, TrainerLoader, unpack
from ingest.trainers.bench import Stock, bench
from ingest.trainers.launcher import import_seam, moved, refuse
from ingest.trainers.openpi import statistics as openpi_statistics
from ingest.trainers.openpi.data import Data
from ingest.trainers.openpi.serving import require_servable
from ingest.trainers.openpi.verify import verify_data
from ingest.trainers.options import Options
from ingest.trainers.record import MIXTURE_FILE, record_mixture
from ingest.trainers.serving import NO_SERVING
from ingest.trainers.settings import remedies_as_flags

TESTED = "openpi at commit 15a9616"
_SEAM = {
    "create_data_loader": [
        "config",
        "sharding",
        "shuffle",
        "num_batches",
        "skip_norm_stats",
        "framework",
    ],
    "create_torch_dataset": ["data_config", "action_horizon", "model_config"],
    "transform_dataset": ["dataset", "data_config", "skip_norm_stats"],
}


def run(options: Options) -> None:
    job = Job(options)
    with remedies_as_flags(lambda: not job.options.config):
        _run(options, job)


def _run(options: Options, job: "Job") -> None:
    stock = import_seam("openpi.training.data_loader", _SEAM, TESTED)
    normalize = import_seam(
        "openpi.shared.normalize", {"save": ["directory", "norm_stats"]}, TESTED
    )
    refuse(
        {f"--ingest.serve={options.serve}": options.serve not in (None, NO_SERVING)},
        f"An openpi checkpoint is not made for one dataset. Remove it, or give {NO_SERVING}.",
    )
    script = sys.argv.pop(1) if sys.argv[1:] and sys.argv[1].endswith(".py") else None
    if script and Path(script).name == "compute_norm_stats.py":
        return _compute_norm_stats(options)
    script = script or _default_script(Path(str(stock.__file__)))
    if options.verify:
        verify_data(stock, _parsed_data(options))
    if options.bench:
        _bench(stock, options, "pytorch" if "pytorch" in Path(script).name else "jax")
    if not Path(script).is_file():
        raise ingest.SetupError(f"There is no {script}. Give the training script's path first.")
    if "create_data_loader(" not in Path(script).read_text(encoding="utf-8"):
        raise moved(f"{script} does not call create_data_loader", TESTED)
    save = functools.partial(job.save, normalize.save)
    vars(stock)["create_data_loader"], vars(normalize)["save"] = job.create_data_loader, save
    sys.path.insert(0, str(Path(script).resolve().parent))  # As when Python runs it.
    runpy.run_path(script, run_name="__main__")


class Job:
    """The functions that replace openpi's, and what their calls share."""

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
        """The shuffled loader is that of all ranks. Another is one rank's own, as for its log."""
        form = Form(framework, sharding)
        world_size = dist.get_world_size() if dist.is_initialized() and not form.is_jax else 1
        ingest.keep_quiet()
        known = self._training.data if self._training and not shuffle else None
        if known and known.train_config is config and known.data_config.norm_stats is not None:
            return DataLoader(known, form, num_batches, skip_norm_stats)
        steps = Steps(config, form.is_jax)
        if shuffle and steps.checkpoint:
            self.options = self.options.resumed(steps.state_file())
            has_record = skip_norm_stats or any(steps.checkpoint.glob(f"assets/**/{MIXTURE_FILE}"))
            if self.options.state and not has_record:  # Release 0.1 gave the transforms padding.
                self.options = dataclasses.replace(self.options, serve=NO_SERVING)
        data = Data(config, self.options, config.batch_size // world_size)
        if shuffle:
            require_servable(data)
        if not skip_norm_stats:
            all_ranks = shuffle and world_size > 1
            openpi_statistics.set_statistics(data, steps.checkpoint, all_ranks=all_ranks)
        if not shuffle:
            return DataLoader(data, form, num_batches, skip_norm_stats)
        self._training = TrainingLoader(data, form, num_batches, skip_norm_stats, steps, world_size)
        return self._training

    def save(self, stock_save: Callable[..., None], directory: Any, norm_stats: Any) -> None:
        """Both scripts save the statistics into each checkpoint. The mixture goes beside them."""
        stock_save(directory, norm_stats)
        if self._training and norm_stats is self._training.data_config().norm_stats:
            record_mixture(Path(directory), self._training.batches.loader)


class Form:
    """Makes a batch into openpi's observation and actions, for JAX on its devices."""

    def __init__(self, framework: str, sharding: Any = None) -> None:
        import jax

        self.is_jax = framework == "jax"
        self.format = "numpy" if self.is_jax else "torch"
        if not self.is_jax:  # openpi's resize would take most of the GPU's memory from torch.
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


class Steps:
    """Counts the batches, and knows after which of them the script saves a checkpoint."""

    def __init__(self, config: Any, is_jax: bool) -> None:
        self._config, self._folder = config, Path(config.checkpoint_dir)
        # JAX's script names a checkpoint after the last step's number, which counts from 0.
        self._after_name = int(is_jax)
        names = [int(p.name) for p in self._folder.glob("*") if p.name.isdecimal()]
        newest = max(names, default=0) if config.resume else 0
        self.checkpoint = self._folder / str(newest) if newest else None  # The one to resume.
        self.given = newest + self._after_name if newest else 0

    def checkpoint_is_due(self) -> bool:
        name = self.given - self._after_name
        is_last = name == self._config.num_train_steps - 1
        return bool(is_last or (name and name % self._config.save_interval == 0))

    def state_file(self) -> Path:
        return self._folder / "ingest" / f"after-{self.given}-batches.json"


class DataLoader:
    """openpi's `DataLoader`: an endless iterable of observations and actions. It is unshuffled."""

    def __init__(
        self, data: Data, form: Form, num_batches: int | None, skip_norm_stats: bool
    ) -> None:
        self.data, self._form, self._num_batches = data, form, num_batches
        self._skip_norm_stats = skip_norm_stats

    def data_config(self) -> Any:
        return self.data.data_config

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return itertools.islice(self._endless(), self._num_batches)

    def _endless(self) -> Iterator[tuple[Any, Any]]:
        """Workers start only for a second batch. The PyTorch script logs the first one's images."""
        config = ingest.parse_config(self.data.config, ["loader.shuffle=false"])
        here = ["loader.decode_workers=0", "loader.decode_device=cpu"]
        here.append(f"loader.block_size={config.loader.batch_size}")
        first = config if config.loader.runtime_env else ingest.parse_config(config, here)
        with self._loader(first, rank=0, world_size=1) as loader:
            batch, state = next(iter(loader)), loader.state_dict()
        yield self._form(batch)
        with loader.replace(config) as rest:
            rest.load_state_dict(state)
            yield from map(self._form, rest)

    def _loader(self, config: ingest.Config, **ranks: Any) -> ingest.Loader:
        return self.data.loader(config, self._skip_norm_stats, format=self._form.format, **ranks)


class TrainingLoader(DataLoader):
    """openpi keeps no data state, so this writes one whenever a checkpoint is due."""

    def __init__(
        self,
        data: Data,
        form: Form,
        num_batches: int | None,
        skip_norm_stats: bool,
        steps: Steps,
        world_size: int,
    ) -> None:
        super().__init__(data, form, num_batches, skip_norm_stats)
        ranks = {} if world_size > 1 else {"rank": 0, "world_size": 1}
        self.batches, self._steps = TrainerLoader(self._loader(data.config, **ranks), form), steps
        self.batches.announce()
        if data.options.state:
            self.batches.loader.load_state_dict(data.options.state)

    def _endless(self) -> Iterator[tuple[Any, Any]]:
        loader = self.batches.loader
        for batch in self.batches:
            self._steps.given += 1
            if self._steps.checkpoint_is_due() and loader.rank == 0:
                self.data.options.save(loader.state_dict(), self._steps.state_file())
            yield batch


def _default_script(inside_openpi: Path) -> str:
    """openpi is installed from a clone, whose scripts stand beside its `src`."""
    name = "train_pytorch.py" if "LOCAL_RANK" in os.environ else "train.py"
    in_clone = inside_openpi.parents[3] / "scripts" / name
    return str(in_clone if in_clone.exists() else Path("scripts", name))


def _compute_norm_stats(options: Options) -> None:
    from openpi.training.config import get_config

    parser = argparse.ArgumentParser("compute_norm_stats.py")
    parser.add_argument("--config-name", "--config_name", required=True)
    parser.add_argument(
        "--max-frames", "--max_frames", type=int, default=openpi_statistics.MAX_FRAMES
    )
    arguments = parser.parse_args()
    config = get_config(arguments.config_name)
    refuse(
        {"--ingest.config here": options.config},
        "A mixture's statistics are computed when its training starts. Run that instead.",
    )
    openpi_statistics.write_assets(Data(config, options, 1), arguments.max_frames)


def _parsed_data(options: Options) -> Data:
    """The data of the config on the command line, with its statistics."""
    from openpi.training.config import cli

    config = cli()
    ingest.keep_quiet()
    data = Data(config, options, config.batch_size)
    openpi_statistics.set_statistics(data)
    return data


def _bench(stock: ModuleType, options: Options, framework: str) -> NoReturn:
    form = Form(framework)
    data = _parsed_data(options)

    def ours() -> TrainerLoader:
        loader = data.loader(data.config, False, format=form.format, rank=0, world_size=1)
        return TrainerLoader(loader, form)

    def theirs() -> Any:
        with_statistics = SimpleNamespace(create=lambda *_: data.data_config)
        config = dataclasses.replace(data.train_config, data=with_statistics)
        return stock.create_data_loader(config, shuffle=True, framework=framework)

    workers = data.train_config.num_workers
    bench(options.bench, None if options.config else Stock(theirs, workers), ours)
