"""Refuses a config that is too large or too deep, before anything walks or copies it."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from ruamel.yaml.nodes import MappingNode, SequenceNode

from ingest.config import limits
from ingest.errors import ConfigError

TOO_DEEP = (
    f"The config nests over {limits.CONFIG_DEPTH} levels deep, or an alias contains itself. "
    "Flatten it."
)


def require_bounded(tree: Any) -> None:
    """Raises if nested dicts and lists are too deep, or hold too many values."""
    if _count(tree)[0] > limits.CONFIG_VALUES:
        raise ConfigError(
            f"The config has over {limits.CONFIG_VALUES:,} values. Move long lists of episodes or "
            "frames to a side table, and choose by `where`."
        )


def require_bounded_aliases(document: Any) -> None:
    """Raises if a YAML document's aliases repeat too many values.

    It takes the document's nodes, because constructing it would already expand its merge keys.
    """
    expanded, written = _count(document)
    if expanded - written > limits.CONFIG_ALIASED_VALUES:
        raise ConfigError(
            f"The config's aliases repeat over {limits.CONFIG_ALIASED_VALUES:,} values. Use fewer "
            "aliases, or aliases of smaller values."
        )


def _children(node: Any) -> Iterable[Any] | None:
    """Returns the values in a dict, a list or a YAML node, or None for a single value."""
    if isinstance(node, MappingNode):
        return itertools.chain.from_iterable(node.value)
    if isinstance(node, SequenceNode):
        return iter(node.value)
    if isinstance(node, Mapping):
        return node.values()
    return node if isinstance(node, list | tuple) else None


def _count(root: Any) -> tuple[int, int]:
    """Returns the number of values with each alias expanded, and with each counted once."""
    known: dict[int, tuple[int, int, Any]] = {}  # Values, levels and the node itself, by its id.
    written = 0

    def measure(node: Any, depth: int) -> tuple[int, int]:
        nonlocal written
        written += 1
        if (inner := _children(node)) is None:
            return 1, 0
        if id(node) not in known and depth < limits.CONFIG_DEPTH:
            sizes = [measure(child, depth + 1) for child in inner]
            levels = 1 + max((levels for _, levels in sizes), default=0)
            known[id(node)] = 1 + sum(values for values, _ in sizes), levels, node
        if id(node) not in known or depth + known[id(node)][1] > limits.CONFIG_DEPTH:
            raise ConfigError(TOO_DEEP)
        return known[id(node)][:2]

    return measure(root, 0)[0], written
