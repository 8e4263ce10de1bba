"""Validates the values that a caller passes for each stream of a served policy."""

import difflib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ingest.catalog.stream_layout import StreamLayout
from ingest.catalog.streams import STANDARD_COLUMNS
from ingest.config import Source, StreamConfig
from ingest.datasets.features import Correction
from ingest.errors import ConfigError
from ingest.samples.cameras.orientation import oriented
from ingest.samples.cameras.resize import channels_first, resize
from ingest.samples.serving.placeholders import Sample

_CAMERA_PREFIXES = "observation.image", "video."
_ANY_CAMERA = (3, 1024, 1024)  # For a placeholder whose size nothing states: room for any crop.


@dataclass(frozen=True)
class ServedStream:
    """What serving knows about one stream."""

    name: str
    config: StreamConfig
    sources: tuple[Source, ...]
    stored_keys: frozenset[str]  # Of the sources, before and after the dataset's `rename`.
    layout: StreamLayout | None  # None if neither the statistics nor a dataset on this disk tell.
    # Of one step after the transform and the poses, and before padding. None if it is unknown.
    real_shape: tuple[int, ...] | None
    correction: Correction = field(default_factory=Correction)  # A camera's rotation and flip.

    @property
    def time_axis(self) -> tuple[int, ...]:
        return (len(self.config.window),) if self.config.window else ()

    @property
    def keys(self) -> list[str]:
        return [self.name + end for end in ("", "_is_pad", "_mask", "_dim_mask")]

    @property
    def is_camera(self) -> bool:
        if self.layout:
            return self.layout.kind in ("rgb", "depth")
        return bool(self.config.size) or self.sources[0].key.startswith(_CAMERA_PREFIXES)

    @property
    def stored_shape(self) -> tuple[int, ...] | None:
        return self.layout.shape if self.layout and self.layout.stored_dtype else None

    @property
    def dtype(self) -> Any:
        """The type of the stream in training's samples, or None if it is unknown."""
        if self.config.normalize or self.config.delta:
            return np.float32
        return self.layout and (object if self.layout.dtype == "str" else self.layout.dtype)

    @property
    def is_prediction_target(self) -> bool:
        """Whether it is an action or reaches into the future, so that no robot observes it."""
        last = max(self.config.window or (0,))
        names = [self.name, *(source.key for source in self.sources)]
        is_action = any(name.startswith(("action", "next.")) for name in names)
        return last > 0 or (last == 0 and is_action and not self.is_camera)

    def is_image(self, array: np.ndarray) -> bool:
        """Returns whether `array` is to be handled as camera frames."""
        has_pixels = array.dtype == np.uint8 and array.ndim >= 3 + len(self.time_axis)
        return self.is_camera or (has_pixels and not self.layout)

    def validate(self, value: Any) -> np.ndarray:
        """Returns one sample's value as it is stored or, for a camera, as it is decoded."""
        array = as_array(value)
        if self.is_image(array):
            return self._validate_frames(array)
        is_text = array.dtype.kind in "OUS"
        is_wrong = self.layout and is_text != (self.layout.kind == "string")
        if is_wrong or (is_text and (self.config.normalize or self.config.pad_to)):
            raise ConfigError(
                f"The observation's {self.name!r} has the type {array.dtype}. Pass "
                f"{'numbers' if is_text else 'text'}, as in training."
            )
        self._check_shape(array, self.stored_shape)
        if is_text:
            return array.astype(object)
        if not (self.layout and self.layout.stored_dtype):
            return array.astype(np.float32) if array.dtype.kind == "f" else array
        cast = array.astype(self.layout.stored_dtype)
        if cast.dtype.kind != "f" and (cast != array).any():
            raise ConfigError(
                f"The observation's {self.name!r} has values that {cast.dtype}, its type in "
                "training, cannot hold. Pass them as the dataset stores them."
            )
        return cast

    def masks(self, values: Mapping[str, Any], is_present: bool = True) -> Sample:
        """Returns `_is_pad` and `_mask`, if the stream has them. The caller's `_is_pad` is kept."""
        masks: Sample = {f"{self.name}_mask": np.bool_(is_present)} if self.config.optional else {}
        if self.time_axis:
            key, is_pad = f"{self.name}_is_pad", np.full(self.time_axis, not is_present)
            masks[key] = as_array(values.get(key, is_pad)).astype(bool) | (not is_present)
            if masks[key].shape != self.time_axis:
                raise ConfigError(
                    f"The observation's {key!r} has the shape {list(masks[key].shape)}. Pass one "
                    f"flag for each of the {self.time_axis[0]} steps, or leave it out."
                )
        return masks

    def blank(self, like: np.ndarray | None = None) -> np.ndarray:
        """Returns what training has for an absent optional stream, before padding."""
        config, layout = self.config, self.layout
        if layout:
            shape = layout.shape if self.real_shape is None else self.real_shape
            shape = (shape[0], *config.size) if config.size else shape
            dtype = self.dtype
        elif like is not None:
            shape, dtype = like.shape[len(self.time_axis) :], self.dtype or like.dtype
        elif config.size and "depth" not in " ".join([self.name, *self.stored_keys]).lower():
            shape, dtype = (3, *config.size), np.uint8
        elif config.pad_to and self.dtype:
            shape, dtype = (config.pad_to,), self.dtype
        else:
            raise ConfigError(
                f"The observation lacks the optional {self.name!r}, and neither the statistics nor "
                "a dataset on this disk tell its type and shape. Pass zeros of those, with "
                f"{self.name}_mask=False."
            )
        shape = (*shape[:-1], config.pad_to) if config.pad_to else shape
        return np.full((*self.time_axis, *shape), "" if dtype is object else 0, dtype)

    def dummy_values(self, width: int, trial: int = 0, *, is_stored: bool) -> Sample:
        """Makes up values: a stored batch of one if `is_stored`, else a sample for the hook.

        They differ between the trials 0 and 1. `width` is a guess, in case the stream's is unknown.
        """
        layout, size = self.layout, self.config.size
        if self.is_camera:
            shape = layout.shape if layout else _ANY_CAMERA
            shape = (shape[0], *size) if size else shape
            value = np.full((*self.time_axis, *shape), 99 * trial, self.dtype or np.uint8)
        elif layout and layout.kind == "string":
            value = np.full(self.time_axis, "made up" * trial, object)
        else:
            known = self.stored_shape if is_stored else self.real_shape
            shape = (*self.time_axis, *((width,) if known is None else known))
            dtype = layout and layout.stored_dtype if is_stored else self.dtype
            value = np.random.default_rng(trial).normal(0, 3, shape).astype(dtype or np.float32)
        if is_stored:
            return {self.name: value[None]}
        return {self.name: value[()]} | self.masks({}, is_present=not trial)

    def _validate_frames(self, array: np.ndarray) -> np.ndarray:
        try:
            frames = channels_first(array).numpy()
        except ConfigError as error:
            raise error.with_context(f"In the observation's {self.name!r}: ") from None
        shape = self.layout.shape if self.layout else frames.shape[-3:]
        size = self.config.size
        shape = self.correction.turned(shape) if self.layout else shape
        self._check_shape(frames, (shape[0], *frames.shape[-2:]) if size else shape)
        frames = oriented(frames, self.correction)
        return resize(frames, size, self.config.fit) if size else frames.copy()

    def _check_shape(self, array: np.ndarray, step: tuple[int, ...] | None) -> None:
        steps = self.time_axis
        if array.shape[: len(steps)] == steps and step in (None, array.shape[len(steps) :]):
            return
        expected = "" if step is None else f", but training had {[*steps, *step]}"
        window = f", with the {steps[0]} steps of its window along the first axis" if steps else ""
        raise ConfigError(
            f"The observation's {self.name!r} has the shape {list(array.shape)}{expected}. Pass "
            f"one sample's value, without a batch axis{window}."
        )


