"""Explains an absent file by what is stored in its place.

A file that is whole but in another form or place needs other advice than one that is lost.
"""

import difflib
import itertools
import os
import posixpath
import re
import threading
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace

import cachetools
import pyarrow.fs as pafs

from ingest.datasets.recordings.layouts import format_of_folder
from ingest.datasets.templates import Template
from ingest.errors import DataError, IngestError, abridged
from ingest.storage.files import Store

CONVERT_V1 = (
    "Convert it to v2.0 with LeRobot 0.3's `python -m lerobot.datasets.v2.convert_dataset_v1_to_v2`"
)
INFO = "meta/info.json"
_TOP_FOLDERS = ("meta", "data", "videos")
_LEVELS, _FOLDERS = 4, 40  # How far up or down a dataset is looked for, and in how many folders.
_ARCHIVES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z")
_PARTIAL = (".part", ".partial", ".incomplete", ".tmp", ".crdownload", ".aria2")
_OTHER_FORMATS = r"\.(bag|db3|zstd|zarr|npz|pkl|tfrecord[\d\-of]*)$"


def no_dataset(store: Store) -> DataError:
    """Returns the error for a path without meta/info.json."""
    job = " A job runs in a copy of its --working-dir, so give an absolute path or a URL."
    advice = (
        "Set path to a LeRobot dataset's top folder, which holds meta/ and data/, or to HDF5, "
        "Zarr, RLDS or MCAP data."
    )
    with suppress(IngestError):  # Such as a store that may be read but not listed.
        advice = _what_is_there(store) or advice
    return DataError(f"{store.location} has no {INFO}. {advice}{job if store.is_job_copy else ''}")


def suggests_recordings(names: Collection[str]) -> bool:
    """Returns whether a folder with these entries seems to hold a damaged or foreign dataset."""
    if {"meta", "meta_data"} & {*names} or {"data", "videos"} <= {*names}:
        return True
    return any(re.search(_OTHER_FORMATS, name) for name in names)


def _what_is_there(store: Store) -> str | None:
    """Returns advice that fits what lies at a path which is no dataset, if there is any."""
    kind = store.info().type
    names = [entry.base_name for entry in store.entries()] if kind != pafs.FileType.File else []
    if "meta_data" in (*names, posixpath.basename(store.path())):
        return f"meta_data/ belongs to LeRobot's format v1, which is not read. {CONVERT_V1}."
    if "info.json" in names and posixpath.basename(store.path()) != "meta":
        return "It has info.json in its top folder. Move that and the other metadata into meta/."
    if below := list(itertools.islice(_datasets_below(store, kind), 4)):
        others = f", or to another of its datasets: {', '.join(below[1:])}" if below[1:] else ""
        return f"There is a dataset further down. Set path to {below[0]}{others}."
    if kind != pafs.FileType.NotFound and (above := _dataset_above(store)):
        return f"It lies inside a dataset. Set path to {above}."
    if kind == pafs.FileType.NotFound:
        return f"Nothing exists at that path. Correct it.{_meant_path(store)}"
    held = names or [posixpath.basename(store.path())] * (kind == pafs.FileType.File)
    if "meta" in names and store.exists("meta/episode_ends"):
        return f"This Zarr store {_foreign_advice('.zarr')}"
    if {*_TOP_FOLDERS} & {*names}:
        if elsewhere := _in_other_folder(store, INFO):
            return f"There is {elsewhere}"
        near = [entry.base_name for entry in store.entries("meta") if "info" in entry.base_name]
        if near:
            return f"It has meta/{near[0]}. Make that a plain JSON file named info.json."
        return (
            f"It has only {abridged(names, 6)}. If it is a partial copy of a LeRobot dataset, "
            "download meta/ too. If it is in another format, convert it or set this dataset's "
            "format."
        )
    if archives := [name for name in held if name.endswith(_ARCHIVES)]:
        return f"{archives[0]} is an archive. Unpack it, and give the folder that holds meta/."
    if foreign := [name for name in held if re.search(_OTHER_FORMATS, name)]:
        return f"{foreign[0]} {_foreign_advice(foreign[0])}"
    if not held:
        return "The folder is empty, so nothing has been recorded or copied there."
    return None


def _foreign_advice(name: str) -> str:
    """Returns why a file of `_OTHER_FORMATS` is not read, and what to do."""
    if name.endswith((".bag", ".db3", ".zstd")):
        return (
            "is a ROS bag in another storage than plain MCAP. Convert it with `mcap convert` or "
            "`ros2 bag convert`."
        )
    if name.endswith(".zarr"):
        return "has no .zgroup or zarr.json. Copy it again, with its hidden files."
    if ".tfrecord" in name:
        return "is a shard of RLDS. Set path to its folder, which must also hold features.json."
    return (
        "is in no built-in format. Convert it with ingest.write_dataset, or set this dataset's "
        "format to an ingest.EpisodeSource that reads it."
    )


