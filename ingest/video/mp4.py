"""Parses an MP4's index: where each packet lies, when it is shown, and which are keyframes.

torchcodec learns this by scanning the whole file, which costs as much as the file is long and
cannot be done by byte range. The header (ISO/IEC 14496-12) has it all.
"""

import struct

import numpy as np

from ingest.arrays import Ints
from ingest.config import limits
from ingest.errors import DataError
from ingest.storage.files import File
from ingest.storage.read_ahead import ReadAhead
from ingest.video.framing import boxes
from ingest.video.track import Codec, Packets, Track, no_video_track, require_frame_count

_IDENTITY = struct.pack(">9i", 1 << 16, 0, 0, 0, 1 << 16, 0, 0, 0, 1 << 30)
# The box of a sample description that marks each codec.
_CODECS = {
    b"avcC\x01": "h264",
    b"hvcC\x01": "hevc",
    b"av1C": "av1",
    b"vpcC": "vp9",
    b"mp4v": "mpeg4",
}


def read_mp4(stream: ReadAhead) -> Track | None:
    """Indexes the first video track of an MP4 or MOV file. Returns None if it is fragmented."""
    file, movie = stream.file, _children(_read_moov(stream))
    for trak in (dict(_children(content)) for name, content in movie if name == "trak"):
        media = dict(_children(trak["mdia"]))
        if media["hdlr"][8:12] == b"vide":
            break
    else:
        raise no_video_track(file.label)
    tables = dict(_children(dict(_children(media["minf"]))["stbl"]))
    if struct.unpack_from(">I", tables["stsd"], 4) != (1,):
        raise DataError(f"{file.label} changes codec settings midway. Encode it again as one.")
    if "mvex" in dict(movie):
        return None
    packets = _listed_packets(tables, file)
    if (end := int((packets.offset + packets.size).max(initial=0))) > file.size:
        raise ValueError(f"its frames reach byte {end:,}, but it ends at {file.size:,}")

    timescale = _timescale(media["mdhd"])
    first_shown, shown_s, delay_s = _edit(trak, _timescale(dict(movie)["mvhd"]), file)
    start = round(delay_s * timescale)
    packets = packets._replace(pts=packets.pts + start - (first_shown or 0))
    codec = _codec(trak["tkhd"], timescale, tables["stsd"])
    track = Track.from_packets(file.label, codec, timescale, packets)
    is_shown = (track.frame_pts >= start) | (first_shown is None)
    if shown_s:
        is_shown &= track.frame_pts < start + round(shown_s * timescale)
    return track.keep_frames(is_shown, file.label)


def _children(box: bytes) -> list[tuple[str, bytes]]:
    """Returns the name and the content of each box inside a box."""
    found = boxes(lambda at, count: box[at : at + count], len(box))
    return [(name, box[start:end]) for name, start, end in found]


def _read_moov(stream: ReadAhead) -> bytes:
    for name, start, end in boxes(stream.read_at, stream.file.size):
        if name == "moov":
            if end - start > limits.VIDEO_INDEX_BYTES:
                raise DataError(
                    f"{stream.file.label} has an index over the limit of "
                    f"{limits.VIDEO_INDEX_BYTES:,} bytes. Split it into several files."
                )
            return stream.read_at(start, end - start)
    raise ValueError("it has no index, as when a recording is cut short")


def _listed_packets(tables: dict[str, bytes], file: File) -> Packets:
    """Returns the packets from the sample tables, which are the boxes in `stbl`."""
    if "stz2" in tables:
        raise DataError(
            f"{file.label} has a compact table of sample sizes, which ingest does not read. "
            "Repack it without loss: ffmpeg -i IN -c copy OUT.mp4"
        )
    same_size, count = struct.unpack_from(">II", tables["stsz"], 4)
    require_frame_count(file.label, count)
    size = np.full(count, same_size) if same_size else _rows(tables["stsz"][4:], ">u4")[:, 0]
    pts = np.cumsum(durations := _expand(tables["stts"], count)) - durations
    if "ctts" in tables:
        pts += _expand(tables["ctts"], count)
    keyframes = _rows(tables["stss"], ">u4")[:, 0] - 1 if "stss" in tables else np.arange(count)
    return Packets(pts, _offsets(tables, size), size, keyframes)


