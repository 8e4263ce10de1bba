"""The files of a replay buffer in a zip file, which is never extracted.

UMI has a member for each frame, and `zipfile` takes about 500 bytes of memory for each. So the
directory is parsed once for a node, into arrays that its workers map.
"""

import posixpath
import struct
import zipfile
import zlib
from collections import defaultdict
from functools import partial

import numpy as np
import xxhash

from ingest.datasets.chunked.array import Piece
from ingest.datasets.chunked.codecs import Buffer, decompress
from ingest.datasets.recordings.scans import Scan
from ingest.datasets.recordings.seekable_file import SeekableFile
from ingest.datasets.zarr.members import CHUNK_NAME, METADATA_FILES, Inventory, Members
from ingest.errors import DataError, IngestError
from ingest.storage.files import File

_HEADER = struct.Struct("<4s22xHH")  # A member's signature, and the lengths of two more fields.
_MAX_HEADER_BYTES = _HEADER.size + 2 * 0xFFFF
_ENDS = "meta/episode_ends"


def scan_archive(file: File) -> Scan:
    """Indexes the members of the buffer, which may lie in a folder of the zip file."""
    try:
        with zipfile.ZipFile(SeekableFile(file)) as archive:
            listed = archive.infolist()
    except IngestError:
        raise
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError, struct.error) as error:
        raise file.damaged("a zip file", error) from None
    suffixes = tuple(f"/{_ENDS}/{name}" for name in METADATA_FILES)
    tops = {m.filename.rpartition(_ENDS)[0] for m in listed if f"/{m.filename}".endswith(suffixes)}
    if len(tops) > 1:
        raise DataError(f"{file.label} holds {len(tops)} replay buffers. Zip each by itself.")
    top = min(tops, default="")
    # A chunk that was written twice is listed twice, and the later one counts.
    members = {
        name: member
        for member in listed
        if member.filename.startswith(top) and not member.is_dir()
        if ".." not in (name := member.filename[len(top) :]).split("/")
    }
    methods = zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED
    if any(m.flag_bits & 1 or m.compress_type not in methods for m in members.values()):
        raise DataError(
            f"{file.label} is encrypted, or packed by a method other than deflate. Unzip it."
        )
    nodes = {posixpath.dirname(n) for n in members if posixpath.basename(n) in METADATA_FILES}
    indices = defaultdict[str, list[int]](list)
    for name in members:
        folder = name
        while (folder := folder.rpartition("/")[0]) and folder not in nodes:
            pass
        if chunk := CHUNK_NAME.fullmatch(name, len(folder) + 1):
            indices[folder].append(int(chunk[1]))
    fields = [(m.header_offset, m.compress_size, m.CRC, m.compress_type) for m in members.values()]
    if any(not (0 <= offset <= offset + size < file.size) for offset, size, *_ in fields):
        raise file.damaged("a zip file", "a member lies outside it")
    table = np.array(fields, np.int64).reshape(-1, 4)
    starts = np.unique([*(min(m.header_offset, file.size) for m in listed), file.size])
    gaps = starts[starts.searchsorted(table[:, 0], "right")] - table[:, 0]
    spans = np.minimum(gaps, table[:, 1] + _MAX_HEADER_BYTES)  # Each with its header.
    hashes = np.array([_hash(name) for name in members], np.uint64)
    order = np.argsort(hashes)
    arrays = {"hashes": hashes[order], "members": np.column_stack([table, spans])[order]}
    arrays |= {f"/{folder}": np.sort(some) for folder, some in indices.items()}
    return Scan({"top": top, "nodes": sorted(nodes)}, arrays)


class Archive(Members):
    """A buffer in a zip file. A member costs one read, and its checksum is verified."""

    is_wrapped = True

    def __init__(self, file: File, scan: Scan) -> None:
        self._file, self._scan = file, scan

    def label(self, name: str) -> str:
        return f"{self._scan.summary['top'] + name!r} in {self._file.label}"

    def locate(self, name: str, newest_ns: int = 0) -> Piece | None:
        if (member := self._member(name)) is None:
            return None
        offset, size, checksum, method, span = member
        return Piece(self._file, offset, span, (partial(_unzip, size, checksum, method),))

    def unwrapped(self, piece: Piece, name: str) -> Piece:
        member = self._member(name)
        assert member
        offset, size, _, method, _ = member
        if method != zipfile.ZIP_STORED:
            raise DataError(
                f"{self.label(name)} is a shard, and the zip file compresses it. Unzip the buffer, "
                "or zip it with `zip -0`."
            )
        try:
            return Piece(self._file, offset + _data_start(self._file.read(offset, 64)), size)
        except (ValueError, struct.error) as error:
            if isinstance(error, IngestError):
                raise
            raise self._file.damaged("a zip file", error) from None

    def names_below(self, group: str) -> list[str]:
        nodes = self._scan.summary["nodes"]
        below = (node[len(group) + 1 :] for node in nodes if node.startswith(f"{group}/"))
        return sorted({name.partition("/")[0] for name in below})

    def inventory(self, array: str) -> Inventory:
        indices = self._scan.arrays.get(f"/{array}", np.zeros(0, np.int64))
        return Inventory(self._file.version(), indices)

    def _member(self, name: str) -> list[int] | None:
        hashes, wanted = self._scan.arrays["hashes"], np.uint64(_hash(name))
        if (at := hashes.searchsorted(wanted)) == len(hashes) or hashes[at] != wanted:
            return None
        member: list[int] = self._scan.arrays["members"][at].tolist()
        return member


def _hash(name: str) -> int:
    return xxhash.xxh3_64_intdigest(name.encode())


def _data_start(member: Buffer) -> int:
    signature, name_bytes, extra_bytes = _HEADER.unpack_from(member)
    if signature != b"PK\x03\x04":
        raise ValueError("a member's header is missing")
    return int(_HEADER.size + name_bytes + extra_bytes)


def _unzip(size: int, checksum: int, method: int, member: Buffer, room: int) -> Buffer:
    data = member[_data_start(member) :][:size]
    if method == zipfile.ZIP_DEFLATED:  # A codec may have made a small chunk larger.
        data = decompress("raw_deflate", data, 2 * room + 4096)
    if zlib.crc32(data) != checksum:
        raise ValueError("its checksum in the zip file is wrong")
    return data
