"""Builds an ingest config from what a trainer needs and what the user has set, and edits it."""

import io
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import av
import pyarrow.parquet as pq

import ingest
from ingest.trainers.launcher import refuse
from ingest.trainers.options import Options

Tree = dict[str, Any]
Windows = Mapping[str, Sequence[int] | None]  # By stream. None is one step, with no time axis.
CAMERA_KINDS = "rgb", "depth"
# These are a dataset's settings that trim or shift its episodes, with the values that do neither.
WHOLE_EPISODES: Tree = {"frame_ranges": {}, "drop_first": 0, "drop_last": 0, "camera_lag": {}}
_STREAMS = "sample.streams."
_WINDOW_SETTINGS = {"offsets", "horizon", "history", "stride"}
_UNCHECKED = {
    "allow_nonfinite": True,
    "allow_name_mismatch": True,
    "allow_unlike_units": True,
    "float_dtype": "float32",
}


def base_config(
    options: Options, mixture: Tree | None, batch_size: int, seed: int | None
) -> ingest.Config:
    """Returns the user's config, or else the trainer's `mixture`, with the trainer's batch size.

    Overrides of streams are left for `with_streams`, since those streams may not exist yet.
    """
    overrides = [o for o in options.overrides if not o.startswith(_STREAMS)]
    if options.config:
        config = ingest.load_config(options.config, overrides)
    else:
        config = ingest.parse_config({"mixture": mixture}, overrides)
    keys = options.overridden_keys
    refuse(
        {
            "loader.passes": config.loader.passes,
            "--ingest.loader.batch_size": "loader.batch_size" in keys,
        },
        "The trainer's own flags set the batch size and the length of the run.",
    )
    refuse(
        {"poses": not options.config and any(".poses" in key for key in keys)},
        "They need statistics of their own. Give the dataset and its poses in --ingest.config.",
    )
    config = ingest.pin_commits(config.with_absolute_paths(), options.state)
    seed = config.loader.seed if "seed" in config.loader.model_fields_set else seed or 0
    return config.replace({"loader.seed": seed, "loader.batch_size": batch_size})


def with_streams(
    config: ingest.Config, windows: Windows, options: Options, unused: Collection[str] = ()
) -> ingest.Config:
    """Returns the config with exactly these streams, each with the user's other settings for it.

    The policy does not read the `unused` streams, so their numbers are delivered unchecked, unless
    the config lists them.
    """
    defaults = {key: _UNCHECKED if key in unused else {} for key in windows}
    config = config.replace({"sample.streams": defaults | (config.sample.streams or {})})
    overrides = [o for o in options.overrides if o.startswith(_STREAMS)]
    given = ingest.parse_config(config, overrides).sample.streams or {}
    streams = {}
    for key, window in windows.items():
        stream, name = given[key], f"{_STREAMS}{key}"
        # No trainer makes poses relative for every policy, so their `delta` stays with us.
        has_poses = stream.poses or any(key in d.poses for d in config.mixture.datasets)
        is_subtracted = stream.delta and not has_poses
        refuse(
            {f"{name}.normalize": stream.normalize, f"{name}.delta": is_subtracted},
            "The trainer does this itself, so that its checkpoint serves alone. Remove it.",
        )
        refuse(
            {f"the window of {name}": stream.window and list(stream.window) != list(window or ())},
            "The trainer's policy sets the windows. Remove its offsets, horizon, history or "
            "stride.",
        )
        settings = stream.model_dump(mode="json", exclude_unset=True, exclude=_WINDOW_SETTINGS)
        streams[key] = settings | {"offsets": window and list(window)}
    return replace_streams(config, streams)


def replace_streams(config: ingest.Config, streams: Mapping[str, Any]) -> ingest.Config:
    """Sets `sample.streams`, and drops the datasets' settings for any other stream."""
    changes = {"sample.streams": streams}
    for index, dataset in enumerate(config.mixture.datasets):
        for setting in {"sources", "poses", "rescale"} & dataset.model_fields_set:
            kept = {k: v for k, v in getattr(dataset, setting).items() if k in streams}
            changes[f"mixture.datasets.{index}.{setting}"] = kept
    return config.replace(changes)


def edit_datasets(config: ingest.Config, index: int | str = "*", **settings: Any) -> ingest.Config:
    """Changes settings of one dataset, or by default of every dataset."""
    return config.replace({f"mixture.datasets.{index}.{k}": v for k, v in settings.items()})


