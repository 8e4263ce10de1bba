"""Runs the checks of the numbers, and adds their results to the report."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from ingest.catalog import Catalog, DatasetEntry
from ingest.catalog.build import join_datasets
from ingest.catalog.split import held_out
from ingest.config import Config
from ingest.errors import ConfigError
from ingest.graph.cluster.tasks import Task, run_tasks
from ingest.jobs.check.dataset_report import DatasetReport
from ingest.jobs.check.numbers.baseline import sample_slots
from ingest.jobs.check.numbers.episodes import (
    Measured,
    Target,
    fit_baselines,
    measure_episodes,
)
from ingest.jobs.check.numbers.ranking import rank_episodes
from ingest.jobs.check.numbers.scales import find_quantiles, largest_normalised, statistics_groups
from ingest.jobs.check.numbers.streams import motion_roles, quoted, streams_by_role
from ingest.jobs.faults import Fault
from ingest.jobs.partitions import count_frames, estimate_seconds, partition_episodes
from ingest.jobs.stats.scan import WeightedDataset
from ingest.statistics.normalise import Normaliser

LISTED_EPISODES = 10
_PARTITION_FRAMES = 100_000
# Equal values are reported from so many frames on, and equal actions are a fault from so many.
_MIN_CONSTANT_FRAMES, _MIN_DEAD_FRAMES = 50, 100
_MAX_RMS = 25.0  # A dataset's own statistics never leave a dimension so large, by any method.
_DEAD_ACTION = (
    "A policy learns nothing from actions that never change. Remove this dataset, or name another "
    "feature in its sources."
)


@dataclass
class NumberResults:
    """What the checks of the numbers found, besides what is in the datasets' reports."""

    rankings: dict[str, pa.Table] = field(default_factory=dict)  # By dataset name.
    faults: list[str] = field(default_factory=list)  # Of the mixture, like the next.
    warnings: list[str] = field(default_factory=list)


def check_numbers(
    datasets: Sequence[DatasetEntry],
    reports: list[DatasetReport],
    config: Config,
    normalisers: Mapping[int, Mapping[str, Normaliser]],
) -> NumberResults:
    """Checks the datasets' numbers, and updates their reports.

    `config` has their fixes, and `normalisers` the statistics of those that have a valid file.
    """
    # The hook and the transforms come after normalising, so they must not count.
    plain = config.replace(
        {"sample.hook": None, "sample.transforms": (), "mixture.on_error": "fail"}
    )
    results, found = _scan(_targets(plain, datasets), config), NumberResults()
    for target, measured in results:
        report = reports[target.member.dataset.number]
        ranking = found.rankings[report.name] = rank_episodes(np.concatenate(measured.episodes))
        report.ranking = ranking.slice(0, LISTED_EPISODES).to_pylist()
        _report_motion(target, measured, report)
    groups = statistics_groups(config, results)
    has_file = [all(t.member.dataset.number in normalisers for t, _ in g.members) for g in groups]
    find_quantiles([group for group, has in zip(groups, has_file, strict=True) if not has])
    for group, has in zip(groups, has_file, strict=True):
        if conflict := group.unlike_units():
            message, is_normalised = conflict
            (found.faults if is_normalised and not has else found.warnings).append(message)
        for number, largest in largest_normalised(group, normalisers).items():
            reports[number].largest_normalised = {k: peaks for k, peaks in largest.items() if peaks}
            _warn_of_foreign_statistics(reports[number])
    return found


