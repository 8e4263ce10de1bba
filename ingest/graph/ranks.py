"""Lets any one rank learn all ranks' progress, with no collective call.

Training scripts often save on rank 0 alone. So each rank posts its recent steps' progress to the
key-value store that torch.distributed runs anyway, and the saving rank reads the matching step.
"""

import json
import logging
import os
import time
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from ingest.plan.shares import Progress

logger = logging.getLogger("ingest")
_HISTORY = 512  # Batches that a rank may be ahead, as under gradient accumulation.
# How long to wait for a rank that is behind. NCCL lets a rank run on before the others have their
# batch. Without a process group, nothing keeps the ranks in step anyway.
_LAG_S, _UNGROUPED_LAG_S = 120.0, 3.0


class _Post(NamedTuple):
    batches: int = -1
    progress: Progress = 0, []
    stopped: bool = False  # No batch follows, so nobody need wait for one.


class Board:
    def __init__(self, name: str, rank: int, world_size: int) -> None:
        self._name, self._rank, self._world_size = f"ingest/{name}", rank, world_size
        self._own = _Post(0)
        self._store = _shared_store(world_size) if world_size > 1 else None

    def post(self, batches: int, progress: Progress, stopped: bool = False) -> None:
        self._own = _Post(batches, progress, stopped)
        if self._store:
            keys = [f"{self._name}/{self._rank}/{slot}" for slot in (batches % _HISTORY, "last")]
            try:
                for key in keys:
                    self._store.set(key, json.dumps(self._own))
            except dist.DistError:  # The rank that ran the store has finished.
                self._store = None

    def read(self) -> dict[int, Progress]:
        """Each rank's progress after as many batches as this one has had. Alone, only its own."""
        batches, found = self._own.batches, {self._rank: self._own.progress}
        deadline = time.monotonic() + (_LAG_S if dist.is_initialized() else _UNGROUPED_LAG_S)

        def is_behind(post: _Post) -> bool:
            return post.batches < batches and not post.stopped

        with suppress(dist.DistError):
            for rank in set(range(self._world_size)) - {self._rank} if self._store else ():
                while is_behind(post := self._posted(rank, "last")) and time.monotonic() < deadline:
                    time.sleep(0.02)
                if is_behind(post) and dist.is_initialized():
                    logger.warning(
                        "Rank %d has not taken batch %d, so this data state leaves that batch to "
                        "come again. If it belongs to this step, call dist.barrier() first.",
                        *(rank, batches),
                    )
                if post.batches > batches:
                    post = self._posted(rank, batches % _HISTORY)
                if 0 <= post.batches <= batches:  # Never a batch that this step has not trained on.
                    found[rank] = post.progress
        return found

    def _posted(self, rank: int, slot: int | str) -> _Post:
        key = f"{self._name}/{rank}/{slot}"
        if not (self._store and self._store.check([key])):
            return _Post()
        return _Post(*json.loads(self._store.get(key)))


def _shared_store(world_size: int) -> dist.Store | None:
    """The process group's store or else torchrun's, if it has the same ranks as the loader."""
    if dist.is_initialized():
        same = dist.get_world_size() == world_size
        return dist.distributed_c10d._get_default_store() if same else None
    environment = os.environ.get("TORCHELASTIC_USE_AGENT_STORE"), os.environ.get("WORLD_SIZE")
    if environment == ("True", str(world_size)):
        with suppress(dist.DistError):
            address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            return dist.TCPStore(*address, timeout=timedelta(seconds=20))
    return None
