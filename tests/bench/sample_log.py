"""What the sample log costs a step: python -m tests.bench.sample_log [CONFIG]...

It is too little to show in a run's speed. So this times the log's own work, in all its threads, and
compares it with a step of the default policy and with a cached batch. The default is the demo.
"""

import itertools
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import ingest
from ingest.delivery import batching
from ingest.delivery.sample_log import writer
from ingest.training.policy import ChunkPolicy

STEPS = 128
INTERVAL_S = writer._LOCAL_INTERVAL_S


def measure(config, run):
    """Returns CPU milliseconds per step of the log, the loader and the policy."""
    checksum_s, checksums = [], batching.sample_checksums

    def timed(columns):
        start = time.process_time()
        result = checksums(columns)
        checksum_s.append(time.process_time() - start)
        return result

    policy = ChunkPolicy(ingest.describe(config))
    optimizer = torch.optim.AdamW(policy.parameters(), fused=True)
    batching.sample_checksums, rows = timed, []
    with ingest.loader(config) as loader:
        log, batches = loader.log_samples(run), iter(loader)
        warm_up = ingest.describe(config)["frames"] // loader.batch_size + 8  # It fills the cache.
        for step in range(warm_up):
            next(batches)
            log.record(step, 0.0)
        log.flush()
        checksum_s.clear()
        size, flushed_at = log_bytes(run), time.process_time()
        for step in range(warm_up, warm_up + STEPS):
            times = [time.process_time()]
            batch = next(batches)
            times.append(time.process_time())
            (loss := policy(batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
            times.append(time.process_time())
            log.record(step, loss)
            if times[0] - flushed_at > INTERVAL_S:  # As its thread would, if it were let.
                log.flush()
                flushed_at = times[0]
            times.append(time.process_time())
            rows.append([b - a for a, b in itertools.pairwise(times)])
    batching.sample_checksums = checksums
    load_s, policy_s, record_s = np.mean(rows, axis=0)
    checksum = sum(checksum_s) / STEPS
    found = 1000 * np.array([record_s, checksum, load_s - checksum, policy_s])
    return *found, (log_bytes(run) - size) / STEPS


def log_bytes(run):
    return sum(part.stat().st_size for part in run.glob("sample_log/rank-*/*"))


if __name__ == "__main__":
    writer._LOCAL_INTERVAL_S = 3600
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        for number, path in enumerate(sys.argv[1:] or [ingest.write_demo(Path(scratch, "demo"))]):
            settings = ["loader.decode_workers=0", f"loader.cache_dir={scratch}/cache"]
            config = ingest.as_config(path, settings)
            record, checksum, load, policy, size = measure(config, Path(scratch, f"run-{number}"))
            cost = record + checksum
            print(
                f"{Path(path).name}: {size:.0f} bytes and {cost:.3f} ms a step ({record:.3f} to "
                f"record, {checksum:.3f} for checksums). That is {cost / (load + policy):.2%} of "
                f"{load:.1f} ms for a cached batch and {policy:.1f} ms for the policy."
            )
