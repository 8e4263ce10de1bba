"""Whole copies of remote folders, for libraries that read only from a disk.

A copy is a group among the remote files, so it is counted, shown, evicted and cleared as they are.
"""

from collections.abc import Sequence
from pathlib import Path

import pyarrow.fs as pafs

from ingest.config import LoaderConfig
from ingest.config.secrets import scrubbed
from ingest.errors import SetupError
from ingest.storage.cache import locks, paths
from ingest.storage.cache.node_cache import LOCK, CacheNamespace, NodeCache

_in_use: list[NodeCache] = []  # While an area lives, no other run evicts its groups.


def cached_copy(
    filesystem: pafs.FileSystem,
    root: str,
    folders: Sequence[str],
    loader: LoaderConfig,
    *,
    label: str,
) -> Path:
    """Copies some folders of a remote dataset into this machine's cache, once for each version.

    Args:
        filesystem: The dataset's file system, as `ingest.filesystem` returns it.
        root: The dataset's path in it.
        folders: The folders below `root` to copy, such as "meta".
        loader: It says where the cache is, and gives its limit.
        label: The dataset's URL, with any commit. It names the copy.

    Returns:
        The local folder that stands for `root`. It is not evicted while this process lives.

    Raises:
        SetupError: The cache cannot be used, or has no room for the copy.
    """
    files = {
        file.path.removeprefix(f"{root}/"): file
        for name in folders
        for file in filesystem.get_file_info(pafs.FileSelector(f"{root}/{name}", recursive=True))
        if file.is_file
    }
    about = f"{scrubbed(label)}, a copy of {' and '.join(f'{name}/' for name in folders)}"
    group = CacheNamespace.of(
        about, label, sorted((n, f.size, f.mtime_ns) for n, f in files.items())
    )
    cache = paths.cache_folder(loader.cache_dir)
    area = NodeCache(
        cache / paths.REMOTE_FILES, lambda _: paths.remote_files_limit(loader), [group]
    )
    _in_use.append(area)
    if area.problem:
        reason = paths.why_unusable(cache, area.problem)
        raise SetupError(f"Cannot keep {about}: {reason}. Set loader.cache_dir to a local disk.")
    copy = area.folder / group.name / "copy"
    no_room = SetupError(
        f"Cannot keep {about}: {cache} has no room for its "
        f"{sum(file.size for file in files.values()) / 2**30:,.2f} GB. Raise loader.cache_dir_gb, "
        "or set loader.cache_dir to a larger disk."
    )
    if not area.reserve(group, 0):
        raise no_room
    with locks.locked(copy.with_name(LOCK), create=True):  # One rank copies for all.
        missing = {name: file for name, file in files.items() if not _has(copy / name, file.size)}
        if not area.reserve(group, sum(file.size for file in missing.values())):
            raise no_room
        for name, file in missing.items():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            partial = copy.with_name("partial")
            pafs.copy_files(file.path, str(partial), source_filesystem=filesystem)
            partial.replace(copy / name)
    return copy


def _has(path: Path, size: int) -> bool:
    return path.exists() and path.stat().st_size == size
