"""Controls this process's Ray client where Ray has no public way to do so.

Ray reads most of these settings from environment variables, but only when it is imported. So this
file uses Ray's private names, and pyproject.toml caps Ray's version. tests/graph/cluster checks
their effects.
"""

import ctypes
import functools
import logging
import random
import sys
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

import ray
from ray._private import auto_init_hook, external_storage, log, ray_constants, services, worker
from ray._private.node import Node
from ray._private.state import available_resources_per_node

if TYPE_CHECKING:
    from ray.data import DataContext

_CORE_LOG_LEVEL, _FATAL = "_ZN3ray6RayLog19severity_threshold_E", 3  # ray::RayLog's, in C++.
_OUR_GRAPH = "ingest.runs_this_graph"
_MAX_PRESTARTED_WORKERS = 4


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


def with_popen(popen: Callable[..., object]) -> AbstractContextManager[object]:
    """Makes `ray.init` start its processes with `popen`, which gets no `preexec_fn`."""

    def start(command: list[str], *, preexec_fn: object, **options: Any) -> object:
        return popen(command, **options)

    return mock.patch.object(services, "ConsolePopen", start)


@contextmanager
def without_monitoring() -> Iterator[None]:
    """Makes `ray.init` start no dashboard head, dashboard agent or autoscaler, and few workers.

    Ray starts the first three even with the dashboard off, and an idle worker for every core.
    """
    start_process = services.start_ray_process

    def start_api_server(node: Any, **_: object) -> None:
        # Ray Data and Ray Train query the dashboard. They cope with a refused connection at once,
        # but would wait long for a missing address.
        node._webui_url = ""
        key, namespace = ray_constants.DASHBOARD_ADDRESS, ray_constants.KV_NAMESPACE_DASHBOARD
        node.get_gcs_client().internal_kv_put(key.encode(), b"127.0.0.1:0", True, namespace)

    def start(command: list[str], process_type: str, **options: Any) -> object:
        if process_type == ray_constants.PROCESS_TYPE_RAYLET:
            command = _lean_raylet(command)
        return start_process(command, process_type, **options)

    with (
        mock.patch.multiple(Node, start_api_server=start_api_server, start_monitor=lambda _: None),
        mock.patch.object(services, "start_ray_process", start),
        # This check imports a web server, only to choose the agent's flags.
        mock.patch.object(ray._private.utils, "get_dashboard_dependency_error", ImportError),
    ):
        yield


def _lean_raylet(command: list[str]) -> list[str]:
    """Returns the raylet's command with few prestarted workers, and an agent that only sleeps.

    The raylet dies without an agent, and waits for that to publish its ports. Here they are -1, as
    in an installation of Ray without the dashboard's packages.
    """
    flags = dict(argument.split("=", 1) for argument in command if "=" in argument)
    for port in ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN"):
        name = getattr(ray._raylet, f"{port}_PORT_NAME")
        ray._raylet.persist_port(flags["--session_dir"], flags["--node_id"], name, -1)
    workers = min(int(flags["--num_prestart_python_workers"]), _MAX_PRESTARTED_WORKERS)
    return [  # The last occurrence of a flag counts.
        *command,
        f"--num_prestart_python_workers={workers}",
        f'--dashboard_agent_command=/bin/sh -c "exec sleep {2**31 - 1}"',
    ]


@contextmanager
def without_helper_actors() -> Iterator[None]:
    """Keeps Ray Data from starting two actors that a single machine with no dashboard never needs.

    One collects the dashboard's metrics. The other asks for more nodes, and is only left out of
    graphs that are marked as ours.
    """
    from ray.data import ExecutionResources
    from ray.data._internal.execution import streaming_executor
    from ray.data._internal.stats import _StatsManager

    create_autoscaler = streaming_executor.create_cluster_autoscaler

    def ignore(*_: object, **__: object) -> None: ...

    class FixedCluster:
        try_trigger_scaling = on_executor_shutdown = ignore

        def __init__(self) -> None:
            self._resources = ExecutionResources.from_resource_dict(ray.cluster_resources())

        def get_total_resources(self) -> ExecutionResources:
            return self._resources

    def create(topology: object, manager: object, context: Any, **options: object) -> object:
        if context.get_config(_OUR_GRAPH):
            return FixedCluster()
        return create_autoscaler(topology, manager, context, **options)

    with (
        mock.patch.object(streaming_executor, "create_cluster_autoscaler", create),
        mock.patch.multiple(
            _StatsManager,
            register_dataset_to_stats_actor=ignore,
            update_execution_metrics=ignore,
            update_iteration_metrics=ignore,
            gen_dataset_id_from_stats_actor=lambda: uuid.uuid4().hex,
        ),
    ):
        yield


