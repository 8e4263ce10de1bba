"""Finds datasets that share statistics although their numbers are in different units."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ingest.arrays import Floats
from ingest.catalog import Catalog
from ingest.catalog.streams import STANDARD_COLUMNS
from ingest.config.curation import Rescale
from ingest.statistics.moments import Moments

# Degrees are 57 times radians, and a servo's ticks about 30 times a percentage of its range.
_SIZE_RATIO = 20
# Robots that only work in unlike places differ in the size of their values, but not in spread.
_SPREAD_RATIO = 4
_SIZE_RATIO_AT_ANY_SPREAD = 200
_CONSTANT = 1e-3  # Of a dimension's standard deviation, relative to its mean or to 1.
_MAX_PROPOSALS = 4


@dataclass(frozen=True)
class DatasetMoments:
    """One dataset's moments, by stream."""

    catalog: Catalog  # Of this dataset alone.
    moments: Mapping[str, Moments]

    @property
    def name(self) -> str:
        return self.catalog.datasets[0].name


@dataclass(frozen=True)
class Conflict:
    """A stream in which the values of `larger` are far larger than those of `small`."""

    stream: str
    small: DatasetMoments
    larger: list[DatasetMoments]
    dimension: int  # The worst one of `larger[0]`.


def find_conflicts(datasets: Sequence[DatasetMoments]) -> Iterator[Conflict]:
    """Yields a conflict for each stream that has one, unless it has `allow_unlike_units`."""
    for stream in dict.fromkeys(name for dataset in datasets for name in dataset.moments):
        known = datasets[0].catalog.streams.get(stream)
        if stream in STANDARD_COLUMNS or (known and known.config.allow_unlike_units):
            continue
        with_stream = [dataset for dataset in datasets if stream in dataset.moments]
        if found := _Comparison([d.moments[stream] for d in with_stream]).first_conflict():
            small, larger, worst = found
            yield Conflict(stream, with_stream[small], [with_stream[n] for n in larger], worst)


def unlike_units(statistics: Sequence[Mapping[str, Any]]) -> tuple[int, int, int] | None:
    """Looks for unlike units among datasets whose statistics a trainer pools by itself.

    Args:
        statistics: Each dataset's `mean` and `std` of one stream, all of one width, and its `min`
            and `max` if they are known.

    Returns:
        None, or the numbers of a dataset and of one with far larger values, and the dimension.
    """
    entries = [{"min": np.nan, "max": np.nan, **entry, "count": 1} for entry in statistics]
    found = _Comparison([Moments.from_dict(entry) for entry in entries]).first_conflict()
    return found and (found[0], found[1][0], found[2])


def explain(conflicts: Sequence[Conflict], datasets: int) -> str:
    """Returns the error message for conflicts in a group of `datasets`, with their fixes."""
    lines, changes = [], dict[str, dict[str, tuple[DatasetMoments, DatasetMoments]]]()
    for conflict in conflicts:
        stream, small, at = conflict.stream, conflict.small, conflict.dimension
        ranges = [
            f"{dataset.moments[stream].low[at]:.4g} to {dataset.moments[stream].high[at]:.4g} "
            f"in {dataset.name!r}"
            for dataset in (small, conflict.larger[0])
        ]
        lines.append(f"Dimension {at} of {stream!r} is {ranges[0]}, but {ranges[1]}.")
        is_odd_one = len(conflict.larger) > datasets / 2
        pairs = [(small, conflict.larger[0])] if is_odd_one else []
        for changed, target in pairs or [(dataset, small) for dataset in conflict.larger]:
            changes.setdefault(changed.name, {})[stream] = changed, target
    lines.append(
        "These look like unlike units, and shared statistics would flatten the smaller values. "
        "Convert them with a dataset's `rescale`, which gives value * scale + offset (from degrees "
        "to radians, the scale is 0.017453)."
    )
    for name, streams in list(changes.items())[:_MAX_PROPOSALS]:
        if proposal := _propose_rescale(streams):
            lines.append(f"To match the ranges, give the dataset {name!r} the line `{proposal}`.")
    flags = " and ".join(f"sample.streams.{c.stream}.allow_unlike_units: true" for c in conflicts)
    return "\n".join([*lines, f"If the pooling is meant, set {flags}."])


