"""Draws a sample's pictures and numbers for the page.

A page has up to thousands of small plots, which matplotlib would take minutes for. So they are SVG
paths.
"""

import io
from base64 import b64encode
from dataclasses import dataclass

import numpy as np
from PIL import Image

WIDTH, HEIGHT = 400, 200  # Of a plot, in the units of its paths.
_COLOURS = 10  # As many as page.html defines.
_MAX_STEPS, _MAX_DIMENSIONS = 64, 64
_THUMBNAIL = 128, 128


@dataclass(frozen=True)
class Plot:
    paths: list[str]  # One for each colour, with a line or a bar for each of its dimensions.
    is_bars: bool
    low: float
    high: float
    padded: list[tuple[int, int]]  # The left edge and the width of each run of padded steps.


def picture_urls(window: np.ndarray, is_exact: bool) -> list[str]:
    """Returns the frames [..., C, H, W] as data URLs: lossless, or else as small JPEGs."""
    urls, kind = [], "png" if is_exact else "jpeg"
    for frame in _as_bytes(window).reshape(-1, *window.shape[-3:]):
        image = Image.fromarray(frame[0] if len(frame) == 1 else frame.transpose(1, 2, 0))
        if not is_exact:
            image.thumbnail(_THUMBNAIL)
        image.save(buffer := io.BytesIO(), kind, compress_level=3)
        urls.append(f"data:image/{kind};base64,{b64encode(buffer.getvalue()).decode()}")
    return urls


def _as_bytes(pixels: np.ndarray) -> np.ndarray:
    """Scales floats in 0..1, or else in their own range, such as depth, to 0..255."""
    if pixels.dtype == np.uint8:
        return pixels
    values = np.nan_to_num(pixels.astype(np.float64), posinf=0, neginf=0)
    low, high = min(values.min(), 0), max(values.max(), 1)
    return np.rint((values - low) * (255 / (high - low))).astype(np.uint8)


def plot(values: np.ndarray, usual: tuple[float, float], is_pad: np.ndarray | None) -> Plot:
    """Draws [steps, width] values as a line per dimension, or a single step as bars.

    The scale is the step's `usual` range, widened where these values exceed it.
    """
    finite = values[np.isfinite(values)]
    low, high = float(finite.min(initial=usual[0])), float(finite.max(initial=usual[1]))
    if is_bars := len(values) == 1:
        low, high = min(low, 0), max(high, 0)
    if values.shape[1] > _MAX_DIMENSIONS:
        peaks = np.abs(values).max(axis=0)
        values = values[:, np.sort(np.argsort(peaks)[-_MAX_DIMENSIONS:])]
    # A long window is drawn by each stretch's extreme, so that no spike is thinned out.
    steps = [
        np.take_along_axis(part, np.abs(part - part.mean(0)).argmax(0)[None], 0)[0]
        for part in (np.array_split(values, _MAX_STEPS) if len(values) > _MAX_STEPS else ())
    ]
    drawn = np.nan_to_num(np.array(steps) if steps else values, nan=high, posinf=high, neginf=low)
    scale = HEIGHT / ((high - low) or 1)
    heights = np.rint((high - drawn.astype(np.float64)) * scale).astype(int).T.tolist()
    if is_bars:
        xs = np.rint((np.arange(len(heights)) + 0.5) * WIDTH / max(len(heights), 1)).astype(int)
        lines = [f"M{x} {high * scale:.0f}V{y}" for x, (y,) in zip(xs, heights, strict=True)]
    else:
        xs = np.linspace(0, WIDTH, len(drawn)).astype(int)
        points = "M" + " ".join(f"{x} {{}}" for x in xs.tolist())
        lines = [points.format(*ys) for ys in heights]
    paths = ["".join(lines[colour::_COLOURS]) for colour in range(min(len(lines), _COLOURS))]
    padded = []
    if is_pad is not None and is_pad.shape == (len(values),) and not is_bars:
        edges = np.flatnonzero(np.diff(is_pad.astype(bool), prepend=False, append=False))
        spans = np.clip((edges - 0.5) * WIDTH / (len(values) - 1), 0, WIDTH).astype(int)
        padded = [(left, right - left) for left, right in spans.reshape(-1, 2).tolist()]
    return Plot(paths, is_bars, low, high, padded)
