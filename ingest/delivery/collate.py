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
# Takes slices of blocks, in the prefetch thread, and starts to copy them into a batch. It returns a
# function that the trainer's thread calls to get that batch.
Collate = Callable[[list[Values]], Callable[[], Batch]]


def make_collate(format: Format, device: Device) -> Collate:
    """Returns the collate function for a format and device. Raises if they do not go together."""
    if format == "torch":
        return _TorchCollate(device)
    if format != "numpy" or device is not None:
        raise ConfigError(f"format is {format!r}. Use 'torch', or 'numpy' without a device.")
    return _collate_numpy


def _collate_numpy(parts: list[Values]) -> Callable[[], Batch]:
    """Joins the slices into NumPy arrays, and returns a getter of that batch."""
    batch = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return lambda: batch


class _TorchCollate:
    """A `Collate` that makes tensors. For CUDA it pins them, and copies them asynchronously."""

    def __init__(self, device: Device) -> None:
        import torch  # Imported late, so that JAX users need not load it.

        self._torch = torch
        self._device = torch.device("cpu" if device is None else device)
        self._stream = None
        if self._device.type == "cuda":
            self._stream = torch.cuda.Stream(self._device)
            self._device = self._stream.device

    def __call__(self, parts: list[Values]) -> Callable[[], Batch]:
        """Joins the slices and starts their copy to the device. Returns a getter of the batch.

        The getter makes the caller's CUDA stream wait for that copy, without blocking the CPU.
        """
        torch, stream = self._torch, self._stream
        if stream:  # A new thread starts on GPU 0, and would open a context there.
            torch.cuda.set_device(self._device)
        batch = {name: self._concatenate([part[name] for part in parts]) for name in parts[0]}
        if self._device.type == "cpu":
            return lambda: batch
        # A separate CUDA stream lets this copy overlap with the trainer's previous step.
        with torch.cuda.stream(stream):
            moved = {
                name: value.to(self._device, non_blocking=stream is not None)
                for name, value in batch.items()
                if isinstance(value, torch.Tensor)
            }
            copied = stream and stream.record_event()

        def get_batch() -> Batch:
            if copied:
                current = torch.cuda.current_stream(self._device)
                current.wait_event(copied)
                for tensor in moved.values():
                    tensor.record_stream(current)
            return batch | moved

        return get_batch

    def _concatenate(self, arrays: list[np.ndarray]) -> Any:
        """Joins one column's slices into a CPU tensor, pinned for CUDA, or into a list if it is
        text.
        """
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
