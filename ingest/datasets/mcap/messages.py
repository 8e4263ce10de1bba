"""Decodes messages by the schemas in their file, and collects each field's values as arrays."""

import functools
import json
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from types import SimpleNamespace
from typing import Any

import numpy as np
from google.protobuf.message import Message as ProtobufMessage
from mcap.records import Schema
from mcap_protobuf.decoder import DecoderFactory as ProtobufDecoders
from mcap_ros2.decoder import DecoderFactory as Ros2Decoders
from numpy.typing import NDArray

from ingest.arrays import Ints
from ingest.config import limits
from ingest.datasets.sync import SECOND

Fields = dict[str, Any]  # One level of a message.
Names = tuple[str, ...]
Run = tuple[Names, Ints, NDArray[Any]]  # Some messages' names, numbers or times, and values.
_STRUCTURES = dict, SimpleNamespace, ProtobufMessage, Mapping
_TIME_FIELDS = ("sec", "nanosec"), ("seconds", "nanos"), ("sec", "nsec")
_STAMP_NUMBERS, _DAY = ("stamp", "timestamp", "stamp_ns", "timestamp_ns"), 86_400 * SECOND
_NAME_LISTS = "name", "joint_names", "names", "interface_names"
_ENTRY_NAMES = "name", "child_frame_id"
# Lists that have a message for each name, as in DynamicJointState, MultiDOFJointState and
# ModelStates. A trajectory's `points` may be as many as its names by chance.
_BY_NAME = (
    "interface_values",
    "transforms",
    "pose",
    "twist",
    "wrench",
    "velocities",
    "accelerations",
)
_JOINT_VALUES = ("position", "positions", "velocity", "velocities", "effort")
_TYPECODES = {float: "d", int: "q", bool: "b"}
_DTYPES = {"d": "float64", "q": "int64", "b": "bool"}
_SCALAR, _TEXT = -1, -2  # In place of a list's length.
_LISTED_ENTRIES = 16  # So many of a list of unnamed messages become fields, such as `points.0`.
_MOST_BYTES = 1024  # A longer string of bytes is a blob, such as a point cloud, and no vector.


@functools.lru_cache(maxsize=256)
def decoder_for(
    encoding: str, name: str, language: str, definition: bytes
) -> Callable[[bytes], Any] | str:
    """Returns the decoder of a message encoding and a schema, or why there is none."""
    if encoding == "json":  # It does not tell 1 from 1.0, so all numbers are floats.
        return functools.partial(json.loads, parse_int=float)
    schema = Schema(id=1, name=name, encoding=language, data=definition)
    for factory in (Ros2Decoders, ProtobufDecoders) if definition else ():
        try:
            if decode := factory().decoder_for(encoding, schema):
                return decode
        except Exception as error:  # The parsers of schemas raise errors of many kinds.
            return f"whose schema does not parse: {error}"
    return f"in {encoding}, with {f'a schema in {language}' if definition else 'no schema'}"


def fields_of(message: Any) -> Fields:
    """Returns a decoded message's fields. In protobuf, an optional one may be absent."""
    if isinstance(message, SimpleNamespace):
        return {name: getattr(message, name) for name in message.__slots__}
    if isinstance(message, ProtobufMessage):
        listed = message.DESCRIPTOR.fields
        present = (f.name for f in listed if not f.has_presence or message.HasField(f.name))
        return {name: getattr(message, name) for name in present}
    if isinstance(message, dict):
        return dict(message)
    if isinstance(message, Mapping):  # A protobuf map, whose order changes between processes.
        return {str(key): message[key] for key in sorted(message)}
    return {"data": message}


def pop_stamp(fields: Fields, log_time: int) -> int:
    """Removes a message's header or stamp, and returns that in nanoseconds, or 0 for none."""
    holders = [fields]
    if isinstance(fields.get("header"), _STRUCTURES):
        holders.insert(0, fields_of(fields.pop("header")))
    for holder in holders:
        for name in ("stamp", "timestamp"):
            time = fields_of(holder[name]) if name in holder else {}
            for seconds, nanos in _TIME_FIELDS:
                if seconds in time and nanos in time:
                    del holder[name]
                    stamp = int(time[seconds]) * SECOND + int(time[nanos])
                    return stamp if 0 < stamp < 2**62 else 0
    numbers = (
        h[name] for h in holders for name in _STAMP_NUMBERS if type(h.get(name)) in (int, float)
    )
    return _in_nanoseconds(next(numbers, 0), log_time)


