"""Makes a loader whose batches are those that LeRobot's stock loader would return."""

import functools
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

import ingest
from ingest.trainers.batches import Batch, Sample, SampleMapper, TrainerLoader, as_tensors, unpack
from ingest.trainers.lerobot import releases
from ingest.trainers.lerobot.data import Mixture
from ingest.trainers.lerobot.statistics import padding_values


def make_loader(config: ingest.Config, dataset: Any, **arguments: Any) -> TrainerLoader:
    """Makes the loader of a `LeRobotDataset` or a `Mixture`. `ingest.loader` gets `arguments`."""
    meta, is_mixture = dataset.meta, isinstance(dataset, Mixture)
    convert, colour = _stock_format(config, dataset)
    if (transforms := dataset.image_transforms) is not None:
        arguments["map_sample"] = _augmenter(config, convert, colour, transforms)
    loader = ingest.loader(config, **arguments)
    batches = TrainerLoader(loader, convert if transforms is None else unpack)
    if is_mixture:
        return batches.map(functools.partial(_index_tasks, meta.tasks["task_index"].to_dict()))
    if meta.has_language_columns:
        keys = [key for key, feature in meta.features.items() if feature["dtype"] == "language"]
        table, rows = dataset.hf_dataset.select_columns(keys), dataset.absolute_to_relative_idx
        return batches.map(functools.partial(_add_columns, table, rows))
    return batches


def replay_of(config: ingest.Config, dataset: Any, augmentation: Any) -> dict[str, Any] | None:
    """Returns the `replay` of a sample log, if LeRobot's `augmentation` runs in the workers."""
    if dataset.image_transforms is None:
        return None
    convert, colour = _stock_format(config, dataset)
    arguments = {"convert": asdict(convert), "cameras": colour, "settings": asdict(augmentation)}
    return {"call": f"{__name__}:{replay.__name__}", "args": arguments}


def replay(
    config: ingest.Config, convert: dict[str, Any], cameras: list[str], settings: dict[str, Any]
) -> SampleMapper:
    """Makes a run's `map_sample` again. Sample logs store this import path and these arguments."""
    import draccus
    from lerobot.configs.default import ImageTransformsConfig
    from lerobot.datasets.factory import ImageTransforms

    transforms = ImageTransforms(draccus.decode(ImageTransformsConfig, settings))
    return _augmenter(config, _StockFormat(**convert), cameras, transforms)


def _stock_format(config: ingest.Config, dataset: Any) -> tuple["_StockFormat", list[str]]:
    """Returns the conversion to LeRobot's batches, and the colour cameras."""
    meta, streams = dataset.meta, config.sample.streams or {}
    cameras = [key for key in meta.camera_keys if key in streams]
    colour = [key for key in cameras if key not in meta.depth_keys]
    is_mixture = isinstance(dataset, Mixture)
    as_bytes = meta.video_keys if releases.takes_bytes() else ()
    convert = _StockFormat(
        squeezed=[k for k in meta.video_keys if k in streams and len(streams[k].window or ()) == 1],
        floats=[key for key in colour if key not in as_bytes],
        dropped=[
            "position",
            "episode_row",
            *([] if is_mixture else ["dataset_index"]),
            # Some policies would take a camera's mask for one more camera.
            *(f"{key}_mask" for key in cameras if streams[key].optional),
        ],
        masks={k: v for k, v in dataset.camera_masks.items() if k in streams} if is_mixture else {},
        padding={
            key: padding_values(key, statistics)
            for key, statistics in (dataset.statistics if is_mixture else {}).items()
            if key in streams and streams[key].pad_to == len(statistics["mean"])
        },
    )
    return convert, colour


def _augmenter(
    config: ingest.Config, convert: "_StockFormat", cameras: list[str], transforms: Any
) -> SampleMapper:
    augment = functools.partial(_augment, replace(convert, batch_axes=0), cameras, transforms)
    return SampleMapper(augment, config.loader.seed)


@dataclass(frozen=True)
class _StockFormat:
    """Converts a batch of ours, or with `batch_axes=0` a sample, to LeRobot's keys and types."""

    squeezed: list[str]  # LeRobot gives a video's window of one step no time axis.
    floats: list[str]  # Cameras in 0..1: those stored as images, and before LeRobot 0.6 all.
    dropped: list[str]  # Keys that LeRobot does not have.
    masks: dict[str, str]  # By optional camera, the key under which the policy reads its mask.
    padding: dict[str, list[float]]  # By padded stream, the values that replace the zeros.
    batch_axes: int = 1

    def __call__(self, batch: Batch) -> Batch:
        masks = {mask: batch[f"{key}_mask"] for key, mask in self.masks.items()}
        batch = {key: value for key, value in batch.items() if key not in self.dropped} | masks
        batch |= {key: batch[key].squeeze(self.batch_axes) for key in self.squeezed}
        for key, padding in self.padding.items():
            values, is_real = batch[key], batch[f"{key}_dim_mask"]
            time_axes = [1] * (values.ndim - is_real.ndim)
            is_real = is_real.reshape(*is_real.shape[:-1], *time_axes, -1)
            batch[key] = torch.where(is_real, values, values.new_tensor(padding))
        return batch | {key: batch[key].float() / 255 for key in self.floats}


def _augment(convert: _StockFormat, cameras: list[str], transforms: Any, sample: Sample) -> Sample:
    sample = convert(as_tensors(sample))
    return sample | {key: transforms(sample[key]) for key in cameras}


def _index_tasks(task_indices: dict[str, int], batch: Batch) -> Batch:
    """Makes `task_index` count the tasks of the whole mixture. Text that is no task gets -1."""
    indices = [task_indices.get(task, -1) for task in batch["task"]]
    return batch | {"task_index": batch["task_index"].new_tensor(indices)}


def _add_columns(table: Any, rows: dict[int, int] | None, batch: Batch) -> Batch:
    """Adds the columns of LeRobot's `table`. If that has only some episodes, `rows` maps to it."""
    indices = batch["index"].tolist()
    return batch | dict(table[[rows[i] for i in indices] if rows else indices])
