"""How soon the first batch comes, and what the first epoch costs, beside the least they could.

Each run is a new process with default settings and an empty cache.
"""

import argparse
import json
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import ingest
from tests.bench import processes, workloads
from tests.bench.tables import markdown, spread

WORKLOADS = "av1", "h264_gop250", "clips_16"
PEERS = {"lerobot_streaming": "StreamingLeRobotDataset", "lerobot": "LeRobotDataset"}
# In the order of a round, in which our run is next to both of the runs that it is divided by.
PARTS = "by_index", "ours", "bare", *PEERS
BARE_S = 4


def measure(name, part, arguments):
    root = workloads.build(name, arguments.episodes)
    os.sync()  # Or this run would pay for what the last one has written.
    with tempfile.TemporaryDirectory(dir=workloads.WORK) as cache:
        overrides = f"loader.cache_dir={cache}", "loader.passes=1", *arguments.set
        task = workloads.task(name, root, *overrides)
        if part == "by_index":
            return processes.run("timing:by_index", {"task": task}, code=arguments.code)
        if part == "bare":
            task["batch_size"] = 32  # So that it hands over as seldom in every workload.
            return processes.run("timing:rate", {"loader": part, "task": task, "seconds": BARE_S})
        given = {"loader": part, "task": task, "max_batches": 1}
        if part in PEERS:
            return processes.run("timing:start", given, python=arguments.peers)
        frames = json.loads((root / "meta/info.json").read_text())["total_frames"]
        if arguments.batches is None:
            require_room(cache, frames * task["cameras"] * 224 * 224 * 3)
        given["max_batches"] = arguments.batches
        result = processes.run("timing:start", given, code=arguments.code)
    if arguments.batches is None:
        if result["samples"] != frames:
            raise SystemExit(f"The epoch of {name} had {result['samples']} of {frames} samples.")
        result["epoch_s"] = result["arrivals_s"][-1]
    return result


def require_room(cache, needed_bytes):
    limit = ingest.cache_usage(ingest.LoaderConfig(cache_dir=cache))["frames"]["limit_bytes"]
    if limit < needed_bytes:
        raise SystemExit(
            f"The default cache would hold {limit / 2**30:.1f} GB, and the frames take up to "
            f"{needed_bytes / 2**30:.1f}. Free some disk, or set INGEST_BENCH_DIR to a larger one."
        )


def arrival(run, part, number=1):
    return run[part]["arrivals_s"][number - 1]


def epoch_rate(run):
    return run["ours"]["samples"] / run["ours"]["epoch_s"]


def peer_columns(part, title):
    return {
        f"{title}, s": (".1f", lambda run: arrival(run, part)),
        f"{title}, once built": (".1f", lambda run: arrival(run, part) - run[part]["built_s"]),
    }


# Each column has a format, and a function of one round's runs of a workload.
TABLES = [
    {
        "First batch, s": (".1f", lambda run: arrival(run, "ours")),
        "÷ 32 samples by index": (
            ".1f",
            lambda run: arrival(run, "ours") / run["by_index"]["samples_s"],
        ),
        "÷ the same with imports and opening": (
            ".1f",
            lambda run: arrival(run, "ours") / run["by_index"]["with_opening_s"],
        ),
        "First epoch ÷ bare decoding": (
            ".2f",
            lambda run: epoch_rate(run) / run["bare"]["samples_per_s"],
        ),
    },
    {
        "Built, s": (".1f", lambda run: run["ours"]["built_s"]),
        "Second batch, s": (".1f", lambda run: arrival(run, "ours", 2)),
        "Tenth batch, s": (".1f", lambda run: arrival(run, "ours", 10)),
        "Takeover, s": (".0f", lambda run: run["ours"]["takeover_s"]),
        "First epoch, s": (".0f", lambda run: run["ours"]["epoch_s"]),
        "Peak memory, GB": (".1f", lambda run: run["ours"]["peak_mb"] / 1024),
    },
    {
        "32 samples by index, s": (".2f", lambda run: run["by_index"]["samples_s"]),
        "With imports and opening, s": (".2f", lambda run: run["by_index"]["with_opening_s"]),
        "First epoch, samples/s": (".0f", epoch_rate),
        "Bare decoding, samples/s": (".0f", lambda run: run["bare"]["samples_per_s"]),
    },
    {key: column for peer in PEERS.items() for key, column in peer_columns(*peer).items()},
]


def cell(rounds, form, figure):
    """Formats a figure over the rounds that have the runs it needs."""
    values = []
    for run in rounds:
        with suppress(LookupError):
            values.append(figure(run))
    return spread(values, form)


def tables(results):
    """Yields each table that has any figure."""
    for columns in TABLES:
        rows = [
            [workloads.WORKLOADS[name].title, *(cell(rounds, *c) for c in columns.values())]
            for name, rounds in results.items()
        ]
        if any(any(row[1:]) for row in rows):
            yield markdown(["Workload", *columns], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", default=".venv-peers/bin/python", help="The peers' Python.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--episodes", type=int, default=workloads.EPISODES)
    parser.add_argument("--batches", type=int, help="Stop after so many, with no whole epoch.")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="Settings.")
    parser.add_argument("--code", help="A checkout whose ingest is measured in place of this one.")
    parser.add_argument("--out", type=Path, default=workloads.WORK / "start.json")
    parser.add_argument("--append", action="store_true", help="Add rounds to those in --out.")
    arguments = parser.parse_args()
    results = json.loads(arguments.out.read_text()) if arguments.append else {}
    for _ in range(arguments.rounds):  # Interleaved, so that a noisy minute hits all alike.
        for name in arguments.workloads:
            results.setdefault(name, []).append(runs := {})
            for part in arguments.parts:
                runs[part] = measure(name, part, arguments)
                arguments.out.write_text(json.dumps(results))
                brief = runs[part] | {"arrivals_s": runs[part].get("arrivals_s", [])[:1]}
                del brief["memory"]
                print(name, part, json.dumps(brief), file=sys.stderr, flush=True)
    print(*tables(results), f"The raw results are in {arguments.out}.", sep="\n\n")


if __name__ == "__main__":
    main()
