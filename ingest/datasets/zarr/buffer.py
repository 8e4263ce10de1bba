"""Finds the arrays and the episodes of a replay buffer."""

import posixpath
from collections import Counter
from dataclasses import dataclass

import numpy as np

from ingest.arrays import Ints
from ingest.datasets.episodes import as_written
from ingest.datasets.features import STANDARD_COLUMNS
from ingest.datasets.file_cache import FileCache
from ingest.datasets.info import parsing
from ingest.datasets.zarr.arrays import ZarrArray
from ingest.datasets.zarr.members import METADATA_FILES, Members
from ingest.datasets.zarr.metadata import Metadata, parse_metadata
from ingest.errors import DataError

_ENDS = "meta/episode_ends"
_MAX_DEPTH, _MAX_EPISODES = 8, 50_000_000


@dataclass(frozen=True)
class Buffer:
    """A buffer's metadata."""

    arrays: dict[str, Metadata]  # By key: the path below data/.
    faults: dict[str, str]  # By key: why an array's metadata cannot be read.
    ends: Ints

    @classmethod
    def read(cls, files: FileCache, members: Members) -> "Buffer":
        ends, arrays, faults = _read_ends(files, members), {}, {}
        for path, found in _find_arrays(members, "data").items():
            key = path.removeprefix("data/")
            key = path if key in STANDARD_COLUMNS else key
            if isinstance(found, DataError):
                faults[key] = str(found)
            elif found.shape:
                arrays[key] = found
        if not arrays:
            nothing = f"{members.label('data')} holds no arrays. Restore or download them."
            raise DataError(next(iter(faults.values()), nothing))
        return cls(arrays, faults, ends)

    @property
    def rows(self) -> int:
        """The number of rows that most arrays have, or that the episodes end at if some have it."""
        counts = Counter(metadata.shape[0] for metadata in self.arrays.values())
        return int(self.ends[-1]) if self.ends[-1] in counts else counts.most_common(1)[0][0]

    def rows_of(self, episode: int) -> tuple[int, int]:
        """Returns an episode's first row, and the row after its last."""
        return int(self.ends[episode - 1]) if episode else 0, int(self.ends[episode])

    def facts(self, files: FileCache, members: Members) -> dict[str, list[object]]:
        """Returns the other arrays below meta/ that have a number or a string for each episode."""
        facts = {}
        for path, found in _find_arrays(members, "meta").items():
            if isinstance(found, DataError) or found.shape != self.ends.shape or path == _ENDS:
                continue
            if found.dtype.kind in "biufSUO" and not found.is_pickled:
                array = ZarrArray(files, members, path, path, found, found.omits_chunks)
                values = as_written(array.read(0, len(self.ends))).tolist()
                texts = [v.decode(errors="replace") if type(v) is bytes else v for v in values]
                facts[path.removeprefix("meta/")] = texts
        return facts


def path_of(key: str) -> str:
    """Returns the path of a feature's array."""
    is_renamed = key.startswith("data/") and key.removeprefix("data/") in STANDARD_COLUMNS
    return key if is_renamed else f"data/{key}"


def _read_ends(files: FileCache, members: Members) -> Ints:
    label = members.label(_ENDS)
    if (metadata := _read_metadata(members, _ENDS)) is None:
        raise DataError(
            f"{label} is missing, so this is no replay buffer. Restore it, or add an array with "
            "the running total of the episodes' lengths."
        )
    shape, remedy = metadata.shape, "Give it the running total of the episodes' lengths."
    if metadata.dtype.kind not in "iuf" or len(shape) != 1 or shape[0] > _MAX_EPISODES:
        raise DataError(f"{label} is {metadata.dtype} {list(shape)}. {remedy}")
    if not shape[0]:
        raise DataError(f"{label} lists no episodes. Check the path.")
    array = ZarrArray(files, members, _ENDS, _ENDS, metadata)
    for slab in range(array.grid[0]):
        if not all(array.pieces(slab)):
            raise DataError(f"{array.why_missing(slab, 0)}. Restore or download it.")
    stated = array.read(0, shape[0])
    with np.errstate(invalid="ignore"):
        ends: Ints = stated.astype(np.int64)
    if len(wrong := np.flatnonzero((np.diff(ends, prepend=0) < 0) | (ends != stated))):
        at = int(wrong[0])
        start = ends[at - 1] if at else 0
        raise DataError(
            f"{label} has episode {at} start at {start} and end at {stated[at]}. {remedy}"
        )
    return ends


def _find_arrays(members: Members, group: str) -> dict[str, Metadata | DataError]:
    """Returns the metadata of each array below a group, by its path."""
    found: dict[str, Metadata | DataError] = {}
    for name in members.names_below(group) if group.count("/") < _MAX_DEPTH else ():
        path = posixpath.join(group, name)
        try:
            metadata = _read_metadata(members, path)
        except DataError as error:
            found[path] = error
            continue
        found |= {path: metadata} if metadata else _find_arrays(members, path)
    return found


def _read_metadata(members: Members, path: str) -> Metadata | None:
    """Returns None if there is no array at `path`."""
    for name in METADATA_FILES:
        if (content := members.read(f"{path}/{name}")) is not None:
            attributes = members.read(f"{path}/.zattrs") if name == ".zarray" else None
            with parsing(members.label(f"{path}/{name}")):
                return parse_metadata(content, attributes)
    return None
