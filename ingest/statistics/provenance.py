"""The record, in norm_stats.json, of the datasets and settings that it was computed from.

A path cannot identify a dataset, since datasets are moved, mounted elsewhere and prepared. So the
record holds a digest of each stream's stored values in two episodes. Nor can a name identify a
transform, so it also holds what that makes of some stored rows.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Literal

import numpy as np
from pydantic import BaseModel

from ingest.catalog import Catalog, DatasetEntry
from ingest.catalog.poses import poses_of
from ingest.catalog.stream_layout import Layouts, example_batch, read_layouts
from ingest.config import Config, DatasetConfig, StreamConfig
from ingest.config.fields import absolute
from ingest.config.imports import import_callable
from ingest.datasets.file_cache import FileCache
from ingest.errors import ConfigError

RECORD_KEY = "computed_from"
_SELECTING = {"episodes", "exclude_episodes", "frame_ranges", "drop_first", "drop_last"}
_RULES = {"where", "frame_weight", "drop_idle"}


class StreamRecord(BaseModel):
    sources: list[str]  # As the config gives it, and as stored, if that is spelt otherwise.
    settings: dict[str, str]  # From `stream_settings`.
    digests: dict[int, str]  # By episode.
    width: int | None = None  # In this dataset, which may be less than that of shared statistics.
    transformed: list[list[float]] | None = None  # From `transformed_examples`, unless random.


class DatasetRecord(BaseModel):
    name: str
    path: str
    frames: int  # Of the training split.
    transform: str | None
    streams: dict[str, StreamRecord]
    # Unnamed datasets with one folder name are numbered by their order in the config. These two
    # tell such a dataset from its namesakes: the end of its path, and which frames it selects.
    path_end: str = ""
    selection: str | None = None
    rules: dict[str, str] = {}  # Those that chose and weighted the frames.
    layouts: Layouts = {}
    weight: float | None = None  # From `weight_of`.


class Record(BaseModel):
    version: Literal[1] = 1
    datasets: list[DatasetRecord]


def record_dataset(
    catalog: Catalog, dataset: DatasetEntry, files: FileCache, widths: Mapping[str, int]
) -> DatasetRecord:
    """Records what identifies a dataset and its streams. `widths` is by stream, before padding."""
    config, settings = catalog.config, dataset.config
    names = [name for name in dataset.bindings if catalog.streams[name].kind == "number"]
    numbers = dataset.source.original_numbers()
    first_and_last = dataset.selection.episode_slots[[0, -1]].tolist()
    by_episode = {
        int(numbers[episode_slot]): digests(dataset, episode_slot, names, files)
        for episode_slot in first_and_last
    }
    layouts = read_layouts(catalog, dataset, files)
    made, again = (transformed_examples(config, settings, layouts) or {} for _ in range(2))
    streams = {
        name: StreamRecord(
            sources=list(dict.fromkeys(source_spellings(config, settings, name, dataset))),
            settings=stream_settings(config, settings, name),
            digests={episode: found[name] for episode, found in by_episode.items()},
            width=widths.get(name),
            transformed=made.get(name) if made.get(name) == again.get(name) else None,
        )
        for name in names
    }
    # The paths of the unnamed datasets that have this one's folder name, itself included.
    path, folder = absolute(settings.path), settings.folder
    unnamed = [other for other in config.mixture.datasets if not (other.name or settings.name)]
    namesakes = [absolute(other.path) for other in unnamed if other.folder == folder]
    return DatasetRecord(
        name=dataset.name,
        path=path,
        frames=dataset.training_frames,
        transform=settings.transform,
        streams=streams,
        path_end=_distinct_end(path, namesakes),
        selection=selection_digest(settings) if namesakes.count(path) > 1 else None,
        rules=config.mixture.rules(settings),
        layouts=layouts,
        weight=weight_of(config, settings),
    )


def weight_of(config: Config, dataset: DatasetConfig) -> float | None:
    """Returns the weight of a dataset in training, or None if that is its number of frames."""
    return None if config.loader.passes and dataset.weight else dataset.weight


def transformed_examples(
    config: Config, dataset: DatasetConfig, layouts: Layouts
) -> dict[str, list[list[float]]] | None:
    """Runs the transform on the example rows. Returns each dimension's min, mean, rms and max.

    That is None if it cannot be imported here, and empty if it fails.
    """
    streams = config.sample.streams or {}
    if not (dataset.transform and (batch := example_batch(layouts, streams))):
        return None
    try:
        transform = import_callable(dataset.transform, "the transform")
    except ConfigError:  # It may exist only in the workers' runtime_env.
        return None
    try:
        made = {name: np.asarray(value) for name, value in transform(dict(batch)).items()}
    except Exception:
        return {}
    found = {}
    for name in (key for key in batch if key in made and layouts[key].kind == "number"):
        x = np.nan_to_num(made[name].astype(np.float64), posinf=0, neginf=0)
        x = x.reshape(-1, x.shape[-1] if x.ndim > 1 + bool(streams[name].window) else 1)
        found[name] = np.array([x.min(0), x.mean(0), (x**2).mean(0) ** 0.5, x.max(0)]).tolist()
    return found


def stream_settings(config: Config, dataset: DatasetConfig, name: str) -> dict[str, str]:
    """Returns, as text, the settings other than its source that change a stream's statistics."""
    streams = config.sample.streams or {}
    stream = streams.get(name, StreamConfig())
    window = stream.window or (0,)
    dims = dataset.delta_dims.get(name, stream.delta_dims) if stream.delta else None
    rate = config.sample.fps if any(window) and config.sample.fps != "native" else None
    is_horizon = window == tuple(range(len(window)))
    poses = [pose.model_dump() for pose in poses_of(streams, dataset, name)]
    optional = {"poses": json.dumps(poses)} if poses else {}
    if name in dataset.rescale:
        optional["rescale"] = dataset.rescale[name].model_dump_json()
    return optional | {
        "window": f"horizon {len(window)}" if is_horizon else f"offsets {sorted(window)}",
        "sample.fps": "native" if rate is None else f"{rate:g}",
        "delta": stream.delta or "none",
        "delta_dims": "all" if dims is None else str(sorted(set(dims))),
    }


