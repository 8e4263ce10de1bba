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
from ingest.graph.cluster.cleanup_process import CleanupProcess


def open_session(options: dict[str, Any], auth_token: str | None = None) -> None:
    """Calls `ray.init(**options)`. With an `auth_token`, that Ray is a private one on loopback.

    The call runs in a thread, because off the main thread Ray installs no SIGTERM handler. The
    thread lasts until `ray.shutdown`, because Linux kills Ray's processes when the thread that
    started them ends.
    """
    opened: Future[None] = Future()
    threading.Thread(
        target=_run_session,
        args=[options, auth_token, CleanupProcess(), opened],
        name="ingest-ray",
        daemon=True,
    ).start()
    opened.result()


def _run_session(
    options: dict[str, Any], auth_token: str | None, cleanup: CleanupProcess, opened: Future[None]
) -> None:
    """Initialises Ray, puts the outcome into `opened`, and then blocks until Ray is shut down."""
    closed = threading.Event()

    def close() -> None:
        """Undoes our set-up, after a shutdown or a failed start, and lets this thread end."""
        if auth_token:  # The process may go on to join a cluster.
            ray_internals.reload_credentials()
        health.stop_monitor()
        cleanup.kill()
        closed.set()

    try:
        _init_ray(options, auth_token, cleanup)
        if ray_internals.after_shutdown(close):
            health.start_monitor(auth_token is not None, cleanup)
        else:
            close()
    except BaseException as error:
        close()
        opened.set_exception(error)
    else:
        opened.set_result(None)
        closed.wait()


def _init_ray(options: dict[str, Any], auth_token: str | None, cleanup: CleanupProcess) -> None:
    """Calls `ray.init` with our defaults, and with our changes to Ray applied only meanwhile."""
    if quiet := logs.is_quiet():
        logs.keep_quiet()
    defaults = {
        "include_dashboard": False,
        "logging_level": logging.CRITICAL if quiet else logging.WARNING,
        "log_to_driver": not quiet,
    }
    # Stopping a graph kills its workers in mid-task, which Ray would report as a failure.
    variables = {"RAY_enable_output_error_log_if_still_retry": "0"} | dict(os.environ)
    if auth_token:
        variables |= {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Loopback only, on Linux too.
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": auth_token,
        }
    with ExitStack() as stack:
        stack.enter_context(_environment(variables))
        stack.enter_context(health.without_core_exit())
        stack.enter_context(ray_internals.without_signal_handlers())
        if "RAY_ENABLE_UV_RUN_RUNTIME_ENV" not in os.environ:
            stack.enter_context(ray_internals.without_uv_hook())
        if auth_token:
            ray_internals.reload_credentials()
            stack.enter_context(ray_internals.on_loopback())
            stack.enter_context(ray_internals.in_process_group(cleanup.group))
        if quiet:
            stack.enter_context(logs.without_stderr())
        ray.init(**defaults | options)


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """Sets environment variables within the context, for the processes that Ray starts in it."""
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
