"""Indexes a fragmented MP4, Matroska, WebM or AVI file with FFmpeg's demuxer, through PyAV."""

import itertools
from array import array
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from ingest.config import limits
from ingest.errors import DataError, SetupError
from ingest.storage.read_ahead import ReadAhead
from ingest.video.track import (
    Codec,
    CodecParameters,
    Packets,
    Track,
    no_video_track,
    require_frame_count,
)

_FIRST_PACKETS = 300  # One of this many gives a frame, even if the first GOP is damaged.
_HEADER_BYTES = 16  # A packet's position may be that of its block's or chunk's header.
_VP8_SHOW_FRAME = 0x10  # Without this bit, a packet is only a reference for later ones.
# Only formats that are whole in one file. A playlist would make FFmpeg open other files and URLs.
_OTHER_FORMATS = "mpegts,mpeg,flv,ivf,ogg,asf,nut,mxf,gif,apng,yuv4mpegpipe,h264,hevc,obu"


def demux_track(stream: ReadAhead, container: str, max_packets: int | None) -> Track:
    """Indexes the first video track, up to `max_packets`. Raises `ValueError` for damage."""
    label, rows, shown, hidden = stream.file.label, array("q"), list[int](), list[int]()
    with _opened(stream, container) as video:
        codec = _codec(video)
        # AVI stores no presentation times: its nth chunk stands for the nth tick. So where frames
        # may be reordered, only a decoder can tell which packet shows when.
        is_avi, context = container == "avi", video.codec_context
        must_decode = is_avi and (context.has_b_frames or codec.name in ("h264", "hevc"))
    with _opened(stream, container) as video:
        tick_s, context = video.time_base, video.codec_context
        context.options = {"skip_loop_filter": "all", "skip_idct": "all"}  # No pixel is needed.
        packets = itertools.islice(_packets(video), max_packets or limits.FILE_FRAMES + 1)
        for number, packet in enumerate(packets):
            tick = packet.dts if is_avi else packet.pts
            if packet.is_corrupt or tick is None:
                raise ValueError(f"its packet {number:,} is cut short, or has no time")
            rows.extend((tick, _offset(stream, packet), packet.size, packet.is_keyframe))
            if codec.name == "vp8" and not memoryview(packet)[0] & _VP8_SHOW_FRAME:
                hidden.append(number)
            if must_decode:
                packet.pts = number
                shown += [frame.pts for frame in _decoded(context, packet)]
        if must_decode:
            shown += [frame.pts for frame in _decoded(context, None)]
    ticks, offsets, sizes, keys = np.array(rows, np.int64).reshape(-1, 4).T.copy()
    require_frame_count(label, len(ticks))
    pts = ticks * tick_s.numerator
    if shown != sorted(shown):
        if sorted(shown) != list(range(len(pts))):
            raise ValueError(f"only {len(set(shown)):,} of its {len(pts):,} frames decode")
        pts[shown] = pts.copy()
    timescale = tick_s.denominator
    if hidden:  # They share their neighbours' times, and a pts must name one packet.
        pts, timescale = 2 * pts, 2 * timescale
        pts[hidden] = pts[np.subtract(hidden, 1).clip(0)] + 1
    listed = Packets(pts, offsets, sizes, np.flatnonzero(keys))
    track = Track.from_packets(label, codec, timescale, listed)
    is_shown = ~np.isin(track.frame_packet, hidden)
    if container == "mp4":  # An edit list gives negative times to the frames before its start.
        is_shown &= track.frame_pts >= 0
    return track.keep_frames(is_shown, label)


def other_format(stream: ReadAhead) -> str | None:
    """Returns the name of an unsupported format, if the file is a video in it that decodes."""
    with suppress(ValueError, DataError, SetupError), _opened(stream, _OTHER_FORMATS) as video:
        if _first_frame(video) is not None:
            return str(video.container.format.long_name)
    return None


@contextmanager
def _opened(stream: ReadAhead, formats: str) -> Iterator[Any]:
    """Opens the first video stream of a file in one of `formats`. Its errors are `ValueError`s."""
    import av  # Imported late, since plain MP4 files are indexed without FFmpeg.

    stream.seek(0)
    allowed = {"format_whitelist": formats}
    try:
        with av.open(stream, "r", container_options=allowed, metadata_errors="ignore") as container:
            if not container.streams.video:
                raise no_video_track(stream.file.label)
            video = container.streams.video[0]
            if video.codec_context is None:
                raise SetupError(
                    f"Cannot decode {stream.file.label}: PyAV has no decoder for its codec. "
                    "Install PyAV's own wheel with `pip install av`, or encode the video as H.264."
                )
            video.codec_context.thread_count = 1
            yield video
    except av.FFmpegError as error:
        raise ValueError(error.strerror) from None


def _packets(video: Any) -> Iterator[Any]:
    return (packet for packet in video.container.demux(video) if packet.size)


def _decoded(context: Any, packet: Any) -> list[Any]:
    """Returns the frames that a packet releases. Damage is reported when a frame is wanted."""
    import av

    try:
        return list(context.decode(packet))
    except av.FFmpegError:
        return []


def _first_frame(video: Any) -> Any:
    packets = itertools.chain(itertools.islice(_packets(video), _FIRST_PACKETS), [None])
    return next((f for packet in packets for f in _decoded(video.codec_context, packet)), None)


def _codec(video: Any) -> Codec:
    """Returns the codec's parameters. This consumes the stream's first packets."""
    context = video.codec_context
    parameters = CodecParameters(
        width=context.width,
        height=context.height,
        codec_tag=int.from_bytes(context.codec_tag.encode(), "little"),
        pixel_format=context.pix_fmt,
        bits_per_coded_sample=context.bits_per_coded_sample,
        colorspace=int(context.colorspace),
        color_range=int(context.color_range),
        rotation=0.0,
    )
    name, extradata = context.codec.canonical_name, context.extradata or b""
    if (frame := _first_frame(video)) is not None:  # PyAV gives the rotation only with a frame.
        parameters = parameters._replace(rotation=float(frame.rotation))
    return Codec(name, extradata, parameters=parameters)


def _offset(stream: ReadAhead, packet: Any) -> int:
    """Returns where a packet's data starts in the file."""
    at = packet.pos
    found = -1 if at is None else stream.read_at(at, packet.size + _HEADER_BYTES).find(packet)
    if found < 0:
        raise DataError(
            f"{stream.file.label} stores its packets laced, compressed or shortened, so they "
            "cannot be read by byte range. Repack it without loss: ffmpeg -i IN -c copy OUT.mov"
        )
    return int(at + found)
