"""Computes weighted statistics in two passes over the samples, made as the loader makes them."""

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
from ingest.samples.numbers.build import build_transforms
from ingest.samples.numbers.transforms import Values
from ingest.samples.report import Report
from ingest.statistics.moments import Moments
from ingest.statistics.quantiles import Histogram, QuantileSearch
from ingest.statistics.units import DatasetMoments

_CHUNK_BYTES = 16 << 20
_PARTITION_FRAMES = 200_000
# Quantiles are found by counting, so a frame of average weight counts as so many frames.
_WEIGHT_UNIT = 1 << 16
Numbers = dict[str, dict[str, Any]]  # By stream, then by statistic.
_Summaries = dict[str, tuple[Moments, Histogram]]  # By stream.
_Bins = Mapping[str, Ints] | None  # By stream, in the second pass.


@dataclass(frozen=True)
class WeightedDataset:
    """A member of a statistics group: one dataset, and how much its frames count."""

    catalog: Catalog  # A catalog of this dataset alone.
    weight: float  # How often training draws a frame, before any `frame_weight`.
    map_sample: MapSample | None = None
    # For some streams, the only step of the window that counts, other than for min and max.
    counted_steps: Mapping[str, int] = field(default_factory=dict)

    @property
    def dataset(self) -> DatasetEntry:
        return self.catalog.datasets[0]

    def maker(self) -> BlockMaker:
        """Returns a maker that does not normalise and, as in validation, does not augment."""
        catalog = replace(self.catalog, split="validation")
        return BlockMaker(catalog, build_transforms(catalog, statistics=False), self.map_sample)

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


# A part has a group's datasets of weight 0, or its others, and whether their frames' weights vary.
_Parts = Mapping[Any, tuple[list[WeightedDataset], bool]]


def weigh_datasets(catalog: Catalog) -> list[WeightedDataset]:
    """Weighs each dataset as the loader does, and leaves out its cameras and skipped episodes."""
    streams = {name: stream for name, stream in catalog.streams.items() if not stream.is_camera}
    if not any(stream.kind == "number" for stream in streams.values()):
        raise ConfigError("No stream holds numbers. Add one to sample.streams.")
    datasets = tuple(dataset.with_streams(list(streams)) for dataset in catalog.datasets)
    if not catalog.follows_frame_weights:
        datasets = tuple(replace(d, selection=replace(d.selection, weights=None)) for d in datasets)
    tabular = replace(catalog, datasets=datasets, streams=streams)
    # The loader replaces no skipped sample, so the weights are divided among all selected frames.
    return [
        WeightedDataset(replace(tabular, datasets=(kept,)), share / dataset.selection.total_weight)
        for dataset, kept, share in zip(
            datasets, skip_faulty_episodes(tabular).datasets, catalog.weights, strict=True
        )
    ]


