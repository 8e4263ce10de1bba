"""Prints a job's opening summary, its progress until the first batch, and its closing summary."""

import functools
import itertools
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from tqdm import tqdm

import ingest

_MAX_ROWS = 20  # The checkpoint's record lists all datasets.
_TICK_S, _FIRST_LINE_S, _NEXT_LINE_S = 0.2, 5.0, 30.0
# `launch` unwinds this, so the closing summary also follows an error or Ctrl-C.
at_exit = ExitStack()


class Summary:
    """The summaries of one training loader.

    Only rank 0 prints, and it counts only its batches: after an error the other ranks may be gone,
    and a collective would hang.
    """

    def __init__(self, loader: ingest.Loader) -> None:
        self._loader = loader
        self._has_started = False
        self._first_batch_s: float | None = None
        self._wait_s = 0.0  # In all, for the batches after the first.
        self._later_s = 0.0  # From the first batch until the last wait ended.
        self._first_batch_at = 0.0
        self._stats: list[Any] = []  # One for each start of the loader, which drops it on closing.

    def track(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yields the batches, and measures the wait for each."""
        if not self._has_started:
            self._has_started, started_at = True, time.perf_counter()
            at_exit.callback(self._print_closing, started_at)
            first = _wait_for_first(self._loader, batches)
            self._first_batch_at = time.perf_counter()
            self._first_batch_s = self._first_batch_at - started_at
            report(f"First batch after {_duration(self._first_batch_s)}.")
            self._collect_stats()
            while first:  # A loop over the list would keep the batch in memory.
                yield first.pop()
        while True:
            requested_at = time.perf_counter()
            try:
                batch = next(batches)
            except StopIteration:
                return
            finally:  # A wait that ends in an error or Ctrl-C counts too.
                now = time.perf_counter()
                self._wait_s += now - requested_at
                self._later_s = now - self._first_batch_at
            self._collect_stats()
            yield batch

    def _print_closing(self, started_at: float) -> None:
        elapsed_s = time.perf_counter() - started_at
        if self._first_batch_s is None:
            return report(f"Stopped after {_duration(elapsed_s)}, before the first batch.")
        later = ""  # The last checkpoint and a push to the Hub are no part of this time.
        if self._later_s:
            share = self._wait_s / self._later_s
            later = f", then {_duration(self._wait_s)} in all ({share:.1%} of the time)"
        samples, frames, cached = (
            sum(getattr(stats, name) for stats in self._stats)
            for name in ("samples", "frames", "cached_frames")
        )
        world_size = self._loader.world_size
        lines = [
            f"Delivered {_count(samples, 'sample')} in {_duration(elapsed_s)}"
            f"{f' to rank 0 of {world_size}' if world_size > 1 else ''}.",
            f"Waited   {_duration(self._first_batch_s)} for the first batch{later}",
        ]
        if frames:
            lines.append(f"Cache    gave {cached / frames:.1%} of {_count(frames, 'camera frame')}")
        rows = []
        for name in (dataset["name"] for dataset in self._loader.datasets):
            delivered = sum(stats.datasets[name] for stats in self._stats)
            skipped = sum(stats.skipped[name] for stats in self._stats)
            row = f"{name}: {delivered:,} ({delivered / max(samples, 1):.1%})"
            rows.append(f"{row}, and {skipped:,} skipped" if skipped else row)
        report(*lines, *_label_rows("Samples", rows))

    def _collect_stats(self) -> None:
        """Keeps the loader's current `stats`, which it drops when it closes."""
        stats = self._loader.stats
        if stats and not (self._stats and stats is self._stats[-1]):
            self._stats.append(stats)


def _wait_for_first(loader: ingest.Loader, batches: Iterator[Any]) -> list[Any]:
    """Returns a list of the first batch, if there is one. A thread shows progress meanwhile."""
    done = threading.Event()
    thread = threading.Thread(target=_show_progress, args=[loader, done], daemon=True)
    thread.start()
    try:
        return list(itertools.islice(batches, 1))
    finally:
        done.set()
        thread.join()


def _show_progress(loader: ingest.Loader, done: threading.Event) -> None:
    """Prints the opening summary, and the time so far: in place, or in a log file now and then."""
    print_opening = functools.cache(lambda: report(*opening_lines(loader)))  # It prints only once.
    form = "ingest: Waiting for the first batch, {elapsed}"
    started_at, due_s = time.perf_counter(), _FIRST_LINE_S
    with tqdm(bar_format=form, leave=False, disable=None) as bar:
        while not done.wait(_TICK_S):
            print_opening()
            bar.refresh()
            if bar.disable and (waited_s := time.perf_counter() - started_at) >= due_s:
                report(f"Waiting for the first batch, {waited_s:.0f} s so far.")
                due_s += _NEXT_LINE_S
    print_opening()


def opening_lines(loader: ingest.Loader) -> list[str]:
    """Returns the opening summary. Its last two lines are the workers and the cache."""
    datasets, world_size = loader.datasets, loader.world_size
    by_cameras: dict[str, list[str]] = {}
    for dataset in datasets:
        by_cameras.setdefault(_format_cameras(dataset["cameras"]), []).append(dataset["name"])
    cameras = [
        text if len(by_cameras) == 1 else f"{_abbreviate(names)}: {text}"
        for text, names in by_cameras.items()
    ]
    ranks = f" on each of {world_size} ranks" if world_size > 1 else ""
    workers = loader.config.loader.decode_workers
    pool = {
        None: "added while the trainer waits for data",
        0: "none: the trainer's process makes the samples",
    }
    return [
        f"Loading batches of {loader.batch_size}{ranks}.",
        *_label_rows("Datasets", [dataset_line(dataset) for dataset in datasets]),
        *_label_rows("Cameras", cameras),
        f"Workers  {pool.get(workers, f'{workers}{ranks}')}",
        f"Cache    {_format_cache(loader)}",
    ]


def dataset_line(dataset: dict[str, Any]) -> str:
    return (
        f"{dataset['name']}: {dataset['share']:.1%} of the samples, from "
        f"{_count(dataset['frames'], 'frame')} of {_count(dataset['episodes'], 'episode')}"
    )


def decodes_cameras(loader: ingest.Loader) -> bool:
    return any(any(dataset["cameras"].values()) for dataset in loader.datasets)


def _format_cameras(is_decoded: dict[str, bool]) -> str:
    decoded = ", ".join(key for key in is_decoded if is_decoded[key])
    left_out = ", ".join(key for key in is_decoded if not is_decoded[key])
    return f"decoded: {decoded or 'none'}; left out: {left_out or 'none'}"


def _format_cache(loader: ingest.Loader) -> str:
    if not decodes_cameras(loader):
        return "no frames to keep"
    if loader.config.loader.frame_cache_gb == 0:
        return "off"
    usage = ingest.cache_usage(loader.config)
    if usage["folder"] is None:
        return f"off, since {usage['problem']}"
    used, limit = (usage["frames"][key] / 2**30 for key in ("bytes", "limit_bytes"))
    return f"{usage['folder']}, with {used:,.1f} of at most {limit:,.1f} GB of frames"


def _label_rows(label: str, rows: Sequence[str]) -> list[str]:
    """Puts the label before the first row, and cuts a long list short."""
    if len(rows) > _MAX_ROWS + 1:
        rows = [*rows[:_MAX_ROWS], f"and {len(rows) - _MAX_ROWS:,} more"]
    return [f"{'' if number else label:<9}{row}" for number, row in enumerate(rows)]


def _abbreviate(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= 3 else f"{names[0]} and {len(names) - 1:,} others"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 600 else tqdm.format_interval(seconds)


def report(first: str, *others: str) -> None:
    """Prints a message to stderr, above the trainer's progress bar if it has one."""
    tqdm.write("\n  ".join([f"ingest: {first}", *others]), file=sys.stderr)
