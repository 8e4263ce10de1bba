"""Runs a measurement in a new process, and reads the memory of that process and its children."""

import json
import os
import re
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

REPOSITORY = Path(__file__).resolve().parents[2]
TIMEOUT_S = 900
# By a part of the process's title.
ROLES = {
    "Coordinator": "coordinator",
    "ReadAndDecode": "workers",
    "ReadTokenSource": "source",
    "gcs_server": "gcs",
    "raylet": "raylet",
}


class RunFailed(SystemExit):
    """A measurement's process failed. The message ends with its output."""


def by_role(trainer):
    """Yields the role and the process of a trainer and of each of its descendants."""
    yield "trainer", trainer
    for process in trainer.children(recursive=True):
        with suppress(psutil.Error):
            title = " ".join(process.cmdline()[:1])
            yield next((role for part, role in ROLES.items() if part in title), "other"), process


def read_memory(trainer):
    """Returns a process tree's proportional set size (PSS), which counts shared pages once."""
    sizes, shared, workers = Counter(), 0, 0
    for role, process in by_role(trainer):
        with suppress(OSError):  # The process has ended. psutil does not give Pss_Shmem.
            text = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            kilobytes = {key: int(size) for key, size in re.findall(r"(\w+): +(\d+) kB", text)}
            sizes[role] += kilobytes.get("Pss", 0) / 1024
            shared += kilobytes.get("Pss_Shmem", 0) / 1024
            workers += role == "workers"
    reading = {"at": time.time(), "total_mb": sizes.total(), "shared_mb": shared}
    return reading | {"mb": dict(sizes), "workers": workers}


def run(function, arguments, *, python=None, code=None, variables=None, interval_s=4):
    """Calls a function of this package in a new process.

    Args:
        function: As "module:function". It returns a dict of JSON data.
        arguments: Its keyword arguments, as JSON data.
        python: The interpreter, by default this one.
        code: A checkout whose `ingest` is measured in place of this one's.
        variables: Further environment variables.
        interval_s: The time between readings of the memory, which take CPU from the measurement.

    Returns:
        The function's result, with the readings as `memory` and their peak as `peak_mb`.

    Raises:
        RunFailed: The process failed, or took too long.
    """
    with tempfile.TemporaryDirectory() as name:
        # With this link first on the path, only `ingest` comes from `code`, and not its `tests`.
        folder = Path(name)
        (folder / "ingest").symlink_to(Path(code or REPOSITORY).resolve(strict=True) / "ingest")
        line = [os.path.abspath(python or sys.executable), "-m", "tests.bench.child"]
        line += [f"tests.bench.{function}", json.dumps(arguments), "result.json"]
        environment = _environment(folder, is_peer=python is not None) | (variables or {})
        with (folder / "log").open("w") as log:
            process = psutil.Popen(line, stdout=log, stderr=log, env=environment, cwd=folder)
            readings = _watch(process, interval_s)
        if not (folder / "result.json").exists():
            raise RunFailed(f"{function} failed:\n{(folder / 'log').read_text()[-3000:]}")
        result = json.loads((folder / "result.json").read_text())
    return result | {"memory": readings, "peak_mb": max(r["total_mb"] for r in readings)}


def _environment(folder, is_peer):
    """Returns a user's environment, without the variables that a test run sets."""
    unset = "OMP_NUM_THREADS", "PYTHONDONTWRITEBYTECODE"
    variables = {key: value for key, value in os.environ.items() if key not in unset}
    variables["PYTHONPATH"] = f"{folder}{os.pathsep}{REPOSITORY}"
    if is_peer:
        variables |= {"HF_HUB_OFFLINE": "1", "HF_HOME": f"{folder}/hf"}
        variables["HF_LEROBOT_HOME"] = f"{folder}/lerobot"
    return variables


def _watch(process, interval_s):
    """Returns readings of a process's memory, once it has ended."""
    readings, deadline = [], time.monotonic() + TIMEOUT_S
    try:
        while time.monotonic() < deadline:
            readings.append(read_memory(process))
            with suppress(psutil.TimeoutExpired):
                process.wait(interval_s)
                break
    finally:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    return readings
