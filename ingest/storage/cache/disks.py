"""Tells a local disk from memory, a network file system and a pod's ephemeral storage."""

import functools
import os
import re
from pathlib import Path
from typing import Any

import psutil

_MEMORY = {"tmpfs", "ramfs", "devtmpfs", "rootfs"}
# The local file systems are listed, since there are too many network ones.
_LOCAL = {
    *("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "jfs", "ecryptfs"),
    *("overlay", "fuse.fuse-overlayfs", "apfs", "hfs", "ntfs", "ntfs3", "exfat", "fuseblk"),
}
_NETWORK_DEVICES = "/dev/nbd", "/dev/rbd", "/dev/drbd"
_MOUNTINFO = Path("/proc/self/mountinfo")


@functools.cache
def why_not_local(folder: Path) -> str | None:
    """Returns why `folder` is unfit for a cache, or None if it is on a local disk."""
    mount = _mount_of(folder)
    if mount is None:
        return "its file system is unknown"
    upper = re.search(r"\bupperdir=([^,]+)", mount.opts)  # Where an overlay's writes go.
    below = _mount_of(Path(upper[1])) if upper else None
    if mount.fstype in _MEMORY or (below and below.fstype in _MEMORY):
        return "it is in memory"
    if mount.fstype not in _LOCAL or mount.device.startswith(_NETWORK_DEVICES):
        return f"it is on {mount.device} ({mount.fstype}), which is not a local disk"
    if "KUBERNETES_SERVICE_HOST" in os.environ and _is_ephemeral(mount.mountpoint):
        return "it counts against the pod's ephemeral storage"
    return None


def may_be_shared(folder: Path) -> bool:
    """Returns whether `folder` is on a file system that other machines may have mounted too."""
    mount = _mount_of(folder)
    return mount is not None and mount.fstype not in _LOCAL | _MEMORY


def _mount_of(path: Path) -> Any:
    """Returns psutil's record of the mount that holds `path`, or None."""
    real = Path(os.path.realpath(path))
    above = [m for m in psutil.disk_partitions(all=True) if real.is_relative_to(m.mountpoint)]
    # Of two mounts at one point, the later hides the earlier.
    return max(reversed(above), key=lambda mount: len(mount.mountpoint), default=None)


def _is_ephemeral(mountpoint: str) -> bool:
    """Returns whether it is a container's layer or an emptyDir, which can get a pod evicted."""
    mounts = (line.split() for line in _MOUNTINFO.read_text().splitlines())
    sources = [source for _, _, _, source, point, *_ in mounts if point == mountpoint]
    return mountpoint == "/" or any("kubernetes.io~empty-dir" in source for source in sources)
