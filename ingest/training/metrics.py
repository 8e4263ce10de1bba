"""Records metrics on every rank, and writes metrics.jsonl and TensorBoard on rank 0."""

import json
import os
import statistics
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from tensorboardX import SummaryWriter

import ingest
from ingest.training.advice import Setup
from ingest.training.run_dir import METRICS, STATUS, SUMMARY, RunDir
from ingest.training.summary import Line, SummaryBuilder
from ingest.training.uploads import IncrementalUpload


class Recorder:
    """One rank's metrics. Tensors stay on the device until `gather`, so that no step waits."""

    def __init__(self, batches: ingest.Batches, names: list[str], log_samples: bool) -> None:
        self._stats, self._names, self._log_samples = batches.stats, names, log_samples
        self._lines: list[Line] = []
        self._warning_count = self._frames = self._cached_frames = 0
        self._wait_s, self._skipped, self._stage_s = 0.0, 0, dict[str, float]()
        self._clock = time.perf_counter()

    def record(self, step: int, loss: torch.Tensor, batch: dict[str, Any], **extra: Any) -> None:
        """Adds one step's line, with what the loader's counters gained since the last step."""
        stats, now = self._stats, time.perf_counter()
        skipped = stats.skipped.total()
        line = {
            "step": step,
            "rank": dist.get_rank(),
            "loss": loss.detach().reshape(()),  # `backward` accepts a loss of shape [1] too.
            "wait_s": round(stats.wait_s - self._wait_s, 6),
            "step_s": round(now - self._clock, 6),
            "samples": len(batch["position"]),
            "queue_depth": stats.queue_depth,
            "stage_s": {
                stage: round(total - self._stage_s.get(stage, 0.0), 6)
                for stage, total in stats.stage_s.items()
            },
            "datasets": batch["dataset_index"],
            "skipped": skipped - self._skipped,
            "frames": stats.frames - self._frames,
            "cached_frames": stats.cached_frames - self._cached_frames,
            "workers": stats.workers,
            "max_workers": stats.max_workers,
            **extra,
        }
        if len(stats.warnings) > self._warning_count:
            line["warnings"], self._warning_count = dict(stats.warnings), len(stats.warnings)
        self._lines.append(line | ({"positions": batch["position"]} if self._log_samples else {}))
        self._wait_s, self._skipped, self._stage_s = stats.wait_s, skipped, dict(stats.stage_s)
        self._frames, self._cached_frames, self._clock = stats.frames, stats.cached_frames, now

    def gather(self, group: Any) -> list[Line]:
        """Returns all ranks' new lines on rank 0, and none elsewhere. All ranks must call it."""
        lines = [
            {k: v.tolist() if isinstance(v, torch.Tensor) else v for k, v in line.items()}
            for line in self._lines
        ]
        for line in lines:
            line["datasets"] = dict(Counter(self._names[number] for number in line["datasets"]))
        self._lines = []
        by_rank: list[Any] | None = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
        dist.gather_object(lines, by_rank, group=group)
        lines = [line for part in by_rank or () for line in part]
        return sorted(lines, key=lambda line: (line["step"], line["rank"]))


