"""`--ingest.bench`: times a trainer's stock loader and then ours, with no model behind them."""

import functools
import gc
import itertools
import math
import multiprocessing
import os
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
from ingest.trainers.summary import decodes_cameras, opening_lines, report

_WARM_UP = 0.25  # A fraction of the measured time. It is skipped, as workers start one by one.
_MIN_WAITS = 3
# While workers start, each wait for a batch is followed by a pause this many times as long.
_PAUSE_FACTOR, _MAX_PAUSE_S = 4, 1.0


@dataclass(frozen=True)
class StockLoader:
    """How to make and time the trainer's stock loader."""

    make: Callable[[], Iterable[Any]]  # Opens its dataset too. It is iterated again when it ends.
    workers: int
    size_of: Callable[[Any], int] | None = None  # A batch's samples, if some batches are short.
    prefetched: int = 0  # Samples that it loads before its first batch, if that is many batches.


@dataclass(frozen=True)
class _Timing:
    start_s: float
    rate: float
    workers: int | None = None
    cached_fraction: float = 0.0


def bench(
    seconds: float,
    stock: StockLoader | None,
    ours: Callable[[], TrainerLoader],
    opening_s: float = 0,
) -> NoReturn:
    """Prints each loader's time to its first batch, its steady rate and the ratio, and exits.

    Args:
        seconds: The minimum time to measure each rate over.
        stock: None if the stock loader cannot read this data.
        ours: Opens the datasets and makes the training loader, for one rank and with no device.
        opening_s: The time it took to open the datasets, if that was done before `ours`.
    """
    refuse(
        {"--ingest.bench with several ranks": int(os.environ.get("WORLD_SIZE", 1)) > 1},
        "Run it in one process, with --ingest.loader.decode_workers set to one rank's.",
    )
    started_at = time.perf_counter()
    batches = ours()  # This comes first, so that a bad setting fails at once. It starts no worker.
    opening_s += time.perf_counter() - started_at
    rows = {"stock": _time_stock(stock, seconds, batches.batch_size)} if stock else {}
    our_rows, notes = _time_ours(batches, seconds, opening_s)
    rows |= our_rows
    if stock is None:
        notes.append("The stock loader cannot read this data, so there is no ratio.")
    elif any(timing.workers != stock.workers for timing in our_rows.values()):
        notes.append(f"For equal workers, add --ingest.loader.decode_workers={stock.workers}.")
    print(f"{'Loader':<20}Workers  First batch, s  Samples/s  From cache  Ratio")
    for name, row in rows.items():
        ratio = f"{row.rate / rows['stock'].rate:.2f}" if stock else "-"
        start = "-" if math.isnan(row.start_s) else f"{row.start_s:.1f}"
        print(
            f"{name:<20}{row.workers:>7}{start:>16}{row.rate:>11.1f}{row.cached_fraction:>12.0%}"
            f"{ratio:>7}"
        )
    print(*notes, sep="\n")
    raise SystemExit(0)


def steady_rate(
    arrivals: Iterable[tuple[float, int]], seconds: float, prefetched: int = 0
) -> float | None:
    """Returns samples per second from each batch's (time, size), or None if they end too soon.

    A prefetched batch says nothing of the loader's speed. So this is the slope of a line through
    the batches that had to be waited for, over at least `seconds`.
    """
    times: list[float] = []
    counts = [0]
    for now, size in arrivals:
        times.append(now)
        counts.append(counts[-1] + size)
        if len(times) < 2 or now - times[0] < seconds * (1 + _WARM_UP):
            continue
        min_wait_s = (now - times[0]) / (len(times) - 1) / 2
        if now - times[-2] < min_wait_s:
            continue
        elapsed, before = np.array(times[1:]) - times[0], np.array(counts[1:-1])
        is_steady = (elapsed >= seconds * _WARM_UP) & (before >= prefetched)
        is_used = is_steady & (np.diff(times) >= min_wait_s)
        if is_used.sum() >= _MIN_WAITS and np.ptp(elapsed[is_used]) >= seconds:
            return float(np.polyfit(elapsed[is_used], before[is_used], 1)[0])
    return None


def settled_rate(
    arrivals: Iterable[tuple[float, int]], seconds: float, workers: Callable[[], int | None]
) -> float | None:
    """Returns the `steady_rate` of a pool that has stopped growing, or None if there is none.

    `workers` returns the pool's size, which is 0 while this process makes the first blocks. Ray
    starts its workers at a low priority, so until then this pauses to leave them the cores.
    """
    for size, at_that_size in itertools.groupby(arrivals, lambda _: workers()):
        if size == 0:
            resumed_at = time.perf_counter()
            for _ in at_that_size:
                time.sleep(min(_PAUSE_FACTOR * (time.perf_counter() - resumed_at), _MAX_PAUSE_S))
                resumed_at = time.perf_counter()
        elif (rate := steady_rate(at_that_size, seconds)) is not None:
            return rate
    return None


def _time_batches(
    batches: Iterable[Any],
    size_of: Callable[[Any], int],
    rate_of: Callable[[Iterable[tuple[float, int]]], float | None],
) -> _Timing | None:
    """Measures the time to the first batch and the steady rate, or None if they end too soon."""
    started_at = time.perf_counter()
    arrivals = ((time.perf_counter(), size_of(batch)) for batch in batches)
    if first := next(arrivals, None):
        rate = rate_of(itertools.chain([first], arrivals))
        return None if rate is None else _Timing(first[0] - started_at, rate)
    return None


