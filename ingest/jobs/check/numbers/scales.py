"""Finds the largest normalised values, and unlike units among datasets that share statistics.

Statistics that have no valid file are computed here as `ingest stats` would, and are not stored.
"""

import functools
import operator
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ingest.catalog.dimension_names import DimensionNames
from ingest.catalog.dimension_order import delivered_names
from ingest.config import Config, SampleConfig
from ingest.errors import ConfigError, DataError
from ingest.jobs.check.numbers.baseline import sample_slots
from ingest.jobs.check.numbers.episodes import Extremes, Measured, Target
from ingest.jobs.check.numbers.streams import dimension_label
from ingest.jobs.stats.scan import WeightedDataset, measure
from ingest.statistics.moments import Moments
from ingest.statistics.norm_stats import StatsFile, StatsFiles, group_of
from ingest.statistics.normalise import Normaliser, load_normalisers
from ingest.statistics.quantiles import LEVELS
from ingest.statistics.units import DatasetMoments, explain, find_conflicts

_LISTED_DIMENSIONS = 3
_QUANTILE_BYTES = 64 << 20  # Quantiles come from about so many bytes of each dataset's samples.
_GROUPS_PER_SCAN = 64  # Bounds the histograms that the driver holds.


@dataclass
class Group:
    """The datasets that share their statistics."""

    members: list[tuple[Target, Measured]]
    quantiles: Mapping[str, Mapping[str, Any]] | None = None  # By stream, if any needs them.
    is_estimate: bool = False  # Whether the quantiles come from only some of the episodes.

    def pooled(self, stream: str) -> dict[str, Any]:
        """Returns a stream's statistics. Datasets of weight 0 count only if there is no other."""
        parts = [
            (t.member.weight, m.moments[stream]) for t, m in self.members if stream in m.moments
        ]
        weighted = [replace(m, weight=m.weight * weight) for weight, m in parts if weight]
        if not parts:
            return {}
        total: Moments = functools.reduce(operator.add, weighted or [m for _, m in parts])
        return {**(self.quantiles or {}).get(stream, {}), **total.to_dict()}

    def unlike_units(self) -> tuple[str, bool] | None:
        """Returns the message for any unlike units, and whether their stream is normalised."""
        datasets = [
            DatasetMoments(t.member.catalog, m.moments) for t, m in self.members if t.member.weight
        ]
        conflicts = list(find_conflicts(datasets)) if len(datasets) > 1 else []
        if not conflicts:
            return None
        message = explain(conflicts, len(datasets))
        message += " Datasets of separate groups, in a folder of statistics, share none."
        return message, any(c.small.catalog.streams[c.stream].config.normalize for c in conflicts)


class _Computed(StatsFiles):
    """A group's statistics, in place of its file."""

    def __init__(self, group: Group, streams: Sequence[str]) -> None:
        self._file = StatsFile("the data", {name: group.pooled(name) for name in streams}, None)

    def location(self, number: int, name: str) -> str:
        return self._file.location

    def find(self, number: int, name: str) -> StatsFile:
        return self._file

    def normaliser(self, config: Config, stream: str, method: str | None) -> Normaliser:
        """Returns a stream's normaliser, which by default gives z-scores."""
        streams = {stream: {"normalize": method or "zscore"}}
        sample = SampleConfig.model_validate({"streams": streams})
        alone = config.model_copy(update={"sample": sample})
        return load_normalisers(alone, 0, "", [stream], self)[stream]


def statistics_groups(config: Config, results: Sequence[tuple[Target, Measured]]) -> list[Group]:
    """Sorts the datasets by the file that their statistics are in, or would be."""
    files, groups = StatsFiles(config), dict[str, Group]()
    for target, measured in results:
        number, name = target.member.dataset.number, target.member.dataset.name
        key = files.location(number, name) or group_of(config, number, name)
        groups.setdefault(key, Group([])).members.append((target, measured))
    return list(groups.values())


