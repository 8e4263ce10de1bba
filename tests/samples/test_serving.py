"""`Preprocessor` gives training's inputs and returns the stored action, or refuses."""

import itertools
import json
import pickle
import random

import numpy as np
import pytest
import torch

import ingest
from tests.support import DEPTH, TOP, config_for, in_order, marked_episode, with_images

HERE = "tests.samples.test_serving"
STREAMS = {
    "top": {"source": TOP, "size": [16, 16]},
    "state": {"source": "observation.state", "normalize": "zscore", "offsets": [-1, 0]},
    "actions": {
        "source": "action",
        "horizon": 4,
        "normalize": "zscore",
        "delta": "state",
        "pad_to": 8,
    },
}


def to_radians(values):
    return values | {key: np.deg2rad(values[key]) for key in values.keys() & {"state", "actions"}}


def to_degrees(values):
    return values | {key: np.rad2deg(values[key]) for key in ("state", "actions")}


def to_zeros(values):
    return values | {"actions": values["actions"] * 0}


def widen(values):
    return {key: np.concatenate([own, 2 * own[..., :1]], -1) for key, own in values.items()}


def narrow(values):
    return {key: own[..., :-1] for key, own in values.items()}


def flip_state(sample):
    sample["state"] *= -1
    return sample | {"letters": len(sample["task"]), "target": sample["actions"].sum()}


def scale_actions(sample):
    return sample | {"actions": sample["actions"] * 100}


def leak_actions(sample):
    return sample | {"state": sample["state"] + sample["actions"][0]}


def note_progress(sample):
    return sample | {"progress": sample["frame_index"] / 10}


def halve_state(values, rng):
    values["state"] /= 2
    return values


def halve_actions(values, rng):
    return values | {"actions": values["actions"] / 2}


def shake(values, rng):
    values["state"] += 1
    return values | {"actions": values["actions"] + rng.normal(size=values["actions"].shape)}


def flip_by_chance(values, rng=None):
    return values | {"state": -values["state"]} if random.random() < 0.5 else values


def shake_by_position(values, rng=None):
    noise = np.random.default_rng(values["position"]).normal(size=values["state"].shape)
    return values | {"state": values["state"] + noise.astype(np.float32)}


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    root = tmp_path_factory.mktemp("serving") / "arm"
    ingest.write_dataset(root, [marked_episode(number, 12) for number in range(2)], 30)
    return root


@pytest.fixture(scope="module")
def raw(robot):
    """A sample as it is stored: the observation, and the actions."""
    streams = {
        key: {k: v for k, v in own.items() if k in ("source", "offsets", "horizon")}
        for key, own in STREAMS.items()
    }
    sample = ingest.dataset(config_for(robot, streams))[17]
    return {key: sample[key] for key in ("top", "state", "task")}, sample["actions"]


@pytest.fixture
def trained(robot, tmp_path):
    """Returns a config whose dataset is gone, and the sample that `raw` became in training."""

    def train(*overrides, **settings):
        overrides = f"sample.norm_stats={tmp_path / 'stats'}", *overrides
        config = config_for({"path": robot} | settings, STREAMS, *overrides, decode_workers=0)
        ingest.stats(config)
        return gone(config), ingest.dataset(config)[17]

    return train


def gone(config):
    datasets = enumerate(config.mixture.datasets)
    return ingest.parse_config(
        config, [f"mixture.datasets.{n}.path=/gone/{own.folder}" for n, own in datasets]
    )


def assert_as_trained(served, sample, keys=()):
    assert {"top", "state", "state_is_pad", *keys} <= served.keys()
    for key, value in served.items():
        np.testing.assert_array_equal(value, sample[key], err_msg=key, strict=True)


