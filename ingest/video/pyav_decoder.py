"""Decodes with PyAV, whose wheel includes FFmpeg."""

import io
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ingest.errors import SetupError
from ingest.video.decoder import Packet
from ingest.video.track import Codec

NAME = "pyav"
REMEDY = "Install PyAV's own wheel with `pip install av`, or set loader.decoder: torchcodec."
REPORTS_CONCEALMENT = True

try:
    import av
    from av.video.reformatter import VideoReformatter
except ImportError as error:
    raise SetupError(f"Cannot load PyAV ({error}). {REMEDY}") from None

VERSION = f"{av.__version__} {av.library_versions}"
OPEN_ERRORS = av.FFmpegError, IndexError, RuntimeError, ValueError
_LIMITED_RANGE, _FULL_RANGE = 1, 2
# From release 17, PyAV converts colours on all cores by default. LeRobot pins release 15.
_ONE_THREAD = {"threads": 1} if int(av.__version__.split(".")[0]) >= 17 else {}


def _context_for(codec: Codec) -> Any:
    """Makes a decoder's context from the parameters of a file that is not a plain MP4."""
    assert codec.parameters is not None
    # FFmpeg's own decoder of AV1 works only on a GPU.
    context: Any = av.CodecContext.create({"av1": "libdav1d"}.get(codec.name, codec.name), "r")
    given = codec.parameters
    context.extradata, context.width, context.height = codec.extradata, given.width, given.height
    context.codec_tag = given.codec_tag.to_bytes(4, "little").decode()
    context.bits_per_coded_sample = given.bits_per_coded_sample
    context.colorspace, context.color_range = given.colorspace, given.color_range
    if given.pixel_format:
        context.pix_fmt = given.pixel_format
    return context


class Decoder:
    def __init__(self, codec: Codec, device: str, pixel_format: str | None) -> None:
        if codec.parameters:
            self._context: Any = _context_for(codec)
        else:
            self._container = av.open(io.BytesIO(codec.header), "r", format="mp4")
            self._context = self._container.streams.video[0].codec_context
        if self._context is None:
            raise RuntimeError("this FFmpeg does not know it")
        self._context.thread_count = 1
        if self._context.name == "libdav1d":  # It then checks the bits that end each tile.
            self._context.options = {"strict": "strict"}
        elif self._context.name != "h264":
            # H.264's decoder flags the frames that it conceals. With `explode`, it would also fail
            # on intact frames: at the start of an open GOP, and for a camera's malformed metadata.
            self._context.options = {"err_detect": "crccheck+explode"}
        elif codec.reorder_depth:
            # Otherwise FFmpeg guesses how many frames to hold back, and drops some while it learns.
            self._context.options = {"strict": "strict"}
        self.size = self._context.height, self._context.width
        self.rotation = codec.parameters.rotation if codec.parameters else 0.0
        self._context.open()
        self._converters: dict[tuple[str, int, int], Any] = {}
        self._only_logs_damage = self._context.name == "ffv1"
        if self._only_logs_damage:
            av.logging.set_level(max(av.logging.get_level() or 0, av.logging.ERROR))
            av.logging.set_skip_repeated(False)

    def decode(self, packets: Iterable[Packet]) -> Iterator["_Frame"]:
        try:
            self._context.flush_buffers()
            for data, pts, is_key in packets:
                packet = av.Packet(len(data))  # FFmpeg's own buffer has the padding that it needs.
                memoryview(packet)[:] = data
                packet.pts, packet.is_keyframe = pts, is_key
                yield from self._frames(packet)
            yield from self._frames(None)
        except av.FFmpegError as error:
            raise RuntimeError(error.strerror) from None

    def _frames(self, packet: Any) -> list["_Frame"]:
        with av.logging.Capture() if self._only_logs_damage else nullcontext([]) as logs:
            decoded = self._context.decode(packet)
        if errors := [text for level, _, text in logs if level <= av.logging.ERROR]:
            raise RuntimeError(errors[0].strip())
        if any(raw.is_corrupt for raw in decoded):
            raise RuntimeError("FFmpeg marks a frame as corrupt")
        return [_Frame(raw, self) for raw in decoded]

    def to_rgb(self, raw: Any) -> np.ndarray:
        """Converts a frame to uint8 [H, W, 3]."""
        if raw.height % 2 or raw.format.components[0].bits > 8:
            raw = _without_chroma_position(raw)
        colours = raw.format.name, raw.colorspace, raw.color_range
        if colours not in self._converters:  # A converter remembers the last matrix and range.
            self._converters[colours] = VideoReformatter()
        # RGB is always of full range. But PyAV 15, which LeRobot pins, uses a frame's matrix and
        # range only if it is asked for another range than the frame's.
        other_range = _LIMITED_RANGE if raw.color_range == _FULL_RANGE else _FULL_RANGE
        converted = self._converters[colours].reformat(
            raw,
            format="rgb24",
            interpolation="BICUBIC",  # As torchcodec has it, for the colour of odd-sized frames.
            src_color_range=raw.color_range,
            dst_color_range=other_range,
            **_ONE_THREAD,
        )
        pixels: np.ndarray = converted.to_ndarray()
        return pixels


def _without_chroma_position(raw: Any) -> Any:
    """Copies a frame, without the position of its chroma samples among the pixels.

    FFmpeg interpolates the colour of odd-sized frames and those of over 8 bits. Newer releases use
    that position, and older ones do not. Without it, every release gives the same pixels.
    """
    copy = av.VideoFrame(raw.width, raw.height, raw.format.name)
    copy.colorspace, copy.color_range = raw.colorspace, raw.color_range
    for source, target in zip(raw.planes, copy.planes, strict=True):
        width = min(source.line_size, target.line_size)
        _rows(target, np.uint8)[:, :width] = _rows(source, np.uint8)[:, :width]
    return copy


def _rows(plane: Any, dtype: DTypeLike) -> np.ndarray:
    """Returns a view of a plane, with the padding at the end of each row."""
    return np.frombuffer(plane, dtype).reshape(plane.height, -1)


class _Frame:
    def __init__(self, raw: Any, decoder: Decoder) -> None:
        self.pts, self.pixel_format = raw.pts, raw.format.name
        self.bit_depth = raw.format.components[0].bits
        self.rotation = raw.rotation or decoder.rotation
        self._raw, self._decoder = raw, decoder

    def planes(self) -> list[np.ndarray]:
        dtype = np.dtype("u1" if self.bit_depth <= 8 else "<u2")
        planes = (self._raw.planes[component.plane] for component in self._raw.format.components)
        return [_rows(plane, dtype)[:, : plane.width] for plane in planes]

    def rgb(self) -> np.ndarray:
        if self.pixel_format == "gbrp":  # As `ingest prepare` writes it.
            frame = np.stack(self.planes())
        else:
            frame = self._decoder.to_rgb(self._raw).transpose(2, 0, 1)
        return np.rot90(frame, round(self.rotation / 90), (1, 2)) if self.rotation else frame
