"""Pins each file to the version that a run saw first, however often the run opens it."""

import os
import socket
import tempfile
from contextlib import suppress

import xxhash

from ingest.storage.files import File, changed_in_use

_BUCKETS, _DIGEST_BYTES = 1 << 18, 8


class PinnedVersions:
    """The versions that this process, and the user's others on the node, have seen. Thread-safe.

    The processes share a hash table of fixed size in a temporary file. A bucket holds a digest of a
    run and a file, and one of the file's version. A collision only makes the table forget the older
    entry.
    """

    def __init__(self) -> None:
        self._seen: dict[bytes, bytes] = {}

    def pin(self, file: File) -> File:
        """Returns the file, or raises `DataError` if the run has seen another version of it."""
        # Nodes may share a temporary folder, and yet each have their own copy of the dataset.
        name = f"{socket.gethostname()}|{file.store.run_id}|{file.label}"
        key = xxhash.xxh3_64_digest(os.fsencode(name))
        version = xxhash.xxh3_64_digest(os.fsencode(file.content_id()))
        if key not in self._seen:
            self._seen.setdefault(key, _first_on_node(key, version))
        if self._seen[key] != version:
            raise changed_in_use(file.label)
        return file


def _first_on_node(key: bytes, version: bytes) -> bytes:
    """Returns the version that the shared table has for `key`, after storing this one if none."""
    offset = int.from_bytes(key, "little") % _BUCKETS * 2 * _DIGEST_BYTES
    with suppress(OSError):  # Without the table, each process knows only what it has seen.
        path = os.path.join(tempfile.gettempdir(), f"ingest-versions-{os.geteuid()}")
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        with open(descriptor, "r+b", buffering=0):
            status = os.fstat(descriptor)
            if (status.st_uid, status.st_nlink) != (os.geteuid(), 1):  # Another user put it there.
                return version
            entry = os.pread(descriptor, 2 * _DIGEST_BYTES, offset)
            if entry.startswith(key):
                return entry[_DIGEST_BYTES:]
            os.pwrite(descriptor, key + version, offset)
    return version
