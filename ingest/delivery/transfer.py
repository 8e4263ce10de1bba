"""Moves batches to the trainer's device, one step ahead of the trainer.

However many batches are prefetched, only the next one is on the device. Its copy starts when the
trainer takes the batch before it, and so overlaps that batch's step. The others wait on the host.
"""

import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

Tensors = dict[str, torch.Tensor]


class Link:
    """The way to a device that has no pinned memory or streams. Each copy blocks."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def pinned(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> torch.Tensor | None:
        """Returns an uninitialised tensor in pinned memory, or None if the device needs none."""
        return None

    def send(self, tensors: Tensors) -> Callable[[], Tensors]:
        """Starts to copy the tensors, and returns a getter of the copies for the trainer's thread.

        The caller may drop `tensors` at once.
        """
        moved = {name: tensor.to(self.device) for name, tensor in tensors.items()}
        return lambda: moved


class CudaLink(Link):
    """The way to a GPU: from pinned memory, on a stream of its own, without blocking the CPU.

    Each call selects the GPU for its duration. A new thread starts on GPU 0 and would open a
    context there, and the trainer's thread has to keep its own choice.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        super().__init__(self._stream.device)  # Unlike "cuda", it is the same GPU in all threads.

    def pinned(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> torch.Tensor:
        # torch reuses pinned memory, but not before the copies from it have finished.
        with torch.cuda.device(self.device):
            kind = getattr(torch, dtype.name)
            return torch.empty(shape, dtype=kind, device="cpu", pin_memory=True)

    def send(self, tensors: Tensors) -> Callable[[], Tensors]:
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            moved = {name: t.to(self.device, non_blocking=True) for name, t in tensors.items()}
            copied = self._stream.record_event()

        def receive() -> Tensors:
            current = torch.cuda.current_stream(self.device)
            current.wait_event(copied)
            for tensor in moved.values():
                # Otherwise a later copy could reuse its memory while the step still reads it.
                tensor.record_stream(current)
            return moved

        return receive


def link_to(device: torch.device | str | int | None) -> Link | None:
    """Returns the link to a device, or None for the CPU."""
    device = torch.device("cpu" if device is None else device)
    if device.type == "cpu":
        return None
    return CudaLink(device) if device.type == "cuda" else Link(device)


@dataclass(eq=False)
class _Transfer:
    """A batch on its way. Once it is sent, `batch` has None in place of each tensor."""

    batch: dict[str, Any]
    receive: Callable[[], Tensors] | None = None


class TransferQueue:
    """The batches of one loader that the trainer has yet to take, in order. Thread-safe."""

    def __init__(self, link: Link) -> None:
        self._link, self._lock = link, threading.Lock()
        # The references are weak, so a batch that is dropped undelivered leaves by itself.
        self._waiting = deque[weakref.ref[_Transfer]]()

    def add(self, batch: dict[str, Any]) -> Callable[[], dict[str, Any]]:
        """Queues a batch of CPU tensors, and returns a getter of that batch on the device."""
        transfer = _Transfer(batch)
        with self._lock:
            self._waiting.append(weakref.ref(transfer))
            self._send_next()
        return functools.partial(self._take, transfer)

    def _take(self, transfer: _Transfer) -> dict[str, Any]:
        """Returns a batch on the device, and starts to copy the one after it."""
        with self._lock:
            while self._waiting.popleft()() is not transfer:
                pass  # The batches before it were passed over.
            tensors = self._send(transfer)()
            # The prefetch thread may hold on to the getter, which must not keep the batch alive.
            batch, transfer.batch, transfer.receive = transfer.batch, {}, None
            self._send_next()
        return batch | tensors

    def _send_next(self) -> None:
        """Sends the first batch that is still wanted, if there is one."""
        while self._waiting:
            if transfer := self._waiting[0]():
                self._send(transfer)
                return
            self._waiting.popleft()

    def _send(self, transfer: _Transfer) -> Callable[[], Tensors]:
        """Starts a batch's copy unless it has started, and gives up its tensors on the host."""
        if transfer.receive is None:
            tensors = {k: v for k, v in transfer.batch.items() if isinstance(v, torch.Tensor)}
            # The caller may be validating, and autograd refuses tensors made in inference mode.
            with torch.inference_mode(False):
                transfer.receive = self._link.send(tensors)
            transfer.batch.update(dict.fromkeys(tensors))
        return transfer.receive
