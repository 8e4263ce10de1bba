"""Wait per step for several loaders, with a sleep in place of the GPU's step.

The trainer takes 70% of the rate of all cores, which nothing can deliver while Ray starts on those
cores. So the steps count from the workers' takeover, and those before it have columns of their own.
"""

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
from ingest.training.run_dir import RunDir
from ingest.training.saver import Saver
from tests.bench import processes, workloads
from tests.bench.contenders import CORES, Task
from tests.bench.tables import markdown

STEPS, CHECKPOINT_EVERY, LOAD, BATCH, BLOCK = 120, 40, 0.7, 32, 128
TITLES = {
    "default": "ingest, default",
    "strict": "ingest, strict order",
    "passes": "ingest, epochs by passes",
    "sampler": "ingest, epochs by a sampler",
    "sampler_cut": "ingest, a sampler's epochs cut short",
    "data_loader": "DataLoader, ordered, restarted each epoch",
}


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


def make_loader(row, config):
    """Returns the loader of one of ingest's rows. Its epochs are as long as the DataLoader's."""
    if row == "strict":
        return ingest.loader(config.replace({"loader.strict_batch_order": True}))
    if row == "passes":
        return ingest.loader(config.replace({"loader.passes": 1}))
    if row.startswith("sampler"):
        frames = range(ingest.describe(config)["frames"])
        return ingest.loader(config, sampler=torch.utils.data.DistributedSampler(frames, 1, 0))
    return ingest.loader(config)


def in_epochs(loader, max_batches):
    """Iterates a loader in the usual two loops. An endless one stays in its first epoch."""
    with loader:
        for epoch in itertools.count():
            if loader.sampler:
                loader.sampler.set_epoch(epoch)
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


def train(row, task, step_s):
    """Returns the steps of a trainer that is paced from its first batch on, and saves 40 MB.

    The step during which the workers take over is the first of `steps`, so a stall there counts.
    """
    torch.set_num_threads(1)
    config, weights = Task(**task).config(), {"model": torch.zeros(10_000_000)}
    loader = None if row == "data_loader" else make_loader(row, config)
    max_batches = 20 if row == "sampler_cut" else None
    batches = in_epochs(loader, max_batches) if loader else data_loader(config)
    state = loader.state_dict if loader and not loader.sampler else dict
    before, steps = [], []
    with tempfile.TemporaryDirectory() as folder:
        saver = Saver(RunDir(workloads.config(folder, 0, f"train.run_dir={folder}")), keep=1)
        next(batches)
        while len(steps) < STEPS:
            time.sleep(step_s)
            start = time.perf_counter()
            if saves := bool(steps) and (len(steps) + 1) % CHECKPOINT_EVERY == 0:
                saver.save(len(steps), weights, state(), before=lambda: None)
            saved = time.perf_counter()
            step = {"starts_epoch": next(batches)["starts_epoch"], "saves": saves}
            step |= {"wait_s": time.perf_counter() - saved, "save_s": saved - start}
            step["total_s"] = step_s + step["save_s"] + step["wait_s"]
            (steps if steps or not loader or loader.workers else before).append(step)
        saver.wait()
    batches.close()
    return {"step_s": step_s, "before": before, "steps": steps}


def task_of(*overrides):
    """Returns the task, which has 4 episodes so that 120 steps are over three passes."""
    episodes = f"mixture.datasets.0.episodes={[*range(4)]}"
    root = workloads.build("three_of_seven")
    return workloads.task("three_of_seven", root, workloads.CACHE_OFF, episodes, *overrides)


def measure_step_s(has_sampler):
    """Measures the loader's steady rate, and returns the step time that takes `LOAD` of it."""
    # A sampler's frames share no GOP, like runs of one frame. Its trainer is slower to match.
    task = task_of("loader.run_length=1") if has_sampler else task_of()
    given = {"loader": "ours", "task": task, "seconds": 12}
    rate = processes.run("timing:rate", given)["samples_per_s"]
    step_s = BATCH / (LOAD * rate)
    print(f"At {rate:.0f} samples/s, a step is {step_s:.3f} s.", flush=True)
    if has_sampler:
        block_s = sampler_block_s(Task(**task_of()).config())
        print(f"That is for a sampler, whose block takes one worker {block_s:.1f} s.", flush=True)
    return step_s


def measure_round(rows, step_s=None):
    """Yields each row and its result. Each has a new process, and so starts Ray as a user does."""
    steps = {}
    for row in rows:
        if (has_sampler := row.startswith("sampler")) not in steps:
            steps[has_sampler] = step_s or measure_step_s(has_sampler)
        given = {"row": row, "task": task_of(), "step_s": steps[has_sampler]}
        # Reading the memory would take CPU from the workers.
        result = processes.run("stalls:train", given, interval_s=processes.TIMEOUT_S)
        yield row, {key: result[key] for key in ("step_s", "before", "steps")}


def total(steps, key):
    return sum(step[key] for step in steps)


def longest(steps, key="wait_s", only=None):
    return round(max((step[key] for step in steps if not only or step[only]), default=0), 3)


def figures(run):
    steps, before = run["steps"], run["before"]
    return {
        "Time waiting, %": round(100 * total(steps, "wait_s") / total(steps, "total_s"), 1),
        "Longest wait, s": longest(steps),
        "Longest wait at an epoch's start, s": longest(steps, only="starts_epoch"),
        "Waits over 0.1 s": sum(step["wait_s"] > 0.1 for step in steps),
        "Waits over 0.5 s": sum(step["wait_s"] > 0.5 for step in steps),
        "Longest wait after a save, s": longest(steps, only="saves"),
        "Longest save, s": longest(steps, "save_s"),
        "Steps before the takeover": len(before),
        "Their time, s": round(total(before, "total_s"), 1),
        "Their longest wait, s": longest(before),
    }


def table(results):
    """Formats each figure's range over the rounds."""
    rows = []
    for row, runs in results.items():
        found = [figures(run) for run in runs]
        by_column = ([each[column] for each in found] for column in found[0])
        ranges = (sorted({min(values), max(values)}) for values in by_column)
        rows.append([TITLES[row], *("–".join(f"{x:g}" for x in ends) for ends in ranges)])
    return markdown(["Loader", *found[0]], rows)


def chart(results, path):
    """Plots the last round. The steps before the takeover are grey."""
    figure = Figure(figsize=(8, 1 + 1.2 * len(results)), layout="constrained")
    grid = figure.subplots(len(results), sharex=True, sharey=True, squeeze=False)
    for (axes,), (row, (*_, run)) in zip(grid, results.items(), strict=True):
        before, waits = ([step["wait_s"] for step in run[key]] for key in ("before", "steps"))
        axes.plot(range(-len(before), 1), [*before, waits[0]], linewidth=0.8, color="#8a94a0")
        axes.plot(waits, linewidth=0.8, color="#1a66c2")
        axes.set_title(TITLES[row], loc="left", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("step (simulated), from the workers' takeover")
    figure.supylabel("wait for data, s")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rows", nargs="+", choices=TITLES, default=list(TITLES))
    parser.add_argument("--step-s", type=float, help="In place of a step from the measured rate.")
    arguments, results = parser.parse_args(), {}
    torch.set_num_threads(1)
    for _ in range(arguments.rounds):
        for row, run in measure_round(arguments.rows, arguments.step_s):
            results.setdefault(row, []).append(run)
            (workloads.WORK / "stalls.json").write_text(json.dumps(results))
    print(table(results))
    chart(results, workloads.WORK / "stalls.png")
