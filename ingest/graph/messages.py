"""The arguments and results of calls to the coordinator actor."""

from dataclasses import dataclass

from ingest.errors import IngestError


@dataclass(frozen=True)
class ExecutionKey:
    """Identifies one execution of a graph to the coordinator.

    Ray Data executes a dataset again each time that it is iterated. All executions of one dataset
    share a channel, which is the queue of events that the dataset's consumers poll.
    """

    channel: str
    execution: str  # Empty in a dataset that may run many times. The source then picks a name.
    is_persistent: bool = False  # Whether the graph waits for another epoch when its work is done.
    is_held: bool = False  # Whether its source emits nothing until the consumer releases it.

    @property
    def is_run_by_ingest(self) -> bool:
        """Whether `owned.run` started this execution, for one consumer and with no operators.

        Otherwise the user holds the dataset, and may have added operators or split it.
        """
        return self.channel == self.execution


@dataclass(frozen=True)
class Event:
    """Something that the consumer has to learn, and that does not travel in a block."""

    epoch: int
    report: str | None = None  # A `Report` as JSON, with skipped samples and warnings.
    epoch_size: int | None = None  # How many indices the sampler gave, once it is exhausted.
    error: IngestError | None = None


@dataclass(frozen=True)
class Status:
    """The coordinator's answer to a consumer's poll."""

    events: list[Event]
    stall_error: IngestError | None = None  # Set if a block hangs, or its worker is lost.
    is_idle: bool = False  # Whether the graph has finished all the work that it was given.
