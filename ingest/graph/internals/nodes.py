"""What Ray knows of a cluster, and has no public call for."""

import os
import time

import ray

_REPORTS_S = 0.3  # Nodes report what is free every 0.1 s.


def cluster_to_join() -> str | None:
    """The address that `ray.init()` would join, or None if it would start a cluster."""
    address = os.environ.get("RAY_ADDRESS") or ray._private.utils.read_ray_address()
    return None if address == "local" else address


def free_resources() -> dict[str, dict[str, float]]:
    """CPUs and GPUs by node id, including those of a stream that has only just closed."""
    state = ray._private.state
    total = _processors(state.total_resources_per_node())
    free, before = _processors(state.available_resources_per_node()), None
    for _ in range(4):  # A busy cluster may never come to rest.
        if free in (total, before):
            break
        time.sleep(_REPORTS_S)
        free, before = _processors(state.available_resources_per_node()), free
    return free


def _processors(nodes: dict[str, dict[str, float]]) -> dict[str, dict[str, float]]:
    return {node: {key: own.get(key, 0) for key in ("CPU", "GPU")} for node, own in nodes.items()}
