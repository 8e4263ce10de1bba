"""What rules cost: evaluating them on ten million frames, and streaming with frame weights."""

import resource
import subprocess
import sys
import tempfile
import time

import numpy as np

import ingest
from ingest.jobs.write.encoding import encode_rows
from ingest.jobs.write.meta import Entry, file_name, write_meta
from ingest.storage.files import Store
from tests.bench import processes, workloads

EPISODES, LENGTH, PER_FILE = 25_000, 400, 1000
ROOT = workloads.WORK / "ten-million"
RULES = {
    "tables": {"labels": "labels.csv"},
    "where": "labels.success AND task LIKE '%cube%' AND action[1] > -2",
    "frame_weight": "labels.weight * (1 + abs(action[2]))",
    "drop_idle": {"stream": "action"},
}


def write_large():
    random, store, frame = np.random.default_rng(0), Store(str(ROOT)), np.arange(LENGTH)
    for file in range(EPISODES // PER_FILE):
        rows = [
            {"action": random.standard_normal((LENGTH, 14), np.float32)}
            | {"timestamp": (frame / 30).astype(np.float32), "frame_index": frame}
            | {"episode_index": 0 * frame + episode, "index": episode * LENGTH + frame}
            | {"task_index": 0 * frame}
            for episode in range(file * PER_FILE, (file + 1) * PER_FILE)
        ]
        store.write(file_name("v3.0", file), encode_rows(rows, 30))
    lines = (f"{episode},{episode % 10 > 0},{1 + episode % 3}\n" for episode in range(EPISODES))
    store.write("labels.csv", f"episode_index,success,weight\n{''.join(lines)}".encode())
    entries = [Entry(LENGTH, ["the cube"], e // PER_FILE, {}, {}) for e in range(EPISODES)]
    features = {"action": {"dtype": "float32", "shape": [14]}}
    write_meta(store, "v3.0", 30, features, entries, ["the cube"], {})


def evaluate():
    with tempfile.TemporaryDirectory() as cache:
        mixture = {"datasets": [{"path": ROOT} | RULES]}
        config = ingest.parse_config({"mixture": mixture, "loader": {"cache_dir": cache}})
        for title in ("Evaluating", "Opening again"):
            start, frames = time.perf_counter(), len(ingest.dataset(config))
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
            print(f"{title}: {time.perf_counter() - start:.1f} s, {peak:.2f} GB, {frames:,} kept")


def rate(workload, *overrides):
    task = workloads.task(workload, workloads.build(workload), workloads.CACHE_OFF, *overrides)
    given = {"loader": "ours", "task": task, "seconds": 12}
    return processes.run("timing:rate", given)["samples_per_s"]


if __name__ == "__main__":
    if sys.argv[1:] == ["evaluate"]:
        sys.exit(evaluate())
    if not (ROOT / "meta/info.json").exists():
        write_large()
    subprocess.run([sys.executable, "-m", "tests.bench.curation", "evaluate"], check=True)
    weights = "mixture.frame_weight=CASE WHEN frame_index // 25 % 4 = 0 THEN 4 ELSE 1 END"
    for workload in ("av1", "no_cameras"):
        ratios = [rate(workload, weights) / rate(workload) for _ in range(3)]
        print(f"{workload}, weighted over unweighted: {np.round(ratios, 2)}")
