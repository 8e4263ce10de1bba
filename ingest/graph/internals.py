"""Every use of Ray's private API, in one place. tests/graph/test_stream.py covers each."""

import dataclasses
import os
import threading
import time
from collections.abc import Generator
from typing import Any

import ray
from ray.data import ActorPoolStrategy, DataContext, DataIterator, Dataset
from ray.data._internal.execution.backpressure_policy import (
    ENABLED_BACKPRESSURE_POLICIES_CONFIG_KEY,
    ResourceBudgetBackpressurePolicy,
)
from ray.data._internal.execution.execution_callback import ExecutionCallback
from ray.data.block import BlockAccessor

SOURCE_NAME = "plan_blocks"
_KEPT_BLOCK_STATS = 256
_LOST_S = 30


def _ends(topology: Any) -> tuple[Any, Any]:
    """The source's operator and the pool's; None in a graph that has them no longer."""
    source = next((op for op in topology if SOURCE_NAME in op.name), None)
    return source, source.output_dependencies[0] if source and source.output_dependencies else None


class _BoundedQueues(ResourceBudgetBackpressurePolicy):
    """Bounds the source and the pool by counts of blocks. Other operators keep Ray's budget.

    That budget counts bytes. It lets a source of tiny blocks run away, fills the object store with
    frames that no trainer needs yet, and with large blocks refuses the task that a trainer awaits.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._source, self._pool = _ends(self._topology)
        self._tail = [self._pool] if self._pool else []
        while self._tail and self._tail[-1].output_dependencies:
            self._tail.append(self._tail[-1].output_dependencies[0])
        if not all(op.name.startswith("split(") for op in self._tail[1:]):
            self._tail = []  # The user's own operators follow, and may need any number of blocks.

    def _slots(self) -> int:
        return 2 * sum(pool.current_size() for pool in self._pool.get_autoscaling_actor_pools())

    def max_task_output_bytes_to_read(self, op: Any) -> Any:
        if op is self._source and self._pool:
            return 0 if self._topology[op].output_queue.num_blocks > 16 + self._slots() else None
        return None if op in self._tail else super().max_task_output_bytes_to_read(op)

    def can_add_input(self, op: Any) -> Any:
        if op is not self._pool or not self._tail:
            return super().can_add_input(op)
        queued = sum(self._topology[o].total_enqueued_output_blocks() for o in self._tail)
        held, ranks = op.num_active_tasks() + queued, self._tail[-1].num_output_splits()
        room = self._resource_manager.get_global_limits().object_store_memory
        if held > ranks and held * (op.metrics.average_bytes_per_output or 0) > room:
            return False
        # Another rank's full queue must not starve one that waits.
        waiting = self._topology[self._tail[-1]].num_waiting_consumers
        starved = waiting and not op.internal_output_queue_num_blocks()
        return bool(starved or held < self._slots() + 2 * ranks)


class _Doorbells:
    """Wakes a waiting rank when its block is there.

    Ray has each waiting rank poll 100 times a second in the executor's process. Hundreds of them
    leave the executor no time, and then they all go on waiting.
    """

    def __init__(self, output: Any) -> None:
        self._output, self._take = output, output.get_output_blocking
        self._waiting: dict[int | None, threading.Event] = {}
        self._patience_s = max(0.05, output.op.num_output_splits() / 200)  # To notice the end.
        output.get_output_blocking = self._get

    def ring(self) -> None:
        for split, bell in list(self._waiting.items()):
            if self._output.output_queue.has_next(split):
                bell.set()

    def _get(self, split: int | None) -> Any:
        output = self._output
        while not (output.output_queue.has_next(split) or output._finished or output._exception):
            bell = self._waiting[split] = threading.Event()
            output._num_waiting_consumers = len(self._waiting)
            bell.wait(self._patience_s)
        self._waiting.pop(split, None)
        output._num_waiting_consumers = len(self._waiting)
        return self._take(split)


class _Endless(ExecutionCallback):
    """Fits the executor to a stream that never ends."""

    _taken, _starved_since = -1, 0.0

    def before_execution_starts(self, executor: Any) -> None:
        self._doorbells = _Doorbells(executor._output_node[1])
        source, pool = _ends(executor._topology)
        for actors in pool.get_autoscaling_actor_pools() if pool else ():
            # After an error they would live, and hold their CPUs, for as long as its traceback.
            actors.shutdown = lambda force, shutdown=actors.shutdown: shutdown(force=True)
        if pool and "fallback_strategy" in getattr(pool, "_ray_remote_args", {}):
            # The first actors, which exist by now, may move beside the trainers if their node dies.
            # Later ones wait for a CPU node, which is what makes an autoscaler add one.
            pool._ray_remote_args["fallback_strategy"] = []
        if source:
            # Otherwise its one-row blocks wait to fill a block of the usual size.
            source.override_target_max_block_size(1)
            # Ray would let it past its bound whenever the pool is idle.
            guard = executor._output_backpressure_guard
            guard.should_unblock = lambda op, ask=guard.should_unblock: op is not source and ask(op)

    def on_execution_step(self, executor: Any) -> None:
        for op in executor._topology:
            # Ray keeps these for every block it ever saw (ray-project/ray#66016).
            del getattr(op, "_output_blocks_stats", [])[:-_KEPT_BLOCK_STATS]
        self._doorbells.ring()
        self._watch_lost_workers(executor)
        if not executor._consumer_idling():
            # A trainer that pauses, to compile or to evaluate, is not a graph that hangs.
            executor._no_progress_guard._last_progress_time = time.monotonic()

    def _watch_lost_workers(self, executor: Any) -> None:
        """A lost actor's blocks wait for that very actor, for ever if there is no room for it."""
        _, pool = _ends(executor._topology)
        if not pool:
            return
        lost, taken = pool.get_actor_info().restarting, pool.metrics.num_outputs_taken
        if not lost or taken != self._taken or not executor._consumer_idling():
            self._taken, self._starved_since = taken, time.monotonic()
        elif time.monotonic() - self._starved_since > _LOST_S:
            raise RuntimeError(
                f"{lost} decode workers were lost, and the cluster has had no room to restart them "
                f"for {_LOST_S} s. Resume from the data state, which fits the pool to what is left."
            )


