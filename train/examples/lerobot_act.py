"""Trains LeRobot's ACT policy from ingest, in LeRobot's own environment.

python train/examples/lerobot_act.py DATASET CAMERA_KEY STEPS
"""

import itertools
import sys

import torch
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.policies.act.configuration_act import ACTConfig
from lerobot.policies.act.modeling_act import ACTPolicy

import ingest

path, camera, steps = sys.argv[1], sys.argv[2], int(sys.argv[3])
device = "cuda" if torch.cuda.is_available() else "cpu"
config = ingest.parse_config(
    {
        "mixture": {"datasets": [{"path": path}]},
        "sample": {
            "norm_stats": "runs/act/stats",
            "streams": {  # Under the names that ACT expects.
                camera: {"size": [96, 128]},
                "observation.state": {"normalize": "zscore"},
                "action": {"horizon": 20, "normalize": "zscore"},
            },
        },
        "loader": {"batch_size": 8},
    }
)
ingest.stats(config)

shapes = ingest.describe(config)["shapes"]
policy = ACTPolicy(
    ACTConfig(
        input_features={
            camera: PolicyFeature(FeatureType.VISUAL, shapes[camera]),
            "observation.state": PolicyFeature(FeatureType.STATE, shapes["observation.state"]),
        },
        output_features={"action": PolicyFeature(FeatureType.ACTION, shapes["action"][1:])},
        chunk_size=20,
        n_action_steps=20,
        # Small and untrained, so that it runs on a CPU. Leave these out for the real thing.
        dim_model=128,
        dim_feedforward=256,
        pretrained_backbone_weights=None,
        device=device,
    )
).to(device)
optimizer = torch.optim.AdamW(policy.parameters(), 2e-4)
mean = torch.tensor([0.485, 0.456, 0.406], device=device).view(3, 1, 1)
std = torch.tensor([0.229, 0.224, 0.225], device=device).view(3, 1, 1)

with ingest.loader(config, device=device) as loader:
    for step, batch in enumerate(itertools.islice(loader, steps), 1):
        batch[camera] = (batch[camera] / 255 - mean) / std
        loss, _ = policy(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 1 or step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}")
