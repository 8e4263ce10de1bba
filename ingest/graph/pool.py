"""Sizes and places the pool of workers from what the cluster has free."""

from dataclasses import dataclass
from typing import Any

import ray
from ray.data import ActorPoolStrategy

from ingest.config import LoaderConfig
from ingest.errors import SetupError
from ingest.graph.internals import free_resources

_ACCELERATOR = "ray.io/accelerator-type"
_MOST_SHARED = 8
_MOST = 100_000


@dataclass(frozen=True)
class PoolRequest:
    loader: LoaderConfig
    sharers: int = 1  # Streams, one per rank, that start at once and divide the CPUs.
    blocks: int | None = None  # Of a finite stream; more workers than that would only idle.

    def resolve(self) -> tuple[ActorPoolStrategy, dict[str, Any]]:
        """The pool's size and its actors' options. Some actor always fits, so nothing hangs."""
        loader = self.loader
        options: dict[str, Any] = {"runtime_env": loader.runtime_env} if loader.runtime_env else {}
        nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        total = int(sum(node["Resources"]["CPU"] for node in nodes))
        if total < (loader.decode_workers or 1):
            raise SetupError(
                f"Reading needs {loader.decode_workers or 1} CPUs, one per worker, but the cluster "
                f"has {total}. Lower loader.decode_workers, or add CPU nodes."
            )
        on_gpu = loader.decode_device == "cuda"
        marks = {node["Labels"].get(_ACCELERATOR) for node in nodes}
        if None in marks and len(marks) > 1 and not on_gpu:
            nodes = [node for node in nodes if _ACCELERATOR not in node["Labels"]]
            options["label_selector"] = {_ACCELERATOR: f"!in({','.join(sorted(marks - {None}))})"}
            options["fallback_strategy"] = [{"label_selector": {}}]

        available = free_resources()
        free = [available.get(node["NodeID"], {}) for node in nodes]
        fits = sum(int(node.get("CPU", 0)) for node in free) // self.sharers
        # With no CPU free, workers reserve none, and share the trainers' cores.
        size = loader.decode_workers or fits or max(1, min(total // self.sharers, _MOST_SHARED))
        size = max(1, min(size, self.blocks or size))
        if on_gpu:
            options["num_gpus"] = loader.decode_gpu_share
            size = min(size, self._gpu_slots(free))
        options["num_cpus"] = 1 if size <= fits else 0
        grows = options["num_cpus"] and not (loader.decode_workers or on_gpu or self.sharers > 1)
        strategy = ActorPoolStrategy(
            min_size=size,
            max_size=max(size, min(_MOST, self.blocks or _MOST)) if grows else size,
            # Both run at once: a block that only queued would wait for a slow one before it.
            max_tasks_in_flight_per_actor=2,
            max_concurrent_calls_per_actor=2,
            enable_true_multi_threading=True,
        )
        return strategy, options

    def _gpu_slots(self, free: list[dict[str, float]]) -> int:
        share = self.loader.decode_gpu_share
        slots = sum(int(node.get("GPU", 0) / share) for node in free) // self.sharers
        if not slots:
            raise SetupError(
                f"loader.decode_device: cuda needs {share:g} of a GPU per worker, and no GPU is "
                "free. Leave one without a trainer, or set loader.decode_device: cpu."
            )
        return slots
