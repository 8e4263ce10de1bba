"""Sizes and places a pool of workers, as a pure function of a snapshot of the cluster."""

import math
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ray.runtime_env import RuntimeEnv

from ingest.config import LoaderConfig
from ingest.config.secrets import scrubbed
from ingest.delivery.rank import find_rank
from ingest.errors import ConfigError, SetupError
from ingest.graph.cluster.resources import Cluster, Node
from ingest.samples.memory import DEFAULT_SHARE, MemoryPlan, budget_bytes

_MAX_OVERSUBSCRIBED = 8  # The most workers in a pool when no CPU is free.
_INITIAL_SIZE = 2
_JOB_WORKER_BYTES = 3 << 29  # A worker of a one-off job, with torch loaded and a few episodes.


@dataclass(frozen=True)
class Pool:
    """The size, resources and placement of one graph's workers."""

    size: int  # The most workers that this rank may have in the cluster as it is.
    max_size: int  # The same, once nodes have joined.
    cpus: int  # Reserved for each worker: 1, or 0.
    gpus: float = 0  # Reserved for each worker.
    nodes: tuple[str, ...] = ()  # The ids of the nodes to run on. Empty for any.
    initial_size: int = 1  # It grows from this while the trainer waits.
    cluster_cpus: float = 0  # All the CPUs of the cluster, when this pool was planned.
    ranks: int = 1  # How many such pools divide the CPUs that join.
    # With shards: the node of each worker as the pool grows, and the nodes of the other shards.
    places: tuple[str, ...] = ()
    other_homes: tuple[str, ...] = ()

    def size_with(self, cluster_cpus: float) -> int:
        """Returns the most workers that this rank may have, if the cluster now has so many CPUs."""
        joined = math.ceil(max(0, cluster_cpus - self.cluster_cpus) / self.ranks)
        return min(self.max_size, self.size + joined)


