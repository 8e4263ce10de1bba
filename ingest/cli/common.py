"""The arguments that most commands take, and how a command prints its result."""

import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer

import ingest

Result = dict[str, Any]
ConfigPath = Annotated[
    str,
    typer.Argument(metavar="CONFIG", help="A YAML or JSON config, or a dataset's folder or URL."),
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(help="Settings that override the config's, such as loader.batch_size=64."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def load(target: str, overrides: list[str] | None) -> "ingest.Config":
    return ingest.as_config(target, overrides or ())


def run_job(job: Callable[[], Any], as_json: bool, as_text: Callable[[Any], str]) -> Any:
    """Runs a job, and prints its result. Nothing else reaches standard output."""
    stdout = sys.stdout
    with redirect_stdout(sys.stderr):  # The user's hooks may print there, and so may Ray.
        result = job()
        print(json.dumps(result) if as_json else as_text(result), file=stdout)
    return result
