"""The `show` command, and its result as text."""

import json
import shlex
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

import ingest
from ingest.cli.common import Json, Overrides, Result, load, run_job


def show(
    target: Annotated[
        str,
        typer.Argument(
            metavar="CONFIG_OR_RUN", help="A run's folder or URL, a config, or a dataset."
        ),
    ],
    overrides: Overrides = None,
    step: Annotated[
        int | None,
        typer.Option(
            min=0,
            help="The step, as the run's trainer numbers it. Default: the worst loss spike. With "
            "a config, it is a step of that config's train.run_dir.",
        ),
    ] = None,
    rank: Annotated[
        list[int] | None, typer.Option(help="Show only this rank. It can be repeated.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(help="The page. Default: step-N.html or batch.html, and none with --json."),
    ] = None,
    inexact: Annotated[
        bool,
        typer.Option("--inexact", help="Show a step's frames even if their values have changed."),
    ] = False,
    as_json: Json = False,
) -> None:
    """Write a page with the samples of a training step, or of a fresh batch.

    It has each sample's pictures after augmentation, action chunk, task, dataset, episode and
    frame, and points out those whose numbers are unusual.
    """

    def job() -> Result:
        from ingest.config.load import is_config_file
        from ingest.storage.files import Store

        if out and out.is_dir():
            raise ingest.ConfigError(f"--out is the folder {out}. Give a file, such as page.html.")
        source, settings = target, overrides or []
        if step is not None and is_config_file(target):
            config = load(target, overrides)
            source, settings = config.train.run_dir, [*_credentials(config), *settings]
        report = ingest.show(source, step, overrides=settings, ranks=rank or (), exact=not inexact)
        default = Path("batch.html" if report.step is None else f"step-{report.step}.html")
        if page := out or (None if as_json else default):
            Store(str(page.parent)).write(page.name, report.to_html().encode(errors="replace"))
        return report.to_dict() | {"page": page and str(page)}

    run_job(job, as_json, as_text)


def _credentials(config: "ingest.Config") -> list[str]:
    """Returns a config's storage options as overrides, since a run does not record the secret."""
    sections = {"mixture": config.mixture.storage_options}
    for number, dataset in enumerate(config.mixture.datasets):
        sections[f"mixture.datasets.{number}"] = dataset.storage_options or {}
    return [f"{key}.storage_options={json.dumps(o)}" for key, o in sections.items() if o]


def as_text(result: Result) -> str:
    samples = result["samples"]
    counts = Counter(sample["dataset"] for sample in samples).most_common()
    datasets = ", ".join(f"{count:,} of {name}" for name, count in counts[:6])
    what = "A fresh batch" if result["step"] is None else f"Step {result['step']}"
    ranks = len({sample["rank"] for sample in samples})
    lines = [
        f"{what}: {len(samples):,} sample{'s' * (len(samples) != 1)}"
        + (f" on {ranks} ranks" if ranks > 1 else "")
        + (f" ({datasets}{', …' * (len(counts) > 6)})" if counts else "")
        + ("." if result["loss"] is None else f", loss {result['loss']:.4g}."),
        *filter(None, [result["reason"]]),
        *(f"Note: {note}" for note in result["notes"]),
    ]
    if outliers := result["outliers"]:
        lines.append("These samples' numbers stand out:")
        lines += [
            f"  {o['dataset']}, episode {o['episode_index']}, frame {o['frame_index']}: {o['why']}"
            for o in outliers
        ]
        if override := outliers[0]["exclude"]:
            lines.append(f"To leave the first one's episode out: {shlex.quote(override)}")
    return "\n".join([*lines, f"Wrote {result['page']}."])
