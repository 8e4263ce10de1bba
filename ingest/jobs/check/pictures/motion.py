"""Measures how the pictures and the joints move from each row to the next."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

from ingest.arrays import Floats

SIZE = 48, 64
Pictures = NDArray[np.uint8]  # [rows, *SIZE], grey.
# The blur and the side of a cell, in pixels: one for fine motion, and one for fast motion.
_SCALES = (1.0, 8), (2.5, 16)
_CHUNK_ROWS = 512
_LONG_STEP = 8


def picture_motion(pictures: Pictures) -> Floats:
    """Returns the optical flow of each cell at two scales, as [rows - 1, features]."""
    parts = []
    for start in range(0, len(pictures) - 1, _CHUNK_ROWS):
        chunk = pictures[start : start + _CHUNK_ROWS + 1].astype(np.float32)
        parts.append(np.hstack([_flow(chunk, blur, cell) * cell / 8 for blur, cell in _SCALES]))
    return np.concatenate(parts).astype(np.float64)


def _flow(pictures: NDArray[Any], blur: float, cell: int) -> NDArray[Any]:
    """Returns the Lucas-Kanade optical flow of each cell, as [rows - 1, 2 * cells]."""
    blurred = gaussian_filter(pictures, (0, blur, blur))
    change = np.diff(blurred, axis=0)
    down, across = np.gradient((blurred[1:] + blurred[:-1]) / 2, axis=(1, 2))
    products = across * across, across * down, down * down, across * change, down * change
    xx, xy, yy, xt, yt = (cell_means(product, cell) for product in products)
    # A cell with little texture would turn its noise into a large flow.
    damping = 0.1 * (xx + yy).mean(axis=1, keepdims=True) + 0.05 * (xx + yy) + 1e-3
    xx, yy = xx + damping, yy + damping
    determinant = xx * yy - xy * xy
    return np.hstack([(yy * xt - xy * yt) / determinant, (xx * yt - xy * xt) / determinant])


def cell_means(planes: NDArray[Any], cell: int) -> NDArray[Any]:
    """Averages [N, *SIZE] values in squares of `cell` pixels a side, and returns [N, cells]."""
    cells = planes.reshape(-1, SIZE[0] // cell, cell, SIZE[1] // cell, cell)
    return cells.mean(axis=2).mean(axis=3).reshape(len(cells), -1)


def joint_motion(state: NDArray[Any]) -> Floats:
    """Returns [rows - 1, joints] velocities, scaled to be free of units. Noise counts as 0."""
    state = state.reshape(len(state), -1).astype(np.float64)
    state = np.where(np.isfinite(state).all(axis=0), state, 0)
    steps = np.diff(state, axis=0)
    if len(state) <= _LONG_STEP:
        return np.zeros_like(steps)
    step = _root_mean_square(steps) + 1e-12
    # A joint that moves gets further in several rows than in one. One that only trembles does not.
    progress = _root_mean_square(state[_LONG_STEP:] - state[:-_LONG_STEP]) / step
    # An angle that wraps around makes one huge step, which must not drown the others.
    largest = 3 * np.quantile(np.abs(steps), 0.97, axis=0)
    steps = np.clip(steps, -largest, largest)
    weight = np.clip((progress - 1.2) / 2, 0, 1)
    return np.asarray(steps * weight / (_root_mean_square(steps) + 1e-12))


def _root_mean_square(values: Floats) -> Floats:
    return np.asarray(np.sqrt(np.mean(values**2, axis=0)))
