"""Connects this process to Ray, in a way that a trainer in another thread does not notice."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from typing import Any

import ray

from ingest.graph.cluster import environment, health, interpreter_exit, logs, ray_internals
from ingest.graph.cluster.cleanup_process import CleanupProcess
from ingest.graph.cluster.spawn import popen_in_group

# Stopping a graph kills its workers in mid-task, which Ray would report as a failure.
_DEFAULT_VARIABLES = {"RAY_enable_output_error_log_if_still_retry": "0"}
# Only a dashboard reads these.
_NO_MONITORING = {"RAY_enable_metrics_collection": "0", "RAY_task_events_report_interval_ms": "0"}
_SET_BY_RAY = "PYTHONBREAKPOINT", "RAY_USAGE_STATS_ENABLED"


class _Session:
    """One connection to Ray, from `ray.init` to `ray.shutdown`."""

    def __init__(self, options: dict[str, Any], auth_token: str | None) -> None:
        self._options = {"include_dashboard": False, "logging_level": logging.WARNING} | options
        self._owns_logging = not options.keys() & {"logging_level", "logging_config"}
        self._auth_token = auth_token
        wants_monitoring = self._options["include_dashboard"] is not False
        self._is_lean = bool(auth_token) and not wants_monitoring
        self._is_lean &= "_metrics_export_port" not in options
        self._on_close = ExitStack()
        self._lock = threading.Lock()
        self._may_drop_helpers = False
        self.opened: Future[None] = Future()

    def run(self, on_open: Callable[[], None]) -> None:
        """Initialises Ray, puts the outcome into `opened`, and blocks until Ray is shut down."""
        closed = threading.Event()
        self._on_close.callback(closed.set)
        try:
            with interpreter_exit.delayed(), ExitStack() as on_error:
                on_error.callback(self._close)
                self._open()
                on_open()
                on_error.pop_all()
        except BaseException as error:
            self.opened.set_exception(error)
        else:
            self.opened.set_result(None)
            closed.wait()

    def drop_helper_actors(self) -> None:
        """Keeps Ray Data from starting actors that this session has no use for."""
        with self._lock:
            if self._may_drop_helpers:
                self._may_drop_helpers = False
                self._on_close.enter_context(ray_internals.without_helper_actors())

    def _open(self) -> None:
        cleanup = CleanupProcess()
        self._on_close.callback(cleanup.kill)
        logs.own_logging(self._owns_logging)
        ray_internals.spare_global_random()
        if self._auth_token:
            ray_internals.restore_excepthook()
            # The process may go on to join a cluster.
            self._on_close.callback(ray_internals.reload_credentials)
        self._init_ray(cleanup)
        if ray_internals.after_shutdown(self._close):
            self._on_close.callback(health.stop_monitor)
            health.start_monitor(self._auth_token is not None, cleanup)
            self._may_drop_helpers = self._is_lean
        else:
            self._on_close.close()

    def _close(self) -> None:
        """Undoes our set-up, after a shutdown or a failed start, and lets the thread end."""
        self._may_drop_helpers = False
        if interpreter_exit.has_begun():
            interpreter_exit.keep_interrupt_status()
        else:  # The script may go on to call `ray.init` itself.
            logs.own_logging(False)
        self._on_close.close()

    def _init_ray(self, cleanup: CleanupProcess) -> None:
        """Calls `ray.init`, with our changes to Ray applied only meanwhile."""
        defaults = _DEFAULT_VARIABLES | (_NO_MONITORING if self._is_lean else {})
        variables = {name: value for name, value in defaults.items() if name not in os.environ}
        token = {"RAY_AUTH_TOKEN": self._auth_token} if self._auth_token else {}
        if token:
            variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Loopback only, on Linux too.
            variables["RAY_AUTH_MODE"] = "token"

        def popen(command: list[str], env: dict[str, str], **options: Any) -> object:
            interpreter_exit.raise_if_begun()
            return popen_in_group(command, cleanup.group, env=env | variables | token, **options)

        with ExitStack() as stack:
            stack.enter_context(ray_internals.auto_init_lock())
            stack.enter_context(_restoring(_SET_BY_RAY))
            stack.enter_context(_native_environment(variables | health.against_core_exit()))
            stack.enter_context(ray_internals.without_signal_handlers())
            if "RAY_ENABLE_UV_RUN_RUNTIME_ENV" not in os.environ:
                stack.enter_context(ray_internals.without_uv_hook())
            if token:
                with _native_environment(token):  # Briefly, or the trainer's children inherit it.
                    ray_internals.reload_credentials()
                    ray_internals.cache_auth_token()
                stack.enter_context(ray_internals.on_loopback())
                stack.enter_context(ray_internals.with_popen(popen))
            if self._is_lean:
                stack.enter_context(ray_internals.without_monitoring())
            if self._owns_logging and not logs.is_verbose():
                stack.enter_context(ray_internals.without_core_log())
            ray.init(**self._options)


_latest: _Session | None = None


def open_session(
    options: dict[str, Any],
    auth_token: str | None = None,
    on_open: Callable[[], None] = lambda: None,
) -> None:
    """Calls `ray.init(**options)`. With an `auth_token`, that Ray is a private one on loopback.

    The call runs in a thread, because off the main thread Ray installs no SIGTERM handler. The
    thread lasts until `ray.shutdown`, because Linux kills Ray's processes when the thread that
    started them ends. It goes on after Ctrl-C, and calls `on_open` once Ray is up.
    """
    global _latest
    environment.make_writes_thread_safe()
    session = _Session(options, auth_token)
    threading.Thread(target=session.run, args=[on_open], name="ingest-ray", daemon=True).start()
    _latest = session
    session.opened.result()


def wait_for_opening() -> None:
    """Blocks until an `open_session` whose caller was interrupted has succeeded or failed."""
    if _latest:
        wait([_latest.opened])


def prepare_ray_data() -> None:
    """Readies Ray Data for a graph of ours in this process, whoever has connected it to Ray."""
    logs.install_filters()
    logs.hide_restart_warning()
    ray_internals.spare_global_random()
    if _latest:
        _latest.drop_helper_actors()


@contextmanager
def _native_environment(variables: dict[str, str]) -> Iterator[None]:
    """Sets environment variables for Ray's C++ core within the context, but not in `os.environ`."""
    for name, value in variables.items():
        os.putenv(name, value)
    try:
        yield
    finally:
        for name in variables:
            if name in os.environ:
                os.putenv(name, os.environ[name])
            else:
                os.unsetenv(name)


@contextmanager
def _restoring(names: tuple[str, ...]) -> Iterator[None]:
    """Undoes the context's changes to these environment variables."""
    before = {name: os.environ.get(name) for name in names}
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
