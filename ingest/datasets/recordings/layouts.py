"""Recognises a format of recordings from what lies at a path. It imports no format's library."""

import itertools
import posixpath
import re
from collections.abc import Collection, Iterable

import pyarrow.fs as pafs

from ingest.errors import ConfigError
from ingest.storage.files import File, Store

# The formats of which a dataset is any number of files, in a folder and its subfolders.
SUFFIXES = {"hdf5": (".hdf5", ".h5", ".hdf", ".he5"), "mcap": (".mcap",)}
_SIGNATURES = {b"\x89HDF\r\n\x1a\n": "hdf5", b"\x89MCAP": "mcap"}
_REPLAY_BUFFERS = ("replay_buffer.zarr", "replay_buffer.zarr.zip")
_LEROBOT_FOLDERS = {"meta", "meta_data"}
# So many folders are listed in each order to find a recording, and so many for another format.
_SEARCHED_FOLDERS, _COMPARED_FOLDERS = 40, 8


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Returns a sort key by which episode_2 comes before episode_10."""
    parts = re.split(r"([0-9]{1,100})", name)
    return [int(part) if at % 2 else part for at, part in enumerate(parts)], name


def in_natural_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=natural_key)


def recognise(store: Store) -> str | None:
    """Returns the format of the recordings at a path, or None if it holds none.

    Raises:
        ConfigError: A folder holds recordings, and also data of another format.
    """
    kind = store.info().type
    if kind != pafs.FileType.Directory:
        return format_of_file(store) if kind == pafs.FileType.File else None
    folders, found, other = [store], list[str](), None
    for number, folder in enumerate(itertools.islice(folders, 2 * _SEARCHED_FOLDERS)):
        if found and number > _COMPARED_FOLDERS:
            break
        entries = folder.entries()
        names = [entry.base_name for entry in entries]
        if (whole := format_of_folder(folder, names)) or _LEROBOT_FOLDERS & {*names}:
            if not found:
                return whole if folder is store else None  # Else this is a folder of datasets.
            other = folder.location
            break
        found += [name for name in formats_among(names) if name not in found]
        # Breadth first, and then depth first, since a level may have thousands of folders.
        at = len(folders) if number < _SEARCHED_FOLDERS else number + 1
        folders[at:at] = [folder.subfolder(e.base_name) for e in entries if not e.is_file]
    if other or found[1:]:  # To read only a part of the folder would be a silent loss.
        held = f"{' and '.join(found)} files" + (f", and {other}" if other else "")
        raise ConfigError(
            f"{store.location} holds {held}. "
            "Give each dataset its own path, as `ingest init` does, or say which files to read: "
            f"{', or '.join(f'format: {name}' for name in found)}."
        )
    return found[0] if found else None


def formats_among(names: Collection[str]) -> list[str]:
    """Returns the formats of `SUFFIXES` that some of these file names have."""
    return [kind for kind, ends in SUFFIXES.items() if any(n.lower().endswith(ends) for n in names)]


def format_of_file(store: Store) -> str | None:
    """Returns the format of the single file that `store` is, by its name or its first bytes."""
    name = posixpath.basename(store.path())
    if found := formats_among([name]):
        return found[0]
    if name.lower().endswith(".zarr.zip"):
        return "zarr"
    file = File(store, "")
    head = file.read(0, 8)
    if head.startswith(b"PK\x03\x04"):  # A zip's last bytes list its members.
        listed = file.read(max(0, file.size - (64 << 10)), 64 << 10) + file.read(0, 4 << 10)
        return "zarr" if re.search(rb"\.zarray|\.zgroup|zarr\.json", listed) else None
    return next((kind for start, kind in _SIGNATURES.items() if head.startswith(start)), None)


def format_of_folder(store: Store, names: Collection[str]) -> str | None:
    """Returns "rlds" or "zarr" if a folder with these entries is one dataset of that format."""
    if rlds_folder(store, names) is not None:
        return "rlds"
    return None if zarr_root(store, names) is None else "zarr"


def rlds_folder(store: Store, names: Collection[str]) -> str | None:
    """Returns the folder of the shards: "" or, of version folders such as 1.0.0, the latest.

    `names` are the entries of `store`.
    """
    if "features.json" in names and any(
        name == "dataset_info.json" or ".tfrecord" in name for name in names
    ):
        return ""
    versions = in_natural_order(name for name in names if re.fullmatch(r"\d+\.\d+\.\d+", name))
    return next((v for v in reversed(versions) if store.exists(f"{v}/features.json")), None)


def zarr_root(store: Store, names: Collection[str]) -> str | None:
    """Returns the name of a folder's Zarr group, which may be a zip, or "" if it is one itself.

    `names` are the entries of `store`.
    """
    if "zarr.json" in names or ({"data", "meta"} & {*names} and store.exists(".zgroup")):
        return ""
    return next((name for name in _REPLAY_BUFFERS if name in names), None)
