"""Sets values by their paths, for `key=value` overrides and for `Config.replace`."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from pydantic import BaseModel
from ruamel.yaml import YAMLError

from ingest.config.bounds import TOO_DEEP
from ingest.config.secrets import may_hold_secrets, redact_override
from ingest.config.yaml_text import parse_yaml, redact_syntax_error
from ingest.errors import ConfigError

_STEP = re.compile(r"\[([^]]*)\]|([^.[]+)")  # A step in brackets may contain dots.


def with_override(tree: Any, override: str) -> Any:
    """Returns a copy of a config with an override applied, as it is typed on a command line."""
    key, equals, text = override.lstrip("-").partition("=")
    if not (key and equals):
        raise ConfigError(
            f"The override {redact_override(override)!r} is not of the form key=value, "
            "such as loader.batch_size=64."
        )
    try:
        return with_setting(tree, key, _parse_value(key, text))
    except ConfigError:
        raise
    except RecursionError:
        raise ConfigError(TOO_DEEP) from None
    except (YAMLError, TypeError, ValueError) as error:
        is_sensitive = may_hold_secrets(override)
        reason = redact_syntax_error(error) if is_sensitive else str(error).splitlines()[0]
        raise ConfigError(
            f"Cannot apply the override {redact_override(override)!r}: {reason}. The value is YAML."
        ) from None


def _parse_value(key: str, text: str) -> Any:
    """Parses a value as YAML. SQL is taken as it is typed, since YAML would misread its quotes."""
    if not key.endswith((".where", ".frame_weight")):
        return parse_yaml(text)
    with suppress(YAMLError):
        value = parse_yaml(text)
        is_quoted = (
            isinstance(value, str) and text[:1] in "'\"" and not re.fullmatch(r"[\w.]+", value)
        )
        if value is None or is_quoted:
            return value
    return text


def with_setting(tree: Any, path: str | tuple[str | int, ...], value: Any) -> Any:
    """Returns a copy of a config, or of its nested dicts, with one value set. It is not validated.

    Only the sections along the path are copied, as dicts. The rest are shared with `tree`.
    """
    if isinstance(path, str):
        path = tuple(bracketed or plain for bracketed, plain in _STEP.findall(path))
    steps = [str(step) for step in path]
    try:
        return _with_value(tree, steps, value)
    except LookupError as error:
        raise ConfigError(f"Cannot set {redact_override('.'.join(steps))}: {error}.") from None


def _with_value(node: Any, steps: Sequence[str], value: Any) -> Any:
    """Returns a copy of `node` with the value at `steps` set, or raises `LookupError`."""
    if not steps:
        return value
    step, *rest = steps
    if isinstance(node, list | tuple):
        if step == "*":
            return [_with_value(entry, rest, value) for entry in node]
        if not (step.removeprefix("-").isdecimal() and -len(node) <= int(step) < len(node)):
            raise LookupError(f"a list of {len(node)} has no such entry. Entries count from 0")
        index = int(step) % len(node)
        return [*node[:index], _with_value(node[index], rest, value), *node[index + 1 :]]
    if isinstance(node, BaseModel):
        given = {key: getattr(node, key) for key in node.model_fields_set}
        return given | {step: _with_value(dict(node).get(step), rest, value)}
    if not isinstance(node, Mapping):  # A short form, such as `source: cam`, becomes a section.
        node = None
    if step == "*":
        return node and {key: _with_value(entry, rest, value) for key, entry in node.items()}
    entries = dict(node or {})
    key, rest = _split_key(entries, steps)
    return entries | {key: _with_value(entries.get(key), rest, value)}


def _split_key(entries: Mapping[Any, Any], steps: Sequence[str]) -> tuple[Any, list[str]]:
    """Splits off the longest key that exists, since a key such as observation.state has dots."""
    keys = {str(key): key for key in entries}
    max_steps = 1 + max((name.count(".") for name in keys), default=0)
    for count in range(min(len(steps), max_steps), 0, -1):
        if (name := ".".join(steps[:count])) in keys:
            return keys[name], list(steps[count:])
    return steps[0], list(steps[1:])
