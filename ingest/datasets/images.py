"""A camera's column of image files, which are embedded in it or named by paths in the dataset."""

import os
import posixpath
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import TypeAlias

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.fs as pafs
import xxhash

from ingest.config import limits
from ingest.datasets.file_cache import FileCache
from ingest.errors import DataError
from ingest.storage.files import Store, changed_in_use

_BINARY, _TEXT = (pa.binary(), pa.large_binary()), (pa.string(), pa.large_string())
# Listings give times in whole seconds, so an object this young may change and keep its time.
_RECENT_NS = 5 * 10**9


@dataclass(frozen=True)
class ImageFiles:
    """Reads a row's image file when it is asked for. Indexes as a column of embedded ones does."""

    files: FileCache
    store: Store
    embedded: pa.ChunkedArray  # Null in the rows that have a name.
    names: list[str | None]  # Below the dataset's folder.
    stamps: dict[str, str]  # By name: text that changes with the file.

    @property
    def version(self) -> str:
        return xxhash.xxh3_128_hexdigest(repr(self.stamps).encode())

    @property
    def nbytes(self) -> int:
        return int(self.embedded.nbytes) + 400 * len(self.stamps)

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, row: int) -> pa.Scalar:
        if (name := self.names[row]) is None:
            return self.embedded[row]
        file = self.files.open(self.store, name)
        if file.size > limits.SAMPLE_BYTES:
            raise DataError(f"{file.label} has {file.size:,} bytes, too many for an image.")
        content = file.read(0, file.size)
        if not self.store.is_remote and _local_stamp(self.store, name) != self.stamps[name]:
            raise changed_in_use(file.label)
        return pa.scalar(content, pa.large_binary())

    def combine_chunks(self) -> pa.Array:
        """Reads every row's file."""
        return pa.array([self[row].as_py() for row in range(len(self))], pa.large_binary())


Images: TypeAlias = pa.ChunkedArray | ImageFiles


def images_of(files: FileCache, store: Store, key: str, column: pa.ChunkedArray) -> Images:
    """Returns one episode's image files. As in LeRobot, a path counts where no bytes are stored."""
    embedded, paths = _field(column, "bytes", _BINARY), _field(column, "path", _TEXT)
    if not embedded.null_count:
        return embedded
    names: list[str | None] = [None] * len(column)
    for row, (is_absent, path) in enumerate(
        zip(embedded.is_null().to_pylist(), paths.to_pylist(), strict=True)
    ):
        if is_absent and not path:
            raise DataError(
                f"{key!r} is stored as {column.type}, and has neither an image file nor a path in "
                f"row {row}. Add it, or leave that camera out of sample.streams."
            )
        names[row] = _name_in(store, key, path) if is_absent else None
    named = [name for name in dict.fromkeys(names) if name is not None]
    return ImageFiles(files, store, embedded, names, _stamps(files, store, key, named))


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
    """Allows only the links of the Hub's cache, which keeps all of a dataset's files in blobs/."""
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
    with store.translate_errors(name):
        try:
            status = os.stat(store.path(name))
        except (FileNotFoundError, NotADirectoryError):
            return None
    return f"{status.st_size}|{status.st_mtime_ns}|{status.st_ctime_ns}|{status.st_ino}"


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
