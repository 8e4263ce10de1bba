"""Settings that name the user's own code."""

import pkgutil
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ingest.errors import ConfigError


def import_callable(path: str, setting: str) -> Callable[..., Any]:
    """The function or class that `package.module:name` names."""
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


def import_path(function: Any) -> str | None:
    """The path by which any process can import an object, or None if it has none."""
    with suppress(ImportError, AttributeError, ValueError):
        path = f"{function.__module__}:{function.__qualname__}"
        if function.__module__ != "__main__" and pkgutil.resolve_name(path) is function:
            return path
    return None
