"""Computes weighted statistics in two passes over the samples, made as the loader makes them."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ingest.arrays import Floats, Ints
from ingest.catalog import Catalog, DatasetEntry
from ingest.catalog.streams import STANDARD_COLUMNS
from ingest.errors import ConfigError, DataError
from ingest.graph.cluster.address import has_cluster
from ingest.graph.cluster.tasks import Task, run_tasks
from ingest.jobs.faults import skip_faulty_episodes
from ingest.jobs.partitions import count_frames, estimate_seconds, partition_episodes
from ingest.plan.plan import Samples
from ingest.samples.maker import BlockMaker
from ingest.samples.mapping import MapSample
from ingest.samples.numbers.build import build_transforms
from ingest.samples.numbers.transforms import Values
from ingest.samples.report import Report
from ingest.samples.trial import try_user_code
from ingest.statistics.moments import Moments
from ingest.statistics.quantiles import Histogram, QuantileSearch
from ingest.statistics.units import DatasetMoments

_CHUNK_BYTES = 16 << 20
_PARTITION_FRAMES = 200_000
_BY_SAMPLE_S = 1e-3  # A guess at how long a user's function takes for one sample.
_BYTE_S = 1e-8  # How long each byte of a sample takes to make and measure.
# Quantiles are found by counting, so a frame of average weight counts as so many frames.
_WEIGHT_UNIT = 1 << 16
Numbers = dict[str, dict[str, Any]]  # By stream, then by statistic.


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

    def with_cameras(self, catalog: Catalog) -> Catalog:
        """Returns a catalog of this dataset's frames, with all streams of the whole `catalog`."""
        dataset = replace(catalog.datasets[self.dataset.number], selection=self.dataset.selection)
        return replace(catalog, datasets=(dataset,))

    def estimate_seconds(self, episodes: int, samples: int) -> float:
        """Estimates one core's time to make and measure so many samples."""
        each_s = self.catalog.sample_bytes * _BYTE_S
        if self.map_sample or self.catalog.config.sample.hook:
            each_s += _BY_SAMPLE_S
        return estimate_seconds(self.dataset, episodes, samples, samples) + samples * each_s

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


class _Part:
    """The datasets of a group that have the weight 0, or its others. They are measured together."""

    def __init__(self, group: str, members: list[WeightedDataset]) -> None:
        selections = [member.dataset.selection for member in members]
        weights = np.array([member.weight or 1.0 for member in members])
        totals = weights * [selection.total_weight for selection in selections]
        frames = np.array([selection.frames for selection in selections])
        mean = totals.sum() / frames.sum()
        is_even = np.allclose(totals / frames / mean, 1, rtol=1e-12, atol=0)
        self.group, self.is_weighted = group, not is_even or any(s.is_weighted for s in selections)
        # The frames' weights are scaled to a mean of 1.
        self.members = [replace(m, weight=w / mean) for m, w in zip(members, weights, strict=True)]
        self.moments: dict[str, Moments] = {}  # By stream, like the next two.
        self.counts: dict[str, Histogram] = {}  # The histograms of the latest pass.
        self.searches: dict[str, QuantileSearch] = {}  # Empty during the first pass.


