"""The files of a replay buffer, by their names below its root group."""

import os
import posixpath
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import pyarrow.fs as pafs
import xxhash

from ingest.arrays import Ints
from ingest.config import limits
from ingest.datasets.chunked.array import Piece, read_pieces
from ingest.datasets.chunked.codecs import run_steps
from ingest.datasets.file_cache import FileCache
from ingest.datasets.zarr.symlinks import require_inside
from ingest.errors import DataError
from ingest.storage.files import Store, changed_in_use

METADATA_FILES = ".zarray", "zarr.json"
# The name of a chunk's file below its array, such as 12.0.0 or c/12/0/0.
CHUNK_NAME = re.compile(r"(?:c[./])?(\d{1,18})(?:[./]\d+)*")


@dataclass(frozen=True)
class Inventory:
    """What a listing tells of an array's files."""

    version: str
    first_indices: Ints  # Of each chunk's file, along the first axis. They are sorted.
    newest_ns: int = 0  # When its last file was written, if they can change one by one.


class Members(ABC):
    """A buffer's files. Thread-safe."""

    is_wrapped = False  # Whether a file has to be read whole, and unpacked by its piece's steps.

    @abstractmethod
    def label(self, name: str) -> str:
        """Names a file or a folder in messages."""

    @abstractmethod
    def locate(self, name: str, newest_ns: int = 0) -> Piece | None:
        """Returns a file, or None if there is none. Raises if it is newer than `newest_ns`."""

    @abstractmethod
    def names_below(self, group: str) -> list[str]:
        """Lists the arrays and groups that are directly in a group."""

    @abstractmethod
    def inventory(self, array: str) -> Inventory:
        """Lists an array's files."""

    def unwrapped(self, piece: Piece, name: str) -> Piece:
        """Returns a file as a piece without steps, of which parts can be read."""
        return piece

    def read(self, name: str) -> bytes | None:
        """Reads a file of metadata, or returns None if there is none."""
        if (piece := self.locate(name)) is None:
            return None
        try:
            if piece.size > limits.INFO_BYTES:
                raise ValueError(f"it is over the limit of {limits.INFO_BYTES:,} bytes")
            return bytes(run_steps(next(read_pieces([piece])), piece.steps, limits.INFO_BYTES))
        except ValueError as error:
            if type(error) is not ValueError:
                raise
            raise DataError(f"{self.label(name)} is damaged ({error}). Copy it again.") from None


class Folder(Members):
    """A buffer in a folder, on a disk or on object storage."""

    def __init__(self, files: FileCache, store: Store, root: str, follows_symlinks: bool) -> None:
        self._files, self._store, self._root = files, store, root
        self._checks_links = not (follows_symlinks or store.is_remote)
        self._inside: set[str] = set()  # Arrays' folders that are known to lie in the dataset.

    def label(self, name: str) -> str:
        return self._store.label(posixpath.join(self._root, name))

    def locate(self, name: str, newest_ns: int = 0) -> Piece | None:
        store, name = self._store, posixpath.join(self._root, name)
        if self._checks_links:
            self._require_inside(name)
        try:
            file = self._files.open(store, name)
        except DataError:
            if store.info(name).type == pafs.FileType.NotFound:
                return None
            raise
        if store.is_remote:
            self._files.pin_version(file)
        elif newest_ns and (store.info(name).mtime_ns or 0) > newest_ns:
            raise changed_in_use(file.label)
        return Piece(file, 0, file.size)

    def names_below(self, group: str) -> list[str]:
        entries = self._store.entries(posixpath.join(self._root, group))
        return [entry.base_name for entry in entries if entry.type == pafs.FileType.Directory]

    def inventory(self, array: str) -> Inventory:
        store, folder = self._store, posixpath.join(self._root, array)
        root = store.path(folder)
        with store.translate_errors(folder):
            entries = store.filesystem.get_file_info(pafs.FileSelector(root, recursive=True))
        digest, newest_ns, indices = 0, 0, []
        for entry in entries:
            name = entry.path[len(root) + 1 :]
            if entry.is_file and ((chunk := CHUNK_NAME.fullmatch(name)) or name in METADATA_FILES):
                written_ns = entry.mtime_ns or 0
                digest ^= xxhash.xxh3_64_intdigest(f"{name}|{entry.size}|{written_ns}".encode())
                newest_ns = max(newest_ns, written_ns)
                indices += [int(chunk[1])] if chunk else []
        version = f"{store.label(folder)}|{digest:x}"
        return Inventory(version, np.sort(np.array(indices, np.int64)), newest_ns)

    def _require_inside(self, name: str) -> None:
        """Resolves a whole path only where it must, since a frame may cost less than that."""
        folder = posixpath.dirname(name)
        if folder not in self._inside or os.path.islink(self._store.path(name)):
            require_inside(self._store, self._root, name)
            if "." in posixpath.basename(name):  # Otherwise each chunk may have its own folder.
                require_inside(self._store, self._root, folder)
                self._inside.add(folder)