def _meant_path(store: Store) -> str:
    """Returns what a local path that does not exist may have been meant as, or nothing."""
    if store.is_remote:
        return ""
    folder, name = posixpath.split(store.path())
    hints = ""
    with suppress(OSError):
        if close := difflib.get_close_matches(name, os.listdir(folder), n=1, cutoff=0.8):
            hints = f" Did you mean {posixpath.join(folder, close[0])}?"
    if re.fullmatch(r"\w[\w.-]*/[\w.@-]+", given := os.path.relpath(store.path())):
        hints += f" For a dataset on the Hub, write hf://{given}."
    return hints


def _datasets_below(store: Store, kind: pafs.FileType) -> Iterator[str]:
    """Yields the locations of the datasets in a folder's subfolders, breadth first."""
    folders = [""] if kind == pafs.FileType.Directory else []
    for folder in itertools.islice(folders, _FOLDERS):
        if folder and store.exists(f"{folder}/{INFO}"):
            yield store.label(folder)
            continue
        entries = store.entries(folder)
        if folder and format_of_folder(store.subfolder(folder), [e.base_name for e in entries]):
            yield store.label(folder)
            continue
        for entry in entries:
            name = posixpath.join(folder, entry.base_name)
            if entry.is_file and name.endswith(".zarr.zip"):
                yield store.label(name)
            elif entry.type == pafs.FileType.Directory and folder.count("/") < _LEVELS - 1:
                folders.append(name)


def _dataset_above(store: Store) -> str | None:
    location = store.location.rstrip("/")
    for _ in range(_LEVELS):
        location = posixpath.dirname(location)
        # A bucket, or a repository on the Hub, has no parent.
        if location.count("/") < {"file": 1, "hf": 3}.get(store.scheme, 2):
            break
        with suppress(IngestError):
            if any(map(replace(store, location=location).exists, (INFO, "meta/episode_ends"))):
                return location
    return None


def misplaced(
    store: Store, name: str, setting: str, templates: Collection[tuple[Template, str]]
) -> DataError | None:
    """Returns the error for an absent file if the files near it are named in another way.

    `templates` has the path template `setting` of meta/info.json, with each key that may fill it.
    """
    missing = f"{store.label(name)} is missing, but there is"
    with suppress(IngestError):
        if store.exists(name):
            return None
        if elsewhere := _in_other_folder(store, name):
            return DataError(f"{missing} {elsewhere}")
        folder, strays, count = name, list[str](), 0
        while not count and "/" in folder:
            folder = posixpath.dirname(folder)
            strays, count = _strays(store, folder, tuple(templates))
        stem, suffix = posixpath.splitext(name)
        renamed = [stray for stray in strays if stray.startswith(f"{stem}.")]
        alike = [stray for stray in strays if stray.endswith(suffix)]
        is_all_stray = len(strays) == count
        if packed := [s for s in (strays if is_all_stray else renamed) if s.endswith(_ARCHIVES)]:
            return DataError(f"{missing} {packed[0]}. Unpack it.")
        if example := renamed or (alike if is_all_stray else []):
            return DataError(
                f"{missing} {example[0]}, which does not fit {setting} in {INFO}. Make {setting} "
                "name the files as they are stored, or rename them."
            )
    return None


def _in_other_folder(store: Store, name: str) -> str | None:
    """Returns where a file is and what to do, if its top folder is renamed, moved or packed."""
    top, _, rest = name.partition("/")
    if not rest or store.exists(top):
        return None
    for entry in store.entries()[:_FOLDERS]:
        entry_name = entry.base_name
        if entry_name.startswith(f"{top}.") and entry_name.endswith(_ARCHIVES):
            return f"{entry_name}. Unpack it."
        is_other = entry.type == pafs.FileType.Directory and entry_name not in _TOP_FOLDERS
        for folder in (entry_name, f"{entry_name}/{top}") if is_other else ():
            if store.exists(f"{folder}/{rest}"):
                return f"{folder}/{rest}. Rename {folder}/ to {top}/."
    return None


# A camera without files fails in every episode, and a listing may take seconds.
@cachetools.cached(
    cachetools.LRUCache(16),
    key=lambda store, *rest: (store.run_id, store.location, *rest),
    lock=threading.Lock(),
)
def _strays(
    store: Store, folder: str, templates: tuple[tuple[Template, str], ...]
) -> tuple[list[str], int]:
    """Returns the files below `folder` that fit no template, and how many files it has in all."""
    found = [name for name in store.files_under(folder) if not name.endswith(_PARTIAL)]
    patterns = [template.pattern(key) for template, key in templates]
    return [name for name in found if not any(p.fullmatch(name) for p in patterns)], len(found)