@pytest.mark.parametrize(("there", "back"), [("to_radians", "to_degrees"), ("widen", "narrow")])
def test_a_transform_is_undone_only_on_request(trained, raw, there, back):
    widths = ["sample.streams.state.pad_to=8"]
    settings = {"transform": f"{HERE}:{there}", "inverse_transform": f"{HERE}:{back}"}
    config, sample = trained(*widths, **settings)
    observation, stored = raw
    assert_as_trained(ingest.Preprocessor(config).observation(observation), sample)
    for chunk in (sample["actions"], np.zeros((4, 8))):
        with pytest.raises(ingest.ConfigError, match=r"undo_transform=True.*undo_transform=False"):
            ingest.Preprocessor(config).actions(chunk, observation)
    for undo, expected in (
        (True, stored),
        (False, globals()[there]({"actions": stored})["actions"]),
    ):
        found = ingest.Preprocessor(config, None, undo).actions(sample["actions"], observation)
        np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("inverse", "words"),
    [
        (None, "give the dataset an inverse_transform"),
        (f"{HERE}:to_radians", "does not undo"),
        (f"{HERE}:to_zeros", "does not undo"),
    ],
)
def test_a_missing_or_wrong_inverse_is_refused(trained, raw, inverse, words):
    config, sample = trained(transform=f"{HERE}:to_radians", inverse_transform=inverse)
    with pytest.raises(ingest.ConfigError, match=words):
        ingest.Preprocessor(config, undo_transform=True).actions(sample["actions"], raw[0])


def test_a_transform_is_noticed_with_no_statistics_and_no_dataset():
    entry = {"path": "/gone/arm", "transform": f"{HERE}:to_radians"}
    serving = ingest.Preprocessor(config_for(entry, {"actions": {"horizon": 2}}))
    with pytest.raises(ingest.ConfigError, match="changes 'actions'"):
        serving.actions(np.zeros((2, 3)))


def test_a_transform_of_other_streams_needs_no_inverse(trained, raw):
    config, sample = trained(transform="tests.plugins:double_state")
    found = ingest.Preprocessor(config).actions(sample["actions"], raw[0])
    np.testing.assert_allclose(found, raw[1], atol=1e-4)


@pytest.mark.parametrize(("hook", "times"), [("flip_state", 1), ("scale_actions", 0)])
def test_a_hook_that_changes_an_input_is_announced_once(trained, raw, caplog, hook, times):
    serving = ingest.Preprocessor(trained(f"sample.hook={HERE}:{hook}")[0])
    for _ in range(2):
        serving.observation(raw[0])
    assert caplog.text.count("runs sample.hook, which changes ['state']") == times


def copying_hook(sample):
    result = dict(sample)
    result["state"] = -result["state"]
    return result


@pytest.mark.parametrize("hook", ["flip_state", "copying_hook"])
def test_a_second_call_of_the_hook_is_refused(trained, raw, hook):
    serving = ingest.Preprocessor(trained(f"sample.hook={HERE}:{hook}")[0])
    inputs = pickle.loads(pickle.dumps(serving.observation(raw[0])))
    np.testing.assert_array_equal(dict(inputs)["state"], inputs["state"])
    with pytest.raises(ingest.ConfigError, match=r"has run sample.hook already.*'state'"):
        globals()[hook](inputs)


def test_a_transform_that_rarely_fires_is_never_served(trained, raw):
    calls = itertools.count()

    def rarely(values, rng):
        return values | {"state": values["state"] + (next(calls) == 0)}

    config, sample = trained()
    serving = ingest.Preprocessor(config.replace({"sample.transforms": [rarely]}))
    np.testing.assert_array_equal(serving.observation(raw[0])["state"], sample["state"])


def test_the_hook_and_steady_transforms_run_and_random_ones_do_not(trained, raw):
    steady = f"sample.hook={HERE}:flip_state", f"sample.transforms=[{HERE}:halve_state]"
    config, sample = trained(*steady)
    names = "shake", "flip_by_chance", "shake_by_position", "halve_state"
    steps = ", ".join(f"{HERE}:{name}" for name in names)
    serving = ingest.Preprocessor(ingest.parse_config(config, [f"sample.transforms=[{steps}]"]))
    observation, before = raw[0], pickle.dumps(raw[0])
    for _ in range(8):
        assert_as_trained(served := serving.observation(observation), sample, ["letters"])
    assert "target" not in served and pickle.dumps(observation) == before
    found = serving.actions(sample["actions"], {"state": observation["state"]})
    np.testing.assert_allclose(found, raw[1], atol=1e-4)


