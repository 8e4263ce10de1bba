"""Builds and formats a run's summary: how fast it went, and what limited it."""

from collections import Counter, defaultdict
from typing import Any

from ingest.training.advice import DATA_BOUND, Period, Setup, diagnose

Line = dict[str, Any]
_MAX_WINDOWS = 64
_LOSS_STEPS = 20  # The first and the last loss are means over at most so many steps.


class _Totals:
    """Sums of the lines of some steps."""

    def __init__(self) -> None:
        self.by_rank: defaultdict[int, Counter[str]] = defaultdict(Counter)
        self.stage_s: Counter[str] = Counter()
        self.pools: dict[int, tuple[int, int]] = {}  # Each rank's latest size, and its limit.

    def add(self, line: Line, is_first: bool) -> None:
        """Adds a line. A run's first step includes the start, so its times do not count."""
        sums = self.by_rank[line["rank"]]
        sums.update({key: line[key] for key in ("frames", "cached_frames")})
        if not is_first:
            step_s = line["step_s"] - line.get("validation_s", 0.0)
            sums.update({"samples": line["samples"], "step_s": step_s, "wait_s": line["wait_s"]})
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
        # For the first and the latest steps, each rank's loss and samples.
        self._losses: defaultdict[int, list[tuple[float, int]]] = defaultdict(list)
        self._stage_s: Counter[str] = Counter()
        self._validated_at: int | None = None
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
            self._losses[line["step"]].append((line["loss"], line["samples"]))
            if (old := line["step"] - _LOSS_STEPS) > self._resumed_step + _LOSS_STEPS:
                self._losses.pop(old, None)
            if "validation_loss" in line:
                self._validated_at = line["step"]
            self._stage_s.update(line["stage_s"])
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
        whole, steps = totals.period(), step - self._resumed_step
        seconds = max(rank["step_s"] for rank in totals.by_rank.values())
        cause, advice = diagnose(self._setup, whole, late.period(), steps)
        limit = "data" if whole.waiting > DATA_BOUND else "compute"
        by_step, loss_steps = list(self._losses.values()), min(max(steps // 2, 1), _LOSS_STEPS)
        return summary | {
            "first_loss": _mean_loss(by_step[:loss_steps]),
            "last_loss": _mean_loss(by_step[-loss_steps:]),
            "loss_steps": loss_steps,
            "validation_loss": self._latest.get("validation_loss"),
            "validation_loss_by_dataset": self._latest.get("validation_loss_by_dataset", {}),
            "validation_step": self._validated_at,
            "first_batch_s": self._first_wait_s,
            # A run of one step has nothing but its start, so these are unknown.
            "samples_per_s": whole.samples / seconds if seconds else None,
            "longest_wait_s": self._longest_wait_s if seconds else None,
            "waiting": whole.waiting if seconds else None,
            "stage_ms": {stage: 1000 * s / whole.samples for stage, s in whole.stage_s.items()},
            "stage_s": dict(self._stage_s),
            "shares": {name: count / samples for name, count in self._datasets.most_common()},
            "skipped": self._skipped,
            "warnings": list(self._warnings.values()),
            "limit": "unknown" if cause == "short" else limit,
            "cause": cause,
            "advice": advice,
        }


def _mean_loss(steps: list[list[tuple[float, int]]]) -> float:
    """Averages the ranks' losses in some steps, each by its number of samples."""
    pairs = [pair for ranks in steps for pair in ranks]
    return sum(loss * samples for loss, samples in pairs) / sum(samples for _, samples in pairs)


def first_few(items: list[str], limit: int = 8) -> str:
    """Joins the first items of a list, and counts the others."""
    return ", ".join(items[:limit]) + f" and {len(items) - limit:,} more" * (len(items) > limit)


def format_summary(summary: dict[str, Any]) -> str:
    """Formats the result of `ingest.training.run` as `ingest train` prints it."""
    s = summary
    if not s["samples"]:
        return (
            f"The run in {s['run_dir']} is complete at step {s['steps']}. To go on, raise "
            "train.steps (and loader.passes, if set); to start afresh, change train.run_dir."
        )
    resumed = f", resumed from step {s['resumed_from']}" if s["resumed_from"] else ""
    shares = first_few([f"{name} {share:.1%}" for name, share in s["shares"].items()])
    behind = ""
    if count := s["checkpoints_passed_over"]:
        behind = (
            f"; {count} checkpoints were skipped, as the storage was still writing earlier "
            "ones. Raise train.checkpoint_every."
        )
    return "\n".join(
        [
            f"Trained to step {s['steps']}{resumed}, on {s['samples']:,} samples",
            f"  loss     {_format_losses(s)}",
            *_format_times(s),
            f"  data     {shares}; {s['skipped']:,} samples skipped",
            f"  limit    {s['limit']}. {s['advice']}",
            f"  files    {s['run_dir']}{behind}",
            *(f"  warning  {warning}" for warning in s["warnings"]),
        ]
    )


def _format_losses(s: dict[str, Any]) -> str:
    text = f"{s['last_loss']:.4g}"
    if s["steps"] - s["resumed_from"] > 1:
        means = f" (means of {s['loss_steps']} steps)" if s["loss_steps"] > 1 else ""
        text = f"{s['first_loss']:.4g} -> {text}{means}"
    if s["validation_loss"] is not None:
        text += f", validation {s['validation_loss']:.4g}"
        if s["validation_step"] != s["steps"]:
            text += f" at step {s['validation_step']}"
    if len(by_dataset := s["validation_loss_by_dataset"]) > 1:
        text += f" ({first_few([f'{name} {loss:.4g}' for name, loss in by_dataset.items()])})"
    return text


def _format_times(s: dict[str, Any]) -> list[str]:
    first_batch = f"first batch after {s['first_batch_s']:.1f} s"
    if s["samples_per_s"] is None:
        return [f"  speed    {first_batch}"]
    stages = ", ".join(f"{stage} {ms:.3f}" for stage, ms in s["stage_ms"].items())
    return [
        f"  speed    {s['samples_per_s']:,.1f} samples/s, {first_batch}",
        f"  waits    {s['waiting']:.1%} of the time, longest {s['longest_wait_s']:.3f} s",
        f"  stages   {stages} (ms per sample)",
    ]
