"""The `check` command, and its result as text."""

from pathlib import Path
from typing import Annotated, Any

import typer

import ingest
from ingest.cli.common import ConfigPath, Json, Overrides, Result, load, run_job


def check(
    target: ConfigPath,
    overrides: Overrides = None,
    deep: Annotated[
        bool, typer.Option("--deep", help="Decode every frame of every episode.")
    ] = False,
    sync: Annotated[
        bool,
        typer.Option(
            "--sync",
            help="Run the picture checks, which find late, frozen, black and swapped cameras. "
            "They use a sample of the episodes, or all with --deep.",
        ),
    ] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 on warnings too.")] = False,
    report: Annotated[Path | None, typer.Option(help="Write an HTML report to this file.")] = None,
    as_json: Json = False,
) -> None:
    """List the faults of datasets, and settings that fix them.

    The exit status is 0 if the data is usable as configured, and 1 if it is not.
    """
    config = load(target, overrides)

    def job() -> dict[str, Any]:
        from ingest.cli.next_step import next_step
        from ingest.config.load import is_config_file

        found = ingest.check(config, deep=deep, sync=sync)
        refusal = ingest.training.refusal(config) if found.usable else None
        # A config without that section may be for another trainer.
        if refusal and "train" in config.model_fields_set:
            found.mixture_faults.append(refusal)
        if report:
            from ingest.storage.files import Store

            Store(str(report.parent)).write(report.name, found.to_html().encode(errors="replace"))
        result = found.to_dict()
        return result | next_step(result, target, overrides or [], is_config_file(target), refusal)

    result = run_job(job, as_json, as_text)
    has_warnings = any(dataset["warnings"] for dataset in result["datasets"])
    raise typer.Exit(0 if result["usable"] and not (strict and has_warnings) else 1)


def as_text(result: Result) -> str:
    lines = []
    for d in result["datasets"]:
        count = len(d["faults"])
        found = f"{count} fault{'s' * (count > 1)}" if count else "no faults"
        size = f"{d['episodes']:,} episodes, {d['frames']:,} frames, " if d["episodes"] else ""
        lines.append(f"{d['name']}: {size}{found}")
        lines += _lags(d)
        for prefix, findings in (("", d["faults"]), ("warning: ", d["warnings"])):
            for finding in findings:
                where = "" if finding["episode"] is None else f"episode {finding['episode']}, "
                lines.append(f"  {prefix}{where}{finding['kind']}: {finding['message']}")
        if d["advice"]:
            lines.append(f"  {d['advice']}")
    lines += [f"Together: {fault}" for fault in result["mixture_faults"]]
    lines.append("\nUsable as configured." if result["usable"] else "\nNot usable as configured.")
    if result["suggestion"]:
        lines.append(f"Merge these lines into the config:\n\n{result['suggestion'].rstrip()}\n")
    return "\n".join([*lines, result["before_next"], result["next"]])


def _lags(dataset: Result) -> list[str]:
    lines, analysed = [], dataset["watched_episodes"]
    if 0 < analysed < dataset["episodes"]:
        lines.append(f"  The picture checks used {analysed:,} episodes. --deep uses all.")
    for key, lag in dataset["camera_lag"].items():
        if lag["frames"] is None:
            lines.append(f"  lag of {key}: cannot tell, as {lag['reason']}")
            continue
        estimated = sum(episode["frames"] is not None for episode in lag["episodes"])
        lines.append(
            f"  lag of {key}: {lag['frames']} frame{'s' * (abs(lag['frames']) != 1)} "
            f"({lag['ms']:.0f} ms), confidence {lag['confidence']:.2f}; {estimated} of {analysed} "
            "episodes give an estimate alone"
        )
    return lines
