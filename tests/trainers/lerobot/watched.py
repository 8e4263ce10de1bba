"""The LeRobot launcher, writing down which samples reach each step, and stopping when told to."""

import json
import os
import signal

from lerobot.scripts import lerobot_train

from ingest.trainers.launcher import launch
from ingest.trainers.lerobot.adapter import run
from tests.trainers.showing import digest, show_if_asked

preprocess = lerobot_train._preprocess_dataset_batch
steps = 0


def watched(batch, *others):
    import torch

    global steps
    if torch.is_grad_enabled():
        steps += 1
        if steps == int(os.environ.get("KILL_AT", 0)):
            os.kill(os.getpid(), signal.SIGKILL)
    datasets = batch.get("dataset_index", 0 * batch["index"]).tolist()
    line = {
        "trains": torch.is_grad_enabled(),
        "samples": list(zip(datasets, batch["index"].tolist(), strict=True)),
        "keys": list(batch),
        "brightest": batch["observation.images.top"].max().item(),
        "pictures": digest(batch["observation.images.top"].numpy()),
    }
    with open(f"seen-{os.environ.get('RANK', 0)}.jsonl", "a") as file:
        print(json.dumps(line), file=file)
    return preprocess(batch, *others)


if __name__ == "__main__":
    lerobot_train._preprocess_dataset_batch = watched
    launch(run)
    show_if_asked()
