"""Finds the bags among a folder's files. A rosbag2 folder is one bag, however it is split."""

import posixpath
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ruamel.yaml import YAMLError

from ingest.config import limits
from ingest.config.yaml_text import parse_yaml
from ingest.datasets.recordings.layouts import in_natural_order, natural_key
from ingest.errors import ConfigError, DataError
from ingest.storage.files import File, Store

METADATA, _ROOT_KEY = "metadata.yaml", "rosbag2_bagfile_information"
_REINDEX = "Correct it, or write it again with `ros2 bag reindex`."


@dataclass(frozen=True)
class BagFiles:
    """The files of one bag, in order."""

    names: list[str]
    is_closed: bool = False  # A metadata.yaml lists them, so their recorder stopped properly.
    facts: Mapping[str, Any] = field(default_factory=dict)
    fault: str | None = None


def read_metadata(file: File) -> dict[str, Any] | None:
    """Returns the `files` and `facts` of a rosbag2 metadata.yaml, or None if it is another's.

    Raises:
        DataError: It is damaged, or its bag is stored in a way that is not read.
    """
    text = file.read(0, limits.INFO_BYTES).decode("utf-8-sig", "replace")
    if _ROOT_KEY not in text:
        return None
    try:
        about = parse_yaml(text)[_ROOT_KEY]
        names, facts = about["relative_file_paths"], dict(about.get("custom_data") or {})
        if not (isinstance(names, list) and names and all(isinstance(n, str) for n in names)):
            raise ValueError
    except (YAMLError, ValueError, KeyError, TypeError, AttributeError, ConfigError):
        raise DataError(f"{file.label} does not list a bag's files. {_REINDEX}") from None
    storage, mode = about.get("storage_identifier") or "mcap", about.get("compression_mode")
    if storage != "mcap" or str(mode or "none").lower() != "none":
        how = f"as {storage}" if storage != "mcap" else f"with compression_mode {mode}"
        raise DataError(
            f"{file.label} says that its bag is stored {how}. Convert it to plain MCAP with "
            "`ros2 bag convert`."
        )
    return {"files": names, "facts": {str(key): str(value) for key, value in facts.items()}}


def find_bags(store: Store, names: Collection[str], metadata: Mapping[str, Any]) -> list[BagFiles]:
    """Groups the `names` of MCAP files into bags, in natural order.

    `metadata` has, by the name of each metadata.yaml, what `read_metadata` returned or raised.
    Without one, the files that are named like their folder's splits are grouped tentatively.
    """
    by_folder: dict[str, list[str]] = {posixpath.dirname(name): [] for name in metadata}
    for name in in_natural_order(names):
        by_folder.setdefault(posixpath.dirname(name), []).append(name)
    bags: list[BagFiles] = []
    for folder, present in by_folder.items():
        listing = posixpath.join(folder, METADATA)
        bags += _bags_in(store, listing, metadata.get(listing), present)
    return sorted(bags, key=lambda bag: natural_key(bag.names[0]))


def _bags_in(store: Store, listing: str, about: Any, present: list[str]) -> Iterator[BagFiles]:
    folder = posixpath.dirname(listing)
    base = posixpath.basename(store.path(folder))
    try:
        if isinstance(about, DataError):
            raise about
        if about:
            listed = [_listed(store, listing, base, path, present) for path in about["files"]]
            splits = list(dict.fromkeys(listed))
        else:
            pattern = re.compile(rf"{re.escape(base)}_\d+\.mcap")
            splits = [name for name in present if pattern.fullmatch(posixpath.basename(name))]
    except DataError as error:
        yield BagFiles(present[:1] or [listing], fault=str(error))
        return
    if splits:
        yield BagFiles(splits, bool(about), about["facts"] if about else {})
    grouped = set(splits)
    yield from (BagFiles([name]) for name in present if name not in grouped)


def _listed(store: Store, listing: str, base: str, path: str, present: list[str]) -> str:
    """Returns the name of a file that a metadata.yaml lists. It must lie beside that."""
    own = path.removeprefix("./").removeprefix(f"{base}/")  # Early releases name the folder too.
    if "/" in own or "\\" in own or own == "..":
        raise DataError(
            f"{store.label(listing)} lists {path!r}, which leads outside its folder. {_REINDEX}"
        )
    if (name := posixpath.join(posixpath.dirname(listing), own)) not in present:
        raise DataError(
            f"{store.label(listing)} lists {path!r}, which is missing. Restore that file, or write "
            "the list again with `ros2 bag reindex`."
        )
    return name
