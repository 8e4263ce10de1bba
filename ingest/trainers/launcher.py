"""Starts a launcher, and refuses trainer releases and settings that it cannot work with."""

import importlib
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType

import ingest
from ingest.trainers import summary
from ingest.trainers.options import Options, split_flags


def launch(run: Callable[[Options], object]) -> None:
    """Calls `run` with our flags, and leaves only the trainer's in `sys.argv`."""
    try:
        options, sys.argv[1:] = split_flags(sys.argv[1:])
        with summary.at_exit:
            run(options)
    except Exception as error:
        if cause := ingest.cause_of(error):
            print(f"Error: {cause}", file=sys.stderr)
            sys.exit(2)
        raise


def import_seam(name: str, functions: Mapping[str, Sequence[str]], tested: str) -> ModuleType:
    """Imports a trainer's module, and checks its seam: the functions that we call or replace.

    Args:
        name: The module.
        functions: Each function's parameter names, by its dotted name in the module.
        tested: The releases that are known to work, for the message.

    Raises:
        SetupError: The trainer is not installed, or its release is incompatible.
    """
    try:
        module = importlib.import_module(name)
    except ImportError as error:
        raise ingest.SetupError(
            f"Cannot import {name} ({error}). Install ingest into the trainer's own environment, "
            f"and run it there. It was tested with {tested}."
        ) from None
    for path, parameters in functions.items():
        member: object = module
        for part in path.split("."):
            member = getattr(member, part, None)
        if not callable(member) or list(inspect.signature(member).parameters) != list(parameters):
            raise incompatible_release(f"{name} has no {path}({', '.join(parameters)})", tested)
    return module


def require_names(function: Callable[..., object], names: Sequence[str], tested: str) -> None:
    """Raises unless a trainer's function still uses these names, which we replace or read."""
    used = inspect.unwrap(function).__code__.co_names
    if missing := [name for name in names if name not in used]:
        raise incompatible_release(f"{function.__module__} does not use {missing[0]}", tested)


def incompatible_release(reason: str, tested: str) -> ingest.SetupError:
    return ingest.SetupError(
        f"This release of the trainer does not fit ingest: {reason}. Install one that was tested "
        f"({tested}), or upgrade ingest."
    )


def refuse(settings: Mapping[str, object], remedy: str) -> None:
    """Raises a `ConfigError` that names each of `settings` whose value is true, if any is."""
    if used := [name for name, value in settings.items() if value]:
        raise ingest.ConfigError(f"ingest cannot honour {' or '.join(used)}. {remedy}")
