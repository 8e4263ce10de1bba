"""Bundles the caches through which a process reads files: in memory, and on its node's disk."""

from collections.abc import Callable, Sequence

import pyarrow as pa

from ingest.config import LoaderConfig
from ingest.storage.cache.scans import ScanCache
from ingest.storage.cache.tables import DiskCache, MemoryCache
from ingest.storage.cached_files import RemoteFiles
from ingest.storage.files import File, Store
from ingest.storage.pinned_versions import PinnedVersions
from ingest.video.containers import read_track
from ingest.video.track import Track, Video

_LARGE_VIDEO_BYTES = 32 << 20
# What a mapped table counts as: little memory, but a process may hold only so many mappings.
_MAPPED_BYTES = 64 << 10


class FileCache:
    """Opens files, and caches what is parsed from them. Thread-safe."""

    def __init__(self, loader: LoaderConfig, copied: Sequence[Store] = ()) -> None:
        """Creates the caches. Remote files of the `copied` stores are cached on this node too."""
        self.open = RemoteFiles(loader, copied).open
        self.pin_version = PinnedVersions().pin
        self.memory = MemoryCache(loader.cache_mb << 20)
        self.disk = DiskCache(loader.cache_dir, int(loader.cache_dir_gb * 2**30))
        self.scans = ScanCache(loader)

    def index_video(self, file: File) -> Video:
        """Indexes a video's packets. The index of a large file is built once per node."""
        self.pin_version(file)
        if file.size < _LARGE_VIDEO_BYTES:
            track = read_track(file)
            return Video(file, track, track.nbytes)
        key = f"track|{file.version()}"
        table, nbytes = self.cached_table(key, lambda: read_track(file).to_table())
        return Video(file, Track.from_table(table), nbytes)

    def cached_table(self, key: str, build: Callable[[], pa.Table]) -> tuple[pa.Table, int]:
        """Returns a table, mapped from the disk cache if it fits, and the memory it counts as."""
        if (mapped := self.disk.find(key)) is None:
            table = build()
            if (mapped := self.disk.put(key, table)) is None:
                return table, table.nbytes
        return mapped, _MAPPED_BYTES
