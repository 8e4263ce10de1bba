"""Each trainer's stock loader against ours: `--ingest.bench`, and ACT's loss through both."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np

import ingest
from tests.bench import workloads
from tests.trainers import FOLDER, ROOT

BATCH, WORKERS = 16, 2
SEEDS, STEPS = (0, 1, 2), 200
ACT = [
    *["--policy.type=act", "--policy.pretrained_backbone_weights=null", "--policy.device=cpu"],
    *["--policy.chunk_size=10", "--policy.n_action_steps=10", "--policy.dim_model=64"],
    *["--policy.dim_feedforward=128", "--policy.n_encoder_layers=1", "--policy.use_vae=false"],
    *["--policy.optimizer_lr=1e-3", "--policy.push_to_hub=false", "--trackio.enable=false"],
    *["--batch_size=8", f"--steps={STEPS}", "--log_freq=50", "--save_checkpoint=false"],
    "--num_workers=0",
]


def inside(python, *arguments):
    variables = {"HF_HOME": str(workloads.WORK / "hf"), **os.environ, "HF_HUB_OFFLINE": "1"}
    line = [python, "-m", *map(str, arguments)]
    result = subprocess.run(line, cwd=ROOT, env=variables, capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(result.stderr[-5000:])
    return result


def lerobot(root):
    flags = ["--dataset.repo_id=bench/av1", f"--dataset.root={root}", "--policy.type=act"]
    flags += ["--policy.device=cpu", "--policy.push_to_hub=false"]
    return ["ingest.trainers.lerobot", *flags, f"--batch_size={BATCH}", f"--num_workers={WORKERS}"]


def opentau(root):
    mapping = {f"camera{number}": f"observation.images.cam{number}" for number in range(3)}
    mapping |= {"state": "observation.state", "actions": "action"}
    mapping |= {"prompt": "task", "response": "response"}
    dataset = {"repo_id": "bench/av1", "root": str(root), "data_features_name_mapping": mapping}
    settings = {
        "dataset_mixture": {"datasets": [dataset]},
        "policy": {"type": "pi05", "device": "cpu"},
        "use_policy_training_preset": True,
        "batch_size": BATCH,
        "num_workers": WORKERS,
        "num_cams": 3,
    }
    (file := workloads.WORK / "opentau.json").write_text(json.dumps(settings))
    return ["ingest.trainers.opentau", f"--config_path={file}"]


def entry(trainer):
    """Returns the command of a module that registers a data config and runs the launcher."""
    return lambda root: [f"tests.bench.{trainer}_entry", root, BATCH, WORKERS]


# The row's title, its environment, its command, and whether each episode has its own files.
ROWS = {
    "lerobot": ("LeRobot, ACT", "lerobot", lerobot, False),
    "opentau": ("OpenTau, pi0.5", "opentau", opentau, False),
    "opentau-v2": ("OpenTau, pi0.5, a file per episode", "opentau", opentau, True),
    "openpi": ("openpi, pi0 on ALOHA", "openpi", entry("openpi"), True),
    "groot": ("GR00T N1.7", "groot", entry("groot"), True),
}
HEADER = (
    "| Trainer | Stock, samples/s | First pass, samples/s | Ratio | Cached, samples/s | Ratio "
    "| First batch, s: stock, ingest |\n|---|--:|--:|--:|--:|--:|--:|"
)


def rates(part, python, seconds, rounds):
    """Returns a row of the table, and prints to stderr what `--ingest.bench` itself printed."""
    title, _, command, by_episode = ROWS[part]
    root = workloads.by_episode() if by_episode else workloads.build("av1")
    flags = [f"--ingest.bench={seconds}", f"--ingest.loader.decode_workers={WORKERS}"]
    flags.append(f"--ingest.loader.cache_dir={workloads.WORK / 'cache'}")
    found = []
    for _ in range(rounds):
        text = inside(python, *command(root), *flags).stdout
        print(title, text[text.index("Loader  ") :], sep="\n", file=sys.stderr)
        stock, first, cached = (
            re.search(rf"^{name} +\d+ +(\S+) +(\S+) +\S+ +(\S+)$", text, re.M).groups()
            for name in ("stock", "ingest, first pass", "ingest, cached")
        )
        found.append([stock[1], *first[1:], *cached[1:], stock[0], first[0]])
    *cells, stock_s, ours_s = map(_summarised, np.array(found, float).T, (1, 1, 1, 1, 1, 0, 0))
    return f"| {title} | {' | '.join(cells)} | {stock_s}, {ours_s} |"


def _summarised(values, digits):
    median, low, high = (f"{f(values):.{digits}f}" for f in (np.median, min, max))
    return median if len(values) == 1 else f"{median} ({low}–{high})"


def losses():
    """Prints the mean loss of the last 50 steps, on `g1` with its camera scaled down."""
    camera = {"observation.images.cam_high": {"size": [48, 64]}}
    streams = camera | {"observation.state": {}, "action": {}}
    tree = {
        "mixture": {"datasets": [{"path": workloads.footage()}]},
        "sample": {"streams": streams},
    }
    root = ingest.prepare(ingest.parse_config(tree), workloads.WORK / "small")["datasets"][0][
        "path"
    ]
    for module in ("lerobot.scripts.lerobot_train", "ingest.trainers.lerobot"):
        found = []
        for seed in SEEDS:
            shutil.rmtree(out := workloads.WORK / "act", ignore_errors=True)
            flags = ["--dataset.repo_id=bench/g1", f"--dataset.root={root}", f"--output_dir={out}"]
            log = inside(
                FOLDER / "lerobot/bin/python", module, *flags, *ACT, f"--seed={seed}"
            ).stderr
            found.append(float(re.findall(r" loss:([\d.]+)", log)[-1]))
        print(
            f"| {module} | {found} | {np.mean(found):.3f} ± {np.std(found, ddof=1):.3f} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(ROWS), help=f"Of {list(ROWS)}, or losses.")
    for name in ("openpi", "groot"):
        parser.add_argument(f"--{name}-python", help=f"Of an environment with the real {name}.")
    parser.add_argument("--seconds", type=float, default=12)
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    pythons = {name: FOLDER / name / "bin/python" for name in ("lerobot", "opentau")}
    pythons |= {"openpi": arguments.openpi_python, "groot": arguments.groot_python}
    parts = [part for part in arguments.parts if part != "losses"]
    for part in parts:
        if part not in ROWS or not pythons[ROWS[part][1]]:
            parser.error(f"For {part}, give its environment's Python. Or name the parts to run.")
    if parts:
        print(HEADER, flush=True)
    for part in parts:
        print(rates(part, pythons[ROWS[part][1]], arguments.seconds, arguments.rounds), flush=True)
    if "losses" in arguments.parts:
        losses()
