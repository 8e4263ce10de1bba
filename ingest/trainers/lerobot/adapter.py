"""`python -m ingest.trainers.lerobot FLAGS` is `lerobot-train FLAGS` on this loader.

It replaces the functions with which LeRobot's training script makes its datasets, loaders and
processors, and saves a checkpoint. Before 0.7 it makes its loaders inline, so ours take their place
as they go to `Accelerator.prepare`, before any has started a worker.
"""

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

import ingest
from ingest.trainers import settings
from ingest.trainers.batches import TrainerLoader, equal_share
from ingest.trainers.bench import Stock, bench
from ingest.trainers.launcher import import_seam, moved, refuse, require_calls
from ingest.trainers.lerobot import data as lerobot_data
from ingest.trainers.lerobot import releases as lerobot_releases
from ingest.trainers.lerobot import serving as lerobot_serving
from ingest.trainers.lerobot import statistics as lerobot_statistics
from ingest.trainers.lerobot import verify as lerobot_verify
from ingest.trainers.lerobot.data import Mixture
from ingest.trainers.options import STATE_FILE, Options
from ingest.trainers.record import record_mixture
from ingest.trainers.verify import verify

TESTED = "lerobot 0.4.4 to 0.7.1"
_SCRIPT = "lerobot.scripts.lerobot_train"
_MAKE_DATALOADERS = ["cfg", "dataset", "eval_dataset", "step", "parallel_dims"]
_STATE = Path("training_state", STATE_FILE)


def run(options: Options) -> None:
    script = import_seam(_SCRIPT, {"main": []}, TESTED)
    flags = {flag.partition("=")[0] for flag in sys.argv}
    if options.config and not flags & {"--dataset.repo_id", "--config_path"}:
        sys.argv.append("--dataset.repo_id=ingest/mixture")  # LeRobot insists on one.
    Adapter(script, options).install()
    lerobot_releases.fill_in()
    script.main()


