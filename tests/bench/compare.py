"""Measures ingest, other loaders and bare decoding on the same cores, as a table and a chart."""

import argparse
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from matplotlib.figure import Figure

from tests.bench import workloads
from tests.bench.entries import ENTRIES, EVERY_ROUND, Resources

SCRIPT = Path(__file__).with_name("contenders.py")
TITLES = {
    "av1": "3 cameras, AV1, GOP 2",
    "three_of_seven": "3 of 7 cameras needed",
    "h264_gop250": "3 cameras, H.264, GOP 250",
    "av1_windows": "3 cameras, AV1, windows of 2",
    "no_cameras": "No cameras",
    "av1_pass": "AV1, one whole pass",
}
COLOURS = {"ours": "#1a66c2", "bare": "#d5d9de", "peer": "#8a94a0"}
SHUFFLED = 10  # Distinct episodes per batch, below which a loader does not do the same job.


def memory_mb(process):
    """Returns the proportional set size of a process tree, which counts shared pages once."""
    total = 0
    for member in [process, *process.children(recursive=True)]:
        with suppress(psutil.Error):
            total += member.memory_full_info().pss
    return total / 2**20


def run(python, name, root, cameras, seconds, *extra):
    """Runs one loader and returns its result. Memory is read seldom, as that takes CPU."""
    line = [python, SCRIPT, name, root, cameras, seconds, *extra]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    if name != "ours":
        environment |= {"HF_HUB_OFFLINE": "1", "HF_LEROBOT_HOME": str(workloads.WORK / "lerobot")}
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(list(map(str, line)), stdout=log, stderr=log, env=environment)
        peak, deadline = 0, time.monotonic() + 600
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, memory_mb(process))
            with suppress(psutil.TimeoutExpired):
                process.wait(4)
            if time.monotonic() > deadline:
                process.kill()
        log.seek(0)
        text = log.read()
    if "\nRESULT " not in text:
        raise SystemExit(f"{name} failed on {root}:\n{text[-3000:]}")
    return json.loads(text.partition("\nRESULT ")[2].splitlines()[0]) | {"peak_mb": peak}


def measure(arguments):
    results = {name: {} for name in arguments.workloads}
    workloads.WORK.mkdir(parents=True, exist_ok=True)
    with Resources(arguments.peers) as resources:
        for turn in range(arguments.runs):  # Interleaved, so that a noisy minute hits all alike.
            for name, key in itertools.product(results, arguments.loaders):
                if name in ENTRIES[key].workloads and (turn == 0 or key in EVERY_ROUND):
                    result = measure_one(name, key, resources, arguments)
                    results[name].setdefault(key, []).append(result)
                    print(name, key, json.dumps(result), file=sys.stderr, flush=True)
                    (workloads.WORK / "results.json").write_text(json.dumps(results, indent=1))
    return results


def measure_one(name, key, resources, arguments):
    entry, cameras = ENTRIES[key], workloads.WORKLOADS[name][1]
    root, extra = resources.arguments(key, name)
    python = arguments.peers if entry.is_peer else sys.executable
    shape = f"{cameras}x2" if name.endswith("_windows") else cameras
    if name == "av1_pass":  # Over a quarter of the episodes, and with no warm-up.
        extra = [*extra, f"mixture.datasets.0.episodes={[*range(10)]}", "whole_pass"]
    os.sync()  # Or this run would pay for writing what the last one has cached.
    before = resources.requests()
    result = run(python, entry.loader, root, shape, arguments.seconds, *extra)
    return result | {"requests": resources.requests() - before}


def median(runs, key="samples_per_s"):
    return statistics.median(run[key] for run in runs)


def label(key, runs):
    is_unshuffled = ENTRIES[key].is_peer and median(runs, "episodes_per_batch") < SHUFFLED
    return ENTRIES[key].label + " (unshuffled)" * is_unshuffled


def spread(values, form):
    """Formats the median and, if there are several values, their range."""
    text = format(statistics.median(values), form)
    return f"{text} ({min(values):{form}}–{max(values):{form}})" if len(values) > 1 else text


def table(results):
    lines = [
        "| Workload | Loader | Samples/s, median (range) | ÷ fastest shuffling peer "
        "| Episodes per batch | First batch, s | Peak memory, GB |",
        "|---|---|--:|--:|--:|--:|--:|",
    ]
    for name, contenders in results.items():
        peers = [runs for key, runs in contenders.items() if ENTRIES[key].is_peer]
        shuffling = [runs for runs in peers if median(runs, "episodes_per_batch") >= SHUFFLED]
        best = max(shuffling, key=median) if shuffling else contenders["ours"]
        for number, (key, runs) in enumerate(contenders.items()):
            rates = [run["samples_per_s"] for run in runs]
            # Within a round, since the machine's speed drifts from one to the next.
            ratios = [rate / peer["samples_per_s"] for rate, peer in zip(rates, best, strict=False)]
            cells = [
                "" if number else TITLES[name],
                label(key, runs),
                spread(rates, ",.0f" if min(rates) >= 10 else ".1f"),
                spread(ratios, ".2f" if min(ratios) < 10 else ".0f"),
                "" if key == "bare" else f"{median(runs, 'episodes_per_batch'):.1f}",
                "" if key == "bare" else f"{median(runs, 'first_batch_s'):.0f}",
                f"{max(run['peak_mb'] for run in runs) / 1024:.1f}",
            ]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def chart(results, path):
    heights = [2 + len(contenders) for contenders in results.values()]
    figure = Figure(figsize=(8, 0.24 * sum(heights)), layout="constrained")
    plots = figure.subplots(len(results), squeeze=False, height_ratios=heights)
    for (axes,), (name, contenders) in zip(plots, results.items(), strict=True):
        rates = [sorted(run["samples_per_s"] for run in runs) for runs in contenders.values()]
        middles = [statistics.median(rate) for rate in rates]
        errors = [[m - rate[0], rate[-1] - m] for m, rate in zip(middles, rates, strict=True)]
        labels = [label(key, runs) for key, runs in contenders.items()]
        colours = [COLOURS.get(ENTRIES[key].loader, COLOURS["peer"]) for key in contenders]
        bars = axes.barh(labels, middles, xerr=list(zip(*errors, strict=True)), color=colours)
        axes.bar_label(bars, [f"{m:,.0f}" for m in middles], padding=4)
        axes.set_title(f"{TITLES[name]}: samples/s", loc="left", fontsize=10)
        axes.invert_yaxis()
        axes.margins(x=0.14)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", default=".venv-peers/bin/python", help="The peers' Python.")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=6)
    parser.add_argument("--workloads", nargs="+", choices=TITLES, default=list(TITLES))
    parser.add_argument("--loaders", nargs="+", choices=ENTRIES, default=list(ENTRIES))
    results = measure(parser.parse_args())
    print(table(results))
    chart(results, workloads.WORK / "throughput.png")
    print(f"\nThe chart and the raw results are in {workloads.WORK}.")
