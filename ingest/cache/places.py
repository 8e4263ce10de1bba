"""Where the parts of the cache lie, and how large each may be."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from ingest.config import LoaderConfig

# The number in a name changes with the layout of what is kept there.
FRAMES, REMOTE_FILES, TABLE_SUFFIX = "ingest-frames-1", "ingest-remote-1", ".ingest"
FREE_DISK_SHARE = 0.25  # For frames, unless loader.frame_cache_gb is set.
_REMOTE_SHARE = 0.75  # Of loader.cache_dir_gb. The rest is left for tables, which matter more.


def cache_folder(setting: str | None) -> Path:
    """The folder on this node that `loader.cache_dir` stands for."""
    return Path(setting or Path(tempfile.gettempdir(), f"ingest-{os.getuid()}")).expanduser()


def frames_limit(loader: LoaderConfig, capacity: int) -> int:
    """`capacity` is what the disk would have free without the frames."""
    if loader.frame_cache_gb is None:
        return int(FREE_DISK_SHARE * capacity)
    return int(loader.frame_cache_gb * 2**30)


def remote_files_limit(loader: LoaderConfig) -> int:
    """Remote files and tables together stay within `loader.cache_dir_gb`."""
    whole = int(loader.cache_dir_gb * 2**30)
    return min(int(_REMOTE_SHARE * whole), whole - table_bytes(cache_folder(loader.cache_dir)))


def table_bytes(folder: Path) -> int:
    total = 0
    for path in folder.glob(f"*{TABLE_SUFFIX}"):
        with suppress(FileNotFoundError):  # Another worker has evicted it.
            total += path.stat().st_size
    return total
