"""A camera's column of image files, which are embedded in it or named by paths in the dataset."""

import os
import posixpath
import time
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.fs as pafs
import xxhash

from ingest.config import limits
from ingest.datasets.file_cache import FileCache
from ingest.errors import DataError
from ingest.storage.files import Store, changed_in_use, local_version

_BINARY, _TEXT = (pa.binary(), pa.large_binary()), (pa.string(), pa.large_string())
# Listings give times in whole seconds, so an object this young may change and keep its time.
_RECENT_NS = 5 * 10**9


class ImageColumn:
    """One episode's image files. As in LeRobot, a path counts in the rows that have no bytes."""

    def __init__(self, files: FileCache, store: Store, key: str, column: pa.ChunkedArray) -> None:
        self._files, self._store = files, store
        self._embedded = _field(column, "bytes", _BINARY)
        self._names: dict[int, str] = {}  # By row. They count from the dataset's folder.
        if self._embedded.null_count:
            paths = _field(column, "path", _TEXT).to_pylist()
            for row in np.flatnonzero(self._embedded.is_null()).tolist():
                if not paths[row]:
                    raise DataError(
                        f"{key!r} is stored as {column.type}, and has neither an image file nor a "
                        f"path in row {row}. Add it, or leave that camera out of sample.streams."
                    )
                self._names[row] = _name_in(store, key, paths[row])
        names = list(dict.fromkeys(self._names.values()))
        self._stamps = _stamps(files, store, key, names) if names else {}
        # This changes with the files that the paths name. It is empty if all images are embedded.
        self.version = xxhash.xxh3_128_hexdigest(repr(self._stamps).encode()) if names else ""
        self.nbytes = int(self._embedded.nbytes) + 400 * len(names)

    def read(self, row: int) -> bytes:
        """Returns a row's image file."""
        if (name := self._names.get(row)) is None:
            content: bytes = self._embedded[row].as_py()
            return content
        file = self._files.open(self._store, name)
        if file.size > limits.SAMPLE_BYTES:
            raise DataError(f"{file.label} has {file.size:,} bytes, too many for an image.")
        content = file.read(0, file.size)
        if not self._store.is_remote and _local_stamp(self._store, name) != self._stamps[name]:
            raise changed_in_use(file.label)
        return content


def _field(column: pa.ChunkedArray, name: str, types: Collection[pa.DataType]) -> pa.ChunkedArray:
    """Returns a struct's field or the column itself if that has one of `types`, and else nulls."""
    if pa.types.is_struct(column.type) and column.type.get_field_index(name) >= 0:
        column = pc.struct_field(column, name)
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    return column if column.type in types else pa.chunked_array([pa.nulls(len(column))])


def _name_in(store: Store, key: str, path: str) -> str:
    """Returns a stored path as a name below the dataset's folder, or refuses it."""
    name = path.replace("\\", "/").removeprefix(f"{store.location.rstrip('/')}/")
    is_url = "://" in name
    name = posixpath.normpath(name)
    first = name.partition("/")[0]
    if is_url or first in ("", ".", "..") or first.endswith(":") or "\0" in name:
        raise DataError(
            f"{key!r} has the image path {path!r}, which is outside the dataset. Put the images "
            "below the dataset's folder and store their paths from there, or embed them."
        )
    return name


def _stamps(files: FileCache, store: Store, key: str, names: list[str]) -> dict[str, str]:
    """Returns text that changes with each named image file, and raises if one is missing."""
    if store.commit:
        return dict.fromkeys(names, store.commit)
    if not store.is_remote:
        _refuse_outside_links(store, key, names)
    stamps = {}
    for name in names:
        if store.is_remote:
            stamp = _listing(files, store, posixpath.dirname(name)).stamps.get(name)
        else:
            stamp = _local_stamp(store, name)
        if stamp is None:
            raise DataError(
                f"{key!r} has no embedded image but a path, and there is no {store.label(name)}. "
                "Put the file there, or correct the path, which counts from the dataset's folder."
            )
        stamps[name] = stamp
    return stamps


def _refuse_outside_links(store: Store, key: str, names: list[str]) -> None:
    """Raises for a link that leaves the dataset, other than into blobs/ of the Hub's cache."""
    folders = [os.path.realpath(store.path())]
    beside_info = os.path.dirname(os.path.realpath(store.path("meta/info.json")))
    folders += [beside_info] if os.path.basename(beside_info) == "blobs" else []
    inside = tuple(os.path.join(folder, "") for folder in folders)
    for name in names:
        if not os.path.realpath(store.path(name)).startswith(inside):
            raise DataError(
                f"{key!r} has the image path {name!r}, which a symbolic link leads outside the "
                "dataset. Replace the link with the files, as `cp -rL` does."
            )


def _local_stamp(store: Store, name: str) -> str | None:
    """Returns text that changes with a local file, or None if there is no such file."""
    with store.translate_errors(name):
        try:
            return "{}|{}".format(*local_version(store.path(name)))
        except (FileNotFoundError, NotADirectoryError):
            return None


@dataclass(frozen=True)
class _Listing:
    stamps: dict[str, str]
    nbytes: int


def _listing(files: FileCache, store: Store, folder: str) -> _Listing:
    """Lists a remote folder once, in place of a request for each of its images."""

    def load() -> _Listing:
        selector = pafs.FileSelector(store.path(folder), allow_not_found=True)
        with store.translate_errors(folder):
            entries = store.filesystem.get_file_info(selector)
        settled, stamps = time.time_ns() - _RECENT_NS, {}
        for entry in entries:
            when = entry.mtime_ns if entry.mtime_ns and entry.mtime_ns < settled else store.run_id
            stamps[posixpath.join(folder, entry.base_name)] = f"{entry.size}|{when}"
        return _Listing(stamps, 300 * len(stamps))

    return files.memory.get((store.run_id, "images", folder), load)