def _in_nanoseconds(stamp: float, log_time: int) -> int:
    """Converts a bare number, in the one unit in which it is near the log's date. Else it is 0."""
    if 0 < stamp < 2**62 and log_time > 365 * _DAY:
        for unit in (1, 10**3, 10**6, SECOND):
            if abs(stamp * unit - log_time) < _DAY:
                return round(Fraction(stamp) * unit)
    return 0


@dataclass(frozen=True)
class Block:
    """Those dimensions of a field that come in the same messages."""

    names: Names | None  # None if the field names no dimension. It is then the only block.
    messages: Ints  # Ascending numbers among the topic's messages.
    values: NDArray[Any]  # [messages] or [messages, dimensions]. For text, indices into `texts`.


@dataclass(frozen=True)
class Column:
    """All values of one field of a topic."""

    dtype: str
    shape: tuple[int, ...] = ()  # Of the first message's value.
    blocks: list[Block] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    fault: str | None = None  # What is wrong with it, as the rest of a sentence.


class FieldCollector:
    """Gathers the fields of one topic's messages, by their paths, such as `pose.position.x`."""

    def __init__(self) -> None:
        # By path, and then by a message's names and length: the messages' numbers, and the values.
        self._runs: dict[str, dict[tuple[Names | None, int], tuple[array[int], array[Any]]]] = {}
        self._texts: dict[str, dict[str, int]] = {}
        self._faults: dict[str, str] = {}

    def add(
        self, number: int, fields: Fields, prefix: str = "", names: Names | None = None
    ) -> None:
        """Adds a message, or a part of one. A list of `names` also names the lists below it."""
        for key in _NAME_LISTS:
            if key in fields and _is_list_of(fields[key], str) and all(fields[key]):
                names = tuple(fields[key])
        for key, value in fields.items():
            path = prefix + key
            if type(value) in _TYPECODES:
                self._append(number, path, None, _SCALAR, (value,))
            elif isinstance(value, str):
                texts = self._texts.setdefault(path, {})
                self._append(number, path, None, _TEXT, (texts.setdefault(value, len(texts)),))
            elif isinstance(value, _STRUCTURES):
                if path != "layout":  # A MultiArray's, which describes its data.
                    self.add(number, fields_of(value), f"{path}.", names)
            elif isinstance(value, bytes):
                if 0 < len(value) <= _MOST_BYTES:
                    self._append(number, path, None, len(value), list(value))
                elif value:
                    self._refuse(path, f"has {len(value):,} bytes of data")
            elif _is_list_of(value, _STRUCTURES):
                self._add_entries(number, path, value, names)
            elif _is_list_of(value, (float, int)):
                self._append(number, path, names, len(value), value)

    def columns(self) -> dict[str, Column]:
        return {path: self._column(path) for path in self._runs}

    def _add_entries(self, number: int, path: str, entries: Any, names: Names | None) -> None:
        """Adds a list of messages. If each has a name, their numbers are matched by those."""
        is_listed = path.rpartition(".")[2] in _BY_NAME
        if is_listed and names and len(set(names)) == len(names) == len(entries):
            for name, entry in zip(names, entries, strict=True):
                self.add(number, fields_of(entry), f"{path}.{name}.")
            return
        first = fields_of(entries[0])
        key = next((k for k in _ENTRY_NAMES if isinstance(first.get(k), str) and first[k]), None)
        if key is None:
            for at, entry in enumerate(entries[:_LISTED_ENTRIES]):
                self.add(number, fields_of(entry), f"{path}.{at}.", names)
            return
        named: dict[str, list[tuple[str, float]]] = {}
        for entry in map(fields_of, entries):
            for name, value in entry.items():
                if type(value) in _TYPECODES:
                    named.setdefault(name, []).append((str(entry.get(key)), value))
        for name, pairs in named.items():
            joints, values = zip(*pairs, strict=True)
            self._append(number, f"{path}.{name}", joints, len(values), values)

    def _append(
        self, number: int, path: str, names: Names | None, length: int, values: Sequence[Any]
    ) -> None:
        """Appends a list of this `length`, or one value if that is `_SCALAR` or `_TEXT`."""
        if path in self._faults:
            return
        runs = self._runs.get(path) or self._runs.setdefault(path, {})
        if (run := runs.get((names, length))) is None:
            if length > limits.VECTOR_WIDTH:
                return self._refuse(path, f"has {length:,} values, over {limits.VECTOR_WIDTH:,}")
            run = runs[names, length] = array("q"), array(_TYPECODES[type(values[0])])
        run[0].append(number)
        try:
            run[1].extend(values)
        except (TypeError, OverflowError):
            self._refuse(path, f"has a value of another type, or beyond int64, in message {number}")

    def _refuse(self, path: str, fault: str) -> None:
        self._faults.setdefault(path, fault)
        self._runs[path] = {}

    def _column(self, path: str) -> Column:
        if path in self._faults:
            return Column(f"a field that {self._faults[path]}", fault=self._faults[path])
        runs = [
            (names, length, np.array(numbers), np.array(values).reshape(len(numbers), -1))
            for (names, length), (numbers, values) in self._runs[path].items()
        ]
        dtype = _DTYPES[next(iter(self._runs[path].values()))[1].typecode]
        _, length, numbers, values = runs[0]
        shape = () if length < 0 else (length,)
        if all(names and len(set(names)) == len(names) == length for names, length, *_ in runs):
            named = [(names or (), numbers, values) for names, _, numbers, values in runs]
            return Column(dtype, shape, [Block(*run) for run in joined_by_name(named)])
        is_joints = any(run[0] for run in runs) and path.rpartition(".")[2] in _JOINT_VALUES
        if len(runs) > 1 or is_joints:
            return Column(dtype, shape, fault=_explain_lengths(runs))
        block = Block(None, numbers, values if shape else values[:, 0])
        if path in self._texts:
            return Column("string", shape, [block], list(self._texts[path]))
        return Column(dtype, shape, [block])