def test_validation_runs_steady_transforms(robot, raw):
    steps = f"sample.transforms=[{HERE}:shake, {HERE}:shake_by_position, {HERE}:halve_state]"
    streams = {"state": {"source": "observation.state"}, "actions": {"source": "action"}}
    entry = {"path": robot, "validation_episodes": [1]}
    plain = in_order(config_for(entry, streams), split="validation")
    found = in_order(config_for(entry, streams, steps), split="validation")
    np.testing.assert_equal(found, plain | {"state": plain["state"] / 2})


@pytest.mark.parametrize(
    ("override", "factor"),
    [
        (f"sample.hook={HERE}:scale_actions", 100),
        (f"sample.transforms=[{HERE}:halve_actions]", 0.5),
    ],
)
def test_a_hook_that_changes_the_actions_is_refused(trained, raw, override, factor):
    config, sample = trained(override)
    serving = ingest.Preprocessor(config)
    assert_as_trained(serving.observation(raw[0]), sample)
    with pytest.raises(ingest.ConfigError, match=r"changes 'actions'.*hooks_undone=True"):
        serving.actions(np.zeros((4, 8)), raw[0])
    found = serving.actions(sample["actions"] / factor, raw[0], hooks_undone=True)
    np.testing.assert_allclose(found, raw[1], atol=1e-4)


@pytest.mark.parametrize(
    ("hook", "words"),
    [
        ("leak_actions", "makes 'state' from 'actions'"),
        ("note_progress", "makes 'progress' from 'frame_index'"),
        ("flip_state", "makes 'letters' from 'task'"),
        ("flip_by_chance", "changes 'state' at random"),
        ("shake_by_position", "makes 'state' from 'position'"),
    ],
)
def test_a_hook_that_cannot_be_reproduced_is_refused(trained, raw, hook, words):
    config, _ = trained(f"sample.hook={HERE}:{hook}")
    with pytest.raises(ingest.ConfigError, match=words):
        ingest.Preprocessor(config).observation({key: raw[0][key] for key in ("top", "state")})


def test_a_faulty_observation_is_refused(trained, raw):
    config, _ = trained("sample.streams.wrist={optional: true, size: [8, 8]}")
    serving, top, state = ingest.Preprocessor(config), raw[0]["top"], raw[0]["state"]
    for observation, words in [
        ({"state": state}, "lacks the stream 'top'"),
        ({"tpo": top, "state": state}, "lacks the stream 'top'. Is that its 'tpo'"),
        ({TOP: top, "observation.state": state}, f"Pass {TOP} as 'top'"),
        ({"top": top, "state": state, "hand": top}, "optional stream 'wrist'. Is that its 'hand'"),
        ({"top": top[None], "state": state}, "'top' has the shape .* without a batch axis"),
        ({"top": top, "state": state[None]}, r"\[1, 2, 3\], but training had \[2, 3\]"),
        ({"top": top, "state": state[:, :2]}, r"\[2, 2\], but training had \[2, 3\]"),
        ({"top": top / 255, "state": state}, "observation's 'top': An image is torch.float64"),
        ({"top": top, "state": "up"}, "Pass numbers"),
    ]:
        with pytest.raises(ingest.ConfigError, match=words):
            serving.observation(observation)
    blind = ingest.Preprocessor(config, predicted=["actions", "top"])
    assert "top" not in blind.observation({"state": state})