def single_dataset(config: ingest.Config, index: int, **settings: Any) -> ingest.Config:
    """Returns the config with only one dataset, which keeps its name and gets `settings`."""
    update = {"name": config.mixture.names()[index], "weight": None}
    dataset = config.mixture.datasets[index].model_copy(update=update)
    return edit_datasets(config.replace({"mixture.datasets": [dataset]}), **settings)


def without_rules(config: ingest.Config) -> ingest.Config:
    """Removes the settings that drop or weight frames by their content."""
    config = config.replace({"mixture.where": None, "mixture.frame_weight": None})
    return edit_datasets(config, where=None, frame_weight=None, drop_idle=None)


def without_validation(config: ingest.Config) -> ingest.Config:
    config = config.replace({"mixture.validation_fraction": 0})
    return edit_datasets(config, validation_episodes=None)


def without_windows(config: ingest.Config) -> ingest.Config:
    return config.replace({f"{_STREAMS}*.{setting}": None for setting in _WINDOW_SETTINGS})


def with_padded_windows(config: ingest.Config) -> ingest.Config:
    """Switches `whole_windows` off, so that the frames at the ends of episodes are samples too."""
    return config.replace({"sample.whole_windows": False, f"{_STREAMS}*.whole_windows": None})


def with_stored_sizes(
    config: ingest.Config, meta: Any, episode: int, declared: Mapping[str, Collection[Any]]
) -> ingest.Config:
    """Sets the `size` of each camera whose metadata is wrong, since stock loaders ignore that.

    Args:
        config: The config of one dataset.
        meta: Its `LeRobotDatasetMetadata`.
        episode: An episode whose files are on the disk.
        declared: By camera, each (height, width) that its metadata may mean.
    """
    unsized = {key for key, stream in (config.sample.streams or {}).items() if not stream.size}
    stored = {key: _read_frame_size(meta, episode, key) for key in declared if key in unsized}
    wrong = {key: size for key, size in stored.items() if size and size not in declared[key]}
    return config.replace({("sample", "streams", k, "size"): size for k, size in wrong.items()})


def _read_frame_size(meta: Any, episode: int, camera: str) -> tuple[int, int] | None:
    """Returns the height and width of a camera's first frame, or None if its file is damaged."""
    with suppress(av.FFmpegError, OSError, ValueError, LookupError, TypeError):
        if camera in meta.video_keys:
            file: str | io.BytesIO = str(meta.root / meta.get_video_file_path(episode, camera))
        else:
            with pq.ParquetFile(meta.root / meta.get_data_file_path(episode)) as table:
                image = table.read_row_group(0, [camera])[camera][0].as_py()
            file = io.BytesIO(image["bytes"]) if image["bytes"] else str(meta.root / image["path"])
        with av.open(file, "r") as container:
            video = container.streams.video[0]
            return (video.height, video.width) if video.height and video.width else None
    return None  # The loader will explain the damage.


def applied_pictures(features: Mapping[str, Any]) -> Tree:
    """Returns a dataset's `pictures`, if its info.json says that `ingest prepare` turned some."""
    turns = {key: (f.get("info") or {}).get("ingest.applied") for key, f in features.items()}
    pictures = {key: turn | {"applied": True} for key, turn in turns.items() if turn}
    return {"pictures": pictures} if pictures else {}


def stored_sources(config: ingest.Config, index: int, stream: str) -> list[tuple[str, Any]]:
    """Returns a stream's sources in one dataset, as (key before `rename`, indices or None)."""
    dataset = config.mixture.datasets[index]
    stored = {new: old for old, new in dataset.rename.items()}
    sources = config.sources_of(dataset, stream)
    return [(stored.get(s.key, s.key), s.indices and list(s.indices)) for s in sources]


def describe_stored(config: ingest.Config) -> list[dict[str, Any]]:
    """Returns `ingest.describe` of each dataset alone, with all its features as they are stored."""
    config = without_rules(config).replace({"sample": {}, "loader": {"batch_size": 1}})
    return [
        ingest.describe(single_dataset(config, index, sources={}, poses={}), split="all")
        for index in range(len(config.mixture.datasets))
    ]


def overridden_streams(options: Options, keys: Collection[str]) -> set[str]:
    """Returns those of the streams that a flag names."""
    paths = [f"{path}." for path in options.overridden_keys]
    return {key for key in keys if any(path.startswith(f"{_STREAMS}{key}.") for path in paths)}


def as_tree(config: ingest.Config) -> Tree:
    """Returns the settings that were given, for many edits at once. `parse_config` reads it."""
    return config.model_dump(mode="json", exclude_unset=True)
