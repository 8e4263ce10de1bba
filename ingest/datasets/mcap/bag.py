"""One bag: the scans of its files joined, with each feature's messages on one clock."""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingest.arrays import Ints
from ingest.datasets.mcap import clocks, video
from ingest.datasets.mcap.clocks import Clocks, Recorded
from ingest.datasets.mcap.features import Offer, is_housekeeping, offers_of
from ingest.datasets.mcap.images import H264, Form
from ingest.datasets.mcap.messages import joined_by_name
from ingest.datasets.recordings.scans import Scan
from ingest.datasets.sync import usual_interval
from ingest.errors import DataError, did_you_mean

_REMEDY = "Leave that topic out of sample.streams, or add the episode to exclude_episodes."
_SHORT_TEXT = 2000


@dataclass(frozen=True)
class Series:
    """Those dimensions of a feature that come in the same messages."""

    names: tuple[str, ...] | None  # None if it has no names. It is then the only series.
    times: Ints  # In no particular order.
    values: NDArray[Any]  # By message. A camera's are indices into its `Camera`.


@dataclass(frozen=True)
class Camera:
    """A camera's usable messages."""

    form: Form
    times: Ints
    places: Ints  # For all of the topic's messages: the file's number, chunk, offset and size.
    packets: video.Packets | None  # A video's. `times` are then those of its packets.


