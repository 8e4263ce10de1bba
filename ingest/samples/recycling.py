"""Reuses the memory of large arrays, once nothing refers to them."""

import math
import weakref
from collections import deque

import numpy as np
from numpy.typing import DTypeLike

# Large arrays from malloc start 16 bytes into a page. On some AMD processors, the kernel reads
# cached frames into such memory much more slowly than into aligned memory.
_ALIGNMENT = 4096


class Recycler:
    """A source of uninitialised arrays of about one size. Thread-safe.

    The system zeroes fresh memory page by page, which costs about as much as copying into it. So an
    array's memory is used again, but only after that array and all its views and tensors are gone.
    Whoever keeps an array therefore owns it for good.

    At most `spares` unused arrays are kept. New memory is allocated only when none of them is left,
    so there are never more arrays than were once in use at the same time.
    """

    def __init__(self, spares: int) -> None:
        self._spare = deque[np.ndarray](maxlen=spares)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """Returns a page-aligned array, which may still hold the values of an earlier one."""
        count = math.prod(shape)
        memory = self._memory(count * np.dtype(dtype).itemsize + _ALIGNMENT)
        # A plain view would not do: views of it would refer straight to `memory`, and outlive it.
        lent = np.frombuffer(memory.data, dtype, count, -memory.ctypes.data % _ALIGNMENT)
        # An array that is still alive when Python exits may still be in use.
        weakref.finalize(lent, _give_back, weakref.ref(self._spare), memory).atexit = False
        return lent.reshape(shape)

    def _memory(self, size: int) -> np.ndarray:
        """Returns at least `size` bytes. Spares that are too small or far too large are freed."""
        while True:
            try:
                memory = self._spare.pop()
            except IndexError:
                return np.empty(size, np.uint8)
            if size <= memory.size <= 2 * size:
                return memory


def _give_back(spare: "weakref.ref[deque[np.ndarray]]", memory: np.ndarray) -> None:
    """Makes `memory` a spare. The reference is weak, so that a kept array keeps no spares alive."""
    if (found := spare()) is not None:
        found.append(memory)
