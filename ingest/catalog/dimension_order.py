"""Detects dimensions that are in different orders: across datasets, or across a delta."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ingest.catalog.bindings import Binding
from ingest.catalog.dimension_names import DimensionNames, Name, comparable
from ingest.catalog.poses import poses_of
from ingest.config import DatasetConfig, StreamConfig
from ingest.config.curation import rotation_width
from ingest.errors import ConfigError

_QUANTITY = re.compile(r"(.+)_(pos|vel|acc|eff|torque|current)(?:ition|ocity|eleration|ort)?")


@dataclass(frozen=True)
class BoundDataset:
    """A dataset's name, settings and bindings, which is all that this check needs."""

    name: str
    config: DatasetConfig
    bindings: Mapping[str, Binding]


@dataclass(frozen=True)
class Reordering:
    """The `sources` entry that puts one dataset's stream in order."""

    dataset: str
    stream: str
    source: Any


@dataclass(frozen=True)
class Conflict:
    """A mismatch of order. As a string, it is the error message."""

    problem: str
    stream: str
    fix: Reordering | None

    def __str__(self) -> str:
        remedy = "Choose and order the dimensions with a source's indices."
        if fix := self.fix:
            line = json.dumps({fix.stream: fix.source}, ensure_ascii=False)
            line = re.sub(r'"([A-Za-z][\w.]*)"', r"\1", line)
            remedy = f"Give the dataset {fix.dataset!r} the line `sources: {line}`."
        return (
            f"{self.problem} {remedy} If the order is meant, set "
            f"sample.streams.{self.stream}.allow_name_mismatch: true."
        )


def first_conflict(
    streams: Mapping[str, StreamConfig], datasets: Sequence[BoundDataset]
) -> Conflict | None:
    """Returns the first mismatch, between two datasets or between a delta and its reference."""
    checked = {name: stream for name, stream in streams.items() if not stream.allow_name_mismatch}
    layouts: dict[tuple[str, str | None], dict[Any, BoundDataset]] = {}
    for dataset in datasets:
        for name in (name for name in checked if name in dataset.bindings):
            binding = dataset.bindings[name]
            # A transform may reorder, so only datasets with the same one can be compared.
            earlier = layouts.setdefault((name, dataset.config.transform), {})
            if any(binding.names) and (binding.names, binding.poses) not in earlier:
                for other in earlier.values():
                    if conflict := _between_datasets(name, other, dataset):
                        return conflict
                earlier[binding.names, binding.poses] = dataset
        for name, stream in checked.items() if not dataset.config.transform else ():
            is_delta = {name, stream.delta} <= dataset.bindings.keys()
            if is_delta and (conflict := _within_delta(name, streams, dataset)):
                return conflict
    return None


def _between_datasets(stream: str, first: BoundDataset, second: BoundDataset) -> Conflict | None:
    """Returns a conflict if two datasets have a stream's dimension at different indices."""
    bindings = first.bindings[stream], second.bindings[stream]
    has_same_poses = bindings[0].poses == bindings[1].poses
    is_as_stored = has_same_poses or not any(pose.widening for b in bindings for pose in b.poses)
    names = comparable(*(b.names if has_same_poses else delivered_names(b) for b in bindings))
    indices = [_indices_by_name(side) for side in names]
    shared = [name for name in indices[0] if name in indices[1]]
    moved = [
        name
        for name in shared
        if not (indices[0][name] <= indices[1][name] or indices[1][name] <= indices[0][name])
    ]
    if not moved:
        return None
    fix = None
    for side, dataset in ((1, second), (0, first)) if is_as_stored else ():
        wanted = {at: name for name in shared for at in indices[1 - side][name]}
        fix = fix or _reordering(dataset, stream, names[side], wanted)
    at = [min(indices[side][moved[0]] - indices[1 - side][moved[0]]) for side in (0, 1)]
    problem = (
        f"The stream {stream!r} has {moved[0].text!r} at index {at[0]} in {first.name!r}, but at "
        f"{at[1]} in {second.name!r}. The orders are {_format_names(names[0])} and "
        f"{_format_names(names[1])}."
    )
    return Conflict(problem, stream, fix)


