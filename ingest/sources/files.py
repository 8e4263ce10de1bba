"""What a process keeps of the files that it reads: in its memory, and on its node's disk."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pyarrow as pa

from ingest.cache.tables import DiskCache, MemoryCache
from ingest.config import LoaderConfig
from ingest.formats.containers import read_track
from ingest.formats.storage import File, Store
from ingest.formats.track import Track
from ingest.sources.cached_files import RemoteFiles
from ingest.sources.pinned_versions import PinnedVersions

_LARGE_VIDEO_BYTES = 32 << 20
# What a mapped table counts as: little memory, but a process may hold only so many mappings.
_MAPPED_BYTES = 64 << 10


@dataclass(frozen=True)
class Video:
    file: File
    track: Track
    nbytes: int

    def with_hidden_end(self) -> "Video":
        track = self.track.with_hidden_end()
        return Video(self.file, track, track.nbytes)


class Files:
    def __init__(self, loader: LoaderConfig, copied: Sequence[Store] = ()) -> None:
        """What is read of the `copied` folders is kept on this node, if they are remote."""
        self.open = RemoteFiles(loader, copied).open
        self.pinned = PinnedVersions().pinned
        self.memory = MemoryCache(loader.cache_mb << 20)
        self.disk = DiskCache(loader.cache_dir, int(loader.cache_dir_gb * 2**30))

    def indexed(self, file: File) -> Video:
        """A video file with the index of its packets."""
        self.pinned(file)
        if file.size < _LARGE_VIDEO_BYTES:
            track = read_track(file)
            return Video(file, track, track.nbytes)
        key = f"track|{file.version()}"
        table, nbytes = self.unpacked(key, lambda: read_track(file).to_table())
        return Video(file, Track.from_table(table), nbytes)

    def unpacked(self, key: str, unpack: Callable[[], pa.Table]) -> tuple[pa.Table, int]:
        """A large table, mapped from the disk if it can be, and the memory that it counts as."""
        if (mapped := self.disk.find(key)) is None:
            table = unpack()
            if (mapped := self.disk.put(key, table)) is None:
                return table, table.nbytes
        return mapped, _MAPPED_BYTES
