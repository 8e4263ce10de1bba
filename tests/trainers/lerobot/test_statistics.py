"""The LeRobot launcher's statistics and frame sizes, with stand-ins for LeRobot."""

import json
import sys
from types import SimpleNamespace as Namespace
from unittest import mock

import numpy as np
import pytest

import ingest
from ingest.trainers.lerobot import data as lerobot_data
from ingest.trainers.lerobot import statistics as lerobot_statistics
from ingest.trainers.lerobot.adapter import _for_stock_split
from ingest.trainers.lerobot.batches import make_loader
from ingest.trainers.options import Options
from tests.support import TOP, config_for, data_file, edit_json, saved
from tests.trainers.support import SIDE, STILL, with_an_image_camera

STATE = "observation.state"
PADDED = {STATE: {"pad_to": 4}, "action": {"pad_to": 4}}


def write(root, action):
    frames = np.zeros((len(action), 32, 32, 3), np.uint8)
    action = np.float32(action)
    ingest.write_dataset(root, [{STATE: action - 1, "action": action, TOP: frames}] * 2, 30)
    return root


def scale_last_step(sample):
    """A hook that needs the policy's window, and the camera."""
    assert sample["action"].shape[0] == 8 and sample[TOP].ndim == 3
    return sample | {"action": sample["action"] * 100}


@pytest.fixture
def unlike(tmp_path):
    """A narrow robot, and a wide one whose last joint has the mean 50 and the spread 1."""
    wide = np.tile([[1, 2, 49], [3, 4, 51]], (10, 1))
    return [write(tmp_path / "narrow", wide[:, :2]), write(tmp_path / "wide", wide)]


@pytest.fixture
def cfg(monkeypatch):
    """The config of a policy that predicts 8 steps, and starts no sample in the last 7."""
    lerobot = mock.MagicMock()
    for module in ("transforms", "datasets", "datasets.factory", "utils.constants"):
        monkeypatch.setitem(sys.modules, f"lerobot.{module}", lerobot)
    lerobot.resolve_delta_timestamps.return_value = {"action": [step / 30 for step in range(8)]}
    lerobot.LeRobotDatasetMetadata.create = lambda name, fps, features, root: Namespace(
        fps=fps,
        features=features,
        info=Namespace(),
        camera_keys=[*features.keys() & {TOP}],
        video_keys=[*features.keys() & {TOP}],
        depth_keys=[],
    )
    cfg = Namespace(
        trainable_config=Namespace(
            type="act", drop_n_last_frames=7, input_features={}, normalization_mapping={}
        ),
        dataset=mock.Mock(episodes=None, exclude_episodes=None, eval_split=0),
        **dict.fromkeys(("sample_weighting", "is_reward_model_training", "seed", "resume")),
        batch_size=52,
        tolerance_s=1e-4,
        rename_map={},
    )
    cfg.dataset.image_transforms.enable = False
    return cfg


@pytest.fixture
def open_in_lerobot(cfg, tmp_path):
    def open_mixture(config, resumes=None):
        options = Options(str(saved(config, tmp_path)))
        mixture, _ = lerobot_data.open_mixture(
            cfg, options.resumed(resumes) if resumes else options
        )
        return mixture, lerobot_data.config_for_policy(mixture.config, cfg, mixture.meta, options)

    return open_mixture


@pytest.mark.parametrize(
    ("override", "factor"),
    [("sample.hook=null", 1), (f"sample.hook={__name__}:scale_last_step", 100)],
)
def test_lerobot_counts_every_frame_after_the_hook(open_in_lerobot, tmp_path, override, factor):
    ramp = np.arange(20)
    mixture, _ = open_in_lerobot(config_for(write(tmp_path / "a", ramp[:, None]), None, override))
    found = mixture.meta.stats["action"]
    assert mixture.num_frames == 26 and found["count"] == [40]
    np.testing.assert_allclose(
        [found[name] / factor for name in ("max", "mean", "std", "q50")],
        [[19], [9.5], [ramp.std()], [9.5]],
    )


