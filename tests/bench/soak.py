"""Streams 100,000 blocks, or for 20 minutes, and watches every process's memory."""

import argparse
import json
import time
from contextlib import suppress

import numpy as np
import psutil
from ray._private import internal_api, state

import ingest
from tests.bench import processes, workloads
from tests.bench.takeover import skip_to_takeover

WORKERS = 4  # More than there are cores, since each takes 20 blocks a second.


def memory_mb():
    """Returns unshared memory by role. The object store's pages are shared, and bounded."""
    found = {}
    for role, process in processes.by_role(psutil.Process()):
        with suppress(psutil.Error):
            info = process.memory_info()
            found[role] = found.get(role, 0) + (info.rss - info.shared) / 2**20
    return found


def soak(max_blocks, max_seconds):
    streams = {
        "cam": {"source": "observation.images.cam0", "size": [32, 32]},
        "action": {"horizon": 50},
    }
    overrides = [
        f"sample.streams={json.dumps(streams)}",
        "loader.block_size=1",
        "loader.batch_size=1",
        f"loader.decode_workers={WORKERS}",
    ]
    config = workloads.config(workloads.build("av1"), 0, *overrides)
    ingest.connect(num_cpus=WORKERS)
    loader = ingest.loader(config, format="numpy")
    skip_to_takeover(loader, batches := iter(loader))
    blocks, readings, start = 0, [], time.monotonic()
    while blocks < max_blocks and time.monotonic() - start < max_seconds:
        for _ in range(200):
            next(batches)
        blocks += 200
        readings.append((blocks, memory_mb()))
    (workloads.WORK / "soak.json").write_text(json.dumps(readings))
    late = readings[len(readings) // 2 :]  # Caches and bounded histories have filled by then.
    report = {"blocks": blocks, "seconds": round(time.monotonic() - start)}
    report["worker_processes"] = loader.workers
    for role in late[-1][1]:
        sizes = [memory.get(role, np.nan) for _, memory in late]
        slope = np.polyfit([count for count, _ in late], sizes, 1)[0] * 2**20
        report[role] = {
            "halfway_mb": round(sizes[0]),
            "end_mb": round(sizes[-1]),
            "bytes_per_block": round(slope),
        }
    store = internal_api.get_memory_info_reply(state.state).store_stats
    return report | {"spilled_bytes": store.spilled_bytes_total}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=100_000)
    parser.add_argument("--seconds", type=float, default=1200)
    arguments = parser.parse_args()
    print(json.dumps(soak(arguments.blocks, arguments.seconds), indent=1))
