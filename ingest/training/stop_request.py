"""Makes all ranks leave the loop after the same step, once rank 0 has seen the driver's request."""

import threading
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from ingest.training.run_dir import STOP_REQUEST, RunDir

_POLL_S = 0.5


class StopRequest:
    """A trainer's view of the driver's stop request, which all ranks see at the same step."""

    def __init__(self, run_dir: RunDir, group: Any) -> None:
        self._group, self._flag = group, torch.zeros(1)
        self._exchange: dist.Work | None = None
        self._is_seen, self._is_closed = threading.Event(), threading.Event()
        if dist.get_rank() == 0:
            threading.Thread(target=self._watch, args=[run_dir], daemon=True).start()

    def is_requested(self) -> bool:
        """Returns whether to stop. All ranks must call it once in each step.

        It reads the previous step's broadcast, so that no rank waits.
        """
        if self._exchange is not None:
            self._exchange.wait()
            if self._flag.item():
                return True
        self._flag.fill_(self._is_seen.is_set())
        self._exchange = dist.broadcast(self._flag, 0, self._group, async_op=True)
        return False

    def close(self) -> None:
        self._is_closed.set()

    def _watch(self, run_dir: RunDir) -> None:
        while not (self._is_closed.wait(_POLL_S) or self._is_seen.is_set()):
            with suppress(OSError):  # The checkpoints report a storage that fails.
                if run_dir.exists(STOP_REQUEST):
                    self._is_seen.set()
