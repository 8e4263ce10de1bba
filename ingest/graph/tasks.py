"""Runs a one-off job's pieces as Ray tasks, with a progress bar."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import ray
from tqdm.auto import tqdm

from ingest.config import LoaderConfig
from ingest.graph.cluster import connect
from ingest.graph.failures import users_mistake
from ingest.graph.pool import PoolRequest

T = TypeVar("T")


@dataclass(frozen=True)
class Task:
    shared: Any  # Sent to the cluster once, however many tasks name it.
    own: Any
    frames: int


def run_tasks(
    work: Callable[[Any, Any], T], tasks: Sequence[Task], loader: LoaderConfig, title: str
) -> Iterator[tuple[Task, T]]:
    """Each task with `work(task.shared, task.own)`, in the order they finish."""
    if not tasks:
        return
    connect()
    pool, options = PoolRequest(loader.model_copy(update={"decode_device": "cpu"})).resolve()
    remote = ray.remote(work).options(**options)
    most = pool.min_size * (2 if pool.max_size > pool.min_size else 1)
    waiting, running, stored = list(reversed(tasks)), dict[Any, Task](), dict[int, Any]()
    try:
        with tqdm(total=sum(t.frames for t in tasks), desc=title, unit=" frames") as bar:
            while waiting or running:
                while waiting and len(running) < most:
                    task = waiting.pop()
                    if id(task.shared) not in stored:
                        stored = {id(task.shared): ray.put(task.shared)}
                    running[remote.remote(stored[id(task.shared)], task.own)] = task
                (ready,), _ = ray.wait(list(running))
                task = running.pop(ready)
                result = ray.get(ready)
                bar.update(task.frames)
                yield task, result
    except Exception as error:
        raise users_mistake(error) or error from None
    finally:
        for reference in running:
            ray.cancel(reference)