def _is_list_of(value: Any, kinds: Any) -> bool:
    """Returns whether it is a list, or a repeated field, whose first entry is of these kinds."""
    is_list = hasattr(value, "__len__") and not isinstance(value, (str, bytes, *_STRUCTURES))
    return bool(is_list and len(value) and isinstance(value[0], kinds))


def joined_by_name(runs: Sequence[Run]) -> list[Run]:
    """Regroups runs of messages that list unlike joints, or list them in unlike orders.

    In the result each name is in one run, with those that come in the very same messages.
    """
    runs_of: dict[str, list[int]] = {}
    for at, (names, _, _) in enumerate(runs):
        for name in names:
            runs_of.setdefault(name, []).append(at)
    together: dict[tuple[int, ...], list[str]] = {}
    for name, found in runs_of.items():
        together.setdefault(tuple(found), []).append(name)
    joined = []
    for members, shared in together.items():
        some = [runs[at] for at in members]
        keys = np.concatenate([keys for _, keys, _ in some])
        values = np.concatenate([v[:, [names.index(n) for n in shared]] for names, _, v in some])
        order = np.argsort(keys, kind="stable")
        joined.append((tuple(shared), keys[order], values[order]))
    return joined


def _explain_lengths(runs: list[Any]) -> str:
    for names, length, numbers, _ in runs:
        if names and len(names) != length:
            return f"has {length} values for {len(names)} names in message {numbers[0]}"
        if names and len(set(names)) < length:
            return f"lists a name twice in message {numbers[0]}"
    first, other = runs[0], next((run for run in runs if run[1] != runs[0][1]), None)
    if other is None:
        return f"names its values in some messages and not in others, such as {runs[1][2][0]}"
    if _TEXT in (first[1], other[1]):
        return f"changes between text and numbers in message {other[2][0]}"
    return f"changes its length from {abs(first[1])} to {abs(other[1])} in message {other[2][0]}"
