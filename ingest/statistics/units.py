"""Finds datasets that share statistics although their numbers are in different units."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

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
class Measured:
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
    small: Measured
    larger: list[Measured]
    dimension: int  # The worst one of `larger[0]`.


def find_conflicts(datasets: Sequence[Measured]) -> Iterator[Conflict]:
    """Yields a conflict for each stream that has one, unless it has `allow_unlike_units`."""
    for stream in dict.fromkeys(name for dataset in datasets for name in dataset.moments):
        known = datasets[0].catalog.streams.get(stream)
        if stream in STANDARD_COLUMNS or (known and known.config.allow_unlike_units):
            continue
        with_stream = [dataset for dataset in datasets if stream in dataset.moments]
        if found := _first_conflict(
            *_stacked([dataset.moments[stream] for dataset in with_stream])
        ):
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
    mean, std = (np.array([entry[key] for entry in statistics], float) for key in ("mean", "std"))
    is_unit = [
        _spans_unit_range(entry.get("min", np.nan), entry.get("max", np.nan))
        for entry in statistics
    ]
    found = _first_conflict(mean, std, is_unit)
    return found and (found[0], found[1][0], found[2])


def _first_conflict(mean: Floats, std: Floats, is_unit: Any) -> tuple[int, list[int], int] | None:
    """Returns a dataset, those with far larger values, and the worst dimension of the first."""
    for at in range(len(mean)):
        excess = _excess(at, mean, std, is_unit)
        if larger := np.flatnonzero(excess.any(axis=1)).tolist():
            return at, larger, int(excess[larger[0]].argmax())
    return None


def explain(conflicts: Sequence[Conflict], datasets: int) -> str:
    """Returns the error message for conflicts in a group of `datasets`, with their fixes."""
    lines, changes = [], dict[str, dict[str, tuple[Measured, Measured]]]()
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


def _stacked(moments: Sequence[Moments]) -> tuple[Floats, Floats, np.ndarray]:
    """Returns means, standard deviations and `_spans_unit_range`, each as [datasets, width].

    They are 0 where a dataset is narrower than the widest.
    """
    stacked = np.zeros((3, len(moments), max(len(entry.mean) for entry in moments)))
    for at, entry in enumerate(moments):
        is_unit = _spans_unit_range(entry.low, entry.high)
        stacked[:, at, : len(entry.mean)] = entry.mean, entry.variance**0.5, is_unit
    return stacked[0], stacked[1], stacked[2] > 0


def _spans_unit_range(low: ArrayLike, high: ArrayLike) -> np.ndarray:
    """Returns which dimensions run from about 0 or -1 to about 1, as a scaled gripper does."""
    low, high = np.asarray(low, float), np.asarray(high, float)
    is_unsigned = np.maximum(abs(low), abs(high - 1)) < 0.06
    # A joint may jitter by about ±1°, so this range has to be met exactly, as commands meet it.
    return np.asarray(is_unsigned | (np.maximum(abs(low + 1), abs(high - 1)) < 1e-3))


def _varies(mean: Floats, std: Floats) -> np.ndarray:
    return np.asarray(std > _CONSTANT * np.maximum(np.abs(mean), 1))


def _at_least_typical(values: Floats, among: np.ndarray, exempt: Any) -> Floats:
    """Raises each value that is not `exempt` to the one that a third of those `among` them exceed.

    So a joint that stays near 0 is judged by the robot's other joints, and not by its gripper.
    """
    ordered = np.sort(values[among])[::-1]
    typical = ordered[len(ordered) // 3] if len(ordered) else 0
    return np.where(exempt, values, np.maximum(values, typical))


def _excess(at: int, means: Floats, stds: Floats, is_unit: Any) -> Floats:
    """Returns how many times larger each dataset's dimensions are than those of dataset `at`.

    The result is [datasets, width], and 0 wherever the units look alike.
    """
    std, varies = stds[at], _varies(means[at], stds[at])
    size = _at_least_typical(np.hypot(means[at], std), varies, is_unit[at])
    ratio = np.hypot(means, stds) / np.where(varies, size, np.inf)
    has_no_spread = ~_varies(means, stds).any(axis=-1, keepdims=True)
    is_wider = (stds > _SPREAD_RATIO * std) | has_no_spread
    return np.where(ratio > np.where(is_wider, _SIZE_RATIO, _SIZE_RATIO_AT_ANY_SPREAD), ratio, 0)


def _propose_rescale(streams: Mapping[str, tuple[Measured, Measured]]) -> str | None:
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
        reusable = (
            step for step in found.values() if _resolves_conflict(*step, actual, target, has_offset)
        )
        found[name] = next(reusable, None) or _matching_rescale(actual, target, has_offset)
    for name, binding in dataset.bindings.items():  # Both sides of a delta change alike.
        reference = catalog.streams[name].config.delta or ""
        other, step = dataset.bindings.get(reference), found.get(reference) or found.get(name)
        if other and step and other.shape == binding.shape:
            found = {name: step, reference: step} | found
    entries = {name: (step.scale, step.offset) for name, step in dataset.config.rescale.items()}
    texts = {name: (_as_yaml(scale), _as_yaml(offset)) for name, (scale, offset) in entries.items()}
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
    mean, low, high = (
        x * scale + offset * has_offset for x in (actual.mean, actual.low, actual.high)
    )
    rescaled = replace(actual, mean=mean, variance=actual.variance * scale**2, low=low, high=high)
    return not any(_excess(at, *_stacked([rescaled, target])).any() for at in (0, 1))


def _matching_rescale(actual: Moments, target: Moments, has_offset: bool) -> tuple[Floats, Floats]:
    """Returns the scale and offset that give unlike dimensions about the target's range."""
    means, stds, is_unit = _stacked([actual, target])
    varies, sizes = _varies(means, stds), np.hypot(means, stds)
    typical = np.array([_at_least_typical(sizes[at], varies[at], is_unit[at]) for at in (0, 1)])
    small = int(not _excess(0, means, stds, is_unit).any())
    is_unlike = sizes[1 - small] > _SPREAD_RATIO * typical[small]
    spreads = np.array(
        [_at_least_typical(stds[at], varies[at] & is_unlike, is_unit[at]) for at in (0, 1)]
    )
    spreads = spreads if (varies & is_unlike).any(axis=1).all() else typical
    scale = np.divide(spreads[1], spreads[0], out=np.ones(len(is_unlike)), where=spreads.all(0))
    scale = np.array([float(f"{x:.2g}") for x in np.where(is_unlike, scale, 1)])
    offset = np.where(is_unlike & has_offset, means[1] - scale * means[0], 0)
    return scale[: len(actual.mean)], offset[: len(actual.mean)]


def _as_yaml(values: Floats | tuple[float, ...] | float) -> str:
    texts = [f"{value:.6g}" for value in np.atleast_1d(values)]
    return texts[0] if len(set(texts)) == 1 else f"[{', '.join(texts)}]"
