"""Rotates and flips frames, for training and for serving."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ingest.datasets.features import Correction

if TYPE_CHECKING:
    from ingest.video.decoder import Pixels

_AXES = {None: (), "vertical": (-2,), "horizontal": (-1,)}


def oriented(frames: "Pixels", correction: Correction) -> Any:
    """Returns frames [..., C, H, W] rotated clockwise and then flipped. It may be a view."""
    if not correction.moves_pixels:
        return frames
    turns, axes = -correction.rotate // 90, _AXES[correction.flip]
    if isinstance(frames, np.ndarray):
        return np.flip(np.rot90(frames, turns, (-2, -1)), axes)
    return frames.rot90(turns, (-2, -1)).flip(axes)