def _time_stock(stock: StockLoader, seconds: float, batch_size: int) -> _Timing:
    report("Timing the stock loader.")
    others = set(multiprocessing.active_children())
    size_of = stock.size_of or (lambda _: batch_size)
    rate_of = functools.partial(steady_rate, seconds=seconds, prefetched=stock.prefetched)
    timing = _time_batches(_endless(stock.make), size_of, rate_of)
    assert timing is not None
    gc.collect()  # This ends a DataLoader's workers. Any that are left would take CPU from ours.
    for worker in set(multiprocessing.active_children()) - others:
        worker.terminate()
        worker.join()
    return replace(timing, workers=stock.workers)


def _endless(make: Callable[[], Iterable[Any]]) -> Iterator[Any]:
    """Yields the stock loader's batches, epoch after epoch."""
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
    """Returns our rows of the table, and notes. It uses a new cache inside the user's folder."""
    config, usage = batches.loader.config, ingest.cache_usage(batches.loader.config)
    has_cache = decodes_cameras(batches.loader) and usage["frames"]["limit_bytes"] > 0
    limit_gb = usage["frames"]["limit_bytes"] / 2**30 if has_cache else 0
    if usage["folder"]:
        Path(usage["folder"]).mkdir(mode=0o700, parents=True, exist_ok=True)
    report("Timing ours.", *opening_lines(batches.loader)[1:-2])
    with tempfile.TemporaryDirectory(prefix="bench-", dir=usage["folder"]) as folder:

        def with_cache(name: str, gigabytes: float, **sampler: Any) -> TrainerLoader:
            changes = {"loader.cache_dir": f"{folder}/{name}", "loader.frame_cache_gb": gigabytes}
            loader = batches.loader.replace(config.replace(changes), **sampler)
            return TrainerLoader(loader, batches.convert)

        notes, first = [], None
        if has_cache:
            first = _time_loader(with_cache("first", limit_gb), seconds, first_pass_only=True)
        if has_cache and first is None:
            notes.append("A dataset repeats within the time, so the first pass had no cache.")
        first = first or _time_loader(with_cache("off", 0), seconds)
        assert first is not None  # The loader is endless.
        rows = {"ingest, first pass": replace(first, start_s=opening_s + first.start_s)}
        if has_cache:
            report("Timing ours from the cache.")
            ingest.clear_cache(ingest.LoaderConfig(cache_dir=f"{folder}/first"))
            subset = _SubsetSampler(batches.loader, first.rate * seconds / 2)
            cached = with_cache("first", limit_gb, sampler=subset.indices)
            rows["ingest, cached"] = _time_cached(cached, subset, seconds)
            total = sum(dataset["frames"] for dataset in batches.loader.datasets)
            notes.append(
                f"Cached is over {len(subset.indices):,} of the {total:,} frames. A run gets "
                f"that rate as far as its cache, of at most {limit_gb:,.1f} GB, holds them all."
            )
    return rows, notes


def _time_loader(
    batches: TrainerLoader, seconds: float, first_pass_only: bool = False
) -> _Timing | None:
    """Times our loader. With `first_pass_only`, returns None if a dataset repeats too soon."""
    with batches.loader as loader:
        frames = {dataset["name"]: dataset["frames"] for dataset in loader.datasets}

        def is_first_pass(_: object) -> bool:
            assert loader.stats is not None
            return all(count <= frames[name] for name, count in loader.stats.datasets.items())

        def rate_of(arrivals: Iterable[tuple[float, int]]) -> float | None:
            if loader.config.loader.decode_workers == 0:
                return steady_rate(arrivals, seconds)
            return settled_rate(arrivals, seconds, lambda: loader.workers)

        timed = itertools.takewhile(is_first_pass, batches) if first_pass_only else batches
        timing = _time_batches(timed, lambda _: loader.batch_size, rate_of)
        assert loader.stats is not None
        fraction = loader.stats.cached_frames / max(loader.stats.frames, 1)
        return timing and replace(timing, workers=loader.workers, cached_fraction=fraction)


def _time_cached(batches: TrainerLoader, subset: "_SubsetSampler", seconds: float) -> _Timing:
    """Fills the cache with one epoch of the subset, and then times endless draws from it."""
    with batches.loader as loader:
        for _ in loader:  # This fills the cache. The next epoch has the same workers.
            pass
        loader.sampler = subset
        timing = _time_loader(batches, seconds)
    assert timing is not None
    return replace(timing, start_s=math.nan)


class _SubsetSampler:
    """An endless sampler of about `count` frames: the first of each dataset, by its share."""

    def __init__(self, loader: ingest.Loader, count: float) -> None:
        self._shares = [dataset["share"] for dataset in loader.datasets]
        self._ranges, start, count = [], 0, max(count, 4 * loader.batch_size)
        for dataset in loader.datasets:
            size = min(dataset["frames"], math.ceil(count * dataset["share"]))
            self._ranges.append(range(start, start + size))
            start += dataset["frames"]
        self.indices = list(itertools.chain(*self._ranges))

    def __iter__(self) -> Iterator[int]:
        random = np.random.default_rng(0)
        while True:
            for number in random.choice(len(self._ranges), 1024, p=self._shares):
                yield self._ranges[number][random.integers(len(self._ranges[number]))]
