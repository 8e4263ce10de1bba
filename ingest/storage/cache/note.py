"""Tells one cache folder from another, and remembers in it which shards it was last given.

The note only saves work. If it is missing, damaged or cannot be written, the node gets any shards.
"""

import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError

from ingest.storage.atomic import atomic_write
from ingest.storage.cache import paths
from ingest.storage.cache.disks import may_be_shared
from ingest.storage.cache.review import start_review

_NOTE, _MARKER = "ingest-shards-1.json", "ingest-shared"
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_Fraction = Annotated[float, Field(ge=0, le=1)]
_Holding = tuple[tuple[_Fraction, _Fraction, _Fraction], ...]  # As in plan/placement.py.
_FORMAT: TypeAdapter[_Holding] = TypeAdapter(_Holding)


def describe_cache(cache_dir: str | None) -> tuple[str, _Holding]:
    """Returns the identity of the folder for `loader.cache_dir`, and what it was last given."""
    return _identity(cache_dir), read_holding(cache_dir)


def write_holding(cache_dir: str | None, holding: _Holding) -> None:
    """Notes what the folder has been given, and lets the frames of that replace any others."""
    start_review(cache_dir)
    if holding != read_holding(cache_dir):
        path = paths.cache_folder(cache_dir) / _NOTE
        with suppress(OSError), atomic_write(path, durable=False) as file:
            file.write(_FORMAT.dump_json(holding))


def _identity(cache_dir: str | None) -> str:
    """Returns a name that two running processes have in common if they use the same folder.

    It is not stored, so a copy of a disk has another. Containers that mount one folder of their
    host have the same, and so have machines that mount one from the network.
    """
    machine = socket.gethostname()
    with suppress(OSError):
        machine = _BOOT_ID.read_text().strip()
    with suppress(OSError):
        (folder := paths.cache_folder(cache_dir)).mkdir(mode=0o700, parents=True, exist_ok=True)
        if may_be_shared(folder):  # Each machine numbers a network disk in its own way.
            os.close(os.open(folder / _MARKER, os.O_RDONLY | os.O_CREAT, 0o644))
            marker = (folder / _MARKER).stat()
            return f"shared/{marker.st_ino}/{marker.st_mtime_ns}"
        return f"{machine}/{folder.stat().st_dev}/{folder.stat().st_ino}"
    return machine


def read_holding(cache_dir: str | None) -> _Holding:
    """Returns the parts of the datasets that this folder was last given, or () for none."""
    with suppress(OSError, ValidationError):
        parts = _FORMAT.validate_json((paths.cache_folder(cache_dir) / _NOTE).read_bytes())
        return tuple(part for part in parts if part[0] < part[1])
    return ()
