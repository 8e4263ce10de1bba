"""Defines the commands. Each imports its job only when it runs, so that --help is quick."""

import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Annotated

import psutil
import typer

import ingest
from ingest.cli import check, init, show, text
from ingest.cli.common import ConfigPath, Json, Overrides, load, run_job
from ingest.training.summary import format_summary

app = typer.Typer(
    help="Stream robot datasets into training. Start with `ingest init` or `ingest demo`.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
command = app.command(context_settings={"ignore_unknown_options": True})
command(init.init)
command(check.check)
command(show.show)


@command
def train(config: ConfigPath, overrides: Overrides = None, as_json: Json = False) -> None:
    """Train a policy with the built-in trainer.

    Checkpoints and metrics go to train.run_dir. Run the same command again to resume from the
    newest checkpoint.
    """
    started_at = psutil.Process().create_time()
    job = partial(ingest.training.run, load(config, overrides), started_at=started_at)
    run_job(job, as_json, format_summary)


@command
def demo(
    overrides: Overrides = None,
    out: Annotated[
        Path, typer.Option(help="Folder for the dataset, its config and the runs.")
    ] = Path("runs/demo"),
    as_json: Json = False,
) -> None:
    """Generate a small dataset and train a policy on it."""
    config = ingest.write_demo(out)
    print(f"The dataset and its config are in {out}.", file=sys.stderr)
    run_dir = tempfile.mkdtemp(prefix="run-", dir=out.resolve())
    # One thread keeps up with frames this small, and the run is over before Ray would have started.
    settings = [f"train.run_dir={json.dumps(run_dir)}", "loader.decode_workers=0"]
    if not any("train.model=" in override for override in overrides or ()):
        settings.append("train.model_args.width=1536")  # As in real runs, a step outlasts a batch.
    train(str(config), [*settings, *(overrides or ())], as_json)


@command
def describe(config: ConfigPath, overrides: Overrides = None, as_json: Json = False) -> None:
    """Show a mixture's frames, shares, dimensions and sample shapes.

    For each dataset, it lists the frames that each rule drops, how often a frame is seen in
    train.steps, and each dimension's name and range. No video is decoded.
    """
    loaded = load(config, overrides)
    samples = ingest.training.samples_in_run(loaded)
    job = partial(ingest.describe, loaded, samples=samples, memory=True, ranges=True)
    run_job(job, as_json, text.describe)


@command
def bench(
    config: ConfigPath,
    overrides: Overrides = None,
    seconds: Annotated[
        float, typer.Option(min=0.1, help="Seconds to measure after the first batch.")
    ] = 20.0,
    as_json: Json = False,
) -> None:
    """Measure the loader's speed, without a model.

    It reports samples per second, the time to the first batch, waits, and the time in each stage.
    """
    loaded = load(config, overrides)
    run_job(lambda: ingest.bench(loaded, seconds=seconds), as_json, text.bench)


@command
def prepare(
    config: ConfigPath,
    out: Annotated[str, typer.Option(help="Folder or URL for the new datasets and their config.")],
    overrides: Overrides = None,
    fps: Annotated[
        float | None, typer.Option(help="The rate of recordings whose files state none.")
    ] = None,
    task: Annotated[
        str | None, typer.Option(help="The instruction of recordings whose files have none.")
    ] = None,
    full_size: Annotated[
        bool, typer.Option("--full-size", help="Keep the stored size, whatever the streams' is.")
    ] = False,
    min_psnr: Annotated[float, typer.Option(help="Minimum PSNR of each video, in dB.")] = 40.0,
    as_json: Json = False,
) -> None:
    """Convert datasets of any format to LeRobot v3.0, at training size or full size.

    A config's streams say what is copied, and at which size. A dataset's own path copies all of it.
    The source is not changed. Run the same command again to resume an interrupted job.
    """
    from ingest.datasets.recordings.source import UnknownRateError

    given = {"mixture.datasets.*.fps": fps, "mixture.datasets.*.task": task}
    loaded = load(config, overrides).replace({k: v for k, v in given.items() if v is not None})
    job = partial(ingest.prepare, loaded, out, min_psnr=min_psnr, full_size=full_size)
    try:
        run_job(job, as_json, text.prepare)
    except UnknownRateError as error:
        raise ingest.ConfigError(f"{error} --fps sets it for every dataset.") from None


@command
def stats(
    config: ConfigPath,
    overrides: Overrides = None,
    out: Annotated[
        str | None, typer.Option(help="Folder, or one .json file. Default: sample.norm_stats.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Compute normalisation statistics.

    It writes one norm_stats.json for each statistics group, from the training split. No video is
    decoded.
    """
    loaded = load(config, overrides)
    run_job(lambda: ingest.stats(loaded, out), as_json, text.stats)


@command
def cache(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[CONFIG] [OVERRIDES]...",
            help="A config or overrides that set loader.cache_dir or the cache's limits.",
        ),
    ] = None,
    clear: Annotated[
        bool, typer.Option("--clear", help="Empty it. Running jobs are safe.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show or clear this machine's cache.

    The cache holds decoded frames, remote files and tables.
    """
    first, *rest = arguments or [""]
    has_config = bool(first) and ("=" not in first or Path(first).exists())
    config = load(first, rest) if has_config else load(".", arguments)
    freed = {"freed_bytes": ingest.clear_cache(config)} if clear else {}
    result = ingest.cache_usage(config) | freed
    print(json.dumps(result) if as_json else text.cache(result))


def main() -> None:
    """Runs the command line. An error of `ingest` prints one message, and exits with 2."""
    if os.getcwd() not in sys.path:  # For the user's own modules, as under `python -m`.
        sys.path.insert(0, os.getcwd())
    try:
        app(prog_name="ingest")
    except Exception as error:
        if cause := ingest.cause_of(error):
            print(f"Error: {cause}", file=sys.stderr)
            sys.exit(2)
        raise
    finally:
        sys.stdout.flush()
        sys.stdout = sys.stderr  # Ray goes on printing its warnings until the process ends.