def measure(
    groups: Mapping[str, Sequence[WeightedDataset]],
    levels: Mapping[str, float],
    check: Callable[[list[DatasetMoments]], None],
) -> tuple[dict[str, Numbers], dict[int, dict[str, int]]]:
    """Returns each group's statistics, and by dataset number the width of each of its streams.

    Datasets of weight 0 give only the streams and the dimensions that the others lack, since they
    may be validated on. After the first pass, `check` gets the other datasets of each group.
    """
    parts, coarse, widths = first_pass(groups, check)
    searches = {
        part: {
            name: QuantileSearch(counts, len(m.mean), levels) for name, (m, counts) in found.items()
        }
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


def first_pass(
    groups: Mapping[str, Sequence[WeightedDataset]], check: Callable[[list[DatasetMoments]], None]
) -> tuple[_Parts, dict[Any, _Summaries], dict[int, dict[str, int]]]:
    """Measures moments and coarse histograms, and calls `check` with each group's moments.

    Returns the parts, their summaries, and by dataset number the width of each stream.
    """
    parts = {
        (group, has_weight): _normalise_weights(chosen)
        for group, members in groups.items()
        for has_weight in (True, False)
        if (chosen := [member for member in members if bool(member.weight) == has_weight])
    }
    coarse, moments = _scan(parts, {}, "Measuring")
    for members in groups.values():
        check([DatasetMoments(m.catalog, moments[m.dataset.number]) for m in members if m.weight])
    widths = {n: {name: len(m.mean) for name, m in found.items()} for n, found in moments.items()}
    return parts, coarse, widths


def _normalise_weights(members: list[WeightedDataset]) -> tuple[list[WeightedDataset], bool]:
    """Scales the frames' weights to a mean of 1, and returns whether any two differ too."""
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
    parts: _Parts, searches: Mapping[Any, Mapping[str, QuantileSearch]], title: str
) -> tuple[dict[Any, _Summaries], dict[int, dict[str, Moments]]]:
    """Runs one pass, and returns each part's summaries and each dataset's moments.

    `searches` has the bins of the second pass, and is empty in the first.
    """
    tasks, part_of = [], {}
    for part, (members, is_weighted) in parts.items():
        bins = {name: search.bins for name, search in searches[part].items()} if searches else None
        for member in members:
            part_of[member.dataset.number] = part
            for slots in partition_episodes(member.dataset, _PARTITION_FRAMES):
                frames = count_frames(member.dataset, slots)
                tasks.append(Task(member, (slots, bins, is_weighted), frames))
    moments: dict[tuple[Any, str], dict[tuple[int, int], Moments]] = {}
    counts: dict[tuple[Any, str], Histogram] = {}
    for task, found in run_tasks(
        _measure_partition, tasks, tasks[0].shared.catalog.config.loader, title
    ):
        number = task.shared.dataset.number
        for name, (new_moments, new_counts) in found.items():
            key = part_of[number], name
            moments.setdefault(key, {})[number, task.argument[0][0]] = new_moments
            counts[key] = counts[key] + new_counts if key in counts else new_counts
    totals: dict[Any, _Summaries] = {part: {} for part in parts}
    by_dataset: dict[int, dict[str, Moments]] = {number: {} for number in part_of}
    for (part, name), partitions in sorted(moments.items()):
        # The sum has a fixed order, so that all ranks and all runs round alike.
        pooled = functools.reduce(operator.add, (partitions[at] for at in sorted(partitions)))
        totals[part][name] = pooled, counts[part, name]
        for (number, _), new in sorted(partitions.items()):
            known = by_dataset[number]
            known[name] = known[name] + new if name in known else new
    return totals, by_dataset


def _measure_partition(
    member: WeightedDataset, partition: tuple[list[int], _Bins, bool]
) -> _Summaries:
    """Summarises some episodes of one dataset, as one task."""
    (episode_slots, bins, is_weighted), dataset = partition, member.dataset
    selection = dataset.selection.subset(np.isin(dataset.selection.episode_slot, episode_slots))
    slots, frames = selection.frame_indices()
    weights = member.weight * (
        np.ones(len(frames)) if selection.weights is None else selection.weights
    )
    maker, total = member.maker(), _Summaries()
    step = max(1, _CHUNK_BYTES // member.catalog.sample_bytes)
    for chunk in np.split(np.arange(len(frames)), range(step, len(frames), step)):
        samples = Samples(chunk, np.full(len(chunk), dataset.number), slots[chunk], frames[chunk])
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
            moments, counts = _summarise(
                values,
                weights[made] if is_weighted else None,
                member.counted_steps.get(name),
                bins[name] if bins else None,
            )
            if name in total:
                moments, counts = total[name][0] + moments, total[name][1] + counts
            total[name] = moments, counts
    return total


def _summarise(
    values: np.ndarray, weights: Floats | None, counted_step: int | None, bins: Ints | None
) -> tuple[Moments, Histogram]:
    """Summarises [samples, steps, width] values, ignoring those that are not finite."""
    counted = values if counted_step is None else values[:, counted_step, None]
    flat = counted.reshape(-1, values.shape[-1])
    is_data = np.isfinite(flat)
    if weights is None:
        weight = repeats = None if is_data.all() else is_data.astype(np.int64)
    else:
        row_weights = weights.repeat(counted.shape[1])[:, None]
        weight = row_weights * is_data
        repeats = np.maximum(np.rint(row_weights * _WEIGHT_UNIT), 1).astype(np.int64) * is_data
    moments = Moments.of(flat, weight)
    if counted.size < values.size and bins is None:
        is_data = np.isfinite(values)
        low = np.where(is_data, values, np.inf).min(0).min(0)
        moments = replace(moments, low=low, high=np.where(is_data, values, -np.inf).max(0).max(0))
    return moments, Histogram.of(flat, bins, repeats)
