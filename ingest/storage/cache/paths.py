"""Decides where the parts of the cache lie, and how large each may be."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import platformdirs

from ingest.config import LoaderConfig
from ingest.storage.cache.disks import why_not_local

# The number in a name changes with the format of the entries.
FRAMES, REMOTE_FILES, TABLE_SUFFIX = "ingest-frames-1", "ingest-remote-1", ".ingest"
SCANS = "ingest-scans-1"
FREE_DISK_SHARE = 0.25  # For frames, unless loader.frame_cache_gb is set.
_REMOTE_FRACTION = 0.75  # Of loader.cache_dir_gb. The rest is left for tables, which matter more.
_SCANS_FRACTION = 0.25  # Of loader.cache_dir_gb, and in addition to it.
NO_FOLDER = Path(os.devnull)  # Nothing can be read or written below it.


def cache_folder(setting: str | None) -> Path:
    """Returns the folder for `loader.cache_dir`, or NO_FOLDER if the default is unusable."""
    if setting:
        return Path(setting).expanduser()
    return NO_FOLDER if why_default_unusable() else platformdirs.user_cache_path("ingest")


def why_default_unusable() -> str | None:
    """Creates the default folder and returns None, or returns why it cannot be used."""
    folder = platformdirs.user_cache_path("ingest")
    try:
        reason = why_not_local(folder) or _make_private(folder)
    except OSError as error:
        reason = error.strerror or str(error)
    return reason and f"{folder} cannot be used ({reason})"


def why_unusable(folder: Path, problem: str) -> str:
    """Returns a clause on why a result of `cache_folder` failed with the OS error `problem`."""
    of_default = folder == NO_FOLDER and why_default_unusable()
    return of_default or f"{folder} cannot be used ({problem})"


def _make_private(folder: Path) -> str | None:
    """Restricts the folder to this user, or returns why it cannot be trusted.

    Anyone who can write there could plant frames, since a checksum is no secret.
    """
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.geteuid():
        return "it is another user's"
    if status.st_mode & 0o022:
        return "other users may write to it"
    if status.st_mode & 0o077:
        folder.chmod(0o700)
    return None


def frames_limit(loader: LoaderConfig, capacity: int) -> int:
    """Returns the frame cache's limit in bytes. `capacity` is the free disk without that cache."""
    if loader.frame_cache_gb is None:
        return int(FREE_DISK_SHARE * capacity)
    return int(loader.frame_cache_gb * 2**30)


def remote_files_limit(loader: LoaderConfig) -> int:
    """Returns the bytes for remote files, which share `loader.cache_dir_gb` with the tables."""
    whole = int(loader.cache_dir_gb * 2**30)
    return min(int(_REMOTE_FRACTION * whole), whole - table_bytes(cache_folder(loader.cache_dir)))


def scans_limit(loader: LoaderConfig) -> int:
    """Returns the bytes for the indexes of raw recordings."""
    return int(_SCANS_FRACTION * loader.cache_dir_gb * 2**30)


def table_bytes(folder: Path) -> int:
    """Returns the total size of the cached tables."""
    return sum(size for _, size, _ in cached_tables(folder))


def cached_tables(folder: Path) -> Iterator[tuple[float, int, Path]]:
    """Yields the time of last use, the size and the path of each cached table."""
    for path in folder.glob(f"*{TABLE_SUFFIX}"):
        with suppress(FileNotFoundError):  # Another worker has evicted it.
            status = path.stat()
            yield status.st_mtime, status.st_size, path
