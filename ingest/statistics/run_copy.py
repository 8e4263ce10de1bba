"""Gives a run a private copy of the statistics that it uses."""

import logging
import posixpath
from collections.abc import Collection

from ingest.config import Config, ConfigLike, as_config, limits
from ingest.config.load import RUN_STATS
from ingest.statistics.norm_stats import STATS_FILE, StatsFiles, group_folder, group_of
from ingest.storage.files import Store

logger = logging.getLogger("ingest")


def copy_statistics(config: ConfigLike, folder: str, *, replace: Collection[str] = ()) -> Config:
    """Copies the statistics that a config normalises with, so that they stay with a checkpoint.

    A copy that is there already is kept, since a policy may have been trained on it.

    Args:
        config: Any config. One that normalises nothing is returned as it is.
        folder: A folder or URL. The files go into its `run_norm_stats`.
        replace: The names of datasets that nothing was trained on, whose copies are made anew.

    Returns:
        The config, pointing at the copies. If it is saved as `config.json` in the same folder,
        `load_config` finds them even after the folder has moved.
    """
    config = as_config(config)
    if not any(stream.normalize for stream in (config.sample.streams or {}).values()):
        return config
    options, files = config.mixture.storage_options, StatsFiles(config)
    out = Store(posixpath.join(folder, RUN_STATS), options)
    sources, kept, changes = {}, set(), {"sample.norm_stats": out.location}
    for number, name in enumerate(config.mixture.names()):
        copy = f"{group_folder(group_of(config, number, name))}/{STATS_FILE}"
        if config.mixture.datasets[number].norm_stats:  # Others of its group may have another.
            copy = f"borrowed-by-{group_folder(name)}.json"
            changes[f"mixture.datasets.{number}.norm_stats"] = out.label(copy)
        if name not in replace and out.exists(copy):
            kept.add(copy)
        if found := files.find(number, name):
            sources[copy] = found.location
    for copy, location in sources.items():
        source, file = posixpath.split(location)
        content = Store(source, options).read(file, limits.TABLE_BYTES)
        if copy not in kept:
            out.write(copy, content)
        elif content != out.read(copy, limits.TABLE_BYTES):
            logger.warning(
                "%s has changed. The run keeps the statistics that it began with, in %s.",
                *(location, out.label(copy)),
            )
    return config.replace(changes)
