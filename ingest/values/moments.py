"""Mean, spread and extremes that merge across tasks."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ingest.arrays import Floats, Ints


@dataclass(frozen=True)
class Moments:
    """Per entry of the last axis."""

    count: int
    mean: Floats
    variance: Floats
    low: Floats
    high: Floats
    weight: int  # How often the values count in all. Without weights, that is `count`.

    @classmethod
    def of(cls, values: np.ndarray, times: Ints | None = None) -> "Moments":
        """`values` is [count, width]. Each row counts once, or so many `times`."""
        x = values.astype(np.float64)
        mean = np.average(x, axis=0, weights=times)
        variance = np.average((x - mean) ** 2, axis=0, weights=times)
        weight = len(x) if times is None else int(times.sum())
        return cls(len(x), mean, variance, x.min(0), x.max(0), weight)

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Moments":
        mean, std, low, high = (np.array(saved[key]) for key in ("mean", "std", "min", "max"))
        return cls(saved["count"], mean, std**2, low, high, saved["count"])

    def __add__(self, other: "Moments") -> "Moments":
        count, weight = self.count + other.count, self.weight + other.weight
        share, gap = other.weight / weight, other.mean - self.mean
        variance = (1 - share) * (self.variance + share * gap**2) + share * other.variance
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return Moments(count, self.mean + share * gap, variance, low, high, weight)

    def to_dict(self) -> dict[str, Any]:
        arrays = {"mean": self.mean, "std": self.variance**0.5, "min": self.low, "max": self.high}
        return {key: array.tolist() for key, array in arrays.items()} | {"count": self.count}
