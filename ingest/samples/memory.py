"""Divides a loader's memory budget among the trainer's batches, the workers and the object store.

The budget only decides how many samples a worker makes at a time, and how many workers there may
be. It never affects the plan, so ranks with unlike memory still agree on who gets which sample.
"""

import math
import os
from dataclasses import dataclass, replace

from ingest import node_limits
from ingest.catalog import Catalog
from ingest.config import LoaderConfig
from ingest.errors import SetupError

GB = 1 << 30
DEFAULT_SHARE = 0.75  # Of the memory that the job may use. The rest is left to the trainer.
# The object store's limit, in blocks. Undocumented in Ray: it counts each task in flight as about
# two blocks, and reserves a quarter of the limit for the source, which needs none of it.
STORE_BLOCKS_PER_WORKER, STORE_SPARE_BLOCKS, _STORE_USED = 8, 8, 0.75

# Processes, without any samples in them.
_RAY_BYTES = 500 << 20  # A private Ray, with a graph's source and coordinator.
_TABULAR_WORKER_BYTES, _CAMERA_WORKER_BYTES = 250 << 20, 500 << 20
_TRAINER_CODE_BYTES = 500 << 20  # More in a worker that imports a trainer for `map_sample`.

_BLOCKS_IN_WORKER = 3  # It makes two at once, and a transform copies one of them.
# Beside the queue: the batch in use, the one before it, and the blocks of the next one.
_BATCHES_IN_TRAINER = 3
_QUEUE_SHARE, MAX_QUEUED_BATCHES = 0.15, 5
_INDEX_BYTES = 64  # Per frame, in a video's index or an episode's standard columns.
_MIN_BLOCK_BYTES = 16 << 20  # Smaller blocks would save little, and Ray's cost per task dominates.


