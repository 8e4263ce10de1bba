"""Replaces GR00T's `DatasetFactory.build` and `Gr00tTrainer.get_train_dataloader`."""

import functools
import runpy
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import ingest
from ingest.trainers.batches import SampleMapper, TrainerLoader, preserve_generators, unpack
from ingest.trainers.bench import bench
from ingest.trainers.groot.batches import TESTED, SplitCollator, WorkerTransform, process_sample
from ingest.trainers.groot.data import TrainingData
from ingest.trainers.groot.stock import PIXELS, StockData
from ingest.trainers.launcher import import_seam, require_names
from ingest.trainers.options import STATE_FILE, Options, remedies_as_flags
from ingest.trainers.record import record_mixture
from ingest.trainers.verify import run_checks

_SEAM = {"run": ["config"], "Gr00tTrainer.get_train_dataloader": ["self"]}
_DATASET_SEAM = {"DatasetFactory.build": ["self", "processor"]}
_MODEL_SEAM = {"Gr00tN1d7Pipeline._create_model": ["self"]}
_NOT_SHOWN = (
    "These are the samples that GR00T's processor got. It crops, resizes and recolours the "
    "pictures at random, makes actions relative, normalises and pads. That is not shown, and nor "
    "is a paraphrase of any text but the task."
)


def run(options: Options) -> None:
    """Patches GR00T, and runs its fine-tuning script."""
    experiment = import_seam("gr00t.experiment.experiment", _SEAM, TESTED)
    setup = import_seam("gr00t.model.gr00t_n1d7.setup", _DATASET_SEAM, TESTED)
    stock_run = experiment.run
    require_names(stock_run, ["Gr00tTrainer"], TESTED)

    def run_config(config: Any) -> None:
        is_single = not options.config and len(config.data.datasets[0].dataset_paths) == 1
        with remedies_as_flags(lambda: is_single):
            if options.verify or options.bench:
                return _verify_or_bench(setup, stock_run, config, options)
            job = Job(config, _resumed(options, config.training))
            job.data.require_servable()
            setup.DatasetFactory.build = lambda _, processor: job.build(processor)
            experiment.Gr00tTrainer.get_train_dataloader = lambda self: job.get_dataloader(self)
            stock_run(config)

    vars(experiment)["run"] = run_config
    # GR00T requires this flag, which --ingest.config makes needless. A later one, the user's, wins.
    sys.argv[1:1] = ["--dataset-path", ""]
    runpy.run_module("gr00t.experiment.launch_finetune", run_name="__main__")


class Job:
    """One run's data, which also stands in for GR00T's dataset when that is asked for metadata."""

    def __init__(self, config: Any, options: Options) -> None:
        config.validate()
        self._config, self._options, self.data = config, options, TrainingData(config, options)

    def build(self, processor: Any) -> tuple["Job", None]:
        """Replaces `DatasetFactory.build`: gives the processor its statistics."""
        from gr00t.data.types import EmbodimentTag, VLAStepData

        statistics = self._options.statistics or {self.data.tag: self.data.merged_statistics()}
        self._options = replace(self._options, statistics=statistics)
        override = self._config.data.override_pretraining_statistics
        processor.set_statistics(statistics, override=override)
        step = functools.partial(VLAStepData, embodiment=EmbodimentTag(self.data.tag))
        process = functools.partial(process_sample, processor, step, self.data.step_fields)
        with preserve_generators():
            examples = [process(sample) for sample in self.data.example_samples()]
        self._transform = WorkerTransform(process, SplitCollator(processor.collator, examples))
        return self, None

    def make_loader(self, config: ingest.Config, **arguments: Any) -> TrainerLoader:
        """Calls `ingest.loader`, for batches as GR00T's collator makes them. It needs `build`."""
        mapper = SampleMapper(self._transform, config.loader.seed)
        loader = ingest.loader(config, map_sample=mapper, **arguments)
        return TrainerLoader(loader, unpack).map(self._transform.collator.join)

    def get_dataloader(self, trainer: Any) -> TrainerLoader:
        """Replaces `Gr00tTrainer.get_train_dataloader`, and adds our files to each checkpoint."""
        from transformers import TrainerCallback

        batches = self.make_loader(self.data.config, device=trainer.args.device)
        options, loader, output = self._options, batches.loader, Path(trainer.args.output_dir)
        batches.use_for_training(options.state)
        record = functools.partial(record_mixture, loader=loader, config=self.data.to_record)
        if trainer.args.should_save:
            record(output)

        log, losses = loader.log_samples(output, note=_NOT_SHOWN), list[Any]()
        stock_step = trainer.training_step

        def training_step(*arguments: Any, **others: Any) -> Any:
            """Keeps one batch's loss, which is already divided by the batches of a step."""
            losses.append(stock_step(*arguments, **others))
            return losses[-1]

        trainer.training_step = training_step

        class SaveDataState(TrainerCallback):
            def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
                log.record(state.global_step, sum(losses))
                losses.clear()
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


def _verify_or_bench(setup: ModuleType, stock_run: Any, config: Any, options: Options) -> None:
    """Runs GR00T's script until it has made its processor, then verifies or benchmarks."""
    import_seam(setup.__name__, _MODEL_SEAM, TESTED)
    stock_build = setup.DatasetFactory.build

    def build(factory: Any, processor: Any) -> NoReturn:
        started_at, job = time.perf_counter(), Job(config, options)
        job.build(processor)
        opening_s = time.perf_counter() - started_at
        stock = StockData(stock_build, factory, processor, job.data, Path(scratch))
        if options.verify:
            run_checks(stock.checks(job.make_loader), options.verify, [PIXELS])
        make_ours = functools.partial(job.make_loader, job.data.config)
        bench(options.bench, stock.loader_to_time(), make_ours, opening_s)

    setup.DatasetFactory.build = build
    # GR00T has no public way to make the processor without loading the model.
    setup.Gr00tN1d7Pipeline._create_model = lambda _: None  # noqa: SLF001
    with tempfile.TemporaryDirectory() as scratch:  # The output folder may hold a run.
        config.training.output_dir, config.training.use_wandb = scratch, False
        stock_run(config)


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
