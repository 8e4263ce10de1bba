"""Chooses the command that `ingest check` recommends next."""

import shlex
from typing import Any

from ingest.config.load import is_config_file
from ingest.config.secrets import may_hold_secrets

_NEW_CONFIG = "run.yaml"
_NO_STATISTICS = "Training computes the absent statistics. A loader of yours needs `ingest stats`."


def next_step(
    result: dict[str, Any],
    target: str,
    overrides: list[str],
    refusal: str | None,
    keeps_overrides: bool,
) -> dict[str, str]:
    """Returns what to do by hand (`before_next`), and then what to run (`next`).

    `refusal` is the error that `ingest train` would raise, if any. With `keeps_overrides` they stay
    on the command line, and otherwise the suggested config includes them.
    """
    is_written, is_config = result["written"] is not None, is_config_file(target)
    to_paste = bool(result["changes"]) and not is_written
    is_pasted = False
    if result["fixable" if is_written else "usable"]:
        command, lead = "train", "Train on it:"
        if refusal:
            command = "stats" if result["needs_statistics"] else "bench"
            goal = "Compute its statistics:" if result["needs_statistics"] else "Measure it:"
            lead = f"`ingest train` cannot use it. {refusal}\n{goal}"
        elif to_paste and is_config:
            lead = "--write applies those settings. With or without them, train on it:"
        elif to_paste:
            is_pasted, lead = True, f"To take them, save that as {_NEW_CONFIG}, then run:"
        if result["needs_statistics"] and not refusal:
            lead = f"{_NO_STATISTICS}\n{lead}"
    elif not all(dataset["fixable"] for dataset in result["datasets"]):
        command, lead = "check", "Fix the faults, then run:"
    elif to_paste and is_config and keeps_overrides:
        command, lead = "check --write", f"Paste that over {target}, or to keep its comments, run:"
    elif to_paste:
        command, is_pasted, lead = "check", True, f"Save that as {_NEW_CONFIG}, then run:"
    elif result["needs_statistics"] and any("ingest stats" in f for f in result["mixture_faults"]):
        command, lead = "stats", "Run:"
    else:
        command, lead = "check", "Fix the faults, then run:"
    public = [override for override in overrides if not may_hold_secrets(override)]
    if public != overrides:
        lead = f"{lead[:-1]}, with the overrides that may hold secrets added again:"
    if is_pasted:
        target, public = _NEW_CONFIG, public if keeps_overrides else []
    name, *flags = command.split()
    return {"before_next": lead, "next": shlex.join(["ingest", name, target, *public, *flags])}
