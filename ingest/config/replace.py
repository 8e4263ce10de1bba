"""Changes settings by their paths, for `Config.replace`."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from ingest.errors import ConfigError

SettingPath = str | tuple[str | int, ...]


def with_setting(tree: Any, path: SettingPath, value: Any) -> Any:
    """Returns a copy of a config with one value set, not yet validated.

    Only the sections along the path are copied, as dicts. The rest are shared with `tree`.
    """
    steps = path.split(".") if isinstance(path, str) else [str(step) for step in path]
    try:
        return _with_value(tree, steps, value)
    except LookupError as error:
        raise ConfigError(f"Cannot set {'.'.join(steps)}: {error}.") from None


def _with_value(node: Any, steps: Sequence[str], value: Any) -> Any:
    if not steps:
        return value
    step, *rest = steps
    if isinstance(node, list | tuple):
        if step == "*":
            return [_with_value(entry, rest, value) for entry in node]
        if not step.isdecimal() or (index := int(step)) >= len(node):
            raise LookupError(f"a list of {len(node)} has no entry {step}. Entries count from 0")
        return [*node[:index], _with_value(node[index], rest, value), *node[index + 1 :]]
    if isinstance(node, BaseModel):
        given = {key: getattr(node, key) for key in node.model_fields_set}
        return given | {step: _with_value(dict(node).get(step), rest, value)}
    if not isinstance(node, Mapping | None):
        raise LookupError(f"what precedes {step} is a single value")
    if step == "*":
        return node and {key: _with_value(entry, rest, value) for key, entry in node.items()}
    entries = dict(node or {})
    key, rest = _split_key(entries, steps)
    return entries | {key: _with_value(entries.get(key), rest, value)}


def _split_key(entries: Mapping[Any, Any], steps: Sequence[str]) -> tuple[Any, list[str]]:
    """Splits off the longest key that exists, since a key such as observation.state has dots."""
    keys = {str(key): key for key in entries}
    for count in range(len(steps), 0, -1):
        if (name := ".".join(steps[:count])) in keys:
            return keys[name], list(steps[count:])
    return steps[0], list(steps[1:])
