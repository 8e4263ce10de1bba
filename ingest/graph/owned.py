"""Starts a graph that this process alone reads, and so may hold, resize and give new epochs."""

import functools
import math
import os
import uuid
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace

import psutil
import ray
from ray.data import DataContext, DataIterator
from ray.exceptions import RayActorError

from ingest.graph import pool_internals
from ingest.graph.build import Graph, build_dataset, build_lock
from ingest.graph.cluster import interpreter_exit
from ingest.graph.cluster.homes import place_own_pool, room_on_nodes, wants_homes
from ingest.graph.cluster.pool import Pool, plan_pool
from ingest.graph.cluster.ray_internals import free_cpus_by_node
from ingest.graph.cluster.resources import Cluster, snapshot_cluster
from ingest.graph.cluster.start import connect_rank, is_managed_ray
from ingest.graph.coordinator import get_coordinator
from ingest.graph.execution import Execution
from ingest.graph.growth import PoolSizer, worker_limit
from ingest.graph.messages import ExecutionKey
from ingest.node_limits import cpu_affinity, stated_ranks_on_node
from ingest.plan.work import PlannedWork, Start, Tasks, Work
from ingest.samples.block import Block
from ingest.samples.memory import MemoryPlan, require_room
from ingest.samples.pipeline import Pipeline

# The executions in this process whose workers reserve CPUs while they run.
_reserving_cpus: "weakref.WeakSet[Execution]" = weakref.WeakSet()


def start(
    pipeline: Pipeline,
    work: Work,
    memory: MemoryPlan,
    world_size: int,
    *,
    is_persistent: bool = False,
    context: DataContext | None = None,
    first_block: Block | None = None,
    starts_full: bool = False,
) -> "OwnedExecution":
    """Connects to Ray, sizes a pool for one of `world_size` ranks, and starts a graph for `work`.

    Ranks that start at different moments would race for the free CPUs. So with several ranks the
    workers reserve none: each rank then sees the same CPUs free, and gets an equal pool.

    Args:
        is_persistent: Makes the graph wait for `start_epoch` when `work` is done.
        first_block: As for `run`.
        starts_full: Starts all the workers that the pool may have, whatever the demand.
    """
    loader = pipeline.catalog.config.loader
    require_room(memory, loader, 0, world_size)  # Batches that are too large pile up meanwhile.
    connect_rank(world_size)
    # Under the lock, only one of the loaders that have waited for Ray reserves the free CPUs.
    with build_lock, interpreter_exit.delayed():
        cluster = snapshot_cluster(world_size)
        pool = plan_pool(
            cluster,
            loader,
            ranks=1
            if is_managed_ray()
            else world_size,  # There, the snapshot has a limit per rank.
            may_reserve=world_size == 1 and not any(other.is_running for other in _reserving_cpus),
            max_blocks=None if is_persistent else Tasks(work, memory.block_size).max_blocks,
            memory=memory,
            is_validation=pipeline.catalog.split == "validation",
        )
        if len(cluster.nodes) == 1 or loader.memory_gb:  # Or the workers use other nodes' memory.
            require_room(memory, loader, pool.initial_size, world_size)
        if isinstance(work, PlannedWork) and wants_homes(pipeline.plan.shards, pool, cluster):
            pool = _at_home(pool, cluster, pipeline, memory, work.first.rank)
        pool = replace(pool, initial_size=pool.size) if starts_full else pool
        cores = cpu_affinity(psutil.Process()) if is_managed_ray() else None
        graph = Graph(pipeline, work, memory, pool, get_coordinator(), cores)
        context = context or DataContext.get_current()
        return run(graph, context, is_persistent=is_persistent, first_block=first_block)


