"""The `bench` job: measures the loader alone."""

import time
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ingest.config import ConfigLike, as_config
from ingest.delivery.batches import Batches
from ingest.delivery.collate import make_collate
from ingest.graph.loader import start_blocks
from ingest.plan.work import PlannedWork
from ingest.samples.block import BlockSource
from ingest.samples.pipeline import Pipeline

# A wait this long means that the consumer had caught up with the workers.
_DRAINED_S = 0.02


def bench(config: ConfigLike, *, seconds: float = 20.0) -> dict[str, Any]:
    """Measures the loader's speed, with a consumer that does nothing.

    The rate is that of the workers alone, with as many as the pool may grow to.
    Blocks arrive in bursts, so the rate is the slope of a line fitted to all arrival times.

    Args:
        config: The mixture, streams and loader to measure.
        seconds: About how long to measure for, after the first batch.

    Returns:
        What `ingest bench --json` prints: samples per second, the time to the first batch, waits,
        the decoder, seconds by stage, the fraction of frames from the frame cache, and
        `memory` as in `describe`.

    Raises:
        IngestError: The config, a dataset or the cluster cannot be used, as with `loader`.
    """
    config = as_config(config)
    start = time.perf_counter()
    pipeline = Pipeline(config, "train", None)
    pipeline.catalog.warn()
    shard, collate = pipeline.shard(pipeline.plan), make_collate("numpy", None)
    work = PlannedWork(shard)
    memory = pipeline.plan_memory(work, 1)
    if config.loader.decode_workers != 0:
        with Batches(start_blocks(pipeline, work), shard.batch_size, collate, pipeline) as first:
            next(first, None)
        first_batch_s = time.perf_counter() - start
        from ingest.graph import owned  # This imports Ray.

        # A consumer that does nothing would make the pool grow to its limit, so it starts there.
        blocks: BlockSource = owned.start(pipeline, work, memory, 1, starts_full=True)
    else:
        first_batch_s, blocks = None, start_blocks(pipeline, work)
    opened_s, start = time.perf_counter() - start, time.perf_counter()
    arrivals, counts, episodes = [], [], []
    bar = tqdm(total=seconds, desc="Measuring", bar_format="{l_bar}{bar}| {n:.0f}/{total:.0f} s")
    with Batches(blocks, shard.batch_size, collate, pipeline, shard) as batches, bar:
        for batch in batches:
            arrivals.append(time.perf_counter())
            counts.append(batches.stats.samples)
            pairs = zip(batch["dataset_index"], batch["episode_index"], strict=True)
            episodes.append(len(set(pairs)))
            bar.update(min(arrivals[-1] - arrivals[0], seconds) - bar.n)
            # Ending on a wait, as the measurement began, leaves no block half counted.
            caught_up = len(arrivals) > 1 and arrivals[-1] - arrivals[-2] > _DRAINED_S
            if arrivals[-1] - arrivals[0] > seconds * (1 if caught_up else 3):
                break
    stats, times = batches.stats, np.array(arrivals) - start
    waits = np.diff(times) if len(times) > 1 else np.zeros(1)
    ended = stats.samples == pipeline.plan.total
    includes_start_up = bool(len(times) < 2 or (ended and np.ptp(times) < min(seconds, 2)))
    elapsed = times[-1] if arrivals else time.perf_counter() - start
    rate = stats.samples / elapsed if includes_start_up else 1 / np.polyfit(counts, times, 1)[0]
    return {
        "samples": stats.samples,
        "samples_per_s": float(rate),
        "includes_start_up": includes_start_up,
        "first_batch_s": first_batch_s or opened_s + (times[0] if arrivals else elapsed),
        "workers": stats.workers,
        "memory": memory.summary(),
        "wait_s": {
            "mean": float(waits.mean()),
            "p99": float(np.quantile(waits, 0.99)),
            "max": float(waits.max()),
        },
        "decoder": stats.decoder,
        "cached_share": stats.cached_frames / max(stats.frames, 1),
        "stage_s": stats.stage_s,
        "episodes_per_batch": float(np.mean(episodes or [0])),
        "shares": {name: count / stats.samples for name, count in stats.datasets.items()},
        "skipped": stats.skipped.total(),
    }
