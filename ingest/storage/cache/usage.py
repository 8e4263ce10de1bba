"""Shows and clears this node's cache folder, for `ingest cache`."""

from pathlib import Path
from typing import Any

from ingest.config import ConfigLike, LoaderConfig, as_config
from ingest.errors import SetupError
from ingest.storage.cache import node_cache, paths

_PARTS = {"frames": paths.FRAMES, "remote_files": paths.REMOTE_FILES, "scans": paths.SCANS}


def cache_usage(config: ConfigLike | LoaderConfig | None = None) -> dict[str, Any]:
    """Reports what the cache folder of this machine holds.

    Args:
        config: The source of the folder's path and limits. None stands for the defaults.

    Returns:
        The `folder`, and the `bytes` and `limit_bytes` of its `frames`, `remote_files`, `scans` and
        `tables`. The first three list their `contents`. Bytes count from when they are reserved.
        Where the default folder cannot be used, `folder` is None and `problem` says why.
    """
    given = LoaderConfig() if config is None else config
    loader = given if isinstance(given, LoaderConfig) else as_config(given).loader
    folder = paths.cache_folder(loader.cache_dir)
    if folder == paths.NO_FOLDER:
        nothing = {"bytes": 0, "limit_bytes": 0}
        parts = {part: {**nothing, "contents": []} for part in _PARTS}
        return {"folder": None, "problem": paths.why_default_unusable(), **parts, "tables": nothing}
    frames, remote = _contents(folder / paths.FRAMES), _contents(folder / paths.REMOTE_FILES)
    frames_limit = paths.frames_limit(loader, node_cache.capacity(folder / paths.FRAMES))
    table_limit = max(0, int(loader.cache_dir_gb * 2**30) - remote["bytes"])
    return {
        "folder": str(folder),
        "frames": frames | {"limit_bytes": frames_limit},
        "remote_files": remote | {"limit_bytes": max(0, paths.remote_files_limit(loader))},
        "scans": _contents(folder / paths.SCANS) | {"limit_bytes": paths.scans_limit(loader)},
        "tables": {"bytes": paths.table_bytes(folder), "limit_bytes": table_limit},
    }


def clear_cache(config: ConfigLike | LoaderConfig | None = None) -> int:
    """Empties the cache of this machine. Runs that are using it go on, and fill it again.

    The note of the node's shards stays, since those runs fill the cache with the same ones.

    Args:
        config: The source of the folder's path. Other files in that folder are left alone.

    Returns:
        The bytes that were freed.

    Raises:
        SetupError: The files cannot be deleted.
    """
    usage = cache_usage(config)
    folder = Path(usage["folder"] or paths.NO_FOLDER)
    try:
        for name in _PARTS.values():
            node_cache.clear(folder / name)
        for _, _, table in paths.cached_tables(folder):
            table.unlink(missing_ok=True)
    except OSError as error:
        raise SetupError(
            f"Cannot clear {folder}: {error.strerror}. Run this as the user who filled it."
        ) from None
    return sum(usage[part]["bytes"] for part in (*_PARTS, "tables"))


def _contents(folder: Path) -> dict[str, Any]:
    contents = node_cache.contents(folder)
    return {"bytes": sum(entry["bytes"] for entry in contents), "contents": contents}
