"""The `bench` job: measures the loader alone."""

import time
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ingest.config import Config
from ingest.delivery.batches import Batches
from ingest.delivery.collate import make_collate
from ingest.graph.loader import start_blocks
from ingest.plan.work import PlannedWork
from ingest.samples.pipeline import Pipeline

# A wait this long means that the consumer had caught up with the workers.
_DRAINED_S = 0.02


def bench(config: Config, *, seconds: float = 20.0) -> dict[str, Any]:
    """Measures the loader's speed, with a consumer that does nothing.

    Blocks arrive in bursts, so the rate is the slope of a line fitted to all arrival times.

    Args:
        config: The mixture, streams and loader to measure.
        seconds: About how long to measure for, after the first batch.

    Returns:
        What `ingest bench --json` prints: samples per second, the time to the first batch, waits,
        the decoder, seconds by stage, and the fraction of frames from the frame cache.

    Raises:
        IngestError: The config, a dataset or the cluster cannot be used, as with `loader`.
    """
    start = time.perf_counter()
    pipeline = Pipeline(config, "train", None)
    pipeline.catalog.warn()
    planning_s = time.perf_counter() - start
    if config.loader.decode_workers != 0:
        from ingest.graph.cluster.start import connect  # This imports Ray.

        connect()
    start = time.perf_counter()
    arrivals, counts, episodes = [], [], []
    bar = tqdm(total=seconds, desc="Measuring", bar_format="{l_bar}{bar}| {n:.0f}/{total:.0f} s")
    shard = pipeline.shard(pipeline.plan)
    blocks = start_blocks(pipeline, PlannedWork(shard), shard.block_size)
    collate = make_collate("numpy", None)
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
        "first_batch_s": planning_s + (arrivals[0] - start if arrivals else elapsed),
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
