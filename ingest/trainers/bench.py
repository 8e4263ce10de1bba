"""`--ingest.bench`: times a trainer's stock loader and then ours, with no model behind them."""

import gc
import json
import math
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

import ingest
from ingest.trainers.batches import TrainerLoader
from ingest.trainers.launcher import refuse
from ingest.trainers.summary import decodes_cameras, opening

_WARM_UP = 0.25  # Of the seconds to measure for. Workers start one after another.
_FEWEST_WAITS = 3


@dataclass(frozen=True)
class Stock:
    """The trainer's own loader."""

    make: Callable[[], Iterable[Any]]  # Opens its dataset too. It is iterated again when it ends.
    workers: int
    size_of: Callable[[Any], int] | None = None  # A batch's samples, if some batches are short.
    prefetched: int = 0  # Samples that it loads before its first batch, if that is many batches.


@dataclass(frozen=True)
class _Timing:
    start_s: float
    rate: float
    workers: int | None = None
    cached_share: float = 0.0


def bench(
    seconds: float, stock: Stock | None, ours: Callable[[], TrainerLoader], opening_s: float = 0
) -> NoReturn:
    """Prints each loader's time to its first batch, its steady rate and the ratio, and exits.

    Args:
        seconds: The least time to measure each rate over.
        stock: None if it cannot read this data.
        ours: Opens the datasets, and makes the training loader, for one rank and with no device.
        opening_s: What it took to open the datasets, if that was done before.
    """
    refuse(
        {"--ingest.bench with several ranks": int(os.environ.get("WORLD_SIZE", 1)) > 1},
        "Run it in one process, with --ingest.loader.decode_workers set to one rank's.",
    )
    ingest.keep_quiet()
    started_at = time.perf_counter()
    batches = ours()  # First, so that what we refuse is refused at once. It starts no worker.
    opening_s += time.perf_counter() - started_at
    rows = {"stock": _time_stock(stock, seconds, batches.batch_size)} if stock else {}
    found, notes = _time_ours(batches, seconds, opening_s)
    rows |= found
    if stock is None:
        notes.append("The stock loader cannot read this data, so there is no ratio.")
    elif any(timing.workers != stock.workers for timing in found.values()):
        notes.append(f"For equal workers, add --ingest.loader.decode_workers={stock.workers}.")
    print(f"{'Loader':<20}Workers  First batch, s  Samples/s  From cache  Ratio")
    for name, row in rows.items():
        ratio = f"{row.rate / rows['stock'].rate:.2f}" if stock else "-"
        start = "-" if math.isnan(row.start_s) else f"{row.start_s:.1f}"
        print(
            f"{name:<20}{row.workers:>7}{start:>16}{row.rate:>11.1f}{row.cached_share:>12.0%}"
            f"{ratio:>7}"
        )
    print(*notes, sep="\n")
    raise SystemExit(0)


def steady_rate(
    arrivals: Iterable[tuple[float, int]], seconds: float, prefetched: int = 0
) -> float | None:
    """Samples a second, from each batch's time and size. None if the batches end too soon.

    A batch that was ready when it was asked for says nothing of the loader's speed. So this is the
    slope of a line through those that had to be waited for, over at least `seconds`.
    """
    times: list[float] = []
    counts = [0]
    for moment, size in arrivals:
        times.append(moment)
        counts.append(counts[-1] + size)
        if len(times) < 2 or moment - times[0] < seconds * (1 + _WARM_UP):
            continue
        long_s = (moment - times[0]) / (len(times) - 1) / 2
        if moment - times[-2] < long_s:
            continue
        at, before = np.array(times[1:]) - times[0], np.array(counts[1:-1])
        is_used = (np.diff(times) >= long_s) & (at >= seconds * _WARM_UP) & (before >= prefetched)
        if is_used.sum() >= _FEWEST_WAITS and np.ptp(at[is_used]) >= seconds:
            return float(np.polyfit(at[is_used], before[is_used], 1)[0])
    return None


def _timed(
    batches: Iterable[Any], seconds: float, size_of: Callable[[Any], int], prefetched: int = 0
) -> _Timing | None:
    started_at, first_at = time.perf_counter(), math.nan

    def arrivals() -> Iterator[tuple[float, int]]:
        nonlocal first_at
        for batch in batches:
            now = time.perf_counter()
            first_at = now if math.isnan(first_at) else first_at
            yield now, size_of(batch)

    rate = steady_rate(arrivals(), seconds, prefetched)
    return None if rate is None else _Timing(first_at - started_at, rate)


def _time_stock(stock: Stock, seconds: float, batch_size: int) -> _Timing:
    _say("Timing the stock loader.")
    others = set(multiprocessing.active_children())
    size_of = stock.size_of or (lambda _: batch_size)
    found = _timed(_endless(stock.make), seconds, size_of, stock.prefetched)
    assert found is not None
    gc.collect()  # This ends a DataLoader's workers. Any that are left would take CPU from ours.
    for worker in set(multiprocessing.active_children()) - others:
        worker.terminate()
        worker.join()
    return replace(found, workers=stock.workers)


