"""`python -m ingest.trainers.groot FLAGS` runs Isaac-GR00T's `launch_finetune.py` on this loader.

It replaces `DatasetFactory.build` and `Gr00tTrainer.get_train_dataloader`.
"""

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
from ingest.trainers.groot.data import Data
from ingest.trainers.groot.verify import PIXELS, StockData
from ingest.trainers.launcher import import_seam, require_calls
from ingest.trainers.options import STATE_FILE, Options
from ingest.trainers.record import record_mixture
from ingest.trainers.settings import remedies_as_flags
from ingest.trainers.verify import verify

_SEAM = {
    "run": ["config"],
    "Gr00tTrainer.get_train_dataloader": ["self"],
}
_DATASET_SEAM = {"DatasetFactory.build": ["self", "processor"]}


def run(options: Options) -> None:
    experiment = import_seam("gr00t.experiment.experiment", _SEAM, TESTED)
    setup = import_seam("gr00t.model.gr00t_n1d7.setup", _DATASET_SEAM, TESTED)
    stock_run, factory = experiment.run, setup.DatasetFactory
    stock_build = factory.build
    require_calls(stock_run, ["Gr00tTrainer"], TESTED)

    def train(config: Any) -> None:
        resumed = _resumed(options, config.training)
        job = Job(config, resumed)
        job.data.require_servable(resumed)
        factory.build = lambda _, processor: job.build(processor)
        experiment.Gr00tTrainer.get_train_dataloader = lambda trainer: job.dataloader(trainer)
        stock_run(config)

    def compare(config: Any) -> None:
        """Runs GR00T's script until it has made its processor."""

        def build(_: Any, processor: Any) -> NoReturn:
            started_at, job = time.perf_counter(), Job(config, options)
            job.build(processor)
            opening_s = time.perf_counter() - started_at
            stock = StockData(open_stock, config, processor, job.data, Path(scratch))
            if options.verify:
                verify(stock.checks(job.loader), options.verify, [PIXELS])
            bench(options.bench, stock.to_time(), lambda: job.loader(job.data.config), opening_s)

        factory.build = build
        # This only saves time: if the method is renamed, the model is loaded and not used.
        setup.Gr00tN1d7Pipeline._create_model = lambda _: None
        with tempfile.TemporaryDirectory() as scratch:  # The output folder may hold a run.
            config.training.output_dir, config.training.use_wandb = scratch, False
            stock_run(config)

    def open_stock(config: Any, processor: Any) -> Any:
        return stock_build(factory(config), processor)

    def run_config(config: Any) -> None:
        is_single = not options.config and len(config.data.datasets[0].dataset_paths) == 1
        with remedies_as_flags(lambda: is_single):
            (compare if options.verify or options.bench else train)(config)

    vars(experiment)["run"] = run_config
    # GR00T requires this flag, which --ingest.config makes needless. The user's own comes later.
    sys.argv[1:1] = ["--dataset-path", ""]
    runpy.run_module("gr00t.experiment.launch_finetune", run_name="__main__")


class Job:
    """One run's data. It stands in for GR00T's dataset, of which only metadata is asked."""

    def __init__(self, config: Any, options: Options) -> None:
        ingest.keep_quiet()
        config.validate()
        self._config, self.data = config, Data(config, options)
        self._options = options
        self.loader: Callable[..., TrainerLoader]

    def build(self, processor: Any) -> tuple["Job", None]:
        """Does what `DatasetFactory.build` does."""
        from gr00t.data.types import EmbodimentTag, VLAStepData

        statistics = self._options.statistics or {self.data.tag: self.data.statistics()}
        self._options = replace(self._options, statistics=statistics)
        override = self._config.data.override_pretraining_statistics
        processor.set_statistics(statistics, override=override)
        step = functools.partial(VLAStepData, embodiment=EmbodimentTag(self.data.tag))
        self.loader = self.data.loaders(processor, step)
        return self, None

    def dataloader(self, trainer: Any) -> TrainerLoader:
        """Does what `Gr00tTrainer.get_train_dataloader` does."""
        from transformers import TrainerCallback

        batches = self.loader(self.data.config, device=trainer.args.device)
        batches.announce()
        options, loader, output = self._options, batches.loader, Path(trainer.args.output_dir)
        if options.state:
            loader.load_state_dict(options.state)
        record = functools.partial(record_mixture, loader=loader, config=self.data.to_record)
        if trainer.args.should_save:
            record(output)

        class KeepState(TrainerCallback):
            def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
                # Before the weights, so that no complete checkpoint lacks the data state.
                if control.should_save and args.should_save:
                    folder = output / f"checkpoint-{state.global_step}"
                    options.save(loader.state_dict(), folder / STATE_FILE)
                    record(folder)

            def on_train_end(self, *_: Any, **__: Any) -> None:
                loader.close()

        trainer.add_callback(KeepState())
        return batches

    def get_dataset_statistics(self) -> Any:
        return self._options.statistics

    def get_initial_actions(self) -> list[Any]:
        from gr00t.utils.initial_actions import INITIAL_ACTIONS_FILENAME, load_initial_actions

        files = (Path(own["path"], "meta", INITIAL_ACTIONS_FILENAME) for own in self.data.datasets)
        return [
            actions for file in files if file.exists() for actions in load_initial_actions(file)
        ]


def _resumed(options: Options, training: Any) -> Options:
    """The options with those of the checkpoint that the trainer will resume from, if any."""
    from transformers.trainer_utils import get_last_checkpoint

    if not training.resume_from_checkpoint:
        return options
    output = Path(training.output_dir, training.experiment_name or "")
    if not (output.is_dir() and (checkpoint := get_last_checkpoint(output))):
        raise ingest.ConfigError(
            f"{output} holds no checkpoint. Correct --output-dir, or drop --resume-from-checkpoint."
        )
    return options.resumed(Path(checkpoint, STATE_FILE))
