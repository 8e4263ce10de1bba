"""Applies `key=value` overrides, as typed on a command line, to a config's nested dicts."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from ruamel.yaml import YAMLError

from ingest.config.bounds import TOO_DEEP
from ingest.config.parsing import parse_yaml, redact_syntax_error
from ingest.config.secrets import may_hold_secrets, redact_override
from ingest.errors import ConfigError


class _Opaque:
    """Hides a value from OmegaConf, which would interpolate "${…}" and take a dataclass apart."""

    def __init__(self, content: Any) -> None:
        self.content = content

    def __deepcopy__(self, memo: Any) -> "_Opaque":
        return self


def map_leaves(node: Any, function: Callable[[Any], Any]) -> Any:
    """Copies nested dicts and lists, with `function` applied to every other value."""
    if isinstance(node, Mapping):
        return {key: map_leaves(value, function) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return [map_leaves(value, function) for value in node]
    return function(node)


def apply_overrides(tree: Mapping[str, Any], overrides: list[str]) -> Any:
    """Returns a copy of `tree` with the overrides applied in order. It is not validated."""
    override = overrides[0]
    try:
        node = OmegaConf.create(_hide_leaves(tree), flags={"allow_objects": True})
        for override in overrides:
            key, equals, text = override.lstrip("-").partition("=")
            if not (key and equals):
                raise ConfigError(
                    f"The override {redact_override(override)!r} is not of the form key=value, "
                    "such as loader.batch_size=64."
                )
            value = _hide_leaves(_parse_value(key, text))
            OmegaConf.update(node, _bracket_stream_name(key, tree), value, merge=False)
        changed = OmegaConf.to_container(node)
    except ConfigError:
        raise
    except RecursionError:
        raise ConfigError(TOO_DEEP) from None
    except (OmegaConfBaseException, YAMLError, TypeError, ValueError) as error:
        is_sensitive = may_hold_secrets(override)
        reason = redact_syntax_error(error) if is_sensitive else str(error).splitlines()[0]
        raise ConfigError(
            f"Cannot apply the override {redact_override(override)!r}: {reason}. "
            "List entries count from 0, and the value is YAML."
        ) from None
    return map_leaves(changed, lambda leaf: leaf.content if isinstance(leaf, _Opaque) else leaf)


def _hide_leaves(tree: Any) -> Any:
    return map_leaves(tree, lambda v: _Opaque(v) if isinstance(v, str) or callable(v) else v)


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


def _bracket_stream_name(key: str, tree: Mapping[str, Any]) -> str:
    """Brackets a stream's name, which is often a key with dots, such as observation.state."""
    sample = tree.get("sample")
    streams = sample.get("streams") if isinstance(sample, Mapping) else None
    for name in sorted(map(str, streams or ()), key=len, reverse=True):
        prefix = f"sample.streams.{name}"
        if f"{key}.".startswith(f"{prefix}."):
            return f"sample.streams[{name}]{key.removeprefix(prefix)}"
    return key
