"""The `init` command, and its result as text."""

import os
import re
from functools import partial
from typing import Annotated

import typer

from ingest.cli.common import Json, Result, run_job
from ingest.cli.questions import terminal
from ingest.errors import counted

_OVERRIDE = re.compile(r"-*(mixture|sample|loader|train)[.\[][^=]*=|--")
_LOOK = "Are the pictures upright, with the right colours? Look at {}, and set `pictures` if not."
_MAX_DETAILED = 12  # The sources of more datasets than this are only in the file.


def init(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="PATH... [OVERRIDES]...",
            help="Datasets, or folders of datasets, as paths or URLs. Then any settings for the "
            "config, such as mixture.storage_options.region=eu-west-1.",
        ),
    ],
    out: Annotated[str, typer.Option(help="The config file to write.")] = "mix.yaml",
    force: Annotated[bool, typer.Option("--force", help="Replace it if it exists.")] = False,
    as_json: Json = False,
) -> None:
    """Write a first config for some datasets.

    It guesses the cameras, the state and the action, checks every episode, and writes a commented
    config that trains as it is. A dataset that cannot be used is left out, with the reason.
    At a terminal, it asks for what raw recordings do not state: the rate, the task, and whether
    the pictures are upright and in RGB.
    """
    overrides = [text for text in arguments if _OVERRIDE.match(text) and not os.path.exists(text)]
    paths = [text for text in arguments if text not in overrides]
    from ingest.jobs.init.run import init_asking

    run_job(partial(init_asking, paths, out, overrides, force, terminal(as_json)), as_json, as_text)


def as_text(result: Result) -> str:
    lines, datasets, left_out = [], result["datasets"], result["left_out"]
    for d in datasets:
        episodes = counted(d["episodes"], "episode")
        lines.append(f"{d['name']}: {episodes}, {counted(d['frames'], 'frame')}, {d['fps']:g} fps")
        for stream in result["streams"] if len(datasets) <= _MAX_DETAILED else ():
            lines.append(f"  {stream:<12}{' + '.join(d['sources'].get(stream, ['(none)']))}")
        lines += [f"  {notice}" for notice in d["notices"]]
        if d["warnings"]:
            lines.append(f"  `ingest check` has {counted(d['warnings'], 'warning')} about it.")
    lines += [f"\nLeft out: {d['path']}\n  {d['reason']}" for d in left_out]
    shapes = ", ".join(f"{name} {shape}" for name, shape in result["streams"].items())
    rate = "each dataset's rate" if result["fps"] == "native" else f"{result['fps']:g} Hz"
    used = counted(len(datasets) + len(left_out), "dataset")
    used = f"{len(datasets):,} of {used}" if left_out else used
    secrets = f", with {' and '.join(result['secrets'])} given again" if result["secrets"] else ""
    lines += [
        f"\nA sample has {shapes}, at {rate}.",
        f"Wrote {result['out']}, for {used}. The run will go to {result['run_dir']}.",
        *([_LOOK.format(result["pictures"])] if result["pictures"] else []),
        f'Read the lines marked "Guess:", then train{secrets}:',
        result["next"],
    ]
    return "\n".join(lines)
