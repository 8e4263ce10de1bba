"""Finds the streams that a dataset lacks, and the stored features that could supply them."""

import difflib
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from ingest.catalog.bindings import Binding
from ingest.catalog.resolver import FeatureResolver, MissingSourceError
from ingest.catalog.streams import stream_kind
from ingest.config import Config, DatasetConfig, StreamConfig
from ingest.datasets.choose import open_extras, open_source
from ingest.datasets.extras import Extras
from ingest.datasets.file_cache import FileCache
from ingest.datasets.info import Info
from ingest.errors import IngestError
from ingest.jobs.check.dataset_report import DatasetReport

_NOUNS = {"rgb": "cameras", "depth": "depth cameras", "number": "numbers", "string": "text"}
_CAMERA_WORDS = "image", "video", "cam"


@dataclass
class Inventory:
    """The features of one dataset, known from its metadata alone, and the streams that use them."""

    number: int
    entry: DatasetConfig
    report: DatasetReport
    info: Info
    extras: Extras
    rejected: Collection[str]  # Stored features that were proposed, and proved unreadable.
    bindings: dict[str, Binding] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)  # By stream: why it has no source.

    def __post_init__(self) -> None:
        self.name = self.report.name
        self.resolver = FeatureResolver(self.info, self.entry, self.extras)

    def bind(self, streams: Mapping[str, StreamConfig]) -> None:
        """Sorts the streams into `bindings` and `missing`."""
        for name, stream in streams.items():
            try:
                self.bindings[name] = self.resolver.bind(name, stream, None)
            except MissingSourceError as error:
                if not stream.optional or name in self.entry.sources:
                    self.missing[name] = error.problem
            except IngestError:
                continue  # Opening the dataset will report this.

    def binding_of(self, keys: list[str]) -> Binding:
        """Returns the binding that a stream would have with these features as its source."""
        return self.resolver.bind("", StreamConfig.model_validate({"source": keys}), None)

    def unused(self, kind: str) -> list[str]:
        """Returns the features of a kind that no stream uses yet, and that were not rejected."""
        taken = {part.feature.key for binding in self.bindings.values() for part in binding.parts}
        taken.update(self.rejected)
        features = {key: self.binding_of([key]).feature for key in self.resolver.default_streams()}
        return [
            key
            for key, feature in features.items()
            if stream_kind(feature) == kind and feature.key not in taken and key != "timestamp"
        ]

    def choose_sources(
        self, streams: Mapping[str, StreamConfig], kinds: Mapping[str, str]
    ) -> dict[str, list[str]]:
        """Returns, for each missing stream, the unused features with the most similar names.

        Any camera may replace another. Numbers need a similar name, since a reward in place of an
        action would train without any error.
        """
        scored = []
        for name in self.missing:
            names = [name, *_keys(name, streams[name])]
            unused = self.unused(kinds[name])
            if kinds[name] in ("rgb", "depth"):
                scored += [(_similarity(names, key), name, [key]) for key in unused]
            elif similar := [key for key in unused if any(_stem(w) in key.lower() for w in names)]:
                # Parts such as action.left_arm and action.right_arm are joined into one action.
                parts = [key for key in similar if any(key.startswith(f"{w}.") for w in names)]
                is_flat = all(len(self.binding_of([key]).shape) <= 1 for key in parts)
                if len(parts) > 1 and is_flat and kinds[name] == "number":
                    scored.append((2.0, name, parts))
                scored += [(_similarity(names, key), name, [key]) for key in similar]
        chosen: dict[str, list[str]] = {}
        for _, name, keys in sorted(scored, key=lambda entry: -entry[0]):
            if name not in chosen and not any(set(keys) & set(other) for other in chosen.values()):
                chosen[name] = keys
        return chosen

    def explain(self, name: str, kind: str, chosen: list[str] | None) -> str:
        """Returns the message for a missing stream, with the features that could supply it."""
        unused, problem = self.unused(kind), self.missing[name]
        kinds = {key: stream_kind(self.info.features[key]) for key in sorted(self.rejected)}
        if rejected := [key for key in kinds if kinds[key] == kind]:
            problem += f" Too few episodes of {' and '.join(rejected)} can be read."
        if not unused:
            return f"{problem} It has no other {_NOUNS[kind]}."
        listed = f"{problem} Its unused {_NOUNS[kind]}: {', '.join(unused)}."
        if not chosen:
            return f"{listed} If one of them is this stream, name it in the dataset's sources."
        return f"{listed} The lines below take {' and '.join(chosen)}. Change that if it is wrong."


def read_inventory(
    config: Config, number: int, report: DatasetReport, rejected: Collection[str]
) -> Inventory | None:
    """Reads a dataset's features, or returns None. Opening the dataset later reports the error."""
    entry = config.mixture.datasets[number]
    try:
        source = open_source(config, number)
        extras = open_extras(source, FileCache(config.loader))
        return Inventory(number, entry, report, source.info, extras, rejected)
    except IngestError:
        return None


def infer_kind(name: str, stream: StreamConfig, datasets: list[Inventory]) -> str:
    """Returns a stream's kind in most datasets, or a guess from its settings if none has it."""
    found = Counter(stream_kind(d.bindings[name].feature) for d in datasets if name in d.bindings)
    if found:
        return found.most_common(1)[0][0]
    words = " ".join([name, *_keys(name, stream)]).lower()
    is_numbers = stream.pad_to or stream.normalize or stream.delta
    if stream.size or (not is_numbers and any(word in words for word in _CAMERA_WORDS)):
        return "depth" if "depth" in words else "rgb"
    return "number"


def _keys(name: str, stream: StreamConfig) -> list[str]:
    return [source.key for source in stream.source] if stream.source else [name]


def _stem(key: str) -> str:
    return key.rpartition(".")[2].lower().removesuffix("s")


def _similarity(names: list[str], key: str) -> float:
    """Scores from 0 to 1 how well `key` matches any of `names`.

    Half of the score is for whether both or neither are on a wrist, since a wrist camera sees
    something else than any other.
    """
    ratio = max(difflib.SequenceMatcher(None, _stem(w), _stem(key)).ratio() for w in names)
    is_same_mount = any("wrist" in w.lower() for w in names) == ("wrist" in key.lower())
    return (ratio + is_same_mount) / 2
