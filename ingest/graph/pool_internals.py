"""Resizes a running graph's pool of workers, as its `PoolSizer` says.

Ray Data grows a pool whenever its workers are busy, which ours are until the object store is full.
It has no public way to change a pool's bounds, or its store's limit, while a dataset runs. So this
file uses private names, and pyproject.toml caps Ray's version. tests/graph checks the effect.
"""

import dataclasses
import functools
import time
import weakref
from dataclasses import dataclass
from typing import Any

import ray
from ray.data import DataContext
from ray.data._internal.execution.execution_callback import ExecutionCallback

from ingest.graph.cluster.pool import Pool, placed_options
from ingest.graph.cluster.ray_internals import free_cpus_by_node
from ingest.graph.growth import PoolSizer, Reading

_KEY = "ingest.pool"
_OPERATOR = "ReadAndDecode"
# The sizers of the graphs whose trainer is in this process, by their execution's name.
sizers: "weakref.WeakValueDictionary[str, PoolSizer]" = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class _Settings:
    pool: Pool
    execution: str
    store_bytes_per_worker: int


class _ResizePools(ExecutionCallback):
    def __init__(self) -> None:
        self._unread: dict[Any, _UnreadBlocks] = {}  # By operator.

    def on_execution_step(self, executor: Any) -> None:
        """Updates the size of each pool of ours. Ray calls it after every scheduler step."""
        settings: _Settings = executor._data_context.get_config(_KEY)
        for operator, state in executor._topology.items():
            # A union is named after its inputs too, but has no pool.
            if _OPERATOR in operator.name and operator.get_autoscaling_actor_pools():
                self._resize(executor, operator, state, settings)

    def _resize(self, executor: Any, operator: Any, state: Any, settings: _Settings) -> None:
        (actors,), now = operator.get_autoscaling_actor_pools(), time.monotonic()
        if operator not in self._unread:
            self._unread[operator] = _UnreadBlocks(actors.min_size(), actors.max_size())
            if settings.pool.places:  # The public `ray_remote_args_fn` is deprecated, and warns.
                operator._ray_remote_args_fn = functools.partial(_place, settings.pool, actors)
        unread = self._unread[operator]
        wait_s: float | None
        if (sizer := sizers.get(settings.execution)) is None:
            sizer, wait_s = unread.sizer, unread.wait_s(now, state.output_queue.num_blocks)
        else:
            wait_s = sizer.demand.wait_s if sizer.demand else None

        def max_size() -> int:
            cpus = ray.cluster_resources().get("CPU", 0)
            # On a full cluster, one worker that waits for a CPU makes an autoscaler add a node.
            is_full = ray.available_resources().get("CPU", 0) < 1
            return min(unread.max_size, settings.pool.size_with(cpus) + is_full)

        if wait_s is not None:
            reading = Reading(now, wait_s, operator.metrics.num_tasks_finished)
            sizer.update(reading, actors.num_running_actors(), max_size)
        if actors.min_size() == actors.max_size() == sizer.size:
            return
        options, added = executor._options, sizer.size - actors.min_size()
        limit = options.resource_limits.object_store_memory
        options.resource_limits = options.resource_limits.copy(
            object_store_memory=limit + added * settings.store_bytes_per_worker
        )
        bounds = dict.fromkeys(("min_size", "max_size", "initial_size"), sizer.size)
        actors._config = dataclasses.replace(actors._config, **bounds)


def _place(pool: Pool, actors: Any) -> dict[str, Any]:
    """Returns the options of the next worker. Ray calls it just before it starts one."""
    number = actors.current_size()
    return placed_options(pool, range(number, number + 1), free_cpus_by_node())


class _UnreadBlocks:
    """Stands in for the trainer's waits where the user's own code reads the dataset.

    The consumer then counts as waiting whenever no finished block is queued for it.
    """

    def __init__(self, size: int, max_size: int) -> None:
        self.sizer, self.max_size = PoolSizer(size), max_size
        self._last, self._wait_s = time.monotonic(), 0.0

    def wait_s(self, now: float, queued: int) -> float:
        """Returns the total wait up to `now`, when `queued` blocks are unread."""
        self._wait_s += 0 if queued else now - self._last
        self._last = now
        return self._wait_s


def follow_demand(
    context: DataContext, pool: Pool, execution: str, store_bytes_per_worker: int
) -> None:
    """Makes executions with this context grow their pool only while its consumer waits.

    With each new worker, the object store's limit is raised by `store_bytes_per_worker`.
    """
    context.set_config(_KEY, _Settings(pool, execution, store_bytes_per_worker))
    callbacks = context.custom_execution_callback_classes
    if _ResizePools not in callbacks:
        context.custom_execution_callback_classes = [*callbacks, _ResizePools]
