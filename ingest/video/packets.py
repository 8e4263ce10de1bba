"""Decodes a clip's wanted frames, and refuses those that may be damaged."""

import collections
from collections.abc import Iterator
from contextlib import suppress

import cachetools

from ingest.config import limits
from ingest.errors import DataError, SetupError
from ingest.video import bitstream
from ingest.video.clips import Clip
from ingest.video.decoder import Frame, Library, Packet, PacketDecoder, damage_checker
from ingest.video.track import Codec

# NVDEC reads these. For others, torchcodec would decode on the CPU and convert twice.
_GPU_FORMATS = "yuv420p", "yuvj420p", "yuv420p10le"


class ClipDecoder:
    """Decodes clips, with an LRU cache of decoders by codec setup. Not thread-safe.

    Resetting a decoder does not clear the parameter sets and the colour settings that packets
    brought. So a decoder is reused only for clips that bring the very same ones.
    """

    def __init__(self, library: Library, device: str) -> None:
        self._library, self._device = library, device
        self._decoders = cachetools.LRUCache[tuple[Codec, bytes], PacketDecoder](32)
        checker = damage_checker(library)
        self._checker = ClipDecoder(checker, "cpu") if checker else None

    def frames(self, clip: Clip) -> Iterator[Frame]:
        """Yields a frame for each pts in `clip.wanted`.

        They are valid only if the iteration ends without an error: a B-frame comes out before the
        later frame that it refers to, and so before that one's damage is known.
        """
        if self._checker:
            with suppress(SetupError):  # It may lack a codec that the chosen library has.
                collections.deque(self._checker.frames(clip), maxlen=0)
        first, *later = (bitstream.find_setup(data, clip.codec) for data, _, _ in clip.packets)
        key = clip.codec, first
        decoder = self._decoders.pop(key, None) or self._new_decoder(clip)
        packets = list(_needed_packets(clip))
        # A decoder may drop a damaged frame without an error, and decode the next ones without it.
        # But it also drops intact frames at the start of an open GOP.
        start = min(clip.wanted) if clip.starts_on_open_gop else packets[0][1]
        missing = set(clip.wanted)
        if clip.codec.name != "vp8":  # Its hidden frames have separate packets.
            missing |= {pts for _, pts, _ in packets if pts >= start}
        try:
            for frame in decoder.decode(packets):
                if frame.pts in missing:
                    missing.remove(frame.pts)
                    if frame.pts in clip.wanted:
                        yield frame
        except RuntimeError as error:
            raise _damaged(clip, f"it does not decode ({error})") from None
        if missing:
            raise _damaged(clip, f"no frame came of the packet with pts {min(missing)}")
        if all(setup in first for setup in later):
            self._decoders[key] = decoder

    def _new_decoder(self, clip: Clip) -> PacketDecoder:
        """Opens a decoder on the device if that can decode the clip, and otherwise on the CPU."""
        on_cpu = self._open_on("cpu", clip)
        if self._device == "cpu":
            return on_cpu
        # H.264's header does not give the pixel format. Without one, torchcodec silently decodes
        # on the CPU. So it is taken from the first frame.
        with suppress(RuntimeError):  # Decoding the clip will hit the error again, and report it.
            first = next(on_cpu.decode(clip.packets), None)
            if first is not None and first.pixel_format in _GPU_FORMATS:
                return self._open_on(self._device, clip, first.pixel_format)
        return on_cpu

    def _open_on(self, device: str, clip: Clip, pixel_format: str | None = None) -> PacketDecoder:
        library = self._library
        try:
            decoder = library.Decoder(clip.codec, device, pixel_format)
        except library.OPEN_ERRORS as error:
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
    """Yields all but the H.264 B-frames that nobody wants and no other frame refers to."""
    is_h264, prefix = clip.codec.name == "h264", clip.codec.nal_length_size
    latest = clip.packets[0][1]
    for data, pts, is_key in clip.packets:
        may_skip = is_h264 and pts < latest and pts not in clip.wanted
        if not (may_skip and bitstream.is_disposable(data, prefix)):
            yield data, pts, is_key
        latest = max(latest, pts)


def _damaged(clip: Clip, reason: str) -> DataError:
    start_s = clip.packets[0][1] / clip.timescale
    stop_s = max(pts for _, pts, _ in clip.packets) / clip.timescale
    return DataError(
        f"{clip.label} is damaged between {start_s:.3f} and {stop_s:.3f} s: {reason}. Restore it."
    )
