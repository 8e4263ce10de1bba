"""Sizes and places a pool of workers. It is a pure function of a snapshot of the cluster."""

from dataclasses import dataclass
from typing import Any

from ray.runtime_env import RuntimeEnv

from ingest.config import LoaderConfig
from ingest.config.secrets import scrubbed
from ingest.errors import ConfigError, SetupError
from ingest.graph.cluster.resources import Cluster, Node

_MOST_WITHOUT_ROOM = 8  # Workers that share the cores of others, when none is free.


@dataclass(frozen=True)
class Pool:
    size: int
    most: int  # It may grow to this, as nodes join.
    cpus: int  # Reserved for each worker: 1, or 0.
    gpus: float = 0
    nodes: tuple[str, ...] = ()  # The ids of the nodes to run on. Empty for any.


def plan_pool(
    cluster: Cluster,
    loader: LoaderConfig,
    *,
    sharers: int = 1,
    may_reserve: bool = True,
    max_blocks: int | None = None,
) -> Pool:
    """A pool whose workers all fit, so that a stream never waits for room.

    Args:
        sharers: The ranks that each run such a pool on this cluster, and divide its CPUs.
        may_reserve: Whether the free CPUs will still be free when the workers start. If others may
            take them first, the workers reserve none, since a worker that cannot get its CPU
            would wait for ever.
        max_blocks: The blocks of a finite stream. More workers than that would only idle.

    Raises:
        SetupError: The cluster has fewer CPUs than `decode_workers`, or no GPU to decode on.
    """
    wanted = loader.decode_workers
    if cluster.workers_per_rank is None and cluster.cpus < (wanted or 1):
        raise SetupError(
            f"Reading needs {wanted or 1} CPUs, one per worker, but the cluster has "
            f"{cluster.cpus:g}. Lower loader.decode_workers, or add CPU nodes."
        )
    room = int(cluster.free_cpus) // sharers
    size = room or min(int(cluster.cpus) // sharers, _MOST_WITHOUT_ROOM)
    size = wanted or min(size, cluster.workers_per_rank or size)
    size = max(1, size if max_blocks is None else min(size, max_blocks))
    gpus = loader.decode_gpu_share if loader.decode_device == "cuda" else 0
    if gpus:
        size = min(size, int(cluster.free_gpus / gpus) // sharers)
        if not size:
            raise SetupError(
                f"loader.decode_device: cuda needs {gpus:g} of a GPU per worker, and no GPU is "
                "free. Leave one without a trainer, or decode on the cpu."
            )
    reserves = may_reserve and size <= room
    grows = reserves and not (wanted or gpus or cluster.workers_per_rank)
    most = 2 * size + 8 if grows else size
    most = most if max_blocks is None else max(size, min(most, max_blocks))
    nodes = () if gpus or grows else _nodes_for(cluster, size * sharers, reserves)
    return Pool(size, most, int(reserves), gpus, tuple(node.id for node in nodes))


def _nodes_for(cluster: Cluster, workers: int, reserves: bool) -> tuple[Node, ...]:
    """The nodes without an accelerator if they surely have room for all workers, and else any."""
    plain = tuple(node for node in cluster.nodes if not node.has_accelerator)
    has_room = sum(node.cpus for node in plain) >= workers
    if reserves:  # Ray does not say on which nodes the busy CPUs are, so they may all be on these.
        busy = cluster.cpus - cluster.free_cpus
        has_room = sum(node.cpus for node in plain) - busy >= workers
        return plain if has_room and plain != cluster.nodes else ()
    # Ray spreads workers that reserve nothing evenly over nodes, however small a node is, and even
    # over a head that offers no CPUs. So nodes far smaller than the largest are left out.
    nodes = plain if has_room else cluster.nodes
    largest = max((node.cpus for node in nodes), default=0)
    return tuple(node for node in nodes if 2 * node.cpus >= largest)


def remote_options(pool: Pool, loader: LoaderConfig) -> dict[str, Any]:
    """The options of Ray's for each worker of the pool."""
    options: dict[str, Any] = {"num_cpus": pool.cpus}
    if pool.gpus:
        options["num_gpus"] = pool.gpus
    if pool.nodes:
        options["label_selector"] = {"ray.io/node-id": f"in({','.join(pool.nodes)})"}
        options["fallback_strategy"] = [{"label_selector": {}}]  # For when those nodes are lost.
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
