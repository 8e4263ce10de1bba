"""Takes a snapshot of a cluster's nodes, and of its free CPUs and GPUs."""

import math
import os
import time
from dataclasses import dataclass
from typing import Any

import ray

from ingest import node_limits
from ingest.graph.cluster.start import is_managed_ray

ACCELERATOR_LABEL = "ray.io/accelerator-type"
_SETTLE_S = 0.25  # Nodes report what is free every 0.1 s.


@dataclass(frozen=True)
class Node:
    id: str
    cpus: float
    has_accelerator: bool = False
    memory: float = math.inf  # In bytes, including its object store.
    address: str = ""  # Unlike the id, it is the same after Ray has restarted.


@dataclass(frozen=True)
class Cluster:
    nodes: tuple[Node, ...]  # Those that are alive and offer CPUs.
    free_cpus: float
    free_gpus: float = 0
    # How many workers this rank may run on its machine. It is None unless `is_managed_ray()`.
    workers_per_rank: int | None = None

    @property
    def cpus(self) -> float:
        return sum(node.cpus for node in self.nodes)


def snapshot_cluster(world_size: int = 1) -> Cluster:
    """Returns the connected cluster's resources, as one of `world_size` ranks may use them."""
    nodes = tuple(
        _as_node(node) for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")
    )
    total = ray.cluster_resources()
    free_cpus, free_gpus = _settled_free_resources(_cpus_and_gpus(total))
    workers = None
    if is_managed_ray():
        machine = node_limits.this_machine(total.get("CPU", 0))
        workers = node_limits.workers_for_rank(machine, world_size)
        # Ray does not know that the ranks hold these GPUs, so they are divided equally.
        free_gpus = total.get("GPU", 0) / node_limits.ranks_on_node(os.environ, world_size)
    return Cluster(nodes, free_cpus, free_gpus, workers)


def _as_node(node: dict[str, Any]) -> Node:
    resources = node["Resources"]
    memory = resources.get("memory", 0) + resources.get("object_store_memory", 0)
    has_accelerator, address = ACCELERATOR_LABEL in node["Labels"], node["NodeManagerAddress"]
    return Node(node["NodeID"], resources["CPU"], has_accelerator, memory, address)


def _settled_free_resources(total: tuple[float, float]) -> tuple[float, float]:
    """Returns the free CPUs and GPUs once two readings agree, or after a second.

    Ray takes a moment to report the resources of a graph that has only just been stopped.
    """
    free, before = _cpus_and_gpus(ray.available_resources()), None
    for _ in range(4):  # A busy cluster may never settle.
        if free in (total, before):
            break
        time.sleep(_SETTLE_S)
        free, before = _cpus_and_gpus(ray.available_resources()), free
    return free


def _cpus_and_gpus(resources: dict[str, float]) -> tuple[float, float]:
    return resources.get("CPU", 0), resources.get("GPU", 0)
