"""The default cache is the user's own, on a local disk. An explicit one may be anywhere."""

import errno
import fcntl
import os
import tempfile
from types import SimpleNamespace

import psutil
import pyarrow as pa
import pytest

import ingest
from ingest.samples.report import _announce
from ingest.storage.cache import disks, locks
from ingest.storage.cache.node_cache import CacheNamespace, NodeCache
from ingest.storage.cache.slots import SlotFile
from ingest.storage.cache.tables import DiskCache
from tests.support import TOP, config_for

TABLE = pa.table({"x": range(1000)})
ROOT_DISK = "/dev/sda1 / ext4 rw"


@pytest.fixture
def cache_dir(tmp_path, monkeypatch):
    """The real default folder, in a home of the test's own."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    _announce.cache_clear()
    return tmp_path / "home/ingest"


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """Describes the machine's mounts. With `pod_volume`, the last is that volume of a pod."""

    def describe(*lines, pod_volume=None):
        fields = "device", "mountpoint", "fstype", "opts"
        rows = [line.replace("HERE", str(tmp_path)).split() for line in lines]
        mounts = [SimpleNamespace(**dict(zip(fields, row, strict=True))) for row in rows]
        monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
        if pod_volume:
            monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
            (info := tmp_path / "mountinfo").write_text(f"2 1 8:1 {pod_volume} {rows[-1][1]} rw")
            monkeypatch.setattr(disks, "_MOUNTINFO", info)

    return describe


def fill(marked, **loader):
    config = config_for(marked, {TOP: {}}, **loader)
    ingest.dataset(config)[0]
    DiskCache(config.loader.cache_dir, 1 << 20).put("key", TABLE)
    return ingest.cache_usage(config)


@pytest.mark.parametrize(
    ("mounts", "pod_volume"),
    [
        ([ROOT_DISK], None),
        (["overlay / overlay upperdir=/var/lib/docker/diff"], None),
        (["tmpfs / tmpfs rw", "tmpfs HERE tmpfs rw", "/dev/nvme0n1 HERE xfs rw"], None),
        (["overlay / overlay rw", "/dev/nvme0n1 HERE xfs rw"], "/ingest"),
    ],
)
def test_a_local_disk_is_used_and_kept_private(marked, cache_dir, mount, mounts, pod_volume):
    mount(*mounts, pod_volume=pod_volume)
    cache_dir.mkdir(mode=0o755, parents=True)
    usage = fill(marked)
    assert usage["folder"] == str(cache_dir) and cache_dir.stat().st_mode & 0o777 == 0o700
    assert usage["frames"]["bytes"] and usage["tables"]["bytes"]


@pytest.mark.parametrize(
    ("mounts", "pod_volume", "words"),
    [
        ([ROOT_DISK, "tmpfs HERE tmpfs rw"], None, "in memory"),
        (["overlay / overlay upperdir=/run/up,rw", "tmpfs /run tmpfs rw"], None, "in memory"),
        ([ROOT_DISK, "server:/home HERE nfs4 rw"], None, "nfs4"),
        ([ROOT_DISK, "server:/fs HERE lustre rw"], None, "lustre"),
        ([ROOT_DISK, "/dev/rbd0 HERE ext4 rw"], None, "/dev/rbd0"),
        (["overlay / overlay rw"], "/", "ephemeral"),
        ([ROOT_DISK, "/dev/sda1 HERE ext4 rw"], "/pods/1/kubernetes.io~empty-dir/a", "ephemeral"),
    ],
)
def test_other_storage_is_used_only_if_named(
    marked, cache_dir, tmp_path, mount, caplog, mounts, pod_volume, words
):
    mount(*mounts, pod_volume=pod_volume)
    usage = fill(marked, frame_cache_gb=1)
    assert not [path for path in tmp_path.iterdir() if path.is_dir()]
    assert usage["folder"] is None and words in usage["problem"] and ingest.clear_cache() == 0
    assert "Frames are not cached" in caplog.text
    usage = fill(marked, cache_dir=str(cache_dir))
    assert usage["frames"]["bytes"] and usage["tables"]["bytes"]


@pytest.mark.parametrize("words", ["another user's", "other users may write"])
def test_a_folder_that_others_control_is_not_read(cache_dir, mount, monkeypatch, words):
    mount(ROOT_DISK)
    assert DiskCache(None, 1 << 20).put("key", TABLE) == TABLE
    if words == "another user's":
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    else:
        cache_dir.chmod(0o777)
    assert DiskCache(None, 1 << 20).find("key") is None
    assert words in ingest.cache_usage()["problem"]


def test_locks_keep_to_the_rules_of_nfs(tmp_path, monkeypatch):
    def flock(file, operation, real=fcntl.flock):
        mode = fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE
        if operation & {os.O_RDONLY: fcntl.LOCK_EX, os.O_WRONLY: fcntl.LOCK_SH}.get(mode, 0):
            raise OSError(9, "Bad file descriptor")
        real(file, operation)

    monkeypatch.setattr(locks.fcntl, "flock", flock)
    namespaces = [CacheNamespace.of("a dataset", number) for number in range(2)]
    caches = [
        NodeCache(tmp_path / "cache", lambda _: 1 << 20, [namespace]) for namespace in namespaces
    ]
    for cache, namespace in zip(caches, namespaces, strict=True):
        assert cache.problem is None and cache.admit(SlotFile(cache.path(namespace), "", 1, 100))


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS])
def test_a_filesystem_without_locks_is_reported_and_not_waited_for(tmp_path, monkeypatch, code):
    def flock(file, operation):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    namespace = CacheNamespace.of("a dataset")
    cache = NodeCache(tmp_path / "cache", lambda _: 1 << 20, [namespace])
    assert cache.problem == os.strerror(code)
    assert not cache.admit(SlotFile(cache.path(namespace), "", 1, 100))
