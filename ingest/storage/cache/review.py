"""Finds the entries that a node no longer reads, so that a full cache can follow its new shards.

A namespace's entries do not evict each other, so a cache that was filled with other shards' frames
would stay that way. Each run with shards therefore starts a *review*. From then on, the first
lookup of an entry renews its modification time. Once a process has made many lookups in a row
without finding an entry to renew, the unrenewed ones serve hardly any, and may be replaced.
"""

import math
import os
import time
from contextlib import suppress
from pathlib import Path

from ingest.storage.cache import paths

_MARK = "review"  # Its modification time is the review's start.
_REREAD_S = 5.0
# So many lookups in a row are enough. Where there are few entries, a few for each of them are.
_MIN_LOOKUPS, _MAX_LOOKUPS, _LOOKUPS_PER_ENTRY = 64, 1024, 4


def start_review(cache_dir: str | None) -> None:
    """Starts a review of the frames and remote files that this node has, if it has any."""
    for part in (paths.FRAMES, paths.REMOTE_FILES):
        with suppress(OSError):
            (paths.cache_folder(cache_dir) / part / _MARK).touch()


class Review:
    """One process's part in a folder's review. Threads may lose a count, which does no harm."""

    def __init__(self, folder: Path) -> None:
        self._mark = folder / _MARK
        self._started_ns, self._read_at = 0, -math.inf  # 0 while there is no review.
        # Since the last lookup that renewed an entry:
        self._lookups, self._entries = 0, set[Path]()

    @property
    def has_settled(self) -> bool:
        """Whether the entries that are still unused may be replaced."""
        return self._lookups >= max(_MIN_LOOKUPS, _LOOKUPS_PER_ENTRY * len(self._entries))

    def note_lookup(self, entry: Path) -> None:
        if time.monotonic() - self._read_at > _REREAD_S:
            started_ns, self._read_at = _modified_ns(self._mark) or 0, time.monotonic()
            if started_ns != self._started_ns:
                self._started_ns, self._lookups, self._entries = started_ns, 0, set()
        if not self._started_ns:
            return
        if self.is_unused(entry):
            with suppress(OSError):
                os.utime(entry)
            self._lookups, self._entries = 0, set()
            return
        self._lookups += 1
        if _LOOKUPS_PER_ENTRY * len(self._entries) < _MAX_LOOKUPS:
            self._entries.add(entry)

    def is_unused(self, entry: Path) -> bool:
        """Returns whether the entry exists, and nobody has used it since the review began."""
        return (_modified_ns(entry) or math.inf) < self._started_ns

    def end(self) -> None:
        """Ends the review for all processes, unless another has begun."""
        if _modified_ns(self._mark) == self._started_ns:
            self._mark.unlink(missing_ok=True)
        self._started_ns, self._lookups = 0, 0


def _modified_ns(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return None
