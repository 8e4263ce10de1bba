"""Builds and formats a run's summary: how fast it went, and what limited it."""

import statistics
from collections import Counter, defaultdict, deque
from typing import Any

Line = dict[str, Any]
_DATA_BOUND = 0.05  # A run that waits for data for more of its time is limited by the loader.
_ADVICE = {
    "decode": "Run `ingest prepare` once, or add CPUs with loader.decode_workers unset.",
    "read": "Raise loader.read_threads or loader.cache_mb, or move the data nearer.",
    "values": "Speed up sample.hook and the datasets' transforms, or add CPU nodes.",
}
_KEEPS_UP = "The loader keeps up. For more speed, raise train.workers or loader.batch_size."


class SummaryBuilder:
    """Running totals of the lines of metrics.jsonl, from the step at which the run resumed."""

    def __init__(self, resumed_step: int) -> None:
        self._resumed_step = resumed_step
        self._latest: Line = {"step": resumed_step}  # Each key's last value.
        self._first_losses: list[float] = []
        self._last_losses: deque[float] = deque(maxlen=20)
        self._datasets: Counter[str] = Counter()
        self._stage_s: Counter[str] = Counter()
        self._skipped = 0
        self._warnings: dict[str, str] = {}
        self._first_wait_s = self._longest_wait_s = 0.0
        # Each rank's samples, step_s and wait_s, without the first step, which includes start-up.
        self._steady: defaultdict[int, Counter[str]] = defaultdict(Counter)

    def add(self, lines: list[Line]) -> None:
        for line in lines:
            self._latest |= line
            if len(self._first_losses) < 20:
                self._first_losses.append(line["loss"])
            self._last_losses.append(line["loss"])
            self._datasets.update(line["datasets"])
            self._stage_s.update(line["stage_s"])
            self._skipped += line["skipped"]
            self._warnings |= line.get("warnings", {})
            if line["step"] == self._resumed_step + 1:
                self._first_wait_s = max(self._first_wait_s, line["wait_s"])
                continue
            self._longest_wait_s = max(self._longest_wait_s, line["wait_s"])
            self._steady[line["rank"]].update({k: line[k] for k in ("samples", "step_s", "wait_s")})

    def summary(self, skipped_checkpoints: int = 0) -> dict[str, Any]:
        samples, step = self._datasets.total(), self._latest["step"]
        summary = {"steps": step, "resumed_from": self._resumed_step, "samples": samples}
        summary["checkpoints_passed_over"] = skipped_checkpoints
        if not samples:
            return summary
        ranks = self._steady.values()
        waiting = max((rank["wait_s"] / rank["step_s"] for rank in ranks), default=0.0)
        slowest = max(_ADVICE, key=lambda stage: self._stage_s[stage])
        limit = "data" if waiting > _DATA_BOUND else "compute"
        return summary | {
            "first_loss": statistics.fmean(self._first_losses),
            "last_loss": statistics.fmean(self._last_losses),
            "validation_loss": self._latest.get("validation_loss"),
            "validation_loss_by_dataset": self._latest.get("validation_loss_by_dataset", {}),
            "samples_per_s": sum(rank["samples"] / rank["step_s"] for rank in ranks),
            "first_batch_s": self._first_wait_s,
            "longest_wait_s": self._longest_wait_s,
            "waiting": waiting,
            "stage_s": dict(self._stage_s),
            "shares": {name: count / samples for name, count in self._datasets.most_common()},
            "skipped": self._skipped,
            "warnings": list(self._warnings.values()),
            "limit": limit,
            "advice": _ADVICE[slowest] if limit == "data" else _KEEPS_UP,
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