def mark_as_our_graph(context: "DataContext") -> None:
    """Records that the dataset with this context has no operator or consumer of the user's."""
    context.set_config(_OUR_GRAPH, True)


def is_our_executor(thread: threading.Thread) -> bool:
    """Returns whether `thread` is Ray Data's executor of a graph that is marked as ours."""
    context = getattr(thread, "_data_context", None)
    return context is not None and bool(context.get_config(_OUR_GRAPH))


@functools.cache
def filter_terminal(
    shows_record: Callable[[logging.LogRecord], bool],
    lines_to_show: Callable[[dict[str, Any]], list[str] | None],
) -> None:
    """Filters what Ray's loggers print, and what Ray forwards from other processes, for good.

    The first filter is on the handlers' class, since Ray Data and Ray Train make new handlers
    whenever they like. `lines_to_show` returns None for output that Ray may print as usual.
    """
    passes, forward = log.PlainRayHandler.filter, worker.print_to_stdstream

    def print_lines(output: dict[str, Any], ignore_prefix: bool) -> None:
        if (lines := lines_to_show(output)) is None:
            forward(output, ignore_prefix)
        elif lines:  # This skips Ray's merging of similar lines, which adds remarks of its own.
            stream = sys.stderr if output["is_err"] else sys.stdout
            worker.print_worker_logs(output | {"lines": lines}, stream, ignore_prefix)

    log.PlainRayHandler.filter = lambda self, record: shows_record(record) and passes(self, record)
    worker.print_to_stdstream = print_lines


@contextmanager
def without_core_log() -> Iterator[None]:
    """Keeps Ray's C++ core, which writes straight to the terminal, from logging all but crashes.

    The core sets its level anew when it connects and opens its log file, and that level stays.
    """
    try:
        level = ctypes.c_int.in_dll(ctypes.CDLL(ray._raylet.__file__), _CORE_LOG_LEVEL)
    except ValueError:  # This build does not export it, so its lines show.
        level = ctypes.c_int()
    before, level.value = level.value, _FATAL
    try:
        yield
    finally:
        if level.value == _FATAL:
            level.value = before


def spare_global_random() -> None:
    """Gives Ray's modules that draw from the global `random` a generator of their own.

    Draws from a background thread would make a seeded trainer's own draws depend on timing.
    """
    optional = map(sys.modules.get, ["ray._common.retry", "ray.data._internal.util"])
    for module in [ray._raylet, external_storage, *optional]:
        if getattr(module, "random", None) is random:
            vars(module)["random"] = random.Random()


def restore_excepthook() -> None:
    """Removes the `sys.excepthook` by which Ray records a script's exception for its dashboard."""
    if sys.excepthook is worker.custom_excepthook:
        sys.excepthook = worker.normal_excepthook


def auto_init_lock() -> AbstractContextManager[object]:
    """Returns the lock that a call into Ray waits for, before it starts a Ray if none runs."""
    lock: AbstractContextManager[object] = auto_init_hook.auto_init_lock
    return lock


def without_auto_init() -> AbstractContextManager[object]:
    """Makes a call into Ray fail while Ray is down. By default it would start a new Ray."""
    return mock.patch.object(auto_init_hook, "enable_auto_connect", False)


def reload_credentials() -> None:
    """Makes Ray read its authentication mode and its auth token from the environment again."""
    ray._raylet.Config.initialize("")
    ray._raylet.AuthenticationTokenLoader.instance().reset_cache()


def cache_auth_token() -> None:
    """Makes Ray read its auth token now, and keep it until `reload_credentials`."""
    ray._raylet.AuthenticationTokenLoader.instance().has_token()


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
    for executor in _executors():
        executor._output_node[1].mark_finished(error)  # First, or it looks like a clean end.
        executor._shutdown = True
        ray.data._internal.logging.unregister_dataset_logger(executor._dataset_id)


def interrupt_executors() -> None:
    """Raises `SystemExit` in the threads that wait for Ray Data, which then shut it down."""
    for executor in _executors():
        executor._output_node[1].mark_finished(SystemExit())


def _executors() -> list[Any]:
    return [t for t in threading.enumerate() if type(t).__name__ == "StreamingExecutor"]


def skip_crash_report() -> None:
    """Keeps Ray's `sys.excepthook` from waiting for a dead GCS before it prints a traceback."""
    ray._private.state.state.add_worker = lambda *_: True


def free_cpus_by_node() -> dict[str, float]:
    """Returns the CPUs that nothing has reserved, by the id of each node that is alive."""
    return {node: free.get("CPU", 0) for node, free in available_resources_per_node().items()}
