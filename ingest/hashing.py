"""Stateless randomness. Unlike NumPy's generators, it is the same in every release and process."""

import hashlib

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ingest.arrays import Ints

Keys = NDArray[np.uint64]
_U = np.uint64


def text_key(text: str) -> np.uint64:
    """Returns a 64-bit hash of a text."""
    return _U(int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:8], "big"))


def hash64(*parts: ArrayLike) -> Keys:
    """Returns a 64-bit hash for each element of the broadcast parts, by SplitMix64's finaliser."""
    state = np.zeros(1, _U)
    for part in parts:
        state = state + np.asarray(part).astype(_U) + _U(0x9E3779B97F4A7C15)
        state = (state ^ (state >> _U(30))) * _U(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> _U(27))) * _U(0x94D049BB133111EB)
        state ^= state >> _U(31)
    return state


def below(keys: Keys, bound: ArrayLike) -> Ints:
    """Maps each key to a number in 0..bound-1."""
    return (keys % np.asarray(bound).astype(_U)).astype(np.int64)


def permute(index: Ints, size: Ints, key: Keys, *, inverse: bool = False) -> Ints:
    """Returns where a random permutation of 0..size-1, chosen by `key`, sends `index`.

    It is elementwise: a Feistel network on a square just larger than `size`, repeated until the
    result lands inside (cycle walking). With `inverse`, it returns what is sent to `index`.
    """
    side = np.maximum(np.sqrt(size).astype(np.int64) + 1, 5)
    result = index.copy()
    todo = np.arange(len(index))
    while len(todo):
        sides, keys = side[todo], key[todo]
        left, right = np.divmod(result[todo], sides)
        for step in range(8):
            if inverse:
                mixed = below(hash64(keys + _U(7 - step), left), sides)
                left, right = (right - mixed) % sides, left
            else:
                left, right = right, (left + below(hash64(keys + _U(step), right), sides)) % sides
        result[todo] = left * sides + right
        todo = todo[result[todo] >= size[todo]]
    return result
