"""Connects this process to Ray without changing its signal handlers or its environment."""

import logging
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from typing import Any

import ray

from ingest.graph.cluster import health, logs, ray_internals
from ingest.graph.cluster.reaper import Reaper


def open_session(options: dict[str, Any], token: str | None = None) -> None:
    """Calls `ray.init(**options)`. With a `token`, that Ray is a private one on loopback.

    The call runs in a thread that lasts until `ray.shutdown`. Off the main thread Ray sets no
    SIGTERM handler, and Linux kills the processes that Ray starts when their parent thread ends.
    """
    opened: Future[None] = Future()
    threading.Thread(
        target=_hold, args=[options, token, Reaper(), opened], name="ingest-ray", daemon=True
    ).start()
    opened.result()


def _hold(options: dict[str, Any], token: str | None, reaper: Reaper, opened: Future[None]) -> None:
    closed = threading.Event()

    def close() -> None:
        if token:  # The process may go on to join a cluster.
            ray_internals.reload_credentials()
        health.stop_watching()
        reaper.kill()
        closed.set()

    try:
        _init(options, token, reaper)
        if ray_internals.after_shutdown(close):
            health.watch(token is not None, reaper)
        else:
            close()
    except BaseException as error:
        close()
        opened.set_exception(error)
    else:
        opened.set_result(None)
        closed.wait()


def _init(options: dict[str, Any], token: str | None, reaper: Reaper) -> None:
    quiet = logs.is_quiet()
    defaults = {
        "include_dashboard": False,
        "logging_level": logging.CRITICAL if quiet else logging.WARNING,
        "log_to_driver": not quiet,
    }
    # Closing a stream ends its workers in mid-task, which Ray would report as a failure.
    variables = {"RAY_enable_output_error_log_if_still_retry": "0"} | dict(os.environ)
    if token:
        variables |= {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, it means loopback alone.
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": token,
        }
    with ExitStack() as stack:
        stack.enter_context(_environment(variables))
        stack.enter_context(health.surviving_core())
        stack.enter_context(ray_internals.without_signal_handlers())
        if token:
            ray_internals.reload_credentials()
            stack.enter_context(ray_internals.on_loopback())
            stack.enter_context(ray_internals.in_process_group(reaper.group))
        if quiet:
            stack.enter_context(logs.without_stderr())
        ray.init(**defaults | options)


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """Sets variables for the processes that Ray starts meanwhile, and for no later child."""
    changed = {name for name, value in variables.items() if os.environ.get(name) != value}
    before = {name: os.environ.get(name) for name in changed}
    os.environ.update({name: variables[name] for name in changed})
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
