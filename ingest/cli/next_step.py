"""Chooses the command that `ingest check` recommends next."""

import shlex
from typing import Any

from ingest.config.secrets import may_hold_secrets

_NEW_CONFIG = "run.yaml"


def next_step(
    result: dict[str, Any], target: str, overrides: list[str], is_config: bool, refusal: str | None
) -> dict[str, str]:
    """Returns what to do by hand (`before_next`), and then what to run (`next`).

    `refusal` is the error that `ingest train` would raise, if any.
    """
    if result["usable"]:
        command, lead = "train", "Train on it:"
        if refusal:
            command, lead = "bench", f"`ingest train` cannot use it. {refusal}\nMeasure it:"
        elif result["suggestion"] and is_config:
            lead = "With or without those lines, train on it:"
        elif result["suggestion"]:
            target, lead = _NEW_CONFIG, f"To take them, save them as {_NEW_CONFIG}, then run:"
    elif not all(dataset["fixable"] for dataset in result["datasets"]):
        command, lead = "check", "Fix the faults, then run:"
    else:
        command = "stats" if result["needs_statistics"] else "check"
        lead = "Then run:" if result["suggestion"] or command == "check" else "Run:"
        if result["suggestion"] and not is_config:
            target, lead = _NEW_CONFIG, f"Save them as {_NEW_CONFIG}, then run:"
    public = [override for override in overrides if not may_hold_secrets(override)]
    if public != overrides:
        lead = f"{lead[:-1]}, with the overrides that may hold secrets added again:"
    return {"before_next": lead, "next": shlex.join(["ingest", command, target, *public])}
