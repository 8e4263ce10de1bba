"""How costs grow: with the mixture, with a file, and with the cluster."""

import argparse
import json
import resource
import subprocess
import sys
import time
from unittest import mock

import numpy as np
import pyarrow as pa

import ingest
from ingest.catalog import open_catalog
from ingest.graph.coordinator import get_coordinator
from ingest.graph.messages import ExecutionKey
from ingest.graph.worker import ReadAndDecode
from ingest.jobs.write.meta import Entry, video_feature, write_meta
from ingest.plan.plan import Plan
from ingest.plan.ranges import Ranges
from ingest.plan.rank_shard import RankShard
from ingest.plan.work import PlannedWork, Tasks
from ingest.storage.files import Store
from tests.bench import processes, workloads
from tests.bench.takeover import skip_to_takeover

CAMERA = "observation.images.top"


def write_metadata(root, lengths, version="v3.0"):
    """A dataset with one camera, and no files but its metadata."""
    starts = np.cumsum(lengths) - lengths
    entries = [
        Entry(int(n), ["task"], 0, {CAMERA: (0, s / 30)}, {})
        for n, s in zip(lengths, starts, strict=True)
    ]
    features = {CAMERA: video_feature(480, 640, 30), "action": {"dtype": "float32", "shape": [14]}}
    write_meta(Store(str(root)), version, 30, features, entries, ["task"], {})
    return root


def peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def planning():
    """3,000 datasets, half v2.1 and half v3.0, of 167 episodes of about 200 frames."""
    folder, random = workloads.WORK / "metadata", np.random.default_rng(0)
    roots = [folder / f"dataset-{number}" for number in range(3000)]
    if not (roots[-1] / "meta/info.json").exists():
        for number, root in enumerate(roots):
            write_metadata(root, random.integers(100, 301, 167), ["v2.1", "v3.0"][number % 2])
    streams = {CAMERA: {"size": [224, 224]}, "action": {"horizon": 50}}
    tree = {
        "mixture": {"datasets": [{"path": str(r)} for r in roots]},
        "sample": {"streams": streams},
    }
    ingest.save_config(ingest.parse_config(tree), folder / "config.yaml")
    start = time.perf_counter()
    catalog = open_catalog(ingest.load_config(folder / "config.yaml"))
    plan = Plan(catalog, [2] * len(roots))
    planned = time.perf_counter()
    plan.samples(10**9, 10**9 + 12_800)
    return {
        "frames": plan.frames,
        "episodes": sum(len(member.episodes.index) for member in catalog.datasets),
        "seconds": planned - start,
        "peak_mb": peak_mb(),
        "planned_samples_per_s_per_worker": 12_800 / (time.perf_counter() - planned),
    }


def files():
    """The benchmark's first workload, and the same in files ten times the size."""
    results = {}
    for episodes, one_group in ((40, False), (400, False), (400, True)):
        root = workloads.build("av1", episodes, one_group)
        task = workloads.task("av1", root, workloads.CACHE_OFF)
        found = processes.run("timing:rate", {"loader": "ours", "task": task, "seconds": 10})
        results[root.name] = {
            "video_mb": (root / "all.mp4").stat().st_size / 1e6,
            "samples_per_s": found["samples_per_s"],
            "first_batch_s": found["first_batch_s"],
            "read_ms_per_sample": found["stage_ms_per_sample"]["read"],
        }
    return results


def executor(workers=6, seconds=8):
    """Blocks a second through one rank's graph, when a block is one sample of one number."""
    ingest.connect(num_cpus=workers)
    settings = ["loader.block_size=1", "loader.batch_size=1", "sample.streams={timestamp: {}}"]
    settings.append(f"loader.decode_workers={workers}")
    config = workloads.config(workloads.build("no_cameras"), 0, *settings)
    loader = ingest.loader(config, format="numpy")
    with mock.patch("ingest.graph.build.ReadAndDecode", IdleReadAndDecode), loader:
        skip_to_takeover(loader, found := iter(loader))
        for _ in range(300):
            next(found)
        start, blocks = time.perf_counter(), 0
        while time.perf_counter() - start < seconds:
            blocks += len(next(found)["position"])
        return {"blocks_per_s": blocks / seconds, "workers": loader.workers}


class IdleReadAndDecode(ReadAndDecode):
    """A worker that does no work. The graph finds its pool by "ReadAndDecode" in this name."""

    def _make_block(self, spec):
        return pa.table({"position": [spec.start]}), None


def coordinator(ranks=512, seconds=8):
    """Blocks a second through the coordinator, when it serves the graphs of 512 ranks."""
    import ray

    ingest.connect()
    actor, work = get_coordinator(), Tasks(PlannedWork(RankShard(128, None, Ranges())), 128)
    keys = [ExecutionKey(str(rank), str(rank)) for rank in range(ranks)]
    ray.get([actor.register.remote(key, work, 64, False) for key in keys])
    ray.get([actor.get_tokens.remote(key, 0) for key in keys])
    waiting = [actor.get_tokens.remote(a, number) for a in keys for number in range(1, 13)]
    ray.get(waiting[::12])
    start, tokens = time.perf_counter(), 0
    while time.perf_counter() - start < seconds and tokens < 64:
        ray.get([actor.start_block.remote(key, tokens, "worker") for key in keys])
        ray.get([actor.finish_block.remote(key, tokens, None) for key in keys])
        tokens += 1
    return {"blocks_per_s": ranks * tokens / (time.perf_counter() - start), "ranks": ranks}


PARTS = {"planning": planning, "files": files, "executor": executor, "coordinator": coordinator}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=PARTS)
    if part := parser.parse_args().part:
        print(part, json.dumps(PARTS[part](), indent=1))
    else:  # Each in a process of its own, so that memory and Ray start afresh.
        for part in PARTS:
            subprocess.run([sys.executable, "-m", __spec__.name, part], check=True)
