"""Reads and writes a run's folder, on a shared disk or on object storage."""

import json
import posixpath
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import IO, Any

import pyarrow.fs as pafs

import ingest

CONFIG, METRICS, STATUS, SUMMARY = "config.json", "metrics.jsonl", "status.json", "summary.json"
STOP_REQUEST = "stop-requested"
STATISTICS = "run_norm_stats"  # The folder that `ingest.copy_statistics` fills.


class RunDir:
    """The folder `train.run_dir`. With `warn`, it warns if the folder is temporary."""

    def __init__(self, config: ingest.Config, *, warn: bool = False) -> None:
        self.location = config.train.run_dir
        self.filesystem, self.root = ingest.filesystem(
            self.location, config.mixture.storage_options, for_results=warn
        )
        self.is_local = isinstance(self.filesystem, pafs.LocalFileSystem)
        self._retry_s = 0 if self.is_local else config.loader.retry_s

    def with_retries(self, write: Callable[..., None], *arguments: Any) -> None:
        """Calls `write`, and on object storage tries again for `loader.retry_s`."""
        with self.storage_errors("write to"):
            ingest.retrying(self._retry_s)(write, *arguments)

    @contextmanager
    def storage_errors(self, action: str) -> Iterator[None]:
        """Turns an `OSError` into a `StorageError` that names the folder and the remedy."""
        try:
            yield
        except OSError as error:
            raise ingest.StorageError(
                f"Cannot {action} {self.location}: {error}. Check its room, permissions and "
                "connection, then start the run again."
            ) from None

    def path(self, name: str) -> str:
        return posixpath.join(self.root, name)

    def exists(self, name: str) -> bool:
        return bool(self.filesystem.get_file_info(self.path(name)).type != pafs.FileType.NotFound)

    def names_in(self, folder: str) -> list[str]:
        selector = pafs.FileSelector(self.path(folder), allow_not_found=True)
        return sorted(entry.base_name for entry in self.filesystem.get_file_info(selector))

    def open(self, name: str) -> IO[bytes]:
        return self.filesystem.open_input_file(self.path(name))

    def create(self, name: str, *, durable: bool = True) -> AbstractContextManager[IO[bytes]]:
        """Opens a file for an atomic write."""
        return ingest.atomic_write(self.path(name), self.filesystem, durable=durable)

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    def write(self, name: str, content: bytes, *, durable: bool = True) -> None:
        with self.create(name, durable=durable) as file:
            file.write(content)

    def write_json(self, name: str, content: Any, *, durable: bool = True) -> None:
        self.write(name, json.dumps(content).encode(), durable=durable)
