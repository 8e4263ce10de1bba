"""Prints what `ingest.show` rebuilds in a trainer's environment."""

import hashlib
import json
import os

import ingest


def digest(pictures):
    return hashlib.sha256(pictures.astype("float32").tobytes()).hexdigest()


def print_step(run, step, camera, *overrides):
    report = ingest.show(run, step, overrides=overrides)
    assert report.to_html().count("data:image/png") >= len(report.samples)
    columns = [batch.columns for batch in report.batches]
    found = {"pictures": [digest(batch[camera]) for batch in columns], "notes": report.notes}
    print(json.dumps(found | {"prompts": [list(batch.get("prompt", ())) for batch in columns]}))


def show_if_asked():
    """Takes `print_step`'s arguments from the variable SHOW, to save starting a new process."""
    if arguments := os.environ.get("SHOW"):
        print_step(*json.loads(arguments))
