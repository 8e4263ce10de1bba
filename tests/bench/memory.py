"""Peak memory of a loader of large samples, at its default settings, in a SLURM job of 6 GB.

Only SLURM's variables are set. Nothing enforces the limit, so an excess shows in the table.
"""

import argparse
import json
import sys
import tempfile
import time

import ingest
from tests.bench import processes, workloads
from tests.bench.tables import markdown

CASES = {"720p": workloads.WORKLOADS["720p"].title, "clips_33": "3 cameras, 224×224, clips of 33"}
# So few frames are soon cached. The workers then outrun the slow trainer, and every queue fills.
EPISODES = 4
BATCH, STEP_S = 32, 4
HEADER = [
    *["Batches of 32", "Phase", "Until, s", "Steps", "Peak, GB", "Trainer", "Workers"],
    *["Ray's others", "Of all, shared memory", "Worker processes", "Rise in the last third, GB"],
]


def train(task, seconds):
    """Takes batches as a slow trainer and then as a fast one, and returns when each phase was."""
    # This imports torch. If the watching process had it too, PSS would charge half of it there.
    from tests.bench.contenders import Task

    phases, config = {}, Task(**task).config()

    def run_phase(name, step_s, has_ended):
        phase = phases[name] = {"from": time.time(), "steps": 0}
        while not has_ended(time.time() - phase["from"]):
            held[:] = [next(batches)]  # A trainer holds one batch while it asks for the next.
            phase["steps"] += 1
            time.sleep(step_s)
        phase["to"] = time.time()

    with ingest.loader(config) as loader:
        batches, held = iter(loader), []
        run_phase("before the takeover", STEP_S, lambda _: loader.workers)
        run_phase(f"{STEP_S} s a step", STEP_S, lambda elapsed: elapsed > seconds)
        run_phase("no pause", 0, lambda elapsed: elapsed > seconds)
    return {"phases": phases}


def measure(name, arguments):
    job = {"SLURM_JOB_ID": "1", "SLURM_MEM_PER_NODE": str(arguments.job_mb)}
    root = workloads.build(name, EPISODES)
    with tempfile.TemporaryDirectory(dir=workloads.WORK) as cache:
        overrides = f"loader.cache_dir={cache}", f"loader.batch_size={BATCH}", *arguments.set
        given = {"task": workloads.task(name, root, *overrides), "seconds": arguments.seconds}
        return processes.run(
            "memory:train", given, code=arguments.code, variables=job, interval_s=0.5
        )


def rows(name, result):
    """Yields a row for each phase. The parts of a peak are from the same moment."""
    started_at = min(phase["from"] for phase in result["phases"].values())
    for number, (title, phase) in enumerate(result["phases"].items()):
        readings = [r for r in result["memory"] if phase["from"] <= r["at"] <= phase["to"]]
        if not readings:
            continue
        peak = max(readings, key=lambda reading: reading["total_mb"])
        earlier = max(r["total_mb"] for r in readings[: 2 * len(readings) // 3 + 1])
        total, parts = peak["total_mb"], [peak["mb"].get(r, 0) for r in ("trainer", "workers")]
        yield [
            "" if number else CASES[name],
            title,
            f"{phase['to'] - started_at:.0f}",
            str(phase["steps"]),
            *(f"{mb / 1024:.2f}" for mb in (total, *parts, total - sum(parts), peak["shared_mb"])),
            str(peak["workers"]),
            f"{(total - earlier) / 1024:.2f}",
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seconds", type=float, default=22, help="Of each trainer.")
    parser.add_argument("--job-mb", type=int, default=6144)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="Settings.")
    parser.add_argument("--code", help="A checkout whose ingest is measured in place of this one.")
    arguments, results = parser.parse_args(), {}
    for name in arguments.cases:
        try:
            results[name] = measure(name, arguments)
        except processes.RunFailed as failure:  # The other case may still fit.
            print(name, failure, file=sys.stderr)
        (workloads.WORK / "memory.json").write_text(json.dumps(results))
    print(markdown(HEADER, [row for case in results.items() for row in rows(*case)], labels=2))
    return len(results) < len(arguments.cases)


if __name__ == "__main__":
    sys.exit(main())
