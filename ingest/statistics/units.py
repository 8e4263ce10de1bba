"""Finds datasets that share statistics although their numbers are in unlike units."""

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
_STILL = 1e-3  # Of a dimension's standard deviation, relative to its mean or to 1.
_PROPOSALS = 4


@dataclass(frozen=True)
class Measured:
    """One dataset's own moments, by stream."""

    catalog: Catalog  # Of this dataset alone.
    moments: Mapping[str, Moments]

    @property
    def name(self) -> str:
        return self.catalog.datasets[0].name


@dataclass(frozen=True)
class Conflict:
    """A stream in which the values of `larger` dwarf those of `small`."""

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
        holders = [dataset for dataset in datasets if stream in dataset.moments]
        mean, std = _stacked([dataset.moments[stream] for dataset in holders])
        if found := _first_conflict(mean, std):
            small, larger, worst = found
            yield Conflict(stream, holders[small], [holders[n] for n in larger], worst)


def unlike_units(statistics: Sequence[Mapping[str, Any]]) -> tuple[int, int, int] | None:
    """Looks for unlike units among datasets whose statistics a trainer pools by itself.

    Args:
        statistics: Each dataset's `mean` and `std` of one stream, all of one width.

    Returns:
        None, or the number of a dataset, that of one whose values dwarf its own, and the dimension.
    """
    mean, std = (np.array([own[key] for own in statistics], float) for key in ("mean", "std"))
    found = _first_conflict(mean, std)
    return found and (found[0], found[1][0], found[2])


def _first_conflict(mean: Floats, std: Floats) -> tuple[int, list[int], int] | None:
    """Returns a dataset, those that dwarf it, and the worst dimension of the first of them."""
    for at in range(len(mean)):
        excess = _excess(mean[at], std[at], mean, std)
        if larger := np.flatnonzero(excess.any(axis=1)).tolist():
            return at, larger, int(excess[larger[0]].argmax())
    return None


def explain(conflicts: Sequence[Conflict], datasets: int) -> str:
    """Gives both ranges of each conflict among so many datasets, and the lines that remove it."""
    lines, changes = [], dict[str, dict[str, tuple[Measured, Measured]]]()
    for conflict in conflicts:
        stream, small, at = conflict.stream, conflict.small, conflict.dimension
        ranges = [
            f"{own.moments[stream].low[at]:.4g} to {own.moments[stream].high[at]:.4g} "
            f"in {own.name!r}"
            for own in (small, conflict.larger[0])
        ]
        lines.append(f"Dimension {at} of {stream!r} is {ranges[0]}, but {ranges[1]}.")
        is_odd_one = len(conflict.larger) > datasets / 2
        pairs = [(small, conflict.larger[0])] if is_odd_one else []
        for changed, target in pairs or [(own, small) for own in conflict.larger]:
            changes.setdefault(changed.name, {})[stream] = changed, target
    lines.append(
        "These look like unlike units, and shared statistics would flatten the smaller values. "
        "Convert them with a dataset's `rescale`, which gives value * scale + offset (from degrees "
        "to radians, the scale is 0.017453)."
    )
    for name, streams in list(changes.items())[:_PROPOSALS]:
        if proposal := _proposal(streams):
            lines.append(f"To match the ranges, give the dataset {name!r} the line `{proposal}`.")
    flags = " and ".join(f"sample.streams.{c.stream}.allow_unlike_units: true" for c in conflicts)
    return "\n".join([*lines, f"If the pooling is meant, set {flags}."])


def _stacked(moments: Sequence[Moments]) -> tuple[Floats, Floats]:
    """Returns [datasets, width] means and standard deviations, with 0 where there is no data."""
    mean, std = np.zeros((2, len(moments), max(len(own.mean) for own in moments)))
    for at, own in enumerate(moments):
        mean[at, : len(own.mean)], std[at, : len(own.mean)] = own.mean, own.variance**0.5
    return mean, std


def _moves(mean: Floats, std: Floats) -> np.ndarray:
    return np.asarray(std > _STILL * np.maximum(np.abs(mean), 1))


