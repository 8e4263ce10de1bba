"""Reads an MCAP file once, and keeps all but its pictures: times, numbers, text and places.

The summary has an entry for each topic, and the arrays are named after its number, T:

    chunks              Each `PackedChunk`.
    T/times             Each message's log time and stamp.
    T/places            A camera's: each picture's chunk, offset and size.
    T/headers           A video's: each packet's `Header`, and the number of its parameter sets.
    T/PATH/B/values     Block B of a field.
    T/PATH/B/messages   The messages that have that block, unless all do.
    T/PATH/texts        A text field's distinct values, as JSON.
"""

import json
from array import array
from typing import Any

import numpy as np

from ingest.datasets.mcap import images
from ingest.datasets.mcap.messages import FieldCollector, Fields, decoder_for, fields_of, pop_stamp
from ingest.datasets.mcap.records import Message, Walk
from ingest.datasets.recordings.scans import Scan
from ingest.storage.files import File
from ingest.video import h264

_NO_FRAME = 0, 0, 0, -1  # The header of a packet that holds only parameter sets.


def scan_file(file: File) -> Scan:
    """Scans a file. A message that cannot be used is a fault of its topic alone.

    Raises:
        DataError: The container is damaged.
    """
    if not file.size:  # A recorder leaves this if it dies before it first writes to the disk.
        return Scan({"is_finished": False, "metadata": {}, "topics": {}})
    walk, topics = Walk(file), dict[str, _Topic]()
    for message in walk.messages():
        if (name := message.channel.topic) not in topics:
            topics[name] = _Topic(message.schema.name if message.schema else "")
        topics[name].add(message)
    arrays, entries = {"chunks": np.array(walk.chunks, np.int64)}, {}
    for number, (name, topic) in enumerate(topics.items()):
        if topic.is_empty:
            continue
        entry, own = topic.finish()
        entries[name] = entry | {"number": number}
        arrays |= {f"{number}/{key}": values for key, values in own.items()}
    summary = {"is_finished": walk.is_finished, "metadata": walk.metadata, "topics": entries}
    return Scan(summary, arrays)


class _Topic:
    """Collects one topic's messages, up to the first that cannot be used."""

    def __init__(self, kind: str) -> None:
        self._kind, self._count = kind, 0
        self._fault: str | None = None  # The rest of a sentence that starts with the topic.
        self._times, self._places, self._headers = array("q"), array("q"), array("q")
        self._fields, self._packets = FieldCollector(), h264.HeaderReader()
        self._form: images.Form | None = None
        self._setups: dict[bytes, int] = {}

    @property
    def is_empty(self) -> bool:
        return not (self._count or self._fault)

    def add(self, message: Message) -> None:
        if self._fault:
            return
        schema = message.schema
        about = (schema.name, schema.encoding, schema.data) if schema else ("", "", b"")
        if isinstance(decode := decoder_for(message.channel.message_encoding, *about), str):
            self._fault = f"has messages {decode}"
            return
        try:
            fields = fields_of(decode(message.data))
            stamp = pop_stamp(fields, message.log_time)
        except Exception as error:  # The decoders raise errors of many kinds.
            self._fault = f"has a message, number {self._count}, that does not decode ({error})"
            return
        is_picture = bool(self._places) or (not self._count and images.is_camera(fields))
        if is_picture and not fields.get("data", True):  # A driver sends this if it got no frame.
            return
        try:
            if is_picture:
                self._add_picture(message, fields)
            else:
                self._fields.add(self._count, fields)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            self._fault = f"has in message {self._count} {error}"
            return
        self._times.extend((message.log_time, stamp))
        self._count += 1

    def finish(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Returns the topic's entry in the summary, and its arrays."""
        if self._places and self._form is None:
            self._fault = self._fault or "has no picture that decodes"
        arrays, fields = {"times": np.array(self._times).reshape(-1, 2)}, {}
        if self._form:
            arrays["places"] = np.array(self._places).reshape(-1, 3)
            arrays["headers"] = np.array(self._headers).reshape(-1, 5)
        for path, column in self._fields.columns().items():
            names = [block.names for block in column.blocks]
            fields[path] = {
                "dtype": column.dtype,
                "shape": column.shape,
                "blocks": names,
                "fault": column.fault,
            }
            for number, block in enumerate(column.blocks):
                arrays[f"{path}/{number}/values"] = block.values
                if len(block.messages) != self._count:
                    arrays[f"{path}/{number}/messages"] = block.messages
            if column.texts:
                arrays[f"{path}/texts"] = np.frombuffer(json.dumps(column.texts).encode(), np.uint8)
        entry = {"type": self._kind, "fault": self._fault, "form": self._form, "fields": fields}
        return entry | {"setups": [setup.hex() for setup in self._setups]}, arrays

    def _add_picture(self, message: Message, fields: Fields) -> None:
        form, data = images.examine(fields)
        if self._headers or (form and form.storage == images.H264):
            form = self._add_packet(form, data)
        if form and self._form and self._form.height and form != self._form:
            raise ValueError(f"{form}, where the earlier ones have {self._form}")
        self._form = form or self._form
        data = message.data if isinstance(fields["data"], str) else data
        self._places.extend((message.chunk, message.offset + _find(data, message.data), len(data)))

    def _add_packet(self, form: images.Form | None, data: bytes) -> images.Form:
        """Notes an H.264 packet's header. Returns the form, with its size once that is known."""
        if form is None or form.storage != images.H264:
            raise ValueError("a still image, where the earlier ones have H.264")
        header, sets = self._packets.read(data), self._packets.parameter_sets
        if sets and sets not in self._setups:
            height, width, _ = h264.parse_setup(sets)
            form = form._replace(height=height, width=width)
            self._setups[sets] = len(self._setups)
        elif self._form:
            form = form._replace(height=self._form.height, width=self._form.width)
        self._headers.extend((*(header or _NO_FRAME), self._setups.get(sets, -1)))
        return form


def _find(part: bytes, whole: bytes) -> int:
    """Returns where a field's bytes lie in their message. Any copy of them will do."""
    at = whole.find(part[:64])
    return at if whole.startswith(part, at) else whole.index(part)