class Adapter:
    def __init__(self, script: ModuleType, options: Options) -> None:
        self._script, self._options = script, options
        self._stock = dict(vars(script))
        self._train: TrainerLoader | None = None
        self._datasets: tuple[Any, Any] = None, None
        self._steps: tuple[lerobot_serving.Steps, ...] = ()

    def install(self) -> None:
        has_split = "make_train_eval_datasets" in self._stock
        seam = {"make_train_eval_datasets" if has_split else "make_dataset": ["cfg"]}
        is_inline = "make_dataloaders" not in self._stock
        seam |= {} if is_inline else {"make_dataloaders": _MAKE_DATALOADERS}
        import_seam(_SCRIPT, seam, TESTED)
        replaced = [*seam, "save_checkpoint", "make_pre_post_processors"]
        require_calls(self._script.train, [*replaced, "prepare"], TESTED)

        from lerobot.configs import parser
        from lerobot.configs.train import TrainPipelineConfig

        @parser.wrap()
        def train(cfg: TrainPipelineConfig) -> None:
            refuse({"--job.target": cfg.job.is_remote}, "Run this command on that machine.")
            with settings.remedies_as_flags(lambda: not self._options.config):
                if self._options.verify:
                    self._verify(cfg)
                if self._options.bench:
                    self._bench(cfg)
                with self._in_prepare(cfg) if is_inline else nullcontext():
                    self._stock["train"](cfg)

        vars(self._script).update({name: getattr(self, name) for name in replaced}, train=train)

    def make_dataset(self, cfg: Any) -> Any:
        return self.make_train_eval_datasets(cfg)[0]

    def make_train_eval_datasets(self, cfg: Any) -> tuple[Any, Any]:
        train, held_out = self._datasets = self._open(cfg)
        if "make_dataloaders" in self._stock or not isinstance(train, Mixture):
            return train, held_out
        return _Unread(train), held_out and _Unread(held_out)

    def _open(self, cfg: Any) -> tuple[Any, Any]:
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
        dataset, held_out = self._stock_datasets(cfg)
        layout = dataset.meta.storage_format
        refuse(
            {f"the storage format {layout!r}": layout != "lerobot"},
            "Use the dataset's parquet and MP4 form.",
        )
        config = self._options.overrides and self._config(cfg, dataset, drops_frames=False)
        # meta/stats.json is of stored values.
        if config and lerobot_statistics.has_user_code(config):
            statistics = lerobot_statistics.set_statistics(cfg, dataset.meta, config, self._options)
            self._options = replace(self._options, statistics=statistics)
        return dataset, held_out

    def _stock_datasets(self, cfg: Any) -> tuple[Any, Any]:
        make = self._stock.get("make_train_eval_datasets")
        return make(cfg) if make else (self._stock["make_dataset"](cfg), None)

    def make_dataloaders(
        self, cfg: Any, dataset: Any, eval_dataset: Any, step: int, parallel_dims: Any
    ) -> tuple[TrainerLoader, TrainerLoader | None]:
        refuse(
            {"context parallelism": parallel_dims.cp_size > 1},
            "It cannot give several ranks the same batches. Use data parallelism.",
        )
        held_out = None
        if eval_dataset is not None and not isinstance(eval_dataset, Mixture):
            stock = self._stock["make_dataloaders"](cfg, dataset, eval_dataset, 0, parallel_dims)
            held_out = stock[1].dataset
        device = torch.device(parallel_dims.device_type)
        return self._loaders(
            cfg, held_out, parallel_dims.dp_rank, parallel_dims.dp_world_size, device
        )

    @contextmanager
    def _in_prepare(self, cfg: Any) -> Iterator[None]:
        from accelerate import Accelerator

        stock = Accelerator.prepare

        def prepare(accelerator: Any, *given: Any, **others: Any) -> Any:
            found = [own for own in given if isinstance(own, torch.utils.data.DataLoader)]
            if len(found) != sum(dataset is not None for dataset in self._datasets):
                raise moved(f"{_SCRIPT} prepares {len(found)} loaders", TESTED)
            rank, world_size = accelerator.process_index, accelerator.num_processes
            ours = iter(self._loaders(cfg, found[-1].dataset, rank, world_size, accelerator.device))
            return stock(
                accelerator, *(next(ours) if own in found else own for own in given), **others
            )

        Accelerator.prepare = prepare
        try:
            yield
        finally:
            Accelerator.prepare = stock

    def _loaders(
        self, cfg: Any, stock_subset: Any, rank: int, world_size: int, device: torch.device
    ) -> tuple[TrainerLoader, TrainerLoader | None]:
        """`stock_subset` has the frames of one dataset that LeRobot would validate on."""
        ingest.keep_quiet()
        dataset, eval_dataset = self._datasets
        where = {"rank": rank, "world_size": world_size, "device": device}
        config = self._config(cfg, dataset)
        plain = lerobot_data.loader_for(config, dataset, **where)
        self._train = _ResumableLoader(plain.loader, plain.convert)
        self._train.announce()
        if rank == 0:  # No other saves the processors.
            self._steps = lerobot_serving.steps_for(cfg, config, self._options)
        if self._options.state:
            self._train.loader.load_state_dict(self._options.state)
        if eval_dataset is None:
            return self._train, None
        if isinstance(eval_dataset, Mixture):
            config, frames = self._config(cfg, eval_dataset), eval_dataset.num_frames
            count = min(frames, cfg.max_eval_samples or frames)
            indices, split = (np.arange(count) * frames // count).tolist(), "validation"
        else:
            config = self._config(cfg, eval_dataset, drops_frames=False)
            config = _for_stock_validation(config)
            indices, split = _indices_of(stock_subset), "all"
        sampler = equal_share(indices, rank, world_size)
        held_out = lerobot_data.loader_for(
            config, eval_dataset, sampler=sampler, split=split, **where
        )
        held_out.validate_beside(self._train)
        return self._train, held_out

    def make_pre_post_processors(self, policy_cfg: Any, **arguments: Any) -> Any:
        """Processors that get our steps wherever they are saved, or pushed to the Hub."""
        if pretrained := arguments.get("pretrained_path"):
            revision = arguments.get("pretrained_revision")
            arguments |= lerobot_serving.training_files(pretrained, revision)
        processors = self._stock["make_pre_post_processors"](policy_cfg=policy_cfg, **arguments)
        for number, own in enumerate(processors):
            own.save_pretrained = functools.partial(self._save_processor, own, number)
        return processors

    def _save_processor(self, processor: Any, number: int, folder: Path, **others: Any) -> Any:
        assert self._train is not None
        result = type(processor).save_pretrained(processor, folder, **others)
        if self._steps:
            self._steps[number].add_to(Path(folder, f"{processor.name}.json"), first=number == 0)
        if number == 0:  # A push to the Hub has no checkpoint's folder.
            record_mixture(Path(folder), self._train.loader)
        return result

    def save_checkpoint(self, checkpoint_dir: Path, **others: Any) -> None:
        assert self._train is not None
        if self._train.loader.rank == 0:
            self._options.save(self._train.loader.state_dict(), checkpoint_dir / _STATE)
            record_mixture(checkpoint_dir / "pretrained_model", self._train.loader)
        self._stock["save_checkpoint"](checkpoint_dir=checkpoint_dir, **others)

    def _config(self, cfg: Any, dataset: Any, drops_frames: bool = True) -> ingest.Config:
        if isinstance(dataset, Mixture):
            return lerobot_data.for_policy(dataset.config, cfg, dataset.meta, self._options)
        return lerobot_data.for_dataset(cfg, dataset, self._options, drops_frames)

    def _verify(self, cfg: Any) -> None:
        cfg.validate()
        if cfg.dataset.image_transforms.enable:
            print("The random image transforms are off on both sides for this comparison.")
            cfg.dataset.image_transforms.enable = False
        dataset, _ = self._open(cfg)
        ingest.keep_quiet()
        config = self._config(cfg, dataset)
        if isinstance(dataset, Mixture):
            checks = lerobot_verify.each_dataset(cfg, config, dataset, self._options)
        else:
            stock = self._stock_datasets(cfg)[0] if self._options.statistics else dataset
            checks = lerobot_verify.one_dataset(config, dataset, stock.meta.stats)
        verify(checks, self._options.verify, lerobot_verify.cameras_of(cfg, dataset.meta))

    def _bench(self, cfg: Any) -> None:
        def ours() -> TrainerLoader:
            dataset, _ = self._open(cfg)
            config = self._config(cfg, dataset)
            return lerobot_data.loader_for(config, dataset, rank=0, world_size=1)

        def stock() -> Any:
            dataset, _ = self._stock_datasets(cfg)
            if make := self._stock.get("make_dataloaders"):
                return make(cfg, dataset, None, 0, SimpleNamespace(device_type="cpu"))[0]
            return lerobot_releases.inline_loader(cfg, dataset)

        cfg.validate()
        saved = self._options.resumed(cfg.checkpoint_path / _STATE) if cfg.resume else self._options
        theirs = Stock(stock, cfg.num_workers, lambda batch: len(batch["index"]))
        bench(self._options.bench, None if saved.config else theirs, ours)


class _Unread:
    """A mixture, with what the script needs to make a stock loader that is never read."""

    episodes = absolute_to_relative_idx = None

    def __init__(self, mixture: Mixture) -> None:
        self.meta, self.num_frames = mixture.meta, mixture.num_frames
        self.num_episodes = mixture.num_episodes
        self.meta.episodes = {"dataset_from_index": [0], "dataset_to_index": [len(self)]}

    def __len__(self) -> int:
        return 10_000  # More than a policy drops. The stock sampler may list them all.


class _ResumableLoader(TrainerLoader):
    """LeRobot asks its sampler for an epoch when it resumes. Our data state has all of that."""

    @property
    def sampler(self) -> "_ResumableLoader":
        return self

    def state_dict(self) -> dict[str, int]:
        return {"epoch": 0}

    def set_epoch(self, epoch: int) -> None:
        """The stream has no epochs."""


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
