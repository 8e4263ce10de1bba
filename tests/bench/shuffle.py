"""Does the default order train as well as an exactly uniform one? Validation loss, five seeds.

The default order is taken from a live loader's workers, and the others from the plan, as strict
order delivers them. All orders then train on samples decoded once, so that nothing else differs.
It also counts the episodes in a rank's batch and in a global one, with and without shards.
"""

import itertools
import statistics

import numpy as np
import torch

import ingest
from ingest.catalog import open_catalog
from ingest.samples.maker import BlockMaker
from ingest.samples.numbers.build import build_transforms
from ingest.samples.pipeline import Pipeline
from ingest.samples.report import Report
from ingest.training.policy import ChunkPolicy
from tests.bench import workloads
from tests.bench.growth import write_metadata
from tests.bench.takeover import until_takeover

STEPS, BATCH, SEEDS = 250, 32, range(5)
ORDERS = {
    "uniform": ["loader.run_length=1"],
    "default": [],
    "run_length 4": ["loader.run_length=4"],
    "run_length 32": ["loader.run_length=32"],
    "8 shards": ["loader.shards=8"],
    "64 shards": ["loader.shards=64"],
}
CAMERAS = {"g1": "observation.images.cam_high", "gr1": "observation.images.ego_view"}


def config(name, *overrides):
    streams = {
        "top": {"source": CAMERAS[name], "size": [64, 64]},
        "state": {"source": "observation.state"},
        "actions": {"source": "action", "horizon": 16},
    }
    dataset = {"path": workloads.footage().with_name(name), "align": "row"}
    tree = {
        "mixture": {"datasets": [dataset], "validation_fraction": 0.2},
        "sample": {"streams": streams},
    }
    return ingest.parse_config(tree, overrides)


def decoded(settings, split):
    pipeline = Pipeline(settings, split, None)
    samples = pipeline.plan.indexed(0, np.arange(pipeline.plan.frames))
    columns = BlockMaker(pipeline.catalog, build_transforms(pipeline.catalog)).make(
        samples, Report()
    )
    return {key: torch.from_numpy(value) for key, value in columns.items() if key != "task"}


def delivered(settings):
    """Returns the order in which the workers deliver, from the first pass that is all theirs."""
    with ingest.loader(settings) as loader:
        batches, frames = iter(loader), loader.datasets[0]["frames"]
        last = max(int(batch["position"].max()) for batch in until_takeover(loader, batches))
        first = (last // frames + 1) * frames
        indices = (batch["index"][batch["position"] >= first].tolist() for batch in batches)
        order = itertools.islice(itertools.chain.from_iterable(indices), STEPS * BATCH)
        return torch.tensor(list(order))


def planned(settings, train):
    """Returns the plan's order. Its batches are the global batches on any number of ranks."""
    plan = Pipeline(settings, "train", None).plan
    samples, keys = (
        plan.samples(0, STEPS * BATCH),
        train["episode_index"] << 32 | train["frame_index"],
    )
    return train["index"][np.searchsorted(keys, samples.episode_slot << 32 | samples.frame)]


def validation_loss(settings, train, held_out, indices):
    torch.manual_seed(settings.loader.seed)
    policy = ChunkPolicy(ingest.describe(settings))
    optimizer = torch.optim.AdamW(policy.parameters(), 1e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for rows in torch.searchsorted(train["index"], indices).split(BATCH):
        policy({key: value[rows] for key, value in train.items()}).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        return policy(held_out).item()


def episodes_per_batch(episodes, nodes, shards):
    """Counts for 8 ranks of 32 on each node, and episodes of 300 frames that have a file each."""
    root = write_metadata(workloads.WORK / f"episodes-{episodes}", [300] * episodes, "v2.1")
    tree = {"mixture": {"datasets": [{"path": str(root)}]}, "loader": {"shards": shards}}
    settings = ingest.parse_config(tree, ["loader.strict_batch_order=true"])
    pipeline = Pipeline(settings, catalog=open_catalog(settings), gops=[2]).for_ranks(8 * nodes)
    steps = pipeline.plan.at(np.arange(8 * 8 * nodes * BATCH)).episode_slot
    sizes = BATCH, 8 * nodes * BATCH
    return [np.mean([len(set(batch)) for batch in steps.reshape(-1, n).tolist()]) for n in sizes]


if __name__ == "__main__":
    print("| Episodes | Nodes | Shards | In a rank's batch | In a global batch |")
    print("|--:|--:|--:|--:|--:|")
    for episodes, nodes in itertools.product((500, 20_000), (8, 64)):
        for shards in (1, nodes):
            own, whole = episodes_per_batch(episodes, nodes, shards)
            print(f"| {episodes:,} | {nodes} | {shards} | {own:.1f} | {whole:,.0f} |")
    torch.set_num_threads(1)
    print("\n| Dataset | Order | Validation loss by seed | Mean ± std |\n|---|---|---|--:|")
    for name in CAMERAS:
        train, held_out = (decoded(config(name), split) for split in ("train", "validation"))
        for order, overrides in ORDERS.items():
            losses = []
            for seed in SEEDS:
                settings = config(name, f"loader.seed={seed}", *overrides)
                indices = planned(settings, train) if overrides else delivered(settings)
                losses.append(validation_loss(settings, train, held_out, indices))
            each = ", ".join(f"{loss:.5f}" for loss in losses)
            spread = f"{statistics.fmean(losses):.5f} ± {statistics.stdev(losses):.5f}"
            print(f"| {name} | {order} | {each} | {spread} |", flush=True)
