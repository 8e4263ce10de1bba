"""Normalises with the statistics of a norm_stats.json."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingest.config import Config
from ingest.errors import ConfigError, did_you_mean
from ingest.statistics.norm_stats import StatsFile, StatsFiles

Array = NDArray[Any]
_KEYS = {"zscore": ("mean", "std"), "quantile": ("q01", "q99"), "minmax": ("min", "max")}
_EPSILON = 1e-6  # openpi's.
# A dimension that spreads less than this is constant: it is centred, and not scaled up.
_CONSTANT = 1e-4


@dataclass(frozen=True)
class Normaliser:
    """(x - centre) / scale, along the last axis."""

    label: str
    centre: Array
    scale: Array
    # The stream's width in each dataset that they were computed from. openpi's files do not say.
    widths: frozenset[int] = frozenset()

    def apply(self, values: Array, scalar: bool = False) -> Array:
        centre, scale = self.cut(None if scalar else values.shape[-1])
        return np.asarray((values.astype(np.float32, copy=False) - centre) / scale)

    def undo(self, values: Array, scalar: bool = False) -> Array:
        centre, scale = self.cut(None if scalar else values.shape[-1])
        return np.asarray(values.astype(np.float32, copy=False) * scale + centre)

    @property
    def unpadded_width(self) -> int:
        """The width less the last dimensions that are always 0, as padding is in openpi's files."""
        is_real = (np.abs(self.centre) > _EPSILON) | (self.scale != 1)
        return len(np.trim_zeros(is_real, "b"))

    def fits(self, width: int) -> bool:
        """Returns whether these can be the statistics of values of this width."""
        is_rest_zero = (np.abs(self.centre[width:]) <= _EPSILON).all()
        return width <= len(self.centre) and (width in self.widths or bool(is_rest_zero))

    def cut(self, width: int | None) -> tuple[Array, Array]:
        """Returns the centre and the scale for values of this width, or for scalars."""
        if not self.fits(width or 1):
            raise ConfigError(
                f"{self.label} are {len(self.centre)} wide, but the stream is {width or 1} wide. "
                "Run `ingest stats` with this config."
            )
        part = 0 if width is None else slice(width)
        return self.centre[part], self.scale[part]


def load_normalisers(
    config: Config, number: int, name: str, streams: list[str], files: StatsFiles
) -> dict[str, Normaliser]:
    """Returns one dataset's normaliser for each of `streams` that has `normalize`."""
    configs = (config.sample.streams or {}).items()
    methods = {key: s.normalize for key, s in configs if s.normalize and key in streams}
    if not methods:
        return {}
    location = files.location(number, name)
    if location is None:
        raise ConfigError(
            f"sample.streams.{next(iter(methods))}.normalize needs statistics. Set "
            "sample.norm_stats to a folder and run `ingest stats CONFIG`, or to a norm_stats.json."
        )
    file = files.find(number, name)
    if file is None:
        raise ConfigError(f"{location} does not exist. Run `ingest stats CONFIG` to write it.")
    return {key: _build(file, key, method) for key, method in methods.items()}


def _build(file: StatsFile, stream: str, method: str) -> Normaliser:
    location, stats = file.location, file.streams
    if stream not in stats:
        raise ConfigError(
            f"{location} has no statistics for {stream!r}. {did_you_mean(stream, stats)} "
            "Run `ingest stats CONFIG`."
        )
    vector = functools.partial(np.array, dtype=np.float64, ndmin=1)
    try:
        a, b = pair = np.stack([vector(stats[stream][key]) for key in _KEYS[method]])
        std = vector(stats[stream].get("std") or 0.0)
        if pair.ndim != 2 or not np.isfinite(pair).all():
            raise ValueError
        spread = b if method == "zscore" else b - a
        # Quantiles can also coincide on a dimension that is still but for rare, large moves.
        constant = spread < np.maximum(_CONSTANT, 0.1 * std)
    except (KeyError, TypeError, ValueError):
        raise ConfigError(
            f"{location} lacks finite {' and '.join(_KEYS[method])} of one width for {stream!r}, "
            f"which normalize: {method} needs. Run `ingest stats CONFIG`."
        ) from None
    scale = (spread + _EPSILON) / (1 if method == "zscore" else 2)
    centre = a if method == "zscore" else np.where(constant, (a + b) / 2, a + scale)
    label = f"The statistics of {stream!r} in {location}"
    recorded = [d.streams.get(stream) for d in file.record.datasets] if file.record else []
    widths = frozenset(record.width or len(centre) for record in recorded if record)
    scale = np.where(constant, 1, scale)
    return Normaliser(label, centre.astype(np.float32), scale.astype(np.float32), widths)
