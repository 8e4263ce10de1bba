"""How each dataset's stored features become the streams, as plain data that a checkpoint holds."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

import ingest
from ingest.trainers import settings
from ingest.trainers.serving import centre


@dataclass(frozen=True)
class Stream:
    """One stream of one robot. Checkpoints hold these fields, so they keep their meaning."""

    sources: list[Any]  # Stored keys, each as [key, its indices or None].
    shapes: list[list[int]]  # As stored, of each source.
    scale: list[float] = field(default_factory=list)  # For each dimension, or empty.
    offset: list[float] = field(default_factory=list)
    padding: list[float] = field(default_factory=list)  # As wide as `pad_to`.
    size: list[int] | None = None
    fit: Any = None
    crop: list[int] | None = None  # Of the centre, after the resize.

    @property
    def width(self) -> int:
        pairs = zip(self.sources, self.shapes, strict=True)
        return sum(len(own) if own else math.prod(shape[-1:]) for (_, own), shape in pairs)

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
        if self.size:
            is_scaled = values.is_floating_point() and values.shape[-3] == 3
            frames = (values * 255).round().to(torch.uint8) if is_scaled else values
            frames = torch.from_numpy(ingest.resize(frames, self.size, self.fit)).to(values.device)
            values = frames.to(values.dtype) / 255 if is_scaled else frames
        if self.crop:
            rows, columns = centre(values.shape[-2:], self.crop)
            values = values[..., rows, columns]
        return values

    def order(self) -> list[int] | None:
        """Where each stored dimension is in the stream. None unless it only reorders one key."""
        ((_, indices), *others), stored = self.sources, list(range(math.prod(self.shapes[0][-1:])))
        indices = indices or stored
        return None if others or sorted(indices) != stored else [*map(indices.index, stored)]

    def undo(self, values: torch.Tensor) -> torch.Tensor:
        """Returns actions as the robot takes them."""
        values = values[..., : self.width]
        if self.scale:
            values = (values - values.new_tensor(self.offset)) / values.new_tensor(self.scale)
        return values[..., self.order()]


def streams_of(
    config: ingest.Config, number: int, keys: list[str], padding: Mapping[str, list[float]]
) -> dict[str, Stream]:
    """Describes some streams in one dataset of a mixture.

    Args:
        config: The mixture, with its streams.
        number: The dataset's place in it.
        keys: The streams, which that dataset must have.
        padding: By stream, what its padding holds if not zeros.
    """
    dataset, streams = config.mixture.datasets[number], config.sample.streams or {}
    sources = {key: _sources(config, number, key) for key in keys}
    shapes = ingest.describe(as_stored(config, number, keys), split="all")["shapes"]
    stored_as = {used: stored for stored, used in dataset.rename.items()}
    found = {}
    for key, own in sources.items():
        stream = Stream(
            [[stored_as.get(source, source), indices] for source, indices in own],
            [list(shapes[f"stored {source}"]) for source, _ in own],
        )
        others: dict[str, Any] = {}
        if rescale := dataset.rescale.get(key):
            for name, values in (("scale", rescale.scale), ("offset", rescale.offset)):
                others[name] = list(values) * (stream.width // len(values))
        if width := streams[key].pad_to:
            others["padding"] = padding.get(key, [0.0] * width)
        if size := streams[key].size:
            others |= {"size": list(size), "fit": streams[key].fit}
        found[key] = Stream(stream.sources, stream.shapes, **others)
    return found


def as_stored(config: ingest.Config, number: int, keys: list[str]) -> ingest.Config:
    """One dataset alone, with the unchanged sources of some streams."""
    mixture = settings.without_rules(settings.as_tree(config)["mixture"])
    plain: dict[str, Any] = dict.fromkeys(("weight", "transform", "inverse_transform"))
    plain |= {name: {} for name in ("sources", "poses", "rescale", "delta_dims", "camera_lag")}
    mixture["datasets"] = [mixture["datasets"][number] | plain]
    streams = {
        f"stored {source}": {"source": source}
        for key in keys
        for source, _ in _sources(config, number, key)
    }
    loader = settings.as_tree(config)["loader"] | {"decode_device": "cpu", "frame_cache_gb": 0}
    return ingest.parse_config(
        {"mixture": mixture, "sample": {"streams": streams}, "loader": loader}
    )


def _sources(config: ingest.Config, number: int, key: str) -> list[tuple[str, list[int] | None]]:
    own = config.mixture.datasets[number].sources.get(key)
    sources = own or (config.sample.streams or {})[key].source
    if not sources:
        return [(key, None)]
    return [(source.key, list(source.indices) if source.indices else None) for source in sources]
