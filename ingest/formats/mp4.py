"""An MP4's own index: where each packet lies, when it shows, and which ones are keyframes.

torchcodec learns this by scanning the whole file, which costs as much as the file is long and
cannot be done by byte range. The header (ISO/IEC 14496-12) has it all.
"""

import dataclasses
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from ingest import limits
from ingest.arrays import Ints
from ingest.errors import DataError, IngestError
from ingest.formats.storage import File

_PEEK = 32 << 10
_IDENTITY = struct.pack(">9i", 1 << 16, 0, 0, 0, 1 << 16, 0, 0, 0, 1 << 30)


@dataclass(frozen=True)
class Codec:
    """What a decoder needs. Equal for all files that were encoded alike."""

    header: bytes  # An MP4 with this track's description and no packets.
    reorder_depth: int


@dataclass(frozen=True)
class Track:
    """A video track. Packets count in decoding order, frames in the order they are shown."""

    codec: Codec
    timescale: int  # Ticks per second.
    packet_pts: Ints
    packet_offset: Ints
    packet_size: Ints
    packet_entry: Ints  # The keyframe packet from which decoding reaches this one.
    frame_packet: Ints
    frame_pts: Ints

    def to_table(self) -> pa.Table:
        hidden = len(self.packet_pts) - len(self.frame_pts)
        columns = {name: getattr(self, name) for name in _PACKET_COLUMNS}
        columns |= {name: np.pad(getattr(self, name), (hidden, 0)) for name in _FRAME_COLUMNS}
        numbers = struct.pack(">3q", self.timescale, self.codec.reorder_depth, hidden)
        return pa.table(columns, metadata={b"track": (numbers + self.codec.header).hex()})

    @classmethod
    def from_table(cls, table: pa.Table) -> "Track":
        packed = bytes.fromhex(table.schema.metadata[b"track"].decode())
        timescale, depth, hidden = struct.unpack_from(">3q", packed)
        columns = {name: table[name].to_numpy() for name in _PACKET_COLUMNS}
        columns |= {name: table[name].to_numpy()[hidden:] for name in _FRAME_COLUMNS}
        return cls(Codec(packed[24:], depth), timescale, **columns)

    @property
    def nbytes(self) -> int:
        return 48 * len(self.packet_pts) + len(self.codec.header)

    def with_hidden_end(self) -> "Track":
        """The track as if its edit list went on to the last packet."""
        by_time = np.argsort(self.packet_pts, kind="stable")
        shown = by_time[self.packet_pts[by_time] >= self.frame_pts[0]]
        return dataclasses.replace(self, frame_packet=shown, frame_pts=self.packet_pts[shown])

    @cached_property
    def hides_its_end(self) -> bool:
        return bool(self.packet_pts.max() > self.frame_pts[-1])

    @cached_property
    def frame_step_s(self) -> float:
        """The usual time between frames, or 0 if there is only one."""
        steps = np.diff(self.frame_pts[:1001])
        return float(np.median(steps)) / self.timescale if len(steps) else 0.0

    @cached_property
    def gop(self) -> int:
        """Frames from one keyframe to the next, in the GOP that a typical frame is in."""
        sizes: Ints = np.unique(self.packet_entry, return_counts=True)[1]
        return int(np.median(np.repeat(sizes, sizes)))


_PACKET_COLUMNS = ("packet_pts", "packet_offset", "packet_size", "packet_entry")
_FRAME_COLUMNS = ("frame_packet", "frame_pts")


def read_track(file: File) -> Track:
    """The first video track of an MP4 or MOV file."""
    try:
        return _parse(_read_moov(file), file)
    except IngestError:
        raise
    except (struct.error, ValueError, IndexError, KeyError) as error:
        reason = f"it has no {error} box" if isinstance(error, KeyError) else error
        raise file.damaged("MP4 video", reason) from None


def _needs_remux(file: File, what: str) -> DataError:
    return DataError(
        f"{file.label} {what}, so it has no index of its frames. Repack it without loss: "
        "ffmpeg -i IN -c copy OUT.mp4"
    )


def _boxes(read: Callable[[int, int], bytes], end: int) -> Iterator[tuple[str, int, int]]:
    """Each box's name, and the start and end of its content."""
    at = 0
    while at + 8 <= end:
        size, name = struct.unpack(">I4s", read(at, 8))
        start = at + 8
        if size == 1:
            (size,), start = struct.unpack(">Q", read(start, 8)), start + 8
        size = size or end - at
        if size < 8 or at + size > end:
            raise ValueError(f"a box at byte {at:,} claims {size:,} bytes of {end:,}")
        yield name.decode("latin-1"), start, at + size
        at += size


def _read_moov(file: File) -> bytes:
    held_at, held = 0, file.read(0, _PEEK)
    if held.startswith((b"\x1a\x45\xdf\xa3", b"RIFF")):
        raise _needs_remux(file, "is Matroska, WebM or AVI, not MP4")

    def read(at: int, count: int) -> bytes:
        nonlocal held_at, held
        if not held_at <= at <= held_at + len(held) - count:
            held_at, held = at, file.read(at, max(count, _PEEK))
        return held[at - held_at : at - held_at + count]

    for name, start, end in _boxes(read, file.size):
        if name == "moov":
            if end - start > limits.VIDEO_INDEX_BYTES:
                raise ValueError(f"its index is over the limit of {limits.VIDEO_INDEX_BYTES:,} B")
            return read(start, end - start)
    raise ValueError("it has no index, as when a recording is cut short")