class MetricsWriter:
    """The writer of metrics.jsonl, TensorBoard's events, status.json and summary.json.

    Object storage cannot append, so for it the growing files are kept locally and uploaded.
    """

    def __init__(self, run_dir: RunDir, resumed_step: int, setup: Setup) -> None:
        self._run_dir = run_dir
        self._scratch = None if run_dir.is_local else tempfile.TemporaryDirectory()
        self._folder = Path(self._scratch.name if self._scratch else run_dir.root)
        path = self._folder / METRICS
        self._upload = IncrementalUpload(run_dir, METRICS, path)
        if self._scratch:
            self._upload.download()
        self._file = path.open("a+b")
        self._drop_steps_after(resumed_step)
        if self._scratch:
            self._upload.truncate(self._file.tell())
        self._board = SummaryWriter(str(self._folder / "tensorboard"), purge_step=resumed_step + 1)
        self._event_files = 1
        self._appending = threading.Lock()
        self._summary = SummaryBuilder(resumed_step, setup)
        self._appender, self._thread = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._appended = self._appender.submit(lambda: None)
        self._status: Future[None] | None = None
        self._last_status: dict[str, Any] = {"stage": "Training"}

    def write(self, lines: list[Line]) -> None:
        """Writes in the background, since a shared disk may stall. `persist` raises any failure."""
        if not lines:
            return
        self._appended = self._appender.submit(self._append, lines, self._appended)
        self._summary.add(lines)
        self.update_status(step=lines[-1]["step"], loss=statistics.fmean(x["loss"] for x in lines))

    def update_status(self, **changes: Any) -> None:
        """Writes status.json, which the driver's progress bar shows, in the background."""
        self._last_status = self._last_status | changes
        if self._status is None or self._status.done():  # A slow upload must not pile up.
            self._status = self._thread.submit(
                self._run_dir.write_json, STATUS, self._last_status, durable=False
            )

    def persist(self, is_last: bool = False) -> None:
        """Makes the lines written so far survive a crash. Thread-safe."""
        self._appended.result()
        if not self._scratch:
            self._board.flush()
            os.fsync(self._file.fileno())
            return
        with self._appending:
            size = self._file.tell()
            self._board.close()  # TensorBoard reads a folder's files in turn, so each goes up once.
            finished = sorted(self._folder.glob("tensorboard/*"))
            if not is_last:
                self._event_files += 1
                folder, suffix = str(self._folder / "tensorboard"), f".{self._event_files:06d}"
                self._board = SummaryWriter(folder, filename_suffix=suffix)
        self._upload.upload(size, is_last=is_last)
        for path in finished:
            self._run_dir.write(f"tensorboard/{path.name}", path.read_bytes())
            path.unlink()

    def close(self, skipped_checkpoints: int = 0) -> None:
        """Finishes all writes, and writes the summary."""
        self._appender.shutdown()
        self._board.close()
        self._thread.shutdown()
        run_dir = self._run_dir
        run_dir.with_retries(self.persist, True)
        run_dir.with_retries(run_dir.write_json, STATUS, self._last_status)
        summary = self._summary.summary(skipped_checkpoints)
        run_dir.with_retries(run_dir.write_json, SUMMARY, summary)
        self._file.close()

    def _append(self, lines: list[Line], previous: Future[None]) -> None:
        previous.result()
        with self._appending:
            self._file.write("".join(f"{json.dumps(line)}\n" for line in lines).encode())
            self._file.flush()
            for tag, value in _scalars(lines).items():
                self._board.add_scalar(tag, value, lines[-1]["step"])

    def _drop_steps_after(self, step: int) -> None:
        """Truncates the file after `step`. Later steps are trained again, and must appear once."""
        self._file.seek(0)
        size = 0
        for line in self._file:
            if not line.endswith(b"\n") or (line.strip() and json.loads(line)["step"] > step):
                break
            size += len(line)
        self._file.truncate(size)
        self._file.seek(size)


def _scalars(lines: list[Line]) -> dict[str, float]:
    """Aggregates some lines into TensorBoard's scalars, by tag."""
    samples = sum(line["samples"] for line in lines)
    scalars = {
        "loss": statistics.fmean(line["loss"] for line in lines),
        "data/wait_s": statistics.fmean(line["wait_s"] for line in lines),
        "data/longest_wait_s": max(line["wait_s"] for line in lines),
        "data/queue_depth": statistics.fmean(line["queue_depth"] for line in lines),
        "data/skipped": sum(line["skipped"] for line in lines),
    }
    for line in lines:
        for key, prefix in (("stage_s", "stage_s_per_sample"), ("datasets", "share")):
            for name, amount in line[key].items():
                scalars[f"{prefix}/{name}"] = scalars.get(f"{prefix}/{name}", 0) + amount / samples
        if "validation_loss" in line:
            scalars["validation_loss"] = line["validation_loss"]
        for name, loss in line.get("validation_loss_by_dataset", {}).items():
            scalars[f"validation_loss_by_dataset/{name}"] = loss
    return scalars
