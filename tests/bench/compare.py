"""Runs this project, its peers and bare decoding in turn on the same cores; prints and draws it."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from matplotlib.figure import Figure

from tests.bench import workloads

SCRIPT = Path(__file__).with_name("contenders.py")
LABELS = {
    "ours": "ingest",
    "lerobot_streaming": "StreamingLeRobotDataset",
    "prepared": "ingest, prepared",
    "bare": "bare decode and resize",
    "lerobot": "LeRobotDataset",
    "ray_lerobot": "ray.data.read_lerobot",
}
TITLES = {
    "av1": "3 cameras, AV1, GOP 2",
    "three_of_seven": "3 of 7 cameras needed",
    "h264_gop250": "3 cameras, H.264, GOP 250",
    "no_cameras": "No cameras",
}
PEERS = ("lerobot", "lerobot_streaming", "ray_lerobot")
PREPARED = ("av1", "h264_gop250")
SHUFFLED = 10  # Distinct episodes per batch, below which a loader does not do the same job.


def memory_mb(process):
    """Proportional set size of a process tree, which counts shared pages once."""
    total = 0
    for member in [process, *process.children(recursive=True)]:
        with suppress(psutil.Error):
            total += member.memory_full_info().pss
    return total / 2**20


def run(python, name, root, cameras, seconds, *extra):
    """One contender's result. Memory is read seldom, as reading it takes CPU from the run."""
    line = [python, SCRIPT, name, root, cameras, seconds, *extra]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(Path(__file__).parents[2])}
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
    roots = {name: workloads.build(name) for name in arguments.workloads}
    script = "import sys; from tests.bench.workloads import prepared; print(*prepared(sys.argv[1]))"
    for name in (
        n
        for n in PREPARED
        if n in roots and not (workloads.WORK / "prepared" / n / "config.yaml").exists()
    ):
        subprocess.run([sys.executable, "-c", script, name], check=True)
    results = {name: {} for name in roots}
    for _ in range(arguments.runs):  # Interleaved, so that a noisy minute hits all alike.
        for name, root in roots.items():
            cameras = workloads.WORKLOADS[name][1]
            for contender in LABELS:
                if (contender == "prepared" and name not in PREPARED) or (
                    contender == "bare" and not cameras
                ):
                    continue
                python = arguments.peers if contender in PEERS else sys.executable
                loader, folder = contender, root
                if contender == "prepared":
                    loader, folder = "ours", workloads.WORK / "prepared" / name / root.name
                result = run(python, loader, folder, cameras, arguments.seconds)
                results[name].setdefault(contender, []).append(result)
                print(name, contender, json.dumps(result), file=sys.stderr, flush=True)
                (workloads.WORK / "results.json").write_text(json.dumps(results, indent=1))
    return results


def median(runs, key="samples_per_s"):
    return statistics.median(run[key] for run in runs)


def table(results):
    lines = [
        "| Workload | Loader | Samples/s, median (range) | ÷ fastest shuffling peer "
        "| Episodes per batch | Peak memory, GB |",
        "|---|---|--:|--:|--:|--:|",
    ]
    for name, contenders in results.items():
        peers = [runs for key, runs in contenders.items() if key in PEERS]
        best = max((r for r in peers if median(r, "episodes_per_batch") >= SHUFFLED), key=median)
        for number, (key, runs) in enumerate(contenders.items()):
            rates = [run["samples_per_s"] for run in runs]
            # Within a round, since the machine's speed drifts from one to the next.
            ratios = [rate / peer["samples_per_s"] for rate, peer in zip(rates, best, strict=True)]
            cells = [
                "" if number else TITLES[name],
                LABELS[key],
                f"{median(runs):,.0f} ({min(rates):,.0f}–{max(rates):,.0f})",
                f"{statistics.median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f})",
                "" if key == "bare" else f"{median(runs, 'episodes_per_batch'):.1f}",
                f"{max(run['peak_mb'] for run in runs) / 1024:.1f}",
            ]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def chart(results, path):
    figure = Figure(figsize=(8, 1.9 * len(results)), layout="constrained")
    for (axes,), (name, contenders) in zip(
        figure.subplots(len(results), squeeze=False), results.items(), strict=True
    ):
        rates = [sorted(run["samples_per_s"] for run in runs) for runs in contenders.values()]
        middles = [statistics.median(own) for own in rates]
        spread = [[m - own[0], own[-1] - m] for m, own in zip(middles, rates, strict=True)]
        labels = [
            LABELS[key]
            + " (unshuffled)" * (key in PEERS and median(runs, "episodes_per_batch") < SHUFFLED)
            for key, runs in contenders.items()
        ]
        colours = [
            "#8a94a0" if k in PEERS else "#d5d9de" if k == "bare" else "#1a66c2" for k in contenders
        ]
        bars = axes.barh(labels, middles, xerr=list(zip(*spread, strict=True)), color=colours)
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
    results = measure(parser.parse_args())
    print(table(results))
    chart(results, workloads.WORK / "throughput.png")
    print(f"\nThe chart and the raw results are in {workloads.WORK}.")