@pytest.mark.parametrize("knows_from", ["statistics", "datasets"])
def test_absent_optional_streams_are_as_in_training(robot, raw, tmp_path, knows_from):
    episode = marked_episode(0, 6) | {"force": np.ones((6, 2), np.float32), "gear": np.arange(6)}
    ingest.write_dataset(rich := tmp_path / "rich", [episode], 30)
    depth = np.full((6, 8, 8), 900, np.uint16)
    with_images(rich, DEPTH, depth, "PNG", info={"is_depth_map": True})
    optional = {
        "depth": {"source": DEPTH, "size": [4, 4], "offsets": [-1, 0]},
        "force": {"pad_to": 5},
        "gear": {},
    }
    streams = STREAMS | {key: own | {"optional": True} for key, own in optional.items()}
    if knows_from == "datasets":
        streams = {key: own | {"normalize": None} for key, own in streams.items()}
    stats = f"sample.norm_stats={tmp_path / 'stats'}"
    config = config_for([robot, rich], streams, stats, decode_workers=0)
    ingest.stats(config)
    serving = ingest.Preprocessor(gone(config) if knows_from == "statistics" else config, "arm")
    keys = "depth", "depth_mask", "depth_is_pad", "force", "force_dim_mask", "gear", "gear_mask"
    assert_as_trained(serving.observation(raw[0]), ingest.dataset(config)[17], keys)


def test_an_absent_stream_that_nothing_describes():
    streams = {"depth": {"source": DEPTH, "size": [4, 4], "optional": True}}
    serving = ingest.Preprocessor(config_for("/gone/arm", streams))
    with pytest.raises(ingest.ConfigError, match="depth_mask=False"):
        serving.observation({})
    served = serving.observation({"depth": np.ones((9, 9, 1)), "depth_mask": False})
    np.testing.assert_array_equal(served["depth"], np.zeros((1, 4, 4), np.float32), strict=True)
    assert not served["depth_mask"]


def test_shapes_of_a_chunk(trained, raw):
    config, sample = trained()
    serving, chunk, (observation, stored) = ingest.Preprocessor(config), sample["actions"], raw
    for part in (np.s_[None], np.s_[2], np.s_[:2], np.s_[:, :3]):
        found = serving.actions(torch.from_numpy(chunk[part]), observation)
        np.testing.assert_allclose(found, stored[part], atol=1e-4, strict=True)
    for wrong in (chunk[:, :5], chunk.T, chunk[None, None]):
        with pytest.raises(ingest.ConfigError, match=r"have the shape .* training had \[4, 8\]"):
            serving.actions(wrong, observation)
    with pytest.raises(ingest.ConfigError, match="NaN"):
        serving.actions(chunk * np.nan, observation)
    with pytest.raises(ingest.ConfigError, match="observation's 'state' has the shape"):
        serving.actions(chunk, {"state": np.zeros((2, 4))})


def test_the_processed_observation_is_refused(trained, raw):
    config, sample = trained()
    serving = ingest.Preprocessor(config)
    inputs = serving.observation(raw[0])
    copied = {"state": torch.tensor(inputs["state"])}
    for user, given in ((serving, copied), (ingest.Preprocessor(config), inputs)):
        with pytest.raises(ingest.ConfigError, match="raw observation"):
            user.actions(sample["actions"], given)


def test_padded_statistics_do_not_widen_the_actions(robot, tmp_path):
    stats = {"actions": {"mean": [1, 2, 3] + [0] * 5, "std": [1] * 3 + [0] * 5}}
    (file := tmp_path / "openpi.json").write_text(json.dumps({"norm_stats": stats}))
    streams = {"actions": STREAMS["actions"] | {"delta": None}}
    config, chunk = config_for(robot, streams, f"sample.norm_stats={file}"), np.zeros((4, 8))
    assert ingest.Preprocessor(config).actions(chunk).tolist() == [[1, 2, 3]] * 4
    with pytest.raises(ingest.ConfigError, match="Pass its width"):
        ingest.Preprocessor(gone(config)).actions(chunk)
    assert ingest.Preprocessor(gone(config)).actions(chunk, width=3).tolist() == [[1, 2, 3]] * 4
