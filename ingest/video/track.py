"""The index of a video track, whatever its container: packet positions, times and keyframes."""

import dataclasses
import json
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ingest.arrays import Ints
from ingest.config import limits
from ingest.errors import DataError
from ingest.storage.files import File

_PACKET_COLUMNS = ("packet_pts", "packet_offset", "packet_size", "packet_entry")
_FRAME_COLUMNS = ("frame_packet", "frame_pts")


class CodecParameters(NamedTuple):
    """What the demuxer tells the decoder. The names and numbers are FFmpeg's."""

    width: int
    height: int
    codec_tag: int
    pixel_format: str | None
    bits_per_coded_sample: int
    colorspace: int
    color_range: int
    rotation: float  # Degrees anticlockwise.


@dataclass(frozen=True)
class Codec:
    """What a decoder needs: `header` or `parameters`. Equal for all files encoded alike."""

    name: str  # FFmpeg's. For an MP4 it is empty, unless ingest treats that codec specially.
    extradata: bytes
    reorder_depth: int = 0
    header: bytes = b""  # An MP4 with this track's description and no packets.
    parameters: CodecParameters | None = None

    @cached_property
    def nal_length_size(self) -> int:
        """The bytes of the length before each H.264 or HEVC NAL unit; 0 if they use start codes."""
        at = 4 if self.name == "h264" else 21
        has_lengths = self.extradata.startswith(b"\1") and len(self.extradata) > at
        return (self.extradata[at] & 3) + 1 if has_lengths else 0

    def to_json(self) -> str:
        fields = self.name, self.extradata.hex(), self.reorder_depth, self.header.hex()
        return json.dumps([*fields, self.parameters])

    @classmethod
    def from_json(cls, text: bytes) -> "Codec":
        name, extradata, depth, header, listed = json.loads(text)
        parameters = CodecParameters(*listed) if listed else None
        return cls(name, bytes.fromhex(extradata), depth, bytes.fromhex(header), parameters)


class Packets(NamedTuple):
    """A track's packets in decoding order, as its container lists them."""

    pts: Ints
    offset: Ints
    size: Ints
    keyframes: Ints  # The numbers of those packets that are keyframes.


@dataclass(frozen=True)
class Track:
    """A video track. Packets are numbered in decoding order, and frames in presentation order."""

    codec: Codec
    timescale: int  # Ticks per second.
    packet_pts: Ints
    packet_offset: Ints
    packet_size: Ints
    packet_entry: Ints  # The keyframe packet from which decoding reaches this one.
    frame_packet: Ints  # The packet of each frame that is shown.
    frame_pts: Ints

    @classmethod
    def from_packets(cls, label: str, codec: Codec, timescale: int, packets: Packets) -> "Track":
        """Builds a track that shows all its packets. `label` names the file in errors."""
        pts, offset, size, _ = packets
        require_frame_count(label, len(pts))
        by_time = np.argsort(pts, kind="stable")
        if len(repeated := np.flatnonzero(np.diff(pts[by_time]) == 0)):
            raise DataError(
                f"{label} has two frames at {pts[by_time[repeated[0]]] / timescale:.4f} s. Encode "
                "it again at a constant rate: ffmpeg -i IN -vf setpts=N/FPS/TB -r FPS OUT.mp4"
            )
        depth = int((by_time - np.arange(len(pts))).max())
        codec = dataclasses.replace(codec, reorder_depth=depth)
        return cls(codec, timescale, pts, offset, size, _entries(packets), by_time, pts[by_time])

    def to_table(self) -> pa.Table:
        """Returns the index as a table for the disk cache, with a row for each packet."""
        hidden = len(self.packet_pts) - len(self.frame_pts)
        columns = {name: getattr(self, name) for name in _PACKET_COLUMNS}
        columns |= {name: np.pad(getattr(self, name), (hidden, 0)) for name in _FRAME_COLUMNS}
        numbers = {"timescale": str(self.timescale), "hidden": str(hidden)}
        return pa.table(columns, metadata={"codec": self.codec.to_json(), **numbers})

    @classmethod
    def from_table(cls, table: pa.Table) -> "Track":
        metadata = table.schema.metadata
        hidden = int(metadata[b"hidden"])
        columns = {name: table[name].to_numpy() for name in _PACKET_COLUMNS}
        columns |= {name: table[name].to_numpy()[hidden:] for name in _FRAME_COLUMNS}
        return cls(Codec.from_json(metadata[b"codec"]), int(metadata[b"timescale"]), **columns)

    @property
    def nbytes(self) -> int:
        return 48 * len(self.packet_pts) + len(self.codec.header) + len(self.codec.extradata)

    def keep_frames(self, is_shown: NDArray[np.bool_], label: str) -> "Track":
        """Returns the track with only those frames that an edit list shows."""
        if not is_shown.any():
            raise DataError(
                f"{label} has an edit list that hides all its frames. Repack it without one: "
                "ffmpeg -ignore_editlist 1 -i IN -c copy OUT.mp4"
            )
        packets, pts = self.frame_packet[is_shown], self.frame_pts[is_shown]
        return dataclasses.replace(self, frame_packet=packets, frame_pts=pts)

    @cached_property
    def hides_its_end(self) -> bool:
        """Whether an edit list hides frames after the last one that is shown."""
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


@dataclass(frozen=True)
class Video:
    """An indexed file. `nbytes` is the memory that its index counts as, in a `MemoryCache`."""

    file: File
    track: Track
    nbytes: int

    def with_hidden_end(self) -> "Video":
        """Returns the video as if its edit list went on to the last packet."""
        pts = self.track.packet_pts
        by_time = np.argsort(pts, kind="stable")
        shown = by_time[pts[by_time] >= self.track.frame_pts[0]]
        track = dataclasses.replace(self.track, frame_packet=shown, frame_pts=pts[shown])
        return Video(self.file, track, track.nbytes)


def require_frame_count(label: str, count: int) -> None:
    """Refuses a video with no frames, or with more than the limit."""
    if not count:
        raise DataError(f"{label} has no frames. Record it again, or exclude its episodes.")
    if count > limits.FILE_FRAMES:
        raise DataError(
            f"{label} has {count:,} frames or more, over the limit of {limits.FILE_FRAMES:,}. "
            "Split it into several files."
        )


def no_video_track(label: str) -> DataError:
    return DataError(f"{label} has no video track. Correct its path, or restore the file.")


def _entries(packets: Packets) -> Ints:
    """Returns, for each packet, the keyframe packet from which it can be decoded."""
    pts, keys = packets.pts, np.union1d(packets.keyframes, [0]).astype(np.int64)
    gop = np.searchsorted(keys, np.arange(len(pts)), "right") - 1
    # In an open GOP, frames that show before their keyframe refer to the GOP before.
    gop -= pts < pts[keys[gop]]
    return keys[np.maximum(gop, 0)]
