"""Merges what the bags say: the dataset's features, their usual intervals, and its warnings."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any, Literal

from ingest.datasets.sync import SECOND
from ingest.errors import abridged

_NUMBERS = re.compile(r"\d[\d.e+-]*")


@dataclass(frozen=True)
class Merged:
    """A feature as most bags have it."""

    topic: str
    declared: dict[str, Any]
    is_declared: bool
    channels: Literal["rgb", "bgr"] | None  # A camera's stated order of colours.
    interval_s: float | None  # The usual time between its messages.

    @property
    def is_camera(self) -> bool:
        return self.declared["dtype"] in ("image", "video")

    @property
    def is_text(self) -> bool:
        return bool(self.declared["dtype"] == "string")


@dataclass
class _Votes:
    first: Mapping[str, Any]
    forms: Counter[str] = field(default_factory=Counter)  # As JSON, with the names sorted.
    order: dict[str, None] = field(default_factory=dict)  # The names, as they first appear.
    intervals: list[int] = field(default_factory=list)


class Survey:
    """Takes each bag's overview in turn, and keeps little of it."""

    def __init__(self) -> None:
        self._votes: dict[str, _Votes] = {}
        # By topic and cause: an example, and the episodes.
        self._notes: dict[tuple[str, str], tuple[str, list[int]]] = {}

    def add(self, episode: int, label: str, overview: Mapping[str, Any], is_used: bool) -> None:
        """Adds a bag. One that is left out still counts for the order of joints, and for rates.

        So excluding an episode changes neither the dimensions nor the limits of the others.
        """
        for key, about in overview["features"].items():
            votes, declared = self._votes.setdefault(key, _Votes(about)), dict(about["declared"])
            if "names" in declared and "channels" not in about:
                votes.order |= dict.fromkeys(declared["names"])
                declared["names"] = sorted(declared["names"])
            form = json.dumps([declared, about.get("channels")])
            votes.forms[form] += 1 if is_used and about["is_sound"] else 1e-9 * about["is_sound"]
            votes.intervals += [about["interval"]] if about["interval"] else []
        for topic, text in overview["notes"] if is_used else ():
            self.note(episode, topic, f"In {label}, {topic!r} {text}", _NUMBERS.sub("", text))

    def note(self, episode: int, topic: str, text: str, cause: str) -> None:
        self._notes.setdefault((topic, cause), (text, []))[1].append(episode)

    def features(self) -> dict[str, Merged]:
        """Returns each feature by key. Of forms that are equally common, the widest is taken."""
        found = {}
        for key, votes in self._votes.items():
            forms = [(count, json.loads(form)) for form, count in votes.forms.items()]
            declared, channels = max(forms, key=lambda f: (f[0], len(f[1][0].get("names", ()))))[1]
            if votes.order and "names" in declared:
                names = set(declared["names"])
                declared["names"] = [name for name in votes.order if name in names]
            interval_s = median(votes.intervals) / SECOND if votes.intervals else None
            topic, is_declared = votes.first["topic"], votes.first["is_declared"]
            found[key] = Merged(topic, declared, is_declared, channels, interval_s)
        return found

    def warnings(self, features: Mapping[str, Merged]) -> list[str]:
        found = [
            f"episode{'s' * (len(episodes) > 1)} {abridged(episodes, 8)}: {text}"
            for text, episodes in self._notes.values()
        ]
        for key, merged in features.items():
            kept = merged.declared.get("names", ())
            if merged.is_declared and (
                spare := [n for n in self._votes[key].order if n not in kept]
            ):
                found.append(f"{key!r} leaves out {abridged(spare, 8)}, which most bags lack.")
        return found


def facts_of(records: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
    """Returns a bag's metadata by key, and by `record_key` for a key that an earlier record has."""
    facts: dict[str, str] = {}
    for record, values in records.items():
        for key, text in values.items() if record != "rosbag2" else ():
            facts[f"{record}_{key}" if key in facts else key] = text
    return facts


def typed_facts(bags: Sequence[Mapping[str, str]]) -> list[dict[str, Any]]:
    """Converts each key that is a number in all bags, or a boolean. Others stay as written."""
    typed = [{key: _typed(text) for key, text in facts.items()} for facts in bags]
    kinds: dict[str, set[type]] = {}
    for facts in typed:
        for key, value in facts.items():
            kinds.setdefault(key, set()).add(type(value))
    plain = {key for key, found in kinds.items() if found == {bool} or found <= {int, float}}
    return [
        {key: values[key] if key in plain else text for key, text in facts.items()}
        for facts, values in zip(bags, typed, strict=True)
    ]


def _typed(text: str) -> Any:
    """Reads a number or a boolean, since metadata records hold only text."""
    plain = text.strip().lower()
    is_value = re.fullmatch(r"true|false|-?(0|[1-9]\d{0,17})(\.\d+)?(e[+-]?\d{1,2})?", plain)
    return json.loads(plain) if is_value else text
