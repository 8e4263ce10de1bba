"""Proposes settings that fix the faults of a dataset's episodes. `fix_search.py` tries them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ingest.catalog import Catalog, DatasetEntry
from ingest.jobs.check.topics import raised_max_age
from ingest.jobs.faults import STALE, Fault, row_ranges

# Below this fraction, faulty episodes are excluded whole, which takes one short line of config.
_FEW_EPISODES = 0.2


def stream_settings(
    catalog: Catalog, faults: Sequence[Fault], is_alone: bool
) -> dict[str, dict[str, Any]]:
    """Returns, by stream, the settings that fix faults without excluding any data.

    Args:
        catalog: The catalog of one dataset.
        faults: The faults of its episodes.
        is_alone: Whether the mixture has no other dataset, which would share the streams.
    """
    (dataset,) = catalog.datasets
    found: dict[str, dict[str, Any]] = {}
    for name, stream in catalog.streams.items():
        matching = [fault for fault in faults if fault.stream == name]
        sizes = Counter(
            tuple(fault.settings["size"]) for fault in matching if "size" in fault.settings
        )
        if sizes:
            stored, count = sizes.most_common(1)[0]
            is_usual = is_alone and 2 * count > len(dataset.selection.episode_slots)
            found[name] = {"size": list(stored if is_usual else stream.step_shape[1:])}
        elif any("float_dtype" in fault.settings for fault in matching):
            steps = "delta", "delta_dims", "normalize"  # They compute in float32.
            removed = {step: None for step in steps if getattr(stream.config, step) is not None}
            found[name] = {"float_dtype": "float64"} | removed
    return found


def unwrapped_dims(faults: Sequence[Fault]) -> dict[str, list[int]]:
    """Returns, by stream, the `delta_dims` whose values wrap around in no episode."""
    found: dict[str, list[int]] = {}
    for fault in faults:
        for name, dims in fault.settings.get("delta_dims", {}).items():
            found[name] = [dim for dim in found.get(name, dims) if dim in dims]
    return found


def relaxed_settings(dataset: DatasetEntry, faults: Sequence[Fault]) -> dict[str, Any]:
    """Returns the settings that tolerate a fault of at least half of the episodes.

    Such a fault is the recorder's. A few bad episodes are no reason to relax a check.
    """

    def widespread(*keys: str) -> list[Mapping[str, Any]]:
        """Returns the fixes that set any of `keys`, if enough episodes need one."""
        fixable = [fault for fault in faults if fault.settings.keys() & keys]
        episodes = {fault.episode for fault in fixable}
        is_widespread = 2 * len(episodes) >= len(dataset.selection.episode_slots)
        return [fault.settings for fault in fixable if is_widespread]

    settings: dict[str, Any] = {}
    timing = widespread("tolerance_s", "skip_timestamp_check", "align")
    if tolerances := [fix["tolerance_s"] for fix in timing if "tolerance_s" in fix]:
        settings["tolerance_s"] = max(tolerances)
    elif timing and all("skip_timestamp_check" in fix for fix in timing):
        settings["skip_timestamp_check"] = True
    if any("align" in fix for fix in timing):
        settings["align"] = "row"
    if ages := widespread("max_age_s"):
        settings["max_age_s"] = raised_max_age(dataset, ages)
    for fix in widespread("task_from"):
        settings |= fix
    for fix in widespread("pixels"):
        settings["pixels"] = settings.get("pixels", dataset.config.pixels) | fix["pixels"]
    return settings


def failing_features(
    dataset: DatasetEntry, faults: Sequence[Fault], fraction: float = 1.0
) -> set[str]:
    """Returns the stored features that leave no sample in at least this fraction of episodes."""
    unfixable = [f for f in faults if not (f.settings or f.needs_choice or f.rows)]
    hits = {(fault.key, fault.episode) for fault in unfixable if fault.key}
    counts = Counter(key for key, _ in hits)
    minimum = fraction * len(dataset.selection.episode_slots)
    return {key for key, count in counts.items() if count >= minimum}


def optional_features(dataset: DatasetEntry, keys: set[str]) -> set[str]:
    """Returns the `keys` that a policy can do without: not the action, state or last camera."""
    needed = ["action", "observation.state"]
    needed += [dataset.config.drop_idle.stream] if dataset.config.drop_idle else []
    kept = {binding.feature.key for name, binding in dataset.bindings.items() if name in needed}
    cameras = {key for key, feature in dataset.features.items() if feature.is_camera}
    return keys - kept - (cameras if cameras <= keys else set())


def frame_exclusions(dataset: DatasetEntry, faults: Sequence[Fault]) -> dict[str, Any]:
    """Returns settings that exclude only the faulty samples of otherwise valid episodes.

    They are `drop_first` or `drop_last` where that is exact, and `frame_ranges` otherwise.
    """
    whole = {fault.episode for fault in faults if not fault.rows}
    faulty: dict[int, list[tuple[int, int]]] = {}
    for fault in faults:
        if fault.episode is not None and fault.episode not in whole:
            faulty.setdefault(fault.episode, []).extend(fault.rows)
    has_stale_rows = any(fault.kind == STALE and fault.episode in faulty for fault in faults)
    if len(faulty) < _FEW_EPISODES * len(dataset.selection.episode_slots) and not has_stale_rows:
        return {}
    episodes = dataset.episodes
    lengths = dict(zip(episodes.index.tolist(), episodes.length.tolist(), strict=True))
    ends = {
        "drop_first": {max(stop for _, stop in spans) for spans in faulty.values()},
        "drop_last": {lengths[e] - min(start for start, _ in spans) for e, spans in faulty.items()},
    }
    for setting, counts in ends.items():
        extra = max(counts) - getattr(dataset.config, setting)
        is_everywhere = len(faulty) == len(dataset.selection.episode_slots)
        if is_everywhere and all(len(_rows_in(spans)) == extra for spans in faulty.values()):
            return {setting: max(counts)}
    ranges = {e: [list(r) for r in spans] for e, spans in dataset.config.frame_ranges.items()}
    for episode, spans in faulty.items():
        kept = np.zeros(lengths[episode], bool)
        kept[list(_rows_in(ranges.get(episode, [[0, lengths[episode]]])))] = True
        kept[list(_rows_in(spans))] = False
        if kept.any():
            ranges[episode] = row_ranges(kept)
    return {"frame_ranges": ranges}


def is_same_robot(first: DatasetEntry, second: DatasetEntry, stream: str) -> bool:
    """Returns whether a stream's dimensions seem to mean the same in two datasets."""

    def describe(dataset: DatasetEntry) -> tuple[Any, ...]:
        binding, config = dataset.bindings.get(stream), dataset.config
        dimensions = (binding.shape, binding.names, binding.poses) if binding else None
        return dimensions, dataset.info.robot_type, config.transform, config.delta_dims.get(stream)

    return describe(first) == describe(second)


def _rows_in(ranges: Sequence[Sequence[int]]) -> set[int]:
    return {row for start, stop in ranges for row in range(start, stop)}
