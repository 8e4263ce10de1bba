"""Errors that a user can act on. Each message names the cause and the remedy."""

import difflib
from collections.abc import Collection, Iterable, Mapping

from typing_extensions import Self


class IngestError(ValueError):
    """Base of every error that is caused by the input or the set-up, rather than by a bug."""

    settings: Mapping[str, object] = {}  # Dataset settings that would fix this, if any.

    def with_fix(self, settings: Mapping[str, object]) -> Self:
        """Attaches the dataset settings that `ingest check` should try, and returns this error."""
        self.settings = settings
        return self

    def with_context(self, context: str) -> Self:
        """Returns an error of the same kind, whose message starts with `context`."""
        return type(self)(f"{context}{self}").with_fix(self.settings)


class ConfigError(IngestError):
    """The config is malformed, or asks for something the datasets do not have."""


class DataError(IngestError):
    """A dataset's files are damaged or disagree. The only kind that `on_error: skip` skips."""


class AmbiguousDataError(DataError):
    """A dataset can be read in two ways, and only its owner can say which one is right."""


class SetupError(IngestError):
    """The machine or cluster lacks something: a library, a codec, CPUs."""


class LostWorkerError(SetupError):
    """A worker was lost, or a block never came. Resuming from the data state may well succeed."""

    @classmethod
    def for_hung_block(cls, timeout_s: float) -> Self:
        """Returns the error for a block that has taken longer than `loader.stall_timeout_s`."""
        return cls(
            f"A worker has been making one block for over {timeout_s:g} s. Look for a transform, a "
            "hook or a read that hangs, or raise loader.stall_timeout_s."
        )


class GraphExhaustedError(LostWorkerError):
    """A graph has made as many blocks as one can. A loader then starts another by itself."""


class StorageError(IngestError):
    """A read failed for a reason that may pass, such as a network fault."""


def did_you_mean(name: str, names: Iterable[str]) -> str:
    """Returns a sentence that offers the names most like `name`, or all if none is close."""
    known = sorted(names)
    close = difflib.get_close_matches(name, known, n=3, cutoff=0.6)
    if close:
        return f"Did you mean {' or '.join(map(repr, close))}?"
    more = f" and {len(known) - 20} more" if len(known) > 20 else ""
    return f"Known: {', '.join(known[:20]) or 'none'}{more}."


def counted(count: int, noun: str) -> str:
    """Returns a count with its noun for a message, as in "1,200 frames"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def abridged(items: Collection[object], limit: int) -> str:
    """Lists the first `limit` items for a message, with an ellipsis if there are more."""
    return ", ".join(map(str, list(items)[:limit])) + (", …" if len(items) > limit else "")


def cause_of(error: BaseException | None) -> IngestError | None:
    """Finds one of our errors inside the wrappers that Ray puts around it.

    Args:
        error: Any exception.

    Returns:
        The `IngestError` behind it, or None if it has another cause.
    """
    while error is not None:
        if isinstance(error, IngestError) and not hasattr(error, "cause"):
            return error
        error = getattr(error, "cause", None) or error.__cause__
    return None
