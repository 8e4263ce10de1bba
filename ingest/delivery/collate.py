"""Copies slices of blocks into a batch that the trainer owns."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from ingest.errors import ConfigError
from ingest.samples.numbers.transforms import Values
from ingest.samples.recycling import Recycler

if TYPE_CHECKING:
    import torch

    from ingest.delivery.transfer import Link

Device: TypeAlias = "torch.device | str | int | None"
Batch = dict[str, Any]
Format = Literal["torch", "numpy"]
# Takes slices of blocks, in the prefetch thread, and copies them into a batch. It returns a
# function that the trainer's thread calls, once, to get that batch.
Collator = Callable[[list[Values]], Callable[[], Batch]]
# Makes a collator for one run of batches. What that holds in reserve is freed with it.
Collate = Callable[[], Collator]

SPARE_BATCHES = 2  # The memory of so many batches that the trainer has dropped is kept for reuse.
_MIN_RECYCLED_BYTES = 1 << 20  # The allocator reuses smaller arrays by itself.


def make_collate(format: Format, device: Device) -> Collate:
    """Returns the `Collate` for a format and device. Raises if they do not go together."""
    if format == "torch":
        # Imported late, so that JAX users need not load torch.
        from ingest.delivery.transfer import link_to

        return functools.partial(_TorchCollator, link_to(device))
    if format != "numpy" or device is not None:
        raise ConfigError(f"format is {format!r}. Use 'torch', or 'numpy' without a device.")
    return _NumpyCollator


class _NumpyCollator:
    """A `Collator` that makes NumPy arrays."""

    def __init__(self) -> None:
        self._recyclers = defaultdict[str, Recycler](lambda: Recycler(SPARE_BATCHES))

    def __call__(self, parts: list[Values]) -> Callable[[], Batch]:
        batch = {name: self.join(name, [part[name] for part in parts]) for name in parts[0]}
        return lambda: batch

    def join(self, name: str, arrays: list[np.ndarray]) -> np.ndarray:
        """Joins one column's slices into an array that nothing else refers to."""
        if arrays[0].dtype.kind not in "biuf":
            return np.concatenate(arrays)
        shape, dtype = _joined_layout(arrays)
        if dtype.hasobject or math.prod(shape) * dtype.itemsize < _MIN_RECYCLED_BYTES:
            return np.concatenate(arrays)
        return np.concatenate(arrays, out=self._recyclers[name].empty(shape, dtype))


class _TorchCollator:
    """A `Collator` that makes tensors, and lists of text. Without a `link` they stay on the CPU."""

    def __init__(self, link: "Link | None") -> None:
        import torch

        from ingest.delivery.transfer import TransferQueue

        self._torch, self._numpy, self._link = torch, _NumpyCollator(), link
        self._transfers = TransferQueue(link) if link else None

    def __call__(self, parts: list[Values]) -> Callable[[], Batch]:
        batch = {name: self._join(name, [part[name] for part in parts]) for name in parts[0]}
        return self._transfers.add(batch) if self._transfers else lambda: batch

    def _join(self, name: str, arrays: list[np.ndarray]) -> Any:
        """Joins one column's slices into a CPU tensor, pinned for CUDA, or into a list of text."""
        if arrays[0].dtype.kind in "OU":
            rows = np.concatenate(arrays).tolist()
            return [row.tolist() for row in rows] if isinstance(rows[0], np.ndarray) else rows
        if self._link and (pinned := self._link.pinned(*_joined_layout(arrays))) is not None:
            np.concatenate(arrays, out=pinned.numpy())
            return pinned
        return self._torch.from_numpy(self._numpy.join(name, arrays))


def _joined_layout(arrays: list[np.ndarray]) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """Returns the shape and the type that concatenating the arrays gives."""
    shape = (sum(map(len, arrays)), *arrays[0].shape[1:])
    return shape, np.result_type(*{array.dtype for array in arrays})
