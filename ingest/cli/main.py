"""Arguments in, one job, text or JSON out. Jobs load only when run, for a quick --help."""

import json
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import psutil
import typer

import ingest
from ingest.cli import text
from ingest.training.summary import format_summary

app = typer.Typer(
    help="Streams LeRobot datasets into training.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
command = app.command(context_settings={"ignore_unknown_options": True})

ConfigPath = Annotated[
    str, typer.Argument(metavar="CONFIG", help="A YAML or JSON config, or a dataset's folder.")
]
Overrides = Annotated[list[str] | None, typer.Argument(help="Such as loader.batch_size=64.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def _is_config(target: str) -> bool:
    path = Path(target).expanduser()
    if "://" in target or path.is_dir():
        return False
    return path.suffix.lower() in (".yaml", ".yml", ".json") or path.exists()


def _load(target: str, overrides: list[str] | None) -> "ingest.Config":
    """A dataset's folder or URL stands for a config with that dataset, and all else by default."""
    if _is_config(target):
        return ingest.load_config(target, overrides or ())
    return ingest.parse_config({"mixture": {"datasets": [{"path": target}]}}, overrides or ())


def _has_workers(config: "ingest.Config") -> bool:
    return config.loader.decode_workers != 0


def _run(
    job: Callable[[], Any], as_json: bool, as_text: Callable[[Any], str], uses_ray: bool
) -> Any:
    stdout = sys.stdout
    with redirect_stdout(sys.stderr):  # Ray prints some of its warnings there.
        if uses_ray:
            ingest.keep_quiet()
        result = job()
        print(json.dumps(result) if as_json else as_text(result), file=stdout)
    return result


@command
def train(config: ConfigPath, overrides: Overrides = None, as_json: Json = False) -> None:
    """Trains a policy on the config's mixture. The same train.run_dir again resumes the run."""
    loaded = _load(config, overrides)
    started_at = psutil.Process().create_time()
    _run(
        lambda: ingest.training.run(loaded, started_at=started_at),
        as_json,
        format_summary,
        uses_ray=True,
    )


@command
def demo(
    overrides: Overrides = None,
    out: Annotated[Path, typer.Option(help="The folder for the dataset and runs.")] = Path(
        "runs/demo"
    ),
    as_json: Json = False,
) -> None:
    """Generates a small dataset, and trains a policy on it."""
    config = ingest.write_demo(out)
    print(f"The dataset and its config are in {out}. Starting Ray.", file=sys.stderr)
    run_dir = tempfile.mkdtemp(prefix="run-", dir=out.resolve())
    train(str(config), [f"train.run_dir={json.dumps(run_dir)}", *(overrides or ())], as_json)


@command
def describe(config: ConfigPath, overrides: Overrides = None, as_json: Json = False) -> None:
    """Shows what each rule drops, each dataset's share, and how often a frame is seen."""
    loaded = _load(config, overrides)
    samples = ingest.training.samples_in_run(loaded)
    _run(
        lambda: ingest.describe(loaded, samples=samples) | {"samples": samples},
        as_json,
        text.describe,
        uses_ray=False,
    )


@command
def bench(
    config: ConfigPath,
    overrides: Overrides = None,
    seconds: Annotated[float, typer.Option(min=0.1, help="How long to measure for.")] = 20.0,
    as_json: Json = False,
) -> None:
    """Measures the loader alone: samples/s, waits, and seconds per stage."""
    loaded = _load(config, overrides)
    _run(lambda: ingest.bench(loaded, seconds=seconds), as_json, text.bench, _has_workers(loaded))


@command
def prepare(
    config: ConfigPath,
    out: Annotated[str, typer.Option(help="The folder or URL for the new datasets and config.")],
    overrides: Overrides = None,
    min_psnr: Annotated[float, typer.Option(help="The least quality of each video, in dB.")] = 40.0,
    as_json: Json = False,
) -> None:
    """Rewrites the needed streams at training size, which reads several times faster."""
    loaded = _load(config, overrides)
    _run(
        lambda: ingest.prepare(loaded, out, min_psnr=min_psnr),
        as_json,
        text.prepare,
        _has_workers(loaded),
    )


@command
def check(
    target: Annotated[str, typer.Argument(help="A config, or a dataset's folder or URL.")],
    overrides: Overrides = None,
    deep: Annotated[
        bool, typer.Option("--deep", help="Decode every frame, and with --sync watch all episodes.")
    ] = False,
    sync: Annotated[
        bool, typer.Option("--sync", help="Find cameras that are late, frozen, black or swapped.")
    ] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Exit 1 on warnings too.")] = False,
    report: Annotated[Path | None, typer.Option(help="Write an HTML page here.")] = None,
    as_json: Json = False,
) -> None:
    """Lists every fault, and the settings that would help. Exits 1 if the data is not usable."""
    config = _load(target, overrides)

    def job() -> dict[str, Any]:
        from ingest.cli.next_step import next_step

        found = ingest.check(config, deep=deep, sync=sync)
        refusal = ingest.training.refusal(config) if found.usable else None
        # A config without that section may be for another trainer.
        if refusal and "train" in config.model_fields_set:
            found.mixture_faults.append(refusal)
        if report:
            from ingest.storage.files import Store

            Store(str(report.parent)).write(report.name, found.to_html().encode(errors="replace"))
        result = found.to_dict()
        return result | next_step(result, target, overrides or [], _is_config(target), refusal)

    result = _run(job, as_json, text.check, _has_workers(config))
    has_warnings = any(dataset["warnings"] for dataset in result["datasets"])
    raise typer.Exit(0 if result["usable"] and not (strict and has_warnings) else 1)


@command
def stats(
    config: ConfigPath,
    overrides: Overrides = None,
    out: Annotated[
        str | None, typer.Option(help="A folder, or a .json file. By default sample.norm_stats.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Computes the statistics for normalising, and writes norm_stats.json. Decodes no video."""
    loaded = _load(config, overrides)
    _run(lambda: ingest.stats(loaded, out), as_json, text.stats, _has_workers(loaded))


@command
def cache(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[CONFIG] [OVERRIDES]...",
            help="Needed only to give loader.cache_dir or limits.",
        ),
    ] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Empty it. Runs go on.")] = False,
    as_json: Json = False,
) -> None:
    """Shows what this machine has cached: frames, remote files and tables."""
    first, *rest = arguments or [""]
    has_config = bool(first) and ("=" not in first or Path(first).exists())
    config = _load(first, rest) if has_config else _load(".", arguments)
    freed = {"freed_bytes": ingest.clear_cache(config)} if clear else {}
    result = ingest.cache_usage(config) | freed
    print(json.dumps(result) if as_json else text.cache(result))


def main() -> None:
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
