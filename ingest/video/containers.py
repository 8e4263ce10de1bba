"""Indexes a video file in any supported container, which it detects by content, not by name."""

import struct

from ingest.errors import DataError, IngestError
from ingest.storage.files import File
from ingest.storage.read_ahead import ReadAhead
from ingest.video import framing
from ingest.video.demux import demux_track, other_format
from ingest.video.mp4 import read_mp4
from ingest.video.track import Track

_MP4_FIRST_BOXES = b"ftyp", b"moov", b"mdat", b"free", b"skip", b"wide"


def read_track(file: File, max_packets: int | None = None) -> Track:
    """Indexes the first video track of an MP4, MOV, Matroska, WebM or AVI file.

    Only a plain MP4 has an index in one place. The others are read to their end, or up to
    `max_packets`.
    """
    stream = ReadAhead(file)
    head = stream.read_at(0, 12)
    if head.startswith(b"\x1a\x45\xdf\xa3"):
        kind, check_framing = "Matroska", framing.check_matroska
    elif head.startswith(b"RIFF") and head.endswith(b"AVI "):
        kind, check_framing = "AVI", framing.check_avi
    else:
        kind, check_framing = "MP4", framing.check_fragments
    try:
        if kind == "MP4" and (track := read_mp4(stream)):
            return track
        if not max_packets:
            check_framing(stream)
        return demux_track(stream, kind.lower(), max_packets)
    except IngestError:
        raise
    except (struct.error, ValueError, IndexError, KeyError) as error:
        reason = f"it has no {error} box" if isinstance(error, KeyError) else str(error)
    if head[4:8] not in _MP4_FIRST_BOXES and (found := other_format(stream)):
        raise DataError(
            f"{file.label} is {found}, and ingest reads MP4, MOV, Matroska, WebM and AVI. Convert "
            "it, without loss if -c copy is accepted: ffmpeg -i IN -c copy OUT.mp4"
        )
    raise file.damaged(f"{kind} video", reason)
