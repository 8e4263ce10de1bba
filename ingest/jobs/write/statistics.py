"""Computes the statistics that LeRobot stores for each episode and dataset."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ingest.statistics.moments import Moments
from ingest.statistics.quantiles import Histogram, QuantileSearch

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


def some_pixels(frames: np.ndarray) -> np.ndarray:
    """Returns a view of the pixels of [N, channels, H, W] frames that their statistics use."""
    step = math.ceil(max(frames.shape[2:]) / 64)
    return frames[..., ::step, ::step]


def of_camera(sampled: np.ndarray, length: int, scale: float) -> dict[str, list[Any]]:
    """Returns the statistics of [N, channels, H, W] frames, divided by `scale`.

    The frames are a sample of an episode of `length` frames.
    """
    pixels = np.moveaxis(some_pixels(sampled), 1, -1)
    return _summary(as_vectors(pixels) / scale, (-1, 1, 1), length)


def pooled(episodes: Iterable[Statistics]) -> Statistics:
    """Merges episodes' statistics. Each quantile is only the weighted mean of theirs."""
    moments: dict[str, Moments] = {}
    sums: dict[str, Any] = {}
    for episode in episodes:
        for key, part in episode.items():
            own = Moments.from_dict(part | {"count": part["count"][0]})
            moments[key] = moments[key] + own if key in moments else own
            sums[key] = sums.get(key, 0) + own.count * np.array([part[level] for level in LEVELS])
    return {
        key: total.to_dict()
        | {"count": [total.count]}
        | dict(zip(LEVELS, (sums[key] / total.count).tolist(), strict=True))
        for key, total in moments.items()
    }


def set_exact_quantiles(
    statistics: Statistics, read: Callable[[], Iterable[Mapping[str, np.ndarray]]]
) -> None:
    """Replaces pooled quantiles with those of all rows, to the precision of float32.

    `read` yields the rows of some features a piece at a time. It is called twice.
    """

    def count(searches: dict[str, QuantileSearch]) -> dict[str, Histogram]:
        totals: dict[str, Histogram] = {}
        for columns in read():
            for key, values in columns.items():
                with np.errstate(over="ignore"):
                    bins = searches[key].bins if searches else None
                    counts = Histogram.of(as_vectors(values), bins)
                totals[key] = totals[key] + counts if key in totals else counts
        return totals

    coarse = count({})
    searches = {k: QuantileSearch(coarse[k], len(statistics[k]["mean"]), LEVELS) for k in coarse}
    for key, fine in count(searches).items():
        own = statistics[key]
        with np.errstate(invalid="ignore"):
            found = searches[key].finish(fine)
        own |= {level: q.clip(own["min"], own["max"]).tolist() for level, q in found.items()}


def _summary(vectors: np.ndarray, shape: tuple[int, ...], count: int) -> dict[str, list[Any]]:
    with np.errstate(invalid="ignore"):  # A NaN or an infinity in the data gives NaN statistics.
        quantiles = np.quantile(vectors.astype(np.float64), list(LEVELS.values()), axis=0)
        found = Moments.of(vectors).to_dict() | dict(zip(LEVELS, quantiles, strict=True))
    del found["count"]
    return {k: np.reshape(v, shape).tolist() for k, v in found.items()} | {"count": [count]}
