"""Measures ingest on HDF5, Zarr, MCAP and RLDS files, shuffled, beside other ways to read them.

With the cache off, it stands beside a plain `DataLoader` or bare decoding. Cached, it stands beside
a cached LeRobot dataset, with three cameras of 224×224 in each.
"""

import argparse
import json
import os
import sys
import tempfile

from tests.bench import processes, timing, workloads
from tests.bench.compare import median, rates_cell, ratios_cell
from tests.bench.contenders import LOADERS
from tests.bench.entries import ROOM_FOR_ALL
from tests.bench.format_loaders import PEERS
from tests.bench.format_workloads import WORKLOADS, task
from tests.bench.tables import markdown
from tests.support import leave_all_to_workers

CACHED = "aloha_jpeg", "zarr", "mcap_h264", "rlds"
# These datasets are small. Without this, a worker's memory would hold all their unpacked chunks.
CACHE_OFF = workloads.CACHE_OFF, "loader.cache_mb=16"
CACHED_EPISODES, LEROBOT_EPISODES = list(range(8)), 2  # About 500 frames of each.


def rates(jobs, seconds):
    """Measures each job in this process, so that Ray starts only once."""
    leave_all_to_workers()  # Otherwise the first blocks, made here, would slow their start.
    LOADERS.update(PEERS)
    results = {}
    for key, (loader, given) in jobs.items():
        results[key] = timing.rate(loader, given, seconds)
        print(key, json.dumps(results[key]), flush=True)
    return {"rates": results}


def fill_caches(tasks):
    return {"samples": [timing.fill_cache(given)["samples"] for given in tasks]}


def cached_tasks(names, cache):
    overrides = [cache, ROOM_FOR_ALL]
    some = f"mixture.datasets.0.episodes={CACHED_EPISODES}"
    tasks = {n: task(n, overrides + [some] * (n != "pusht"), cameras=3) for n in names}
    lerobot = workloads.task("av1", workloads.build("av1", LEROBOT_EPISODES), *overrides)
    return {"lerobot": lerobot} | tasks


def measure(arguments):
    results = {}
    with tempfile.TemporaryDirectory(dir=workloads.WORK) as folder:
        cache = f"loader.cache_dir={folder}"
        tasks = {name: task(name, [cache, *CACHE_OFF]) for name in arguments.workloads}
        peers = {f"{name} peer": (WORKLOADS[name].peer, given) for name, given in tasks.items()}
        ours = {f"{name} ours": ("ours", given) for name, given in tasks.items()}
        if arguments.cached:
            cached = cached_tasks(arguments.cached, cache)
            processes.run("formats:fill_caches", {"tasks": list(cached.values())})
            ours |= {f"{name} cached": ("ours", given) for name, given in cached.items()}
        for jobs in filter(None, [peers, ours] * arguments.runs):
            os.sync()
            given = {"jobs": jobs, "seconds": arguments.seconds}
            for key, result in processes.run("formats:rates", given)["rates"].items():
                if key.endswith("cached") and result["cached_share"] < 0.99:
                    raise SystemExit(f"{key}: {result['cached_share']:.0%}. Is the disk full?")
                results.setdefault(key, []).append(result)
                print(key, json.dumps(result), file=sys.stderr, flush=True)
    return results


def table(results):
    header = ["Workload", "Beside", "ingest, samples/s", "The other, samples/s", "Ratio"]
    rows = []
    for name, workload in WORKLOADS.items():
        if ours := results.get(f"{name} ours"):
            is_bare, peer = workload.peer.startswith("bare"), results[f"{name} peer"]
            label = "bare decode and resize" if is_bare else "a plain DataLoader"
            rows.append((workload.title, label, ours, peer))
    for name, workload in WORKLOADS.items():
        if ours := results.get(f"{name} cached"):
            title = f"{workload.title.split(',')[0]}, cached"
            rows.append((title, "LeRobot v3.0, cached", ours, results["lerobot cached"]))
    cells = [
        [
            *labels,
            rates_cell(ours),
            rates_cell(other),
            ratios_cell(ours, other),
            f"{median(ours, 'episodes_per_batch'):.0f}",
        ]
        for *labels, ours, other in rows
    ]
    return markdown([*header, "ingest's episodes per batch"], cells, labels=2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--cached", nargs="*", choices=WORKLOADS, default=CACHED)
    workloads.WORK.mkdir(parents=True, exist_ok=True)
    print(table(measure(parser.parse_args())))