def make_endless(context: DataContext) -> None:
    context.set_config(ENABLED_BACKPRESSURE_POLICIES_CONFIG_KEY, [_BoundedQueues])
    context.custom_execution_callback_classes = [
        *context.custom_execution_callback_classes,
        _Endless,
    ]
    # To them, the source's endless task looks hung.
    context.issue_detectors_config = dataclasses.replace(
        context.issue_detectors_config, detectors=[]
    )
    # With the default of 2, the source yields 2 blocks per scheduling step, or 20 a second.
    context._max_num_blocks_in_streaming_gen_buffer = 32


def resize_pool(
    dataset: Dataset, worker: type, compute: ActorPoolStrategy, options: dict[str, Any]
) -> None:
    """Changes the actor pool of `worker` in a dataset that is not running yet."""
    for op in dataset._logical_plan.dag.post_order_iter():
        if getattr(op, "fn", None) is worker:
            object.__setattr__(op, "compute", compute)
            object.__setattr__(op, "ray_remote_args", options)


class WholeBlocks:
    """A stream's blocks as they finish.

    `iter_batches` would hold each back until the next had come, and drop the empty ones, which
    report what was skipped.
    """

    def __init__(self, source: DataIterator) -> None:
        self._source = source
        if (dataset := getattr(source, "_base_dataset", None)) is None:  # A shard.
            self._bundles, _, self._executor = source._to_ref_bundle_iterator()
            return
        # Not through the iterator, which would wait here for the first block.
        self._executor = dataset._current_executor = dataset._create_executor()
        self._bundles = dataset._build_bundle_iterator(self._executor)
        self._executor.set_external_consumer_bytes(0)

    def __iter__(self) -> Generator[Any, None, None]:
        try:
            for bundle in self._bundles:
                for reference in bundle.block_refs:
                    yield BlockAccessor.for_block(ray.get(reference)).to_arrow()
        finally:
            self.stop()

    def stop(self) -> None:
        """From any thread. A shard's graph stops once every rank's has."""
        if ray.is_initialized():
            self._source._on_iteration_end(self._executor)


def cluster_to_join() -> bool:
    """Whether `ray.init()` would join a cluster, rather than start one."""
    address = os.environ.get("RAY_ADDRESS") or ray._private.utils.read_ray_address()
    return address not in (None, "local")


def free_resources() -> dict[str, dict[str, float]]:
    """By node id."""
    free: dict[str, dict[str, float]] = ray._private.state.available_resources_per_node()
    return free
