"""Statistics of what enters normalising, per dataset or group, in openpi's layout."""

import json
import os
import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ingest import limits
from ingest.arrays import Ints
from ingest.catalog import Catalog, open_catalog
from ingest.catalog.build import reading_map
from ingest.config import Config
from ingest.config.fields import absolute
from ingest.errors import ConfigError, DataError
from ingest.formats.info import read_json
from ingest.formats.storage import Store
from ingest.jobs.check import without_faults
from ingest.jobs.portions import episode_portions, frames_in
from ingest.plan.plan import Samples
from ingest.read.reader import Reader
from ingest.runtime.tasks import Task, run_tasks
from ingest.sources.files import Files
from ingest.values.checked import transforms_for
from ingest.values.moments import Moments
from ingest.values.provenance import RECORD_KEY, DatasetRecord, Record, record_dataset
from ingest.values.quantiles import Counts, Search
from ingest.values.stats_file import STATS_FILE, group_folder, group_of

_GROUPS_AT_ONCE = 64  # Bounds the histograms that the driver holds.
_CHUNK_BYTES = 16 << 20
# Quantiles are found by counting, so a frame of average weight counts as so many frames.
_WEIGHT_UNIT = 1 << 16
Found = dict[str, tuple[Moments, Counts]]  # By stream.


@dataclass(frozen=True)
class _Portion:
    episode_slots: list[int]
    bins: Mapping[str, Ints] | None  # By stream, in the second pass.
    is_weighted: bool  # Whether any dataset of the group has weights for its frames.


def stats(config: Config, out: str | os.PathLike[str] | None = None) -> dict[str, Any]:
    """Computes the statistics for normalising, over the training split. It opens no video.

    Frames that the rules leave out do not count, and the others count by their `frame_weight`.

    Args:
        config: The mixture and its streams.
        out: A folder for <group>/norm_stats.json, or one .json file for all datasets. By default
            `sample.norm_stats`, and else ./norm_stats.

    Returns:
        By group, the file, and each stream's mean, std, min, max, q01, q99 and count.

    Raises:
        ConfigError: A file that is not ours would be overwritten, or no stream holds numbers.
        DataError: An episode is faulty, or holds a NaN.
    """
    config = config.with_absolute_paths()
    location = absolute(os.fspath(out or config.sample.norm_stats or "norm_stats"))
    pooled = location.endswith(".json")
    store = Store(
        posixpath.dirname(location) if pooled else location, config.mixture.storage_options
    )
    store.warn_if_temporary()
    groups: dict[str, list[Catalog]] = {}
    whole = open_catalog(config)
    for catalog in _tabular(whole):
        (dataset,) = catalog.datasets
        group = "all" if pooled else group_of(config, dataset.number, dataset.name)
        groups.setdefault(group, []).append(catalog)
    files = {
        g: posixpath.basename(location) if pooled else f"{group_folder(g)}/{STATS_FILE}"
        for g in groups
    }
    for name in files.values():
        if store.exists(name) and not _is_ours(read_json(store, name, limits.TABLE_BYTES)):
            raise ConfigError(
                f"{store.label(name)} was not written by `ingest stats`, and would be lost. "
                "Move it away, or choose another --out."
            )
    results, names = {}, list(groups)
    for start in range(0, len(names), _GROUPS_AT_ONCE):
        wave = {group: groups[group] for group in names[start : start + _GROUPS_AT_ONCE]}
        for group, numbers in _measure(wave, config).items():
            content = {"norm_stats": numbers, RECORD_KEY: _record(wave[group], whole)}
            store.write(files[group], json.dumps(content, indent=1).encode())
            results[group] = {"file": store.label(files[group]), "norm_stats": numbers}
    return {"out": location, "groups": results}


def _record(catalogs: list[Catalog], whole: Catalog) -> dict[str, Any]:
    files = Files(whole.config.loader)

    def record(catalog: Catalog) -> DatasetRecord:
        (own,) = catalog.datasets
        return record_dataset(
            whole, replace(whole.datasets[own.number], selection=own.selection), files
        )

    datasets = reading_map(whole.config)(record, catalogs)
    return Record(datasets=list(datasets)).model_dump(mode="json")


def _is_ours(content: Any) -> bool:
    streams = content.get("norm_stats") if isinstance(content, dict) else None
    return isinstance(streams, dict) and all(
        isinstance(s, dict) and "count" in s for s in streams.values()
    )


def _tabular(catalog: Catalog) -> Iterator[Catalog]:
    """A catalog for each dataset, without its cameras."""
    config = catalog.config
    streams = {name: stream for name, stream in catalog.streams.items() if not stream.is_camera}
    if not any(stream.kind == "number" for stream in streams.values()):
        raise ConfigError("No stream holds numbers. Add one to sample.streams.")
    datasets = tuple(dataset.narrowed(list(streams)) for dataset in catalog.datasets)
    for dataset in without_faults(Catalog(config, datasets, streams)).datasets:
        yield Catalog(config, (dataset,), streams)


