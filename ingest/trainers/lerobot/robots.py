"""Describes how each dataset's stored features become the streams, as data for a checkpoint."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

import ingest
from ingest.trainers import settings
from ingest.trainers.lerobot.policies import unread_features
from ingest.trainers.lerobot.statistics import padding_values
from ingest.trainers.options import Options
from ingest.trainers.serving import centre_slices

_OBSERVATION = "observation."


@dataclass(frozen=True)
class Stream:
    """One stream of one robot. Checkpoints store these fields, so never rename or redefine them."""

    sources: list[Any]  # Stored keys, each as [key, its indices or None].
    shapes: list[list[int]]  # Of each source, as it is stored.
    scale: list[float] = field(default_factory=list)  # For each dimension, or empty.
    offset: list[float] = field(default_factory=list)
    padding: list[float] = field(default_factory=list)  # As wide as `pad_to`.
    size: list[int] | None = None
    fit: Any = None
    crop: list[int] | None = None  # The size of a centre crop after the resize.
    rotate: int = 0  # Clockwise, in degrees. This and then `flip` come before the resize.
    flip: str | None = None

    @property
    def width(self) -> int:
        """The number of dimensions before padding."""
        pairs = zip(self.sources, self.shapes, strict=True)
        return sum(len(dims) if dims else math.prod(shape[-1:]) for (_, dims), shape in pairs)

    def apply(self, stored: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """Makes the stream from tensors that may have leading axes. Colour may be in 0..1."""
        parts = []
        for (key, indices), shape in zip(self.sources, self.shapes, strict=True):
            needs_axis = not shape and (indices or self.padding or len(self.sources) > 1)
            part = stored[key][..., None] if needs_axis else stored[key]
            parts.append(part[..., indices] if indices else part)
        values = torch.cat(parts, -1) if len(parts) > 1 else parts[0]
        if self.scale:
            exact = values.cpu().double()
            exact = exact * exact.new_tensor(self.scale) + exact.new_tensor(self.offset)
            values = exact.float().to(values.device)
        if self.padding:
            rest = values.new_tensor(self.padding[self.width :])
            values = torch.cat([values, rest.expand(*values.shape[:-1], -1)], -1)
        if self.rotate:
            values = values.rot90(-self.rotate // 90, (-2, -1))
        if self.flip:
            values = values.flip(-2 if self.flip == "vertical" else -1)
        if self.size:
            is_scaled = values.is_floating_point() and values.shape[-3] == 3
            frames = (values * 255).round().to(torch.uint8) if is_scaled else values
            frames = torch.from_numpy(ingest.resize(frames, self.size, self.fit)).to(values.device)
            values = frames.to(values.dtype) / 255 if is_scaled else frames
        if self.crop:
            rows, columns = centre_slices(values.shape[-2:], self.crop)
            values = values[..., rows, columns]
        return values

    def order(self) -> list[int] | None:
        """Returns each stored dimension's index in the stream, if that only permutes one key."""
        ((_, indices), *others), stored = self.sources, list(range(math.prod(self.shapes[0][-1:])))
        indices = indices or stored
        return None if others or sorted(indices) != stored else [*map(indices.index, stored)]

    def undo(self, values: torch.Tensor) -> torch.Tensor:
        """Converts a policy's actions to the robot's width, units and joint order."""
        values = values[..., : self.width]
        if self.scale:
            values = (values - values.new_tensor(self.offset)) / values.new_tensor(self.scale)
        return values[..., self.order()]


@dataclass(frozen=True)
class Robot:
    """One dataset's inputs and action, with its keys as they are after `--rename_map`."""

    inputs: dict[str, Stream]
    action: Stream | None
    features: list[str]  # All its stored keys.
    has_declared_sizes: bool  # Whether its resized cameras have the size that info.json states.


