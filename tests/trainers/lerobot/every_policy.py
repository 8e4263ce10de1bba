"""Runs in LeRobot's environment, and gives every registered policy type our batches.

No model is built, and text is not tokenized. Its argument is the folder that test_policies.py
writes. It prints as JSON what became of each type.
"""

import copy
import json
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import draccus
import numpy as np
import torch
from lerobot.configs import FeatureType, PolicyFeature, PreTrainedConfig
from lerobot.configs.default import DatasetConfig
from lerobot.configs.train import TrainPipelineConfig
from lerobot.datasets.factory import make_dataset
from lerobot.policies import factory
from lerobot.processor import NormalizerProcessorStep, TokenizerProcessorStep
from lerobot.processor.converters import batch_to_transition, transition_to_batch
from lerobot.utils.collate import lerobot_collate_fn

import ingest
from ingest.trainers.lerobot import data as lerobot_data
from ingest.trainers.lerobot.batches import make_loader
from ingest.trainers.options import Options, remedies_as_flags

STATE, ACTION = "observation.state", "action"
FRONT, WRIST = CAMERAS = "observation.images.image", "observation.images.wrist_image"
OVERRIDES = "loader.decode_workers=0", "loader.frame_cache_gb=0", "loader.block_size=2"
ONE_CAMERA = {
    FRONT: {"type": "VISUAL", "shape": [3, 32, 32]},
    STATE: {"type": "STATE", "shape": [7]},
}


def slots(key):
    return {"arm.position": {"origin_keys": [{key: {"start": 0, "end": 7}}]}}


# What lerobot-train itself needs for this robot, or would take from a checkpoint.
SETTINGS = {
    "eo1": {"vlm_config": {}},
    "fastwam": {"proprio_dim": 7, "base_model_id": None},
    "fineart_vla": {"auto_fit_fast_tokenizer": False},
    "flux3": {
        "normalization_stats": {k: {"q01": [-1] * 7, "q99": [1] * 7} for k in ("state", "action")}
    },
    "lawam": {"primary_image_features": [FRONT]},
    "lingbot_vla_v2": {"state_slots": slots(STATE), "action_slots": slots(ACTION)},
    "tdmpc": {"input_features": ONE_CAMERA},
    "vqbet": {"input_features": ONE_CAMERA, "crop_shape": None},
    "wall_oss_05": {"camera_key_mapping": {FRONT: "face_view", WRIST: "right_wrist_view"}},
}
NEEDS_CHECKPOINT = {"praxis"}  # To validate its features.


class NoModel(torch.nn.Module):
    def __init__(self, config, **_):
        super().__init__()
        self.config = config
        if config.type not in NEEDS_CHECKPOINT:
            config.validate_features()


def configure(kind, root=None, **policy):
    policy = {"type": kind, "device": "cpu"} | SETTINGS.get(kind, {}) | policy
    dataset = DatasetConfig("x/y", root=root and str(root), video_backend="pyav")
    return TrainPipelineConfig(
        dataset=dataset, policy=draccus.decode(PreTrainedConfig, policy), batch_size=2
    )


def first_batch(config, dataset):
    batches = make_loader(config, dataset, rank=0, world_size=1)
    with batches.loader:
        return next(iter(batches))


def stock_batch(dataset, indices):
    return lerobot_collate_fn([dataset[index] for index in indices.tolist()])


def assert_equal(ours, stock):
    assert ours.keys() == stock.keys(), ours.keys() ^ stock.keys()
    for key, value in stock.items():
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(ours[key], value, rtol=0, atol=0, msg=key)
        else:
            assert ours[key] == value, key


def preprocess(cfg, meta, batch):
    """Runs the policy's own steps, up to one that needs a download.

    Returns the result, or else `batch`, and how many steps ran: "all", "some" or "none".
    """
    policy = factory.make_policy(cfg.policy, meta).config
    batch = {key: value / 255 if key in CAMERAS else value for key, value in batch.items()}
    ran = "none"
    with suppress(OSError):
        pipeline, _ = factory.make_pre_post_processors(policy, dataset_stats=meta.stats)
        ran = "some"
        batch, ran = pipeline(batch), "all"
    assert all(v.isfinite().all() for v in batch.values() if isinstance(v, torch.Tensor))
    return batch, ran


def one_dataset(kind, root):
    """Our batch is the stock loader's, whether the policy is made before the loader or after."""
    cfg, options = configure(kind, root), Options(overrides=OVERRIDES)
    dataset = make_dataset(cfg)
    config = lerobot_data.config_for_dataset(cfg, dataset, options)
    ours = first_batch(config, dataset)
    stock = stock_batch(dataset, ours["index"])
    if "input_features" in SETTINGS.get(kind, ()):
        stock = {key: value for key, value in stock.items() if not key.startswith(WRIST)}
    assert_equal(ours, stock)
    _, ran = preprocess(cfg, dataset.meta, ours)
    assert lerobot_data.config_for_policy(config, cfg, dataset.meta, options) == config
    return dataset, stock, ran


def open_mixture(cfg, path):
    options = Options(str(path), overrides=OVERRIDES)
    mixture, _ = lerobot_data.open_mixture(cfg, options)
    config = lerobot_data.config_for_policy(mixture.config, cfg, mixture.meta, options)
    return mixture.meta, first_batch(config, mixture)