def _rows(box: bytes, kind: str, width: int = 1) -> Ints:
    """Returns a box's table as [entries, width]. `kind` is its NumPy dtype."""
    (count,) = struct.unpack_from(">I", box, 4)
    return np.frombuffer(box, kind, count * width, 8).astype(np.int64).reshape(count, width)


def _timescale(box: bytes) -> int:
    (timescale,) = struct.unpack_from(">I", box, 20 if box[0] else 12)
    if not timescale:
        raise ValueError("its time scale is 0")
    return int(timescale)


def _expand(box: bytes, packets: int) -> Ints:
    """Expands a run-length table to one value per packet."""
    counts, values = _rows(box, ">i4", 2).T
    if counts.sum() != packets:
        raise ValueError(f"it times {counts.sum():,} frames, but holds {packets:,}")
    return np.repeat(values, counts)


def _offsets(tables: dict[str, bytes], size: Ints) -> Ints:
    """Returns each packet's offset in the file, from the table of chunks."""
    chunks = _rows(tables["co64"], ">u8") if "co64" in tables else _rows(tables["stco"], ">u4")
    first_chunk, per_chunk, _ = _rows(tables["stsc"], ">u4", 3).T
    in_chunk = per_chunk[np.searchsorted(first_chunk, np.arange(len(chunks)) + 1, "right") - 1]
    if in_chunk.sum() != len(size):
        raise ValueError(f"it places {in_chunk.sum():,} frames, but holds {len(size):,}")
    before = np.cumsum(size) - size
    return before + np.repeat(chunks[:, 0] - before[np.cumsum(in_chunk) - in_chunk], in_chunk)


def _edit(
    trak: dict[str, bytes], movie_timescale: int, file: File
) -> tuple[int | None, float, float]:
    """Returns the edit list's first tick that is shown, for how many seconds, and after how many.

    A duration of 0 stands for all that follows.
    """
    box = dict(_children(trak.get("edts", b""))).get("elst")
    if box is None:
        return None, 0.0, 0.0
    edits = list(struct.iter_unpack(">Qqi" if box[0] else ">Iii", box[8:]))
    shown = [(start, duration) for duration, start, _ in edits if start >= 0]
    if len(shown) > 1:
        raise DataError(f"{file.label} is cut together by an edit list. Encode it again as one.")
    start, duration = shown[0] if shown else (None, 0)
    blank = sum(duration for duration, start, _ in edits if start < 0)
    return start, duration / movie_timescale, blank / movie_timescale


def _codec(tkhd: bytes, timescale: int, description: bytes) -> Codec:
    header = _header(tkhd, timescale, description)
    for mark, name in _CODECS.items():
        if (at := description.find(mark)) >= 0:
            end = at - 4 + int.from_bytes(description[at - 4 : at], "big")
            extradata = description[at + 4 : end] if name in ("h264", "hevc") else b""
            return Codec(name, extradata, header=header)
    return Codec("", b"", header=header)


def _header(tkhd: bytes, timescale: int, description: bytes) -> bytes:
    """Builds an empty MP4 from which FFmpeg reads the codec, its setup, colours and rotation."""

    def box(name: bytes, *content: bytes) -> bytes:
        return struct.pack(">I4s", 8 + sum(map(len, content)), name) + b"".join(content)

    # The bit rate differs from file to file, and would keep them from sharing a decoder.
    if (at := description.find(b"\0\0\0\x14btrt")) >= 0:
        description = description[: at + 8] + bytes(12) + description[at + 20 :]
    # An mdhd or mvhd starts with its version, flags and two dates, then a timescale and a duration.
    clock = struct.pack(">12xI4x", timescale)
    media = box(
        b"mdia",
        box(b"mdhd", clock, bytes(4)),
        box(b"hdlr", bytes(8), b"vide", bytes(13)),
        box(b"minf", box(b"stbl", box(b"stsd", description))),
    )
    matrix_and_size = tkhd[-44:]  # The rotation, and then the width and the height.
    enabled_track_1 = struct.pack(">I8xI24x", 3, 1)
    track = box(b"trak", box(b"tkhd", enabled_track_1, matrix_and_size), media)
    movie = box(b"moov", box(b"mvhd", clock, bytes(16), _IDENTITY, bytes(28)), track)
    return box(b"ftyp", b"isom", bytes(4)) + movie + box(b"mdat")
