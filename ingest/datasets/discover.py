"""Finds the datasets in a folder and its subfolders, on a disk or on object storage."""

import os
import posixpath
import re
from dataclasses import dataclass, field

import pyarrow.fs as pafs

from ingest.datasets.choose import is_lerobot, resembles_dataset
from ingest.datasets.recordings import layouts
from ingest.datasets.source import Map
from ingest.errors import ConfigError, SetupError
from ingest.storage.files import Store
from ingest.storage.retries import retrying

MAX_FOLDERS = 50_000
_MAX_SEPARATE_FILES = 16  # Among datasets of other formats, so few files are a dataset each.
_DATE = re.compile(r"20\d\d[-_]?\d\d[-_]?\d\d")
_NUMBERING = re.compile(r"^[A-Z][a-z]{2}_[A-Z][a-z]{2}_+(?=\d)|\d+")  # DROID's begin Fri_Jul__7.


@dataclass(eq=False)
class _Folder:
    store: Store
    is_dataset: bool = False  # Nothing below it is searched then.
    is_suspect: bool = False  # It resembles a dataset, or cannot be listed.
    subfolders: list["_Folder"] = field(default_factory=list)
    files: list[str] = field(default_factory=list)  # Its own HDF5 and MCAP files.
    archives: list[str] = field(default_factory=list)  # Zipped Zarr. Each is a dataset.
    is_bag: bool = False  # Whether it is rosbag2's folder for one recording.

    def search(self) -> None:
        store = self.store
        try:
            self.is_dataset = is_lerobot(store)
            entries = [] if self.is_dataset or store.info().is_file else store.entries()
            names = [entry.base_name for entry in entries]
            if self.is_dataset or layouts.format_of_folder(store, names):
                self.is_dataset = True
                return
            files = [entry.base_name for entry in entries if entry.is_file]
            zips = (name for name in files if name.lower().endswith(".zip"))
            self.archives = [
                n for n in zips if layouts.format_of_file(store.subfolder(n)) == "zarr"
            ]
        except SetupError:
            self.is_suspect = True
            return
        self.is_suspect, self.is_bag = resembles_dataset(names), "metadata.yaml" in names
        self.files = [name for name in files if layouts.formats_among([name])]
        # A recorder that died leaves the bag's splits, and no metadata.yaml.
        split = re.escape(posixpath.basename(store.path())) + r"_\d+\.mcap"
        self.is_bag |= all(re.fullmatch(split, name) for name in self.files)
        self.subfolders = [
            _Folder(store.subfolder(entry.base_name))
            for entry in entries
            if entry.type == pafs.FileType.Directory
        ]

    def found(self) -> list["_Folder"]:
        if self.is_dataset:
            return [self]
        within = {subfolder: found for subfolder in self.subfolders if (found := subfolder.found())}
        below = [folder for found in within.values() for folder in found]
        below += [_Folder(self.store.subfolder(name), True) for name in self.archives]
        if self.files:
            # A folder's dataset takes in all the files of its format below it.
            formats = layouts.formats_among(self.files)
            others = [f for f in below if layouts.formats_among(f.files) != formats]
            if (others or formats[1:]) and len(self.files) <= _MAX_SEPARATE_FILES:
                return [_Folder(self.store.subfolder(name), True) for name in self.files] + below
            return [self, *others]
        if len(within) == len(below) and _are_episodes(dict(zip(within, below, strict=True))):
            return [_Folder(self.store, True, files=below[0].files[:1])]
        is_broken = self.is_suspect and not any(f.is_dataset or f.files for f in below)
        return [self] if is_broken else below


def _are_episodes(within: dict[_Folder, _Folder]) -> bool:
    """Returns whether sibling folders, each with the one thing found in it, are one dataset."""
    found = within.values()
    if not all(f.files and (f.is_bag or not f.files[1:]) for f in found):
        return False
    formats = layouts.formats_among([f.files[0] for f in found])
    if formats == ["mcap"] and all(folder is f for folder, f in within.items()):
        return True
    # One file may hold a whole dataset, so the folders have to be numbered alike.
    names = [posixpath.basename(folder.store.location) for folder in within]
    if not len({_NUMBERING.sub("", name) for name in names}) == len(formats) == 1 < len(names):
        return False
    # Folders of many episodes are joined if they are days, but not if they are task1 and task2.
    return not any(f.is_dataset for f in found) or all(map(_DATE.search, names))


def find_datasets(root: Store, io_map: Map, retry_s: float) -> list[str]:
    """Returns the locations of the datasets at or below `root`, in the order of their paths.

    HDF5 or MCAP files in one folder are one dataset, and so are folders of one episode each.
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