class _Comparison:
    """Compares datasets in one stream. Arrays are [datasets, width], and 0 past a narrower one."""

    def __init__(self, moments: Sequence[Moments]) -> None:
        stacked = np.zeros((4, len(moments), max(len(entry.mean) for entry in moments)))
        for at, entry in enumerate(moments):
            vectors = entry.mean, entry.variance**0.5, entry.low, entry.high
            stacked[:, at, : len(entry.mean)] = np.broadcast_arrays(*vectors)
        self.mean, self.std, self.low, self.high = stacked
        self.size = np.hypot(self.mean, self.std)
        self.varies = self.std > _CONSTANT * np.maximum(np.abs(self.mean), 1)

    def first_conflict(self) -> tuple[int, list[int], int] | None:
        """Returns a dataset, those with far larger values, and the worst dimension of the first."""
        for at in range(len(self.mean)):
            excess = self.excess(at)
            if larger := np.flatnonzero(excess.any(axis=1)).tolist():
                return at, larger, int(excess[larger[0]].argmax())
        return None

    def excess(self, at: int) -> Floats:
        """Returns how many times larger each dataset is than `at`, or 0 where units look alike."""
        size = _at_least_typical(self.size[at], self.varies[at], self.is_scaled_down(at))
        ratio = self.size / np.where(self.varies[at], size, np.inf)
        has_no_spread = ~self.varies.any(axis=-1, keepdims=True)
        is_wider = (self.std > _SPREAD_RATIO * self.std[at]) | has_no_spread
        limit = np.where(is_wider, _SIZE_RATIO, _SIZE_RATIO_AT_ANY_SPREAD)
        return np.where(ratio > limit, ratio, 0)

    def is_scaled_down(self, at: int) -> np.ndarray:
        """Returns where dataset `at` spans 0..1 or -1..1, and each dataset a far larger range."""
        low, high = self.low[at], self.high[at]
        is_unit = np.maximum(abs(low), abs(high - 1)) < 0.06
        # A joint may jitter by about ±1°, so this range has to be met exactly, as commands meet it.
        is_unit |= np.maximum(abs(low + 1), abs(high - 1)) < 1e-3
        return np.asarray(is_unit & (self.high - self.low > _SIZE_RATIO * (high - low)))


def _at_least_typical(values: Floats, among: np.ndarray, exempt: np.ndarray) -> Floats:
    """Raises each value that is not `exempt` to the one that a third of those `among` them exceed.

    So a joint that stays near 0 is judged by the robot's other joints, and not by its gripper.
    """
    ordered = np.sort(values[among])[::-1]
    typical = ordered[len(ordered) // 3] if len(ordered) else 0
    return np.where(exempt, values, np.maximum(values, typical))


def _propose_rescale(streams: Mapping[str, tuple[DatasetMoments, DatasetMoments]]) -> str | None:
    """Returns a `rescale` line for one dataset, from each stream's (actual, target) moments.

    Streams get the same rescale where that resolves their conflict, so that deltas stay valid.
    """
    catalog = next(iter(streams.values()))[0].catalog
    dataset, found = catalog.datasets[0], dict[str, tuple[Floats, Floats]]()
    if any(dataset.bindings[name].poses for name in streams):  # Not in the stored dimensions.
        return None
    for name in sorted(streams, key=lambda name: bool(catalog.streams[name].config.delta)):
        actual, target = (measured.moments[name] for measured in streams[name])
        has_offset = not catalog.streams[name].config.delta
        reusable = (s for s in found.values() if _resolves_conflict(*s, actual, target, has_offset))
        found[name] = next(reusable, None) or _matching_rescale(actual, target, has_offset)
    for name, binding in dataset.bindings.items():  # Both sides of a delta change alike.
        reference = catalog.streams[name].config.delta or ""
        other, step = dataset.bindings.get(reference), found.get(reference) or found.get(name)
        if other and step and other.shape == binding.shape:
            found = {name: step, reference: step} | found
    texts = {k: (_as_yaml(s.scale), _as_yaml(s.offset)) for k, s in dataset.config.rescale.items()}
    for name, (scale, offset) in found.items():
        before = dataset.config.rescale.get(name, Rescale())
        texts[name] = _as_yaml(scale * before.scale), _as_yaml(scale * before.offset + offset)
    listed = ", ".join(f"{name}: {{scale: {a}, offset: {b}}}" for name, (a, b) in texts.items())
    return f"rescale: {{{listed}}}"


def _resolves_conflict(
    scale: Floats, offset: Floats, actual: Moments, target: Moments, has_offset: bool
) -> bool:
    if len(scale) != len(actual.mean):
        return False
    shift = offset * has_offset
    mean, low, high = (x * scale + shift for x in (actual.mean, actual.low, actual.high))
    rescaled = replace(actual, mean=mean, variance=actual.variance * scale**2, low=low, high=high)
    return _Comparison([rescaled, target]).first_conflict() is None


def _matching_rescale(actual: Moments, target: Moments, has_offset: bool) -> tuple[Floats, Floats]:
    """Returns the scale and offset that give unlike dimensions about the target's range."""
    pair = _Comparison([actual, target])
    varies, exempt = pair.varies, [pair.is_scaled_down(at)[1 - at] for at in (0, 1)]
    typical = np.array(list(map(_at_least_typical, pair.size, varies, exempt)))
    small = int(not pair.excess(0).any())
    is_unlike = pair.size[1 - small] > _SPREAD_RATIO * typical[small]
    spreads = np.array(list(map(_at_least_typical, pair.std, varies & is_unlike, exempt)))
    spreads = spreads if (varies & is_unlike).any(axis=1).all() else typical
    scale = np.divide(spreads[1], spreads[0], out=np.ones(len(is_unlike)), where=spreads.all(0))
    scale = np.array([float(f"{x:.2g}") for x in np.where(is_unlike, scale, 1)])
    offset = np.where(is_unlike & has_offset, pair.mean[1] - scale * pair.mean[0], 0)
    return scale[: len(actual.mean)], offset[: len(actual.mean)]


def _as_yaml(values: Floats | tuple[float, ...] | float) -> str:
    texts = [f"{value:.6g}" for value in np.atleast_1d(values)]
    return texts[0] if len(set(texts)) == 1 else f"[{', '.join(texts)}]"
