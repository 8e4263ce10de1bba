"""The graph's source. It emits tickets, each a table of one row and so one task for the pool."""

import dataclasses
import functools
import uuid
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import ray
from ray.data import ActorPoolStrategy, DataContext, Dataset, Datasource, ReadTask
from ray.data.block import BlockMetadata

from ingest.errors import LostWorkerError
from ingest.graph.chapters import CHAPTERS, LONGEST, MOST_AT_ONCE, chapters_for
from ingest.graph.messages import Address, Meeting

if TYPE_CHECKING:  # The source's process starts sooner without the plan's imports.
    from ingest.plan.work import Work


def tickets(
    gate: Any, address: Address, work: "Work", workers: int, node: str, meeting: Meeting | None
) -> Dataset:
    """A dataset with one ticket for each block of `work`. Its tasks run on `node`.

    Each read task returns one table, its chapter. Asked for more blocks than there are tasks, Ray
    splits each table by the ratio of the two. That ratio is the length of the longest chapter, so
    every row becomes a block of its own.
    """
    blocks = None if address.is_refillable else work.max_blocks
    source = Tickets(gate, address, work, max(64, 2 * workers), blocks, meeting)
    longest = LONGEST if blocks is None else max(2, min(LONGEST, blocks))
    return ray.data.read_datasource(
        source,
        override_num_blocks=source.chapters * longest,
        compute=ActorPoolStrategy(
            size=1,
            max_tasks_in_flight_per_actor=MOST_AT_ONCE,
            max_concurrent_calls_per_actor=MOST_AT_ONCE,
            enable_true_multi_threading=True,
        ),
        num_cpus=0,  # It sleeps nearly always, and has to start on a full cluster.
        label_selector={"ray.io/node-id": node},
    )


class Tickets(Datasource):
    def __init__(
        self,
        gate: Any,
        address: Address,
        work: "Work",
        shortest: int,
        blocks: int | None,
        meeting: Meeting | None,
    ) -> None:
        super().__init__()
        self.chapters = chapters_for(blocks, shortest)
        self._gate, self._address, self._meeting = gate, address, meeting
        self._work, self._shortest = ray.put(work), shortest

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(
        self,
        parallelism: int,
        per_task_row_limit: int | None = None,
        data_context: DataContext | None = None,
    ) -> list[ReadTask]:
        """Ray calls this anew for each execution, so each gets its own name at the gate."""
        address = self._address
        if not address.execution:
            address = dataclasses.replace(address, execution=uuid.uuid4().hex)
        is_ordered = data_context is not None and data_context.execution_options.preserve_order
        opening = self._work, self._shortest, is_ordered, self._meeting
        unknown = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        return [
            ReadTask(
                functools.partial(
                    _read_chapter, self._gate, address, number, None if number else opening
                ),
                unknown,
            )
            for number in range(self.chapters)
        ]


def _read_chapter(
    gate: Any, address: Address, number: int, opening: tuple[Any, int, bool, Meeting | None] | None
) -> Iterator[pa.Table]:
    if opening:
        ray.get(gate.open.remote(address, *opening))
    while (chapter := ray.get(gate.chapter.remote(address, number))) is None:
        pass
    if number == CHAPTERS - 1 and len(chapter) == LONGEST:
        raise LostWorkerError(
            f"This stream has made {chapter.start:,} blocks, which is as many as one graph can. "
            "Resume it from its data state. A larger loader.block_size makes it last longer."
        )
    executions = pa.array([address.execution] * len(chapter), pa.string())
    yield pa.table({"execution": executions, "ticket": np.array(chapter, np.int64)})