def _measure(groups: dict[str, list[Catalog]], config: Config) -> dict[str, dict[str, Any]]:
    coarse = _scan(groups, None, config, "Measuring")
    searches = {
        group: {k: Search(counts, m.weight, len(m.mean)) for k, (m, counts) in found.items()}
        for group, found in coarse.items()
    }
    fine = _scan(groups, searches, config, "Quantiles")
    return {
        group: {
            name: moments.to_dict()
            | {k: q.tolist() for k, q in searches[group][name].finish(counts).items()}
            for name, (moments, counts) in sorted(found.items())
        }
        for group, found in fine.items()
    }


def _scan(
    groups: dict[str, list[Catalog]],
    searches: dict[str, dict[str, Search]] | None,
    config: Config,
    title: str,
) -> dict[str, Found]:
    tasks, group_by_number = [], {}
    for group, catalogs in groups.items():
        bins = {name: search.bins for name, search in searches[group].items()} if searches else None
        is_weighted = any(
            c.follows_frame_weights and c.datasets[0].selection.is_weighted for c in catalogs
        )
        for catalog in catalogs:
            (dataset,) = catalog.datasets
            group_by_number[dataset.number] = group
            for episode_slots in episode_portions(dataset, 200_000):
                portion = _Portion(episode_slots, bins, is_weighted)
                tasks.append(Task(catalog, portion, frames_in(dataset, episode_slots)))
    totals: dict[str, Found] = {group: {} for group in groups}
    for task, found in run_tasks(_count, tasks, config.loader, title):
        (dataset,) = task.shared.datasets
        _merge(totals[group_by_number[dataset.number]], found, dataset.name)
    return totals


def _merge(total: Found, more: Found, dataset: str) -> None:
    for name, (moments, counts) in more.items():
        if name not in total:
            total[name] = moments, counts
        elif len(moments.mean) == len(total[name][0].mean):
            total[name] = total[name][0] + moments, total[name][1] + counts
        else:
            raise ConfigError(
                f"The stream {name!r} is {len(moments.mean)} wide in dataset {dataset!r}, and "
                f"{len(total[name][0].mean)} wide in another that shares its statistics. Give them "
                "separate groups, and write to a folder rather than to one file."
            )


def _count(catalog: Catalog, portion: _Portion) -> Found:
    (dataset,) = catalog.datasets
    reader, transforms = Reader(catalog), transforms_for(catalog, statistics=False)[dataset.number]
    selection, total = dataset.selection, Found()
    step = max(1, _CHUNK_BYTES // catalog.sample_bytes)
    mine = selection.stretches(np.isin(selection.episode_slot, portion.episode_slots))
    episode_slot, frame = mine.each_frame()
    weights = np.ones(len(frame)) if mine.weights is None else mine.weights
    weights = weights / (selection.total_weight / selection.frames)
    times = np.maximum(np.rint(weights * _WEIGHT_UNIT), 1).astype(np.int64)
    for start in range(0, len(episode_slot), step):
        episode_slots, frames = episode_slot[start : start + step], frame[start : start + step]
        episode_slices = reader.read(
            Samples(frames, np.full(len(episode_slots), dataset.number), episode_slots, frames)
        )
        for episode_slice in episode_slices:
            if episode_slice.error:
                raise DataError(
                    f"Dataset {dataset.name!r}, episode "
                    f"{episode_slice.episode}: {episode_slice.error}"
                )
        values = {
            k: np.concatenate([p.values[k] for p in episode_slices])
            for k in episode_slices[0].values
        }
        for name, array in transforms.apply(values).items():
            stream = catalog.streams[name]
            if stream.kind != "number":
                continue
            if len(bad := np.nonzero(~np.isfinite(array))[0]):
                raise DataError(
                    f"Dataset {dataset.name!r}, episode "
                    f"{dataset.episodes.index[episode_slots[bad[0]]]}: "
                    f"{name!r} is NaN or infinite in the sample of row {frames[bad[0]]}. Add the "
                    "episode to exclude_episodes; `ingest check` lists them all."
                )
            flat = array.reshape(
                -1, array.shape[-1] if array.ndim > 1 + len(stream.time_axis) else 1
            )
            own = times[start : start + step].repeat(len(flat) // len(frames))
            own_times = own if portion.is_weighted else None
            counts = Counts.of(flat, portion.bins[name] if portion.bins else None, own_times)
            _merge(total, {name: (Moments.of(flat, own_times), counts)}, dataset.name)
    return total
