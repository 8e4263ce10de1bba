"""Draws a piece's frames, at their streams' sizes, into a block's camera arrays."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ingest import limits
from ingest.catalog import Stream
from ingest.decode.library import decoders
from ingest.decode.packets import ClipDecoder
from ingest.errors import DataError, SetupError
from ingest.formats.info import DepthScale
from ingest.read.clips import Target
from ingest.read.reader import Piece
from ingest.values.resize import fit_into


class CameraDecoder:
    """For one thread at a time."""

    def __init__(self, streams: Mapping[str, Stream], device: str) -> None:
        if device == "cuda" and not torch.cuda.is_available():
            raise SetupError("This worker sees no GPU. Set loader.decode_device: cpu.")
        torch.set_num_threads(1)  # Ray gives a worker one CPU.
        self._streams = streams
        self._colour, self._depth = ClipDecoder(device), ClipDecoder("cpu")
        self._device = device

    @cached_property
    def _converter(self) -> Any:
        """Made on first use: embedded images need no FFmpeg."""
        return decoders().ColorConverter(self._device)

    def draw(self, piece: Piece, cameras: Mapping[str, NDArray[Any]]) -> None:
        """`cameras` are zeroed arrays of [samples, *stream.shape]."""
        canvas = {
            name: torch.from_numpy(array).view(-1, *array.shape[-3:])
            for name, array in cameras.items()
        }
        for clip in piece.clips:
            stream = next(iter(clip.wanted.values()))[0][0]
            scale = piece.member.bindings[stream].feature.depth
            for raw in (self._depth if scale else self._colour).frames(clip):
                frame = _depth(raw, scale, clip.label) if scale else self._rgb(raw)
                self._place(frame, clip.wanted[raw.pts], canvas, clip.label)
        for data, targets in piece.stills:
            label = f"an image of {piece.member.bindings[targets[0][0]].feature.key!r}"
            self._place(_still(data, label), targets, canvas, label)

    def _rgb(self, raw: Any) -> torch.Tensor:
        if raw.pixel_format == "gbrp" and not raw.rotation:  # As `ingest prepare` writes it.
            return torch.stack(raw.planes)
        frame: torch.Tensor = self._converter.convert(raw).data
        return frame

    def _place(
        self,
        frame: torch.Tensor,
        targets: list[Target],
        canvas: Mapping[str, torch.Tensor],
        label: str,
    ) -> None:
        drawn: dict[str, torch.Tensor] = {}
        for name, place in targets:
            out, config = canvas[name][place], self._streams[name].config
            if name in drawn:
                out.copy_(drawn[name])
                continue
            if config.size is None and frame.shape != out.shape:
                raise DataError(
                    f"{label} is declared with shape {list(out.shape)}, but is stored with shape "
                    f"{list(frame.shape)}. Correct meta/info.json, or give {name!r} a size."
                )
            fit_into(out, frame, config.fit)
            drawn[name] = out


def _depth(raw: Any, scale: DepthScale, label: str) -> torch.Tensor:
    """Whole millimetres, [1, H, W]. In float32, as LeRobot computes them; float64 differs."""
    if raw.bit_depth != 12:
        raise DataError(
            f"{label} is marked as depth, but is {raw.pixel_format}, not 12-bit. "
            "Correct is_depth_map in meta/info.json."
        )
    low, high = scale.near, scale.far
    if scale.logarithmic:
        low, high = np.log(low + scale.shift), np.log(high + scale.shift)
    metres = raw.planes[0].numpy().astype(np.float32) * np.float32((high - low) / 4095)
    metres += np.float32(low)
    if scale.logarithmic:
        metres = np.exp(metres) - np.float32(scale.shift)
    return torch.from_numpy(np.rint(metres.clip(scale.near, scale.far) * np.float32(1000))[None])


def _still(data: bytes, label: str) -> torch.Tensor:
    library = decoders()
    try:
        header = library.get_image_metadata(data)
        if max(header.width, header.height) > limits.IMAGE_SIDE:
            raise ValueError(f"it is over the limit of {limits.IMAGE_SIDE} pixels a side")
        if header.bit_depth > 8 and header.num_channels == 1:
            raise ValueError("it is depth stored as an image, which is not read; leave it out")
        image: torch.Tensor = library.decode_image(data, mode="RGB")
    except (RuntimeError, ValueError) as error:
        raise DataError(f"{label} does not decode ({error}). Restore the data file.") from None
    return image
