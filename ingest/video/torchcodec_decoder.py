"""Decodes with torchcodec, which needs the system's FFmpeg and can use a GPU."""

import dataclasses
import math
import struct
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from ingest.errors import SetupError
from ingest.video.decoder import Packet, Pixels
from ingest.video.track import Codec

NAME = "torchcodec"
REMEDY = (
    "Install FFmpeg with its shared libraries on every node: `apt-get install ffmpeg`, "
    "`brew install ffmpeg`, or `conda install -c conda-forge ffmpeg`. AV1 needs libdav1d."
)
REPORTS_CONCEALMENT = False  # Its frames lack FFmpeg's error flags, and it takes no codec options.
OPEN_ERRORS = RuntimeError, ValueError
# FFmpeg's names for the values of AVColorSpace and AVColorRange.
_COLOR_SPACES = {
    0: "gbr",
    1: "bt709",
    4: "fcc",
    5: "bt470bg",
    6: "smpte170m",
    7: "smpte240m",
    8: "ycgco",
    9: "bt2020nc",
    10: "bt2020c",
}
_COLOR_RANGES = {1: "tv", 2: "pc"}
_OR_PYAV = "Or decode on the CPU with loader.decoder: pyav."

try:
    import torchcodec
    from torchcodec import decoders
except (ImportError, OSError, RuntimeError) as error:
    raise SetupError(
        f"Cannot load torchcodec ({str(error).strip().splitlines()[0]}). "
        f"Install torchcodec>=1.0 beside the regular torch wheel. {REMEDY} {_OR_PYAV}"
    ) from None
if not hasattr(decoders, "VideoCodecParameters"):
    raise SetupError(
        f"This environment has torchcodec {torchcodec.__version__}, and 1.0 is needed. Upgrade "
        f"it, or give the workers a separate environment in loader.runtime_env. {_OR_PYAV}"
    )
VERSION = f"{torchcodec.__version__} {torchcodec.ffmpeg_major_version}"


def _parameters(codec: Codec) -> Any:
    """Returns torchcodec's description of the codec."""
    if (given := codec.parameters) is None:
        stream: Any = decoders.Demuxer(codec.header).streams[0]
        return stream.codec_parameters
    angle = math.radians(given.rotation)
    cos, sin = round(math.cos(angle) * 2**16), round(math.sin(angle) * 2**16)
    matrix = struct.pack("=9i", cos, -sin, 0, sin, cos, 0, 0, 0, 1 << 30)
    return decoders.VideoCodecParameters(
        codec.name,
        time_base=Fraction(1, 1000),  # Any will do, since pts only name the frames.
        extradata=codec.extradata or None,
        codec_tag=given.codec_tag,
        bits_per_coded_sample=given.bits_per_coded_sample,
        coded_side_data={"Display Matrix": matrix} if given.rotation else None,
        width=given.width,
        height=given.height,
        pixel_format=given.pixel_format,
        color_space=_COLOR_SPACES.get(given.colorspace),
        color_range=_COLOR_RANGES.get(given.color_range),
    )


class Decoder:
    def __init__(self, codec: Codec, device: str, pixel_format: str | None) -> None:
        found = _parameters(codec)
        # FFmpeg learns this from the first packets, which a header alone does not have.
        delay = max(found.video_delay or 0, codec.reorder_depth)
        settings = dataclasses.replace(
            found, video_delay=delay, pixel_format=pixel_format or found.pixel_format
        )
        self.size = found.height or 0, found.width or 0
        self._decoder, self._device = decoders.VideoPacketDecoder(settings, device), device
        self._converters: dict[tuple[str, ...], Any] = {}

    def decode(self, packets: Iterable[Packet]) -> Iterator["_Frame"]:
        self._decoder.reset()
        for data, pts, is_key in packets:
            packet = decoders.Packet.from_bytes(data, pts=pts, flags=int(is_key))
            yield from (_Frame(raw, self) for raw in self._decoder.decode(packet))
        yield from (_Frame(raw, self) for raw in self._decoder.drain())

    def to_rgb(self, raw: Any) -> torch.Tensor:
        # A converter keeps its filters for as long as frames keep their size and pixel format,
        # and does not notice another colour matrix or range.
        colours = raw.pixel_format, raw.color_space, raw.color_range
        if colours not in self._converters:
            self._converters[colours] = decoders.ColorConverter(self._device)
        frame: torch.Tensor = self._converters[colours].convert(raw).data
        return frame


class _Frame:
    def __init__(self, raw: Any, decoder: Decoder) -> None:
        self.pts, self.pixel_format = raw.pts, raw.pixel_format
        self.bit_depth, self.rotation = raw.bit_depth, raw.rotation
        self._raw, self._decoder = raw, decoder

    def planes(self) -> list[np.ndarray]:
        return [plane.numpy() for plane in self._raw.planes]

    def rgb(self) -> Pixels:
        if self.pixel_format == "gbrp" and not self.rotation:  # As `ingest prepare` writes it.
            frame = torch.stack(self._raw.planes)
        else:
            frame = self._decoder.to_rgb(self._raw)
        return frame.numpy() if frame.is_cpu else frame
