"""Replaces GR00T's `DatasetFactory.build` and `Gr00tTrainer.get_train_dataloader`."""

import functools
import runpy
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import ingest
from ingest.trainers.batches import TrainerLoader
from ingest.trainers.bench import bench
from ingest.trainers.groot.batches import TESTED
from ingest.trainers.groot.data import TrainingData
from ingest.trainers.groot.stock import PIXELS, StockData
from ingest.trainers.launcher import import_seam, require_names
from ingest.trainers.options import STATE_FILE, Options, remedies_as_flags
from ingest.trainers.record import record_mixture
from ingest.trainers.verify import run_checks

_SEAM = {"run": ["config"], "Gr00tTrainer.get_train_dataloader": ["self"]}
_DATASET_SEAM = {"DatasetFactory.build": ["self", "processor"]}
_MODEL_SEAM = {"Gr00tN1d7Pipeline._create_model": ["self"]}


def run(options: Options) -> None:
    """Patches GR00T, and runs its fine-tuning script."""
    experiment = import_seam("gr00t.experiment.experiment", _SEAM, TESTED)
    setup = import_seam("gr00t.model.gr00t_n1d7.setup", _DATASET_SEAM, TESTED)
    stock_run, factory = experiment.run, setup.DatasetFactory
    stock_build = factory.build
    require_names(stock_run, ["Gr00tTrainer"], TESTED)
    ingest.keep_quiet()

    def train(config: Any) -> None:
        job = Job(config, _resumed(options, config.training))
        job.data.require_servable()
        factory.build = lambda _, processor: job.build(processor)
        experiment.Gr00tTrainer.get_train_dataloader = lambda trainer: job.get_dataloader(trainer)
        stock_run(config)

    def verify_or_bench(config: Any) -> None:
        """Runs GR00T's script until it has made its processor."""

        def build(_: Any, processor: Any) -> NoReturn:
            started_at, job = time.perf_counter(), Job(config, options)
            job.build(processor)
            opening_s = time.perf_counter() - started_at
            stock = StockData(open_stock, config, processor, job.data, Path(scratch))
            if options.verify:
                run_checks(stock.checks(job.make_loader), options.verify, [PIXELS])
            make_ours = functools.partial(job.make_loader, job.data.config)
            bench(options.bench, stock.loader_to_time(), make_ours, opening_s)

        factory.build = build
        import_seam(setup.__name__, _MODEL_SEAM, TESTED)
        # GR00T has no public way to make the processor without loading the model.
        setup.Gr00tN1d7Pipeline._create_model = lambda _: None  # noqa: SLF001
        with tempfile.TemporaryDirectory() as scratch:  # The output folder may hold a run.
            config.training.output_dir, config.training.use_wandb = scratch, False
            stock_run(config)

    def open_stock(config: Any, processor: Any) -> Any:
        return stock_build(factory(config), processor)

    def run_config(config: Any) -> None:
        is_single = not options.config and len(config.data.datasets[0].dataset_paths) == 1
        with remedies_as_flags(lambda: is_single):
            (verify_or_bench if options.verify or options.bench else train)(config)

    vars(experiment)["run"] = run_config
    # GR00T requires this flag, which --ingest.config makes needless. A later one, the user's, wins.
    sys.argv[1:1] = ["--dataset-path", ""]
    runpy.run_module("gr00t.experiment.launch_finetune", run_name="__main__")


class Job:
    """One run's data, which also stands in for GR00T's dataset when that is asked for metadata."""

    def __init__(self, config: Any, options: Options) -> None:
        config.validate()
        self._config, self._options, self.data = config, options, TrainingData(config, options)
        self.make_loader: Callable[..., TrainerLoader]

    def build(self, processor: Any) -> tuple["Job", None]:
        """Replaces `DatasetFactory.build`: gives the processor its statistics."""
        from gr00t.data.types import EmbodimentTag, VLAStepData

        statistics = self._options.statistics or {self.data.tag: self.data.merged_statistics()}
        self._options = replace(self._options, statistics=statistics)
        override = self._config.data.override_pretraining_statistics
        processor.set_statistics(statistics, override=override)
        step = functools.partial(VLAStepData, embodiment=EmbodimentTag(self.data.tag))
        self.make_loader = self.data.loader_factory(processor, step)
        return self, None

    def get_dataloader(self, trainer: Any) -> TrainerLoader:
        """Replaces `Gr00tTrainer.get_train_dataloader`, and adds our files to each checkpoint."""
        from transformers import TrainerCallback

        batches = self.make_loader(self.data.config, device=trainer.args.device)
        options, loader, output = self._options, batches.loader, Path(trainer.args.output_dir)
        batches.use_for_training(options.state)
        record = functools.partial(record_mixture, loader=loader, config=self.data.to_record)
        if trainer.args.should_save:
            record(output)

        class SaveDataState(TrainerCallback):
            def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
                # This runs before the weights are saved, so every complete checkpoint has it.
                if control.should_save and args.should_save:
                    folder = output / f"checkpoint-{state.global_step}"
                    options.save(loader.state_dict(), folder / STATE_FILE)
                    record(folder)

            def on_train_end(self, *_: Any, **__: Any) -> None:
                loader.close()

        trainer.add_callback(SaveDataState())
        return batches

    def get_dataset_statistics(self) -> Any:
        return self._options.statistics

    def get_initial_actions(self) -> list[Any]:
        from gr00t.utils.initial_actions import INITIAL_ACTIONS_FILENAME, load_initial_actions

        files = (Path(d["path"], "meta", INITIAL_ACTIONS_FILENAME) for d in self.data.datasets)
        return [
            actions for file in files if file.exists() for actions in load_initial_actions(file)
        ]


def _resumed(options: Options, training: Any) -> Options:
    """Merges in the options of the checkpoint that the trainer will resume from, if any."""
    from transformers.trainer_utils import get_last_checkpoint

    if not training.resume_from_checkpoint:
        return options
    output = Path(training.output_dir, training.experiment_name or "")
    if not (output.is_dir() and (checkpoint := get_last_checkpoint(output))):
        raise ingest.ConfigError(
            f"{output} holds no checkpoint. Correct --output-dir, or drop --resume-from-checkpoint."
        )
    return options.resumed(Path(checkpoint, STATE_FILE))