def _children(box: bytes) -> list[tuple[str, bytes]]:
    found = _boxes(lambda at, count: box[at : at + count], len(box))
    return [(name, box[start:end]) for name, start, end in found]


def _rows(box: bytes, kind: str, width: int = 1) -> Ints:
    (count,) = struct.unpack_from(">I", box, 4)
    return np.frombuffer(box, kind, count * width, 8).astype(np.int64).reshape(count, width)


def _timescale(box: bytes) -> int:
    (timescale,) = struct.unpack_from(">I", box, 20 if box[0] else 12)
    if not timescale:
        raise ValueError("its time scale is 0")
    return int(timescale)


def _parse(moov: bytes, file: File) -> Track:
    movie = _children(moov)
    if "mvex" in dict(movie):
        raise _needs_remux(file, "is a fragmented MP4")
    for trak in (dict(_children(content)) for name, content in movie if name == "trak"):
        media = dict(_children(trak["mdia"]))
        if media["hdlr"][8:12] == b"vide":
            break
    else:
        raise ValueError("it has no video track")
    tables = dict(_children(dict(_children(media["minf"]))["stbl"]))
    if struct.unpack_from(">I", tables["stsd"], 4) != (1,):
        raise DataError(f"{file.label} changes codec settings midway. Encode it again as one.")
    timescale = _timescale(media["mdhd"])
    offset, size = _locate_packets(tables)
    if (end := int((offset + size).max())) > file.size:
        raise ValueError(f"its frames reach byte {end:,}, but it ends at {file.size:,}")

    pts = np.cumsum(durations := _expand(tables["stts"], len(size))) - durations
    if "ctts" in tables:
        pts += _expand(tables["ctts"], len(size))
    first_shown, shown_s, delay_s = _edit(trak, _timescale(dict(movie)["mvhd"]), file)
    by_time = np.argsort(pts, kind="stable")
    if (np.diff(pts[by_time]) == 0).any():
        raise ValueError("two of its frames have the same time")
    shown = by_time if first_shown is None else by_time[pts[by_time] >= first_shown]
    if shown_s:
        shown = shown[pts[shown] < (first_shown or 0) + round(shown_s * timescale)]
    if not len(shown):
        raise ValueError("it shows no frames")
    pts += round(delay_s * timescale) - (first_shown or 0)
    depth = int((by_time - np.arange(len(pts))).max())
    codec = Codec(_header(trak["tkhd"], timescale, tables["stsd"]), depth)
    return Track(codec, timescale, pts, offset, size, _entries(tables, pts), shown, pts[shown])


def _expand(box: bytes, packets: int) -> Ints:
    """A run-length table as one value per packet."""
    counts, values = _rows(box, ">i4", 2).T
    if counts.sum() != packets:
        raise ValueError(f"it times {counts.sum():,} frames, but holds {packets:,}")
    return np.repeat(values, counts)


def _locate_packets(tables: dict[str, bytes]) -> tuple[Ints, Ints]:
    same_size, count = struct.unpack_from(">II", tables["stsz"], 4)
    if not 0 < count <= limits.FILE_FRAMES:
        raise ValueError(f"it has {count:,} frames; the limit is 1 to {limits.FILE_FRAMES:,}")
    size = np.full(count, same_size) if same_size else _rows(tables["stsz"][4:], ">u4")[:, 0]
    chunks = _rows(tables["co64"], ">u8") if "co64" in tables else _rows(tables["stco"], ">u4")
    first_chunk, per_chunk, _ = _rows(tables["stsc"], ">u4", 3).T
    held = per_chunk[np.searchsorted(first_chunk, np.arange(len(chunks)) + 1, "right") - 1]
    if held.sum() != count:
        raise ValueError(f"it places {held.sum():,} frames, but holds {count:,}")
    before = np.cumsum(size) - size
    return before + np.repeat(chunks[:, 0] - before[np.cumsum(held) - held], held), size


def _edit(
    trak: dict[str, bytes], movie_timescale: int, file: File
) -> tuple[int | None, float, float]:
    """From the edit list: the first tick that is shown, for how many seconds, and after how many.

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


def _entries(tables: dict[str, bytes], pts: Ints) -> Ints:
    packets = np.arange(len(pts))
    keys = np.union1d(_rows(tables["stss"], ">u4") - 1, [0]) if "stss" in tables else packets
    gop = np.searchsorted(keys, packets, "right") - 1
    # In an open GOP, frames that show before their keyframe refer to the GOP before.
    gop -= pts < pts[keys[gop]]
    return keys[np.maximum(gop, 0)]


def _header(tkhd: bytes, timescale: int, description: bytes) -> bytes:
    """An empty MP4 from which FFmpeg reads the codec, its setup, colours and rotation."""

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
