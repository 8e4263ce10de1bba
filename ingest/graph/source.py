"""The graph's source operator. It emits tokens: numbered rows that each cause one worker task."""

import dataclasses
import functools
import uuid
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import ray
from ray.actor import ActorHandle
from ray.data import ActorPoolStrategy, DataContext, Dataset, Datasource, ReadTask
from ray.data.block import BlockMetadata

from ingest.errors import GraphExhaustedError
from ingest.graph import read_tasks
from ingest.graph.messages import ExecutionKey

if TYPE_CHECKING:  # The source's process starts sooner without the plan's imports.
    from ingest.plan.work import Tasks


class TokenSource(Datasource):
    """A datasource with one token, a row `(execution, token)`, for each block of `work`."""

    def __init__(
        self,
        coordinator: ActorHandle,
        key: ExecutionKey,
        work: "Tasks",
        max_workers: int,
    ) -> None:
        super().__init__()
        self._coordinator, self._key = coordinator, key
        self._work, self._min_tokens = ray.put(work), max(64, 2 * max_workers)
        self._max_blocks = None if key.is_persistent else work.max_blocks
        self._num_tasks = read_tasks.count_read_tasks(self._max_blocks, self._min_tokens)

    def to_dataset(self, node: str) -> Dataset:
        """Returns the tokens as a dataset with one row per Ray block. It reads on node `node`.

        This relies on undocumented behaviour of Ray Data's optimiser. When asked for more blocks
        than there are read tasks, it splits each task's output by the ratio of the two. We make
        that ratio the most tokens that a task can emit, so every row is split off.
        """
        split = read_tasks.MAX_TOKENS_PER_TASK
        if self._max_blocks is not None:
            split = max(2, min(split, self._max_blocks))
        return ray.data.read_datasource(
            self,
            override_num_blocks=self._num_tasks * split,
            compute=ActorPoolStrategy(
                size=1,
                max_tasks_in_flight_per_actor=read_tasks.MAX_CONCURRENT_TASKS,
                max_concurrent_calls_per_actor=read_tasks.MAX_CONCURRENT_TASKS,
                enable_true_multi_threading=True,
            ),
            num_cpus=0,  # It is nearly always waiting, and has to start even on a full cluster.
            label_selector={"ray.io/node-id": node},
        )

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(
        self,
        parallelism: int,
        per_task_row_limit: int | None = None,
        data_context: DataContext | None = None,
    ) -> list[ReadTask]:
        """Returns the read tasks of one execution. Ray calls it each time the dataset is run."""
        key = dataclasses.replace(self._key, execution=self._key.execution or uuid.uuid4().hex)
        is_ordered = data_context is not None and data_context.execution_options.preserve_order
        registration = self._work, self._min_tokens, is_ordered
        read = functools.partial(_read_tokens, self._coordinator, key)
        unknown = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        last = read_tasks.MAX_READ_TASKS - 1
        return [
            ReadTask(functools.partial(read, n, None if n else registration, n == last), unknown)
            for n in range(self._num_tasks)
        ]


def _read_tokens(
    coordinator: ActorHandle,
    key: ExecutionKey,
    task: int,
    registration: tuple[Any, ...] | None,
    is_at_limit: bool,
) -> Iterator[pa.Table]:
    """Runs read task number `task`: waits for its tokens, and yields them as one table.

    Args:
        registration: For the first task only, the other arguments of `Coordinator.register`.
        is_at_limit: Whether this is the last read task that a graph can have.

    Raises:
        GraphExhaustedError: Blocks remain after the last task. Ending quietly would drop them.
    """
    if registration:
        ray.get(coordinator.register.remote(key, *registration))
        if key.is_held:
            source = ray.get_runtime_context().current_actor
            ray.get(coordinator.watch_source.remote(key, source))
    while (tokens := ray.get(coordinator.get_tokens.remote(key, task))) is None:
        pass
    if is_at_limit and ray.get(coordinator.has_remaining_work.remote(key)):
        raise GraphExhaustedError(
            f"This stream has made {tokens.start:,} blocks, which is as many as one graph can. "
            "Resume it from its data state. A larger loader.block_size makes it last longer."
        )
    executions = pa.array([key.execution] * len(tokens), pa.string())
    yield pa.table({"execution": executions, "token": np.array(tokens, np.int64)})
