"""Builds the config that gives the source config's samples from the prepared datasets."""

from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from ingest.catalog import Catalog
from ingest.catalog.margins import Margins
from ingest.catalog.reselect import reselect
from ingest.catalog.split import held_out
from ingest.config import Config, DatasetConfig, PictureConfig, Source, StreamConfig
from ingest.errors import ConfigError
from ingest.jobs.prepare.layout import Layout, is_converted
from ingest.jobs.prepare.stale import max_ages

# The curation rules may need columns that are not copied, so their results are kept as a table.
CURATION_TABLE = ".prepare/curation.parquet"
# A dataset's entry keeps these settings as they are. The copy has applied the others, or they no
# longer hold, or they are translated.
KEPT_SETTINGS = {
    *("weight", "drop_first", "drop_last", "prompts", "annotations", "episodes_overlap"),
    *("delta_dims", "poses", "transform", "inverse_transform", "rescale", "group", "norm_stats"),
}


def prepared_config(catalog: Catalog, layouts: list[Layout]) -> Config:
    config = catalog.config
    if not config.sample.streams and any(is_converted(layout.dataset) for layout in layouts):
        # The default streams would be named after the new keys.
        config = config.replace({"sample.streams": {name: {} for name in catalog.streams}})
    # The curation tables replace the mixture's rules.
    shared = config.mixture.model_dump(exclude_unset=True, exclude={"where", "frame_weight"})
    entries = [_entry(layout, config) for layout in layouts]
    return config.replace({"mixture": shared | {"datasets": entries}})


def _entry(layout: Layout, config: Config) -> DatasetConfig:
    """Returns a dataset's entry. Its episodes are renumbered from 0."""
    dataset, streams = layout.dataset, config.sample.streams or {}
    given, episode_slots = dataset.config, dataset.selection.episode_slots
    entry: dict[str, Any] = {"path": layout.out.location, "name": dataset.name}
    entry |= given.model_dump(exclude_unset=True, include=KEPT_SETTINGS)
    if config.mixture.has_validation:
        held = held_out(dataset.episodes, given, config.mixture)[episode_slots]
        entry["validation_episodes"] = np.flatnonzero(held).tolist()
    if layout.has_rules:
        entry |= {"tables": {"curation": CURATION_TABLE}, "frame_weight": "curation.weight"}
    if is_converted(dataset):
        rename = _hidden_keys(layout, streams)
    else:
        rename = {key: used for key, used in given.rename.items() if key in dataset.features}
    stored = layout.columns.sources | {k: (Source(key=c.key),) for k, c in layout.cameras.items()}
    sources = {}
    for name, stream in streams.items():
        parts = tuple(
            Source(key=rename.get(s.key, s.key), indices=s.indices) for s in stored.get(name, ())
        )
        if parts and parts != (stream.source or (Source(key=name),)):
            sources[name] = parts
    numbers, ranges = dataset.episodes.index[episode_slots].tolist(), given.frame_ranges
    changes = {
        "sources": sources,
        "rename": rename,
        "camera_lag": _by_new_key(layout, dataset.camera_lag),
        "pixels": {c.key: v for c in layout.depth_cameras if (v := given.pixels.get(c.source_key))},
        "pictures": pictures_of(layout),
        "max_age_s": max_ages(dataset, layout.sources),
        "frame_ranges": {new: ranges[old] for new, old in enumerate(numbers) if old in ranges},
    }
    return DatasetConfig.model_validate(entry | {k: v for k, v in changes.items() if v})


def pictures_of(layout: Layout) -> dict[str, PictureConfig]:
    """Returns the copy's `pictures`. Its colour frames are turned already, unlike a robot's."""
    pictures = _by_new_key(layout, layout.dataset.config.pictures)
    for camera in layout.colour_cameras:
        pictures.pop(camera.key, None)
        if turn := layout.turn_of(camera):
            pictures[camera.key] = PictureConfig(**turn, applied=True)
    return pictures


def _by_new_key(layout: Layout, by_source_key: dict[str, Any]) -> dict[str, Any]:
    cameras = layout.cameras.values()
    return {c.key: by_source_key[c.source_key] for c in cameras if c.source_key in by_source_key}


def _hidden_keys(layout: Layout, streams: dict[str, StreamConfig]) -> dict[str, str]:
    """Renames the new keys that an optional stream would find, although the source lacks it."""
    absent = [name for name in streams if name not in layout.dataset.bindings]
    wanted = {s.key for name in absent for s in streams[name].source or (Source(key=name),)}
    return {key: f"{key}.renamed" for key in layout.features() if key in wanted}


def curation_table(catalog: Catalog, layout: Layout) -> pa.Table:
    """Returns the weight of each prepared frame, which is 0 if the rules exclude it.

    It leaves to the config what `whole_windows` and `camera_lag` trim, so the windows may change.
    """
    dataset, given = layout.dataset, layout.dataset.config
    selection, slots = dataset.selection, dataset.selection.episode_slots
    with suppress(ConfigError):  # A weight may be undefined in the frames that are trimmed.
        selection = reselect(
            *(catalog, dataset, dataset.episodes.requested(given), dataset.is_held_out),
            *(Margins(given.drop_first, given.drop_last), catalog.config.mixture.rules(given)),
        )
    selection = selection.subset(np.isin(selection.episode_slot, slots))
    lengths = dataset.episodes.length[slots]
    firsts, (episode_slot, row) = np.cumsum(lengths) - lengths, selection.frame_indices()
    weight = np.zeros(lengths.sum())
    kept = firsts[np.searchsorted(slots, episode_slot)] + row
    weight[kept] = 1 if selection.weights is None else selection.weights
    episode = np.repeat(np.arange(len(slots)), lengths)
    frame = np.arange(len(weight)) - firsts[episode]
    return pa.table({"episode_index": episode, "frame_index": frame, "weight": weight})
