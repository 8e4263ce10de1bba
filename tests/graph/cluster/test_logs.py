"""Which of Ray's lines reach the terminal. The tests feed Ray's own printers, and start no Ray."""

import logging

import pytest
from ray._private import worker
from ray._private.log import PlainRayHandler

from ingest.graph.cluster import logs

STOPPED = (
    "Task MapWorker(ReadTokenSource).submit failed. There are infinite retries remaining, so the "
    "task will be retried. Error: The actor is dead because it was killed by `ray.kill`."
)


def log(name, text, module=__name__):
    """Logs through a new handler of Ray's, from code of that module."""
    record = logging.makeLogRecord({"name": name, "msg": text, "levelno": logging.WARNING})
    exec("handler.handle(record)", {"__name__": module, "handler": PlainRayHandler()} | locals())


def forward(line, pid=7, actor=None):
    output = {"lines": [line], "pid": pid, "is_err": True, "actor_name": actor}
    worker.print_to_stdstream(output, False)


SOURCES = {
    "of_users_dataset": lambda text: log("ray.data", text),
    "of_our_graph": lambda text: log("ray.data", text, "ingest.graph.execution"),
    "our_warning": lambda text: log("ingest", text, "ingest.graph.execution"),
    "of_a_hook": forward,
    "of_a_core_worker": lambda text: forward(f"[2026-01-02 03:04:05,678 E 1 2] x.cc:3: {text}"),
    "of_the_controller": lambda text: forward(text, actor="TrainController"),
    "of_the_raylet": lambda text: forward(text, "raylet"),
    "of_our_stop": lambda text: forward(f"{STOPPED} {text}", "raylet"),
}


@pytest.mark.parametrize(
    ("owns", "keeps_quiet", "verbose", "shown"),
    [
        (True, False, "", {"our_warning", "of_a_hook"}),
        (False, False, "", set(SOURCES) - {"of_our_graph", "of_our_stop"}),
        (True, True, "", {"our_warning"}),
        (True, True, "1", set(SOURCES)),
    ],
)
def test_what_is_shown(owns, keeps_quiet, verbose, shown, monkeypatch, capsys):
    monkeypatch.setattr(logs, "_owns_logging", owns)
    monkeypatch.setattr(logs, "_hides_everything", keeps_quiet)
    monkeypatch.setenv("INGEST_VERBOSE", verbose)
    monkeypatch.setattr(worker.stderr_deduplicator, "deduplicate", lambda output: [output])
    logs.install_filters()
    for name, emit in SOURCES.items():
        emit(name)
    assert {line.split()[-1] for line in capsys.readouterr().err.splitlines()} == shown
