"""Applies the fixes to the config as it is saved, without the overrides that were checked too."""

import json
import os
import re
import stat
import statistics
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ruamel.yaml import YAMLError

from ingest.config import Config, as_config, parse_config
from ingest.config.changes import Change, apply_changes, changes_between, settings_tree, value_at
from ingest.config.load import is_config_file
from ingest.config.yaml_edit import edit_yaml, with_dataset_comment
from ingest.config.yaml_text import parse_yaml
from ingest.errors import ConfigError, SetupError
from ingest.storage.atomic import atomic_write
from ingest.text import decode_text

_ROUNDS = 4  # A change at an anchor reaches its aliases, which the next round changes back.
_LINE_END = re.compile(r"\r\n?|\n")
_BY_HAND = "It is unchanged. Run `ingest check` without --write, and paste what it prints."


def with_changes(config: Config, changes: Sequence[Change]) -> Config:
    return parse_config(apply_changes(settings_tree(config), changes))


def saved_config(target: str | os.PathLike[str], checked: Config) -> Config:
    """Returns the config that a target stands for without overrides.

    Raises:
        ConfigError: It is not valid alone, or has other datasets or streams than were checked.
    """
    saved = as_config(target)
    outlines = [
        ([dataset.path for dataset in config.mixture.datasets], set(config.sample.streams or ()))
        for config in (saved, checked)
    ]
    if outlines[0] != outlines[1]:
        raise ConfigError(
            f"The overrides change the datasets or the streams of {target}, so the fixes would not "
            "fit that file. Put those overrides into it, or leave out --write."
        )
    return saved


def require_effective(saved: Config, overrides: Sequence[str], fixed: Config) -> None:
    """Raises unless the saved config, with the overrides, selects the same samples as `fixed`."""
    effective = parse_config(saved, overrides)
    if _values(effective, "mixture", "sample") != _values(fixed, "mixture", "sample"):
        raise ConfigError(
            "A setting that needs a fix is overridden, or the file has changed since it was "
            "checked. Nothing was written. Put that override into the file, and check it again."
        )


def require_writable(target: str | os.PathLike[str]) -> Path:
    """Returns the config file that `target` names, with any symbolic link resolved."""
    if not is_config_file(target):
        raise ConfigError(
            f"--write changes a config file, but {target} is a dataset. To write a config for it, "
            "with the same fixes, run `ingest init DATASET --out mix.yaml`."
        )
    file = Path(target).expanduser().resolve()
    if file.exists() and not (file.is_file() and os.access(file, os.W_OK)):
        raise ConfigError(f"The config {target} is read-only. Make it writable, or check a copy.")
    return file


def rewrite(target: str | os.PathLike[str], changes: Sequence[Change]) -> None:
    """Changes a config file atomically. It keeps its comments, encoding, line ends and mode."""
    content = require_writable(target).read_bytes()
    original, is_json = decode_text(content), Path(target).suffix.lower() == ".json"
    text = _LINE_END.sub("\n", original)
    parse = json.loads if is_json else parse_yaml
    wanted = with_changes(parse_config(parse(text)), changes)
    values = _values(wanted)
    try:
        for _ in range(_ROUNDS):
            found = parse_config(parse(text))
            if (now := _values(found)) == values:
                break
            left = changes_between(found, wanted)
            left = [c for c in left if value_at(now, c.path) != value_at(values, c.path)]
            text = _edit_json(text, left) if is_json else edit_yaml(text, left, values)
        else:
            raise ConfigError("its aliases tie together settings that have to differ")
    except (ConfigError, YAMLError) as error:
        reason = error if isinstance(error, ConfigError) else "its layout cannot be kept"
        raise ConfigError(f"Cannot edit {target}: {reason}. {_BY_HAND}") from None
    _replace(target, content, text)


def add_comments(target: str | os.PathLike[str], comments: Mapping[int, Sequence[str]]) -> bool:
    """Adds comment lines to datasets' entries, by number. Returns whether the file has changed."""
    if not comments or Path(target).suffix.lower() == ".json":
        return False
    content = require_writable(target).read_bytes()
    text = before = _LINE_END.sub("\n", decode_text(content))
    with suppress(YAMLError):  # An unusual layout gets none. The report has the same advice.
        for number, lines in comments.items():
            text = with_dataset_comment(text, number, lines)
        if text != before and parse_yaml(text) == parse_yaml(before):
            _replace(target, content, text)
            return True
    return False


def _replace(target: str | os.PathLike[str], content: bytes, text: str) -> None:
    """Writes a text with the encoding and the line ends of the file's `content` so far."""
    file, ends = require_writable(target), _LINE_END.findall(decode_text(content))
    text = text.replace("\n", statistics.mode(ends or ["\n"]))
    try:
        with atomic_write(file) as new:
            # The mode is set first, since the file may hold secrets.
            os.chmod(new.name, stat.S_IMODE(file.stat().st_mode))
            new.write(text.encode(json.detect_encoding(content)))
    except OSError as error:
        raise SetupError(f"Cannot write {target}: {error.strerror}. {_BY_HAND}") from None


def _edit_json(text: str, changes: Sequence[Change]) -> str:
    indent = re.search(r"\n([ \t]+)", text)
    tree = apply_changes(json.loads(text), changes)
    edited = json.dumps(tree, indent=indent and indent[1], ensure_ascii=text.isascii())
    return edited + "\n" * text.endswith("\n")


def _values(config: Config, *sections: str) -> dict[str, Any]:
    """Returns every setting of some sections, or of all. Excluded episodes have no order."""
    values = config.model_dump(mode="json", include=set(sections) or None)
    for entry in values["mixture"]["datasets"]:
        entry["exclude_episodes"] = sorted(set(entry["exclude_episodes"]))
    return values
