"""The counters that `Loader.stats` and `Batches.stats` return."""

from collections import Counter
from dataclasses import dataclass, field, fields

from ingest.samples.report import Report


@dataclass(repr=False)
class Stats:
    """Totals for one iterator or epoch, up to the batch that was delivered last.

    Samples are made in blocks of many batches. A block's time and frames are spread evenly over
    its samples, and count as those are delivered, so dividing a total by `samples` is always right.
    """

    samples: int = 0
    wait_s: float = 0.0  # Time that the trainer has spent in `next`.
    queue_depth: int = 0  # Batches that were ready at the last `next`.
    datasets: Counter[str] = field(default_factory=Counter)  # Samples delivered, by dataset.
    skipped: Counter[str] = field(default_factory=Counter)  # Samples skipped, by dataset.
    warnings: dict[str, str] = field(default_factory=dict)  # The first of each dataset.
    workers: int = 0  # Decode workers now. It is 0 until they take over from this process.
    max_workers: int = 0  # How many the cores and the memory budget allow, once Ray is up.
    decoder: str | None = None  # The library that the workers decode with.

    def __post_init__(self) -> None:
        # The sums over whole blocks, and the latest block, which alone may be partly delivered.
        self._received, self._latest = Report(), Report()

    @property
    def stage_s(self) -> dict[str, float]:
        """The time that making the samples took, by stage, summed over the workers."""
        ahead = self._undelivered().seconds
        return {stage: s - ahead.get(stage, 0.0) for stage, s in self._received.seconds.items()}

    @property
    def frames(self) -> int:
        """The camera frames in the samples."""
        return self._received.frames - self._undelivered().frames

    @property
    def cached_frames(self) -> int:
        """How many of `frames` came from the frame cache."""
        return self._received.cached_frames - self._undelivered().cached_frames

    def add_report(self, report: Report) -> None:
        """Adds a worker's report on one block to the totals."""
        received = self._received
        for stage, seconds in report.seconds.items():
            received.seconds[stage] = received.seconds.get(stage, 0.0) + seconds
        received.samples += report.samples
        received.frames += report.frames
        received.cached_frames += report.cached_frames
        if report.samples:
            self._latest = report
        for skipped in report.skipped:
            self.skipped[skipped.dataset] += len(skipped.positions)
        self.decoder = report.decoder or self.decoder
        self.warnings = report.warnings | self.warnings

    def __repr__(self) -> str:
        names = [*(each.name for each in fields(self)), "stage_s", "frames", "cached_frames"]
        return f"Stats({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    def _undelivered(self) -> Report:
        count = self._received.samples - self.samples
        return self._latest.part(min(max(count, 0), self._latest.samples))
