"""The pool's actor, which turns a ticket into a block of samples."""

import dataclasses
import functools
import gc
import importlib
import threading
import time
import uuid
from contextlib import nullcontext, suppress
from typing import Any

import pyarrow as pa
import ray
from ray.exceptions import RayError

from ingest.errors import IngestError
from ingest.graph import tables
from ingest.graph.cluster.allowance import move_to_cores
from ingest.graph.ledger import HEARTBEAT_S
from ingest.graph.messages import Address, Notice
from ingest.plan.work import BlockSpec
from ingest.samples.maker import BlockCancelled, BlockMaker
from ingest.samples.pipeline import Pipeline
from ingest.samples.report import Report


class ReadAndDecode:
    """Two threads call it, so that one block is read while another is decoded."""

    def __init__(
        self,
        pipeline: Pipeline,
        gate: Any,
        address: Address,
        cores: list[int] | None,
        is_ordered: bool,
    ) -> None:
        if cores:
            move_to_cores(cores)
        self._pipeline, self._gate, self._address = pipeline, gate, address
        self._maker = BlockMaker(
            pipeline.catalog, pipeline.transforms, pipeline.map_sample, uses_caches=True
        )
        self._is_ordered = is_ordered
        self._oldest_wanted = 0  # The reader has abandoned all epochs before this one.
        self._name = uuid.uuid4().hex
        self._first_call = threading.Lock()
        self._warned: set[str] = set()

    def __call__(self, row: pa.Table) -> pa.Table:
        address = dataclasses.replace(self._address, execution=row["execution"][0].as_py())
        ticket = row["ticket"][0].as_py()
        if self._first_call.acquire(blocking=False):
            actor = ray.get_runtime_context().current_actor
            threading.Thread(target=self._beat, args=[address, actor], daemon=True).start()
        with self._maker.turns.in_line(ticket) if self._is_ordered else nullcontext():
            return self._trade(address, ticket)

    def _trade(self, address: Address, ticket: int) -> pa.Table:
        spec = ray.get(self._gate.begin.remote(address, ticket, self._name))
        if spec == "stop":  # Ray hands the reader no empty table, and it has to be woken.
            return pa.table({"stopped": [True]})
        table, notice = pa.table({}), None
        try:
            if spec != "drop":
                table, notice = self._make(spec)
        except BlockCancelled:
            pass
        except IngestError as error:
            if not address.has_own_reader:
                raise
            # Raised here, it would be logged by Ray, with tracebacks, before the reader saw it.
            notice = Notice(spec.epoch, error=error.with_context(""))
        finally:
            ray.get(self._gate.finish.remote(address, ticket, notice))
        return table

    def _make(self, spec: BlockSpec) -> tuple[pa.Table, Notice | None]:
        if self._pipeline.catalog.has_cameras:
            _import_decoder()  # Not in the constructor, whose errors Ray reports as a dead actor.
        report = Report()
        with report.timing("plan"):
            samples = self._pipeline.samples(spec)
        columns = self._maker.make(samples, report, lambda: spec.epoch >= self._oldest_wanted)
        with report.timing("pack"):
            table = tables.to_table(columns)
        notice = None
        if report.skipped or report.announcement or report.warnings.keys() - self._warned:
            self._warned |= report.warnings.keys()
            notice = Notice(spec.epoch, report.model_dump_json(exclude=tables.COSTS))
        return tables.with_notes(table, spec.epoch, report), notice

    def _beat(self, address: Address, actor: Any) -> None:
        """Tells the gate that this worker lives, and ends it if it is stuck in a stopped graph."""
        with suppress(RayError):
            while ray.get(self._gate.heartbeat.remote(address, self._name)):
                self._rest(address)
            ray.kill(actor)

    def _rest(self, address: Address) -> None:
        """Until the next heartbeat, or until the reader begins another epoch of its sampler."""
        if address.is_refillable:
            news = self._gate.epoch_after.remote(address, self._oldest_wanted)
            self._oldest_wanted = ray.get(news)
        else:
            time.sleep(HEARTBEAT_S)


@functools.cache
def _import_decoder() -> None:
    """Keeps torch's objects from the cycle collector, which takes tenths of a second over them."""
    gc.disable()
    try:
        importlib.import_module("ingest.samples.cameras.decoding")
        importlib.import_module("torch").set_num_threads(1)  # A worker has one CPU.
        gc.freeze()
    finally:
        gc.enable()
