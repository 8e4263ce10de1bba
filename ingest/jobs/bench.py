"""Measures a config's stream, with a consumer that does nothing."""

import time
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ingest.config import Config
from ingest.delivery.batches import Batches
from ingest.delivery.collate import collator
from ingest.graph.loader import start_blocks
from ingest.plan.work import PlannedWork
from ingest.samples.pipeline import Pipeline

# A wait this long means that the consumer had caught up with the workers.
_DRAINED_S = 0.02


def bench(config: Config, *, seconds: float = 20.0) -> dict[str, Any]:
    """Measures a config's stream, with a consumer that does nothing.

    Blocks arrive in bursts, so the rate is the slope of a line through all arrival times.

    Args:
        config: The stream to measure.
        seconds: About how long to measure for, after the first batch.

    Returns:
        Samples a second, the time to the first batch, waits, the decoder, seconds by stage, and the
        share of frames that came from the frame cache.

    Raises:
        IngestError: As for a stream.
    """
    start = time.perf_counter()
    pipeline = Pipeline(config, "train", None)
    pipeline.catalog.warn()
    planning_s = time.perf_counter() - start
    if config.loader.decode_workers != 0:
        from ingest.graph.cluster.start import connect  # Late, as it loads Ray.

        connect()
    start = time.perf_counter()
    clock, counts, episodes = [], [], []
    bar = tqdm(total=seconds, desc="Measuring", bar_format="{l_bar}{bar}| {n:.0f}/{total:.0f} s")
    shard = pipeline.shard(pipeline.plan)
    blocks = start_blocks(pipeline, PlannedWork(shard), shard.block_size)
    with Batches(blocks, shard.batch_size, collator("numpy", None), pipeline, shard) as stream, bar:
        for batch in stream:
            clock.append(time.perf_counter())
            counts.append(stream.stats.samples)
            episodes.append(
                len(set(zip(batch["dataset_index"], batch["episode_index"], strict=True)))
            )
            bar.update(min(clock[-1] - clock[0], seconds) - bar.n)
            # Ending on a wait, as the measurement began, leaves no block half counted.
            caught_up = len(clock) > 1 and clock[-1] - clock[-2] > _DRAINED_S
            if clock[-1] - clock[0] > seconds * (1 if caught_up else 3):
                break
    stats, waits = stream.stats, np.diff(clock)
    ended = stats.samples == pipeline.plan.total
    whole_run = len(clock) < 2 or (ended and clock[-1] - clock[0] < min(seconds, 2))
    spent = (clock[-1] if clock else time.perf_counter()) - start
    return {
        "samples": stats.samples,
        "samples_per_s": stats.samples / spent if whole_run else _rate(clock, counts),
        "includes_start_up": whole_run,
        "first_batch_s": planning_s + (clock[0] - start if clock else spent),
        "wait_s": {
            "mean": float(waits.mean()) if len(waits) else 0.0,
            "p99": float(np.quantile(waits, 0.99)) if len(waits) else 0.0,
            "max": float(waits.max(initial=0.0)),
        },
        "decoder": stats.decoder,
        "cached_share": stats.cached_frames / max(stats.frames, 1),
        "stage_s": stats.stage_s,
        "episodes_per_batch": float(np.mean(episodes or [0])),
        "shares": {name: count / stats.samples for name, count in stats.datasets.items()},
        "skipped": stats.skipped.total(),
    }


def _rate(clock: list[float], counts: list[int]) -> float:
    times = np.array(clock) - clock[0]
    return float(1 / np.polyfit(counts, times, 1)[0])