def test_whole_windows_cut_lerobots_splits_but_not_its_statistics(cfg, tmp_path):
    cfg.trainable_config.drop_n_last_frames, ramp = 0, np.arange(20)
    entry = {"path": write(tmp_path / "a", ramp[:, None]), "validation_episodes": [1]}
    options = Options(str(saved(config_for(entry, None, "sample.whole_windows=true"), tmp_path)))
    train, held_out = lerobot_data.open_mixture(cfg, options)
    config = lerobot_data.config_for_policy(train.config, cfg, train.meta, options)
    assert train.num_frames == held_out.num_frames == len(ingest.dataset(config)) == 13
    assert train.statistics["action"]["mean"] == [9.5]


def test_lerobots_own_validation_indices_count_every_frame(marked):
    config = config_for({"path": marked, "drop_last": 3}, {"action": {"horizon": 4}})
    assert len(ingest.dataset(_for_stock_split(config))) == 300
    with pytest.raises(ingest.ConfigError, match="cannot honour whole_windows"):
        _for_stock_split(config.replace({"sample.whole_windows": True}))


def test_lerobot_neither_counts_nor_learns_padding(open_in_lerobot, unlike):
    mixture, config = open_in_lerobot(config_for(unlike, PADDED, decode_workers=0))
    found = mixture.meta.stats["action"]
    np.testing.assert_allclose(
        [found[name] for name in ("mean", "std", "min")],
        [[2, 3, 50, 0], [1, 1, 1, 0], [1, 2, 49, 0]],
    )
    batch = next(iter(make_loader(config, mixture)))
    narrow, wide = (batch["action"][batch["dataset_index"] == n][..., 2] for n in range(2))
    assert (narrow.unique().tolist(), wide.unique().tolist()) == ([50], [49, 51])
    # 0 is an ordinary value of the state's first dimension, and 49 deviations off in its third.
    assert lerobot_statistics.padding_values(STATE, mixture.statistics[STATE]) == [0, 2, 49, 0]
    assert batch[STATE][batch["dataset_index"] == 0][:, 2:].unique(dim=0).tolist() == [[49, 0]]


def test_a_resumed_lerobot_run_keeps_its_statistics(open_in_lerobot, tmp_path):
    first, later = (write(tmp_path / f"{n}", np.full((9, 1), n)) for n in (1, 5))
    mixture, _ = open_in_lerobot(config_for(first))
    Options(statistics=mixture.statistics).save(None, file := tmp_path / "state.json")
    for resumes, mean in ((file, 1), (None, 3)):
        mixture, _ = open_in_lerobot(config_for([first, later]), resumes)
        assert mixture.meta.stats["action"]["mean"] == pytest.approx([mean])


@pytest.mark.parametrize("flags", [(), (f"sample.streams.{TOP}.source={SIDE}",)])
def test_cameras_have_their_stored_size_whatever_is_declared(cfg, robot, flags):
    root, cameras = with_an_image_camera(robot("one")), [TOP, SIDE, STILL]
    for key in cameras:
        edit_json(
            root / "meta/info.json",
            lambda info, key=key: info["features"][key].update(shape=[9, 9, 3], info={}),
        )
    meta = Namespace(
        root=root,
        fps=30,
        features=json.loads((root / "meta/info.json").read_text())["features"],
        camera_keys=cameras,
        video_keys=[TOP, SIDE],
        get_video_file_path=lambda _, key: next(root.glob(f"videos/{key}/*/*.mp4")),
        get_data_file_path=lambda _: data_file(root),
    )
    dataset = Namespace(root=root, repo_id="one", episodes=None, meta=meta)
    config = lerobot_data.config_for_dataset(cfg, dataset, Options(overrides=flags))
    sample = ingest.dataset(config)[0]
    assert [sample[key].shape for key in cameras] == [(3, 64, 96)] * 3
