"""Tells a local disk from memory, a network file system and a pod's ephemeral storage."""

import functools
import os
import re
from pathlib import Path
from typing import Any

import psutil

_MEMORY = {"tmpfs", "ramfs", "devtmpfs", "rootfs"}
# There are too many network file systems to list those.
_LOCAL = {
    *("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "jfs", "ecryptfs"),
    *("overlay", "fuse.fuse-overlayfs", "apfs", "hfs", "ntfs", "ntfs3", "exfat", "fuseblk"),
}
_NETWORK_DEVICES = "/dev/nbd", "/dev/rbd", "/dev/drbd"
_MOUNTINFO = Path("/proc/self/mountinfo")


@functools.cache
def why_not_local(folder: Path) -> str | None:
    """Says what `folder` is stored on, or returns None if that is a local disk to be filled."""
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


def _mount_of(path: Path) -> Any:
    real = Path(os.path.realpath(path))
    above = [m for m in psutil.disk_partitions(all=True) if real.is_relative_to(m.mountpoint)]
    # Of two mounts at one point, the later hides the earlier.
    return max(reversed(above), key=lambda mount: len(mount.mountpoint), default=None)


def _is_ephemeral(mountpoint: str) -> bool:
    """Kubernetes evicts a pod for what it writes to its container's layer or to an emptyDir."""
    mounts = (line.split() for line in _MOUNTINFO.read_text().splitlines())
    sources = [source for _, _, _, source, point, *_ in mounts if point == mountpoint]
    return mountpoint == "/" or any("kubernetes.io~empty-dir" in source for source in sources)
