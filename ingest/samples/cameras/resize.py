"""Resizes a caller's images as training does. It needs no decoder, so that serving can use it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from ingest.config import Fit, StreamConfig
from ingest.errors import ConfigError
from ingest.samples.cameras.fit import fit_into


def resize(image: ArrayLike, size: Sequence[int], fit: Fit = "pad_center") -> np.ndarray:
    """Resizes images exactly as training does.

    Args:
        image: uint8 [..., 3, h, w] or [..., h, w, 3], as an array or a tensor. Depth
            has one channel.
        size: The height and the width.
        fit: How to reach that size, as in a stream's config.

    Returns:
        uint8 [..., 3, *size], or for depth float32 [..., 1, *size].

    Raises:
        ConfigError: The image has another type or number of channels.
    """
    config = StreamConfig(size=(size[0], size[1]), fit=fit)
    frames = channels_first(image).detach().numpy()
    out = np.empty((*frames.shape[:-2], *size), frames.dtype)
    flat = frames.reshape(-1, *frames.shape[-3:])
    for target, frame in zip(out.reshape(-1, *out.shape[-3:]), flat, strict=True):
        fit_into(target, frame, config.fit)
    return out


def channels_first(image: Any) -> torch.Tensor:
    """Returns colour as uint8 [..., 3, h, w], and depth as float32 [..., 1, h, w]."""
    frames = image.cpu() if isinstance(image, torch.Tensor) else torch.from_numpy(np.array(image))
    channels = 3 if frames.dtype == torch.uint8 else 1
    if frames.ndim >= 3 and channels in (frames.shape[-3], frames.shape[-1]):
        frames = frames if frames.shape[-3] == channels else frames.movedim(-1, -3)
        return frames if channels == 3 else frames.float()
    raise ConfigError(
        f"An image is {frames.dtype} {list(frames.shape)}. Give colour as uint8 [3, H, W] or "
        "[H, W, 3], and depth as millimetres in [1, H, W]."
    )
