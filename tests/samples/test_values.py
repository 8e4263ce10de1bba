import json

import numpy as np
import pytest
from PIL import Image

import ingest
from tests.support import NUMBERS, TOP, config_for, in_order

WHITE = np.full((30, 60, 3), 255, np.uint8)
STATS = {
    "state": {"mean": [1, 2, 0], "std": [2, 4, 1], "q01": [0, 0, -2], "q99": [8, 50, 2]},
    "actions": {"mean": [0, 1, 1], "std": [1e-7, 2, 1], "q01": [0, 0, -1], "q99": [0, 4, 3]},
}


@pytest.fixture
def stats_file(tmp_path):
    bounded = {k: s | {"min": s["q01"], "max": s["q99"]} for k, s in STATS.items()}
    (tmp_path / "given.json").write_text(json.dumps({"norm_stats": bounded}))
    return tmp_path / "given.json"


@pytest.mark.parametrize(
    ("fit", "rows"),
    [("pad_center", (5, 15)), ("pad_top_left", (10, 20)), ("stretch", (0, 20)), ("crop", (0, 20))],
)
def test_where_the_picture_lands(fit, rows):
    expected = np.zeros((3, 20, 20), np.uint8)
    expected[:, slice(*rows)] = 255
    np.testing.assert_array_equal(ingest.resize(WHITE, (20, 20), fit), expected)


def test_crop_keeps_the_middle():
    ramp = np.broadcast_to(np.arange(60, dtype=np.uint8), (3, 20, 60))
    assert ingest.resize(ramp, (20, 20), "crop")[0, 0].tolist() == list(range(20, 40))


def test_pad_center_is_within_one_level_of_pil():
    image = np.random.default_rng(0).integers(0, 255, (480, 640, 3), np.uint8)
    expected = np.asarray(Image.fromarray(image).resize((224, 168), Image.BILINEAR)).transpose(
        2, 0, 1
    )
    assert np.abs(ingest.resize(image, (224, 224))[:, 28:196].astype(int) - expected).max() <= 1


def test_depth_is_never_averaged():
    depth = np.float32([[[500, 3000] * 8] * 16])
    assert set(ingest.resize(depth, (5, 5)).ravel()) <= {500, 3000}


def test_values_go_through_the_published_order(marked, stats_file):
    raw = in_order(config_for(marked, NUMBERS))
    streams = {
        "state": {"source": "observation.state", "offsets": [-1, 0]},
        "actions": NUMBERS["actions"] | {"delta": "state", "normalize": "zscore", "pad_to": 5},
    }
    entry = {
        "path": marked,
        "transform": "tests.plugins:double_state",
        "delta_dims": {"actions": [1]},
    }
    overrides = [f"sample.norm_stats={stats_file}", "sample.hook=tests.plugins:note_width"]
    found = in_order(config_for(entry, streams, *overrides))
    expected = raw["actions"].copy()
    expected[..., 1] -= 2 * raw["state"][:, None, 1]
    # The first dimension is constant by its statistics, so it is not scaled up.
    expected = (expected - [0, 1, 1]) / [1, 2, 1] + 100
    np.testing.assert_allclose(found["actions"][..., :3], expected, atol=1e-4)
    assert not found["actions"][..., 3:].any()
    assert set(found["width"]) == {3}
    assert found["actions_dim_mask"][0].tolist() == [True] * 3 + [False] * 2


@pytest.mark.parametrize("method", ["zscore", "quantile", "minmax"])
def test_serving_matches_training_and_undoes_it(marked, stats_file, method):
    streams = {
        "top": {"source": TOP, "size": [24, 24]},
        "state": NUMBERS["state"] | {"normalize": method, "pad_to": 6},
        "actions": NUMBERS["actions"]
        | {"normalize": method, "pad_to": 6, "delta": "state", "delta_dims": [1, 2]},
    }
    config = config_for(marked, streams, f"sample.norm_stats={stats_file}")
    trained = {key: value[70] for key, value in in_order(config).items()}
    raw = {
        key: value[70] for key, value in in_order(config_for(marked, NUMBERS | {TOP: {}})).items()
    }
    serving = ingest.Preprocessor(
        ingest.parse_config(config, ["mixture.datasets.0.path=gone/marked"])
    )
    observation = {"top": raw[TOP].transpose(1, 2, 0), "state": raw["state"], "task": "go"}
    served = serving.observation(observation)
    assert served.pop("task") == "go"
    np.testing.assert_equal(
        served, {key: trained[key] for key in ("top", "state", "state_dim_mask")}
    )
    np.testing.assert_allclose(
        serving.actions(trained["actions"], observation), raw["actions"], atol=1e-4
    )
    x, s = raw["state"], {key: np.array(value) for key, value in STATS["state"].items()}
    by_range = 2 * (x - s["q01"]) / (s["q99"] - s["q01"] + 1e-6) - 1
    expected = (x - s["mean"]) / (s["std"] + 1e-6) if method == "zscore" else by_range
    np.testing.assert_allclose(served["state"][:3], expected, atol=1e-6)


def test_a_transform_may_change_a_padded_width_only(marked):
    entry = {"path": marked, "transform": "tests.plugins:widen_state"}
    found = in_order(config_for(entry, NUMBERS, "sample.streams.state.pad_to=6"))
    assert found["state_dim_mask"][0].sum() == 4
    np.testing.assert_array_equal(found["state"][:, 3], found["episode_index"])
    with pytest.raises(
        ingest.ConfigError, match=r"made 'state' float32 \[4\], but it is float32 \[3\]"
    ):
        in_order(config_for(entry, NUMBERS))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("mixture.datasets.0.transform=tests.plugins:nothing", "Cannot import"),
        ("mixture.datasets.0.transform=tests.plugins:forget_state", r"did not return \['state'\]"),
        ("sample.streams.state.normalize=zscore", "needs statistics"),
        (
            "sample.streams.actions={source: action, delta: state, delta_dims: [7]}",
            "reaches dimension 7",
        ),
    ],
)
def test_mistakes_are_named(marked, override, message):
    with pytest.raises(ingest.ConfigError, match=message):
        in_order(config_for(marked, NUMBERS, override))


def test_statistics_of_another_robot_are_refused(marked, stats_file):
    streams = {"state": {"source": {"key": "action", "indices": [0]}, "normalize": "zscore"}}
    with pytest.raises(ingest.ConfigError, match="3 wide, but the stream is 1 wide"):
        in_order(config_for(marked, streams, f"sample.norm_stats={stats_file}"))
