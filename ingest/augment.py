"""Image augmentations for `sample.transforms`, built on torchvision.

Each draws its random numbers once per sample, so all steps of a window change alike. Each is called
with a block's columns and its `SampleGenerators`, and has a `for_validation` without randomness.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ingest.errors import ConfigError, SetupError, did_you_mean

try:
    from torchvision.transforms.v2 import functional
except ImportError as error:
    raise SetupError(
        f"ingest.augment needs torchvision ({error}). Install ingest's augment extra on every node."
    ) from None

__all__ = ["CameraDropout", "ColorJitter", "RandomCrop"]

Values = dict[str, Any]


@dataclass(frozen=True)
class RandomCrop:
    """Crops all of a sample's cameras at one random position. Validation gets the centre.

    Args:
        size: [height, width] of the result.
        streams: The cameras to change. By default, all.
    """

    size: Sequence[int]
    streams: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if np.shape(self.size) != (2,) or min(self.size) < 1:
            raise ValueError("size should be [height, width]")

    def __call__(self, values: Values, rng: Any) -> Values:
        positions = rng.random((len(rng), 2))
        return values | {
            n: self._crop(n, values[n], positions) for n in _cameras(values, self.streams)
        }

    def for_validation(self, values: Values) -> Values:
        """Crops the centre of the cameras in `values`, a block's columns."""
        names = [n for n in _cameras(values, None) if self.streams is None or n in self.streams]
        centres = {name: np.full((len(values[name]), 2), 0.5) for name in names}
        return values | {name: self._crop(name, values[name], centres[name]) for name in names}

    def _crop(self, name: str, frames: np.ndarray, positions: np.ndarray) -> np.ndarray:
        spare = np.subtract(frames.shape[-2:], self.size)
        if spare.min() < 0:
            raise ConfigError(
                f"RandomCrop cuts {list(self.size)} out of {name!r}, which is only "
                f"{list(frames.shape[-2:])}. Give that stream a larger size."
            )
        corners = (positions * (spare + 1)).astype(int).tolist()
        pairs = zip(torch.from_numpy(frames), corners, strict=True)
        return torch.stack([functional.crop(item, *at, *self.size) for item, at in pairs]).numpy()


@dataclass(frozen=True)
class ColorJitter:
    """Changes the colours of each camera at random. Validation is unchanged.

    Args:
        brightness: The brightness is scaled by a factor within 1 ± this.
        contrast: Likewise for the contrast.
        saturation: Likewise for the saturation.
        hue: The hue is shifted by up to this fraction of a turn, at most 0.5.
        streams: The cameras to change. By default, all colour cameras.
    """

    brightness: float = 0.2
    contrast: float = 0.2
    saturation: float = 0.2
    hue: float = 0.0
    streams: Sequence[str] | None = None

    def __post_init__(self) -> None:
        factors = self.brightness, self.contrast, self.saturation, 2 * self.hue
        if not all(0 <= factor <= 1 for factor in factors):
            raise ValueError("hue should be from 0 to 0.5, and the others from 0 to 1")

    def __call__(self, values: Values, rng: Any) -> Values:
        steps = [
            (functional.adjust_brightness, 1, self.brightness),
            (functional.adjust_contrast, 1, self.contrast),
            (functional.adjust_saturation, 1, self.saturation),
            (functional.adjust_hue, 0, self.hue),
        ]
        for name in _cameras(values, self.streams, colour_only=True):
            draws = rng.uniform(-1, 1, (len(rng), len(steps))).tolist()
            for original, drawn in zip(torch.from_numpy(values[name]), draws, strict=True):
                frames = original
                for (adjust, neutral, strength), draw in zip(steps, drawn, strict=True):
                    frames = adjust(frames, neutral + strength * draw) if strength else frames
                original.copy_(frames)
        return values

    def for_validation(self, values: Values) -> Values:
        """Returns `values` unchanged."""
        return values


@dataclass(frozen=True)
class CameraDropout:
    """Blanks cameras at random, and clears their masks. A sample keeps at least one.

    Args:
        p: The probability for each camera.
        streams: The cameras to change. By default, all.
    """

    p: float = 0.1
    streams: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.p <= 1:
            raise ValueError("p should be from 0 to 1")

    def __call__(self, values: Values, rng: Any) -> Values:
        every, chosen = _cameras(values, None), _cameras(values, self.streams)
        draws = rng.random((len(rng), len(every)))
        masks = [values.get(f"{name}_mask", np.ones(len(rng), bool)) for name in every]
        is_present = np.stack(masks, axis=1)
        is_dropped = is_present & (draws < self.p) & np.isin(every, chosen)
        has_none_left = ~(is_present & ~is_dropped).any(axis=1)
        spared = np.where(is_present, draws, -1).argmax(axis=1)
        is_dropped[has_none_left, spared[has_none_left]] = False
        for sample, camera in np.argwhere(is_dropped).tolist():
            frames = torch.from_numpy(values[every[camera]][sample])
            functional.erase(frames, 0, 0, *frames.shape[-2:], torch.zeros(1), inplace=True)
            masks[camera][sample] = False
        return values

    def for_validation(self, values: Values) -> Values:
        """Returns `values` unchanged."""
        return values


def _cameras(values: Values, chosen: Sequence[str] | None, colour_only: bool = False) -> list[str]:
    """Returns the `chosen` cameras, after validating them, or else all columns that are images."""
    kinds = [(np.uint8, 3)] if colour_only else [(np.uint8, 3), (np.float32, 1)]
    found = [
        name
        for name, value in values.items()
        if np.ndim(value) >= 4 and (value.dtype, value.shape[-3]) in kinds
        # A window of one matrix has the axes of a depth map, but is far smaller.
        if value.dtype == np.uint8 or min(value.shape[-2:]) > 4
    ]
    for name in chosen or ():
        if name not in found:
            raise ConfigError(
                f"An augmentation cannot take the stream {name!r}. {did_you_mean(name, found)}"
            )
    if not found:
        raise ConfigError(
            "An augmentation has no camera to change. Remove it from sample.transforms."
        )
    return found if chosen is None else list(chosen)
