"""A few lines of our own in place of each name that the launcher takes from openpi.

Run as a module, it is the launcher.
"""

import functools
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from types import SimpleNamespace as Namespace

import numpy as np

import ingest
from ingest.trainers.batches import as_tensors

TOP, SIDE, STATE = "observation.images.top", "observation.images.side", "observation.state"
WIDTH = 6


@dataclass
class Group:
    inputs: tuple = ()


@dataclass
class RepackTransform:
    structure: dict

    def __call__(self, item):
        def taken(tree):
            return item[tree] if isinstance(tree, str) else {k: taken(v) for k, v in tree.items()}

        return taken(self.structure)


REPACK = {"images": {"top": TOP, "side": SIDE}, "state": STATE, "actions": "action"}


def compose(steps):
    return functools.partial(functools.reduce, lambda item, step: step(item), steps)


def robot_inputs(item):
    """Masks a camera that is missing."""
    images = {key: np.asarray(value) for key, value in item["images"].items()}
    return {
        "image": {key: images.get(key, 0 * images["top"]) for key in ("top", "side")},
        "image_mask": {key: key in images for key in ("top", "side")},
        "state": np.asarray(item["state"]),
        "actions": np.asarray(item["actions"]),
    }


def pad(item):
    def padded(x):
        return np.concatenate([x, np.zeros((*x.shape[:-1], WIDTH - x.shape[-1]))], axis=-1)

    return item | {key: padded(item[key]) for key in ("state", "actions")}


@dataclass
class DataConfig:
    repo_id: str = "arm"
    asset_id: str | None = "arm"
    norm_stats: dict | None = None
    repack_transforms: Group = field(default_factory=lambda: Group([RepackTransform(REPACK)]))
    data_transforms: Group = field(default_factory=lambda: Group([robot_inputs]))
    model_transforms: Group = field(default_factory=lambda: Group([pad]))
    action_sequence_keys: tuple = ("action",)
    prompt_from_task: bool = False
    rlds_data_dir: None = None


def config(folder, resume=False, **data):
    assets = Path(folder, "assets")

    def create(*_):
        found = load(assets / "arm") if (assets / "arm").exists() else None
        return DataConfig(norm_stats=found, **data)

    return Namespace(
        data=Namespace(create=create, assets=Namespace(assets_dir=None)),
        model=Namespace(action_horizon=2),
        assets_dirs=assets,
        checkpoint_dir=Path(folder, "run"),
        seed=0,
        batch_size=8,
        resume=resume,
        save_interval=2,
        num_train_steps=100,
    )


def save(directory, norm_stats):
    lists = {key: {k: v.tolist() for k, v in vars(s).items()} for key, s in norm_stats.items()}
    Path(directory).mkdir(parents=True, exist_ok=True)
    Path(directory, "norm_stats.json").write_text(json.dumps(lists))


def load(directory):
    lists = json.loads(Path(directory, "norm_stats.json").read_text())
    return {key: Namespace(**{k: np.array(v) for k, v in s.items()}) for key, s in lists.items()}


@dataclass
class Transformed:
    rows: object
    data: DataConfig

    def __getitem__(self, index):
        steps = [*self.data.repack_transforms.inputs, *self.data.data_transforms.inputs]
        item = compose(steps)(self.rows[index])
        for key, stats in self.data.norm_stats.items():
            item[key] = item[key] - stats.mean[: item[key].shape[-1]]
        return compose(self.data.model_transforms.inputs)(item)


def transform_dataset(dataset, data_config, *, skip_norm_stats=False):
    return Transformed(dataset, data_config)


def metadata(repo_id):
    """Of a dataset in v2.1, whose path is its repo_id."""
    root, name = Path(repo_id), "episode_{:06d}".format
    features = json.loads((root / "meta/info.json").read_text())["features"]
    cameras = [key for key, feature in features.items() if feature["dtype"] == "video"]
    return Namespace(
        repo_id=root.name,
        root=root,
        features=features,
        episodes={0: {"length": 10}, 1: {"length": 10}},
        video_keys=cameras,
        camera_keys=cameras,
        get_data_file_path=lambda n: f"data/chunk-000/{name(n)}.parquet",
        get_video_file_path=lambda n, key: f"videos/chunk-000/{key}/{name(n)}.mp4",
    )


def create_torch_dataset(data_config, action_horizon, model_config):
    """Reads samples in the form of LeRobot's, with frames as floats."""
    features = metadata(data_config.repo_id).features
    streams = {key: {} for key in (TOP, SIDE, STATE) if key in features}
    streams |= {key: {"horizon": action_horizon} for key in data_config.action_sequence_keys}
    mixture = {"datasets": [{"path": data_config.repo_id}]}
    rows = ingest.dataset(ingest.parse_config({"mixture": mixture, "sample": {"streams": streams}}))
    samples = [as_tensors(rows[index]) for index in range(len(rows))]
    return [s | {key: s[key] / 255 for key in (TOP, SIDE) if key in s} for s in samples]


class RunningStats:
    def update(self, rows):
        q01, q99 = np.quantile(rows, [0.01, 0.99], axis=0)
        self.statistics = Namespace(mean=rows.mean(0), std=rows.std(0), q01=q01, q99=q99)

    def get_statistics(self):
        return self.statistics


def modules():
    """Returns what to add to `sys.modules`."""
    names = {
        "openpi.transforms": {
            "Group": Group,
            "RepackTransform": RepackTransform,
            "ResizeImages": type("ResizeImages", (), {}),
            "compose": compose,
        },
        "openpi.models.model": {
            "IMAGE_RESOLUTION": (32, 32),
            "Observation": Namespace(from_dict=dict),
        },
        "openpi.shared.normalize": {
            "NormStats": Namespace,
            "RunningStats": RunningStats,
            "save": save,
            "load": load,
        },
        "openpi.training.data_loader": {
            "transform_dataset": transform_dataset,
            "create_torch_dataset": create_torch_dataset,
            "create_data_loader": (
                lambda config, sharding, shuffle, num_batches, skip_norm_stats, framework: None
            ),
        },
        "lerobot.common.datasets.lerobot_dataset": {"LeRobotDatasetMetadata": metadata},
    }
    found = {}
    for name, members in names.items():
        while name:
            vars(found.setdefault(name, ModuleType(name))).update(members)
            parent, _, last = name.rpartition(".")
            name, members = parent, {last: found[name]}
    return found


if __name__ == "__main__":
    from ingest.trainers.launcher import launch
    from ingest.trainers.openpi.adapter import run
    from tests.trainers.openpi import stand_in

    sys.modules.update(stand_in.modules())  # The classes that the script imports.
    launch(run)
