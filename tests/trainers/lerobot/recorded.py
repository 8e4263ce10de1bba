"""The LeRobot launcher, in any release, keeping what each training step gives the policy."""

import os

import torch
from lerobot.scripts import lerobot_train

from ingest.trainers.launcher import launch
from ingest.trainers.lerobot.adapter import run

cycle, update_policy = lerobot_train.cycle, lerobot_train.update_policy
places, inputs = [], {}


def noting_places(loader):
    for batch in cycle(loader):
        datasets = batch.get("dataset_index", 0 * batch["index"]).tolist()
        places.append(list(zip(datasets, batch["index"].tolist(), strict=True)))
        yield batch


def keeping_inputs(metrics, policy, batch, *others, **named):
    keys = [*policy.config.input_features, "action"]
    for at, place in enumerate(places[-1]):
        inputs[place] = {key: batch[key][at].clone() for key in keys}
    return update_policy(metrics, policy, batch, *others, **named)


if __name__ == "__main__":
    lerobot_train.cycle, lerobot_train.update_policy = noting_places, keeping_inputs
    launch(run)
    if inputs:
        number = sum(name.startswith("trained-") for name in os.listdir())
        torch.save(inputs, f"trained-{number}.pt")
        print("Trained on", places)
