"""Times a trainer's stock loader and ours, in turns. It runs in that trainer's environment."""

import dataclasses
import gc
import json
import sys
import time
from pathlib import Path

import numpy as np

from ingest.trainers.options import Options

BATCH, WORKERS, WARM_UP_S, MEASURE_S = 32, 2, 5, 14
CAMERAS = [f"observation.images.cam{number}" for number in range(3)]
OPTIONS = Options(overrides=("loader.frame_cache_gb=0",))  # So that every round is a first pass.


def lerobot(root):
    import draccus
    from lerobot.configs.train import TrainPipelineConfig
    from lerobot.distributed import ParallelDims
    from lerobot.scripts import lerobot_train

    from ingest.trainers.lerobot import Adapter

    flags = ["--dataset.repo_id=bench/av1", f"--dataset.root={root}", "--policy.type=act"]
    flags += ["--policy.device=cpu", f"--batch_size={BATCH}", f"--num_workers={WORKERS}"]
    cfg = draccus.parse(TrainPipelineConfig, args=flags)

    def loader_of(side):
        datasets = side.make_train_eval_datasets(cfg)
        return side.make_dataloaders(cfg, *datasets, 0, ParallelDims(1, 1, 1, 1, 1, "cpu"))[0]

    return lambda: loader_of(lerobot_train), lambda: loader_of(Adapter(lerobot_train, OPTIONS))


def opentau(root):
    import accelerate
    import draccus
    from opentau.configs.train import TrainPipelineConfig
    from opentau.datasets import factory
    from opentau.utils.accelerate_utils import set_proc_accelerator

    from ingest.trainers.opentau import make_dataset_mixture

    mapping = {f"camera{number}": key for number, key in enumerate(CAMERAS)}
    mapping |= {
        "state": "observation.state",
        "actions": "action",
        "prompt": "task",
        "response": "response",
    }
    dataset = {"repo_id": "bench/av1", "root": str(root), "data_features_name_mapping": mapping}
    settings = {
        "dataset_mixture": {"datasets": [dataset]},
        "policy": {"type": "pi05"},
        "batch_size": BATCH,
        "num_workers": WORKERS,
        "num_cams": 3,
    }
    cfg = draccus.decode(TrainPipelineConfig, settings)
    set_proc_accelerator(accelerate.Accelerator())
    return (
        lambda: factory.make_dataset_mixture(cfg).get_dataloader(),
        lambda: make_dataset_mixture(cfg, OPTIONS).get_dataloader(),
    )


def openpi(root):
    """pi0 on ALOHA, less the tokenizer, which has to be downloaded."""
    from openpi import transforms
    from openpi.training import config, data_loader

    from ingest.trainers.openpi import DataLoader

    images = dict(zip(["cam_high", "cam_left_wrist", "cam_right_wrist"], CAMERAS, strict=True))
    repack = {"images": images, "state": "observation.state", "actions": "action"}
    without_tokens = [transforms.ResizeImages(224, 224), transforms.PadStatesAndActions(32)]
    config.ModelTransformFactory.__call__ = lambda *_: transforms.Group(inputs=without_tokens)
    data = config.LeRobotAlohaDataConfig(
        repo_id="bench/av1",
        repack_transforms=transforms.Group(inputs=[transforms.RepackTransform(repack)]),
    )
    cfg = dataclasses.replace(
        config.get_config("pi0_aloha"),
        data=data,
        batch_size=BATCH,
        num_workers=WORKERS,
        exp_name="bench",
        assets_base_dir=str(root.parent / "assets"),
    )
    DataLoader(OPTIONS, cfg)  # This computes the statistics, which the stock loader needs too.
    return (
        lambda: data_loader.create_data_loader(cfg, shuffle=True),
        lambda: DataLoader(OPTIONS, cfg, shuffle=True),
    )


def rate(make_loader):
    """Batches come in bursts, so this is the slope of a line through their times."""
    times = []
    for _ in make_loader():
        times.append(time.perf_counter())
        steady = [moment for moment in times if moment > times[0] + WARM_UP_S]
        if len(steady) >= 12 and steady[-1] - steady[0] > MEASURE_S:
            break
    return BATCH / np.polyfit(range(len(steady)), steady, 1)[0]


if __name__ == "__main__":
    trainer, root, rounds = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    sides = {"lerobot": lerobot, "opentau": opentau, "openpi": openpi}[trainer](root)
    found = []
    for make_loader in sides * rounds:
        found.append(rate(make_loader))
        gc.collect()  # This ends the loader's workers.
    print(json.dumps({"stock": found[0::2], "ingest": found[1::2]}))
