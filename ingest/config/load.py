"""Reads and writes config files, and applies dotted overrides."""

import io
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.comments import CommentedSeq
from ruamel.yaml.constructor import SafeConstructor

from ingest.config.schema import Config
from ingest.errors import ConfigError

# Stands in for "${" in users' text, which OmegaConf would read as a reference.
_HIDDEN = "\0"


class _DatesAsText(SafeConstructor):
    """Folders are often named after a date."""


_DatesAsText.add_constructor("tag:yaml.org,2002:timestamp", _DatesAsText.construct_yaml_str)


def _yaml() -> YAML:
    # YAML 1.2, in which 1e-4 is a number, 010 is ten and a repeated key is an error.
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _DatesAsText
    return yaml


def load_config(path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Config:
    """Reads a YAML or JSON file. An override is `a.b.0.c=value`, with or without leading dashes."""
    file = Path(path).expanduser()
    try:
        content = file.read_bytes()
        tree = json.loads(content) if file.suffix.lower() == ".json" else _yaml().load(content)
    except OSError as error:
        raise ConfigError(
            f"Cannot read the config {file}: {error.strerror}. Give a YAML or JSON file."
        ) from None
    except (YAMLError, ValueError) as error:
        raise ConfigError(
            f"The config {file} is not valid YAML or JSON in UTF-8. Correct this: {error}"
        ) from None
    return parse_config({} if tree is None else tree, overrides)


def parse_config(tree: Mapping[str, Any] | Config, overrides: Iterable[str] = ()) -> Config:
    """Builds a config from nested dicts, or from another config, with overrides applied."""
    if isinstance(tree, Config):
        tree = _plain(tree)
    if not isinstance(tree, Mapping):
        raise ConfigError("A config is a mapping of sections, with at least mixture.datasets.")
    if overrides := list(overrides):
        tree = _override(tree, overrides)
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        problems = error.errors()
        # A list whose entries failed is also reported as too short, which misleads.
        causes = [p for p in problems if p["type"] != "too_short" or not p["input"]]
        raise ConfigError("\n".join(map(_explain, causes or problems))) from None


def save_config(config: Config, path: str | os.PathLike[str]) -> None:
    """Writes the settings that were given, as YAML that `load_config` reads back."""
    Path(path).write_text(to_yaml(config), encoding="utf-8")


def to_yaml(tree: Config | Mapping[str, Any]) -> str:
    def inline_numbers(node: Any) -> Any:
        if isinstance(node, Mapping):
            return {key: inline_numbers(value) for key, value in node.items()}
        if not isinstance(node, list):
            return node
        entries = CommentedSeq(map(inline_numbers, node))
        if all(isinstance(entry, int) for entry in node):
            entries.fa.set_flow_style()
        return entries

    yaml, text = YAML(), io.StringIO()
    yaml.indent(sequence=4, offset=2)
    yaml.width = 4096
    yaml.dump(inline_numbers(_plain(tree) if isinstance(tree, Config) else tree), text)
    return text.getvalue()


def _swap(node: Any, old: str, new: str) -> Any:
    if isinstance(node, Mapping):
        return {key: _swap(value, old, new) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return [_swap(value, old, new) for value in node]
    return node.replace(old, new) if isinstance(node, str) else node


def _plain(config: Config) -> dict[str, Any]:
    return config.model_dump(mode="json", exclude_unset=True)


def _override(tree: Mapping[str, Any], overrides: list[str]) -> Any:
    override = overrides[0]
    try:
        node = OmegaConf.create(_swap(tree, "${", _HIDDEN), flags={"allow_objects": True})
        for override in overrides:
            key, equals, text = override.lstrip("-").partition("=")
            if not (key and equals):
                raise ConfigError(
                    f"The override {override!r} is not of the form key=value, "
                    "such as loader.batch_size=64."
                )
            value = _swap(_yaml().load(text), "${", _HIDDEN)
            OmegaConf.update(node, _keep_dots(key, tree), value, merge=False)
    except ConfigError:
        raise
    except (OmegaConfBaseException, YAMLError, TypeError, ValueError) as error:
        reason = str(error).splitlines()[0]
        raise ConfigError(
            f"Cannot apply the override {override!r}: {reason}. "
            "List entries count from 0, and the value is YAML."
        ) from None
    return _swap(OmegaConf.to_container(node), _HIDDEN, "${")


def _keep_dots(key: str, tree: Mapping[str, Any]) -> str:
    """Brackets a stream's name, which is often a key with dots, such as observation.state."""
    sample = tree.get("sample")
    streams = sample.get("streams") if isinstance(sample, Mapping) else None
    for name in sorted(map(str, streams or ()), key=len, reverse=True):
        prefix = f"sample.streams.{name}"
        if f"{key}.".startswith(f"{prefix}."):
            return f"sample.streams[{name}]{key.removeprefix(prefix)}"
    return key


def _explain(problem: ErrorDetails) -> str:
    path = [str(step) for step in problem["loc"]]
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "unknown_key":
        return f"{'.'.join([*path, problem['ctx']['key']])}: unknown key. {problem['ctx']['hint']}"
    if problem["type"] == "missing":
        message = "is required. Add it"
    elif problem["type"] == "tuple_type":
        message = "should be a list"
    elif problem["type"] == "model_type":
        message = "should be a mapping of keys to values"
    if not isinstance(problem["input"], dict):
        message += f" (found {repr(problem['input'])[:80]})"
    return f"{'.'.join(path)}: {message}."
