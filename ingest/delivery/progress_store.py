"""Lets any one rank read the progress of all ranks, with no collective call.

Training scripts often save on rank 0 alone. So each rank publishes its progress at every step to
the key-value store of torch.distributed, and the saving rank reads the records of its own step.
"""

import hashlib
import json
import logging
import os
import time
import weakref
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from ingest.plan.rank_shard import Progress

logger = logging.getLogger("ingest")
_HISTORY = 512  # Batches that a rank may be ahead, as under gradient accumulation.
# How long to wait for a rank that is behind. NCCL lets a rank run on before the others have their
# batch. Without a process group, nothing keeps the ranks in step anyway.
_LAG_TIMEOUT_S, _NO_GROUP_LAG_TIMEOUT_S = 120.0, 3.0
# A second loader of the same config has the same keys, and must not overwrite the first's records.
_publishers: "weakref.WeakValueDictionary[str, ProgressStore]" = weakref.WeakValueDictionary()
# The connections that some loader holds, by host, port and process.
_connections: "weakref.WeakValueDictionary[object, dist.Store]" = weakref.WeakValueDictionary()


class ProgressRecord(NamedTuple):
    """One rank's progress after a number of steps."""

    epoch: int
    steps: int  # The batches that the rank has taken in that epoch.
    progress: Progress
    loop_start: int = 0  # How many of those it took before its current training loop began.
    stopped: bool = False  # No batch follows, so nobody need wait for one.


class ProgressStore:
    """One rank's access to all ranks' records of one epoch.

    Its keys reuse those of the epoch before last, and of `_HISTORY` steps ago, so they are bounded.
    """

    def __init__(self, name: str, rank: int, world_size: int, start: ProgressRecord) -> None:
        """Opens the store. `name` and `start`, the record at step 0, are the same on all ranks."""
        self._name = f"ingest/{name}/{start.epoch % 2}"
        self._rank, self._world_size = rank, world_size
        self.latest = self._start = start  # `latest` is this rank's most recent record.
        self._store = shared_store(world_size)

    def catch_up(self) -> None:
        """Looks for a store if there was none, since the process group may be made after a peek."""
        if self._store is None and dist.is_initialized():
            self._store = shared_store(self._world_size)

    def publish(self, record: ProgressRecord) -> None:
        """Stores this rank's record, under its step and as the latest.

        It stores nothing if another running loader in this process has the same keys and is ahead.
        """
        self.latest = record
        prefix = f"{self._name}/{self._rank}"
        other = _publishers.get(prefix, self).latest
        is_behind_other = (other.epoch, other.steps) > (record.epoch, record.steps)
        if not self._store or (is_behind_other and not other.stopped):
            return
        _publishers[prefix] = self
        try:
            for suffix in (record.steps % _HISTORY, "last"):
                self._store.set(f"{prefix}/{suffix}", json.dumps(record))
        except dist.DistError:  # The rank that ran the store has finished.
            self._store = None

    def read(self) -> dict[int, Progress]:
        """Returns each rank's progress as of this rank's current step, by rank.

        It waits for ranks that are behind. A rank is left out if it has no usable record, as all
        others are if there is no store.
        """
        found = {self._rank: self.latest.progress}
        timeout_s = _LAG_TIMEOUT_S if dist.is_initialized() else _NO_GROUP_LAG_TIMEOUT_S
        deadline = time.monotonic() + timeout_s
        with suppress(dist.DistError):
            for rank in set(range(self._world_size)) - {self._rank} if self._store else ():
                if record := self._matching_record(rank, deadline):
                    found[rank] = record.progress
        return found

    def _matching_record(self, rank: int, deadline: float) -> ProgressRecord | None:
        """Returns another rank's record of this rank's current step, or None if it has none.

        If that rank is behind, this waits until `deadline` and then takes its latest record. It
        never returns one of a later step, since the saved weights have not been trained on those
        batches.
        """
        while True:
            last = self._fetch(rank, "last") or self._start
            wanted = self._equivalent_step(last)
            is_behind = last.steps < wanted and not last.stopped
            if not is_behind or time.monotonic() >= deadline:
                break
            time.sleep(0.02)
        if is_behind and dist.is_initialized():
            logger.warning(
                "Rank %d has not taken batch %d, so this data state leaves that batch to come "
                "again. If it belongs to this step, call dist.barrier() first.",
                *(rank, wanted),
            )
        if last.steps <= wanted:
            return None if is_behind and last is self._start else last
        earlier = self._fetch(rank, wanted % _HISTORY)
        return earlier if earlier and earlier.steps <= wanted else None

    def _equivalent_step(self, other: ProgressRecord) -> int:
        """Returns this rank's current step, as counted by the rank that published `other`.

        If one rank took 3 batches alone before the training loop, its step 5 is the others' step 2.
        So steps are counted from each rank's `loop_start`. But those also differ for a moment when
        all ranks begin a new loop, since a rank updates its `loop_start` only on the loop's second
        batch. Until the other rank is past that batch, the plain counts are compared.
        """
        this = self.latest
        earlier, later = sorted([this, other], key=lambda record: record.loop_start)
        if earlier.steps <= later.loop_start + 1:
            return this.steps
        return this.steps - this.loop_start + other.loop_start

    def _fetch(self, rank: int, suffix: int | str) -> ProgressRecord | None:
        """Returns a rank's record of this epoch under a step's number or "last", or else None."""
        key = f"{self._name}/{rank}/{suffix}"
        if not (self._store and self._store.check([key])):
            return None
        record = ProgressRecord(*json.loads(self._store.get(key)))
        return record if record.epoch == self._start.epoch else None


def shared_key(*values: object) -> str:
    """Returns a key that depends only on the JSON `values`, and so is the same on all ranks."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]


def set_if_absent(name: str, value: str, world_size: int) -> str:
    """Stores `value` unless another rank has already set `name`, and returns the stored value.

    No rank waits for another. Without a shared store, it returns `value`.
    """
    if store := shared_store(world_size):
        with suppress(dist.DistError):
            return store.compare_set(f"ingest/{name}", "", value).decode()
    return value


def shared_store(world_size: int) -> dist.Store | None:
    """Returns torchrun's store, or else the process group's, if it has `world_size` ranks.

    torchrun's comes first, since one rank may use it before the process group and another after.
    """
    if world_size == 1 or (dist.is_initialized() and dist.get_world_size() != world_size):
        return None
    environment = os.environ.get("TORCHELASTIC_USE_AGENT_STORE"), os.environ.get("WORLD_SIZE")
    if environment == ("True", str(world_size)):
        return _store_at_master_address()
    if not dist.is_initialized():
        return None
    if dist.group.WORLD and hasattr(dist.group.WORLD, "get_group_store"):
        return dist.group.WORLD.get_group_store()
    return _store_at_master_address()  # For torch 2.7, which openpi pins.


def _store_at_master_address() -> dist.Store | None:
    """Connects to the store at MASTER_ADDR and MASTER_PORT. Returns None if there is none."""
    with suppress(KeyError, dist.DistError):
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        key = *address, os.getpid()
        if (store := _connections.get(key)) is None:
            store = _connections[key] = dist.TCPStore(*address, timeout=timedelta(seconds=20))
        return store
    return None
