"""Finds the streams that a dataset lacks, and the stored features that could supply them."""

import difflib
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from ingest.arrays import Floats
from ingest.catalog.bindings import Binding
from ingest.catalog.resolver import FeatureResolver, MissingSourceError
from ingest.catalog.streams import stream_kind
from ingest.config import Config, DatasetConfig, StreamConfig
from ingest.datasets.choose import open_extras, open_source
from ingest.datasets.extras import Extras
from ingest.datasets.features import Feature
from ingest.datasets.file_cache import FileCache
from ingest.datasets.info import Info
from ingest.datasets.recordings.source import RecordingSource
from ingest.errors import DataError, IngestError
from ingest.jobs.check.dataset_report import DatasetReport
from ingest.jobs.check.guesses.cameras import match_cameras
from ingest.jobs.check.guesses.probe import Probe, never_changes
from ingest.jobs.check.guesses.vectors import Role, is_gripper, rank_vectors, whole_role

_NOUNS = {"rgb": "cameras", "depth": "depth cameras", "number": "numbers", "string": "text"}
_CAMERAS = "rgb", "depth"
_CAMERA_WORDS = "image", "video", "cam"


@dataclass
class Inventory:
    """The features of one dataset, and the streams that use them."""

    number: int
    entry: DatasetConfig
    report: DatasetReport
    info: Info
    extras: Extras
    probe: Probe
    rejected: Collection[str]  # Stored features that were proposed, and proved unreadable.
    bindings: dict[str, Binding] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)  # By stream: why it has no source.
    is_recording: bool = False  # Whether its format is a raw one.
    is_rate_unknown: bool = False  # Whether `info.fps` is only a placeholder.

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
        """Returns the features of a kind that no stream uses yet, and that can be read."""
        taken = {part.feature.key for binding in self.bindings.values() for part in binding.parts}
        taken.update(self.unreadable(kind))
        return [key for key, feature in self._features(kind).items() if feature.key not in taken]

    def unreadable(self, kind: str) -> list[str]:
        """Returns the stored keys of the features of a kind that too few episodes have."""
        features = list(self._features(kind).values())
        incomplete = self.probe.incomplete_cameras(features) if kind in _CAMERAS else set()
        lost = {*incomplete, *self.rejected}
        return [f.key for f in features if f.key in lost or self.probe.has_failed(f)]

    def explain_unreadable(self, kind: str) -> str:
        """Returns sentences on the features that `unreadable` lists, or "" if there are none."""
        if not (keys := sorted(self.unreadable(kind))):
            return ""
        cause = next((self.probe.faults[key] for key in keys if key in self.probe.faults), "")
        problem = f"Too few episodes of {' and '.join(keys)} are usable"
        return f"{problem}: {cause}" if cause else f"{problem}."

    def vector_options(self, role: Role) -> list[list[str]]:
        """Returns the sources that could be the state or the action, best first.

        The first one can be read, and changes over time unless none does.
        """
        keys, still = self.unused("number"), []
        options = self._rank(role, keys) or self._rank(role, keys := self.extras.undeclared())
        while options:
            values = {key: self.values(key) for key in options[0]}
            arm = [v for key, v in values.items() if v is not None and not is_gripper(key)]
            if lost := [key for key in values if values[key] is None]:
                keys = [key for key in keys if key not in lost]
                options = [option for option in self._rank(role, keys) if option not in still]
            elif arm and all(map(never_changes, arm)):
                still.append(options.pop(0))
            else:
                break
        aliases = []
        with suppress(DataError):  # A damaged file of aliases only costs these options.
            aliases = [key for key in self.extras.aliases if key not in self.info.features]
        return options + still + self._rank(role, aliases)

    def values(self, key: str) -> Floats | None:
        """Returns some rows of the stored column behind a key, or None if it cannot be read."""
        return self.probe.values(self.binding_of([key]).feature)

    def choose_sources(
        self, streams: Mapping[str, StreamConfig], kinds: Mapping[str, str]
    ) -> dict[str, list[str]]:
        """Returns the best source for each missing stream that has one.

        Numbers that are neither the state nor the action need a similar name, since a reward in
        place of a force would train without any error.
        """
        names = {name: [name, *_keys(name, streams[name])] for name in self.missing}
        chosen: dict[str, list[str]] = {}
        for kind in _CAMERAS:
            if wanted := {name: names[name] for name in names if kinds[name] == kind}:
                if kind == "depth":  # Its kind says so, whatever its name.
                    keys = {_without_depth(key): key for key in self.unused(kind)}
                    wanted = {n: list(map(_without_depth, wanted[n])) for n in wanted}
                else:
                    keys = {key: key for key in self.unused(kind)}
                chosen |= {n: [keys[key]] for n, key in match_cameras(wanted, list(keys)).items()}
        for name in (name for name in names if kinds[name] not in _CAMERAS):
            role = next(filter(None, map(whole_role, names[name])), None)
            if role and kinds[name] == "number":
                options = self.vector_options(role)
            else:
                free = [key for key in self.unused(kinds[name]) if [key] not in chosen.values()]
                options = [[key] for key in _similar(names[name], free)]
            chosen |= {name: options[0]} if options else {}
        return chosen

    def explain(self, name: str, kind: str, chosen: list[str] | None) -> str:
        """Returns the message for a missing stream, with the features that could supply it."""
        unused, problem = self.unused(kind), self.missing[name]
        if unreadable := self.explain_unreadable(kind):
            problem += f" {unreadable}"
        if unused:
            problem += f" Its unused {_NOUNS[kind]}: {', '.join(unused)}."
        if chosen:
            return f"{problem} The best guess for its sources is {' and '.join(chosen)}."
        if not unused:
            return f"{problem} It has no other {_NOUNS[kind]}."
        return f"{problem} If one of them is this stream, name it in the dataset's sources."

    def _features(self, kind: str) -> dict[str, Feature]:
        """Returns the declared features of a kind, by the names that the config uses."""
        keys = [key for key in self.resolver.default_streams() if key != "timestamp"]
        features = {}
        for key in keys:
            with suppress(DataError):  # The source refuses to read it.
                features[key] = self.binding_of([key]).feature
        return {key: feature for key, feature in features.items() if stream_kind(feature) == kind}

    def _rank(self, role: Role, keys: list[str]) -> list[list[str]]:
        columns = {}
        for key in keys:
            with suppress(IngestError):  # An undeclared column or an alias may be of no use.
                feature = (binding := self.binding_of([key])).feature
                if feature.kind == "number" and feature.key not in self.rejected:
                    columns[key] = binding
        return rank_vectors(role, columns)


def read_inventory(
    config: Config, number: int, report: DatasetReport, rejected: Collection[str] = ()
) -> Inventory:
    """Reads a dataset's features, or raises the error that opening it would."""
    entry, source = config.mixture.datasets[number], open_source(config, number)
    extras, probe = open_extras(source, FileCache(config.loader)), Probe(source, config.loader)
    is_raw = isinstance(source, RecordingSource)
    return Inventory(
        number, entry, report, source.info, extras, probe, rejected, is_recording=is_raw
    )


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


def _without_depth(name: str) -> str:
    return name.lower().replace("depth", "")


def _similar(names: list[str], keys: list[str]) -> list[str]:
    """Returns the keys that contain the last part of one of the names, the most similar first."""

    def ratio(key: str) -> float:
        return max(difflib.SequenceMatcher(None, _stem(w), _stem(key)).ratio() for w in names)

    found = [key for key in keys if any(_stem(name) in key.lower() for name in names)]
    return sorted(found, key=ratio, reverse=True)
