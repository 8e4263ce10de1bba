"""Scans a shard once, and then reads single lists and pictures from it.

A record's checksum covers the whole episode. The scan verifies it, and notes a checksum for each
list and each picture, so that those are verified whenever they are read alone.

The scan's summary has an entry for each record. Its arrays are:

    lists     [records, step features, 5]: the fields of `_List`
    pictures  [pictures, 3]: each one's offset in its list, its size and its checksum
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from ingest.arrays import Ints
from ingest.datasets.episodes import as_written
from ingest.datasets.pictures import Picture, size_of
from ingest.datasets.recordings.scans import Scan
from ingest.datasets.rlds import values
from ingest.datasets.rlds.records import BYTES_LIST, UNSET, example_lists, read_records, values_of
from ingest.datasets.rlds.specs import STEPS, Spec
from ingest.datasets.rlds.tasks import find_tasks
from ingest.errors import DataError
from ingest.storage.files import File
from ingest.video.clips import merge_ranges

_IMAGE_STARTS = b"\xff\xd8\xff", b"\x89PNG"
_WRONG_KIND = -1  # In place of a list's number of values.
_FACT_VALUES, _FACT_BYTES = 64, 16 << 10  # Anything larger is no fact.
_GAP_BYTES = 1024  # Pieces that are this close are read together.


class _List(NamedTuple):
    offset: int = 0
    size: int = 0
    checksum: int = 0
    values: int = 0  # How many strings or numbers it has.
    first_picture: int = -1  # Its first row in `pictures`.


@dataclass(frozen=True)
class Schema:
    """What a scan depends on, besides the shard."""

    specs: Mapping[str, Spec]  # The features that can be read, by path.
    task_keys: Sequence[str]

    @cached_property
    def columns(self) -> dict[str, int]:
        """The step features, each with its place in the array `lists`."""
        return {key: at for at, key in enumerate(k for k in self.specs if k.startswith(STEPS))}


def scan_shard(file: File, schema: Schema) -> Scan:
    """Returns a shard's index. Its summary has these keys:

    records  For each its length, tasks and facts, or else the text of its fault.
    rest     Why no record was found after those, unless the file ends there.
    binary   The features of strings that are not text: "binary", or the size of their images.
    """
    entries, rest, binary = list[Any](), None, dict[str, Any]()
    lists, pictures, count = [], [np.zeros((0, 3), np.uint32)], 0
    with closing(read_records(file)) as records:
        for offset, record in records:
            if offset is None:
                rest = str(record)
                break
            found = [_List()] * len(schema.columns)
            if isinstance(record, DataError):
                entries.append(str(record))
            else:
                try:
                    found, rows, entry, strings = _Example(record, schema).scan(offset, count)
                except ValueError as error:
                    entries.append(str(_unusable(f"record {len(entries)} of {file.label}", error)))
                else:
                    entries.append(entry)
                    pictures.append(rows)
                    count, binary = count + len(rows), strings | binary
            lists.append(np.array(found, np.int64))
            del record  # The next one may be as large.
    summary = {"records": entries, "rest": rest, "binary": binary}
    return Scan(summary, {"lists": np.array(lists, np.int64), "pictures": np.concatenate(pictures)})


class _Example:
    """A whole record in memory. It raises `ValueError` if that is malformed."""

    def __init__(self, record: bytes, schema: Schema) -> None:
        self._record, self._schema, stored = record, schema, example_lists(record)
        self._lists = {key: stored.get(s.stored_key, UNSET) for key, s in schema.specs.items()}
        if not any(schema.specs[key].stored_key in stored for key in schema.columns):
            raise ValueError("it has none of the steps' features")
        self._first_strings: dict[str, bytes] = {}

    def scan(self, offset: int, first_picture: int) -> tuple[Any, ...]:
        """Returns its rows of both arrays, its entry, and its strings that are not text."""
        lists, pictures = self._index(offset, first_picture)
        return lists, pictures, self._entry(lists), self._binary()

    def _index(self, offset: int, first_picture: int) -> tuple[list[_List], NDArray[np.uint32]]:
        record, view, lists, pictures = self._record, memoryview(self._record), [], list[Any]()
        for key in self._schema.columns:
            spec, (kind, (start, stop)) = self._schema.specs[key], self._lists[key]
            if kind != values.list_kind(spec):
                lists.append(_List(values=_WRONG_KIND if stop > start else 0))
                continue
            spans = values_of(record, (start, stop))
            count = values.count_values(spec, record, spans)
            if spec.is_text:
                self._first_strings[key] = next((record[a:b] for a, b in spans if b > a), b"")
            if spec.is_picture or self._first_strings.get(key, b"").startswith(_IMAGE_STARTS):
                lists.append(_List(offset + start, 0, 0, count, first_picture + len(pictures)))
                steps = values.step_spans(spec, record, spans)
                pictures += [(a - start, b - a, _checksum(view[a:b])) for a, b in steps]
            else:
                checksum = _checksum(view[start:stop])
                lists.append(_List(offset + start, stop - start, checksum, count))
        return lists, np.array(pictures, np.uint32).reshape(-1, 3)

    def _entry(self, lists: Sequence[_List]) -> tuple[int, list[str], list[Any]]:
        """Returns the number of steps that most of its lists have, its tasks and its facts."""
        specs, columns = self._schema.specs, self._schema.columns
        steps = {key: lists[at].values / _per_step(specs[key]) for key, at in columns.items()}
        votes = Counter(int(count) for count in steps.values() if count > 0 and count.is_integer())
        if not votes and any(steps.values()):
            raise ValueError("none of its lists has the declared type and shape")
        length = max(votes, key=lambda count: (votes[count], count), default=0)

        def read(key: str) -> NDArray[Any] | None:
            if steps.get(key) not in (None, 0, length):
                raise ValueError(f"it has {length:,} steps, but {steps[key]:g} of {key!r}")
            return self._decode(key)

        tasks, _ = find_tasks(self._schema.task_keys, read)
        return length, tasks, [self._fact(key) for key in specs if key not in columns]

    def _binary(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, first in self._first_strings.items():
            try:
                first.decode()
            except UnicodeError:
                found[key] = (first.startswith(_IMAGE_STARTS) and size_of(first)) or "binary"
        return found

    def _decode(self, key: str) -> NDArray[Any] | None:
        spec, (kind, span) = self._schema.specs[key], self._lists[key]
        if kind != values.list_kind(spec) or span[0] == span[1]:
            return None
        try:
            return values.decode_list(spec, self._record, span)
        except ValueError as error:
            raise ValueError(f"of {key!r}, {error}") from None

    def _fact(self, key: str) -> Any:
        spec, (_, (start, stop)) = self._schema.specs[key], self._lists[key]
        if spec.encoding != "image" and spec.size <= _FACT_VALUES and stop - start <= _FACT_BYTES:
            with suppress(ValueError):  # It is null, since most facts are never used.
                if (found := self._decode(key)) is not None and len(found) == 1:
                    return as_written(found.ravel() if spec.size == 1 else found).tolist()[0]
        return None


@dataclass(frozen=True)
class IndexedRecord:
    """Reads parts of one episode's record, by its shard's index."""

    file: File
    scan: Scan
    schema: Schema
    number: int  # Its place in the shard.
    length: int

    def has(self, key: str) -> bool:
        """Returns whether it has values of a step feature, of the declared type."""
        return key in self.schema.columns and self._list(key).values > 0

    def require(self, key: str) -> _List:
        """Returns a step feature's list, and raises unless that has a value for each step."""
        found, spec = self._list(key), self.schema.specs[key]
        if found.values == self.length * _per_step(spec):
            return found
        shape = f"{spec.dtype} {list(spec.shape)} with the encoding {spec.encoding}"
        if found.values == _WRONG_KIND:
            problem = f"it is declared as {shape}, but stored as another type"
        elif found.values % _per_step(spec):
            problem = f"its {found.values:,} values are not {self.length:,} steps of {shape}"
        else:
            steps = found.values // _per_step(spec)
            problem = f"it has {steps:,} steps, but the episode's other lists have {self.length:,}"
        raise _unusable(self._label(key), problem)

    def read(self, keys: Sequence[str]) -> dict[str, NDArray[Any]]:
        """Reads whole lists of numbers or text."""
        lists = sorted((self.require(key), key) for key in keys)
        for found, key in lists:
            if found.first_picture >= 0:
                raise _unusable(self._label(key), "it holds images, and not text")
        arrays = {}
        for (_, key), data in zip(lists, self._pieces([f[:3] for f, _ in lists]), strict=True):
            with _naming(self._label(key)):
                arrays[key] = values.decode_list(self.schema.specs[key], data, (0, len(data)))
        return arrays

    def pictures(self, key: str, frames: Ints) -> list[Picture]:
        """Reads some steps of a camera, which are ascending."""
        found, spec = self.require(key), self.schema.specs[key]
        if found.first_picture < 0:
            raise _unusable(self._label(key), "it holds no images")
        rows = self.scan.arrays["pictures"][found.first_picture + frames].tolist()
        pieces = list(self._pieces([(found.offset + start, *rest) for start, *rest in rows]))
        with _naming(self._label(key)):
            return [values.decode_picture(spec, data) for data in pieces]

    def _list(self, key: str) -> _List:
        return _List(*self.scan.arrays["lists"][self.number, self.schema.columns[key]].tolist())

    def _label(self, key: str) -> str:
        return f"{key!r} in record {self.number} of {self.file.label}"

    def _pieces(self, pieces: Sequence[tuple[int, ...]]) -> Iterator[bytes]:
        """Reads and verifies pieces, each an offset, a size and a checksum, in ascending order."""
        ranges = [(offset, offset + size) for offset, size, _ in pieces]
        for start, stop, members in merge_ranges(ranges, _GAP_BYTES):
            data = self.file.read(start, stop - start)
            for at, count, checksum in (pieces[member] for member in members):
                if _checksum(piece := data[at - start : at - start + count]) != checksum:
                    place = f"record {self.number}, at byte {at:,},"
                    raise self.file.damaged("TFRecord", f"{place} has a wrong checksum")
                yield piece


def _per_step(spec: Spec) -> int:
    """Returns how many of a list's values make one step."""
    return 1 if values.list_kind(spec) == BYTES_LIST else spec.size


def _checksum(data: bytes | memoryview) -> int:
    return xxhash.xxh3_64_intdigest(data) & 0xFFFFFFFF


def _unusable(label: str, problem: object) -> DataError:
    return DataError(
        f"{label} cannot be read: {problem}. Correct features.json if that is wrong, or else "
        "write the episode again."
    )


@contextmanager
def _naming(label: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise _unusable(label, error) from None
