"""Builds and formats a run's summary: how fast it went, and what limited it."""

import statistics
from collections import Counter, defaultdict, deque
from typing import Any

from ingest.training.advice import DATA_BOUND, Period, Setup, diagnose

Line = dict[str, Any]
_MAX_WINDOWS = 64


class _Totals:
    """Sums of the lines of some steps."""

    def __init__(self) -> None:
        self.by_rank: defaultdict[int, Counter[str]] = defaultdict(Counter)
        self.stage_s: Counter[str] = Counter()
        self.pools: dict[int, tuple[int, int]] = {}  # Each rank's latest size, and its limit.

    def add(self, line: Line, is_first: bool) -> None:
        """Adds a line. A run's first step includes the start, so its times do not count."""
        keys = ["frames", "cached_frames", *(() if is_first else ("samples", "step_s", "wait_s"))]
        self.by_rank[line["rank"]].update({key: line[key] for key in keys})
        self.stage_s.update(line["stage_s"])
        self.pools[line["rank"]] = line["workers"], line["max_workers"]

    @classmethod
    def join(cls, parts: list["_Totals"]) -> "_Totals":
        joined = cls()
        for part in parts:
            for rank, sums in part.by_rank.items():
                joined.by_rank[rank].update(sums)
            joined.stage_s.update(part.stage_s)
            joined.pools |= part.pools
        return joined

    def period(self) -> Period:
        ranks = list(self.by_rank.values())
        samples, frames, cached = (
            sum(rank[key] for rank in ranks) for key in ("samples", "frames", "cached_frames")
        )
        waiting = max((r["wait_s"] / r["step_s"] for r in ranks if r["step_s"]), default=0.0)
        share = cached / frames if frames else None
        workers, limit = map(sum, zip(*self.pools.values(), strict=True))
        return Period(waiting, samples, self.stage_s, share, workers, limit)


class SummaryBuilder:
    """Running totals of the lines of metrics.jsonl, from the step at which the run resumed."""

    def __init__(self, resumed_step: int, setup: Setup) -> None:
        self._resumed_step, self._setup = resumed_step, setup
        self._latest: Line = {"step": resumed_step}  # Each key's last value.
        self._first_losses: list[float] = []
        self._last_losses: deque[float] = deque(maxlen=20)
        self._datasets: Counter[str] = Counter()
        self._skipped = 0
        self._warnings: dict[str, str] = {}
        self._first_wait_s = self._longest_wait_s = 0.0
        # The totals of consecutive windows of steps, which widen so that their number is bounded.
        self._windows: list[_Totals] = []
        self._window_steps = 1

    def add(self, lines: list[Line]) -> None:
        for line in lines:
            self._latest |= line
            if len(self._first_losses) < 20:
                self._first_losses.append(line["loss"])
            self._last_losses.append(line["loss"])
            self._datasets.update(line["datasets"])
            self._skipped += line["skipped"]
            self._warnings |= line.get("warnings", {})
            steps_before = line["step"] - self._resumed_step - 1
            self._window(steps_before).add(line, is_first=not steps_before)
            if steps_before:
                self._longest_wait_s = max(self._longest_wait_s, line["wait_s"])
            else:
                self._first_wait_s = max(self._first_wait_s, line["wait_s"])

    def _window(self, steps_before: int) -> _Totals:
        """Returns the window of a step. When there are too many, it first joins them in pairs."""
        while steps_before >= _MAX_WINDOWS * self._window_steps:
            old = self._windows
            self._windows = [_Totals.join(old[at : at + 2]) for at in range(0, len(old), 2)]
            self._window_steps *= 2
        index = steps_before // self._window_steps
        self._windows += [_Totals() for _ in range(len(self._windows), index + 1)]
        return self._windows[index]

    def summary(self, skipped_checkpoints: int = 0) -> dict[str, Any]:
        samples, step = self._datasets.total(), self._latest["step"]
        summary = {"steps": step, "resumed_from": self._resumed_step, "samples": samples}
        summary["checkpoints_passed_over"] = skipped_checkpoints
        if not samples:
            return summary
        totals, late = (_Totals.join(self._windows[at:]) for at in (0, len(self._windows) // 2))
        whole, ranks = totals.period(), [r for r in totals.by_rank.values() if r["step_s"]]
        cause, advice = diagnose(self._setup, whole, late.period())
        return summary | {
            "first_loss": statistics.fmean(self._first_losses),
            "last_loss": statistics.fmean(self._last_losses),
            "validation_loss": self._latest.get("validation_loss"),
            "validation_loss_by_dataset": self._latest.get("validation_loss_by_dataset", {}),
            "samples_per_s": sum(rank["samples"] / rank["step_s"] for rank in ranks),
            "first_batch_s": self._first_wait_s,
            "longest_wait_s": self._longest_wait_s,
            "waiting": whole.waiting,
            "stage_s": dict(whole.stage_s),
            "shares": {name: count / samples for name, count in self._datasets.most_common()},
            "skipped": self._skipped,
            "warnings": list(self._warnings.values()),
            "limit": "data" if whole.waiting > DATA_BOUND else "compute",
            "cause": cause,
            "advice": advice,
        }


def format_summary(summary: dict[str, Any]) -> str:
    """Formats the result of `ingest.training.run` as `ingest train` prints it."""
    s = summary
    if not s["samples"]:
        return (
            f"The run in {s['run_dir']} is complete at step {s['steps']}. To go on, raise "
            "train.steps (and loader.passes, if set); to start afresh, change train.run_dir."
        )
    resumed = f", resumed from step {s['resumed_from']}" if s["resumed_from"] else ""
    validation = "" if s["validation_loss"] is None else f", validation {s['validation_loss']:.4f}"
    if len(by_dataset := s["validation_loss_by_dataset"]) > 1:
        each = ", ".join(f"{name} {loss:.4f}" for name, loss in list(by_dataset.items())[:8])
        validation += f" ({each})"
    shares = ", ".join(f"{name} {share:.0%}" for name, share in list(s["shares"].items())[:8])
    stages = ", ".join(f"{k} {1000 * v / s['samples']:.2f}" for k, v in s["stage_s"].items())
    behind = ""
    if count := s["checkpoints_passed_over"]:
        behind = (
            f"; {count} checkpoints were skipped, as the storage was still writing earlier "
            "ones. Raise train.checkpoint_every."
        )
    return "\n".join(
        [
            f"Trained to step {s['steps']}{resumed}, on {s['samples']:,} samples",
            f"  loss     {s['first_loss']:.4f} -> {s['last_loss']:.4f}{validation}",
            f"  speed    {s['samples_per_s']:,.0f} samples/s, "
            f"first batch after {s['first_batch_s']:.1f} s",
            f"  waits    {s['waiting']:.1%} of the time, longest {s['longest_wait_s']:.3f} s",
            f"  stages   {stages} (ms per sample)",
            f"  data     {shares}; {s['skipped']:,} samples skipped",
            f"  limit    {s['limit']}. {s['advice']}",
            f"  files    {s['run_dir']}{behind}",
            *(f"  warning  {warning}" for warning in s["warnings"]),
        ]
    )