def plan_pool(
    cluster: Cluster,
    loader: LoaderConfig,
    *,
    ranks: int = 1,
    may_reserve: bool = True,
    max_blocks: int | None = None,
    memory: MemoryPlan | None = None,
    is_validation: bool = False,
) -> Pool:
    """Returns one rank's pool. All its workers fit, so that it never waits for resources.

    Args:
        ranks: How many ranks each run such a pool on this cluster, and divide its CPUs.
        may_reserve: Whether the free CPUs will still be free when the workers start. If others may
            take them first, the workers reserve none, since a worker that cannot get its CPU
            would wait for ever.
        max_blocks: The number of blocks, if it is finite. More workers than that would only idle.
        memory: The loader's memory plan. It is None for a one-off job.
        is_validation: Whether the pool is for a validation loader, which starts with one worker.

    Raises:
        SetupError: The cluster has fewer CPUs than `decode_workers`, or no GPU to decode on.
    """
    # With `decode_workers: 0`, only a dataset that Ray has to run gets here, and it needs a worker.
    requested = 1 if loader.decode_workers == 0 else loader.decode_workers
    if cluster.workers_per_rank is None and cluster.cpus < (requested or 1):
        raise SetupError(
            f"Reading needs {requested or 1} CPUs, one per worker, but the cluster has "
            f"{cluster.cpus:g}. Lower loader.decode_workers, or add CPU nodes."
        )
    free_cpus = int(cluster.free_cpus) // ranks
    # By default each free CPU may get a worker. If none is free, a few workers share the busy ones.
    size = free_cpus or min(int(cluster.cpus) // ranks, _MAX_OVERSUBSCRIBED)
    fitting = _workers_in_memory(cluster, loader, memory, ranks)
    size = requested or min(size, cluster.workers_per_rank or size, fitting)
    size = max(1, size if max_blocks is None else min(size, max_blocks))
    gpus = loader.decode_gpu_share if loader.decode_device == "cuda" else 0
    if gpus:
        size = min(size, int(cluster.free_gpus / gpus) // ranks)
        if not size:
            raise SetupError(
                f"loader.decode_device: cuda needs {gpus:g} of a GPU per worker, and no GPU is "
                "free. Leave one without a trainer, or decode on the cpu."
            )
    reserves = may_reserve and size <= free_cpus
    grows = reserves and not (requested or gpus or cluster.workers_per_rank)
    # There is room for the CPUs that an autoscaler adds. Those come with memory of their own.
    max_size = 2 * size + 8 if grows and size < fitting else size
    if memory and loader.memory_gb:
        max_size = max(size, min(max_size, memory.max_workers))
    max_size = max_size if max_blocks is None else max(size, min(max_size, max_blocks))
    nodes = () if gpus or grows else _nodes_for(cluster, size * ranks, reserves)
    initial_size = size if requested else min(size, 1 if is_validation else _INITIAL_SIZE)
    ids = tuple(node.id for node in nodes)
    return Pool(size, max_size, int(reserves), gpus, ids, initial_size, cluster.cpus, ranks)


def _workers_in_memory(
    cluster: Cluster, loader: LoaderConfig, memory: MemoryPlan | None, ranks: int
) -> int:
    """Returns how many of one rank's workers fit in its budget, or by default in several nodes."""
    if memory and (len(cluster.nodes) <= 1 or loader.memory_gb):
        return memory.max_workers
    if len(cluster.nodes) <= 1:
        return budget_bytes(loader, max(ranks, find_rank().world_size)) // _JOB_WORKER_BYTES
    # Ray spreads workers by CPUs, so the node with the least memory for each CPU decides.
    total = DEFAULT_SHARE * cluster.cpus * min(node.memory / node.cpus for node in cluster.nodes)
    worker = memory.worker if memory else _JOB_WORKER_BYTES
    return int(min(total / ranks / worker, sys.maxsize))


def _nodes_for(cluster: Cluster, workers: int, reserves: bool) -> tuple[Node, ...]:
    """Returns the nodes to confine the workers to, or nothing if they may run anywhere.

    Nodes without an accelerator are preferred, if they are sure to have room for all the workers.
    `reserves` says whether each worker reserves a CPU.
    """
    cpu_nodes = tuple(node for node in cluster.nodes if not node.has_accelerator)
    has_room = sum(node.cpus for node in cpu_nodes) >= workers
    if reserves:  # Ray does not say on which nodes the busy CPUs are, so they may all be on these.
        busy = cluster.cpus - cluster.free_cpus
        has_room = sum(node.cpus for node in cpu_nodes) - busy >= workers
        return cpu_nodes if has_room and cpu_nodes != cluster.nodes else ()
    # Ray spreads workers that reserve nothing evenly over all nodes, even a head without CPUs. So
    # nodes with under half the CPUs of the largest are left out.
    nodes = cpu_nodes if has_room else cluster.nodes
    largest = max((node.cpus for node in nodes), default=0)
    return tuple(node for node in nodes if 2 * node.cpus >= largest)


def remote_options(pool: Pool, loader: LoaderConfig) -> dict[str, Any]:
    """Returns the `ray.remote` options of each worker. Raises if `runtime_env` is malformed."""
    options: dict[str, Any] = {"num_cpus": pool.cpus}
    if pool.gpus:
        options["num_gpus"] = pool.gpus
    if pool.nodes:
        options |= _confined("in", pool.nodes)
    if loader.runtime_env:
        try:
            RuntimeEnv(**loader.runtime_env)
        except (TypeError, ValueError) as error:
            reason = scrubbed(error, {"runtime_env": loader.runtime_env})
            raise ConfigError(
                f"loader.runtime_env: {reason.rstrip('.')}. Write it as Ray's runtime_env, such as "
                "{pip: [scipy]}."
            ) from None
        options["runtime_env"] = loader.runtime_env
    return options


def placed_options(pool: Pool, workers: range, free: Mapping[str, float]) -> dict[str, Any]:
    """Returns what overrides `remote_options` for the workers with these numbers, given `places`.

    A worker that is tied to a node reserves a CPU only if that node still has enough `free` for the
    rest of the pool, or it might wait for ever.
    """
    if not (nodes := dict.fromkeys(pool.places[workers.start : workers.stop])):
        if pool.nodes:
            return {"num_cpus": pool.cpus} | _confined("in", pool.nodes)
        return {"num_cpus": pool.cpus} | _confined("!in", [pool.places[0], *pool.other_homes])
    node, *others = nodes
    needed = max(len(workers), pool.places[workers.start :].count(node))
    has_room = not others and free.get(node, 0) >= needed
    return {"num_cpus": pool.cpus if has_room else 0} | _confined("in", nodes)


def _confined(operator: str, nodes: Iterable[str]) -> dict[str, Any]:
    """Returns the options that select nodes by id, or any node if there is no such node left."""
    return {
        "label_selector": {"ray.io/node-id": f"{operator}({','.join(nodes)})"},
        "fallback_strategy": [{"label_selector": {}}],
    }