def weigh_datasets(catalog: Catalog, map_sample: MapSample | None = None) -> list[WeightedDataset]:
    """Weighs each dataset as the loader does, and leaves out its cameras and skipped episodes.

    It first tries the user's code, as `WeightedDataset.maker` will run it.
    """
    streams = {name: stream for name, stream in catalog.streams.items() if not stream.is_camera}
    if not any(stream.kind == "number" for stream in streams.values()):
        raise ConfigError("No stream holds numbers. Add one to sample.streams.")
    unaugmented = replace(catalog, split="validation")
    transforms = build_transforms(catalog, statistics=False)
    try_user_code(unaugmented, transforms, map_sample, workers_may_differ=has_cluster())
    datasets = tuple(dataset.with_streams(list(streams)) for dataset in catalog.datasets)
    if not catalog.follows_frame_weights:
        datasets = tuple(replace(d, selection=replace(d.selection, weights=None)) for d in datasets)
    tabular = replace(catalog, datasets=datasets, streams=streams)
    # The loader replaces no skipped sample, so the weights are divided among all selected frames.
    return [
        WeightedDataset(
            replace(tabular, datasets=(kept,)), share / dataset.selection.total_weight, map_sample
        )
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
    parts, by_dataset = first_pass(groups, check)
    for part in parts:
        for name, moments in part.moments.items():
            part.searches[name] = QuantileSearch(part.counts.pop(name), len(moments.mean), levels)
    _scan(parts, "Quantiles")
    results: dict[str, Numbers] = {group: {} for group in groups}
    for part in parts:
        for name, moments in sorted(part.moments.items()):
            numbers = moments.to_dict()
            for level, values in part.searches[name].finish(part.counts[name]).items():
                numbers[level] = values.clip(numbers["min"], numbers["max"]).tolist()
            known = results[part.group].setdefault(name, numbers)
            for key in known.keys() - {"count"}:
                known[key] += numbers[key][len(known[key]) :]
    return results, {n: {k: len(m.mean) for k, m in each.items()} for n, each in by_dataset.items()}


def first_pass(
    groups: Mapping[str, Sequence[WeightedDataset]], check: Callable[[list[DatasetMoments]], None]
) -> tuple[list[_Part], dict[int, dict[str, Moments]]]:
    """Measures moments and coarse histograms, and calls `check` with each group's moments.

    Returns the parts, and by dataset number the moments of each stream.
    """
    parts = [
        _Part(group, chosen)
        for group, members in groups.items()
        for has_weight in (True, False)
        if (chosen := [member for member in members if bool(member.weight) == has_weight])
    ]
    by_dataset: dict[int, dict[str, Moments]] = defaultdict(dict)
    for number, part, moments in _scan(parts, "Measuring"):
        _add(part.moments, moments)
        _add(by_dataset[number], moments)
    for members in groups.values():
        weighted = [member for member in members if member.weight]
        check([DatasetMoments(m.catalog, by_dataset[m.dataset.number]) for m in weighted])
    return parts, by_dataset


def _scan(parts: list[_Part], title: str) -> list[tuple[int, _Part, dict[str, Moments]]]:
    """Runs one pass, and adds its histograms to each part's `counts`.

    Returns each task's dataset number, part and moments. Their order is fixed, so that all ranks
    and all runs round their sum alike.
    """
    tasks, part_of, found = [], {}, {}
    for part in parts:
        bins = {name: search.bins for name, search in part.searches.items()}
        for member in part.members:
            part_of[member.dataset.number] = part
            selection = member.dataset.selection
            per_episode = selection.frames / max(len(selection.episode_slots), 1)
            for slots in partition_episodes(member.dataset, _PARTITION_FRAMES):
                frames = count_frames(member.dataset, slots)
                seconds = member.estimate_seconds(len(slots), round(per_episode * len(slots)))
                tasks.append(Task(member, (slots, bins, part.is_weighted), frames, seconds))
    loader = tasks[0].shared.catalog.config.loader
    for task, (moments, counts) in run_tasks(_measure_partition, tasks, loader, title):
        number = task.shared.dataset.number
        found[number, task.argument[0][0]] = number, part_of[number], moments
        _add(part_of[number].counts, counts)
    return [found[key] for key in sorted(found)]


def _add(totals: dict[str, Any], new: Mapping[str, Moments | Histogram]) -> None:
    for name, summary in sorted(new.items()):
        totals[name] = totals[name] + summary if name in totals else summary


def _measure_partition(
    member: WeightedDataset, partition: tuple[list[int], Mapping[str, Ints], bool]
) -> tuple[dict[str, Moments], dict[str, Histogram]]:
    """Summarises some episodes of one dataset by stream, as one task."""
    (episode_slots, bins, is_weighted), dataset = partition, member.dataset
    selection = dataset.selection.subset(np.isin(dataset.selection.episode_slot, episode_slots))
    slots, frames = selection.frame_indices()
    weights = np.ones(len(frames)) if selection.weights is None else selection.weights
    maker, moments, counts = member.maker(), dict[str, Moments](), dict[str, Histogram]()
    step = max(1, _CHUNK_BYTES // member.catalog.sample_bytes)
    for chunk in np.split(np.arange(len(frames)), range(step, len(frames), step)):
        samples = Samples(chunk, np.full(len(chunk), dataset.number), slots[chunk], frames[chunk])
        columns = maker.make(samples, Report())
        made = columns["position"]
        made_weights = member.weight * weights[made] if is_weighted else None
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
            counted_step = member.counted_steps.get(name)
            new_moments, new_counts = _summarise(values, made_weights, counted_step, bins.get(name))
            _add(moments, {name: new_moments})
            _add(counts, {name: new_counts})
    return moments, counts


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
