"""Computes weighted statistics in two passes over the samples, which the workers' code makes."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ingest.arrays import Floats, Ints
from ingest.catalog import Catalog, DatasetEntry
from ingest.catalog.streams import STANDARD_COLUMNS
from ingest.errors import ConfigError, DataError
from ingest.graph.cluster.tasks import Task, run_tasks
from ingest.jobs.check.on_error import skip_faulty_episodes
from ingest.jobs.partitions import count_frames, partition_episodes
from ingest.plan.plan import Samples
from ingest.samples.maker import BlockMaker
from ingest.samples.mapping import MapSample
from ingest.samples.numbers.build import transforms_for
from ingest.samples.numbers.transforms import Values
from ingest.samples.report import Report
from ingest.statistics.moments import Moments
from ingest.statistics.quantiles import Counts, Search
from ingest.statistics.units import Measured

_CHUNK_BYTES = 16 << 20
_PORTION_FRAMES = 200_000
# Quantiles are found by counting, so a frame of average weight counts as so many frames.
_WEIGHT_UNIT = 1 << 16
Numbers = dict[str, dict[str, Any]]  # By stream, then by statistic.
_Found = dict[str, tuple[Moments, Counts]]  # By stream.
_Bins = Mapping[str, Ints] | None  # By stream, in the second pass.


@dataclass(frozen=True)
class Member:
    """One dataset of a group that shares its statistics."""

    catalog: Catalog  # Of this dataset alone.
    weight: float  # How often a frame comes in training, times its own weight if it has one.
    map_sample: MapSample | None = None
    # For some streams, the only step of the window that counts, other than for min and max.
    own_steps: Mapping[str, int] = field(default_factory=dict)

    @property
    def dataset(self) -> DatasetEntry:
        return self.catalog.datasets[0]

    def maker(self) -> BlockMaker:
        """Returns a maker that does not normalise and, as in validation, does not augment."""
        catalog = replace(self.catalog, split="validation")
        return BlockMaker(catalog, transforms_for(catalog, statistics=False), self.map_sample)

    def numbers(self, columns: Values) -> Values:
        """Returns the columns that are measured, each as [samples, steps, real dimensions]."""
        found = Values()
        for name, values in columns.items():
            stream = self.catalog.streams.get(name)
            if self.map_sample:
                is_measured, leading = name not in STANDARD_COLUMNS, 1
            else:
                is_measured = bool(stream and stream.kind == "number")
                is_measured &= name in self.dataset.bindings
                leading = 1 + len(stream.time_axis if stream else ())
            if is_measured and values.dtype.kind in "biuf" and values.size:
                width = values.shape[-1] if values.ndim > leading else 1
                mask = columns.get(f"{name}_dim_mask")
                found[name] = values.reshape(len(values), -1, width)
                if mask is not None and mask.shape[1:] == (width,) and mask.any():
                    found[name] = found[name][..., : np.nonzero(mask)[1].max() + 1]
        return found


def members_of(catalog: Catalog) -> list[Member]:
    """Weighs each dataset as the loader does, and leaves out its cameras and skipped episodes."""
    streams = {name: stream for name, stream in catalog.streams.items() if not stream.is_camera}
    if not any(stream.kind == "number" for stream in streams.values()):
        raise ConfigError("No stream holds numbers. Add one to sample.streams.")
    datasets = tuple(dataset.with_streams(list(streams)) for dataset in catalog.datasets)
    if not catalog.follows_frame_weights:
        datasets = tuple(replace(d, selection=replace(d.selection, weights=None)) for d in datasets)
    tabular = replace(catalog, datasets=datasets, streams=streams)
    # What is skipped is not made up for, so the weights are divided among all selected frames.
    return [
        Member(replace(tabular, datasets=(kept,)), share / dataset.selection.total_weight)
        for dataset, kept, share in zip(
            datasets, skip_faulty_episodes(tabular).datasets, catalog.weights, strict=True
        )
    ]


def measure(
    groups: Mapping[str, Sequence[Member]],
    levels: Mapping[str, float],
    check: Callable[[list[Measured]], None],
) -> tuple[dict[str, Numbers], dict[int, dict[str, int]]]:
    """Returns each group's statistics, and by dataset number the width of each of its streams.

    Datasets of weight 0 give only the streams and the dimensions that the others lack, since they
    may be validated on. After the first pass, `check` gets the other datasets of each group.
    """
    parts = {
        (group, counts): _rescaled(some)
        for group, members in groups.items()
        for counts in (True, False)
        if (some := [member for member in members if bool(member.weight) == counts])
    }
    coarse, own = _scan(parts, {}, "Measuring")
    widths = {n: {name: len(m.mean) for name, m in found.items()} for n, found in own.items()}
    for members in groups.values():
        check([Measured(m.catalog, own[m.dataset.number]) for m in members if m.weight])
    searches = {
        part: {name: Search(counts, len(m.mean), levels) for name, (m, counts) in found.items()}
        for part, found in coarse.items()
    }
    fine, _ = _scan(parts, searches, "Quantiles")
    results: dict[str, Numbers] = {group: {} for group in groups}
    for part, found in coarse.items():
        for name, (moments, _) in sorted(found.items()):
            numbers = moments.to_dict()
            for level, values in searches[part][name].finish(fine[part][name][1]).items():
                numbers[level] = values.clip(numbers["min"], numbers["max"]).tolist()
            known = results[part[0]].setdefault(name, numbers)
            for key in known.keys() - {"count"}:
                known[key] += numbers[key][len(known[key]) :]
    return results, widths


def _rescaled(members: list[Member]) -> tuple[list[Member], bool]:
    """Makes the frames' weights average 1, and tells whether any two differ."""
    selections = [member.dataset.selection for member in members]
    weights = np.array([member.weight or 1.0 for member in members])
    totals = weights * [selection.total_weight for selection in selections]
    frames = np.array([selection.frames for selection in selections])
    mean = totals.sum() / frames.sum()
    is_even = np.allclose(totals / frames / mean, 1, rtol=1e-12, atol=0)
    return (
        [replace(m, weight=weight / mean) for m, weight in zip(members, weights, strict=True)],
        not is_even or any(selection.is_weighted for selection in selections),
    )


