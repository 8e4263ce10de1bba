"""Computes means, variances and extremes that can be merged across tasks."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ingest.arrays import Floats


@dataclass(frozen=True)
class Moments:
    """Moments per entry of the last axis. An entry that has no data has the weight 0."""

    count: int
    mean: Floats
    variance: Floats
    low: Floats
    high: Floats
    weight: Floats  # How often the values count in all. Without weights, that is `count`.

    @classmethod
    def of(cls, values: np.ndarray, weights: np.ndarray | None = None) -> "Moments":
        """Summarises [count, width] values. `weights` has that shape, and 0 for what is no data."""
        x = values.astype(np.float64)
        if weights is None:
            return cls(len(x), x.mean(0), x.var(0), x.min(0), x.max(0), np.full(x.shape[1], len(x)))
        is_data, weight = weights > 0, weights.sum(0)
        x, shares = np.where(is_data, x, 0), weights / np.where(weight > 0, weight, 1)
        mean = (shares * x).sum(0)
        low, high = np.where(is_data, x, np.inf).min(0), np.where(is_data, x, -np.inf).max(0)
        return cls(len(x), mean, (shares * (x - mean) ** 2).sum(0), low, high, weight)

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Moments":
        mean, std, low, high = (np.array(saved[key]) for key in ("mean", "std", "min", "max"))
        return cls(saved["count"], mean, std**2, low, high, np.full(mean.shape, saved["count"]))

    def __add__(self, other: "Moments") -> "Moments":
        """Pools two sets of moments. Where one is wider, its last entries stay as they are."""
        a, b = self._widened(len(other.mean)), other._widened(len(self.mean))
        weight = a.weight + b.weight
        share, gap = b.weight / np.where(weight > 0, weight, 1), b.mean - a.mean
        variance = (1 - share) * (a.variance + share * gap**2) + share * b.variance
        low, high = np.minimum(a.low, b.low), np.maximum(a.high, b.high)
        return Moments(a.count + b.count, a.mean + share * gap, variance, low, high, weight)

    def to_dict(self) -> dict[str, Any]:
        arrays = {"mean": self.mean, "std": self.variance**0.5, "min": self.low, "max": self.high}
        found = {key: np.where(self.weight > 0, array, 0).tolist() for key, array in arrays.items()}
        return found | {"count": self.count}

    def _widened(self, width: int) -> "Moments":
        if width <= len(self.mean):
            return self

        def pad(array: Floats, value: float = 0) -> Floats:
            return np.append(array, np.full(width - len(array), value))

        extremes = pad(self.low, np.inf), pad(self.high, -np.inf)
        return Moments(self.count, pad(self.mean), pad(self.variance), *extremes, pad(self.weight))
