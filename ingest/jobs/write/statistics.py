"""The statistics that LeRobot keeps for each episode and dataset, and normalises with."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ingest.statistics.moments import Moments

LEVELS = {"q01": 0.01, "q10": 0.10, "q50": 0.50, "q90": 0.90, "q99": 0.99}
SAMPLED_FRAMES = 32  # Of an episode, for a camera's statistics.
# By feature, then by statistic. Each is a list: [width] for numbers, [channels, 1, 1] for a camera.
Statistics = dict[str, dict[str, list[Any]]]


def as_vectors(values: np.ndarray) -> np.ndarray:
    """[count, width]. LeRobot pools all axes of a feature but the last."""
    return values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1)


def of_columns(columns: Mapping[str, Any]) -> Statistics:
    """Of each column that is an array of numbers."""
    return {
        key: _summary(as_vectors(values), (-1,), len(values))
        for key, values in columns.items()
        if isinstance(values, np.ndarray) and values.dtype.kind in "biuf"
    }


def sampling_step(length: int) -> int:
    return math.ceil(length / SAMPLED_FRAMES)


def of_camera(sampled: np.ndarray, length: int, scale: float) -> dict[str, list[Any]]:
    """From some frames, [N, channels, H, W], of an episode of `length`, divided by `scale`."""
    step = math.ceil(max(sampled.shape[2:]) / 64)
    pixels = np.moveaxis(sampled[..., ::step, ::step], 1, -1)
    return _summary(as_vectors(pixels) / scale, (-1, 1, 1), length)


def pooled(episodes: Sequence[Statistics]) -> Statistics:
    """A dataset's statistics from its episodes'. Its quantiles are only the mean of theirs."""
    result = {}
    for key in episodes[0]:
        each = [episode[key] for episode in episodes]
        counts = [one["count"][0] for one in each]
        moments = (Moments.from_dict(one | {"count": one["count"][0]}) for one in each)
        result[key] = functools.reduce(operator.add, moments).to_dict() | {"count": [sum(counts)]}
        for level in LEVELS:
            result[key][level] = np.average([one[level] for one in each], 0, counts).tolist()
    return result


def _summary(vectors: np.ndarray, shape: tuple[int, ...], count: int) -> dict[str, list[Any]]:
    with np.errstate(invalid="ignore"):  # A NaN or an infinity in the data gives NaN statistics.
        quantiles = np.quantile(vectors.astype(np.float64), list(LEVELS.values()), axis=0)
        found = Moments.of(vectors).to_dict() | dict(zip(LEVELS, quantiles, strict=True))
    del found["count"]
    return {k: np.reshape(v, shape).tolist() for k, v in found.items()} | {"count": [count]}
