"""Does the default order train as well as an exactly uniform one? Validation loss, three seeds.

The default order is taken from a live loader's workers. So are runs of 4, which prepared data
gets, and of 32. All orders then train on samples decoded once, so that nothing else differs.
"""

import itertools
import statistics

import numpy as np
import torch

import ingest
from ingest.samples.maker import BlockMaker
from ingest.samples.numbers.build import build_transforms
from ingest.samples.pipeline import Pipeline
from ingest.samples.report import Report
from ingest.training.policy import ChunkPolicy
from tests.bench import workloads
from tests.bench.takeover import until_takeover

STEPS, BATCH, SEEDS = 250, 32, (0, 1, 2)
ORDERS = {
    "uniform": None,
    "default": [],
    "run_length 4": ["loader.run_length=4"],
    "run_length 32": ["loader.run_length=32"],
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


def uniform(settings, train):
    """Returns the plan's order, which is what `run_length: 1` with strict order delivers."""
    plan = Pipeline(ingest.parse_config(settings, ["loader.run_length=1"]), "train", None).plan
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


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| Dataset | Order | Validation loss by seed | Mean ± std |\n|---|---|---|--:|")
    for name in CAMERAS:
        train, held_out = (decoded(config(name), split) for split in ("train", "validation"))
        for order, overrides in ORDERS.items():
            losses = []
            for seed in SEEDS:
                settings = config(name, f"loader.seed={seed}", *overrides or ())
                indices = uniform(settings, train) if overrides is None else delivered(settings)
                losses.append(validation_loss(settings, train, held_out, indices))
            each = ", ".join(f"{loss:.5f}" for loss in losses)
            spread = f"{statistics.fmean(losses):.5f} ± {statistics.stdev(losses):.5f}"
            print(f"| {name} | {order} | {each} | {spread} |", flush=True)
