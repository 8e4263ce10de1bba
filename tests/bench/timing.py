"""The measurements of one loader. `processes.run` calls each in a new process.

That process has imported torch, as a trainer has, and nothing of the loader. So every time to a
first batch includes the loader's imports, opening the dataset, and starting its processes.
"""

import itertools
import multiprocessing
import random
import statistics
import time

import torch

from tests.bench.contenders import CORES, LOADERS, Task
from tests.bench.takeover import skip_to_takeover

# Ray is still starting its helper processes when its workers' first batch comes.
WARM_UP_S = {"ours": 4, "ray_lerobot": 6, "lance": 4, "bare": 1}
BY_INDEX = 32


def rate(loader, task, seconds, min_periods=1, one_pass=False):
    """Measures the time to the first batch and then the steady rate, for ingest after its takeover.

    With `one_pass`, the rate is over all that is left of the first pass, however long that takes.
    """
    task, started_at = Task(**task), time.perf_counter()
    contender = LOADERS[loader](task)
    batches, ours, warm_up_s = contender.batches, contender.loader, WARM_UP_S.get(loader, 2)
    if one_pass:
        batches = itertools.islice(batches, ours.datasets[0]["frames"] // task.batch_size)
        warm_up_s, seconds = 0, float("inf")
    next(batches)
    result = {"first_batch_s": time.perf_counter() - started_at}
    if ours:
        skip_to_takeover(ours, batches)
        result["takeover_s"] = time.perf_counter() - started_at
    episodes = []

    def arrivals():
        for batch in batches:
            episodes.append(len(set(batch.tolist())))
            yield time.perf_counter(), contender.period()

    per_s = batches_per_s(arrivals(), warm_up_s, seconds, min_periods)
    result["samples_per_s"] = per_s * task.batch_size
    result["episodes_per_batch"] = statistics.fmean(episodes)
    return result | _finish(contender)


def batches_per_s(arrivals, warm_up_s, seconds, min_periods=1):
    """Returns the steady rate, from each batch's time and the loader's period at that time.

    Batches come in bursts, so only whole periods count. The first may have been made ahead, and is
    left out even if it outlasts the warm-up. A pool that grows changes the period, and the
    measurement then begins again.
    """
    marks, period = [], None
    for period, batches in itertools.groupby(arrivals, key=lambda arrival: arrival[1]):
        marks, began_at = [], None
        for now, _ in itertools.islice(batches, 0, None, period):
            if began_at is None:
                began_at = now
            elif now - began_at >= warm_up_s:
                marks.append(now)
            if len(marks) > min_periods and marks[-1] - marks[0] >= seconds:
                return _slope(marks) * period
    if len(marks) < 2:
        raise RuntimeError("The batches ended before a whole period. Use more episodes.")
    return _slope(marks) * period


def _slope(times):
    """Returns events per second. A fitted line depends less on the first and last than a mean."""
    return 1 / statistics.linear_regression(range(len(times)), times).slope


def start(loader, task, max_batches=None):
    """Times each batch from the loader's building, with a consumer that never pauses."""
    task, started_at = Task(**task), time.perf_counter()
    contender = LOADERS[loader](task)
    result = {"built_s": time.perf_counter() - started_at, "takeover_s": None}
    arrivals, samples = [], 0
    for batch in itertools.islice(contender.batches, max_batches):
        arrivals.append(time.perf_counter() - started_at)
        samples += len(batch)
        if contender.loader and contender.loader.workers and result["takeover_s"] is None:
            result["takeover_s"] = arrivals[-1]
    return result | {"arrivals_s": arrivals, "samples": samples} | _finish(contender)


def by_index(task):
    """Times random samples of `ingest.dataset`, one at a time, and what has to come before them."""
    started_at = time.perf_counter()
    import ingest

    config = Task(**task).config()
    config_s = time.perf_counter() - started_at
    samples = ingest.dataset(config)
    opened_at = time.perf_counter()
    for index in random.Random(0).sample(range(len(samples)), BY_INDEX):
        samples[index]
    now = time.perf_counter()
    return {"config_s": config_s, "samples_s": now - opened_at, "with_opening_s": now - started_at}


def fill_cache(task):
    """Makes every sample once, in stored order, which is faster than a shuffled pass."""
    import ingest

    samples = ingest.dataset(Task(**task).config())
    return {
        "samples": sum(torch.utils.data.DataLoader(samples, 256, num_workers=CORES, collate_fn=len))
    }


def _finish(contender):
    """Stops a loader, and returns the counts that only ingest has."""
    if not (ours := contender.loader):
        for worker in multiprocessing.active_children():  # A DataLoader would wait for each.
            worker.terminate()
        return {}
    stats, workers = ours.stats, ours.workers
    ours.close()
    return {
        "workers": workers,
        "cached_share": stats.cached_frames / max(stats.frames, 1),
        "stage_ms_per_sample": {k: 1000 * s / stats.samples for k, s in stats.stage_s.items()},
    }
