"""The training stream's steps for one observation, and their inverse for actions. Without Ray."""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from ingest.catalog import open_dataset
from ingest.config import Config, Fit, StreamConfig
from ingest.errors import ConfigError, IngestError, nearest
from ingest.values.padding import padded
from ingest.values.resize import fit_into
from ingest.values.sample_transforms import SampleTransforms
from ingest.values.stats_check import StatsUser, require_fitting
from ingest.values.stats_file import StatsFiles
from ingest.values.transforms import ValueTransforms


def resize(image: ArrayLike, size: Sequence[int], fit: Fit = "pad_center") -> np.ndarray:
    """Resizes images exactly as training does.

    Args:
        image: uint8 [..., 3, h, w] or [..., h, w, 3], as an array or a tensor. Depth
            has one channel.
        size: The height and the width.
        fit: How to reach that size, as in a stream's config.

    Returns:
        uint8 [..., 3, *size], or for depth float32 [..., 1, *size].

    Raises:
        ConfigError: The image has another type or number of channels.
    """
    config = StreamConfig(size=(size[0], size[1]), fit=fit)
    frames = _channels_first(image)
    out = torch.zeros(*frames.shape[:-2], *size, dtype=frames.dtype)
    each = frames.reshape(-1, *frames.shape[-3:])
    for target, frame in zip(out.view(-1, *out.shape[-3:]), each, strict=True):
        fit_into(target, frame, config.fit)
    return out.numpy()


def _channels_first(image: Any) -> torch.Tensor:
    frames = image.cpu() if isinstance(image, torch.Tensor) else torch.from_numpy(np.array(image))
    channels = 3 if frames.dtype == torch.uint8 else 1
    if frames.ndim >= 3 and channels in (frames.shape[-3], frames.shape[-1]):
        frames = frames if frames.shape[-3] == channels else frames.movedim(-1, -3)
        return frames if channels == 3 else frames.float()
    raise ConfigError(
        f"An image is {frames.dtype} {list(frames.shape)}. Give colour as uint8 [3, H, W] or "
        "[H, W, 3], and depth as millimetres in [1, H, W]."
    )