def _targets(config: Config, datasets: Sequence[DatasetEntry]) -> list[Target]:
    """Returns the datasets that have numbers, each weighted as in training."""
    flags = [
        held_out(d.episodes, config.mixture.datasets[d.number], config.mixture) for d in datasets
    ]
    training = [
        replace(dataset, selection=dataset.selection.subset(~held[dataset.selection.episode_slot]))
        for dataset, held in zip(datasets, flags, strict=True)
    ]
    mixture, targets = Catalog(config, tuple(training), {}), []
    for dataset, held, part, share in zip(datasets, flags, training, mixture.weights, strict=True):
        total = part.selection.total_weight
        if not mixture.follows_frame_weights:
            dataset = replace(dataset, selection=replace(dataset.selection, weights=None))
            total = part.selection.frames
        dataset = dataset.with_streams(
            [name for name, binding in dataset.bindings.items() if not binding.feature.is_camera]
        )
        if not dataset.bindings:
            continue
        with suppress(ConfigError):  # The dry run has reported it.
            catalog = join_datasets(config, [dataset], partial=True)
            member = WeightedDataset(catalog, share / (total or 1))
            targets.append(Target(member, held, motion_roles(dataset)))
    return targets


def _scan(targets: list[Target], config: Config) -> list[tuple[Target, Measured]]:
    """Measures every episode. A dataset that is larger than its sample first gets its baseline."""
    samples, tasks = [], []

    def add_task(target: Target, slots: list[int]) -> None:
        frames = count_frames(target.member.dataset, slots)
        tasks.append(
            Task(target, slots, frames, target.member.estimate_seconds(len(slots), frames))
        )

    for target in targets:
        dataset = target.member.dataset
        slots = sample_slots(dataset).tolist()
        if len(slots) == len(dataset.selection.episode_slots):
            add_task(target, slots)
        else:
            frames = count_frames(dataset, slots)
            seconds = estimate_seconds(dataset, len(slots), frames, 0)
            samples.append(Task(target, slots, frames, seconds))
    for task, baselines in run_tasks(fit_baselines, samples, config.loader, "Sampling numbers"):
        target = replace(task.shared, baselines=baselines)
        for slots in partition_episodes(target.member.dataset, _PARTITION_FRAMES):
            add_task(target, slots)
    parts = {
        (task.shared.member.dataset.number, task.argument[0]): measured
        for task, measured in run_tasks(measure_episodes, tasks, config.loader, "Checking numbers")
    }
    totals = {target.member.dataset.number: (target, Measured()) for target in targets}
    for key in sorted(parts):  # In a fixed order, so that every run rounds the sums alike.
        totals[key[0]][1].add(parts.pop(key))
    return [(target, measured) for target, measured in totals.values() if measured.episodes]


def _report_motion(target: Target, measured: Measured, report: DatasetReport) -> None:
    """Records what never changes in the whole dataset, and the warnings about single episodes."""
    dataset, dead_roles = target.member.dataset, set()
    frames = dataset.selection.frames
    for name, bounds in measured.stored.items() if frames >= _MIN_CONSTANT_FRAMES else ():
        if dims := np.flatnonzero(bounds.sum(axis=0) == 0).tolist():
            report.constant[name] = {"dimensions": dims, "width": bounds.shape[1]}
    dead = [name for name, c in report.constant.items() if len(c["dimensions"]) == c["width"]]
    for role, names in streams_by_role(target.roles).items():
        if set(names) <= set(dead):
            dead_roles.add(role)
            message = f"{quoted(names)} never changes: it is the same in all {frames:,} frames."
            is_fault = role == "action" and frames >= _MIN_DEAD_FRAMES
            found = report.faults if is_fault else report.warnings
            found.append(Fault(None, "constant", message, stream=names[0]))
            if is_fault and report.fixable:
                report.fixable, report.advice = False, _DEAD_ACTION
    report.warnings += [w for w in measured.warnings if w.cause not in dead_roles]


def _warn_of_foreign_statistics(report: DatasetReport) -> None:
    """Warns of a dimension that stays far from 0 after normalising."""
    for name, peaks in report.largest_normalised.items():
        peak = max(peaks, key=lambda peak: peak["rms"])
        if peak["normalize"] and peak["rms"] > _MAX_RMS and not peak["is_estimate"]:
            message = (
                f"{peak['label']} of {name!r} has a root mean square of {peak['rms']:.3g} after "
                "normalising, so the statistics do not fit this dataset. Give it statistics of its "
                "own, or convert its units with rescale."
            )
            report.warnings.append(Fault(None, "normalised", message, stream=name))