def source_spellings(
    config: Config, settings: DatasetConfig, name: str, dataset: DatasetEntry | None
) -> list[str]:
    """Returns a stream's source as the config gives it and, if the dataset is open, as stored."""
    stored_key = {used: stored for stored, used in settings.rename.items()}
    given = config.sources_of(settings, name)
    spellings = [[(stored_key.get(part.key, part.key), part.indices) for part in given]]
    if dataset and name in dataset.bindings:
        spellings.append([(p.feature.key, p.indices) for p in dataset.bindings[name].parts])
    return [_format_source(parts) for parts in spellings]


def digests(
    dataset: DatasetEntry, episode_slot: int, streams: Iterable[str], files: FileCache
) -> dict[str, str]:
    """Returns, for each of the streams, a digest of its stored values in one episode."""
    dataset = dataset.with_streams(list(streams))
    stored = dataset.rows(files, episode_slot).values
    frames = np.arange(dataset.episodes.length[episode_slot])
    return {
        name: _digest(binding.gather(stored, frames).astype("<f4").tobytes())
        for name, binding in dataset.bindings.items()
    }


def selection_digest(dataset: DatasetConfig) -> str:
    """Returns a digest of the settings that select a dataset's frames."""
    settings = dataset.model_dump(mode="json", include=_SELECTING)
    settings |= dataset.model_dump(mode="json", include=_RULES, exclude_none=True)
    settings |= dataset.model_dump(mode="json", include={"format_args"}, exclude_defaults=True)
    return _digest(json.dumps(settings, sort_keys=True).encode())


def _format_source(parts: Iterable[tuple[str, tuple[int, ...] | None]]) -> str:
    return " + ".join(key if indices is None else f"{key}{list(indices)}" for key, indices in parts)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _distinct_end(path: str, namesakes: Iterable[str]) -> str:
    """Returns the shortest suffix of `path`, in whole folders, that no other path has."""
    others = [other.rstrip("/") for other in namesakes if other != path]
    folders = path.rstrip("/").split("/")
    ends = ("/" + "/".join(folders[-count:]) for count in range(1, len(folders)))
    distinct = (end for end in ends if not any(other.endswith(end) for other in others))
    return next(distinct, "") if others else ""
