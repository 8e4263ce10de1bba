"""Imports the user's code that a setting names."""

import os
import pkgutil
import sys
import sysconfig
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ingest.errors import ConfigError


def import_callable(path: str, setting: str) -> Callable[..., Any]:
    """Imports the function or class at `package.module:name`. `setting` is for messages."""
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"Cannot import {setting} {path!r}: {error}. Write it as package.module:name, and "
            "install the module on every node, or ship it in the job's working_dir."
        ) from None
    if not callable(found):
        raise ConfigError(f"{setting} {path!r} cannot be called. Write it as package.module:name.")
    return found


class SearchPath:
    """Carries this process's additions to `sys.path` to the process that unpickles it.

    A DataLoader's workers inherit them, and Ray's do not. transformers, for one, adds the folder of
    the classes that `trust_remote_code` loads. Pickle this before whatever needs them.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        index = _standard_library_index()
        return _extend_search_path, (_additions(sys.path[:index]), _additions(sys.path[index:]))


def _additions(entries: list[str]) -> list[str]:
    """Returns the entries outside the interpreter's folders, which may differ on a worker."""
    builtin = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    folders = (os.path.abspath(entry) for entry in entries)
    return [f for f in folders if not any(Path(f).is_relative_to(root) for root in builtin)]


def _extend_search_path(first: list[str], last: list[str]) -> SearchPath:
    """Puts `first` before the installed packages but after the job's code, and `last` last."""
    index = _standard_library_index()
    sys.path[index:index] = [folder for folder in first if folder not in sys.path[:index]]
    sys.path += [folder for folder in last if folder not in sys.path]
    return SearchPath()


def _standard_library_index() -> int:
    library = sysconfig.get_path("stdlib")
    return sys.path.index(library) if library in sys.path else len(sys.path)


def import_path(function: Any) -> str | None:
    """Returns the path by which any process can import an object, or None if it has none."""
    with suppress(ImportError, AttributeError, ValueError):
        path = f"{function.__module__}:{function.__qualname__}"
        if function.__module__ != "__main__" and pkgutil.resolve_name(path) is function:
            return path
    return None
