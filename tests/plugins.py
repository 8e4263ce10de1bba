"""Transforms, hooks and models that tests name by import path."""

import os
import shutil
import time
from pathlib import Path

import numpy as np


def double_state(values):
    return values | {"state": values["state"] * 2}


def widen_state(values):
    return values | {"state": np.concatenate([values["state"], values["state"][..., :1]], -1)}


def forget_state(values):
    return {"actions": values["actions"]}


def darken(values, rng):
    return values | {key: x // 2 for key, x in values.items() if x.dtype == np.uint8}


def darken_at_random(values, rng):
    rng.random()
    return darken(values, rng)


def note_width(sample):
    """Shows what the hook is given, and that it may change values and add some."""
    return sample | {"actions": sample["actions"] + 100, "width": sample["actions"].shape[-1]}


def scale_action(sample):
    return sample | {"action": sample["action"] * 100}


def note_worker(sample):
    return sample | {"pid": os.getpid(), "raylet": os.environ.get("RAY_RAYLET_PID", "")}


def note_environment(sample):
    return sample | {"flavour": os.environ.get("FLAVOUR", "")}


def wait_at_gate(sample):
    """Position 0 stalls until the file that its task names exists."""
    if sample["position"] == 64:
        Path(f"{sample['task']}-passed-by").touch()
    while sample["position"] == 0 and not Path(sample["task"]).exists():
        time.sleep(0.05)
    return sample


def dawdle(sample):
    """Blocks finish in a different order on every run."""
    if sample["position"] % 16 == 0:
        time.sleep(np.random.default_rng().uniform(0, 0.1))
    return sample


def model_beside_a_late_checkpoint(description, late, run_dir):
    """A save of an earlier attempt lands after the data state was chosen."""
    from ingest.training.policy import ChunkPolicy

    shutil.copytree(late, Path(run_dir, "checkpoints", Path(late).name), dirs_exist_ok=True)
    return ChunkPolicy(description, width=8)


def model_of_the_highest_state(description):
    """A model whose loss is the batch's largest `state[0]`, which tells how that is normalised."""
    import torch

    class Model(torch.nn.Linear):
        def forward(self, batch):
            return batch["state"][:, 0].max() + 0 * (self.weight + self.bias).sum()

    return Model(1, 1)


def model_that_crashes_once(description, run_dir):
    """Its process dies in the first step after a checkpoint has appeared, but not again."""
    from ingest.training.policy import ChunkPolicy

    def crash(*_):
        if any(Path(run_dir).glob("checkpoints/*/state.json")):
            Path(run_dir, "crashed").touch()
            os._exit(9)

    model = ChunkPolicy(description, width=8)
    if Path(run_dir, "crashed").exists():
        Path(run_dir, "restarted").touch()
    else:
        model.register_forward_hook(crash)
    return model
