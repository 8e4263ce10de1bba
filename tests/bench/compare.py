"""Measures ingest, other loaders and bare decoding on the same cores, as a table and a chart."""

import argparse
import itertools
import json
import os
import statistics
import sys

from matplotlib.figure import Figure

from tests.bench import processes, workloads
from tests.bench.entries import ENTRIES, EVERY_ROUND, Resources
from tests.bench.tables import markdown, spread

WORKLOADS = [name for name in workloads.WORKLOADS if name in ENTRIES["ours"].workloads]
COLOURS = {"ours": "#1a66c2", "bare": "#d5d9de", "peer": "#8a94a0"}
# Distinct episodes per sample of a batch, below which a loader does not do the same job.
SHUFFLED = 0.3
# Few blocks of long GOPs or clips fit into some seconds, and a queue of them would count as speed.
CACHED_PERIODS = 12


def measure(arguments):
    results = {}
    workloads.WORK.mkdir(parents=True, exist_ok=True)
    keys = arguments.loaders or list(ENTRIES)
    with Resources(arguments.peers, arguments.episodes) as resources:
        for turn in range(arguments.runs):  # Interleaved, so that a noisy minute hits all alike.
            for name, key in itertools.product(arguments.workloads, keys):
                is_due = turn == 0 or key in EVERY_ROUND or arguments.loaders
                if name not in ENTRIES[key].workloads or not is_due:
                    continue
                result = measure_one(name, key, resources, arguments)
                if arguments.before and ENTRIES[key].loader == "ours":
                    result["before"] = measure_one(
                        name, key, resources, arguments, arguments.before
                    )
                results.setdefault(name, {}).setdefault(key, []).append(result)
                print(name, key, json.dumps(result), file=sys.stderr, flush=True)
                (workloads.WORK / "results.json").write_text(json.dumps(results, indent=1))
    return results


def measure_one(name, key, resources, arguments, code=None):
    entry, is_cached = ENTRIES[key], key in ("cached", "cold")
    given = {
        "loader": entry.loader,
        "task": resources.task(key, name, code),
        "seconds": arguments.seconds,
        "min_periods": CACHED_PERIODS if is_cached else 1,
        "one_pass": name == "av1_pass",
    }
    os.sync()  # Or this run would pay for writing what the last one has cached.
    requests = resources.requests()
    python = arguments.peers if entry.is_peer else None
    result = processes.run("timing:rate", given, python=python, code=code)
    if is_cached and result["cached_share"] < 0.99:
        raise SystemExit(f"The cache had {result['cached_share']:.0%} of {name}. Is the disk full?")
    del result["memory"]
    return result | {"requests": resources.requests() - requests}


def median(runs, key="samples_per_s"):
    return statistics.median(run[key] for run in runs)


def is_shuffled(name, runs):
    return median(runs, "episodes_per_batch") >= SHUFFLED * workloads.WORKLOADS[name].batch_size


def label(name, key, runs):
    is_unshuffled = ENTRIES[key].is_peer and not is_shuffled(name, runs)
    return ENTRIES[key].label + " (unshuffled)" * is_unshuffled


def rates_cell(runs):
    rates = [run["samples_per_s"] for run in runs]
    return spread(rates, ",.0f" if min(rates) >= 10 else ".1f")


def ratios_cell(runs, others):
    """Formats ratios within each round, since the machine's speed drifts from one to the next."""
    ratios = [a["samples_per_s"] / b["samples_per_s"] for a, b in zip(runs, others, strict=False)]
    return spread(ratios, ".2f" if min(ratios) < 10 else ".0f")


def table(results, has_before=False):
    header = [
        *["Workload", "Loader", "Samples/s, median (range)"],
        "÷ fastest shuffling peer, or first row",
        *["Episodes per batch", "First batch, s", "Peak memory, GB"],
        *["Before, samples/s", "÷ before"] * has_before,
    ]
    rows = []
    for name, contenders in results.items():
        peers = [runs for key, runs in contenders.items() if ENTRIES[key].is_peer]
        shuffling = [runs for runs in peers if is_shuffled(name, runs)]
        best = max(shuffling, key=median) if shuffling else next(iter(contenders.values()))
        for number, (key, runs) in enumerate(contenders.items()):
            cells = [
                "" if number else workloads.WORKLOADS[name].title,
                label(name, key, runs),
                rates_cell(runs),
                ratios_cell(runs, best),
                "" if key == "bare" else f"{median(runs, 'episodes_per_batch'):.1f}",
                "" if key == "bare" else f"{median(runs, 'first_batch_s'):.1f}",
                f"{max(run['peak_mb'] for run in runs) / 1024:.1f}",
            ]
            if before := [run["before"] for run in runs if "before" in run]:
                cells += [rates_cell(before), ratios_cell(runs, before)]
            rows.append(cells + [""] * (len(header) - len(cells)))
    return markdown(header, rows, labels=2)


def chart(results, path):
    heights = [2 + len(contenders) for contenders in results.values()]
    figure = Figure(figsize=(8, 0.24 * sum(heights)), layout="constrained")
    plots = figure.subplots(len(results), squeeze=False, height_ratios=heights)
    for (axes,), (name, contenders) in zip(plots, results.items(), strict=True):
        rates = [sorted(run["samples_per_s"] for run in runs) for runs in contenders.values()]
        middles = [statistics.median(rate) for rate in rates]
        errors = [[m - rate[0], rate[-1] - m] for m, rate in zip(middles, rates, strict=True)]
        labels = [label(name, key, runs) for key, runs in contenders.items()]
        colours = [COLOURS.get(ENTRIES[key].loader, COLOURS["peer"]) for key in contenders]
        bars = axes.barh(labels, middles, xerr=list(zip(*errors, strict=True)), color=colours)
        axes.bar_label(bars, [f"{m:,.0f}" for m in middles], padding=4)
        axes.set_title(f"{workloads.WORKLOADS[name].title}: samples/s", loc="left", fontsize=10)
        axes.invert_yaxis()
        axes.margins(x=0.14)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", default=".venv-peers/bin/python", help="The peers' Python.")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=6)
    parser.add_argument("--episodes", type=int, default=workloads.EPISODES)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--loaders", nargs="+", choices=ENTRIES, help="These run in every round.")
    parser.add_argument("--before", help="An older checkout, to run beside each of ingest's rows.")
    arguments = parser.parse_args()
    if not (results := measure(arguments)):
        parser.error("None of these loaders runs on these workloads. entries.py lists the pairs.")
    print(table(results, bool(arguments.before)))
    chart(results, workloads.WORK / "throughput.png")
    print(f"\nThe chart and the raw results are in {workloads.WORK}.")
