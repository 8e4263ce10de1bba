"""Folders and files on a disk or on object storage, read by byte range."""

import errno
import functools
import logging
import os
import posixpath
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import pyarrow.fs as pafs
import xxhash

from ingest.config.fields import absolute
from ingest.config.secrets import scrubbed
from ingest.errors import DataError, SetupError, StorageError
from ingest.storage.atomic import atomic_write
from ingest.storage.filesystems import filesystem_for
from ingest.storage.hub import HubPath
from ingest.storage.hub_files import AddressCache, HubFile, within_quota

logger = logging.getLogger("ingest")
T = TypeVar("T")
# The metadata that changes with an object's content, on S3, Google and the Hub.
_VERSION_KEYS = "ETag", "Last-Modified", "VersionId", "etag", "generation"
_END_BYTES = 32 << 10


@functools.cache
def _listing_lock(repository: str) -> threading.Lock:
    """Returns the lock for listing one Hub repository.

    huggingface_hub before 1.0, which openpi, GR00T and LeRobot 0.4 pin, shows other threads a
    listing that is only half made.
    """
    return threading.Lock()


@dataclass(frozen=True)
class Store:
    """A folder, to which file names are relative. It holds no connection, so it pickles."""

    location: str
    options: dict[str, Any] = field(default_factory=dict, repr=False)
    commit: str | None = None  # On the Hub, this is read in place of the location's revision.
    # A cache key that tells this run from others, which may have seen other versions of the files.
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex, repr=False, compare=False)

    @property
    def identity(self) -> tuple[str | None, ...]:
        """A key that tells this folder from all others, even a namesake on another server."""
        server = self.options.get("endpoint_override") or self.options.get("endpoint")
        return absolute(self.location), self.commit, server

    @property
    def scheme(self) -> str:
        return self.location.partition("://")[0] if "://" in self.location else "file"

    @property
    def is_remote(self) -> bool:
        return self.scheme != "file"

    @property
    def is_job_copy(self) -> bool:
        """Whether it lies in Ray's temporary copy of a job's working directory."""
        return "/runtime_resources/working_dir_files/" in self.path()

    @property
    def filesystem(self) -> pafs.FileSystem:
        bucket = self.location.partition("://")[2].partition("/")[0]
        return filesystem_for(self.scheme, bucket, self.options)

    def pin_commit(self, commit: str | None) -> "Store":
        """Returns a Hub store at `commit`, or at its revision's. Others are returned unchanged."""
        if self.scheme != "hf":
            return self
        _ = self.filesystem  # This raises if the Hub's library is missing.
        path = HubPath.parse(self.location)
        return replace(self, commit=self._query("", lambda: path.find_commit(commit, self.options)))

    def path(self, name: str = "") -> str:
        """Returns the path of `name` in `filesystem`."""
        root = absolute(self.location).split("://", 1)[-1]
        if self.scheme == "hf":
            root = HubPath.parse(self.location).at(self.commit)
        return posixpath.join(root, name).rstrip("/")

    def label(self, name: str) -> str:
        """Returns the path or URL of `name`, for messages."""
        return posixpath.join(self.location, name).rstrip("/")

    def info(self, name: str = "") -> pafs.FileInfo:
        return self._query(name, lambda: self.filesystem.get_file_info(self.path(name)))

    def exists(self, name: str) -> bool:
        return bool(self.info(name).type != pafs.FileType.NotFound)

    def entries(self, folder: str = "") -> list[pafs.FileInfo]:
        """Lists the files and subfolders directly in a folder, sorted, without hidden ones."""
        selector = pafs.FileSelector(self.path(folder), allow_not_found=True)
        found = self._query(folder, lambda: self.filesystem.get_file_info(selector))
        try:
            visible = [entry for entry in found if not entry.base_name.startswith(".")]
        except UnicodeDecodeError as error:
            raise DataError(
                f"{self.label(folder)} holds {error.object!r}, a name that is not UTF-8. Rename it."
            ) from None
        return sorted(visible, key=lambda entry: entry.base_name)

    def files_under(self, folder: str) -> list[str]:
        """Lists the files below `folder`, sorted, without hidden ones such as macOS's `._*`."""
        root = self.path(folder)
        selector = pafs.FileSelector(root, recursive=True, allow_not_found=True)
        found = self._query(folder, lambda: self.filesystem.get_file_info(selector))
        names = (posixpath.relpath(entry.path, root) for entry in found if entry.is_file)
        return sorted(posixpath.join(folder, name) for name in names if "/." not in f"/{name}")

    def read(self, name: str, limit: int) -> bytes:
        """Reads a whole file, or raises `DataError` if it is over `limit` bytes."""
        file = File(self, name)
        if file.size > limit:
            raise DataError(
                f"{file.label} is {file.size:,} bytes, over the limit of {limit:,} for such a "
                "file. Check that it is the right file, or split the dataset."
            )
        return file.read(0, file.size)

    def write(self, name: str, content: bytes) -> None:
        """Writes a file atomically."""
        try:
            with atomic_write(self.path(name), self.filesystem) as file:
                file.write(content)
        except OSError as error:
            raise SetupError(
                f"Cannot write {self.label(name)}: {self._reason(error)}. Choose a place that is "
                "writable and has room."
            ) from None

    def warn_if_temporary(self) -> None:
        """Warns if results that are written here may be deleted with the Ray job."""
        if self.is_job_copy:
            logger.warning(
                "Warning: %s is in the job's temporary copy of its --working-dir, which Ray may "
                "delete. To keep the results, give an absolute path or a URL.",
                self.location,
            )

    def subfolder(self, folder: str) -> "Store":
        return replace(self, location=self.label(folder))

    def open_remote(self, name: str, addresses: AddressCache | None) -> Any:
        """Returns a handle that any number of threads may read at once."""
        if self.scheme != "hf":
            return self.filesystem.open_input_file(self.path(name))
        _ = self.filesystem  # This raises if the Hub's library is missing.
        url = HubPath.parse(self.location).url(name, self.commit, self.options.get("endpoint"))
        return HubFile(url, self.options.get("token"), addresses)

    def _query(self, name: str, call: Callable[[], T]) -> T:
        """Runs a request for metadata, such as a listing, within the Hub's rate limits."""
        with self.translate_errors(name):
            if self.scheme != "hf":
                return call()
            with _listing_lock(HubPath.parse(self.location).repository):
                return within_quota(call)

    def _reason(self, error: Exception) -> str:
        return scrubbed(error, {"storage_options": self.options})

    @contextmanager
    def translate_errors(self, name: str) -> Iterator[None]:
        """Raises a filesystem's errors as ours. Only a `StorageError` is worth a retry."""
        try:
            yield
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise DataError(f"{self.label(name)} is missing. Restore or download it.") from None
        except Exception as error:
            # The Hub's client raises its HTTP library's own errors.
            if not (isinstance(error, OSError) or type(error).__module__.startswith("http")):
                raise
            if "is a directory" in str(error):
                raise DataError(f"{self.label(name)} is a folder. Restore the file.") from None
            denied = getattr(error, "errno", 0) == errno.EACCES or "ACCESS_DENIED" in str(error)
            raise (SetupError if denied else StorageError)(
                f"Cannot read {self.label(name)}: {self._reason(error)}. Check the connection, "
                "the permissions and storage_options (region, endpoint, credentials)."
            ) from None