def _at_least_typical(values: Floats, among: np.ndarray) -> Floats:
    """Raises each value to the one that a third of those `among` them exceed.

    So a joint that stays near 0 is judged by the robot's others, and a gripper's unit judges none.
    """
    ordered = np.sort(values[among])[::-1]
    return np.maximum(values, ordered[len(ordered) // 3] if len(ordered) else 0)


def _excess(mean: Floats, std: Floats, means: Floats, stds: Floats) -> Floats:
    """Returns by how much other datasets' dimensions dwarf one dataset's, or 0 if they do not."""
    moves = _moves(mean, std)
    size = _at_least_typical(np.hypot(mean, std), moves)
    ratio = np.hypot(means, stds) / np.where(moves, size, np.inf)
    has_no_spread = ~_moves(means, stds).any(axis=-1, keepdims=True)
    is_wider = (stds > _SPREAD_RATIO * std) | has_no_spread
    return np.where(ratio > np.where(is_wider, _SIZE_RATIO, _SIZE_RATIO_AT_ANY_SPREAD), ratio, 0)


def _proposal(streams: Mapping[str, tuple[Measured, Measured]]) -> str | None:
    """Writes one dataset's `rescale`. Streams get the same if it serves, so that deltas hold."""
    catalog = next(iter(streams.values()))[0].catalog
    dataset, found = catalog.datasets[0], dict[str, tuple[Floats, Floats]]()
    if any(dataset.bindings[name].poses for name in streams):  # Not in the stored dimensions.
        return None
    for name in sorted(streams, key=lambda name: bool(catalog.streams[name].config.delta)):
        own, target = (measured.moments[name] for measured in streams[name])
        has_offset = not catalog.streams[name].config.delta
        fitting = (step for step in found.values() if _serves(*step, own, target, has_offset))
        found[name] = next(fitting, None) or _matching(own, target, has_offset)
    for name, binding in dataset.bindings.items():  # Both sides of a delta change alike.
        reference = catalog.streams[name].config.delta or ""
        other, step = dataset.bindings.get(reference), found.get(reference) or found.get(name)
        if other and step and other.shape == binding.shape:
            found = {name: step, reference: step} | found
    entries = {name: (own.scale, own.offset) for name, own in dataset.config.rescale.items()}
    texts = {name: (_text(scale), _text(offset)) for name, (scale, offset) in entries.items()}
    for name, (scale, offset) in found.items():
        before = dataset.config.rescale.get(name, Rescale())
        texts[name] = _text(scale * before.scale), _text(scale * before.offset + offset)
    listed = ", ".join(f"{name}: {{scale: {a}, offset: {b}}}" for name, (a, b) in texts.items())
    return f"rescale: {{{listed}}}"


def _serves(scale: Floats, offset: Floats, own: Moments, target: Moments, has_offset: bool) -> bool:
    if len(scale) != len(own.mean):
        return False
    mean = own.mean * scale + offset * has_offset
    means, stds = _stacked([replace(own, mean=mean, variance=own.variance * scale**2), target])
    return not any(_excess(means[at], stds[at], means, stds).any() for at in (0, 1))


def _matching(own: Moments, target: Moments, has_offset: bool) -> tuple[Floats, Floats]:
    """Returns the scale and offset that give unlike dimensions about the target's range."""
    means, stds = _stacked([own, target])
    moves, sizes = _moves(means, stds), np.hypot(means, stds)
    typical = np.array([_at_least_typical(sizes[at], moves[at]) for at in (0, 1)])
    small = int(not _excess(means[0], stds[0], means, stds).any())
    is_unlike = sizes[1 - small] > _SPREAD_RATIO * typical[small]
    spreads = np.array([_at_least_typical(stds[at], moves[at] & is_unlike) for at in (0, 1)])
    spreads = spreads if (moves & is_unlike).any(axis=1).all() else typical
    scale = np.divide(spreads[1], spreads[0], out=np.ones(len(is_unlike)), where=spreads.all(0))
    scale = np.array([float(f"{x:.2g}") for x in np.where(is_unlike, scale, 1)])
    offset = np.where(is_unlike & has_offset, means[1] - scale * means[0], 0)
    return scale[: len(own.mean)], offset[: len(own.mean)]


def _text(values: Floats | tuple[float, ...] | float) -> str:
    texts = [f"{value:.6g}" for value in np.atleast_1d(values)]
    return texts[0] if len(set(texts)) == 1 else f"[{', '.join(texts)}]"
