"""Finds our two operators in Ray's graph."""

from typing import Any

from ray.data import ActorPoolStrategy, Dataset

_SOURCE_NAME = "plan_blocks"


def source_and_pool(topology: Any) -> tuple[Any, Any]:
    """The source's operator and the pool's; None in a graph that has them no longer."""
    source = next((op for op in topology if _SOURCE_NAME in op.name), None)
    return source, source.output_dependencies[0] if source and source.output_dependencies else None


def resize_pool(
    dataset: Dataset, worker: type, compute: ActorPoolStrategy, options: dict[str, Any]
) -> None:
    """Changes the actor pool of `worker` in a dataset that is not running yet."""
    for op in dataset._logical_plan.dag.post_order_iter():
        if getattr(op, "fn", None) is worker:
            object.__setattr__(op, "compute", compute)
            object.__setattr__(op, "ray_remote_args", options)
