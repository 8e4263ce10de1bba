"""Planning at size, by simulation: 512 ranks on 64 nodes, and a billion frames in 3,000 datasets.

The datasets have metadata and no files. One process plays every rank's progress, and opens the
mixture as one rank would. Each resume has other weights and 62 to 64 nodes, so it is a new phase,
and each rank is stopped in the middle of a few blocks that came out of order.
"""

import json
import sys
import time
from dataclasses import replace

import numpy as np

import ingest
from ingest.catalog import open_catalog
from ingest.plan.placement import Node
from ingest.plan.ranges import Ranges
from ingest.samples.pipeline import Pipeline
from tests.bench import workloads
from tests.bench.growth import CAMERA, peak_mb, write_metadata

DATASETS, RANKS_PER_NODE, STEPS = 3000, 8, 5000
GOPS = [250 if number % 3 == 0 else 2 for number in range(DATASETS)]


def mixture(folder):
    roots = [folder / f"dataset-{number}" for number in range(DATASETS)]
    if not (roots[-1] / "meta/info.json").exists():
        for number, root in enumerate(roots):
            lengths = np.random.default_rng(number).integers(500, 1501, 334)
            write_metadata(root, lengths, ["v2.1", "v3.0"][number % 2])
    streams = {CAMERA: {"size": [224, 224]}, "action": {"horizon": 50}}
    datasets = [{"path": str(root), "weight": 1} for root in roots]
    return ingest.parse_config({"mixture": {"datasets": datasets}, "sample": {"streams": streams}})


def reweighted(catalog, random):
    tree = catalog.config.model_dump(mode="json", exclude_defaults=True)
    for entry in tree["mixture"]["datasets"]:
        entry["weight"] = float(random.uniform(0.5, 2))
    config = ingest.parse_config(tree)
    datasets = zip(catalog.datasets, config.mixture.datasets, strict=True)
    entries = tuple(replace(entry, config=settings) for entry, settings in datasets)
    return replace(catalog, config=config, datasets=entries)


def start(catalog, state, count):
    nodes = [Node(tuple(range(n * RANKS_PER_NODE, (n + 1) * RANKS_PER_NODE))) for n in range(count)]
    pipeline = Pipeline(catalog.config, "train", state, catalog=catalog, gops=GOPS)
    return pipeline.for_ranks(count * RANKS_PER_NODE, nodes)


def stopped(pipeline, random):
    """Returns the state after `STEPS` steps, of which each rank's last are from its next blocks."""
    state = pipeline.plan.state
    size, ranks = state.deal.block_size, len(state.deal.columns)
    rounds, done = STEPS * 32 // size, []
    for rank in range(ranks):
        whole, begun = (rounds + random.permutation(3)[:2]) * ranks * size + rank * size
        done += [(whole, whole + size), (begun, begun + 32 * random.integers(1, size // 32))]
    return state.with_done(Ranges([(0, rounds * ranks * size), *done])).to_dict()


if __name__ == "__main__":
    random, resumes = np.random.default_rng(0), int(sys.argv[1]) if sys.argv[1:] else 100
    config = mixture(workloads.WORK / "scale")
    began = time.process_time()
    catalog = open_catalog(config)
    opened, state = time.process_time() - began, None
    print(f"Opening takes {opened:.1f} s of CPU, which each row includes.\n")
    print("| Start | Frames | CPU s to open and plan | To plan a block | Peak MB | State, kB |")
    print("|--:|--:|--:|--:|--:|--:|")
    for number in range(resumes + 1):
        began, nodes = time.process_time(), 64 - number % 3
        pipeline = start(catalog, state, nodes)
        planned = time.process_time()
        shard = pipeline.shard(pipeline.plan, 100, nodes * RANKS_PER_NODE)
        pipeline.plan.samples(*next(iter(shard)))
        figures = opened + planned - began, time.process_time() - planned, peak_mb()
        state = json.loads(text := json.dumps(stopped(pipeline, random)))
        row = number, f"{pipeline.plan.frames:,}", *(f"{x:.2f}" for x in figures), len(text) // 1000
        print("|", " | ".join(map(str, row)), "|", flush=True)
        catalog = reweighted(catalog, random)
