"""The `check` command, and its result as text."""

import json
import posixpath
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

import ingest
from ingest.cli.common import ConfigPath, Json, Overrides, Result, load, run_job
from ingest.cli.questions import Terminal, terminal
from ingest.errors import counted

_LISTED_EPISODES = 5
_CONFIRM = (
    "Are the cameras to confirm upright, with the right colours? --report page.html shows each "
    "with the entries for `pictures` to choose from. At a terminal, --write asks."
)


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
    ranking: Annotated[
        str | None,
        typer.Option(
            metavar="FOLDER",
            help="Write each dataset's ranked episodes there, as a side table for `where`.",
        ),
    ] = None,
    write: Annotated[
        bool,
        typer.Option("--write", help="Apply the fixes to the config file, and keep its comments."),
    ] = False,
    apply_lag: Annotated[
        bool,
        typer.Option("--apply-lag", help="With --sync and --write, also set camera_lag."),
    ] = False,
    as_json: Json = False,
) -> None:
    """List the faults of datasets and settings that fix them, and rank the episodes.

    The exit status is 0 if the data is usable as configured, or with --write as it is then
    configured, and 1 if it is not.
    """
    if apply_lag and not (sync and write):
        raise ingest.ConfigError(
            "--apply-lag writes the lags that it measures. Add --sync --write."
        )
    config, overrides = load(target, overrides), overrides or []
    asker = terminal(as_json) if write else None

    def job() -> dict[str, Any]:
        from ingest.cli.next_step import next_step
        from ingest.jobs.check import config_file
        from ingest.jobs.check.numbers.ranking import table_files

        # What cannot be written is refused before the data is read.
        if write:
            config_file.require_writable(target)
            config_file.saved_config(target, config)
        if ranking:
            table_files(config, ranking)
        found = ingest.check(config, deep=deep, sync=sync)
        if asker:
            _ask_about_cameras(found, asker)
        fixed = found.fixed_config()
        with suppress(ingest.ConfigError):  # Otherwise the suggestion includes the overrides.
            saved = config_file.saved_config(target, config)
            edited = config_file.with_changes(saved, found.changes())
            config_file.require_effective(edited, overrides, fixed)
            found.saved = saved
        is_ready = found.usable or (write and found.fixable)
        refusal = ingest.training.refusal(fixed if write else config) if is_ready else None
        # A config without that section may be for another trainer.
        if refusal and "train" in config.model_fields_set:
            found.mixture_faults.append(refusal)
            found.unfixed.append(refusal)
        if report:
            from ingest.storage.files import Store

            Store(str(report.parent)).write(report.name, found.to_html().encode(errors="replace"))
        result = found.to_dict()
        result["ranking_files"] = found.write_rankings(ranking) if ranking else {}
        changes = found.write(target, overrides, camera_lag=apply_lag) if write else []
        done = list(map(str, changes))
        if write and config_file.add_comments(target, _colour_comments(found)):
            done.append("a commented line for pictures, to use if red and blue are swapped")
        result["written"] = {"file": target, "changes": done} if write else None
        result["applies_lag"] = apply_lag
        return result | next_step(result, target, overrides, refusal, found.saved is not None)

    result = run_job(job, as_json, as_text)
    has_warnings = result["mixture_warnings"] or any(d["warnings"] for d in result["datasets"])
    is_usable = result["fixable" if write else "usable"]
    raise typer.Exit(0 if is_usable and not (strict and has_warnings) else 1)


def _ask_about_cameras(found: "ingest.CheckReport", asker: Terminal) -> None:
    """Adds the user's answers to the suggested settings."""
    from ingest.jobs.check.orientation import camera_questions, set_pictures

    for entry in found.entries.values():
        report = found.datasets[entry.number]
        for question in camera_questions(found.config, entry) if report.fixable else ():
            if not (answer := asker.camera(question)):
                return
            set_pictures(entry, report, question.key, answer)
            report.unconfirmed_cameras.remove(question.key)


