"""Copies remote folders whole, for libraries that read only from a disk.

A copy is a namespace of the cache of remote files, and is counted, shown and evicted with them.
"""

import shutil
from collections.abc import Sequence
from pathlib import Path

import filelock
import pyarrow.fs as pafs

from ingest.config import LoaderConfig
from ingest.config.secrets import scrubbed
from ingest.errors import SetupError
from ingest.storage.atomic import atomic_write
from ingest.storage.cache import paths
from ingest.storage.cache.node_cache import LOCK, CacheNamespace, NodeCache

_REQUEST_BYTES = 8 << 20
_in_use: list[NodeCache] = []  # While a cache object lives, no run evicts its namespaces.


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
        loader: The source of the cache's path and limit.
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
    description = f"{scrubbed(label)}, a copy of {' and '.join(f'{name}/' for name in folders)}"
    namespace = CacheNamespace.of(
        description, label, sorted((n, f.size, f.mtime_ns) for n, f in files.items())
    )
    folder = paths.cache_folder(loader.cache_dir)
    cache = NodeCache(
        folder / paths.REMOTE_FILES, lambda _: paths.remote_files_limit(loader), [namespace]
    )
    _in_use.append(cache)
    if cache.problem:
        reason = paths.why_unusable(folder, cache.problem)
        raise SetupError(
            f"Cannot keep {description}: {reason}. Set loader.cache_dir to a local disk."
        )
    copy = cache.folder / namespace.name / "copy"
    no_room = SetupError(
        f"Cannot keep {description}: {folder} has no room for its "
        f"{sum(file.size for file in files.values()) / 2**30:,.2f} GB. Raise loader.cache_dir_gb, "
        "or set loader.cache_dir to a larger disk."
    )
    if not cache.reserve(namespace, 0):
        raise no_room
    with filelock.FileLock(copy.with_name(LOCK)):  # One rank copies for all.
        missing = {
            name: file for name, file in files.items() if not _is_copied(copy / name, file.size)
        }
        if not cache.reserve(namespace, sum(file.size for file in missing.values())):
            raise no_room
        for name, file in missing.items():
            with (
                filesystem.open_input_stream(file.path, compression=None) as source,
                atomic_write(copy / name, durable=False) as target,
            ):
                shutil.copyfileobj(source, target, _REQUEST_BYTES)
    return copy


def _is_copied(path: Path, size: int) -> bool:
    return path.exists() and path.stat().st_size == size
