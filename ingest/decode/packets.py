"""Decodes a clip's wanted frames, and checks that each one came."""

from collections.abc import Iterator
from contextlib import suppress

import cachetools

from ingest import limits
from ingest.decode.library import Frame, Library, Packet, PacketDecoder
from ingest.errors import DataError, SetupError
from ingest.formats import avc, parameter_sets
from ingest.formats.mp4 import Codec
from ingest.read.clips import Clip

# NVDEC reads these. For others, torchcodec would decode on the CPU and convert twice.
_GPU_FORMATS = "yuv420p", "yuvj420p", "yuv420p10le"


class ClipDecoder:
    """Keeps a decoder for each of the codec setups it met last. For one thread at a time.

    Resetting a decoder does not make it forget the parameter sets and the colour settings that
    packets brought. So a decoder is used again only for clips that bring the very same ones.
    """

    def __init__(self, library: Library, device: str) -> None:
        self._library, self._device = library, device
        self._open = cachetools.LRUCache[tuple[Codec, bytes], PacketDecoder](32)

    def frames(self, clip: Clip) -> Iterator[Frame]:
        """A frame for each pts in `clip.wanted`."""
        carried_by = parameter_sets.finder(clip.codec.header)
        first, *later = (carried_by(data) for data, _, _ in clip.packets)
        key = clip.codec, first
        decoder = self._open.pop(key, None) or self._make(clip)
        if all(setup in first for setup in later):
            self._open[key] = decoder
        missing = set(clip.wanted)
        try:
            for frame in decoder.decode(_needed_packets(clip)):
                if frame.pts in missing:
                    missing.remove(frame.pts)
                    yield frame
                if not missing:
                    return
        except RuntimeError as error:
            self._open.pop(key, None)
            raise DataError(f"{clip.label} does not decode ({error}). Restore it.") from None
        raise DataError(
            f"{clip.label} is damaged: no frame came of the packet with pts {min(missing)}. "
            "Restore it."
        )

    def _make(self, clip: Clip) -> PacketDecoder:
        on_cpu = self._open_on("cpu", clip)
        if self._device == "cpu":
            return on_cpu
        # H.264's header does not give the pixel format. Without one, torchcodec silently decodes
        # on the CPU. So the first frame is asked for it.
        with suppress(RuntimeError):  # Decoding the clip will meet the error again, and report it.
            first = next(on_cpu.decode(clip.packets), None)
            if first is not None and first.pixel_format in _GPU_FORMATS:
                return self._open_on(self._device, clip, first.pixel_format)
        return on_cpu

    def _open_on(self, device: str, clip: Clip, pixel_format: str | None = None) -> PacketDecoder:
        library = self._library
        try:
            decoder = library.open_decoder(clip.codec, device, pixel_format)
        except RuntimeError as error:
            raise SetupError(
                f"Cannot decode {clip.label}: {library.NAME} has no working {device} decoder "
                f"for its codec ({str(error).strip().splitlines()[0]}). {library.REMEDY}"
            ) from None
        if max(decoder.size) > limits.IMAGE_SIDE:
            raise DataError(
                f"{clip.label} is {decoder.size[0]}×{decoder.size[1]} pixels, over the limit of "
                f"{limits.IMAGE_SIDE} a side. Scale it down."
            )
        return decoder


def _needed_packets(clip: Clip) -> Iterator[Packet]:
    """All but the H.264 frames that nobody wants and no other frame refers to."""
    prefix = avc.length_bytes(clip.codec.header)
    for data, pts, is_key in clip.packets:
        if not (prefix and pts not in clip.wanted and avc.is_disposable(data, prefix)):
            yield data, pts, is_key
