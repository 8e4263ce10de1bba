"""The OpenTau launcher, with a policy that needs no download and writes down what it is given."""

import json
import os

import torch
from opentau.scripts import train

from ingest.trainers.launcher import launch
from ingest.trainers.opentau.adapter import run
from tests.trainers.showing import digest, show_if_asked


class Watcher(torch.nn.Linear):
    def __init__(self, cfg, ds_meta):
        super().__init__(1, 1)
        self.config = cfg
        self.means = [float(stats["state"]["mean"][3]) for stats in ds_meta.per_norm_key_stats]

    def get_optim_params(self):
        return self.parameters()

    def maybe_compile_for_training(self):
        """It is too small for that."""

    def forward(self, batch):
        places = batch["episode_index"].tolist(), batch["frame_index"].tolist()
        line = {
            "trains": self.training,
            "samples": list(zip(batch["dataset_repo_id"], *places, strict=True)),
            "state_means": self.means,
            "prompts": batch["prompt"],
            "brightest": batch["camera0"].max().item(),
            "pictures": digest(batch["camera0"].float().numpy()),
        }
        with open(f"seen-{os.environ.get('RANK', 0)}.jsonl", "a") as file:
            print(json.dumps(line), file=file)
        loss = super().forward(batch["state"][:, :1]).square().mean()
        return {"MSE": loss, "CE": 0 * loss}


if __name__ == "__main__":
    train.make_policy = Watcher
    launch(run)
    show_if_asked()
