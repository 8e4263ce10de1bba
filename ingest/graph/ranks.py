"""Lets any one rank learn all ranks' progress, with no collective call.

Training scripts often save on rank 0 alone. So each rank posts its last few steps' progress to the
key-value store that torch.distributed runs anyway, and the saving rank reads the matching step.
"""

import json
import os
import time
from collections import deque
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from ingest.plan.shares import Progress

_HISTORY = 8
_LAG_S = 3.0


class Board:
    def __init__(self, name: str, rank: int, world_size: int) -> None:
        self._rank, self._world_size = rank, world_size
        self._name = f"ingest/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}"
        self._history: deque[tuple[int, Progress]] = deque(maxlen=_HISTORY)
        self._store = None
        running = dist.is_initialized() or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        same_ranks = os.environ.get("WORLD_SIZE") == str(world_size) and "MASTER_PORT" in os.environ
        if world_size > 1 and running and same_ranks:
            with suppress(dist.DistError):
                address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
                self._store = dist.TCPStore(*address, timeout=timedelta(seconds=20))

    def post(self, batches: int, progress: Progress) -> None:
        self._history.append((batches, progress))
        if self._store:
            try:
                self._store.set(f"{self._name}/{self._rank}", json.dumps(list(self._history)))
            except dist.DistError:  # The rank that ran the store has finished.
                self._store = None

    def read(self) -> dict[int, Progress]:
        """Each rank's progress after as many batches as this one has had. Alone, only its own."""
        batches, own = self._history[-1]
        found, deadline = {self._rank: own}, time.monotonic() + _LAG_S
        with suppress(dist.DistError):
            for rank in set(range(self._world_size)) - {self._rank} if self._store else ():
                history = self._posted(rank)
                while (not history or history[-1][0] < batches) and time.monotonic() < deadline:
                    time.sleep(0.02)
                    history = self._posted(rank)
                if history:
                    earlier = [progress for count, progress in history if count <= batches]
                    found[rank] = earlier[-1] if earlier else history[0][1]
        return found

    def _posted(self, rank: int) -> list[tuple[int, Progress]]:
        key = f"{self._name}/{rank}"
        return json.loads(self._store.get(key)) if self._store and self._store.check([key]) else []