class Bag:
    """The scans of a bag's files, in order. `label` names it in messages."""

    def __init__(self, label: str, scans: Sequence[Scan], chosen: Clocks | None = None) -> None:
        self.label, self.scans, self.clocks = label, scans, chosen or Clocks((), None)
        # By topic: each file that has it, by number, with its entry there.
        self._parts: dict[str, list[tuple[int, Any]]] = {}
        for number, scan in enumerate(scans):
            for topic, entry in scan.summary["topics"].items():
                self._parts.setdefault(topic, []).append((number, entry))

    @property
    def nbytes(self) -> int:
        return sum(scan.nbytes for scan in self.scans)

    @cached_property
    def offers(self) -> dict[str, Offer]:
        """Its features by key. A topic that cannot be read has one, which says why."""
        found: dict[str, Offer] = {}
        for topic, parts in self._parts.items():
            kind = parts[0][1]["type"]
            fields = {path: field for _, entry in parts for path, field in entry["fields"].items()}
            found |= dict(offers_of(topic, kind, fields))
            if not fields and any(entry["form"] or entry["fault"] for _, entry in parts):
                found[topic] = Offer(topic, (), "", not is_housekeeping(kind))
        return found

    def recorded(self, topic: str) -> Recorded:
        return Recorded(*_joined(self._arrays(topic, "times")).T)

    def times(self, topic: str) -> Ints:
        """Returns the time of each of a topic's messages."""
        stamped, reference = self.clocks
        translator = self.recorded(reference) if reference else None
        return clocks.message_times(self.recorded(topic), topic in stamped, translator)

    def series(self, key: str) -> list[Series]:
        """Returns a feature's messages.

        Raises:
            DataError: The bag lacks the feature, or it is faulty.
        """
        offer = self._offer(key)
        if not offer.paths:
            times = self.camera(key).times
            return [Series(None, times, np.arange(len(times)))]
        times = self.times(offer.topic)
        if len(offer.paths) == 1:
            return self._field(offer.topic, offer.paths[0], times)
        return [
            Series((path.removeprefix(offer.prefix),), one.times, one.values[:, None])
            for path in offer.paths
            for one in self._field(offer.topic, path, times)
        ]

    def dtype(self, key: str) -> str:
        """Returns a feature's type in this bag. It raises as `series` does."""
        offer = self._offer(key)
        return str(self._first_field(offer)["dtype"]) if offer.paths else "image"

    def camera(self, key: str) -> Camera:
        """Returns a camera's messages. It raises as `series` does."""
        parts = self._parts[topic := self._offer(key).topic]
        if not all(entry["form"] for _, entry in parts):
            raise self.fault(topic, "is no camera, as it is in other bags")
        forms = [Form(*entry["form"]) for _, entry in parts]
        form, *others = dict.fromkeys([f for f in forms if f.height] or forms)
        if others:
            raise self.fault(topic, f"changes from {form} to {others[0]} between its files")
        by_file = zip(parts, self._arrays(topic, "places"), strict=True)
        places = _joined([np.insert(some, 0, number, axis=1) for (number, _), some in by_file])
        times = self.times(topic)
        if form.storage != H264:
            return Camera(form, times, places, None)
        headers, setups = [some.copy() for some in self._arrays(topic, "headers")], list[bytes]()
        for (_, entry), some in zip(parts, headers, strict=True):
            some[some[:, 4] >= 0, 4] += len(setups)
            setups += map(bytes.fromhex, entry["setups"])
        try:
            packets = video.decodable(_joined(headers), setups, self.recorded(topic).log, times)
        except ValueError as error:
            raise self.fault(topic, str(error)) from None
        return Camera(form, times[packets.messages], places, packets)

    def overview(self, by_log_time: Collection[str]) -> dict[str, Any]:
        """Chooses the clocks, and returns as JSON all that opening a dataset needs of the bag."""
        sound = [t for t, parts in self._parts.items() if not any(e["fault"] for _, e in parts)]
        sensors = [t for t in sound if not is_housekeeping(self._parts[t][0][1]["type"])] or sound
        recorded = {topic: self.recorded(topic) for topic in sound}
        self.clocks, notes = clocks.choose_clocks(recorded, sensors, by_log_time)
        features, spanning = {}, []
        for key, offer in self.offers.items():
            series: list[Series] = []
            with suppress(DataError):  # It is raised if a sample needs the feature.
                series = self.series(key)
            features[key] = self._describe(offer, series)
            if offer.topic in sensors and len(offer.paths) < 2:
                for one in series:  # A video's first messages may come before its first keyframe.
                    every = one.times if offer.paths else self.times(offer.topic)
                    spanning.append((int(every.min()), one.times))
        span = clocks.row_span(spanning) if spanning else None
        return {"clocks": self.clocks, "span": span, "notes": notes, "features": features}

    def fault(self, name: str, text: str) -> DataError:
        """Returns the error for a topic or a feature. `text` continues a sentence about it."""
        return DataError(f"in {self.label}, {name!r} {text}. {_REMEDY}")

    def _describe(self, offer: Offer, series: list[Series]) -> dict[str, Any]:
        """Returns a feature's declaration, its usual interval, and its text if it has only one."""
        entries = [entry for _, entry in self._parts[offer.topic]]
        intervals = [found for one in series if (found := usual_interval(one.times))]
        about = {"topic": offer.topic, "is_declared": offer.is_declared, "is_sound": bool(series)}
        about["interval"] = max(intervals, default=None)
        forms = [Form(*entry["form"]) for entry in entries if entry["form"]]
        if form := next((form for form in forms if form.height), None):
            if series and form.storage == H264 and (packets := self.camera(offer.topic).packets):
                about["interval"] = packets.interval
            return about | {"declared": form.declaration(), "channels": form.channels}
        if not offer.paths:
            fault = next((e["fault"] for e in entries if e["fault"]), "has no keyframe")
            return about | {"declared": {"dtype": f"a topic of {entries[0]['type']} that {fault}"}}
        field = self._first_field(offer)
        names = [name for one in series for name in one.names or ()]
        declared = {"dtype": field["dtype"], "shape": list(field["shape"]) or [1]}
        if names:
            declared |= {"shape": [len(names)], "names": names}
        if series and field["dtype"] == "string":
            text, *others = dict.fromkeys(series[0].values)
            about["text"] = None if others or len(text) > _SHORT_TEXT else text
        return about | {"declared": declared}

    def _first_field(self, offer: Offer) -> Any:
        found = (entry["fields"].get(offer.paths[0]) for _, entry in self._parts[offer.topic])
        return next(filter(None, found))

    def _offer(self, key: str) -> Offer:
        topic = max((t for t in self._parts if f"{key}.".startswith(f"{t}.")), key=len, default="")
        if fault := next((e["fault"] for _, e in self._parts.get(topic, ()) if e["fault"]), None):
            raise self.fault(topic, fault)
        if key not in self.offers:
            listed = [name for name, offer in self.offers.items() if offer.is_declared]
            raise DataError(
                f"{self.label} has no message of {key!r}, though other bags do. "
                f"{did_you_mean(key, listed)} {_REMEDY}"
            )
        return self.offers[key]

    def _field(self, topic: str, path: str, times: Ints) -> list[Series]:
        """Joins a field's blocks. In a split bag, each file has its own order of joints."""
        pieces, first, kinds = [], 0, set()
        for number, entry in self._parts[topic]:
            arrays, stem = self.scans[number].arrays, f"{entry['number']}/{path}"
            count, field = len(arrays[f"{entry['number']}/times"]), entry["fields"].get(path)
            if field and field["fault"]:
                raise self.fault(f"{topic}.{path}", field["fault"])
            for block, names in enumerate(field["blocks"] if field else ()):
                values = arrays[f"{stem}/{block}/values"]
                if field["dtype"] == "string":
                    values = np.array(json.loads(arrays[f"{stem}/texts"].tobytes()), object)[values]
                own = times[first : first + count][arrays.get(f"{stem}/{block}/messages", ...)]
                pieces.append(Series(names and tuple(names), own, values))
                kinds.add((field["dtype"], None if names else values.shape[1:]))
            first += count
        if len(kinds) > 1:
            raise self.fault(f"{topic}.{path}", "changes its length or its type between files")
        if len(pieces) == 1:
            return pieces
        if pieces[0].names is None:
            times, values = _joined([p.times for p in pieces]), _joined([p.values for p in pieces])
            return [Series(None, times, values)]
        runs = [(piece.names or (), piece.times, piece.values) for piece in pieces]
        return [Series(*joined) for joined in joined_by_name(runs)]

    def _arrays(self, topic: str, name: str) -> list[NDArray[Any]]:
        return [self.scans[n].arrays[f"{e['number']}/{name}"] for n, e in self._parts[topic]]


def _joined(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
