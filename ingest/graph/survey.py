"""Gives each of Ray Train's ranks a home node, and finds out what those nodes have cached."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError

from ingest.config import LoaderConfig
from ingest.delivery.nodes import group_ranks
from ingest.graph.cluster.homes import choose_homes, room_on_nodes
from ingest.graph.cluster.ray_internals import free_cpus_by_node
from ingest.graph.cluster.resources import Cluster
from ingest.plan.placement import Node
from ingest.plan.plan import Plan
from ingest.storage.cache import note

logger = logging.getLogger("ingest")
_TIMEOUT_S = 30.0


@dataclass(frozen=True)
class Survey:
    """Where the ranks of one worker group are, and which of them share a cache."""

    trainers: Sequence[str]  # For each rank, the id of its trainer's node.
    homes: Sequence[str]  # For each rank, the id of the node that its workers start on.
    nodes: Sequence[Node]

    @classmethod
    def take(cls, trainers: Sequence[str], cluster: Cluster, loader: LoaderConfig) -> "Survey":
        """Asks the nodes for their caches. One that does not answer counts as an empty one."""
        ranks = len(trainers)
        if ranks == 1 or len(cluster.nodes) <= 1:
            return cls(trainers, trainers, [Node(tuple(range(ranks)))])
        room = room_on_nodes(cluster, free_cpus_by_node(), loader, ranks)
        if len(set(homes := choose_homes(trainers, room))) == 1:
            return cls(trainers, homes, [Node(tuple(range(ranks)))])
        asked = homes if set(homes) <= set(trainers) else [*room, *homes]
        caches = _on_nodes(note.describe_cache, dict.fromkeys(asked, (loader.cache_dir,)))
        homes = choose_homes(trainers, room, {node for node in caches if caches[node][1]})
        if silent := sorted(set(homes) - caches.keys()):
            logger.warning(
                "Warning: The nodes %s did not say what they have cached, so they may get other "
                "frames than before.",
                ", ".join(silent),
            )
        nodes = group_ranks([caches.get(home, (home, ())) for home in homes])
        return cls(trainers, homes, list(nodes.values()))

    def is_current(self, trainers: Sequence[str], cluster: Cluster) -> bool:
        """Returns whether the trainers are where they were, and all homes are still there."""
        alive = {*trainers, *(node.id for node in cluster.nodes)}
        return trainers == self.trainers and set(self.homes) <= alive

    def remember(self, plan: Plan, cache_dir: str | None) -> None:
        """Notes in each home's cache which shards it has, if it has only some."""
        if plan.shards > 1 and len(self.nodes) > 1:
            notes = {self.homes[n.ranks[0]]: (cache_dir, plan.holding(n.ranks)) for n in self.nodes}
            _on_nodes(note.write_holding, notes)


def _on_nodes(
    function: Callable[..., Any], arguments: Mapping[str, tuple[Any, ...]]
) -> dict[str, Any]:
    """Calls a function on each node, and returns the results that come in time."""
    remote = ray.remote(num_cpus=0, max_retries=0, scheduling_strategy="DEFAULT")(function)
    calls = {
        remote.options(label_selector={"ray.io/node-id": node}).remote(*own): node
        for node, own in arguments.items()
    }
    ready, late = ray.wait(list(calls), num_returns=len(calls), timeout=_TIMEOUT_S)
    for call in late:
        ray.cancel(call)
    results = {}
    for call in ready:
        with suppress(RayError):
            results[calls[call]] = ray.get(call)
    return results
