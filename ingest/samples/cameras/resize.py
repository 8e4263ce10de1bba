"""Fits a camera frame to a size. Needs torch only, so that serving can use it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike

from ingest.config import Fit, StreamConfig
from ingest.errors import ConfigError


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
    frames = channels_first(image)
    out = torch.zeros(*frames.shape[:-2], *size, dtype=frames.dtype)
    flat = frames.reshape(-1, *frames.shape[-3:])
    for target, frame in zip(out.view(-1, *out.shape[-3:]), flat, strict=True):
        fit_into(target, frame, config.fit)
    return out.numpy()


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


def fitted_size(shape: tuple[int, int], size: tuple[int, int], fit: Fit) -> tuple[int, int]:
    """Returns the size that a frame of `shape` is scaled to, before it is padded or cropped."""
    (height, width), (target_height, target_width) = shape, size
    if fit == "stretch":
        return size
    if fit == "crop":
        ratio = min(height / target_height, width / target_width)
        return max(target_height, round(height / ratio)), max(target_width, round(width / ratio))
    # openpi's arithmetic, truncation included, so that its checkpoints see the same pixels.
    ratio = max(height / target_height, width / target_width)
    return max(1, int(height / ratio)), max(1, int(width / ratio))


def inner_box(inner: tuple[int, int], outer: tuple[int, int], fit: Fit) -> tuple[slice, slice]:
    """Returns the rows and columns of `outer` that `inner` covers."""
    divisor = 1 if fit == "pad_top_left" else 2
    top, left = (outer[0] - inner[0]) // divisor, (outer[1] - inner[1]) // divisor
    return slice(top, top + inner[0]), slice(left, left + inner[1])


def fit_into(out: torch.Tensor, frame: torch.Tensor, fit: Fit) -> None:
    """Draws `frame` [C, h, w] on the zeroed `out` [C, H, W].

    Colour is filtered bilinearly with antialiasing. Depth, which has one channel, takes the
    nearest pixel: an average of near and far would be a surface that is not there.
    """
    size = out.shape[1], out.shape[2]
    scaled = fitted_size((frame.shape[1], frame.shape[2]), size, fit)
    if scaled != frame.shape[1:]:
        if len(frame) == 1:
            frame = F.interpolate(frame[None], scaled, mode="nearest-exact")[0]
        elif frame.is_cpu:
            # Only with these strides does torch notice that a pixel's channels lie together, as
            # they do after decoding. It then takes a quarter less time.
            batch = frame.permute(1, 2, 0)[None].permute(0, 3, 1, 2)
            frame = F.interpolate(batch, scaled, mode="bilinear", antialias=True)[0]
        else:  # CUDA has no uint8 filter.
            smooth = F.interpolate(frame[None].float(), scaled, mode="bilinear", antialias=True)
            frame = smooth[0].round_().clamp_(0, 255).to(torch.uint8)
    if fit == "crop":
        rows, columns = inner_box(size, scaled, fit)
        frame = frame[:, rows, columns]
    else:
        rows, columns = inner_box(scaled, size, fit)
        out = out[:, rows, columns]
    if out.is_cpu and frame.is_cpu and not frame.requires_grad:
        out.numpy()[...] = frame.numpy()  # NumPy sorts the channels into planes twice as fast.
    else:
        out.copy_(frame)