class File:
    """A file that is read by byte range, and notices if it is replaced. Thread-safe."""

    def __init__(self, store: Store, name: str, addresses: AddressCache | None = None) -> None:
        """Opens the file. `addresses` lets a node's workers share its address on the Hub."""
        self.store, self.name, self.label = store, name, store.label(name)
        # Reopening a remote file costs a request. Keeping a local one costs a descriptor.
        self._handle: Any = None
        self._content: str | None = None
        self.size: int
        with store.translate_errors(name):
            if store.is_remote:
                self._handle = store.open_remote(name, addresses)
                self.size, self.stamp = self._remote_version(self._handle)
            else:
                self._filesystem, self._path = store.filesystem, store.path(name)
                self._filesystem.open_input_file(self._path)  # This raises if it is no file.
                self.size, self.stamp = local_version(self._path)
                self._checked_stamp = self.stamp

    def read(self, offset: int, count: int) -> bytes:
        """Reads up to `count` bytes from `offset`; fewer only at the end of the file.

        Raises:
            DataError: The file has changed since it was opened.
        """
        count = min(count, self.size - offset)
        if count <= 0:
            return b""
        with self.store.translate_errors(self.name):
            try:
                handle = self._handle or self._filesystem.open_input_file(self._path)
                data: bytes = handle.read_at(count, offset)
            finally:  # This follows the read, since the change may come during it, or make it fail.
                if self._has_changed():
                    raise changed_in_use(self.label)
        if len(data) < count:
            raise changed_in_use(self.label)
        return data

    def content_id(self) -> str:
        """Returns text like `version`, which outlasts a `chmod`, a new hard link or a new inode."""
        if self.store.is_remote:
            return self.version()
        if self._content is None:
            with self.store.translate_errors(self.name):
                content = self._local_content()
                if self._has_changed():
                    raise changed_in_use(self.label)
            self._content = content
        return self._content

    def _has_changed(self) -> bool:
        if self.store.scheme == "hf":  # Its signed address leads to one content for good.
            return False
        if self.store.is_remote:  # pyarrow neither sends If-Match, nor shows a read's ETag.
            now = self._remote_version(self.store.open_remote(self.name, None))
            return now != (self.size, self.stamp)
        size, stamp = local_version(self._path)
        if (size, stamp) != (self.size, self._checked_stamp):
            if self._local_content() != self._content:
                return True
            self._checked_stamp = stamp
        return False

    def _remote_version(self, handle: Any) -> tuple[int, str]:
        """Returns an object's size, and a stamp that changes with its content."""
        metadata = handle.metadata()
        stamps = "|".join(metadata[key].decode() for key in _VERSION_KEYS if key in metadata)
        stamp = self.store.commit or stamps or str(self.store.info(self.name).mtime_ns)
        return handle.size(), stamp

    def _local_content(self) -> str:
        """Returns the file's size, its time of modification, and a digest of both its ends."""
        with open(self._path, "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            starts = 0, max(0, status.st_size - _END_BYTES)
            ends = b"".join(os.pread(file.fileno(), _END_BYTES, at) for at in starts)
        return f"{status.st_size}|{status.st_mtime_ns}|{xxhash.xxh3_64_hexdigest(ends)}"

    def version(self) -> str:
        """Returns text that changes whenever the content may have, as of the file's opening."""
        return f"{self.label}|{self.size}|{self.stamp}"

    def damaged(self, expected: str, reason: object) -> DataError:
        """Returns the error for a file that does not parse as `expected`, with what it is."""
        if self.size == 0:
            return DataError(f"{self.label} is empty, not {expected}. Download or copy it again.")
        head = self.read(0, 64)
        if head.startswith(b"version https://git-lfs"):
            return DataError(
                f"{self.label} is a Git LFS pointer, not {expected}. Run `git lfs pull` there."
            )
        if head.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
            return DataError(f"{self.label} is a web page, not {expected}. Download it again.")
        return DataError(
            f"{self.label} is truncated or damaged, and cannot be read as {expected} "
            f"({str(reason).strip().rstrip('.')}). Download or copy it again."
        )


def local_version(path: str) -> tuple[int, str]:
    """Returns a local file's size, and text that changes whenever its content may have."""
    status = os.stat(path)
    # `cp -p` and `rsync` keep the time of modification, but not the other two.
    return status.st_size, f"{status.st_mtime_ns}|{status.st_ctime_ns}|{status.st_ino}"


def changed_in_use(label: str) -> DataError:
    return DataError(f"{label} changed while it was in use. Start the run again.")


def filesystem(
    location: str, options: dict[str, Any] | None = None, *, for_results: bool = False
) -> tuple[pafs.FileSystem, str]:
    """Opens a folder or a URL as ingest does.

    Args:
        location: A folder, or s3://, gs:// or hf://.
        options: As `storage_options` in a config.
        for_results: Whether to warn if that is a Ray job's temporary folder.

    Returns:
        The pyarrow filesystem, and the location's path in it.

    Raises:
        ConfigError: The scheme or an option is unknown.
    """
    store = Store(location, options or {})
    if for_results:
        store.warn_if_temporary()
    return store.filesystem, store.path()
