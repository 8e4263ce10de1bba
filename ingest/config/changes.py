"""Lists the settings in which two configs differ, and applies them to another."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ingest.config.load import given_settings
from ingest.config.schema import Config

ABSENT: Any = object()
Path = tuple[str | int, ...]
# By section: the depth at which values are replaced whole, as a `source` has several spellings.
_DEPTHS = {"mixture": 5, "sample": 4}


@dataclass(frozen=True)
class Change:
    """One setting's new value. A `value` of None removes the setting."""

    path: Path
    value: Any

    def __str__(self) -> str:
        value = "removed" if self.value is None else json.dumps(self.value, ensure_ascii=False)
        return f"{'.'.join(map(str, self.path))}: {value}"


def settings_tree(config: Config) -> dict[str, Any]:
    """Returns the given settings as plain data, in which episode numbers stay numbers as keys."""
    tree = given_settings(config)
    for entry in tree["mixture"]["datasets"]:
        if ranges := entry.get("frame_ranges"):
            entry["frame_ranges"] = {int(episode): spans for episode, spans in ranges.items()}
    return tree


def changes_between(old: Config, new: Config) -> list[Change]:
    """Returns the smallest changes that turn one config into another with the same datasets."""
    return list(_differences(settings_tree(old), settings_tree(new), ()))


def apply_changes(tree: dict[str, Any], changes: Iterable[Change]) -> dict[str, Any]:
    """Edits nested dicts that share no part, and returns them."""
    for change in changes:
        node: Any = tree
        for step in change.path[:-1]:
            if isinstance(node, dict) and node.get(step := stored_key(node, step)) is None:
                node[step] = {}
            node = node[step]
        if change.value is None:
            node.pop(stored_key(node, change.path[-1]), None)
        else:
            node[stored_key(node, change.path[-1])] = change.value
    return tree


def value_at(tree: Any, path: Path) -> Any:
    """Returns the value at a path of nested dicts and lists, or `ABSENT`."""
    for step in path:
        if isinstance(tree, dict):
            tree = tree.get(stored_key(tree, step), ABSENT)
        else:
            tree = tree[int(step)] if isinstance(tree, list) else ABSENT
    return tree


def stored_key(mapping: Any, key: str | int) -> Any:
    """Returns a key as the mapping spells it, since a number may be in quotes."""
    return key if key in mapping else next((k for k in mapping if str(k) == str(key)), key)


def _differences(old: Any, new: Any, path: Path) -> Iterator[Change]:
    if old == new:
        return
    is_leaf = bool(path) and len(path) >= _DEPTHS.get(str(path[0]), 2)
    if path == ("mixture", "datasets"):
        for number, pair in enumerate(zip(old, new, strict=True)):
            yield from _differences(*pair, (*path, number))
    elif isinstance(old, dict) and isinstance(new, dict) and not is_leaf:
        for key in {**new, **old}:
            yield from _differences(old.get(key), new.get(key), (*path, key))
    else:
        yield Change(path, new)
