"""Wait per step for several loaders, with a sleep in place of the GPU's step."""

import argparse
import itertools
import json
import tempfile
import time

import numpy as np
import torch
from matplotlib.figure import Figure

import ingest
from ingest.samples.maker import BlockMaker
from ingest.samples.numbers.build import build_transforms
from ingest.samples.pipeline import Pipeline
from ingest.samples.report import Report
from ingest.training.checkpoints import Saver
from ingest.training.run_dir import RunDir
from tests.bench import workloads
from tests.bench.contenders import BATCH, CORES

STEPS, CHECKPOINT_EVERY, LOAD, BLOCK = 120, 40, 0.7, 128


class Epoch(torch.utils.data.Dataset):
    """Our values reading and decoding, so that the DataLoader differs only in how it delivers."""

    def __init__(self, pipeline, number):
        self.catalog, self.plan, self.maker = pipeline.catalog, pipeline.plan, None
        self.first = number * len(self)

    def __len__(self):
        return self.plan.frames // BLOCK

    def __getitem__(self, number):
        self.maker = self.maker or BlockMaker(self.catalog, build_transforms(self.catalog))
        start = (self.first + number) * BLOCK
        columns = self.maker.make(self.plan.samples(start, start + BLOCK), Report())
        return {key: value for key, value in columns.items() if key != "task"}


def data_loader(config):
    pipeline = Pipeline(config, "train", None)
    for number in itertools.count():
        blocks = torch.utils.data.DataLoader(Epoch(pipeline, number), None, num_workers=CORES)
        for count, block in enumerate(blocks):
            for start in range(0, BLOCK, BATCH):
                batch = {key: value[start : start + BATCH] for key, value in block.items()}
                yield batch | {"starts_epoch": count == start == 0}


def in_epochs(config, has_sampler, max_batches=None):
    """Iterates `ingest.loader` in the usual two loops, with epochs as long as the DataLoader's."""
    frames = ingest.describe(config)["frames"]
    sampler = torch.utils.data.DistributedSampler(range(frames), 1, 0) if has_sampler else None
    with ingest.loader(ingest.parse_config(config, ["loader.passes=1"]), sampler=sampler) as loader:
        for epoch in itertools.count():
            if sampler:
                sampler.set_epoch(epoch)
            for number, batch in enumerate(itertools.islice(loader, max_batches)):
                yield batch | {"starts_epoch": number == 0}


def sampler_block_s(config):
    """Returns one worker's seconds for a block of a sampler's frames, which share no GOP."""
    samples, random = ingest.dataset(config), np.random.default_rng(0)
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        samples.__getitems__(random.choice(len(samples), BLOCK, replace=False))
        seconds.append(time.perf_counter() - start)
    return np.median(seconds[1:])


def waits(batches, step_s):
    """Returns [3, steps - 1]: seconds waited, seconds to save 40 MB, and whether an epoch began."""
    found, weights = [], {"model": torch.zeros(10_000_000)}
    with tempfile.TemporaryDirectory() as folder:
        saver = Saver(RunDir(workloads.config(folder, 0, f"train.run_dir={folder}")), keep=1)
        next(batches)
        for step in range(1, STEPS):
            time.sleep(step_s)
            start = time.perf_counter()
            if step % CHECKPOINT_EVERY == 0:
                saver.save(
                    step, weights, getattr(batches, "state_dict", dict)(), before=lambda: None
                )
            saved = time.perf_counter()
            starts_epoch = next(batches).get("starts_epoch", False)
            found.append((time.perf_counter() - saved, saved - start, starts_epoch))
        saver.wait()
    batches.close()
    return np.array(found).T


def compare():
    root = workloads.build("three_of_seven")

    def config(cameras, *overrides):  # 4 episodes, so that 120 steps are over 3 passes.
        return workloads.config(
            root, cameras, f"mixture.datasets.0.episodes={[*range(4)]}", *overrides
        )

    def ours(settings):
        return ingest.batches(ingest.stream(settings), settings)

    def step_for(*overrides):
        rate = ingest.bench(config(3, *overrides), seconds=12)["samples_per_s"]
        step_s = BATCH / (LOAD * rate)
        print(f"With {overrides}, {rate:.0f} samples/s, so a step is {step_s:.3f} s.", flush=True)
        return step_s

    # A sampler's frames share no GOP, like runs of one frame. Its trainer is slower to match.
    step_s, sampler_step_s = step_for(), step_for("loader.run_length=1")
    loaders = {
        "ingest, default": lambda: ours(config(3)),
        "ingest, strict order": lambda: ours(config(3, "loader.strict_batch_order=true")),
        "ingest.loader, epochs by passes": lambda: in_epochs(config(3), False),
        "ingest.loader, epochs by a sampler": lambda: in_epochs(config(3), True),
        "ingest.loader, a sampler's epochs cut short": lambda: in_epochs(config(3), True, 20),
        "DataLoader, ordered, restarted each epoch": lambda: data_loader(config(3)),
    }
    print(f"A sampler's block takes one worker {sampler_block_s(config(3)):.1f} s.", flush=True)
    steps = {name: sampler_step_s if "sampler" in name else step_s for name in loaders}
    return steps, {name: waits(make(), steps[name]) for name, make in loaders.items()}


def table(rounds):
    """Formats each figure's range over the rounds."""
    after_a_save = np.arange(1, STEPS) % CHECKPOINT_EVERY == 0
    columns = {
        "Time waiting, %": lambda w, s: round(100 * w[0].sum() / (w[0] + w[1] + s).sum(), 1),
        "Longest wait, s": lambda w, _: round(w[0].max(), 3),
        "Longest wait at an epoch's start, s": lambda w, _: round((w[0] * w[2]).max(), 3),
        "Waits over 0.5 s": lambda w, _: (w[0] > 0.5).sum(),
        "Longest wait after a save, s": lambda w, _: round(w[0, after_a_save].max(), 3),
        "Longest save, s": lambda w, _: round(w[1].max(), 3),
    }
    lines = [f"| Loader | {' | '.join(columns)} |", "|---|" + "--:|" * len(columns)]
    for name in rounds[0][1]:
        figures = ({f(found[name], step[name]) for step, found in rounds} for f in columns.values())
        cells = (
            "–".join(f"{x:g}" for x in sorted({min(values), max(values)})) for values in figures
        )
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines)


def chart(results, path):
    figure = Figure(figsize=(8, 8), layout="constrained")
    grid = figure.subplots(len(results), sharex=True, sharey=True)
    for axes, (name, (found, *_)) in zip(grid, results.items(), strict=True):
        axes.plot(range(2, len(found) + 2), found, linewidth=0.8, color="#1a66c2")
        axes.set_title(name, loc="left", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("step (simulated)")
    figure.supylabel("wait for data, s")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    ingest.keep_quiet()
    torch.set_num_threads(1)
    rounds = [compare() for _ in range(arguments.rounds)]
    print(table(rounds))
    (workloads.WORK / "stalls.json").write_text(json.dumps(rounds, default=np.ndarray.tolist))
    chart(rounds[-1][1], workloads.WORK / "stalls.png")
