"""Describes what a config would deliver, from metadata."""

from typing import Any

import numpy as np

from ingest.arrays import Floats
from ingest.catalog import Catalog, Column, DatasetEntry, Split, open_catalog
from ingest.catalog.dimension_order import delivered_names
from ingest.catalog.probe import probe_gops
from ingest.config import ConfigLike, as_config
from ingest.errors import DataError
from ingest.plan import sizes
from ingest.samples.columns import column_of
from ingest.samples.memory import plan_memory
from ingest.samples.numbers.build import build_transforms
from ingest.samples.ranges import measure_ranges
from ingest.samples.trial import example_sample


def describe(
    config: ConfigLike,
    *,
    split: Split = "train",
    samples: int | None = None,
    memory: bool = False,
    ranges: bool = False,
) -> dict[str, Any]:
    """Describes what a config would deliver. It does not start Ray.

    It reads metadata and the columns that rules need. With transforms, it makes one sample.

    Args:
        config: The mixture and its streams.
        split: "train", "validation" or "all".
        samples: The length of a run. Each dataset then has `times_seen`: how often a frame comes
            on average, and how often its lightest and its heaviest do. The result's own
            `samples` is that length, or less if `loader.passes` ends the run sooner.
        memory: Adds `memory`: the bytes of a sample, a block, a worker, the trainer's batches and
            the budget, on this machine. It reads the index of one video per camera and dataset.
        ranges: Adds to each dataset `dimensions`: by stream, the `name`, `min` and `max` of each
            entry of the last axis, as stored, over the finite values in the selected frames. It
            reads episodes at random for about three seconds, and leaves out faulty ones.
            `ranges_of` has the `episodes` and `frames` that were read, and in `before` the
            dataset's settings that will yet change these values.

    Returns:
        Frames, episodes, rates and tasks, in all and by dataset, and a sample's shapes and types.
        A dataset's `dropped` has the frames that each rule left out, `too_short` the episodes that
        are too short for `whole_windows`, `features` its stored keys, `absent` the optional
        streams that it lacks, `names` those of its streams' dimensions, and `camera_sizes` its
        cameras' stored sizes.

    Raises:
        ConfigError: The config asks for what the datasets lack.
        DataError: A dataset's metadata is damaged.
    """
    config = as_config(config)
    description = describe_catalog(catalog := open_catalog(config, split), samples)
    if ranges:
        for dataset, found in zip(description["datasets"], measure_ranges(catalog), strict=True):
            dataset |= found
    return description | ({"memory": _memory(catalog, description)} if memory else {})


def describe_catalog(catalog: Catalog, samples: int | None = None) -> dict[str, Any]:
    """Does the work of `describe`, for datasets that are open."""
    frames = [dataset.selection.frames for dataset in catalog.datasets]
    datasets: list[dict[str, Any]] = [
        {
            **summary,
            "path": dataset.store.location,
            "version": dataset.info.version,
            "fps": dataset.info.fps,
            "robot_type": dataset.info.robot_type,
            "stored_frames": int(dataset.episodes.length.sum()),
            "dropped": dataset.selection.dropped,
            "too_short": dataset.episodes.index[dataset.selection.too_short].tolist(),
            "tasks": _tasks(catalog, dataset),
            "features": list(dataset.info.features),
            "camera_sizes": {
                key: list(f.shape[1:]) for key, f in dataset.info.features.items() if f.is_camera
            },
            "absent": [name for name in catalog.streams if name not in dataset.bindings],
            "names": {
                stream: [name and name.text for name in delivered_names(binding)]
                for stream, binding in dataset.bindings.items()
                if any(binding.names)
            },
            "left_out": list(dataset.left_out),
            "warnings": dataset.warnings,
        }
        for dataset, summary in zip(catalog.datasets, summarize_datasets(catalog), strict=True)
    ]
    if samples is not None:
        counts = _samples_by_dataset(catalog, samples)
        samples = round(counts.sum())
        for dataset, summary, count in zip(catalog.datasets, datasets, counts, strict=True):
            summary["times_seen"] = _times_seen(catalog, dataset, float(count))
    columns = _columns(catalog)
    rates = {summary["fps"] for summary in datasets}
    return {
        "frames": sum(frames),
        "episodes": sum(summary["episodes"] for summary in datasets),
        "fps": rates.pop() if len(rates) == 1 else None,
        "tasks": list(dict.fromkeys(task for summary in datasets for task in summary["tasks"])),
        "datasets": datasets,
        "streams": {name: stream.kind for name, stream in catalog.streams.items()},
        "shapes": {name: column.shape for name, column in columns.items()},
        "dtypes": {name: column.dtype for name, column in columns.items()},
    } | ({} if samples is None else {"samples": samples})


