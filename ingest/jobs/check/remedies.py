"""Chooses settings for the faults of a dataset's episodes, those that keep most data first."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from ingest.catalog import Catalog, DatasetEntry
from ingest.catalog.curation.idle import true_ranges
from ingest.jobs.check.episodes import Fault

_FEW = 0.2  # A smaller share of faulty episodes is left out whole, which takes one short line.


def stream_settings(
    catalog: Catalog, faults: Sequence[Fault], is_alone: bool
) -> dict[str, dict[str, Any]]:
    """Finds, by stream, the settings that pass faults without leaving anything out.

    Args:
        catalog: Of one dataset.
        faults: Of its episodes.
        is_alone: Whether the mixture has no other dataset, which would share the streams.
    """
    (dataset,) = catalog.datasets
    found: dict[str, dict[str, Any]] = {}
    for name, stream in catalog.streams.items():
        own = [fault for fault in faults if fault.stream == name]
        sizes = Counter(tuple(fault.settings["size"]) for fault in own if "size" in fault.settings)
        if sizes:
            stored, count = sizes.most_common(1)[0]
            is_usual = is_alone and 2 * count > len(dataset.selection.episode_slots)
            found[name] = {"size": list(stored if is_usual else stream.step_shape[1:])}
        elif any("float_dtype" in fault.settings for fault in own):
            steps = "delta", "delta_dims", "normalize"  # They compute in float32.
            removed = {step: None for step in steps if getattr(stream.config, step) is not None}
            found[name] = {"float_dtype": "float64"} | removed
    return found


def unwrapped_dims(faults: Sequence[Fault]) -> dict[str, list[int]]:
    """Finds, by stream, the `delta_dims` that wrap in no episode."""
    found: dict[str, list[int]] = {}
    for fault in faults:
        for name, dims in fault.settings.get("delta_dims", {}).items():
            found[name] = [dim for dim in found.get(name, dims) if dim in dims]
    return found


def looser_settings(dataset: DatasetEntry, faults: Sequence[Fault]) -> dict[str, Any]:
    """Finds settings for a fault of the recorder. A few bad episodes loosen nothing."""

    def widespread(*keys: str) -> list[Fault]:
        curable = [fault for fault in faults if fault.settings.keys() & keys]
        episodes = {fault.episode for fault in curable}
        return curable if 2 * len(episodes) >= len(dataset.selection.episode_slots) else []

    settings = _timestamp_settings(widespread("tolerance_s", "skip_timestamp_check", "align"))
    for fault in widespread("task_from"):
        settings |= fault.settings
    for fault in widespread("pixels"):
        settings["pixels"] = (
            settings.get("pixels", dataset.config.pixels) | fault.settings["pixels"]
        )
    return settings


def _timestamp_settings(curable: Sequence[Fault]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    if tolerances := [f.settings["tolerance_s"] for f in curable if "tolerance_s" in f.settings]:
        settings["tolerance_s"] = max(tolerances)
    elif curable and all("skip_timestamp_check" in fault.settings for fault in curable):
        settings["skip_timestamp_check"] = True
    if any("align" in fault.settings for fault in curable):
        settings["align"] = "row"
    return settings


def dead_features(dataset: DatasetEntry, faults: Sequence[Fault], share: float = 1.0) -> set[str]:
    """Finds the stored features that leave no sample in at least this share of the episodes."""
    hopeless = [f for f in faults if not (f.settings or f.needs_choice or f.rows)]
    hits = {(fault.key, fault.episode) for fault in hopeless if fault.key}
    counts = Counter(key for key, _ in hits)
    return {
        key
        for key, count in counts.items()
        if count >= share * len(dataset.selection.episode_slots)
    }


def dispensable(dataset: DatasetEntry, keys: set[str]) -> set[str]:
    """Keeps the stored features that a policy can do without: no action, state or last camera."""
    needed = ["action", "observation.state"]
    needed += [dataset.config.drop_idle.stream] if dataset.config.drop_idle else []
    kept = {binding.feature.key for name, binding in dataset.bindings.items() if name in needed}
    cameras = {key for key, feature in dataset.features.items() if feature.is_camera}
    return keys - kept - (cameras if cameras <= keys else set())


def without_samples(dataset: DatasetEntry, faults: Sequence[Fault]) -> dict[str, Any]:
    """Finds settings that leave out the faulty samples alone, where episodes have sound ones."""
    whole = {fault.episode for fault in faults if not fault.rows}
    bad: dict[int, list[tuple[int, int]]] = {}
    for fault in faults:
        if fault.episode is not None and fault.episode not in whole:
            bad.setdefault(fault.episode, []).extend(fault.rows)
    if len(bad) < _FEW * len(dataset.selection.episode_slots):
        return {}
    episodes = dataset.episodes
    lengths = dict(zip(episodes.index.tolist(), episodes.length.tolist(), strict=True))
    ends = {
        "drop_first": {max(stop for _, stop in own) for own in bad.values()},
        "drop_last": {lengths[e] - min(start for start, _ in own) for e, own in bad.items()},
    }
    for setting, counts in ends.items():
        more = max(counts) - getattr(dataset.config, setting)
        is_everywhere = len(bad) == len(dataset.selection.episode_slots)
        if is_everywhere and all(len(_rows_in(own)) == more for own in bad.values()):
            return {setting: max(counts)}
    ranges = {e: [list(r) for r in own] for e, own in dataset.config.frame_ranges.items()}
    for episode, own in bad.items():
        kept = np.zeros(lengths[episode], bool)
        kept[list(_rows_in(ranges.get(episode, [[0, lengths[episode]]])))] = True
        kept[list(_rows_in(own))] = False
        if kept.any():
            ranges[episode] = np.transpose(true_ranges(kept, np.zeros(1, np.int64))).tolist()
    return {"frame_ranges": ranges}


def is_same_robot(first: DatasetEntry, second: DatasetEntry, stream: str) -> bool:
    """Tells whether a stream's dimensions seem to mean the same in two datasets."""

    def facts(dataset: DatasetEntry) -> tuple[Any, ...]:
        own, config = dataset.bindings.get(stream), dataset.config
        dimensions = (own.shape, own.names, own.poses) if own else None
        return dimensions, dataset.info.robot_type, config.transform, config.delta_dims.get(stream)

    return facts(first) == facts(second)


def _rows_in(ranges: Sequence[Sequence[int]]) -> set[int]:
    return {row for start, stop in ranges for row in range(start, stop)}
