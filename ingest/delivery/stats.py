"""The counters that `Loader.stats` and `Batches.stats` return."""

from collections import Counter
from dataclasses import dataclass, field

from ingest.samples.report import Report


@dataclass
class Stats:
    """Totals for one iterator or epoch, up to the batch that was delivered last."""

    samples: int = 0
    wait_s: float = 0.0  # Time that the trainer has spent in `next`.
    queue_depth: int = 0  # Batches that were ready at the last `next`.
    stage_s: dict[str, float] = field(default_factory=dict)  # The workers' time, by stage.
    datasets: Counter[str] = field(default_factory=Counter)  # Samples delivered, by dataset.
    skipped: Counter[str] = field(default_factory=Counter)  # Samples skipped, by dataset.
    warnings: dict[str, str] = field(default_factory=dict)  # The first of each dataset.
    workers: int = 0  # Decode workers now. It is 0 until they take over from this process.
    max_workers: int = 0  # How many the cores and the memory budget allow, once Ray is up.
    decoder: str | None = None  # The library that the workers decode with.
    frames: int = 0  # Camera frames in the blocks so far.
    cached_frames: int = 0  # How many of those came from the frame cache.

    def add_report(self, report: Report) -> None:
        """Adds a worker's report on one block to the totals."""
        for stage, seconds in report.seconds.items():
            self.stage_s[stage] = self.stage_s.get(stage, 0.0) + seconds
        for skipped in report.skipped:
            self.skipped[skipped.dataset] += len(skipped.positions)
        self.decoder = report.decoder or self.decoder
        self.frames += report.frames
        self.cached_frames += report.cached_frames
        self.warnings = report.warnings | self.warnings
