"""A file that is replaced during a run gives its old content, or an error that says so."""

import os
import pickle
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

import ingest
from ingest.storage.files import File, Store
from tests.hub import REPOSITORY, Hub
from tests.support import (
    TOP,
    config_for,
    data_file,
    ffmpeg_over,
    marked_episode,
    read_marks,
    video_file,
    wait_until,
)

pytestmark = pytest.mark.slow

LENGTH, CHANGED = 40, "changed while it was in use"
EACH_FILE = pytest.mark.parametrize("file_of", [video_file, data_file], ids=["video", "parquet"])


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """Two datasets whose files have their bytes at the same offsets. They show 0 and 50, or 51."""
    folder = tmp_path_factory.mktemp("versions")
    for first in (0, 50):
        padding = np.random.default_rng(0).normal(size=(LENGTH // 2, 3000))
        episodes = [marked_episode(first + e, LENGTH // 2) | {"padding": padding} for e in (0, 1)]
        ingest.write_dataset(root := folder / str(first), [e | {"task": "t"} for e in episodes], 30)
        ffmpeg_over(video_file(root), "-c:v", "rawvideo", "-pix_fmt", "rgb24", "-f", "mov")
        table = pq.read_table(data_file(root))
        plain = {"compression": "none", "use_dictionary": False}
        pq.write_table(
            table, data_file(root), LENGTH // 2, write_statistics=["episode_index"], **plain
        )
    for file_of in (video_file, data_file):
        assert file_of(folder / "0").stat().st_size == file_of(folder / "50").stat().st_size
    return folder / "0", folder / "50"


@pytest.fixture(scope="module")
def on_s3(s3, versions):
    """Yields unused copies. They are made together, since the server takes 1 s to see new files."""
    return iter([shutil.copytree(versions[0], s3.root / f"replaced/{n}") for n in range(8)])


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("ingest.storage.cached_files._CHUNK_BYTES", 64 << 10)


def opened(entry, **loader):
    streams = {TOP: {}, "state": {"source": "observation.state"}, "padding": {}}
    return ingest.dataset(config_for(entry, streams, retry_s=0, **loader))


def shown(dataset):
    """Returns the versions (0 or 50) of all pictures and states, and whether a sample failed."""
    found, failed = set(), False
    for at in range(LENGTH):
        try:
            sample = dataset[at]
            found |= {int(read_marks(sample[TOP])[1]) & ~1, int(sample["state"][0]) & ~1}
        except ingest.DataError as error:
            assert CHANGED in str(error)
            failed = True
    return found, failed


def overwrite(new, old):
    """As `cp -p` does, where both files have one time."""
    status = old.stat()
    shutil.copyfile(new, old)
    os.utime(old, ns=(status.st_atime_ns, status.st_mtime_ns))


def rename_over(new, old):
    shutil.copy2(new, old.with_suffix(".new")).replace(old)


@EACH_FILE
@pytest.mark.parametrize("replace", [overwrite, rename_over])
@pytest.mark.parametrize("forgets", [False, True])
def test_on_a_disk(tmp_path, monkeypatch, versions, file_of, replace, forgets):
    if forgets:  # As when the memory cache is too small for all files.
        monkeypatch.setattr(
            "ingest.storage.cache.tables.MemoryCache.get", lambda _, key, build: build()
        )
    root = shutil.copytree(versions[0], tmp_path / "d")
    (dataset := opened(root))[0]
    replace(file_of(versions[1]), file_of(root))
    found, failed = shown(dataset)
    assert found <= {0} and failed
    assert shown(opened(root)) == ({0, 50}, False)


@EACH_FILE
def test_a_worker_that_starts_later_is_held_to_the_same_version(tmp_path, versions, file_of):

    root = shutil.copytree(versions[0], tmp_path / "d")
    sent = pickle.dumps(opened(root))
    pickle.loads(sent)[0]
    rename_over(file_of(versions[1]), file_of(root))
    assert shown(pickle.loads(sent)) == (set(), True)


@EACH_FILE
def test_new_permissions_links_and_inodes_are_no_change(tmp_path, versions, file_of):
    root = shutil.copytree(versions[0], tmp_path / "d")
    (dataset := opened(root))[0]
    file_of(root).chmod(0o640)
    os.link(file_of(root), tmp_path / "backup")
    rename_over(tmp_path / "backup", file_of(root))
    assert shown(dataset) == ({0}, False)


@EACH_FILE
@pytest.mark.parametrize("cache_dir_gb", [1, 1e-9], ids=["copied", "by byte range"])
@pytest.mark.parametrize("is_shorter", [False, True])
def test_on_s3(s3, on_s3, versions, file_of, cache_dir_gb, is_shorter):
    root = next(on_s3)
    entry = {"path": f"s3://{root.relative_to(s3.root)}", "storage_options": s3.options()}
    store, name = Store(entry["path"], s3.options()), file_of(root).relative_to(root).as_posix()
    wait_until(lambda: store.exists("meta/info.json"))
    (dataset := opened(entry, cache_dir_gb=cache_dir_gb))[0]
    before = File(store, name).version()
    store.write(name, file_of(versions[1]).read_bytes()[: 999 if is_shorter else None])
    assert File(store, name).version() != before
    found, failed = shown(dataset)
    assert found <= {0} and failed
    store.write(name, file_of(versions[0]).read_bytes())
    assert shown(opened(entry, cache_dir_gb=cache_dir_gb)) == ({0}, False)


@pytest.mark.parametrize("kind", ["datasets", "buckets"])
@pytest.mark.parametrize("expires", [False, True])
def test_on_the_hub(versions, kind, expires):
    with Hub() as hub:
        hub.push(versions[0])
        entry = {"path": f"hf://{kind}/{REPOSITORY}", "storage_options": hub.options}
        (dataset := opened(entry))[0]
        hub.push(versions[1])
        if expires:
            hub.signature = "second"
        found, failed = shown(dataset)
        assert found <= {0} and failed == (expires and kind == "buckets")
        assert shown(opened(entry)) == ({50}, False)
