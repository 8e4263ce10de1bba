"""Starts openpi's launcher on pi0 with three ALOHA cameras. It runs in openpi's environment.

The tokenizer has to be downloaded, so both loaders run without it.
"""

import dataclasses
import sys
import tempfile

from ingest.trainers.launcher import launch
from ingest.trainers.openpi.adapter import run

CAMERAS = "cam_high", "cam_left_wrist", "cam_right_wrist"

if __name__ == "__main__":
    from openpi import transforms
    from openpi.training import config

    root, batch_size, workers, *sys.argv[1:] = sys.argv[1:]
    images = {name: f"observation.images.cam{number}" for number, name in enumerate(CAMERAS)}
    repack = {"images": images, "state": "observation.state", "actions": "action"}
    without_tokens = [transforms.ResizeImages(224, 224), transforms.PadStatesAndActions(32)]
    config.ModelTransformFactory.__call__ = lambda *_: transforms.Group(inputs=without_tokens)
    data = config.LeRobotAlohaDataConfig(
        repo_id=root,
        assets=config.AssetsConfig(asset_id="bench"),
        repack_transforms=transforms.Group(inputs=[transforms.RepackTransform(repack)]),
    )
    with tempfile.TemporaryDirectory() as assets:
        config.cli = lambda: dataclasses.replace(
            config.get_config("pi0_aloha"),
            data=data,
            batch_size=int(batch_size),
            num_workers=int(workers),
            assets_base_dir=assets,
        )
        launch(run)