def _scan(
    parts: Mapping[Any, tuple[list[Member], bool]],
    searches: Mapping[Any, Mapping[str, Search]],
    title: str,
) -> tuple[dict[Any, _Found], dict[int, dict[str, Moments]]]:
    """Returns what was found in each part, and each dataset's own moments."""
    tasks, part_of = [], {}
    for part, (members, is_weighted) in parts.items():
        bins = {name: search.bins for name, search in searches[part].items()} if searches else None
        for member in members:
            part_of[member.dataset.number] = part
            for slots in partition_episodes(member.dataset, _PORTION_FRAMES):
                frames = count_frames(member.dataset, slots)
                tasks.append(Task(member, (slots, bins, is_weighted), frames))
    moments: dict[tuple[Any, str], dict[tuple[int, int], Moments]] = {}
    counts: dict[tuple[Any, str], Counts] = {}
    for task, found in run_tasks(_count, tasks, tasks[0].shared.catalog.config.loader, title):
        number = task.shared.dataset.number
        for name, (own_moments, own_counts) in found.items():
            key = part_of[number], name
            moments.setdefault(key, {})[number, task.own[0][0]] = own_moments
            counts[key] = counts[key] + own_counts if key in counts else own_counts
    totals: dict[Any, _Found] = {part: {} for part in parts}
    own: dict[int, dict[str, Moments]] = {number: {} for number in part_of}
    for (part, name), each in sorted(moments.items()):
        # In a fixed order, so that all ranks and all runs round alike.
        pooled = functools.reduce(operator.add, (each[portion] for portion in sorted(each)))
        totals[part][name] = pooled, counts[part, name]
        for (number, _), some in sorted(each.items()):
            own[number][name] = own[number][name] + some if name in own[number] else some
    return totals, own


def _count(member: Member, portion: tuple[list[int], _Bins, bool]) -> _Found:
    (episode_slots, bins, is_weighted), dataset = portion, member.dataset
    mine = dataset.selection.subset(np.isin(dataset.selection.episode_slot, episode_slots))
    slots, frames = mine.frame_indices()
    weights = member.weight * (np.ones(len(frames)) if mine.weights is None else mine.weights)
    maker, total = member.maker(), _Found()
    step = max(1, _CHUNK_BYTES // member.catalog.sample_bytes)
    for some in np.split(np.arange(len(frames)), range(step, len(frames), step)):
        samples = Samples(some, np.full(len(some), dataset.number), slots[some], frames[some])
        columns = maker.make(samples, Report())
        made = columns["position"]
        for name, values in member.numbers(columns).items():
            is_allowed = member.map_sample or member.catalog.streams[name].config.allow_nonfinite
            is_finite = np.isfinite(values).all(axis=(1, 2))
            if not (is_allowed or is_finite.all()):
                bad = made[is_finite.argmin()]
                raise DataError(
                    f"Dataset {dataset.name!r}, episode {dataset.episodes.index[slots[bad]]}: "
                    f"sample.hook or sample.transforms makes {name!r} NaN or infinite in the "
                    f"sample of row {frames[bad]}. Correct that, or exclude the episode."
                )
            moments, counts = _summary(
                values,
                weights[made] if is_weighted else None,
                member.own_steps.get(name),
                bins[name] if bins else None,
            )
            if name in total:
                moments, counts = total[name][0] + moments, total[name][1] + counts
            total[name] = moments, counts
    return total


def _summary(
    values: np.ndarray, weights: Floats | None, own_step: int | None, bins: Ints | None
) -> tuple[Moments, Counts]:
    """Summarises [samples, steps, width] values, less those that are not finite."""
    counted = values if own_step is None else values[:, own_step, None]
    flat = counted.reshape(-1, values.shape[-1])
    is_data = np.isfinite(flat)
    if weights is None:
        each = times = None if is_data.all() else is_data.astype(np.int64)
    else:
        of_rows = weights.repeat(counted.shape[1])[:, None]
        each = of_rows * is_data
        times = np.maximum(np.rint(of_rows * _WEIGHT_UNIT), 1).astype(np.int64) * is_data
    moments = Moments.of(flat, each)
    if counted.size < values.size and bins is None:
        is_data = np.isfinite(values)
        low = np.where(is_data, values, np.inf).min(0).min(0)
        moments = replace(moments, low=low, high=np.where(is_data, values, -np.inf).max(0).max(0))
    return moments, Counts.of(flat, bins, times)
