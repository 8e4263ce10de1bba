"""Controls this process's Ray client where Ray has no public way to do so.

Ray reads most of these settings from environment variables, but only when it is imported. So this
file uses Ray's private names, and pyproject.toml caps Ray's version. tests/graph/cluster checks
their effects.
"""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray._private import auto_init_hook, ray_constants, services, worker


@contextmanager
def without_signal_handlers() -> Iterator[None]:
    """Keeps a `ray.init` that runs off the main thread from installing any signal handler."""

    def is_relevant(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith("SIGTERM handler is not set")

    with ExitStack() as stack:
        stack.enter_context(
            mock.patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True)
        )
        stack.enter_context(mock.patch.object(worker, "faulthandler"))
        worker.logger.addFilter(is_relevant)
        stack.callback(worker.logger.removeFilter, is_relevant)
        yield


def on_loopback() -> AbstractContextManager[object]:
    """Keeps `ray.init` from replacing 127.0.0.1 by the machine's routable address."""
    return mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False)


def without_uv_hook() -> AbstractContextManager[object]:
    """Keeps `ray.init` under `uv run` from giving the workers a new environment.

    Ray would build that from the project's lock file, which may lack ingest.
    """
    return mock.patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)


def in_process_group(group: int) -> AbstractContextManager[object]:
    """Makes `ray.init` start its processes in this process group, and not in the caller's."""
    original = services.ConsolePopen

    def popen(*args: Any, preexec_fn: Callable[[], None], **options: Any) -> Any:
        def prepare() -> None:
            os.setpgid(0, group)
            preexec_fn()

        return original(*args, preexec_fn=prepare, **options)

    return mock.patch.object(services, "ConsolePopen", popen)


def without_auto_init() -> AbstractContextManager[object]:
    """Makes a call into Ray fail while Ray is down. By default it would start a new Ray."""
    return mock.patch.object(auto_init_hook, "enable_auto_connect", False)


def reload_credentials() -> None:
    """Makes Ray read its authentication mode and its auth token from the environment again."""
    ray._raylet.Config.initialize("")
    ray._raylet.AuthenticationTokenLoader.instance().reset_cache()


def after_shutdown(callback: Callable[[], None]) -> bool:
    """Makes this session's `ray.shutdown` end by calling `callback`.

    Returns False, and does nothing, under Ray Client, which has no local node.
    """
    node = worker.global_worker.node
    if node is None:
        return False
    kill = node.kill_all_processes

    def kill_and_call(*args: object, **options: object) -> None:
        node.kill_all_processes = kill
        try:
            kill(*args, **options)
        finally:
            callback()

    node.kill_all_processes = kill_and_call
    return True


def logs_folder() -> Path:
    """Returns the folder of this Ray session's log files."""
    return Path(worker.global_worker.node.get_logs_dir_path())


def fail_executors(error: Exception) -> None:
    """Ends Ray Data's running executions with `error`, without any call to the cluster."""
    for thread in threading.enumerate():
        if type(thread).__name__ == "StreamingExecutor":
            executor: Any = thread
            executor._output_node[1].mark_finished(error)  # First, or it looks like a clean end.
            executor._shutdown = True
            ray.data._internal.logging.unregister_dataset_logger(executor._dataset_id)


def skip_crash_report() -> None:
    """Keeps Ray's `sys.excepthook` from waiting for a dead GCS before it prints a traceback."""
    ray._private.state.state.add_worker = lambda *_: True
