"""A checkpoint's processors with our steps still open. The stored files are never rewritten."""

import json

import pytest

from tests.trainers import ROOT

SCRIPT = """
import json, sys, torch
from lerobot.processor import PolicyProcessorPipeline

pre, post = (
    PolicyProcessorPipeline.from_pretrained(
        sys.argv[1], config_filename=f"policy_{kind}processor.json", trust_remote_code=True
    )
    for kind in ("pre", "post")
)
inputs = pre({
    "observation.joints": torch.tensor([[10.0, 20.0, 30.0]]),
    "observation.gripper": torch.tensor([8.0]),
    "observation.images.high": torch.ones(1, 3, 8, 16),
})
outputs = inputs | {"action": post({"action": torch.tensor([[5.0, 12.0, 1.0, 7.0]])})["action"]}
print(json.dumps({k: v[0].tolist() for k, v in outputs.items() if isinstance(v, torch.Tensor)}))
"""


@pytest.mark.parametrize("release", ["lerobot-oldest", "lerobot"])
def test_stored_steps_open_and_give_the_same_values(release, run_inside):
    result = run_inside(release, "-c", SCRIPT, ROOT / "tests/stored/lerobot-steps-1")
    black, white = [0] * 4, [1] * 4
    assert json.loads(result.stdout.splitlines()[-1]) == {
        # Joints 2 and 0 and the gripper are rescaled, and then padded with 7.
        "observation.state": [30 * 2 + 1, 10 * 2 + 1, 8 * 0.5, 7],
        # The frame is scaled to 4x8, padded to 8x8, and cropped to 6x4.
        "observation.images.top": [[black, white, white, white, white, black]] * 3,
        # The policy's order is joints 1, 2 and 0.
        "action": [(1 + 1) / 0.5, (5 - 1) / 2, 12 / 4],
    }
