"""The `bench` job: measures the loader alone."""

import copy
import threading
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ingest.config import ConfigLike, as_config
from ingest.delivery.batches import Batches
from ingest.delivery.collate import make_collate
from ingest.delivery.stats import Stats
from ingest.graph.loader import start_blocks
from ingest.plan.work import PlannedWork
from ingest.samples.block import BlockSource
from ingest.samples.pipeline import Pipeline

_BLOCKS_PER_WORKER = 2  # It reads one while it decodes the other.
_MIN_STEADY_S = 2.0  # A stream that ends sooner after its first batch has no steady rate.
_SETTLING = 3  # For so many times `seconds`, a change in the pool's size restarts the measurement.


def bench(config: ConfigLike, *, seconds: float = 20.0) -> dict[str, Any]:
    """Measures one rank's loader, with all the workers it may have and an idle consumer.

    Blocks arrive in bursts, so it measures whole rounds, in which every worker makes equally many.
    The rate, the waits, the stages and the shares are all of those same rounds.

    Args:
        config: The mixture, streams and loader to measure.
        seconds: How long to measure for, after a first round. The last round is then finished.

    Returns:
        What `ingest bench --json` prints: `samples` in `seconds` and their rate, the time to the
        first batch, waits, the decoder, the time by stage, the fraction of frames from the frame
        cache, the `passes` over the data, and `memory` as in `describe`.

    Raises:
        IngestError: The config, a dataset or the cluster cannot be used, as with `loader`.
    """
    config = as_config(config)
    started_at = time.perf_counter()
    pipeline = Pipeline(config, "train", None)
    pipeline.catalog.warn()
    shard, collate = pipeline.shard(pipeline.plan), make_collate("numpy", None)
    work = PlannedWork(shard)
    source: BlockSource = start_blocks(pipeline, work, trainer=threading.get_ident())
    with Batches(source, shard.batch_size, collate, pipeline) as batches:
        first = next(batches)
        first_batch_s = time.perf_counter() - started_at
    sample_bytes = sum(column.nbytes for column in first.values()) // len(first["position"])
    memory = pipeline.plan_memory(work, 1, sample_bytes)
    if config.loader.decode_workers == 0:
        source = start_blocks(pipeline, work)
    else:
        from ingest.graph import owned  # This imports Ray.

        # A consumer that does nothing would make the pool grow to its limit, so it starts there.
        source = owned.start(pipeline, work, memory, 1, starts_full=True)
    with Batches(source, shard.batch_size, collate, pipeline, shard) as batches:
        result = measure(batches, memory.block_size, seconds)
    frames = sum(dataset.selection.frames for dataset in pipeline.catalog.datasets)
    return result | {
        "first_batch_s": first_batch_s,
        "passes": batches.stats.samples / frames,
        "memory": memory.summary(),
    }


@dataclass(frozen=True)
class _Mark:
    """The loader's counters just after a batch arrived."""

    batches: int  # How many had arrived by then.
    time: float
    stats: Stats


def measure(batches: Batches, block_size: int, seconds: float) -> dict[str, Any]:
    """Takes batches for `seconds` and to the end of a round, and returns their figures."""
    stats, start = batches.stats, _Mark(0, time.perf_counter(), Stats())
    arrivals, episodes = [start.time], list[int]()
    marks: list[_Mark] = []  # The first batch of the first two rounds, and of the latest.
    next_round = 0  # The count of samples at which it begins.
    bar = tqdm(total=seconds, desc="Measuring", bar_format="{l_bar}{bar}| {n:.0f}/{total:.0f} s")
    with bar:
        for batch in batches:
            arrivals.append(now := time.perf_counter())
            pairs = zip(batch["dataset_index"], batch["episode_index"], strict=True)
            episodes.append(len(set(pairs)))
            if len(episodes) == 1 and not stats.workers:
                continue  # This process makes its first batch apart from the rest of that block.
            is_resized = marks and stats.workers != marks[0].stats.workers
            if is_resized and now - arrivals[1] < _SETTLING * seconds:
                marks.clear()
            count = stats.samples + stats.skipped.total()
            if not marks or count >= next_round:
                size = block_size * max(_BLOCKS_PER_WORKER * stats.workers, 1)
                next_round = (next_round if marks else count) + size
                marks[2:] = [_Mark(len(episodes), now, copy.deepcopy(stats))]
                if now - _first_counted(marks).time >= seconds:
                    break
            bar.update(min(now - _first_counted(marks).time, seconds) - bar.n)
    includes_start_up = not marks or marks[-1].time - marks[0].time < min(seconds, _MIN_STEADY_S)
    if includes_start_up:
        first, last = start, _Mark(len(episodes), arrivals[-1], stats)
    else:
        first, last = _first_counted(marks), marks[-1]
    waits = np.diff(arrivals[first.batches : last.batches + 1])
    return _gained(first, last) | {
        "includes_start_up": includes_start_up,
        "wait_s": {
            "mean": float(waits.mean()),
            "p99": float(np.quantile(waits, 0.99)),
            "max": float(waits.max()),
        },
        "episodes_per_batch": float(np.mean(episodes[first.batches : last.batches])),
        "skipped": stats.skipped.total(),
    }


def _first_counted(marks: list[_Mark]) -> _Mark:
    """The first round has the workers' imports, so it counts only if it is the only one."""
    return marks[1] if len(marks) > 2 else marks[0]


def _gained(first: _Mark, last: _Mark) -> dict[str, Any]:
    """Returns the figures of the batches after one mark, up to another."""
    old, new, seconds = first.stats, last.stats, last.time - first.time
    samples, frames = new.samples - old.samples, new.frames - old.frames
    stage_s = {stage: s - old.stage_s.get(stage, 0.0) for stage, s in new.stage_s.items()}
    return {
        "samples": samples,
        "seconds": seconds,
        "samples_per_s": samples / seconds,
        "workers": new.workers,
        "decoder": new.decoder,
        "cached_share": (new.cached_frames - old.cached_frames) / max(frames, 1),
        "stage_s": stage_s,
        "stage_ms": {stage: 1000 * s / samples for stage, s in stage_s.items()},
        "shares": {name: n / samples for name, n in (new.datasets - old.datasets).most_common()},
    }