def _endless(make: Callable[[], Iterable[Any]]) -> Iterator[Any]:
    batches = make()
    while True:
        is_empty = True
        for batch in batches:
            is_empty = False
            yield batch
        if is_empty:
            raise ingest.ConfigError("The stock loader gives no batch. Lower the batch size.")


def _time_ours(
    batches: TrainerLoader, seconds: float, opening_s: float
) -> tuple[dict[str, _Timing], list[str]]:
    """Uses an empty cache on the disk of the user's, which is neither read nor changed."""
    config, usage = batches.loader.config, ingest.cache_usage(batches.loader.config)
    has_cache = decodes_cameras(batches.loader) and usage["frames"]["limit_bytes"] > 0
    limit_gb = usage["frames"]["limit_bytes"] / 2**30 if has_cache else 0
    if usage["folder"]:
        Path(usage["folder"]).mkdir(mode=0o700, parents=True, exist_ok=True)
    _say("\n  ".join(["Timing ours.", *opening(batches.loader)[1:-2]]))
    with tempfile.TemporaryDirectory(prefix="bench-", dir=usage["folder"]) as folder:

        def with_cache(name: str, gigabytes: float, **sampler: Any) -> TrainerLoader:
            where = f"loader.cache_dir={json.dumps(f'{folder}/{name}', ensure_ascii=False)}"
            own = ingest.parse_config(config, [where, f"loader.frame_cache_gb={gigabytes}"])
            return TrainerLoader(batches.loader.replace(own, **sampler), batches.convert)

        notes = []
        first = _time_first_pass(with_cache("first", limit_gb), seconds) if has_cache else None
        if first is None:
            first = _time_loader(with_cache("off", 0), seconds)
            if has_cache:
                notes.append("A dataset repeats within the time, so the first pass had no cache.")
        rows = {"ingest, first pass": replace(first, start_s=opening_s + first.start_s)}
        if has_cache:
            _say("Timing ours from the cache.")
            ingest.clear_cache(ingest.LoaderConfig(cache_dir=f"{folder}/first"))
            frames = _SomeFrames.of(batches.loader, first.rate * seconds / 2)
            cached = with_cache("first", limit_gb, sampler=frames.each_once())
            rows["ingest, cached"] = _time_cached(cached, frames, seconds)
            total = sum(dataset["frames"] for dataset in batches.loader.datasets)
            notes.append(
                f"Cached is over {len(frames.each_once()):,} of the {total:,} frames. A run gets "
                f"that rate as far as its cache, of at most {limit_gb:,.1f} GB, holds them all."
            )
    return rows, notes


def _time_first_pass(batches: TrainerLoader, seconds: float) -> _Timing | None:
    """None if a dataset's second pass begins first, which would come from the cache."""
    frames = {dataset["name"]: dataset["frames"] for dataset in batches.loader.datasets}

    def until_repeated() -> Iterator[Any]:
        for batch in batches:
            assert batches.loader.stats is not None
            if any(n > frames[name] for name, n in batches.loader.stats.datasets.items()):
                return
            yield batch

    with batches.loader as loader:
        found = _timed(until_repeated(), seconds, lambda _: loader.batch_size)
        return found and _with_counts(found, loader)


def _time_loader(batches: TrainerLoader, seconds: float) -> _Timing:
    with batches.loader as loader:
        found = _timed(batches, seconds, lambda _: loader.batch_size)
        assert found is not None  # The stream is endless.
        return _with_counts(found, loader)


def _time_cached(batches: TrainerLoader, frames: "_SomeFrames", seconds: float) -> _Timing:
    with batches.loader as loader:
        for _ in loader:  # This fills the cache. The next epoch has the same workers.
            pass
        loader.sampler = frames
        return replace(_time_loader(batches, seconds), start_s=math.nan)


def _with_counts(timing: _Timing, loader: ingest.Loader) -> _Timing:
    assert loader.stats is not None
    share = loader.stats.cached_frames / max(loader.stats.frames, 1)
    return replace(timing, workers=loader.workers, cached_share=share)


@dataclass(frozen=True)
class _SomeFrames:
    """An endless sampler of each dataset's first frames, by its share."""

    indices: list[range]
    shares: list[float]

    @classmethod
    def of(cls, loader: ingest.Loader, count: float) -> "_SomeFrames":
        indices, start, count = [], 0, max(count, 4 * loader.batch_size)
        for dataset in loader.datasets:
            own = min(dataset["frames"], math.ceil(count * dataset["share"]))
            indices.append(range(start, start + own))
            start += dataset["frames"]
        return cls(indices, [dataset["share"] for dataset in loader.datasets])

    def each_once(self) -> list[int]:
        return [index for own in self.indices for index in own]

    def __iter__(self) -> Iterator[int]:
        random = np.random.default_rng(0)
        while True:
            for number in random.choice(len(self.indices), 1024, p=self.shares):
                yield self.indices[number][random.integers(len(self.indices[number]))]


def _say(text: str) -> None:
    print(f"ingest: {text}", file=sys.stderr, flush=True)