class Preprocessor:
    """For serving a policy. It needs the config and the statistics, and no dataset.

    `dataset` names the robot whose transform, deltas and statistics apply. Statistics that were
    computed from another dataset, or with other settings, are refused with a `ConfigError`.
    """

    def __init__(self, config: Config, dataset: str | None = None) -> None:
        names = config.mixture.names()
        if dataset is None and len(names) == 1:
            dataset = names[0]
        if dataset is None or dataset not in names:
            raise ConfigError(f"Name the dataset to serve as. {nearest(dataset or '', names)}")
        self._config, self._dataset, self._number = config, dataset, names.index(dataset)
        self._streams = config.sample.streams or {}
        self._transforms: dict[frozenset[str], ValueTransforms] = {}
        self._files = StatsFiles(config)
        self._last_steps = SampleTransforms(config.sample.transforms, is_training=False)
        if any(stream.normalize for stream in self._streams.values()):
            self._check_statistics()

    def observation(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Resizes, transforms, normalises and pads.

        The hook is not run, and `sample.transforms` run as they do in validation.

        Args:
            values: One sample's streams by name, without a batch axis. Other keys pass through.

        Returns:
            The streams as the model saw them in training, with their masks.

        Raises:
            ConfigError: A value has the wrong shape, or its statistics are missing.
        """
        result, numbers = dict(values), {}
        for name in values.keys() & self._streams.keys():
            stream, array = self._streams[name], _array(values[name])
            if stream.size:
                result[name] = resize(array, stream.size, stream.fit)
            elif array.dtype == np.uint8 and array.ndim >= 3:
                result[name] = _channels_first(array).numpy()
            elif array.dtype.kind not in "OU":
                numbers[name] = self._batched(name, array)
            if stream.optional:
                result[f"{name}_mask"] = np.True_
        for name, array in self._transforms_for(numbers).apply(numbers).items():
            result |= self._padded(name, array)
        for name, stream in self._streams.items():
            if stream.optional and stream.size and name not in values:
                steps = () if stream.window is None else (len(stream.window),)
                result[name] = np.zeros((*steps, 3, *stream.size), np.uint8)
                result[f"{name}_mask"] = np.False_
        if not self._config.sample.transforms:
            return result
        batch = {name: _array(result[name])[None] for name in result.keys() & self._streams.keys()}
        finished = self._last_steps(batch, np.zeros(1, np.uint64))
        return result | {name: array[0] for name, array in finished.items()}

    def actions(
        self,
        chunk: ArrayLike,
        observation: Mapping[str, Any] | None = None,
        *,
        stream: str = "actions",
        width: int | None = None,
    ) -> np.ndarray:
        """Undoes padding, normalising, poses and deltas. A dataset's transform is not undone.

        Args:
            chunk: The predicted actions, without a batch axis.
            observation: The raw one, which deltas need.
            stream: The stream that was predicted.
            width: The chunk's number of real dimensions. By default, that of the statistics.

        Returns:
            The actions in the robot's units.

        Raises:
            ConfigError: The width or the observation is needed, and is missing.
        """
        if stream not in self._streams:
            raise ConfigError(f"There is no stream {stream!r}. {nearest(stream, self._streams)}")
        values = _array(chunk).astype(np.float32)[None]
        transforms = self._transforms_for({stream: values})
        normaliser = transforms.normalisers.get(stream)
        if self._streams[stream].pad_to:
            width = width or (len(normaliser.centre) if normaliser else None)
            if not width:
                raise ConfigError(f"{stream!r} is padded, and has no statistics. Pass its width.")
            values = values[..., :width]
        if normaliser:
            values = normaliser.undo(values, transforms.is_scalar(stream, values))
        others = {}
        if reference := self._streams[stream].delta:
            if reference not in (observation or {}):
                raise ConfigError(
                    f"{stream!r} is a delta. Pass the observation, with {reference!r}."
                )
            raw = {
                name: self._batched(name, array)
                for name, value in (observation or {}).items()
                if name in self._streams and not self._streams[name].size
                if (array := _array(value)).dtype.kind not in "OU" and array.dtype != np.uint8
            }
            others = transforms.transformed(raw)
        if stream in transforms.poses:
            values = transforms.posed(stream, values, others, undo=True)
        if reference:
            values = transforms.shifted(stream, values, others, +1)
        return np.asarray(values[0])

    def _check_statistics(self) -> None:
        """A dataset's values are compared only if its path is new, and it is on this disk."""
        file = self._files.find(self._number, self._dataset)
        if file is None or file.record is None:
            return
        user = StatsUser(self._config, self._number, self._dataset, None)
        if "://" not in user.path and all(old.path != user.path for old in file.record.datasets):
            with suppress(IngestError):
                dataset = open_dataset(self._config, self._number, self._dataset, "train")
                user = dataclasses.replace(user, dataset=dataset)
        require_fitting(file, user)

    def _transforms_for(self, values: Mapping[str, Any]) -> ValueTransforms:
        if (present := frozenset(values)) not in self._transforms:
            self._transforms[present] = ValueTransforms.of(
                self._config, self._number, self._dataset, list(present), self._files
            )
        return self._transforms[present]

    def _batched(self, name: str, array: np.ndarray) -> np.ndarray:
        window = self._streams[name].window
        if window and array.shape[:1] != (len(window),):
            raise ConfigError(
                f"{name!r} has shape {list(array.shape)}, but its window has {len(window)} steps. "
                "Stack the steps along the first axis."
            )
        return (array.astype(np.float32) if array.dtype.kind == "f" else array)[None]

    def _padded(self, name: str, batched: np.ndarray) -> dict[str, np.ndarray]:
        stream, array = self._streams[name], batched[0]
        if not stream.pad_to:
            return {name: array}
        values, mask = padded(batched, name, stream, self._dataset)
        return {name: values[0], f"{name}_dim_mask": mask}


def _array(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        value = value.float() if value.dtype == torch.bfloat16 else value
    return np.asarray(value)
