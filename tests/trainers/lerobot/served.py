"""Serves checkpoints with LeRobot's own tools, on what its own loader reads from each robot.

Its argument is a JSON list of cases. Each gets a file with the policy's inputs and the actions.
"""

import json
import sys

import numpy as np
import torch
from lerobot.configs.policies import PreTrainedConfig
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.policies.factory import get_policy_class, make_pre_post_processors


def serve(folder, root, index, robot=None, **arguments):
    config = PreTrainedConfig.from_pretrained(folder)
    policy = get_policy_class(config.type).from_pretrained(folder)
    for kind in ("preprocessor", "postprocessor") if robot else ():
        arguments[f"{kind}_config_filename"] = f"policy_{kind}.{robot}.json"
    # As lerobot-eval and lerobot-record do.
    overrides = {"rename_observations_processor": {"rename_map": {}}}
    pre, post = make_pre_post_processors(
        config, folder, preprocessor_overrides=overrides, **arguments
    )
    frame = LeRobotDataset("x/y", root)[index]
    inputs = pre(
        {key: value[None] for key, value in frame.items() if key.startswith("observation.")}
    )
    assert post(policy.select_action(inputs)).shape == (1, *frame["action"].shape) or not robot
    return inputs, post


if __name__ == "__main__":
    results = []
    for case in json.loads(sys.argv[1]):
        trained = torch.load(case.pop("trained"))[case.pop("dataset"), case["index"]]
        try:
            inputs, post = serve(**case)
            actions = post(trained.pop("action")[:1])[0].tolist()
        except ValueError as error:
            results.append({"error": str(error)})
            continue
        errors = {
            key: np.abs((inputs[key][0] - value).numpy()).max().item()
            for key, value in trained.items()
        }
        results.append({"errors": errors, "actions": actions, "ingest": "ingest" in sys.modules})
    print(json.dumps(results))
