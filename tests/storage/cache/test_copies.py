"""Copies of remote folders count against the cache's limit, and are shown and cleared."""

import gc

import pyarrow.fs as pafs
import pytest

import ingest
from ingest.storage.cache import copies

LOADER = ingest.LoaderConfig(cache_dir_gb=1 / 1024)


def copy(root, size):
    (root / "data/chunk").mkdir(parents=True, exist_ok=True)
    if not (file := root / "data/chunk/rows").exists() or file.stat().st_size != size:
        file.write_bytes(bytes(size))
    return copies.cached_copy(pafs.LocalFileSystem(), str(root), ["data"], LOADER, label="s3://a/b")


def test_an_older_version_gives_way_once_its_run_has_ended(tmp_path):
    first = copy(tmp_path, 500_000) / "data/chunk/rows"
    inode = first.stat().st_ino
    assert (copy(tmp_path, 500_000) / "data/chunk/rows").stat().st_ino == inode
    with pytest.raises(ingest.SetupError, match=r"s3://a/b.*no room.*cache_dir_gb"):
        copy(tmp_path, 500_001)
    assert first.exists()
    copies._in_use.clear()
    gc.collect()
    second = copy(tmp_path, 500_001) / "data/chunk/rows"
    assert second.read_bytes() == bytes(500_001) and not first.exists()
    (shown,) = ingest.cache_usage(LOADER)["remote_files"]["contents"]
    assert shown["about"] == "s3://a/b, a copy of data/" and 500_001 <= shown["bytes"] < 501_000
    assert ingest.clear_cache(LOADER) == shown["bytes"] and not second.exists()


def test_a_folder_that_cannot_be_used_is_named(tmp_path, cache_dir):
    cache_dir.rmdir()
    cache_dir.touch()
    with pytest.raises(ingest.SetupError, match=r"cannot be used.*loader.cache_dir"):
        copy(tmp_path, 1)
