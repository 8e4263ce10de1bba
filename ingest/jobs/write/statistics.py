"""Computes the statistics that LeRobot stores for each episode and dataset."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ingest.statistics.moments import Moments

LEVELS = {"q01": 0.01, "q10": 0.10, "q50": 0.50, "q90": 0.90, "q99": 0.99}
SAMPLED_FRAMES = 32  # A camera's statistics use at most so many frames of an episode.
# By feature, then by statistic. Each is a list: [width] for numbers, [channels, 1, 1] for a camera.
Statistics = dict[str, dict[str, list[Any]]]


def as_vectors(values: np.ndarray) -> np.ndarray:
    """Reshapes to [count, width], since LeRobot pools all axes of a feature but the last."""
    return values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1)


def of_columns(columns: Mapping[str, Any]) -> Statistics:
    """Returns the statistics of each column that is an array of numbers."""
    return {
        key: _summary(as_vectors(values), (-1,), len(values))
        for key, values in columns.items()
        if isinstance(values, np.ndarray) and values.dtype.kind in "biuf"
    }


def sampling_step(length: int) -> int:
    """Returns the distance between the frames that a camera's statistics use."""
    return math.ceil(length / SAMPLED_FRAMES)


def of_camera(sampled: np.ndarray, length: int, scale: float) -> dict[str, list[Any]]:
    """Returns the statistics of [N, channels, H, W] frames, divided by `scale`.

    The frames are a sample of an episode of `length` frames.
    """
    step = math.ceil(max(sampled.shape[2:]) / 64)
    pixels = np.moveaxis(sampled[..., ::step, ::step], 1, -1)
    return _summary(as_vectors(pixels) / scale, (-1, 1, 1), length)


def pooled(episodes: Sequence[Statistics]) -> Statistics:
    """Merges episodes' statistics. Each quantile is only the weighted mean of theirs."""
    result = {}
    for key in episodes[0]:
        parts = [episode[key] for episode in episodes]
        counts = [part["count"][0] for part in parts]
        moments = (Moments.from_dict(part | {"count": part["count"][0]}) for part in parts)
        result[key] = functools.reduce(operator.add, moments).to_dict() | {"count": [sum(counts)]}
        for level in LEVELS:
            result[key][level] = np.average([part[level] for part in parts], 0, counts).tolist()
    return result


def _summary(vectors: np.ndarray, shape: tuple[int, ...], count: int) -> dict[str, list[Any]]:
    with np.errstate(invalid="ignore"):  # A NaN or an infinity in the data gives NaN statistics.
        quantiles = np.quantile(vectors.astype(np.float64), list(LEVELS.values()), axis=0)
        found = Moments.of(vectors).to_dict() | dict(zip(LEVELS, quantiles, strict=True))
    del found["count"]
    return {k: np.reshape(v, shape).tolist() for k, v in found.items()} | {"count": [count]}