def describe_robots(
    cfg: Any, config: ingest.Config, options: Options, crops: Mapping[str, list[int]]
) -> dict[str, Robot]:
    """Describes each dataset by the streams that the policy reads. `crops` are by camera."""

    def renamed(key: str) -> str:
        return str(cfg.rename_map.get(key, key))

    def served(key: str, stream: Stream, stored: list[str]) -> list[Any]:
        """Returns a stream's sources, under keys that LeRobot's processors do not drop."""
        (_, indices), *others = sources = [[renamed(k), at] for k, at in stream.sources]
        takes_name = not (indices or others or key in stored)
        for source in sources if key.startswith(_OBSERVATION) else ():
            if not source[0].startswith(_OBSERVATION):
                dotted = source[0].strip("/").replace("/", ".")
                source[0] = key if takes_name else _OBSERVATION + dotted
        return sources

    described = ingest.describe(config.replace({"sample.transforms": []}))
    kinds = described["streams"]
    cameras = [key for key, kind in kinds.items() if kind in settings.CAMERA_KINDS]
    read = kinds.keys() - unread_features(cfg, kinds) | {*cameras}
    # Without a config, a size that no flag gives only corrects the one that info.json declares.
    resized = cameras if options.config else settings.overridden_streams(options, cameras)
    statistics = (options.statistics or {}) if options.config else {}
    robots = {}
    for index, dataset in enumerate(described["datasets"]):
        keys = [key for key in kinds if key in read and key not in dataset["absent"]]
        features = [*map(renamed, dataset["features"])]
        streams = {
            renamed(key): replace(
                stream,
                sources=served(renamed(key), stream, features),
                size=stream.size if key in resized else None,
                crop=crops.get(key),
            )
            for key, stream in describe_streams(config, index, keys, statistics).items()
        }
        sized = [key for key in keys if streams[renamed(key)].size]
        robots[dataset["name"]] = Robot(
            {key: stream for key, stream in streams.items() if key.startswith(_OBSERVATION)},
            streams.get("action"),
            features,
            not sized or _is_readable(_stored_config(config, index, sized)),
        )
    return robots


def describe_streams(
    config: ingest.Config, index: int, keys: list[str], statistics: Mapping[str, Any]
) -> dict[str, Stream]:
    """Describes some streams in one dataset of a mixture.

    Args:
        config: The mixture, with its streams.
        index: The dataset's index in it.
        keys: The streams, which that dataset must have.
        statistics: By stream, those that decide its padding. Any other is padded with zeros.
    """
    dataset, streams = config.mixture.datasets[index], {}
    shapes = ingest.describe(_stored_config(config, index, keys), split="all")["shapes"]
    for key in keys:
        given = (config.sample.streams or {})[key]
        stream = Stream(
            [list(source) for source in settings.stored_sources(config, index, key)],
            [list(shapes[f"stored {source.key}"]) for source in config.sources_of(dataset, key)],
        )
        if rescale := dataset.rescale.get(key):
            scale, offset = (
                list(v) * (stream.width // len(v)) for v in (rescale.scale, rescale.offset)
            )
            stream = replace(stream, scale=scale, offset=offset)
        if given.pad_to:
            zeros = [0.0] * given.pad_to
            padding = padding_values(key, statistics[key]) if key in statistics else zeros
            stream = replace(stream, padding=padding)
        if given.size:
            stream = replace(stream, size=list(given.size), fit=given.fit)
        if picture := dataset.pictures.get(stream.sources[0][0]):
            stream = replace(stream, rotate=picture.rotate, flip=picture.flip)
        streams[key] = stream
    return streams


def _stored_config(config: ingest.Config, index: int, keys: list[str]) -> ingest.Config:
    """Returns the config of one dataset, with an unprocessed stream for each source of `keys`."""
    sources = (
        s.key for key in keys for s in config.sources_of(config.mixture.datasets[index], key)
    )
    sample = {"streams": {f"stored {source}": {"source": source} for source in sources}}
    off: dict[str, Any] = {"transform": None, "inverse_transform": None}
    off |= {name: {} for name in ("sources", "poses", "rescale", "delta_dims", "camera_lag")}
    single = settings.without_rules(settings.single_dataset(config, index, **off))
    return single.replace(
        {"sample": sample, "loader.decode_device": "cpu", "loader.frame_cache_gb": 0}
    )


def _is_readable(config: ingest.Config) -> bool:
    """Tries to read the first sample, which fails if its frames are not of the declared size."""
    try:
        ingest.dataset(config, split="all")[0]
    except (ingest.DataError, IndexError):
        return False
    return True
