"""A snapshot of what a cluster has, and has free."""

import os
import time
from dataclasses import dataclass

import ray

from ingest.graph.cluster import allowance
from ingest.graph.cluster.start import is_own_ray

ACCELERATOR_LABEL = "ray.io/accelerator-type"
_REPORTS_S = 0.25  # Nodes report what is free every 0.1 s.


@dataclass(frozen=True)
class Node:
    id: str
    cpus: float
    has_accelerator: bool = False


@dataclass(frozen=True)
class Cluster:
    nodes: tuple[Node, ...]  # Those that are alive and offer CPUs.
    free_cpus: float
    free_gpus: float = 0
    # Where Ray is ours and on this machine alone: how many workers this rank may run.
    workers_per_rank: int | None = None

    @property
    def cpus(self) -> float:
        return sum(node.cpus for node in self.nodes)


def look_at_cluster(world_size: int = 1) -> Cluster:
    nodes = tuple(
        Node(node["NodeID"], node["Resources"]["CPU"], ACCELERATOR_LABEL in node["Labels"])
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get("CPU")
    )
    total = ray.cluster_resources()
    free_cpus, free_gpus = _free_once_settled(_processors(total))
    workers = None
    if is_own_ray():
        machine = allowance.this_machine(total.get("CPU", 0), total.get("memory", 0))
        workers = allowance.workers_for_rank(machine, world_size)
        # Ray does not know that the ranks hold these GPUs, so each rank takes one rank's share.
        free_gpus = total.get("GPU", 0) / allowance.ranks_on_node(os.environ, world_size)
    return Cluster(nodes, free_cpus, free_gpus, workers)


def _free_once_settled(total: tuple[float, float]) -> tuple[float, float]:
    """The free CPUs and GPUs, including those of a stream that has only just been closed."""
    free, before = _processors(ray.available_resources()), None
    for _ in range(4):  # A busy cluster may never come to rest.
        if free in (total, before):
            break
        time.sleep(_REPORTS_S)
        free, before = _processors(ray.available_resources()), free
    return free


def _processors(resources: dict[str, float]) -> tuple[float, float]:
    return resources.get("CPU", 0), resources.get("GPU", 0)