def unlike_robots(kind, folder, dataset, like):
    """`dataset` is the first robot, and `like` one of its stock batches. The second is narrower."""
    cfg = configure(kind)
    meta, batch = open_mixture(cfg, folder / "unlike.json")
    added = {"dataset_index", f"{STATE}_dim_mask", f"{ACTION}_dim_mask"}
    assert batch.keys() == like.keys() | added, batch.keys() ^ like.keys()
    assert meta.tasks.index[batch["task_index"].tolist()].tolist() == batch["task"]
    wide, narrow = batch["dataset_index"].argsort().tolist()
    assert batch["dataset_index"][[wide, narrow]].tolist() == [0, 1]
    stock = stock_batch(dataset, batch["index"][[wide]])
    assert_equal({k: batch[k][wide : wide + 1] for k in like}, {k: stock[k] for k in like})
    assert meta.robot_type == "wide + narrow"
    expected = json.loads((folder / "statistics.json").read_text())
    for key in (STATE, ACTION):
        assert meta.features[key]["names"] == dataset.meta.features[key]["names"]
        for name, values in expected[key].items():
            np.testing.assert_allclose(meta.stats[key][name], values, 1e-5, 1e-6, err_msg=name)
    _, ran = preprocess(cfg, meta, batch)
    features = {STATE: PolicyFeature(FeatureType.STATE, (7,))}
    features[ACTION] = PolicyFeature(FeatureType.ACTION, (7,))
    normaliser = NormalizerProcessorStep(features, cfg.policy.normalization_mapping, meta.stats)
    normalised = transition_to_batch(normaliser(batch_to_transition(batch)))
    for key in (STATE, ACTION):  # The padding lies among the other robot's values.
        is_kept = torch.equal(normalised[key], batch[key])
        assert is_kept or normalised[key][narrow][..., 5:].abs().max() < 1, key
    return ran


def absent_camera(kind, folder):
    cfg = configure(kind)
    try:
        meta, batch = open_mixture(cfg, folder / "blind.json")
    except ingest.ConfigError as error:
        assert f"'blind' lacks {WRIST!r}, and the policy {kind!r} cannot mask" in str(error)
        return "refused"
    sees = (batch["dataset_index"] == 0).tolist()
    of_cameras = {key for key in batch if "images" in key and not key.endswith("_is_pad")}
    if of_cameras == {FRONT}:
        return "unused"
    assert of_cameras == {*CAMERAS, f"{WRIST}_padding_mask"}
    assert preprocess(cfg, meta, batch)[0][f"{WRIST}_padding_mask"].tolist() == sees
    return "masked"


def cameras_if_one_is_listed(kind, dataset):
    cfg = configure(kind)
    cfg.policy.input_features = {FRONT: PolicyFeature(FeatureType.VISUAL, (3, 32, 32))}
    config = lerobot_data.config_for_dataset(cfg, dataset, Options())
    return len(config.sample.streams.keys() & set(CAMERAS))


def policy_type(kind, folder):
    print(f"Trying {kind}", file=sys.stderr)
    dataset, stock, ran = one_dataset(kind, folder / "wide")
    return {
        "steps": [ran, unlike_robots(kind, folder, dataset, stock)],
        "absent camera": absent_camera(kind, folder),
        "cameras": cameras_if_one_is_listed(kind, dataset),
    }


def refusal(kind, path, **policy):
    try:
        open_mixture(configure(kind, **policy), path)
    except ingest.ConfigError as error:
        return str(error)
    return None


def irregular_dataset(root):
    """All of its frames are the stock loader's. Returns the refusal once a flag asks for one."""
    cfg = configure("act", root, chunk_size=2, n_action_steps=2)
    dataset = make_dataset(cfg)
    cfg.batch_size = len(dataset)

    def delivered(*flags):
        options = Options(overrides=(*OVERRIDES[:2], *flags))
        return first_batch(lerobot_data.config_for_dataset(cfg, dataset, options), dataset)

    ours = delivered("loader.shuffle=false")
    stock = stock_batch(dataset, ours["index"])
    del stock["note"]
    assert_equal(ours, stock)
    try:
        with remedies_as_flags(lambda: True):
            delivered("mixture.skip_timestamp_check=false")
    except ingest.DataError as error:
        return str(error)


def resumed_statistics(folder):
    """Resumes from a checkpoint that has LeRobot's normaliser, and no statistics of ours."""
    cfg = configure("act")
    meta, _ = open_mixture(cfg, folder / "unlike.json")
    stats = copy.deepcopy(meta.stats)
    stats[ACTION]["mean"] = np.arange(7.0)
    policy = factory.make_policy(cfg.policy, meta).config
    pipeline, _ = factory.make_pre_post_processors(policy, dataset_stats=stats)
    pipeline.save_pretrained(folder / "checkpoint/pretrained_model")
    cfg.resume, cfg.checkpoint_path = True, folder / "checkpoint"
    with mock.patch.object(ingest, "pooled_statistics", side_effect=AssertionError):
        return open_mixture(cfg, folder / "unlike.json")[0].stats[ACTION]["mean"].tolist()


def no_tokens(step, text):
    ones = torch.ones((len(text), 4), dtype=torch.long)
    return {"input_ids": ones, "attention_mask": ones}


def main(folder):
    kinds = PreTrainedConfig.get_known_choices()
    return {
        "types": {kind: policy_type(kind, folder) for kind in kinds},
        "fits tokenizer": refusal(
            "fineart_vla", folder / "unlike.json", auto_fit_fast_tokenizer=True
        ),
        "language": {kind: refusal(kind, folder / "language.json") for kind in ("g05", "wall_x")},
        "rates": refusal("lawam", folder / "rates.json"),
        "irregular": irregular_dataset(folder / "irregular"),
        "resumed": resumed_statistics(folder),
    }


if __name__ == "__main__":
    with (
        mock.patch.object(factory, "get_policy_class", lambda kind: NoModel),
        mock.patch.object(TokenizerProcessorStep, "__post_init__", lambda step: None),
        mock.patch.object(TokenizerProcessorStep, "_tokenize_text", no_tokens),
    ):
        print(json.dumps(main(Path(sys.argv[1]))))
