"""Finds the datasets in a folder and its subfolders, on a disk or on object storage."""

import os
import posixpath
from dataclasses import dataclass, field

import pyarrow.fs as pafs

from ingest.datasets.choose import is_dataset, resembles_dataset
from ingest.datasets.source import Map
from ingest.errors import ConfigError, SetupError
from ingest.storage.files import Store
from ingest.storage.retries import retrying

MAX_FOLDERS = 50_000


@dataclass
class _Folder:
    store: Store
    is_dataset: bool = False
    is_suspect: bool = False  # It resembles a dataset, or cannot be listed.
    subfolders: list["_Folder"] = field(default_factory=list)

    def search(self) -> None:
        try:
            self.is_dataset = is_dataset(self.store)
            is_leaf = self.is_dataset or self.store.info().is_file
            entries = [] if is_leaf else self.store.entries()
        except SetupError:
            self.is_suspect = True
            return
        self.is_suspect = resembles_dataset([entry.base_name for entry in entries])
        self.subfolders = [
            _Folder(self.store.subfolder(entry.base_name))
            for entry in entries
            if entry.type == pafs.FileType.Directory
        ]

    def found(self) -> list["_Folder"]:
        below = [folder for subfolder in self.subfolders for folder in subfolder.found()]
        is_broken = self.is_suspect and not any(folder.is_dataset for folder in below)
        return [self] if self.is_dataset or is_broken else below


def find_datasets(root: Store, io_map: Map, retry_s: float) -> list[str]:
    """Returns the locations of the datasets at or below `root`, in the order of their paths.

    Folders that only resemble a dataset are among them, so that none is passed over in silence.
    If there is nothing else, the result is `root` itself. Hidden folders are not searched.
    """
    level, seen = [top := _Folder(root)], {identity(root.location)}
    while level:
        list(io_map(lambda folder: retrying(retry_s)(folder.search), level))
        for folder in level:  # Links may lead to one folder twice, or in a circle.
            folder.subfolders = [sub for sub in folder.subfolders if _is_new(sub.store, seen)]
        level = [subfolder for folder in level for subfolder in folder.subfolders]
        if len(seen) > MAX_FOLDERS:
            raise ConfigError(
                f"{root.location} has over {MAX_FOLDERS:,} folders to search. Give the folders "
                "that hold the datasets."
            )
    return [folder.store.location for folder in top.found() or [top]]


def identity(location: str) -> str:
    """Returns text that is the same for all paths to one folder."""
    location = location.removeprefix("file://")
    return posixpath.normpath(location) if "://" in location else os.path.realpath(location)


def _is_new(store: Store, seen: set[str]) -> bool:
    count = len(seen)
    seen.add(identity(store.location))
    return len(seen) > count
