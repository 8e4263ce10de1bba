"""Builds a `Config` from a file or from nested dicts, and saves one."""

import functools
import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ruamel.yaml import YAMLError

from ingest.config import limits
from ingest.config.bounds import TOO_DEEP, require_bounded
from ingest.config.curation import transform_name
from ingest.config.imports import import_path
from ingest.config.migration import keep_validation_split
from ingest.config.overrides import with_override, with_setting
from ingest.config.schema import Config, as_tree, validate
from ingest.config.secrets import may_hold_secrets
from ingest.config.yaml_text import parse_yaml, redact_syntax_error, to_yaml
from ingest.errors import ConfigError
from ingest.text import decode_text

ConfigLike = Config | Mapping[str, Any] | str | os.PathLike[str]  # What `as_config` takes.
RUN_STATS = "run_norm_stats"  # The subfolder of a run that holds the copy of its statistics.
_NO_PATH = re.compile(r'[\n\0]|^\s*\{"|(?:^|/)[^/]{256}')
_FORMS = "Give a dict, a YAML or JSON file, or one dataset's folder or URL."
_QUOTED_SQL = "\nPut an expression that starts with a quoted column in parentheses."


def load_config(path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Config:
    """Reads a config file.

    Args:
        path: A YAML or JSON file.
        overrides: Each is `a.b.0.c=value`, with or without leading dashes. Values are YAML.

    Returns:
        The validated config.

    Raises:
        ConfigError: The file cannot be read, or has an unknown key or a wrong value.
    """
    file, text = Path(path).expanduser(), ""
    try:
        with file.open("rb") as opened:
            content = opened.read(limits.CONFIG_BYTES + 1)
        if len(content) > limits.CONFIG_BYTES:
            raise ConfigError(
                f"The config {file} is over the limit of {limits.CONFIG_BYTES >> 20} MiB. Move "
                "long lists of episodes or frames to a side table, and choose by `where`."
            )
        text = decode_text(content)
        tree = json.loads(text) if file.suffix.lower() == ".json" else parse_yaml(text)
    except ConfigError:
        raise
    except RecursionError:
        raise ConfigError(TOO_DEEP) from None
    except OSError as error:
        raise ConfigError(
            f"Cannot read the config {file}: {error.strerror}. Give a YAML or JSON file."
        ) from None
    except UnicodeError as error:
        raise ConfigError(f"The config {file} {error}. Save it as UTF-8.") from None
    except (YAMLError, ValueError) as error:
        reason = redact_syntax_error(error) if may_hold_secrets(text) else error
        has_quoted_sql = re.search(r'(where|frame_weight): *"[^"]*" *[^\s#,}]', text)
        raise ConfigError(
            f"The config {file} is not valid YAML or JSON. Correct this: {reason}"
            + (_QUOTED_SQL if has_quoted_sql else "")
        ) from None
    if file.name == "config.json":  # As `ingest train` saves with a run.
        keep_validation_split(tree)
        if (statistics := file.absolute().with_name(RUN_STATS)).is_dir():
            tree = _with_run_statistics(tree, statistics)
    return parse_config({} if tree is None else tree, overrides)


def as_config(target: ConfigLike, overrides: Iterable[str] = ()) -> Config:
    """Returns the config that a command's argument, or a function's first one, stands for.

    Args:
        target: A config, nested dicts, a YAML or JSON file, or a dataset's folder or URL. A dataset
            stands for the default config of that dataset alone.
        overrides: As for `load_config`.

    Returns:
        The validated config.

    Raises:
        ConfigError: The file cannot be read, or there is an unknown key or a wrong value.
    """
    if isinstance(target, Config) and not overrides:
        return target
    if isinstance(target, Config | Mapping):
        return parse_config(target, overrides)
    if not isinstance(target, str | os.PathLike):
        kind = "None" if target is None else f"a {type(target).__name__}"
        raise ConfigError(f"A config cannot be {kind}. {_FORMS} Several go into mixture.datasets.")
    if not (path := os.fspath(target)):
        raise ConfigError(f"A config cannot be empty. {_FORMS}")
    if _NO_PATH.search(path):  # It may be a config's text, with secrets, so it is not shown.
        raise ConfigError(f"The config is text that is no path. {_FORMS}")
    if is_config_file(target):
        return load_config(target, overrides)
    return parse_config({"mixture": {"datasets": [{"path": path}]}}, overrides)


def is_config_file(target: str | os.PathLike[str]) -> bool:
    """Returns whether a path names a config file, and not a dataset."""
    path = os.path.expanduser(target)
    if "://" in path or os.path.isdir(path):
        return False
    if path.lower().endswith((".yaml", ".yml", ".json")):
        return True
    return os.path.exists(path) and not _is_recording(path)


def _is_recording(path: str) -> bool:
    """Returns whether a file holds recordings. A pipe is not read, since it can be only once."""
    if re.search(r"\.(hdf5|h5|mcap|zip|bag|db3|tfrecord[\d\-of]*)$", path.lower()):
        return True
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(5).startswith((b"\x89HDF", b"\x89MCAP", b"PK\x03\x04"))
    return False


def _with_run_statistics(tree: Any, folder: Path) -> Any:
    """Points a run's config at the statistics beside it, since the run may have been moved."""
    config = parse_config(tree)
    if not (old := config.sample.norm_stats or "").endswith(f"/{RUN_STATS}"):
        return tree
    for number, dataset in enumerate(config.mixture.datasets):
        if dataset.norm_stats:
            moved = dataset.norm_stats.replace(old, str(folder))
            tree = with_setting(tree, f"mixture.datasets.{number}.norm_stats", moved)
    return with_setting(tree, "sample.norm_stats", str(folder))


def parse_config(tree: Mapping[str, Any] | Config, overrides: Iterable[str] = ()) -> Config:
    """Builds a config from nested dicts, or from another config.

    Args:
        tree: The sections, as they would be written in a file.
        overrides: As for `load_config`.

    Returns:
        The validated config.

    Raises:
        ConfigError: There is an unknown key or a wrong value. The message lists them all.
    """
    tree = as_tree(tree) if isinstance(tree, Config) else tree
    if not isinstance(tree, Mapping):
        raise ConfigError("A config is a mapping of sections, with at least mixture.datasets.")
    tree = functools.reduce(with_override, overrides, tree)
    require_bounded(tree)
    return validate(tree)


def save_config(config: ConfigLike, path: str | os.PathLike[str]) -> None:
    """Writes the settings that were given, as YAML that `load_config` reads back.

    Args:
        config: If it holds secrets, only the file's owner may read the file. To leave them out
            instead, pass `config.without_secrets()`.
        path: The file, which is replaced if it exists.

    Raises:
        ConfigError: One of `sample.transforms` is an object that cannot be imported by a path.
    """
    config = as_config(config)
    for transform in config.sample.transforms:
        if callable(transform) and not import_path(transform):
            raise ConfigError(
                f"sample.transforms has the Python object {transform_name(transform)}, which a "
                "file cannot hold. Give it as package.module:function, or as {call, args}."
            )
    if config.secret_settings():
        Path(path).touch(mode=0o600)
        Path(path).chmod(0o600)  # `touch` keeps the mode of an existing file.
    Path(path).write_text(to_yaml(given_settings(config)), encoding="utf-8")


def given_settings(config: Config) -> dict[str, Any]:
    """Returns the settings that were given, without the defaults, as JSON data."""
    return config.model_dump(mode="json", exclude_unset=True)
