"""Keeps a growing file on object storage, which cannot append, without sending it all each time.

New bytes go up as a numbered part, and a resumed run reads those. The whole file is a copy for
readers, sent again only when it has doubled. So a run uploads a few times the file's size, however
many checkpoints it has, and an upload that breaks off loses nothing that was stored before.
"""

import re
from pathlib import Path

import pyarrow as pa

from ingest.training.run_dir import RunDir


class IncrementalUpload:
    def __init__(self, run_dir: RunDir, name: str, local: Path) -> None:
        self._run_dir, self._name, self._local = run_dir, name, local
        self._folder = f"{name}.parts"
        self._next_part = 0
        self._bytes_in_parts = self._bytes_in_copy = 0

    def download(self) -> None:
        """Rebuilds the local file from the parts. Each replaces whatever came after its offset."""
        run_dir = self._run_dir
        parts = [n for n in run_dir.names_in(self._folder) if re.fullmatch(r"\d+-from-\d+", n)]
        with self._local.open("wb") as local:
            for part in parts:
                number, offset = map(int, part.split("-from-"))
                local.truncate(local.seek(min(offset, local.tell())))
                local.write(run_dir.read(f"{self._folder}/{part}"))
                self._next_part, self._bytes_in_parts = number + 1, local.tell()
            if not parts and run_dir.exists(self._name):
                local.write(run_dir.read(self._name))

    def truncate(self, size: int) -> None:
        """Records that the local file has been truncated to `size` bytes."""
        self._bytes_in_parts = min(self._bytes_in_parts, size)

    def upload(self, size: int, *, is_last: bool) -> None:
        """Stores the local file's first `size` bytes."""
        if size > self._bytes_in_parts:
            name = f"{self._folder}/{self._next_part:08d}-from-{self._bytes_in_parts}"
            self._send(self._bytes_in_parts, size, name)
            self._next_part, self._bytes_in_parts = self._next_part + 1, size
        if is_last or size >= 2 * self._bytes_in_copy:
            self._send(0, size, self._name)
            self._bytes_in_copy = size

    def _send(self, start: int, stop: int, name: str) -> None:
        with pa.memory_map(str(self._local)) as local, self._run_dir.create(name) as stored:
            local.seek(start)
            stored.write(local.read_buffer(stop - start))