def _colour_comments(found: "ingest.CheckReport") -> dict[int, list[str]]:
    """Returns, by dataset, the commented setting for cameras that may be BGR."""
    from ingest.jobs.check.orientation import REPORT_COMMAND, maybe_bgr, suggested_pictures
    from ingest.jobs.init.draft import inline

    comments = {}
    for entry in found.entries.values():
        report = found.datasets[entry.number]
        if doubted := maybe_bgr(entry, report.unconfirmed_cameras):
            comments[entry.number] = [
                f"Look at the pictures, with {REPORT_COMMAND}. If red and blue are swapped:",
                f"pictures: {inline(suggested_pictures(entry, report) | doubted)}",
            ]
    return comments


def as_text(result: Result) -> str:
    lines = [line for dataset in result["datasets"] for line in _dataset(dataset)]
    lines += [f"Together: {fault}" for fault in result["mixture_faults"]]
    lines += [f"Together: warning: {warning}" for warning in result["mixture_warnings"]]
    if any(dataset["unconfirmed_cameras"] for dataset in result["datasets"]):
        lines.append(_CONFIRM)
    lines += [*_ranking(result), "", *_outcome(result)]
    return "\n".join([*lines, result["before_next"], result["next"]])


def _dataset(dataset: Result) -> list[str]:
    levels = Counter(finding["level"] for finding in dataset["findings"])
    parts = [counted(count, level) for level, count in levels.items()] or ["no faults"]
    if dataset["episodes"]:
        parts[:0] = counted(dataset["episodes"], "episode"), counted(dataset["frames"], "frame")
    details = [finding["line"] for finding in dataset["findings"]]
    details += filter(None, [dataset["advice"], *dataset["notes"]])
    if cameras := dataset["unconfirmed_cameras"]:
        details.append(f"cameras to confirm: {', '.join(cameras)}")
    return [f"{dataset['name']}: {', '.join(parts)}", *_lags(dataset), *(f"  {d}" for d in details)]


def _ranking(result: Result) -> list[str]:
    rows, lines = result["ranking"][:_LISTED_EPISODES], []
    if rows:
        width = max(len("dataset"), *(len(row["dataset"]) for row in rows))
        lines += ["", "Most unusual episodes (a score of 1 or more is a warning):"]
        lines.append(f"  {'dataset':{width}}  episode    score  reason       jerk  idle  length")
        lines += [
            f"  {r['dataset']:{width}}  {r['episode_index']:7}  {r['score']:7.3g}  {r['reason']:8}"
            f"  {r['jerk_ratio']:6.3g}×  {r['idle_share']:4.0%}  {r['length_ratio']:5.3g}×"
            for r in rows
        ]
    for name, file in list(result["ranking_files"].items())[:1]:
        lines += [
            f"Wrote every episode's rank to {posixpath.dirname(file)}. To leave out those with a "
            f"warning, give {name!r} these lines, and other datasets their own file:",
            f"  tables: {{ranking: {json.dumps(file, ensure_ascii=False)}}}",
            "  where: ranking.score < 1",
        ]
    return lines


def _outcome(result: Result) -> list[str]:
    """Says whether the config is usable, and what has changed in it or should."""
    written, lines = result["written"], [result["verdict"]]
    if written and written["changes"]:
        lines = [f"Changed {written['file']}:", *(f"  {line}" for line in written["changes"])]
        lines.append("It is now usable." if result["fixable"] else "It is still not usable.")
    elif written:
        lines.append(f"{written['file']} is unchanged.")
    elif result["suggestion"]:
        lines += ["Suggested settings:"] * bool(result["changes"])
        lines += [f"  {line}" for line in result["changes"]]
        lines += ["The whole config with them:", "", result["suggestion"]]
    is_offered = any("camera_lag" in d["sync_fix"] for d in result["datasets"] if d["fixable"])
    if is_offered and not result["applies_lag"]:
        lines.append(
            "camera_lag is not applied, as the robot may have the same lag when it runs the "
            "policy. If it will not, add --sync --write --apply-lag."
        )
    return lines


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
