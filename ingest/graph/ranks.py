"""Lets any one rank learn all ranks' progress, with no collective call.

Training scripts often save on rank 0 alone. So each rank posts its recent steps' progress to the
key-value store that torch.distributed runs anyway, and the saving rank reads the matching step.
"""

import json
import os
import time
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from ingest.plan.shares import Progress

_HISTORY = 512  # Batches that a rank may be ahead, as under gradient accumulation.
_LAG_S = 3.0


class Board:
    def __init__(self, name: str, rank: int, world_size: int) -> None:
        self._rank, self._world_size = rank, world_size
        self._name = f"ingest/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}"
        self._own: tuple[int, Progress] = 0, (0, [])
        self._store = None
        running = dist.is_initialized() or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        same_ranks = os.environ.get("WORLD_SIZE") == str(world_size) and "MASTER_PORT" in os.environ
        if world_size > 1 and running and same_ranks:
            with suppress(dist.DistError):
                address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
                self._store = dist.TCPStore(*address, timeout=timedelta(seconds=20))

    def post(self, batches: int, progress: Progress) -> None:
        self._own = batches, progress
        if self._store:
            keys = [f"{self._name}/{self._rank}/{slot}" for slot in (batches % _HISTORY, "last")]
            try:
                for key in keys:
                    self._store.set(key, json.dumps(self._own))
            except dist.DistError:  # The rank that ran the store has finished.
                self._store = None

    def read(self) -> dict[int, Progress]:
        """Each rank's progress after as many batches as this one has had. Alone, only its own."""
        batches, own = self._own
        found, deadline = {self._rank: own}, time.monotonic() + _LAG_S
        with suppress(dist.DistError):
            for rank in set(range(self._world_size)) - {self._rank} if self._store else ():
                count, progress = self._posted(rank, "last")
                while count < batches and time.monotonic() < deadline:
                    time.sleep(0.02)
                    count, progress = self._posted(rank, "last")
                if count > batches:
                    count, progress = self._posted(rank, batches % _HISTORY)
                if 0 <= count <= batches:  # Never a batch that this step has not trained on.
                    found[rank] = progress
        return found

    def _posted(self, rank: int, slot: int | str) -> tuple[int, Progress]:
        key = f"{self._name}/{rank}/{slot}"
        if not (self._store and self._store.check([key])):
            return -1, (0, [])
        count, progress = json.loads(self._store.get(key))
        return count, progress
