"""For random configs, a served episode gives the validation loader's inputs, and its actions."""

import os
import shutil

import numpy as np
import pytest
import torch

import ingest
from tests.properties.cases import Draw, draw_config, write_robots
from tests.support import TOP, config_for, in_order

SEEDS = [
    pytest.param(seed, marks=pytest.mark.slow if seed >= 2 else ())
    for seed in range(int(os.getenv("INGEST_TEST_SEEDS", "8")))
]
EPISODES = [0, 3]
_SELECTING = "where", "frame_weight", "drop_first", "drop_last", "exclude_episodes"


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    """The folder of the datasets, and each one's rows under its stored keys."""
    folder, rows = write_robots(tmp_path_factory.mktemp("robots")), {}
    for path in folder.iterdir():
        keys = ingest.describe(path)["datasets"][0]["features"]
        streams = {key: {"allow_nonfinite": True} for key in keys if not key.endswith("index")}
        streams["clock"] = {"float_dtype": "float64"}
        rows[path.name] = in_order(config_for({"path": path, "episodes": EPISODES}, streams))
    return folder, rows


def servable_config(seed, folder):
    """Draws a config whose inputs lie in the past, and whose validation split has every frame."""
    tree, draw = draw_config(seed, folder / "robots", folder), Draw(f"serving {seed}")
    sample, streams = tree["sample"], tree["sample"]["streams"]
    sample["whole_windows"] = False
    for name, stream in streams.items():
        stream.pop("whole_windows", None)
        if name in ("state", "top") and "horizon" in stream:
            stream["history"] = stream.pop("horizon")
    if "horizon" in streams["actions"] and draw.random() < 0.3:
        streams["actions"].pop("stride", None)
        streams["actions"] |= {"horizon": None, "offsets": draw.choice([[-1, 0, 1], [3, 1, 0]])}
    if draw.random() < 0.4:
        streams["last"] = {"source": "action", "offsets": [-3, -2], "pad_to": 5}
    for entry in tree["mixture"]["datasets"]:
        for key in _SELECTING:
            entry.pop(key, None)
        entry["validation_episodes"] = EPISODES
        entry["camera_lag"] = {}  # A robot has no later frame to correct it with.
        if draw.random() < 0.6:
            order = draw.sample(range(width := 4 if entry["name"] == "servo" else 3), width)
            parts = [
                {"key": "observation.state", "indices": part} for part in (order[:1], order[1:])
            ]
            entry["sources"] = {"state": parts, "actions": {"key": "action", "indices": order}}
    for name in ("state", "actions"):
        streams[name]["allow_name_mismatch"] = True
    action = "target" if "target" in streams and draw.random() < 0.5 else "actions"
    train = {"model": "tests.training.models:Oracle", "model_args": {"action": action}}
    tree["train"] = train | {"steps": 1, "run_dir": str(folder / "run"), "validation_batches": 1}
    return ingest.parse_config(tree), action


@pytest.mark.parametrize("seed", SEEDS)
def test_each_tick_is_the_validation_sample(seed, recordings, tmp_path, no_child):
    shutil.copytree(recordings[0], tmp_path / "then/robots")
    config, action = servable_config(seed, tmp_path / "then")
    ingest.training.run(config)
    expected = in_order(ingest.load_config(tmp_path / "then/run/config.json"), split="validation")
    shutil.move(tmp_path / "then/run", tmp_path / "moved")
    shutil.rmtree(tmp_path / "then")
    inputs = config.sample.streams.keys() - {"actions", "target", "score"}
    keys = {name + end for name in inputs for end in ("", "_mask", "_is_pad", "_dim_mask")}
    keys = expected.keys() & {*keys, f"{action}_dim_mask", "task", "dataset_index"}

    for number, name in enumerate(config.mixture.names()):
        policy, draw = ingest.training.load_policy(tmp_path / "moved", name), Draw(seed)
        rows, first = recordings[1][name], np.searchsorted(expected["dataset_index"], number)
        fps = 15 if name == "servo" else 30
        buffers = {key: values[0, ...].copy() for key, values in rows.items()}  # Reused by a robot.
        for at, frame in enumerate(rows["frame_index"].tolist()):
            for key, buffer in buffers.items():
                buffer[...] = rows[key][at]
            hidden = ["target", "position", *["action"] * bool(frame)]
            observation = {k: v for k, v in buffers.items() if not (k in hidden or "index" in k)}
            observation["task"] = rows["task"][at]
            pictures = config.mixture.datasets[number].pictures
            if TOP in pictures and pictures[TOP].channels == "bgr":  # A robot's camera gives RGB.
                observation[TOP] = observation[TOP][::-1]
            if TOP in observation and seed % 2:
                observation[TOP] = observation[TOP].transpose(1, 2, 0)
            if frame == 0:
                policy.reset()
            if (way := draw.choice(["call", "observe", "both", "latest"])) != "call":
                policy.observe(observation)
            if way != "observe":
                policy.model.answer = torch.tensor(expected[action][first + at][None])
                chunk = policy(None if way == "latest" else observation)
                assert policy.model.batch.keys() == keys
                for key, found in policy.model.batch.items():
                    assert_same(found, expected[key][first + at, None], key)
                last = at - frame + (rows["episode_index"] == rows["episode_index"][at]).sum() - 1
                due = np.minimum(at + np.rint(np.array(policy.times) * fps).astype(int), last)
                recorded = rows["action" if action == "actions" else action][due]
                if action == "target":  # A rotation has two quaternions.
                    recorded[:, 3:7] *= np.sign(recorded[:, 6:7])
                np.testing.assert_allclose(chunk, recorded, rtol=1e-4, atol=1e-4, strict=True)
            if "last" in inputs:
                policy.update({"action": rows["action"][at]})


def assert_same(found, expected, key):
    if key == "task":
        assert found == expected.tolist()
    elif expected.dtype == np.float32:  # Vectorised code may round a batch otherwise.
        np.testing.assert_allclose(found.numpy(), expected, 1e-6, 1e-6, err_msg=key, strict=True)
    else:
        np.testing.assert_array_equal(found.numpy(), expected, key, strict=True)
