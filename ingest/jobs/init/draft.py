"""A config in the making, with the comments that explain it."""

import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from ingest.config import Config

# The keys that lead to a setting. A dataset is ("datasets", its name).
Place = tuple[str, ...]


class Setting(str):
    """A comment that is a line of YAML, which takes effect once its `# ` is deleted."""


@dataclass
class Draft:
    """A config, and by place the paragraphs that are written above a setting."""

    config: Config
    comments: dict[Place, list[str]] = field(default_factory=dict)
    # By dataset name: what the config leaves out or tolerates. The command prints these too.
    notices: dict[str, list[str]] = field(default_factory=dict)

    def comment(self, place: Place, text: str) -> None:
        self.comments.setdefault(place, []).append(text)

    def guess(self, place: Place, reason: str, alternatives: Sequence[str] = ()) -> None:
        """Marks a setting as a guess."""
        self.comment(place, f"Guess: {reason}")
        for alternative in alternatives:
            self.comment(place, f"  or: {alternative}")

    def notify(self, dataset: str, key: str, text: str) -> None:
        """Records something that the user has to know, above one of a dataset's settings."""
        self.comment(("datasets", dataset, key), text)
        self.notices.setdefault(dataset, []).append(text)

    def set_datasets(self, settings: Mapping[str, Mapping[str, Any]]) -> None:
        """Adds settings to the datasets' entries, by name."""
        entries = [
            entry.model_dump(exclude_unset=True) | dict(settings.get(entry.name or "", {}))
            for entry in self.config.mixture.datasets
        ]
        self.config = self.config.replace({"mixture.datasets": entries})


def inline(value: Any) -> str:
    """Returns JSON data as YAML on one line."""
    yaml, text = YAML(), io.StringIO()
    yaml.default_flow_style, yaml.width = True, 2**31
    yaml.dump({"v": _quoted(value)}, text)
    return text.getvalue().removeprefix("{v: ").removesuffix("}\n")


def _quoted(value: Any) -> Any:
    """Puts unusual text in double quotes, the only style in which any text survives."""
    if isinstance(value, dict):
        return {_quoted(key): _quoted(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return list(map(_quoted, value))
    is_unusual = isinstance(value, str) and not re.fullmatch(r"(?:[\w./-]|:/)+", value)
    return DoubleQuotedScalarString(value) if is_unusual else value


def as_source(keys: Sequence[str]) -> str | list[str]:
    """Returns keys in the form that a `source` has."""
    return keys[0] if len(keys) == 1 else list(keys)
