"""What each launcher does first: takes its own flags, and finds its place in the trainer."""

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
        with summary.closing():
            run(options)
    except Exception as error:
        if cause := ingest.cause_of(error):
            print(f"Error: {cause}", file=sys.stderr)
            sys.exit(2)
        raise


def import_seam(name: str, functions: Mapping[str, Sequence[str]], tested: str) -> ModuleType:
    """A trainer's module, provided that it still has the functions that we call or replace.

    Args:
        name: The module.
        functions: For each function's dotted name in it, all its parameters.
        tested: The releases that are known to fit, for the message.

    Raises:
        SetupError: The trainer is not installed, or is a release that does not fit.
    """
    try:
        module = importlib.import_module(name)
    except ImportError as error:
        raise ingest.SetupError(
            f"Cannot import {name} ({error}). Install ingest into the trainer's own environment, "
            f"and run it there. It was tested with {tested}."
        ) from None
    for path, parameters in functions.items():
        found: object = module
        for part in path.split("."):
            found = getattr(found, part, None)
        if not callable(found) or list(inspect.signature(found).parameters) != list(parameters):
            raise moved(f"{name} has no {path}({', '.join(parameters)})", tested)
    return module


def require_calls(function: Callable[..., object], names: Sequence[str], tested: str) -> None:
    """Refuses a training loop that no longer calls what we replace, and so would not use us."""
    called = inspect.unwrap(function).__code__.co_names
    if missing := [name for name in names if name not in called]:
        raise moved(f"{function.__module__} does not call {missing[0]}", tested)


def moved(what: str, tested: str) -> ingest.SetupError:
    return ingest.SetupError(
        f"This release of the trainer does not fit ingest: {what}. Install one that was tested "
        f"({tested}), or upgrade ingest."
    )


def refuse(settings: Mapping[str, object], remedy: str) -> None:
    """Refuses those of the named settings whose values are true."""
    if used := [name for name, value in settings.items() if value]:
        raise ingest.ConfigError(f"ingest cannot honour {' or '.join(used)}. {remedy}")
