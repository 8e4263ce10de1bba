"""What do shards and equal global batches cost? One rank's CPU time for a sample, in strict order.

The baseline gives each rank whole grids, as a run that began with a version 2 data state does.
"""

import itertools
import statistics
import tempfile
import time

import ingest
from ingest.samples.pipeline import Pipeline
from tests.bench import workloads

ROUNDS, SECONDS = 5, 1.0
LAYOUTS = {  # Shards and ranks.
    "Baseline": (None, 8),
    "1 shard, 1 rank": (1, 1),
    "1 shard, 8 ranks": (1, 8),
    "8 shards, 1 rank": (8, 1),
    "8 shards, 8 ranks": (8, 8),
}
ROWS = {  # The workload, its episodes and cameras, and whether it is cached.
    "AV1, cache off": ("av1", 40, 1, False),
    "AV1, cached": ("av1", 10, 1, True),
    "H.264, GOP 250, cache off": ("h264_gop250", 400, 1, False),
    "No cameras": ("no_cameras", 40, 0, False),
}


def blocks(config, shards, ranks):
    """Yields the number of samples, each time that rank 0 has got one more block."""
    config = config.replace({"loader.shards": shards})
    loader = ingest.loader(config, rank=0, world_size=ranks, format="numpy")
    state = None
    if shards is None:
        state = loader.state_dict() | {"version": 2}
        del state["mix"]["shards"]
        loader.load_state_dict(state)
    pipeline = Pipeline(config, "train", state).for_ranks(ranks)
    size, batches = pipeline.shard(pipeline.plan, 0, ranks).block_size, iter(loader)
    while True:
        yield sum(len(b["position"]) for b in itertools.islice(batches, size // loader.batch_size))


def rate(source):
    start, samples = time.process_time(), 0
    while time.process_time() - start < SECONDS:
        samples += next(source)
    return samples / (time.process_time() - start)


if __name__ == "__main__":
    print("| Samples per CPU second |", " | ".join(LAYOUTS), "|\n|---|" + "--:|" * len(LAYOUTS))
    for title, (name, episodes, cameras, is_cached) in ROWS.items():
        with tempfile.TemporaryDirectory(dir=workloads.WORK) as cache:
            settings = ["loader.decode_workers=0", "loader.strict_batch_order=true"]
            settings += [f"loader.cache_dir={cache}", "loader.frame_cache_gb=8"] * is_cached
            config = workloads.config(workloads.build(name, episodes), cameras, *settings)
            if is_cached:
                sum(1 for _ in ingest.loader(config.replace({"loader.passes": 1})))
            sources = [blocks(config, *layout) for layout in LAYOUTS.values()]
            for source in sources:
                next(source)
            rounds = [[rate(source) for source in sources] for _ in range(ROUNDS)]
        ratios = [sorted(each[n] / each[0] for each in rounds) for n in range(1, len(LAYOUTS))]
        cells = [f"{statistics.median(r):.2f}× ({r[0]:.2f}–{r[-1]:.2f})" for r in ratios]
        baseline = statistics.median(each[0] for each in rounds)
        print(f"| {title} | {baseline:,.0f} |", " | ".join(cells), "|", flush=True)
