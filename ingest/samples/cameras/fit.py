"""Scales, pads and crops one frame. It imports torch only when a frame has to be scaled."""

from typing import TYPE_CHECKING

import numpy as np

from ingest.config import Fit

if TYPE_CHECKING:
    from ingest.video.decoder import Pixels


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


def fit_into(out: np.ndarray, frame: "Pixels", fit: Fit) -> None:
    """Draws `frame` [C, h, w] on `out` [C, H, W], and sets the padding to zero."""
    shape, size = (frame.shape[1], frame.shape[2]), (out.shape[1], out.shape[2])
    scaled = fitted_size(shape, size, fit)
    if scaled != shape or not isinstance(frame, np.ndarray):
        frame = _scale(frame, scaled)
    if fit == "crop":
        rows, columns = inner_box(size, scaled, fit)
        out[...] = frame[:, rows, columns]
        return
    rows, columns = inner_box(scaled, size, fit)
    out[:, rows, columns] = frame
    if scaled[0] < size[0]:
        out[:, : rows.start] = out[:, rows.stop :] = 0
    if scaled[1] < size[1]:
        out[:, :, : columns.start] = out[:, :, columns.stop :] = 0


def _scale(pixels: "Pixels", size: tuple[int, int]) -> np.ndarray:
    """Returns a frame at `size`, in the CPU's memory.

    Colour is filtered bilinearly with antialiasing. Depth, which has one channel, takes the
    nearest pixel: an average of near and far would be a surface that is not there.
    """
    import torch  # It takes seconds and 500 MB, which a worker that never scales is spared.

    if isinstance(pixels, np.ndarray):
        is_accepted = pixels.flags.writeable and min(pixels.strides) >= 0
        frame = torch.from_numpy(pixels if is_accepted else _copied(pixels))
    else:
        frame = pixels
    interpolate = torch.nn.functional.interpolate
    if size == frame.shape[1:]:
        return frame.cpu().numpy()
    if len(frame) == 1:
        return interpolate(frame[None], size, mode="nearest-exact")[0].cpu().numpy()
    if frame.is_cpu:
        # Only with these strides does torch notice that a pixel's channels lie together, as they
        # do after decoding. It then takes a quarter less time.
        batch = frame.permute(1, 2, 0)[None].permute(0, 3, 1, 2)
        return interpolate(batch, size, mode="bilinear", antialias=True)[0].numpy()
    # CUDA has no uint8 filter.
    smooth = interpolate(frame[None].float(), size, mode="bilinear", antialias=True)
    return smooth[0].round_().clamp_(0, 255).to(torch.uint8).cpu().numpy()


def _copied(pixels: np.ndarray) -> np.ndarray:
    """Copies a read-only or flipped frame, with each pixel's channels together for `_scale`."""
    channels, height, width = pixels.shape
    copy = np.empty((height, width, channels), pixels.dtype).transpose(2, 0, 1)
    if pixels.strides[::2] == copy.strides[::2]:
        copy[...] = pixels
    else:  # In one assignment, NumPy would run its inner loop over just one pixel.
        for channel in range(channels):
            copy[channel] = pixels[channel]
    return copy