def find_quantiles(groups: Sequence[Group]) -> None:
    """Sets the quantiles of the groups that normalise by them, from a sample of the episodes."""
    sampled: dict[str, list[WeightedDataset]] = {}
    for at, group in enumerate(groups):
        for target, _ in group.members:
            catalog, dataset = target.member.catalog, target.member.dataset
            training = dataset.selection.subset(~target.is_held_out[dataset.selection.episode_slot])
            methods = [stream.config.normalize for stream in catalog.streams.values()]
            if "quantile" not in methods or not training.frames:
                continue
            dataset = replace(dataset, selection=training)
            slots = sample_slots(dataset, _QUANTILE_BYTES // catalog.sample_bytes)
            sample = training.subset(np.isin(training.episode_slot, slots))
            group.is_estimate |= sample.frames < training.frames
            weight = target.member.weight * training.total_weight / sample.total_weight
            catalog = replace(catalog, datasets=(replace(dataset, selection=sample),))
            sampled.setdefault(str(at), []).append(WeightedDataset(catalog, weight))
    keys = list(sampled)
    for start in range(0, len(keys), _GROUPS_PER_SCAN):
        batch = {key: sampled[key] for key in keys[start : start + _GROUPS_PER_SCAN]}
        with suppress(DataError, ConfigError):  # A dataset that cannot be fixed is among them.
            for key, numbers in measure(batch, LEVELS, lambda _: None)[0].items():
                groups[int(key)].quantiles = numbers


def largest_normalised(
    group: Group, stored: Mapping[int, Mapping[str, Normaliser]]
) -> dict[int, dict[str, list[dict[str, Any]]]]:
    """Returns, by dataset number and stream, the dimensions that get furthest from 0.

    `stored` has the normalisers of the datasets with a valid file. Actions and state that are not
    normalised get z-scores.
    """
    streams = list({name: None for _, measured in group.members for name in measured.moments})
    computed, found = _Computed(group, streams), dict[int, dict[str, list[dict[str, Any]]]]()
    for target, measured in group.members:
        catalog, dataset = target.member.catalog, target.member.dataset
        found[dataset.number] = {}
        for name, extremes in measured.extremes.items():
            method = catalog.streams[name].config.normalize
            from_file = stored.get(dataset.number, {}).get(name)
            if not (method or name in target.roles):
                continue
            names = () if dataset.config.transform else delivered_names(dataset.bindings[name])
            is_estimate = method == "quantile" and group.is_estimate and not from_file
            with suppress(ConfigError):  # It has no training frames, or no quantiles.
                normaliser = from_file or computed.normaliser(catalog.config, name, method)
                found[dataset.number][name] = [
                    peak | {"normalize": method, "is_estimate": is_estimate}
                    for peak in _peaks(extremes, measured.moments.get(name), normaliser, names)
                ]
    return found


def _peaks(
    extremes: Extremes, moments: Moments | None, normaliser: Normaliser, names: DimensionNames
) -> list[dict[str, Any]]:
    """Describes the dimensions with the largest normalised values. Normalising keeps the order."""
    width = extremes.values.shape[1]
    centre, scale = replace(normaliser, widths=frozenset([width])).cut(width)
    values = (extremes.values - centre) / scale
    sizes = np.nan_to_num(np.abs(values))
    rms = np.hypot(moments.mean - centre, moments.variance**0.5) / scale if moments else 0 * scale
    dims = np.argsort(-sizes.max(axis=0), kind="stable")[:_LISTED_DIMENSIONS].tolist()
    return [
        {
            "value": float(f"{values[side, at]:.4g}"),
            "episode": int(extremes.episode[side, at]),
            "frame": int(extremes.frame[side, at]),
            "dimension": at,
            "label": dimension_label(names, at),
            "rms": float(f"{rms[at]:.4g}"),
        }
        for at, side in zip(dims, sizes.argmax(axis=0)[dims], strict=True)
        if sizes[side, at] > 1e-3
    ]