def _at_home(
    pool: Pool, cluster: Cluster, pipeline: Pipeline, memory: MemoryPlan, rank: int
) -> Pool:
    """Places one rank's pool on its own node first, and then on its part of the CPU nodes."""
    plan, loader = pipeline.plan, pipeline.catalog.config.loader
    room = room_on_nodes(cluster, free_cpus_by_node(), loader, pool.ranks, memory.worker)
    per_shard = math.ceil(pool.ranks / plan.shards)
    ranks_here = stated_ranks_on_node(os.environ) or per_shard
    # The CPU nodes go with the shards, which another rank may have in the next run.
    start = min((start for start, _, _ in plan.holding([rank])), default=0)
    order = (round(start * pool.ranks) + rank % per_shard) % pool.ranks
    own = ray.get_runtime_context().get_node_id()
    return place_own_pool(pool, cluster, room, own, ranks_here, order)


def run(
    graph: Graph,
    context: DataContext,
    *,
    is_persistent: bool = False,
    first_block: Block | None = None,
) -> "OwnedExecution":
    """Builds and starts a graph that only this process will read, with no operators added.

    `first_block` is given if this process has begun the work itself. The graph is then on hold.
    """
    name, limit = uuid.uuid4().hex, functools.partial(worker_limit, graph.pipeline.catalog)
    sizer = PoolSizer(graph.pool.initial_size, limit)
    key = ExecutionKey(name, name, is_persistent, is_held=first_block is not None)
    if first_block is not None:
        report = first_block.report
        graph = replace(graph, will_decode=report.cached_frames < report.frames)
    pool_internals.sizers[name] = sizer
    with interpreter_exit.delayed():
        iterator = build_dataset(graph, key, context).iterator()
        timeout_s = graph.pipeline.catalog.config.loader.stall_timeout_s
        execution = OwnedExecution(iterator, graph, key, timeout_s, sizer)
    if graph.pool.cpus:
        _reserving_cpus.add(execution)
    return execution


class OwnedExecution(Execution):
    """A graph that `run` started. It is a `PersistentSource`, and may be a `HeldGraph`."""

    def __init__(
        self,
        iterator: DataIterator,
        graph: Graph,
        key: ExecutionKey,
        stall_timeout_s: float,
        sizer: PoolSizer,
    ) -> None:
        super().__init__(iterator, graph.coordinator, key, stall_timeout_s)
        self._graph, self._sizer = graph, sizer
        self._workers_up: Future[bool] | None = None
        self._released: ray.ObjectRef | None = None

    @property
    def workers(self) -> int:
        return max(1, self._sizer.running)

    @property
    def max_workers(self) -> int:
        return max(self.workers, int(min(self._graph.pool.size, self._sizer.limit())))

    @property
    def is_ready(self) -> bool:
        """Whether the workers of a held graph are up, or it has failed. It does not block."""
        if not self._inbox.empty():  # While it is held, that can only be an error.
            return True
        if (answer := self._workers_up) is not None:
            if not answer.done():
                return False
            if answer.exception() or answer.result():
                return True
        wait = self._coordinator.wait_for_workers.remote(self._key, self._sizer.size)
        self._workers_up = wait.future()
        return False

    def __iter__(self) -> Iterator[Block]:
        self._sizer.demand = self.demand  # Until now, the trainer has not waited for this pool.
        return super().__iter__()

    def release(self, work: Work, start: Start) -> None:
        """Lets a held graph make the blocks of `work` from `start` on. It does not block."""
        if not self._ray_failure:
            tasks = replace(self._graph.tasks(work), start=start)
            self._released = self._coordinator.release.remote(self._key, tasks)

    def start_epoch(self, work: Work) -> bool:
        """Gives the running graph its next epoch. Returns False if a new graph is needed for it."""
        with suppress(RayActorError):
            if not self._ray_failure:
                if self._released is not None:  # An async actor may reorder calls.
                    ray.get(self._released)
                tasks = self._graph.tasks(work)
                return bool(ray.get(self._coordinator.start_epoch.remote(self._key, tasks)))
        return False
