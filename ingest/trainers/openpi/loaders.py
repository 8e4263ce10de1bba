"""The replacements for openpi's `DataLoader`."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import ingest
from ingest.trainers.batches import Batch, TrainerLoader, unpack
from ingest.trainers.launcher import refuse
from ingest.trainers.openpi.data import TrainingData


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
        self._config, self._folder = config, Path(config.checkpoint_dir)
        # JAX's script names a checkpoint after the last step's number, which counts from 0.
        self._name_offset = int(is_jax)
        names = [int(p.name) for p in self._folder.glob("*") if p.name.isdecimal()]
        newest = max(names, default=0) if config.resume else 0
        self.checkpoint = self._folder / str(newest) if newest else None  # The one to resume.
        self.delivered = newest + self._name_offset if newest else 0

    def checkpoint_is_due(self) -> bool:
        name = self.delivered - self._name_offset
        is_last = name == self._config.num_train_steps - 1
        return bool(is_last or (name and name % self._config.save_interval == 0))

    def state_file(self) -> Path:
        return self._folder / "ingest" / f"after-{self.delivered}-batches.json"


@dataclass(eq=False)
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
        with self._make_loader(first, rank=0, world_size=1) as loader:
            batch, state = next(iter(loader)), loader.state_dict()
        yield self.convert(batch)
        with loader.replace(config) as rest:
            rest.load_state_dict(state)
            yield from map(self.convert, rest)

    def _make_loader(self, config: ingest.Config, **ranks: Any) -> ingest.Loader:
        mapper = self.data.make_mapper(self.skip_norm_stats)
        return ingest.loader(config, map_sample=mapper, format=self.convert.format, **ranks)


@dataclass(eq=False)
class TrainingLoader(DataLoader):
    """The shuffled loader. openpi keeps no data state, so this saves one for each checkpoint."""

    steps: StepCounter
    world_size: int

    def __post_init__(self) -> None:
        ranks = {} if self.world_size > 1 else {"rank": 0, "world_size": 1}
        self.batches = TrainerLoader(self._make_loader(self.data.config, **ranks), self.convert)
        self.batches.use_for_training(self.data.options.state)

    def _endless(self) -> Iterator[tuple[Any, Any]]:
        loader = self.batches.loader
        for batch in self.batches:
            self.steps.delivered += 1
            if self.steps.checkpoint_is_due() and loader.rank == 0:
                self.data.options.save(loader.state_dict(), self.steps.state_file())
            yield batch
