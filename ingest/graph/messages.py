"""What the source, the workers and the reader say to the gate, and hear from it."""

from dataclasses import dataclass
from typing import Any

from ingest.errors import IngestError


@dataclass(frozen=True)
class Address:
    """Names one execution of a graph to the gate."""

    channel: str  # Its readers listen here. Executions of one `ray.data.Dataset` share a channel.
    execution: str
    is_refillable: bool = False  # It waits for more work, where another would end.

    @property
    def has_own_reader(self) -> bool:
        """Whether one of our readers started this execution, and is the only one to read it."""
        return self.channel == self.execution


@dataclass(frozen=True)
class Meeting:
    """Where the graphs of several ranks wait for each other before they start."""

    gate: Any
    name: str
    ranks: int


@dataclass(frozen=True)
class Notice:
    epoch: int
    report: str | None = None  # As JSON: the samples that were skipped, and warnings.
    epoch_size: int | None = None
    error: IngestError | None = None


@dataclass(frozen=True)
class News:
    notices: list[Notice]
    trouble: IngestError | None = None  # A block will never come.
    is_idle: bool = False  # All the work that the graph has been given is done.
