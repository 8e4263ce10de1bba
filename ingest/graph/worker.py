"""The worker actor. For each token (a numbered row from the source) it makes a block of samples."""

import dataclasses
import functools
import gc
import os
import sys
import threading
import time
import uuid
from contextlib import nullcontext, suppress

import pyarrow as pa
import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError

from ingest.errors import IngestError
from ingest.graph import tables
from ingest.graph.messages import Event, ExecutionKey
from ingest.graph.tracker import HEARTBEAT_S
from ingest.node_limits import set_cpu_affinity
from ingest.plan.work import BlockSpec
from ingest.samples.maker import BlockCancelled, BlockMaker
from ingest.samples.pipeline import Pipeline
from ingest.samples.report import Report
from ingest.storage.cache.node_cache import NodeCache


class ReadAndDecode:
    """The callable of `map_batches`. Two threads call it, so one reads while the other decodes."""

    def __init__(
        self,
        pipeline: Pipeline,
        coordinator: ActorHandle,
        key: ExecutionKey,
        cores: list[int] | None,
        is_ordered: bool,
        will_decode: bool,
        other_homes: tuple[str, ...],
    ) -> None:
        if cores:
            set_cpu_affinity(cores)
        NodeCache.is_guest = ray.get_runtime_context().get_node_id() in other_homes
        self._pipeline, self._coordinator, self._key = pipeline, coordinator, key
        self._maker = BlockMaker(
            pipeline.catalog,
            pipeline.transforms,
            pipeline.map_sample,
            uses_caches=True,
            logs_skips=not key.is_run_by_ingest,
        )
        _warm_up(self._maker, will_decode or pipeline.catalog.config.loader.frame_cache_gb == 0)
        self._is_ordered = is_ordered
        self._consumer_epoch = 0  # Blocks of earlier epochs are cancelled.
        self._name = uuid.uuid4().hex
        self._first_call = threading.Lock()  # Never released, so only one call acquires it.
        self._warned_datasets: set[str] = set()
        if key.is_held:
            coordinator.worker_ready.remote(key)

    def __call__(self, row: pa.Table) -> pa.Table:
        """Takes a table of one token, and returns its block as a table of one row per sample."""
        key = dataclasses.replace(self._key, execution=row["execution"][0].as_py())
        token = row["token"][0].as_py()
        if self._first_call.acquire(blocking=False):  # Only a token names the execution.
            actor = ray.get_runtime_context().current_actor
            threading.Thread(target=self._heartbeat_loop, args=[key, actor], daemon=True).start()
        with self._maker.decode_lock.priority(token) if self._is_ordered else nullcontext():
            return self._process_token(key, token)

    def _process_token(self, key: ExecutionKey, token: int) -> pa.Table:
        """Asks the coordinator which block to make, makes it, and reports it as finished.

        The table is empty if the block's epoch was abandoned, or if an error was sent to the
        consumer through the coordinator.
        """
        spec = ray.get(self._coordinator.start_block.remote(key, token, self._name))
        if spec == "stop":  # The consumer has to be woken, and Ray would drop an empty table.
            return pa.table({"stopped": [True]})
        table, event = pa.table({}), None
        try:
            if spec != "drop":
                table, event = self._make_block(spec)
        except BlockCancelled:
            pass
        except IngestError as error:
            if not key.is_run_by_ingest:  # There may be no consumer that polls for events.
                raise
            # If it were raised here, Ray would log it with tracebacks before the consumer saw it.
            event = Event(spec.epoch, error=error.with_context(""))
        finally:
            ray.get(self._coordinator.finish_block.remote(key, token, event))
        return table

    def _make_block(self, spec: BlockSpec) -> tuple[pa.Table, Event | None]:
        """Reads and decodes a block. Returns it, and an event if it has skips or new warnings."""
        report = Report()
        with report.timing("plan"):
            samples = self._pipeline.samples(spec)
        columns = self._maker.make(samples, report, lambda: spec.epoch >= self._consumer_epoch)
        if "torch" in sys.modules:
            _settle_torch()
        with report.timing("pack"):
            table = tables.to_table(columns)
        event = None
        if report.skipped or report.announcement or report.warnings.keys() - self._warned_datasets:
            self._warned_datasets |= report.warnings.keys()
            event = Event(spec.epoch, report.model_dump_json(exclude=tables.COST_FIELDS))
        return tables.with_metadata(table, spec.epoch, report), event

    def _heartbeat_loop(self, key: ExecutionKey, actor: ActorHandle) -> None:
        """Sends heartbeats from a thread, and kills this actor if it outlives its stopped graph.

        In a persistent graph, the wait between heartbeats is a long poll for the consumer's epoch.
        So the blocks of an abandoned epoch are cancelled at once.
        """
        with suppress(RayError):
            while ray.get(self._coordinator.heartbeat.remote(key, self._name)):
                if key.is_persistent:
                    epoch = self._coordinator.wait_for_next_epoch.remote(key, self._consumer_epoch)
                    self._consumer_epoch = ray.get(epoch)
                else:
                    time.sleep(HEARTBEAT_S)
            ray.kill(actor)


def _warm_up(maker: BlockMaker, will_decode: bool) -> None:
    """Imports what blocks will need, and exempts those objects from garbage collection."""
    # A worker has one CPU. torch reads these when it is imported, which may be during a block.
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
    gc.disable()
    try:
        maker.warm_up(will_decode)
        gc.freeze()
    finally:
        gc.enable()
    if "torch" in sys.modules:
        _settle_torch()


@functools.cache
def _settle_torch() -> None:
    """Limits torch to one thread, and exempts its objects from garbage collection.

    Otherwise each full collection would spend tenths of a second on them.
    """
    import torch  # This waits, if the other thread is still importing it.

    torch.set_num_threads(1)
    gc.freeze()