def _within_delta(
    stream: str, streams: Mapping[str, StreamConfig], dataset: BoundDataset
) -> Conflict | None:
    """Returns a conflict if a delta would subtract a dimension of another name."""
    reference = streams[stream].delta or ""
    names, other = comparable(dataset.bindings[stream].names, dataset.bindings[reference].names)
    subtractions = _delta_pairs(stream, streams, dataset)
    pairs = [(i, j) for i, j in subtractions if i < len(names) and j < len(other)]
    for i, j in pairs:
        a, b = names[i], other[j]
        if a and a != b and (a in other or (b and (b in names or _is_other_quantity(a, b)))):
            wanted = {j: name for i, j in pairs if (name := names[i]) and name in other}
            fix = _reordering(dataset, reference, other, wanted) if a in other else None
            subtracted = repr(b.text) if b else "an unnamed dimension"
            problem = (
                f"Dataset {dataset.name!r}: the delta of {stream!r} from {reference!r} would "
                f"subtract {subtracted} from {a.text!r}, at index {i}. The orders are "
                f"{_format_names(names)} and {_format_names(other)}."
            )
            if not fix:
                problem += " Leave out of delta_dims what is to stay absolute."
            return Conflict(problem, stream, fix)
    return None


def _delta_pairs(
    stream: str, streams: Mapping[str, StreamConfig], dataset: BoundDataset
) -> Iterator[tuple[int, int]]:
    """Yields each index of a delta's stream, with the reference's index that is subtracted."""
    binding = dataset.bindings[stream]
    dims = dataset.config.delta_dims.get(stream, streams[stream].delta_dims)
    if dims is None:
        dims = () if binding.poses else tuple(range(len(binding.names)))
    yield from zip(dims, dims, strict=True)
    with suppress(ConfigError):  # Building the transforms reports poses that cannot be paired.
        for pose in poses_of(streams, dataset.config, stream):
            count = pose.stop - pose.start if pose.reference_rotation == pose.rotation else 3
            start = pose.reference_start or 0
            yield from ((pose.start + step, start + step) for step in range(count))


def delivered_names(binding: Binding) -> DimensionNames:
    """Returns the dimensions' names, with None for rotations that are converted."""
    names = list(binding.names)
    for pose in sorted(binding.poses, key=lambda pose: -pose.start):
        if pose.output and pose.output != pose.rotation:
            names[pose.start + 3 : pose.stop] = [None] * rotation_width(pose.output)
    return tuple(names)


def _is_other_quantity(first: Name, second: Name) -> bool:
    """Tells whether the names are such as left.pos and left.vel."""
    a, b = _QUANTITY.fullmatch(first.words), _QUANTITY.fullmatch(second.words)
    return bool(a and b and a[1] == b[1] and a[2] != b[2])


def _indices_by_name(names: DimensionNames) -> dict[Name, set[int]]:
    indices: dict[Name, set[int]] = {}
    for at, name in enumerate(names):
        if name:
            indices.setdefault(name, set()).add(at)
    return indices


def _reordering(
    dataset: BoundDataset, stream: str, names: DimensionNames, wanted: Mapping[int, Name]
) -> Reordering | None:
    """Moves the `wanted` names to their indices. The other dimensions fill the gaps, in order."""
    width = len(names)
    free = {name: sorted(indices) for name, indices in _indices_by_name(names).items()}
    placed = {at: free[wanted[at]].pop(0) for at in sorted(wanted) if free[wanted[at]]}
    if max(placed) >= width:
        return None
    rest = iter(sorted(set(range(width)) - set(placed.values())))
    order = [placed[at] if at in placed else next(rest) for at in range(width)]
    if order == list(range(width)):
        return None
    stored = [
        (dataset.config.rename.get(part.feature.key, part.feature.key), index)
        for part in dataset.bindings[stream].parts
        for index in part.indices or range((part.feature.shape or (1,))[-1])
    ]
    parts = [
        {"key": key, "indices": [index for _, index in run]}
        for key, run in itertools.groupby((stored[at] for at in order), lambda entry: entry[0])
    ]
    return Reordering(dataset.name, stream, parts[0] if len(parts) == 1 else parts)


def _format_names(names: Iterable[Name | None]) -> str:
    texts = [name.text if name else "?" for name in names]
    return f"[{', '.join(texts[:64])}{', …' if texts[64:] else ''}]"
