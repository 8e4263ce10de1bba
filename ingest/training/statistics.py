"""Computes the normalisation statistics that a run needs, if they do not exist yet."""

import logging
import posixpath
from collections.abc import Collection
from typing import Any
from urllib.parse import quote, unquote

import pyarrow.fs as pafs

import ingest
from ingest.training.run_dir import STATISTICS

logger = logging.getLogger("ingest")
_FILE = "norm_stats.json"


def absent_groups(
    config: ingest.Config, description: dict[str, Any], trained_on: Collection[str]
) -> list[str]:
    """Lists the statistics groups that have no file, and no copy that the run has trained with.

    Files that a dataset borrows through its own `norm_stats`, and files on the Hub, are someone
    else's to write.

    Raises:
        ConfigError: The run has trained on such a group, so new statistics would change its scale.
    """
    location = config.sample.norm_stats or ""
    normalised = {name for name, s in (config.sample.streams or {}).items() if s.normalize}
    groups = {
        found["name"]: given.group or found["name"]
        for given, found in zip(config.mixture.datasets, description["datasets"], strict=True)
        if not given.norm_stats and normalised - set(found["absent"])
    }
    if not groups or location.startswith("hf://"):
        return []
    absent = set(groups.values())
    absent -= _stored_groups(config, location, absent) if location else set()
    trained = absent & {group for name, group in groups.items() if name in trained_on}
    if trained and (lost := trained - _stored_groups(config, _in_run(config), trained)):
        raise ingest.ConfigError(
            f"The run has trained on {min(lost)!r}, but {_in_run(config)} has no statistics for "
            "it, and new ones would change the policy's scale. Restore its normalize and group "
            "settings, set sample.norm_stats to the statistics that it trained with, or start a "
            "new train.run_dir."
        )
    return sorted(absent - trained)


def with_location(config: ingest.Config) -> ingest.Config:
    """Returns the config with `sample.norm_stats`, which defaults to a folder in the run's."""
    return config.replace({"sample.norm_stats": config.sample.norm_stats or _in_run(config)})


def compute(config: ingest.Config, groups: list[str]) -> None:
    """Writes the statistics of these groups, and of no others, to `sample.norm_stats`."""
    location = config.sample.norm_stats
    listed = ", ".join(groups[:6]) + f" and {len(groups) - 6:,} more" * (len(groups) > 6)
    logger.warning("Computing the missing statistics of %s, into %s.", listed, location)
    ingest.stats(config, groups=groups)


def _in_run(config: ingest.Config) -> str:
    return posixpath.join(config.train.run_dir, STATISTICS)


def _stored_groups(config: ingest.Config, location: str, groups: set[str]) -> set[str]:
    """Returns those of the groups that have a file in `location`, a folder or a shared .json."""
    filesystem, root = ingest.filesystem(location, config.mixture.storage_options)
    try:
        if location.endswith(".json"):
            paths = dict.fromkeys(groups, root)
        else:  # A group's folder has its name, percent-encoded.
            folders = filesystem.get_file_info(pafs.FileSelector(root, allow_not_found=True))
            listed = {unquote(folder.base_name): folder.base_name for folder in folders}
            # A disk that ignores case may list a group's folder under another spelling.
            names = {group: listed.get(group, quote(group, safe="")) for group in groups}
            paths = {group: posixpath.join(root, name, _FILE) for group, name in names.items()}
        files = filesystem.get_file_info(list(set(paths.values())))
        found = {file.path for file in files if file.type != pafs.FileType.NotFound}
    except OSError as error:
        raise ingest.StorageError(
            f"Cannot read the statistics in {location}: {error}. Check that it is a folder or a "
            ".json file, and its permissions and connection."
        ) from None
    return {group for group in groups if paths[group] in found}
