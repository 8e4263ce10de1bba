"""Decodes a clip's wanted frames, and checks that each one came."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import cachetools

from ingest import limits
from ingest.decode.library import INSTALL_FFMPEG, decoders
from ingest.errors import DataError, SetupError
from ingest.formats.mp4 import Codec
from ingest.read.clips import Clip


class ClipDecoder:
    """Keeps a decoder for each of the codecs it met last. For one thread at a time."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._open: cachetools.LRUCache[Codec, tuple[Any, int]] = cachetools.LRUCache(16)

    def frames(self, clip: Clip) -> Iterator[Any]:
        """A `RawFrame` for each pts in `clip.wanted`."""
        if clip.codec not in self._open:
            self._open[clip.codec] = self._make(clip)
        decoder, nal_prefix = self._open[clip.codec]
        missing = set(clip.wanted)
        try:
            for frame in _decode(decoder, nal_prefix, clip):
                if frame.pts in missing:
                    missing.remove(frame.pts)
                    yield frame
        except RuntimeError as error:
            del self._open[clip.codec]
            raise DataError(f"{clip.label} does not decode ({error}). Restore it.") from None
        if missing:
            raise DataError(
                f"{clip.label} is damaged: no frame came of the packet with pts {min(missing)}. "
                "Restore it."
            )

    def _make(self, clip: Clip) -> tuple[Any, int]:
        library, name = decoders(), "its codec"
        try:
            found = library.Demuxer(clip.codec.header).streams[0].codec_parameters
            name = found.codec
            # FFmpeg learns this from the first packets, which a header alone does not have.
            delay = max(found.video_delay or 0, clip.codec.reorder_depth)
            decoder = library.VideoPacketDecoder(
                dataclasses.replace(found, video_delay=delay), self._device
            )
        except (RuntimeError, ValueError) as error:
            raise SetupError(
                f"Cannot decode {clip.label}: no working {self._device} decoder for {name} "
                f"({str(error).strip().splitlines()[0]}). {INSTALL_FFMPEG} AV1 needs libdav1d."
            ) from None
        if max(found.width or 0, found.height or 0) > limits.IMAGE_SIDE:
            raise DataError(
                f"{clip.label} is {found.height}×{found.width} pixels, over the limit of "
                f"{limits.IMAGE_SIDE} a side. Scale it down."
            )
        setup = found.extradata or b""
        is_avc = found.codec == "h264" and len(setup) > 4 and setup[0] == 1
        return decoder, (setup[4] & 3) + 1 if is_avc else 0


def _decode(decoder: Any, nal_prefix: int, clip: Clip) -> Iterator[Any]:
    from_bytes = decoders().Packet.from_bytes
    decoder.reset()
    for data, pts, is_key in clip.packets:
        if nal_prefix and pts not in clip.wanted and _is_disposable(data, nal_prefix):
            continue
        yield from decoder.decode(from_bytes(data, pts=pts, flags=int(is_key)))
    yield from decoder.drain()


def _is_disposable(data: memoryview, prefix: int) -> bool:
    """Whether an H.264 packet holds nothing that another frame refers to (nal_ref_idc is 0)."""
    at = 0
    while at + prefix < len(data):
        if data[at + prefix] & 0x60:
            return False
        at += prefix + int.from_bytes(data[at : at + prefix], "big")
    return True
