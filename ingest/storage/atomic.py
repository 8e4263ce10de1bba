"""Writes a file so that no reader ever sees a part of it."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import pyarrow.fs as pafs


@contextmanager
def atomic_write(
    path: str | os.PathLike[str], filesystem: pafs.FileSystem | None = None, *, durable: bool = True
) -> Iterator[IO[bytes]]:
    """Opens a binary file for writing, which appears under its name when the `with` block ends.

    If the block raises, a local file keeps its earlier content, and a remote one is deleted. Of
    several writers at once, the last to finish wins.

    Args:
        path: The file to create or replace. Missing parent folders are created.
        filesystem: The filesystem of `path`, as from `ingest.filesystem`. None is the local one.
        durable: Whether to flush a local file to the disk first, so that it survives a power cut.

    Returns:
        A context manager that gives the open file.

    Raises:
        OSError: The file cannot be written.
    """
    if filesystem is not None and not isinstance(filesystem, pafs.LocalFileSystem):
        # An object appears when its upload is closed, and pyarrow has no call to abort one.
        with filesystem.open_output_stream(os.fspath(path), compression=None) as stream:
            try:
                yield stream
            except BaseException:
                with suppress(OSError):
                    stream.close()
                    filesystem.delete_file(os.fspath(path))
                raise
        return
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
