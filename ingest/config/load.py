"""Reads and writes config files, and applies dotted overrides."""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import SafeConstructor

from ingest.config import limits
from ingest.config.bounds import TOO_DEEP, require_bounded, require_bounded_aliases
from ingest.config.curation import transform_name
from ingest.config.imports import import_path
from ingest.config.schema import Config
from ingest.config.secrets import HIDDEN, may_hold_secrets, redact_override
from ingest.config.validation import validate
from ingest.config.yaml_text import to_yaml
from ingest.errors import ConfigError

RUN_STATS = "run_norm_stats"  # In a run's folder, the copy of its statistics.
# Stands in for "${" in users' text, which OmegaConf would read as a reference.
_ESCAPED = "\0"
_QUOTED_SQL = "\nPut an expression that starts with a quoted column in parentheses."


class _DatesAsText(SafeConstructor):
    """Folders are often named after a date."""


_DatesAsText.add_constructor("tag:yaml.org,2002:timestamp", _DatesAsText.construct_yaml_str)


def _parse_yaml(text: str | bytes) -> Any:
    # YAML 1.2, in which 1e-4 is a number, 010 is ten and a repeated key is an error.
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _DatesAsText
    document = yaml.compose(text)
    require_bounded_aliases(document)
    return None if document is None else yaml.constructor.construct_document(document)


