"""Reads GR00T's meta/modality.json, which gives features and slices names like state.left_arm."""

from dataclasses import dataclass, field
from typing import Any

from ingest.config import Source, limits
from ingest.datasets.json_files import parse_json
from ingest.errors import DataError
from ingest.storage.files import Store

_NAME = "meta/modality.json"
_DEFAULT_KEYS = {
    "state": "observation.state",
    "action": "action",
    "video": "observation.images.{}",
    "annotation": "annotation.{}",
}
PREFIXES = tuple(f"{section}." for section in _DEFAULT_KEYS)


@dataclass(frozen=True)
class Modality:
    """The names that a dataset's modality.json defines."""

    aliases: dict[str, Source] = field(default_factory=dict)
    # By name, what is wrong with an entry. It is raised only if the name is used.
    faults: dict[str, str] = field(default_factory=dict)


def read_modality(store: Store) -> Modality:
    """Reads the file. A dataset without one has no names."""
    modality, label = Modality(), store.label(_NAME)
    raw = parse_json(store, _NAME, limits.INFO_BYTES) if store.exists(_NAME) else {}
    if not isinstance(raw, dict):
        raise DataError(f"{label} is not usable: it holds no JSON object. Correct the file.")
    for section, default in _DEFAULT_KEYS.items():
        entries = raw.get(section)
        for entry_name, entry in entries.items() if isinstance(entries, dict) else ():
            name = f"{section}.{entry_name}"
            try:
                modality.aliases[name] = _source(entry, default.format(entry_name))
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                reason = f"it lacks {error}" if isinstance(error, KeyError) else error
                modality.faults[name] = (
                    f"{label} is not usable for {name}: {reason}. Correct the entry."
                )
    return modality


def _source(entry: dict[str, Any], default_key: str) -> Source:
    indices = range(entry["start"], entry["end"]) if "start" in entry else None
    if indices is not None and not indices:
        raise ValueError("it ends before it starts")
    return Source(
        key=entry.get("original_key") or default_key,
        indices=tuple(indices[: limits.VECTOR_WIDTH]) if indices else None,
    )
