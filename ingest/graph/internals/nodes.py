"""What Ray knows of a cluster, and has no public call for."""

import os

import ray


def cluster_to_join() -> str | None:
    """The address that `ray.init()` would join, or None if it would start a cluster."""
    address = os.environ.get("RAY_ADDRESS") or ray._private.utils.read_ray_address()
    return None if address == "local" else address


def free_resources() -> dict[str, dict[str, float]]:
    """By node id."""
    free: dict[str, dict[str, float]] = ray._private.state.available_resources_per_node()
    return free