def summary_line(catalog: Catalog) -> str:
    """Returns a few words on the frames and streams, for a `repr`. It shows no path or secret."""
    frames = sum(dataset.selection.frames for dataset in catalog.datasets)
    names = _first_few([dataset.name for dataset in catalog.datasets])
    shapes = [f"{name} {list(catalog.columns[name].shape)}" for name in catalog.streams]
    split = {"train": "training ", "validation": "validation "}.get(catalog.split, "")
    return f"{frames:,} {split}frames of {names}; {_first_few(shapes)}"


def _first_few(items: list[str], limit: int = 6) -> str:
    return ", ".join(items[:limit]) + (f" and {len(items) - limit:,} more" * (len(items) > limit))


def summarize_datasets(catalog: Catalog) -> list[dict[str, Any]]:
    """Returns each dataset's name, commit, selected episodes and frames, and share."""
    total = sum(catalog.weights) or 1
    return [
        {
            "name": dataset.name,
            "commit": dataset.store.commit,
            "episodes": len(dataset.selection.episode_slots),
            "frames": dataset.selection.frames,
            "share": weight / total,
        }
        for dataset, weight in zip(catalog.datasets, catalog.weights, strict=True)
    ]


def _tasks(catalog: Catalog, dataset: DatasetEntry) -> list[str]:
    """Lists every instruction that a sample may have."""
    prompts = {} if catalog.split == "validation" else dataset.config.prompts
    return list(dict.fromkeys([*dataset.tasks, *(t for texts in prompts.values() for t in texts)]))


def _samples_by_dataset(catalog: Catalog, samples: int) -> Floats:
    """Divides a run's samples among the datasets. A finite stream may end before it has so many."""
    loader, weights = catalog.config.loader, np.array(catalog.weights, float)
    total = weights.sum() or 1.0
    if loader.passes is not None:  # Each weight is then the dataset's frames in one pass.
        samples = min(samples, loader.passes * int(weights.sum()))
        if not loader.shuffle:  # One dataset follows another.
            passes, rest = divmod(samples, total)
            before = weights.cumsum() - weights
            return np.asarray(passes * weights + np.clip(rest - before, 0, weights))
    return np.asarray(samples * (weights / total))


def _times_seen(catalog: Catalog, dataset: DatasetEntry, samples: float) -> dict[str, float]:
    """Returns how often a frame comes among so many of the dataset's samples."""
    weights, mean = dataset.selection.weights, samples / max(dataset.selection.frames, 1)
    if weights is None or not (len(weights) and catalog.follows_frame_weights):
        return {"mean": mean, "least": mean, "most": mean}
    least, most = mean * np.array([weights.min(), weights.max()]) / weights.mean()
    return {"mean": mean, "least": float(least), "most": float(most)}


def _memory(catalog: Catalog, description: dict[str, Any]) -> dict[str, int]:
    """Returns the memory plan of a single rank on this machine."""
    try:
        gops = probe_gops(catalog)
    except DataError:  # A run will report it.
        gops = [1] * len(catalog.datasets)
    depth = max(runs.length for runs in sizes.gop_runs(catalog, gops))
    grid_size = sizes.lanes(catalog, depth) * depth if depth > 1 else 1
    passes = catalog.config.loader.passes
    total = passes and passes * sum(dataset.selection.frames for dataset in catalog.datasets)
    block_size = sizes.block_size(catalog, grid_size, total)
    shapes, dtypes = description["shapes"], description["dtypes"]
    delivered = sum(Column(shapes[name], dtypes[name]).nbytes for name in shapes)
    return plan_memory(catalog, block_size, delivered_bytes=delivered).summary()


def _columns(catalog: Catalog) -> dict[str, Column]:
    """Returns a sample's shapes and types. With `sample.transforms`, it makes one to find out."""
    config = catalog.config
    if not config.sample.transforms or config.loader.runtime_env:  # We may lack their modules.
        return catalog.columns
    sample = example_sample(catalog, build_transforms(catalog, statistics=False))
    return {name: column_of(array) for name, array in sample.items()} if sample else catalog.columns
