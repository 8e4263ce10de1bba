"""The `stats` job: writes each group's normalisation statistics, in openpi's layout."""

import json
import logging
import os
import posixpath
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from ingest.catalog import Catalog, open_catalog
from ingest.catalog.parallel import io_map
from ingest.config import Config, ConfigLike, as_config, limits
from ingest.config.fields import absolute
from ingest.datasets.file_cache import FileCache
from ingest.datasets.json_files import parse_json
from ingest.errors import ConfigError, did_you_mean
from ingest.jobs.stats.scan import WeightedDataset, first_pass, measure, weigh_datasets
from ingest.samples.report import skip_cap
from ingest.statistics.norm_stats import STATS_FILE, group_folder, group_of
from ingest.statistics.provenance import RECORD_KEY, DatasetRecord, Record, record_dataset
from ingest.statistics.quantiles import LEVELS
from ingest.statistics.units import DatasetMoments, explain, find_conflicts
from ingest.storage.files import Store

logger = logging.getLogger("ingest")
_GROUPS_PER_SCAN = 64  # Bounds the histograms that the driver holds.


def stats(
    config: ConfigLike,
    out: str | os.PathLike[str] | None = None,
    *,
    groups: Collection[str] | None = None,
) -> dict[str, Any]:
    """Computes the statistics for normalising, over the training split. It opens no video.

    Each frame counts as often as training delivers it: by its dataset's `weight` and its own
    `frame_weight`. What `pad_to` adds does not count.

    Args:
        config: The mixture and its streams.
        out: A folder for <group>/norm_stats.json, or one .json file for all datasets. By default
            `sample.norm_stats`, and else ./norm_stats.
        groups: Computes and writes only these statistics groups. A .json file always has all.

    Returns:
        In `groups`, each one's file, and each stream's mean, std, min, max, q01, q99 and count.
        `is_configured` says whether `sample.norm_stats` is `out`, `normalized` lists the streams
        that have `normalize`, and `borrowing` the datasets that have a `norm_stats` of their own.

    Raises:
        ConfigError: A file from another tool would be overwritten, no stream holds numbers, or
            datasets of one group have unlike units.
        DataError: An episode is faulty, or holds a NaN.
    """
    config = as_config(config)
    location = absolute(os.fspath(out or config.sample.norm_stats or "norm_stats"))
    pooled = location.endswith(".json")
    folder, file = posixpath.split(location)
    store = Store(folder if pooled else location, config.mixture.storage_options)
    store.warn_if_temporary()
    catalog, members = _open_groups(config, pooled, None if pooled else groups)
    files = {group: file if pooled else f"{group_folder(group)}/{STATS_FILE}" for group in members}
    for name in files.values():
        if store.exists(name) and not _is_our_format(parse_json(store, name, limits.TABLE_BYTES)):
            raise ConfigError(
                f"{store.label(name)} was not written by `ingest stats`, and would be lost. "
                "Move it away, or choose another --out."
            )
    results, names = {}, list(members)
    for start in range(0, len(names), _GROUPS_PER_SCAN):
        batch = {group: members[group] for group in names[start : start + _GROUPS_PER_SCAN]}
        measured, widths = measure(batch, LEVELS, _check_units)
        for group, numbers in measured.items():
            content = {"norm_stats": numbers, RECORD_KEY: _record(batch[group], catalog, widths)}
            store.write(files[group], json.dumps(content, indent=1).encode())
            results[group] = {"file": store.label(files[group]), "norm_stats": numbers}
    streams = catalog.streams.items()
    return {
        "out": location,
        "groups": results,
        "is_configured": location == catalog.config.sample.norm_stats,
        "normalized": [name for name, stream in streams if stream.config.normalize],
        "borrowing": [dataset.name for dataset in catalog.datasets if dataset.config.norm_stats],
    }


def validate_units(config: Config) -> None:
    """Raises the `ConfigError` that `stats` would for unlike units, and writes nothing.

    It takes one pass over the numbers of the datasets that share their statistics.
    """
    _, groups = _open_groups(config, (config.sample.norm_stats or "").endswith(".json"))
    for group, members in groups.items():
        if len(members) > 1:
            first_pass({group: members}, _check_units)


def _open_groups(
    config: Config, pooled: bool, wanted: Collection[str] | None = None
) -> tuple[Catalog, dict[str, list[WeightedDataset]]]:
    """Opens the training split, and sorts its datasets by statistics group, or all into one."""
    # The hook and the transforms come after normalising, so they must not count.
    config = config.replace({"sample.hook": None, "sample.transforms": ()}).with_absolute_paths()
    catalog = chosen = open_catalog(config)
    names = ["all" if pooled else group_of(config, d.number, d.name) for d in catalog.datasets]
    if wanted is not None:
        wanted = set(wanted)
        if unknown := sorted(wanted - set(names)):
            hint = did_you_mean(unknown[0], set(names))
            raise ConfigError(f"There is no statistics group {unknown[0]!r}. {hint}")
        # As many episodes may be skipped as in the whole mixture.
        config = config.replace({"mixture.max_skipped_episodes": skip_cap(catalog)})
        datasets = tuple(d for d in catalog.datasets if names[d.number] in wanted)
        chosen = replace(catalog, config=config, datasets=datasets)
    groups = dict[str, list[WeightedDataset]]()
    for member in weigh_datasets(chosen):
        groups.setdefault(names[member.dataset.number], []).append(member)
    return catalog, groups


def _check_units(group: list[DatasetMoments]) -> None:
    """Raises for unlike units in a stream that has `normalize`, and warns of them in any other."""
    if conflicts := list(find_conflicts(group)):
        message = explain(conflicts, len(group))
        message += " Datasets of separate groups, in a folder of statistics, share none."
        if any(group[0].catalog.streams[c.stream].config.normalize for c in conflicts):
            raise ConfigError(message)
        logger.warning("Warning: %s", message)


def _record(
    members: list[WeightedDataset], catalog: Catalog, widths: dict[int, dict[str, int]]
) -> dict[str, Any]:
    """Returns the record of what the statistics were computed from, to detect stale ones."""
    files = FileCache(catalog.config.loader)

    def record(member: WeightedDataset) -> DatasetRecord:
        (dataset,) = member.with_cameras(catalog).datasets
        return record_dataset(catalog, dataset, files, widths[dataset.number])

    datasets = io_map(catalog.config)(record, members)
    return Record(datasets=list(datasets)).model_dump(mode="json")


def _is_our_format(content: Any) -> bool:
    """Returns whether `stats` wrote a file. openpi's files have no counts."""
    streams = content.get("norm_stats") if isinstance(content, dict) else None
    return isinstance(streams, dict) and all(
        isinstance(s, dict) and "count" in s for s in streams.values()
    )