@dataclass(frozen=True)
class MemoryPlan:
    """The sizes of one rank's loader. All but `block_size` are in bytes."""

    budget: int
    sample: int
    block_size: int  # The most samples that a worker makes in one task.
    process: int  # A worker without blocks, but with its in-memory cache.
    batches: int  # All that the trainer's process holds.
    ray: int  # This rank's part of Ray's own processes.

    @property
    def block(self) -> int:
        return self.block_size * self.sample

    @property
    def worker(self) -> int:
        """One worker with its blocks, including those in the object store."""
        blocks = _BLOCKS_IN_WORKER + _STORE_USED * STORE_BLOCKS_PER_WORKER
        return self.process + int(blocks * self.block)

    @property
    def max_workers(self) -> int:
        """How many workers fit in the budget. It may be 0."""
        return max(0, (self.budget - self.total(1)) // self.worker + 1)

    def total(self, workers: int) -> int:
        """Returns the estimated peak of the loader with so many workers, or with no Ray for 0."""
        if not workers:
            return self.batches + 2 * self.block
        spare = int(_STORE_USED * STORE_SPARE_BLOCKS * self.block)
        return self.batches + self.ray + spare + workers * self.worker

    def summary(self) -> dict[str, int]:
        """Returns the figures that `describe` and `bench` report."""
        sizes = {"sample": self.sample, "block": self.block, "worker": self.worker}
        sizes |= {"batches": self.batches, "budget": self.budget}
        counts = {"block_size": self.block_size, "max_workers": self.max_workers}
        return {f"{name}_bytes": size for name, size in sizes.items()} | counts


def budget_bytes(loader: LoaderConfig, world_size: int) -> int:
    """Returns `loader.memory_gb` in bytes, or by default a rank's part of the job's memory."""
    if loader.memory_gb:
        return int(loader.memory_gb * GB)
    ranks = node_limits.ranks_on_node(os.environ, world_size)
    return int(DEFAULT_SHARE * node_limits.memory_limit() / ranks)


def queue_bytes(loader: LoaderConfig, world_size: int) -> int:
    """Returns how many bytes of batches may be ready ahead of the trainer. One batch always may."""
    return int(_QUEUE_SHARE * budget_bytes(loader, world_size))


def plan_memory(
    catalog: Catalog,
    block_size: int,
    world_size: int = 1,
    *,
    has_map_sample: bool = False,
    delivered_bytes: int = 0,
) -> MemoryPlan:
    """Returns the plan with the largest blocks that leave room for the first workers.

    Args:
        block_size: The samples in each of the rank's blocks. Workers may make those in parts.
        has_map_sample: Whether the workers run a trainer's code.
        delivered_bytes: The size of a finished sample, if one was measured. A transform may have
            made it larger or smaller than the streams say.
    """
    loader, sample = catalog.config.loader, max(catalog.sample_bytes, delivered_bytes)
    batch = loader.batch_size * (delivered_bytes or sample)
    queue = queue_bytes(loader, world_size)
    queued = min(MAX_QUEUED_BATCHES, max(1, queue // batch)) * (loader.decode_workers != 0)
    batches = batch * (_BATCHES_IN_TRAINER + queued)
    if has_map_sample and not delivered_bytes:  # It often gets full-size frames, and shrinks them.
        batches = min(batches, queue)
    process = _CAMERA_WORKER_BYTES if catalog.has_cameras else _TABULAR_WORKER_BYTES
    process += has_map_sample * _TRAINER_CODE_BYTES + _cached_bytes(catalog)
    plan = MemoryPlan(
        budget=budget_bytes(loader, world_size),
        sample=sample,
        block_size=block_size,
        process=process,
        batches=batches,
        ray=_RAY_BYTES // node_limits.ranks_on_node(os.environ, world_size),
    )
    workers = 2 if loader.decode_workers is None else loader.decode_workers
    while plan.total(workers) > plan.budget and plan.block > max(_MIN_BLOCK_BYTES, sample):
        plan = replace(plan, block_size=math.ceil(plan.block_size / 2))
    return plan


def require_room(plan: MemoryPlan, loader: LoaderConfig, workers: int, world_size: int) -> None:
    """Raises `SetupError` unless the trainer's batches and so many workers fit in the budget."""
    # If no launcher says how many ranks share this node, the budget assumes that all do. That is
    # no reason to refuse, since each may have a node to itself.
    is_known = node_limits.stated_ranks_on_node(os.environ) is not None
    budget = plan.budget if is_known or world_size == 1 else budget_bytes(loader, 1)
    if plan.total(workers) <= budget:
        return
    if workers > 1 and plan.total(1) <= budget:
        fitting = replace(plan, budget=budget).max_workers
        remedy = f"Lower loader.decode_workers to {fitting}"
    elif workers and plan.total(0) <= budget and plan.batches < budget / 4:
        remedy = "Set loader.decode_workers: 0, which needs no Ray"
    else:
        remedy = "Lower loader.batch_size, or give the cameras a smaller size or fewer frames"
    origin = "loader.memory_gb"
    if not loader.memory_gb:
        origin = f"{DEFAULT_SHARE:.0%} of the memory that this rank may use"
    each = f", and {plan.worker / GB:,.2f} GB for each of {workers} worker{'s' * (workers > 1)}"
    raise SetupError(
        f"The loader needs about {plan.total(workers) / GB:,.2f} GB of memory, including "
        f"{plan.batches / GB:,.2f} GB for the trainer's batches{each if workers else ''}. Its "
        f"budget is {budget / GB:,.2f} GB, which is {origin}. {remedy}, or raise loader.memory_gb "
        "if the job has the memory."
    )


def _cached_bytes(catalog: Catalog) -> int:
    """Returns what a worker's in-memory cache will hold once it has seen every episode."""
    total = 0
    for dataset in catalog.datasets:
        numbers = sum(math.prod(f.shape) for f in dataset.features.values() if not f.is_camera)
        row = 8 * numbers + _INDEX_BYTES * (1 + len(dataset.cameras))
        total += row * int(dataset.episodes.length.sum())
    return min(total, catalog.config.loader.cache_mb << 20)
