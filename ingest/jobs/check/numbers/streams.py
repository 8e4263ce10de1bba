"""Tells which streams hold the robot's actions and state, and names them in messages."""

import math
from collections.abc import Mapping, Sequence

from ingest.catalog import DatasetEntry
from ingest.catalog.dimension_names import DimensionNames

# By role: the usual names of its stream or feature, and failing those, the words in them.
_ROLES = {
    "action": ({"action", "actions"}, ("action",)),
    "state": ({"state", "observation.state"}, ("state", "joint", "qpos", "proprio")),
}
_MAX_WIDTH = 1024  # A wider stream is a point cloud or an embedding, and no trajectory.


def number_streams(dataset: DatasetEntry) -> list[str]:
    """Lists the streams of numbers that are narrow enough to look at dimension by dimension."""
    return [
        name
        for name, binding in dataset.bindings.items()
        if binding.feature.kind == "number" and 0 < math.prod(binding.shape) <= _MAX_WIDTH
    ]


def motion_roles(dataset: DatasetEntry) -> dict[str, str]:
    """Returns the role of each stream of actions or state. A reward or a force may well spike."""
    names = {
        name: {name.lower(), dataset.bindings[name].feature.key.lower()}
        for name in number_streams(dataset)
        if dataset.bindings[name].dtype != "bool"
    }
    roles: dict[str, str] = {}
    for role, (usual, words) in _ROLES.items():
        free = [name for name in names if name not in roles]
        chosen = [name for name in free if names[name] & usual] or [
            name
            for name in free
            if any(word in text for word in words for text in names[name])
            and not any(text.startswith("annotation") for text in names[name])
        ]
        roles |= dict.fromkeys(chosen, role)
    return roles or {name: "state" for name in names if dataset.bindings[name].shape}


def streams_by_role(roles: Mapping[str, str]) -> dict[str, list[str]]:
    return {role: [name for name in roles if roles[name] == role] for role in roles.values()}


def quoted(names: Sequence[str]) -> str:
    return " with ".join(map(repr, names))


def dimension_label(names: DimensionNames, at: int) -> str:
    name = names[at % len(names)] if names else None
    return f"dimension {at}" + (f" ({name.text})" if name and not name.is_generic else "")