def check_keys(
    values: Mapping[str, Any], streams: Mapping[str, ServedStream], predicted: Collection[str]
) -> None:
    """Refuses an observation that lacks a stream, or seems to have one under another name."""
    known = {key for stream in streams.values() for key in stream.keys} | STANDARD_COLUMNS.keys()
    others = [key for key in values if isinstance(key, str) and key not in known]
    missing = [s for name, s in streams.items() if name not in values and name not in predicted]
    for stream in missing:
        if stored := [key for key in others if key in stream.stored_keys]:
            parts = [f"{s.key}{list(s.indices or ()) or ''}" for s in stream.sources]
            raise ConfigError(
                f"The observation has the stored key {stored[0]!r}, but a policy takes streams. "
                f"Pass {' joined with '.join(parts)} as {stream.name!r}."
            )
    for stream in sorted(missing, key=lambda stream: stream.config.optional):
        candidates = [key for key in others if _could_be(values[key], stream)]
        # Any spare image is suspect, since a camera's name may be nothing like the stream's.
        cutoff = 0 if stream.is_camera else 0.6
        close = difflib.get_close_matches(stream.name, candidates, 1, cutoff)
        hint = f" Is that its {close[0]!r}?" if close else ""
        if not stream.config.optional:
            raise ConfigError(
                f"The observation lacks the stream {stream.name!r}.{hint} Pass it under that name "
                "or, if the policy does not take it, list it in Preprocessor's `predicted`."
            )
        if close:
            raise ConfigError(
                f"The observation lacks the optional stream {stream.name!r}.{hint} Rename that "
                "key, or remove it."
            )


def _could_be(value: Any, stream: ServedStream) -> bool:
    if stream.is_camera:
        return len(getattr(value, "shape", ())) >= 3
    return not isinstance(value, str) or not stream.layout or stream.layout.kind == "string"


def as_array(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        value = value.float() if value.dtype == torch.bfloat16 else value
    return np.asarray(value)
