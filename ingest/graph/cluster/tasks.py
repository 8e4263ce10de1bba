"""Runs the parts of a one-off job with a progress bar: as Ray tasks, or in this process."""

import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, TypeVar

from tqdm.auto import tqdm

from ingest.config import LoaderConfig
from ingest.config.imports import SearchPath

T = TypeVar("T")
# Starting Ray, and importing the loader in its workers, takes about as long as this much work.
_RAY_START_S = 15.0
_LOG_INTERVAL_S = 30.0  # A log keeps every update of a progress bar, so it gets few.


@dataclass(frozen=True)
class Task:
    """The two arguments of one call of a job's function."""

    shared: Any  # Sent to the cluster once, however many consecutive tasks share it.
    argument: Any  # This task's alone.
    frames: int  # How far it advances the progress bar.
    seconds: float  # Roughly how long it takes on one core.


def needs_ray(tasks: Sequence[Task], loader: LoaderConfig) -> bool:
    """Returns whether the settings ask for workers, or the work is worth starting them for."""
    if loader.decode_workers is not None:
        return loader.decode_workers > 0
    is_long = len(tasks) > 1 and sum(task.seconds for task in tasks) > _RAY_START_S
    return is_long or bool(loader.runtime_env)


def run_tasks(
    work: Callable[[Any, Any], T], tasks: Sequence[Task], loader: LoaderConfig, title: str
) -> Iterator[tuple[Task, T]]:
    """Yields each task with `work(task.shared, task.argument)`, in the order they finish."""
    if not tasks:
        return
    if needs_ray(tasks, loader):
        results = _on_ray(work, tasks, loader)
    else:
        results = ((task, work(task.shared, task.argument)) for task in tasks)
    frames = sum(task.frames for task in tasks)
    with closing(results), _progress_bar(title, frames) as bar:
        for task, result in results:
            bar.update(task.frames)
            yield task, result


def _progress_bar(title: str, frames: int) -> tqdm:
    if sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel"):
        return tqdm(total=frames, desc=title, unit=" frames")
    wait = _LOG_INTERVAL_S
    return tqdm(total=frames, desc=title, unit=" frames", delay=wait, mininterval=wait, miniters=1)


def _on_ray(
    work: Callable[[Any, Any], T], tasks: Sequence[Task], loader: LoaderConfig
) -> Generator[tuple[Task, T], None, None]:
    """Runs the tasks on Ray, a pool's worth at a time. Closing it cancels those still running."""
    # Imported late, so that a job without workers never loads Ray.
    import ray

    from ingest.delivery.rank import find_rank
    from ingest.graph.cluster.failures import unwrap_error
    from ingest.graph.cluster.pool import plan_pool, remote_options
    from ingest.graph.cluster.resources import snapshot_cluster
    from ingest.graph.cluster.start import connect_rank

    connect_rank(find_rank().world_size)  # A launcher's ranks compute statistics.
    pool = plan_pool(snapshot_cluster(), loader.model_copy(update={"decode_device": "cpu"}))
    remote = ray.remote(_run).options(**remote_options(pool, loader))
    limit = min(pool.max_size, 2 * pool.size)  # Pending tasks make an autoscaler add nodes.
    waiting, running, stored = list(reversed(tasks)), dict[Any, Task](), dict[int, Any]()
    try:
        while waiting or running:
            while waiting and len(running) < limit:
                task = waiting.pop()
                if id(task.shared) not in stored:
                    stored = {id(task.shared): ray.put((SearchPath(), work, task.shared))}
                running[remote.remote(stored[id(task.shared)], task.argument)] = task
            (ready,), _ = ray.wait(list(running))
            yield running.pop(ready), ray.get(ready)
    except Exception as error:
        raise unwrap_error(error) or error from None
    finally:
        for reference in running:
            ray.cancel(reference)


def _run(stored: tuple[SearchPath, Callable[[Any, Any], T], Any], argument: Any) -> T:
    """Runs one task in a worker. Unpickling the `SearchPath` has already extended `sys.path`."""
    _, work, shared = stored
    return work(shared, argument)
