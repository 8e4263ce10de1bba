"""Finds every stream that a dataset lacks, and the features that could stand for it."""

import difflib
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from ingest.catalog.bindings import Binding, FeatureResolver, MissingSourceError
from ingest.catalog.streams import stream_kind
from ingest.config import Config, StreamConfig
from ingest.datasets.choose import open_source
from ingest.datasets.extras import Extras
from ingest.datasets.file_cache import FileCache
from ingest.datasets.lerobot.info import Info
from ingest.errors import IngestError

_NOUNS = {"rgb": "cameras", "depth": "depth cameras", "number": "numbers", "string": "text"}
_CAMERA_WORDS = "image", "video", "cam"


@dataclass
class Offer:
    """What one dataset has, from its meta/info.json alone."""

    number: int
    name: str
    info: Info
    extras: Extras
    names: FeatureResolver
    useless: Collection[str]  # Stored features that were offered, and failed.
    bindings: dict[str, Binding] = field(default_factory=dict)
    lacking: dict[str, str] = field(default_factory=dict)  # By stream: why it has no source.

    def bind(self, streams: Mapping[str, StreamConfig], own_sources: Mapping[str, Any]) -> None:
        for name, stream in streams.items():
            try:
                self.bindings[name] = self.names.bind(name, stream, None)
            except MissingSourceError as error:
                if not stream.optional or name in own_sources:
                    self.lacking[name] = error.problem
            except IngestError:
                continue  # Opening the dataset will report this.

    def binding_of(self, keys: list[str]) -> Binding:
        return self.names.bind("", StreamConfig.model_validate({"source": keys}), None)

    def unused(self, kind: str) -> list[str]:
        """The features of a kind that no stream takes yet."""
        taken = {part.feature.key for binding in self.bindings.values() for part in binding.parts}
        taken.update(self.useless)
        features = {key: self.binding_of([key]).feature for key in self.names.default_streams()}
        return [
            key
            for key, feature in features.items()
            if stream_kind(feature) == kind and feature.key not in taken and key != "timestamp"
        ]


def read_offer(config: Config, number: int, name: str, useless: Collection[str]) -> Offer | None:
    """None if the dataset cannot be opened that far. Opening it in full will then say why."""
    dataset = config.mixture.datasets[number]
    try:
        source = open_source(config, number)
        extras = Extras(source, FileCache(config.loader))
        return Offer(
            number,
            name,
            source.info,
            extras,
            FeatureResolver(source.info, dataset, extras),
            useless,
        )
    except IngestError:
        return None


def kind_of(name: str, stream: StreamConfig, offers: list[Offer]) -> str:
    """What the stream holds in most datasets. If none has it, its settings and names tell."""
    found = Counter(stream_kind(o.bindings[name].feature) for o in offers if name in o.bindings)
    if found:
        return found.most_common(1)[0][0]
    words = " ".join([name, *_keys(name, stream)]).lower()
    is_numbers = stream.pad_to or stream.normalize or stream.delta
    if stream.size or (not is_numbers and any(word in words for word in _CAMERA_WORDS)):
        return "depth" if "depth" in words else "rgb"
    return "number"


def choose_sources(
    offer: Offer, streams: Mapping[str, StreamConfig], kinds: Mapping[str, str]
) -> dict[str, list[str]]:
    """For the streams that the dataset lacks, the unused features whose names are most alike.

    Any camera may stand for another. Numbers do only if they are called alike, since a reward in
    place of an action would train without a fault.
    """
    scored = []
    for name in offer.lacking:
        wanted = [name, *_keys(name, streams[name])]
        unused = offer.unused(kinds[name])
        if kinds[name] in ("rgb", "depth"):
            scored += [(_likeness(wanted, key), name, [key]) for key in unused]
        elif alike := [key for key in unused if any(_stem(w) in key.lower() for w in wanted)]:
            # Such as action.left_arm and action.right_arm, which together are the action.
            parts = [key for key in alike if any(key.startswith(f"{w}.") for w in wanted)]
            is_flat = all(len(offer.binding_of([key]).shape) <= 1 for key in parts)
            if len(parts) > 1 and is_flat and kinds[name] == "number":
                scored.append((2.0, name, parts))
            scored += [(_likeness(wanted, key), name, [key]) for key in alike]
    chosen: dict[str, list[str]] = {}
    for _, name, keys in sorted(scored, key=lambda entry: -entry[0]):
        if name not in chosen and not any(set(keys) & set(other) for other in chosen.values()):
            chosen[name] = keys
    return chosen


def explain(offer: Offer, name: str, kind: str, chosen: list[str] | None) -> str:
    unused, problem = offer.unused(kind), offer.lacking[name]
    if useless := [key for key in sorted(offer.useless) if _kind_in(offer, key) == kind]:
        problem += f" Too few episodes of {' and '.join(useless)} can be read."
    if not unused:
        return f"{problem} It has no other {_NOUNS[kind]}."
    listed = f"{problem} Its unused {_NOUNS[kind]}: {', '.join(unused)}."
    if not chosen:
        return f"{listed} If one of them is this stream, name it in the dataset's sources."
    return f"{listed} The lines below take {' and '.join(chosen)}. Change that if it is wrong."


def _kind_in(offer: Offer, key: str) -> str:
    return stream_kind(offer.info.features[key])


def _keys(name: str, stream: StreamConfig) -> list[str]:
    return [source.key for source in stream.source] if stream.source else [name]


def _stem(key: str) -> str:
    return key.rpartition(".")[2].lower().removesuffix("s")


def _likeness(wanted: list[str], key: str) -> float:
    """From 0 to 1. A camera on a wrist sees something else than any other, whatever its name."""
    ratio = max(difflib.SequenceMatcher(None, _stem(w), _stem(key)).ratio() for w in wanted)
    is_placed_alike = any("wrist" in w.lower() for w in wanted) == ("wrist" in key.lower())
    return (ratio + is_placed_alike) / 2
