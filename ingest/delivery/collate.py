"""Copies slices of blocks into a batch that the trainer owns, and sends it to its device."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from ingest.errors import ConfigError
from ingest.samples.numbers.transforms import Values

if TYPE_CHECKING:
    import torch

Device: TypeAlias = "torch.device | str | int | None"
Batch = dict[str, Any]
Format = Literal["torch", "numpy"]
# Starts a batch from slices of blocks, in the background. The trainer's thread calls the result.
Collate = Callable[[list[Values]], Callable[[], Batch]]


def collator(format: Format, device: Device) -> Collate:
    if format == "torch":
        return _Tensors(device)
    if format != "numpy" or device is not None:
        raise ConfigError(f"format is {format!r}. Use 'torch', or 'numpy' without a device.")
    return _arrays


def _arrays(parts: list[Values]) -> Callable[[], Batch]:
    batch = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return lambda: batch


class _Tensors:
    def __init__(self, device: Device) -> None:
        import torch  # Late, so that JAX users need not load it.

        self._torch = torch
        self._device = torch.device("cpu" if device is None else device)
        self._stream = None
        if self._device.type == "cuda":
            self._stream = torch.cuda.Stream(self._device)
            self._device = self._stream.device

    def __call__(self, parts: list[Values]) -> Callable[[], Batch]:
        torch, stream = self._torch, self._stream
        if stream:  # A new thread starts on GPU 0, and would open a context there.
            torch.cuda.set_device(self._device)
        batch = {name: self._join([part[name] for part in parts]) for name in parts[0]}
        if self._device.type == "cpu":
            return lambda: batch
        # A stream of its own lets this copy run while the trainer computes the step before.
        with torch.cuda.stream(stream):
            moved = {
                name: value.to(self._device, non_blocking=stream is not None)
                for name, value in batch.items()
                if isinstance(value, torch.Tensor)
            }
            copied = stream and stream.record_event()

        def hand_over() -> Batch:
            if copied:
                current = torch.cuda.current_stream(self._device)
                current.wait_event(copied)
                for tensor in moved.values():
                    tensor.record_stream(current)
            return batch | moved

        return hand_over

    def _join(self, arrays: list[np.ndarray]) -> Any:
        torch, first = self._torch, arrays[0]
        if first.dtype.kind in "OU":
            rows = np.concatenate(arrays).tolist()
            return [row.tolist() for row in rows] if isinstance(rows[0], np.ndarray) else rows
        if self._stream is None:
            return torch.from_numpy(np.concatenate(arrays))
        shape = (sum(map(len, arrays)), *first.shape[1:])
        pinned = torch.empty(shape, dtype=getattr(torch, first.dtype.name), pin_memory=True)
        np.concatenate(arrays, out=pinned.numpy())
        return pinned
