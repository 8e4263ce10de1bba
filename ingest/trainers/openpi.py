"""`python -m ingest.trainers.openpi [SCRIPT] ARGUMENTS` runs an openpi script on this loader.

It replaces `create_data_loader`, which both of openpi's training scripts call.
"""

import argparse
import os
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import ingest
from ingest.trainers import openpi_data
from ingest.trainers.batches import flatten, seed_generators
from ingest.trainers.launcher import import_seam, launch, moved, refuse
from ingest.trainers.options import Options
from ingest.trainers.verify import Place, Samples, verify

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
    stock = import_seam("openpi.training.data_loader", _SEAM, TESTED)
    script = sys.argv.pop(1) if sys.argv[1:] and sys.argv[1].endswith(".py") else None
    if script and Path(script).name == "compute_norm_stats.py":
        return _compute_norm_stats(options)
    if options.verify:
        return _verify(stock, options)
    script = script or _default_script(Path(str(stock.__file__)))
    if not Path(script).is_file():
        raise ingest.SetupError(f"There is no {script}. Give the training script's path first.")
    if "create_data_loader(" not in Path(script).read_text(encoding="utf-8"):
        raise moved(f"{script} does not call create_data_loader", TESTED)

    def create_data_loader(config: Any, **arguments: Any) -> DataLoader:
        return DataLoader(options, config, **arguments)

    vars(stock)["create_data_loader"] = create_data_loader
    sys.path.insert(0, str(Path(script).resolve().parent))  # As when Python runs it.
    runpy.run_path(script, run_name="__main__")


class DataLoader:
    """openpi's `DataLoader`: an endless iterable of observations and actions.

    openpi keeps no data state. So this writes its own beside the checkpoints, at each step after
    which one is due, and looks for that of the newest checkpoint when a run resumes.
    """

    def __init__(
        self,
        options: Options,
        config: Any,
        *,
        sharding: Any = None,
        shuffle: bool = False,
        num_batches: int | None = None,
        skip_norm_stats: bool = False,
        framework: str = "jax",
    ) -> None:
        import jax
        import torch.distributed as dist

        is_jax = framework == "jax"
        refuse({"several JAX processes": is_jax and jax.process_count() > 1}, "Use one host.")
        self._config, self._num_batches, self._is_training = config, num_batches, shuffle
        # JAX's script names a checkpoint after the last step's number, which counts from 0.
        self._steps_after_name = int(is_jax)
        self._given = 0
        if shuffle and config.resume and (name := _newest_checkpoint(config.checkpoint_dir)):
            self._given = name + self._steps_after_name
            options = options.resumed(self._state_file())
        self._options = options

        world_size = dist.get_world_size() if dist.is_initialized() and not is_jax else 1
        data = openpi_data.Data(config, options, config.batch_size // world_size)
        if not skip_norm_stats:
            data.require_statistics(reuse=Path(config.checkpoint_dir, "ingest"))
        self._data_config = data.data_config
        # The unshuffled loader is one rank's own, for the images that it logs.
        ranks = {} if shuffle and world_size > 1 else {"rank": 0, "world_size": 1}
        ingest.keep_quiet()
        self._batches = data.loader(
            shuffle, skip_norm_stats, format="numpy" if is_jax else "torch", **ranks
        )
        if options.state:
            self._batches.loader.load_state_dict(options.state)
        self._sharding = sharding
        if is_jax and sharding is None:
            mesh = jax.sharding.Mesh(jax.devices(), "batch")
            self._sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("batch"))

    def data_config(self) -> Any:
        return self._data_config

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        import jax
        from openpi.models.model import Observation

        for count, batch in enumerate(self._batches, 1):
            self._given += 1
            if self._is_training and self._checkpoint_is_due() and self._batches.loader.rank == 0:
                self._options.save(self._batches.loader.state_dict(), self._state_file())
            if self._sharding is not None:
                batch = jax.device_put(batch, self._sharding)
            yield Observation.from_dict(batch), batch["actions"]
            if count == self._num_batches:
                return

    def _checkpoint_is_due(self) -> bool:
        name = self._given - self._steps_after_name
        is_last = name == self._config.num_train_steps - 1
        return bool(is_last or (name and name % self._config.save_interval == 0))

    def _state_file(self) -> Path:
        return Path(self._config.checkpoint_dir, "ingest", f"after-{self._given}-batches.json")


def _default_script(inside_openpi: Path) -> str:
    """openpi is installed from a clone, whose scripts stand beside its `src`."""
    name = "train_pytorch.py" if "LOCAL_RANK" in os.environ else "train.py"
    in_clone = inside_openpi.parents[3] / "scripts" / name
    return str(in_clone if in_clone.exists() else Path("scripts", name))


def _newest_checkpoint(folder: Path) -> int:
    return max((int(p.name) for p in Path(folder).glob("*") if p.name.isdecimal()), default=0)


def _compute_norm_stats(options: Options) -> None:
    from openpi.training.config import get_config

    parser = argparse.ArgumentParser("compute_norm_stats.py")
    parser.add_argument("--config-name", "--config_name", required=True)
    parser.add_argument("--max-frames", "--max_frames", type=int, default=openpi_data.MAX_FRAMES)
    arguments = parser.parse_args()
    config = get_config(arguments.config_name)
    refuse(
        {"--ingest.config here": options.config},
        "A mixture's statistics are computed when its training starts. Run that instead.",
    )
    data = openpi_data.Data(config, options, 1)
    data.compute_statistics(config.assets_dirs / data.data_config.repo_id, arguments.max_frames)


def _verify(stock: Any, options: Options) -> None:
    from openpi.training.config import cli

    refuse(
        {"--ingest.verify with --ingest.config": options.config},
        "openpi's own loader reads no mixture. Verify one dataset, with --data.repo-id.",
    )
    config = cli()
    data = openpi_data.Data(config, options, config.batch_size)
    data.require_statistics()
    ingest.keep_quiet()
    ours = data.loader(True, False, format="numpy", rank=0, world_size=1)
    rows = stock.create_torch_dataset(data.data_config, config.model.action_horizon, config.model)
    dataset = stock.transform_dataset(rows, data.data_config)
    lengths = [episode["length"] for episode in data.metadata().episodes.values()]
    starts = dict(zip(data.metadata().episodes, np.cumsum([0, *lengths]).tolist(), strict=False))

    def stock_batch(places: list[Place]) -> dict[str, Any]:
        samples = []
        for place in places:
            seed_generators(data.config.loader.seed, place.position)
            samples.append(flatten(dataset[starts[place.episode_index] + place.frame_index]))
        return {"/".join(k): np.stack([np.asarray(s[k]) for s in samples]) for k in samples[0]}

    verify([Samples(data.data_config.repo_id, ours, stock_batch)], options.verify)


if __name__ == "__main__":
    launch(run)
