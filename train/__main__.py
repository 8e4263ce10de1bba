"""python -m train CONFIG [key=value …]"""

import json
import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

import ingest
import train
from train.summary import format_summary

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command(context_settings={"ignore_unknown_options": True})
def main(
    config: Annotated[str, typer.Argument(help="A YAML or JSON config.")],
    overrides: Annotated[list[str] | None, typer.Argument(help="Such as train.steps=100.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")] = False,
) -> None:
    """Trains a policy on the config's mixture. The same train.run_dir again resumes the run."""
    try:
        loaded = ingest.load_config(config, overrides or ())
        with redirect_stdout(sys.stderr):  # Ray prints some of its warnings there.
            ingest.keep_quiet()
            summary = train.run(loaded)
    except ingest.IngestError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    print(json.dumps(summary) if as_json else format_summary(summary))


if __name__ == "__main__":
    app(prog_name="python -m train")
