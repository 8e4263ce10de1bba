"""Decides which of Ray's lines reach the terminal. Its log files are written regardless.

If ingest started or joined Ray, none does. If the script called `ray.init`, only the lines of our
own graph are hidden. What the user's code prints in a worker is shown in both cases. Ray is
imported late, so that a call of `keep_quiet` does not load it.
"""

import functools
import logging
import os
import re
import sys
import threading
import traceback
import warnings
import weakref
from typing import Any

from ingest.errors import cause_of

# What Ray's own code writes to a worker's stderr. If Ray rewords a line, it merely shows again.
_RAY_ACTORS = re.compile(
    "TrainController|TrainStateActor|PlacementGroupCleaner|SynchronizationActor|DatasetManager"
    "|SplitCoordinator|_StatsActor|_AutoscalingCoordinatorActor"
)
_RAY_LINES = re.compile(
    r"\[\d{4}-\d\d-\d\d [\d:,]+ [IWE] \d+ \d+\]|\[Gloo\] Rank|Setting up process group for"
    "|Moving model to device|Wrapping provided model in|Reporting training result"
)
# Stopping a graph kills its actors in mid-task, which Ray reports as a failure.
_OUR_GRAPH_STOPPED = re.compile(
    r"Task MapWorker\(\S*(TokenSource|ReadAndDecode)\S* failed.*ray\.kill"
)

_hides_everything = False
_owns_logging = False
_has_seen_our_error = False
_muted_threads: "weakref.WeakSet[threading.Thread]" = weakref.WeakSet()


def keep_quiet() -> None:
    """Hides the workers' prints too, and Ray's log lines even if the script called `ray.init`.

    It lasts for the rest of the process. After the script's own `ray.init`, the workers' prints
    follow its `log_to_driver`. INGEST_VERBOSE=1 shows everything again.
    """
    global _hides_everything
    _hides_everything = True
    if "ray" in sys.modules:  # Otherwise the start of a session or of a graph does this.
        install_filters()


def is_verbose() -> bool:
    """Returns whether the user has asked to see Ray's lines."""
    return bool(os.environ.get("INGEST_VERBOSE"))


def own_logging(owns: bool) -> None:
    """Records whether the logging of this process's Ray is ours to choose, or the script's."""
    global _owns_logging
    _owns_logging = owns
    install_filters()


def install_filters() -> None:
    """Routes all that Ray's Python code prints through this module. It may be called again."""
    from ingest.graph.cluster import ray_internals

    ray_internals.filter_terminal(_shows_record, _lines_to_show)
    if _is_quiet():
        warnings.filterwarnings("ignore", module=r"ray(\.|$)")


def mute_ray_data_threads() -> None:
    """Hides what Ray Data's existing background threads log. They all fail once Ray has died."""
    _muted_threads.update(thread for thread in threading.enumerate() if thread.daemon)


@functools.cache
def hide_restart_warning() -> None:
    """Suppresses a false alarm of Ray's core, by triggering it once with the core's log off.

    Once per process, the core warns about a restartable actor with arguments in the object store,
    which all of Ray Data's actors have. Ours are safe, since the process that owns the arguments
    owns the pool too.
    """
    import ray

    from ingest.graph.cluster import ray_internals

    class Unscheduled:
        def __init__(self, _: object) -> None: ...

    actor = ray.remote(Unscheduled).options(max_restarts=1, resources={"ingest-nowhere": 1})
    argument = ray.put(None)
    with ray_internals.without_core_log():
        handle = actor.remote(argument)
    ray.kill(handle)


def _is_quiet() -> bool:
    return (_hides_everything or _owns_logging) and not is_verbose()


def _shows_record(record: logging.LogRecord) -> bool:
    """Returns whether Ray's handler is to print a record that this thread has made."""
    global _has_seen_our_error
    if record.name.partition(".")[0] != "ray":  # Ray Train puts its handler on the root logger too.
        return True
    if record.exc_info and cause_of(record.exc_info[1]):  # Ray Data logs it, and then raises it.
        _has_seen_our_error = True
        return False
    blames_ray = _has_seen_our_error and str(record.msg).startswith("Exception occurred in")
    if blames_ray or threading.current_thread() in _muted_threads:
        return False
    return is_verbose() or not (_is_quiet() or _works_for_our_graph())


def _works_for_our_graph() -> bool:
    """Returns whether our graph's code has called Ray in this thread, or Ray runs that graph."""
    from ingest.graph.cluster import ray_internals

    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return ray_internals.is_our_executor(threading.current_thread()) or any(
        name.startswith("ingest.graph.") and not name.startswith("ingest.graph.cluster.")
        for name in modules
    )


def _lines_to_show(output: dict[str, Any]) -> list[str] | None:
    """Returns the lines to print of another process's output, or None to leave that to Ray."""
    if not _is_quiet():
        is_ours = not is_verbose() and all(map(_OUR_GRAPH_STOPPED.match, output["lines"]))
        return [] if is_ours else None
    is_worker = str(output.get("pid")).isdigit()  # The others have names, such as "raylet".
    is_rays = output["is_err"] and _RAY_ACTORS.match(output.get("actor_name") or "")
    if _hides_everything or is_rays or not is_worker:
        return []
    return [line for line in output["lines"] if not _RAY_LINES.match(line)]