def load_config(path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Config:
    """Reads a config file.

    Args:
        path: A YAML or JSON file.
        overrides: Each is `a.b.0.c=value`, with or without leading dashes. Values are YAML.

    Returns:
        The checked config.

    Raises:
        ConfigError: The file cannot be read, or has an unknown key or a wrong value.
    """
    file = Path(path).expanduser()
    try:
        with file.open("rb") as opened:
            content = opened.read(limits.CONFIG_BYTES + 1)
        if len(content) > limits.CONFIG_BYTES:
            raise ConfigError(
                f"The config {file} is over the limit of {limits.CONFIG_BYTES >> 20} MiB. Move "
                "long lists of episodes or frames to a side table, and choose by `where`."
            )
        tree = json.loads(content) if file.suffix.lower() == ".json" else _parse_yaml(content)
        require_bounded(tree)
    except ConfigError:
        raise
    except RecursionError:
        raise ConfigError(TOO_DEEP) from None
    except OSError as error:
        raise ConfigError(
            f"Cannot read the config {file}: {error.strerror}. Give a YAML or JSON file."
        ) from None
    except (YAMLError, ValueError) as error:
        is_sensitive = may_hold_secrets(content.replace(b"\0", b"").decode(errors="replace"))
        reason = _without_quotations(error) if is_sensitive else error
        raise ConfigError(
            f"The config {file} is not valid YAML or JSON in UTF-8. Correct this: {reason}"
            + (
                _QUOTED_SQL
                if re.search(rb'(where|frame_weight): *"[^"]*" *[^\s#,}]', content)
                else ""
            )
        ) from None
    if file.name == "config.json" and (beside := file.absolute().with_name(RUN_STATS)).is_dir():
        tree = _with_statistics_in(beside, tree)
    if file.name == "config.json":
        _keep_stored_split(tree)
    return parse_config({} if tree is None else tree, overrides)


def _keep_stored_split(tree: Any) -> None:
    """Gives the config of a run that release 0.1 stored the validation split of that run.

    A run's config has every setting. That release wrote `grew_at` as a list, or not at all.
    """
    with suppress(KeyError, TypeError):  # The schema will say what is malformed.
        for dataset in (
            tree["mixture"]["datasets"] if tree["mixture"]["validation_fraction"] else ()
        ):
            is_complete = all(key in dataset for key in ("tactile", "align", "drop_first"))
            if is_complete and dataset.get("grew_at", []) == []:
                dataset["grew_at"] = [0]


def _with_statistics_in(folder: Path, tree: Any) -> Any:
    """A run's config takes the statistics beside it, wherever the run's folder is by now."""
    written_as = parse_config(tree).sample.norm_stats or ""
    return _swap(tree, written_as, str(folder)) if written_as.endswith(f"/{RUN_STATS}") else tree


def _without_quotations(error: Exception) -> str:
    """A parser's complaint, with a line number in place of the text that it would quote."""
    problem = str(getattr(error, "problem", None) or error).splitlines()[0]
    problem = problem.partition(" with value ")[0]  # Of a repeated key, whose name may stay.
    if not problem.startswith("found duplicate key"):
        problem = re.sub(r"""['"](?!<)[^'"\s]{3,}.*""", HIDDEN, problem)
    mark = getattr(error, "problem_mark", None)
    return f"{problem}, in line {mark.line + 1}, column {mark.column + 1}." if mark else problem


def parse_config(tree: Mapping[str, Any] | Config, overrides: Iterable[str] = ()) -> Config:
    """Builds a config from nested dicts, or from another config.

    Args:
        tree: The sections, as they would stand in a file.
        overrides: As for `load_config`.

    Returns:
        The checked config.

    Raises:
        ConfigError: There is an unknown key or a wrong value. The message lists them all.
    """
    if isinstance(tree, Config):
        transforms, tree = tree.sample.transforms, given_settings(tree)
        for number, transform in enumerate(transforms):
            if callable(transform):
                tree["sample"]["transforms"][number] = transform
    if not isinstance(tree, Mapping):
        raise ConfigError("A config is a mapping of sections, with at least mixture.datasets.")
    require_bounded(tree)
    if overrides := list(overrides):
        require_bounded(tree := _override(tree, overrides))
    return validate(Config, tree)


def save_config(config: Config, path: str | os.PathLike[str]) -> None:
    """Writes the settings that were given, as YAML that `load_config` reads back.

    Args:
        config: If it holds secrets, only the file's owner may read the file. To leave them out
            instead, pass `config.without_secrets()`.
        path: The file, which is replaced if it exists.

    Raises:
        ConfigError: One of `sample.transforms` is an object that cannot be imported by a path.
    """
    for transform in config.sample.transforms:
        if callable(transform) and not import_path(transform):
            raise ConfigError(
                f"sample.transforms has the Python object {transform_name(transform)}, which a "
                "file cannot hold. Give it as package.module:function, or as {call, args}."
            )
    if config.secret_settings():
        Path(path).touch(mode=0o600)
        Path(path).chmod(0o600)  # It may have been there before.
    Path(path).write_text(to_yaml(given_settings(config)), encoding="utf-8")


class _Kept:
    """Carries an object through OmegaConf, which would take a dataclass apart."""

    def __init__(self, content: Any) -> None:
        self.content = content

    def __deepcopy__(self, memo: Any) -> "_Kept":
        return self


def _leaves(node: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(node, Mapping):
        return {key: _leaves(value, change) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return [_leaves(value, change) for value in node]
    return change(node)


def _swap(node: Any, old: str, new: str) -> Any:
    return _leaves(node, lambda leaf: leaf.replace(old, new) if isinstance(leaf, str) else leaf)


def given_settings(config: Config) -> dict[str, Any]:
    return config.model_dump(mode="json", exclude_unset=True)


def _override(tree: Mapping[str, Any], overrides: list[str]) -> Any:
    override = overrides[0]
    try:
        kept = _leaves(tree, lambda leaf: _Kept(leaf) if callable(leaf) else leaf)
        node = OmegaConf.create(_swap(kept, "${", _ESCAPED), flags={"allow_objects": True})
        for override in overrides:
            key, equals, text = override.lstrip("-").partition("=")
            if not (key and equals):
                raise ConfigError(
                    f"The override {redact_override(override)!r} is not of the form key=value, "
                    "such as loader.batch_size=64."
                )
            value = _swap(_value_of(key, text), "${", _ESCAPED)
            OmegaConf.update(node, _keep_dots(key, tree), value, merge=False)
        changed = _swap(OmegaConf.to_container(node), _ESCAPED, "${")
    except ConfigError:
        raise
    except RecursionError:
        raise ConfigError(TOO_DEEP) from None
    except (OmegaConfBaseException, YAMLError, TypeError, ValueError) as error:
        is_sensitive = may_hold_secrets(override)
        reason = _without_quotations(error) if is_sensitive else str(error).splitlines()[0]
        raise ConfigError(
            f"Cannot apply the override {redact_override(override)!r}: {reason}. "
            "List entries count from 0, and the value is YAML."
        ) from None
    return _leaves(changed, lambda leaf: leaf.content if isinstance(leaf, _Kept) else leaf)


def _value_of(key: str, text: str) -> Any:
    """An expression is taken as it is typed, where YAML would misread SQL's quotes."""
    if not key.endswith((".where", ".frame_weight")):
        return _parse_yaml(text)
    with suppress(YAMLError):
        value = _parse_yaml(text)
        is_quoted = (
            isinstance(value, str) and text[:1] in "'\"" and not re.fullmatch(r"[\w.]+", value)
        )
        if value is None or is_quoted:
            return value
    return text


def _keep_dots(key: str, tree: Mapping[str, Any]) -> str:
    """Brackets a stream's name, which is often a key with dots, such as observation.state."""
    sample = tree.get("sample")
    streams = sample.get("streams") if isinstance(sample, Mapping) else None
    for name in sorted(map(str, streams or ()), key=len, reverse=True):
        prefix = f"sample.streams.{name}"
        if f"{key}.".startswith(f"{prefix}."):
            return f"sample.streams[{name}]{key.removeprefix(prefix)}"
    return key
