"""Statistics count each frame as often as training delivers it, and only what is data."""

import json

import numpy as np
import pytest

import ingest
from tests.support import TOP, config_for, data_file, edit_column, in_order, with_entry

HERE = "tests.jobs.test_stats_shares"
STATE = {"state": {"normalize": "zscore"}}
CHUNKS = {"state": {}, "action": {"horizon": 4}}


def write(root, lengths, level=0.0, width=2, cameras=False):
    """Writes noise around `level`, and returns the path with all its rows."""
    rng = np.random.default_rng(len(lengths) + width)
    rows = [rng.normal(level, 1, (n, width)).astype(np.float32) for n in lengths]
    episodes = [{"state": values, "action": values + 1} for values in rows]
    for episode in episodes if cameras else ():
        episode[TOP] = np.full((len(episode["state"]), 32, 32, 3), 200, np.uint8)
    ingest.write_dataset(root, episodes, 30)
    return root, np.concatenate(rows).astype(np.float64)


def written(tmp_path, datasets, streams=STATE, *overrides, **loader):
    file = f"sample.norm_stats={tmp_path / 'all.json'}"
    config = config_for(datasets, streams, file, *overrides, decode_workers=0, **loader)
    return config, ingest.stats(config)["groups"]["all"]["norm_stats"]


def assert_describes(found, values, weights=None):
    mean = np.average(values, 0, weights)
    std = np.average((values - mean) ** 2, 0, weights) ** 0.5
    for key, value in {
        "mean": mean,
        "std": std,
        "min": values.min(0),
        "max": values.max(0),
    }.items():
        np.testing.assert_allclose(found[key], value, rtol=1e-5, atol=1e-6, err_msg=key)
    method = {"method": "inverted_cdf", "weights": weights} if weights is not None else {}
    quantiles = np.quantile(values, [0.01, 0.99], axis=0, **method)
    np.testing.assert_allclose([found["q01"], found["q99"]], quantiles, rtol=1e-5, atol=1e-6)


@pytest.fixture(params=["stats", "pooled_statistics"])
def measure(request, tmp_path):
    def run(datasets, streams=STATE, *overrides, **loader):
        if request.param == "stats":
            return written(tmp_path, datasets, streams, *overrides, **loader)[1]
        return ingest.pooled_statistics(config_for(datasets, streams, *overrides, **loader))

    return run


def test_datasets_count_by_share_and_frames_by_weight(measure, tmp_path):
    (big, many), (small, few) = write(tmp_path / "a", [99] * 7), write(tmp_path / "b", [13], 10)
    unused, _ = write(tmp_path / "c", [20], -500)
    datasets = [
        {"path": big, "weight": 1},
        {"path": small, "weight": 2, "frame_weight": "1 + frame_index"},
        {"path": unused, "weight": 0},
    ]
    both, ramp = np.vstack([many, few]), np.arange(1, 14)
    weights = np.append(np.full(693, 1 / 693), 2 * ramp / ramp.sum())
    assert_describes(measure(datasets)["state"], both, weights)
    assert_describes(measure(datasets, passes=1)["state"], both)


def test_skipped_episodes_lower_a_datasets_share(measure, tmp_path):
    (one, first), (two, second) = write(tmp_path / "a", [31] * 2), write(tmp_path / "b", [47], 10)
    edit_column(data_file(one), "state", with_entry(40, [np.nan, 0]))
    datasets = [{"path": one, "weight": 1}, {"path": two, "weight": 1}]
    with pytest.raises(ingest.DataError, match=r"episode 1: 'state' is NaN .* row 9"):
        measure(datasets)
    found = measure(datasets, STATE, "mixture.on_error=skip")["state"]
    weights = np.append(np.full(31, 1 / 62), np.full(47, 1 / 47))
    assert_describes(found, np.vstack([first[:31], second]), weights)


def test_allowed_nans_do_not_count(measure, tmp_path):
    root, rows = write(tmp_path / "a", [30])
    edit_column(data_file(root), "state", lambda values: [[np.nan, np.nan], *values[1:]])
    assert_describes(measure(root, {"state": {"allow_nonfinite": True}})["state"], rows[1:])


@pytest.mark.parametrize("weight", [1, 0])
def test_padding_is_not_data(measure, tmp_path, weight):
    (one, narrow), (two, wide) = write(tmp_path / "a", [40]), write(tmp_path / "b", [40], 50, 3)
    datasets = [{"path": one, "weight": 1}, {"path": two, "weight": weight}]
    found = measure(datasets, {"state": {"pad_to": 5}})["state"]
    del found["count"]
    shared = np.vstack([narrow, wide[:, :2]]) if weight else narrow
    assert_describes({key: values[:2] for key, values in found.items()}, shared)
    assert_describes({key: values[2:] for key, values in found.items()}, wide[:, 2:])


def test_unlike_widths_share_a_file_in_training_and_serving(tmp_path):
    (one, _), (two, _) = write(tmp_path / "a", [40]), write(tmp_path / "b", [40], 50, 3)
    streams = {"actions": {"source": "action", "normalize": "zscore", "pad_to": 5}}
    config, _ = written(tmp_path, [one, two], streams)
    found = in_order(config)["actions"]
    assert not found[:40, 2:].any() and not found[:, 3:].any()
    for real in (found[:, :2], found[40:, 2]):
        np.testing.assert_allclose([real.mean(0), real.std(0) - 1], 0, atol=1e-4)
    assert [len(ingest.Preprocessor(config, name).actions(found[0])) for name in "ab"] == [2, 3]


def test_other_shares_are_a_warning(tmp_path, caplog):
    paths = [write(tmp_path / name, [20 * n])[0] for n, name in enumerate("ab", 1)]
    config, _ = written(tmp_path, [{"path": path, "weight": 1} for path in paths])
    for weights, warnings in (((3, 3), 0), ((1, 3), 1)):
        changed = [f"mixture.datasets.{n}.weight={weight}" for n, weight in enumerate(weights)]
        ingest.dataset(ingest.parse_config(config, changed))
        assert caplog.text.count("had other shares") == warnings


def scale(sample, rng=None):
    return sample | {"action": sample["action"] * 100}


def shake(values, rng):
    return values | {"action": values["action"] + np.float32(rng.normal(0, 9))[:, None, None]}


def scale_and_dim(sample):
    return scale(sample) | {TOP: sample[TOP] // 2}


def scale_by_brightness(sample):
    return sample | {"action": sample["action"] * np.float32(sample[TOP].mean() / 2)}


def subtract_state(sample):
    return sample | {"action": sample["action"] - sample["state"][..., None, :]}


def jitter(sample):
    return sample | {
        "action": sample["action"] + np.float32(np.random.default_rng().normal(0, 0.1))
    }


@pytest.mark.parametrize(
    ("override", "decodes_all"),
    [
        (f"sample.hook={HERE}:scale", False),
        (f"sample.hook={HERE}:scale_and_dim", False),
        (f"sample.hook={HERE}:scale_by_brightness", True),
        (f"sample.transforms=[{HERE}:shake, {HERE}:scale]", False),
    ],
)
def test_the_last_steps_count_for_a_trainer(tmp_path, monkeypatch, override, decodes_all):
    from ingest.samples.cameras.decoding import CameraDecoder

    root, rows = write(tmp_path / "a", [40, 30], cameras=True)
    decoded, draw = [], CameraDecoder.draw

    def counting(self, found, *others):
        decoded.extend(found.outputs)
        draw(self, found, *others)

    monkeypatch.setattr(CameraDecoder, "draw", counting)
    found = ingest.pooled_statistics(config_for(root, CHUNKS | {TOP: {}}, override))
    assert (len(decoded) >= 70) == decodes_all
    assert_describes(found["action"], 100 * (rows + 1))
    assert_describes(found["state"], rows)


@pytest.mark.parametrize(
    "override",
    [
        "sample.streams.action.delta=state",
        f"sample.hook={HERE}:subtract_state",
        f"mixture.datasets.0.transform={HERE}:subtract_state",
    ],
)
def test_a_relative_stream_counts_over_whole_windows(tmp_path, override):
    config = config_for(write(tmp_path / "a", [40, 30])[0], CHUNKS, override)
    delivered = in_order(config)["action"].reshape(-1, 2).astype(np.float64)
    assert_describes(ingest.pooled_statistics(config)["action"], delivered)


def test_a_random_hook_has_quantiles(tmp_path):
    root, rows = write(tmp_path / "a", [300])
    found = ingest.pooled_statistics(config_for(root, CHUNKS, f"sample.hook={HERE}:jitter"))
    np.testing.assert_allclose(found["action"]["q99"], np.quantile(rows + 1, 0.99, 0), atol=0.8)


@pytest.mark.parametrize("rule", [{"drop_last": 3}, {"where": "frame_index < 17"}])
def test_extremes_cover_the_frames_that_only_windows_reach(tmp_path, rule):
    ramp = np.arange(20, dtype=np.float32)[:, None]
    ingest.write_dataset(tmp_path / "a", [{"state": ramp, "action": ramp}], 30)
    found = ingest.pooled_statistics(config_for({"path": tmp_path / "a"} | rule, CHUNKS))
    assert (found["action"]["max"], found["action"]["mean"], found["state"]["max"]) == (
        [19],
        [8],
        [16],
    )


def test_a_sample_keeps_the_shares_and_locks_onto_no_period(tmp_path):
    """The gripper closes in the last tenth of each episode, and all episodes are equally long."""
    gripper = np.float32(np.arange(100) >= 90)[:, None]
    ingest.write_dataset(tmp_path / "a", [{"state": gripper}] * 64, 30)
    ingest.write_dataset(tmp_path / "b", [{"state": np.full((10, 1), -1, np.float32)}], 30)
    datasets = [{"path": tmp_path / "a", "weight": 3}, {"path": tmp_path / "b", "weight": 1}]
    config = config_for(datasets, {"state": {}})
    found, again = (ingest.pooled_statistics(config, max_frames=1024)["state"] for _ in range(2))
    assert json.dumps(found) == json.dumps(again) and 700 < found["count"] <= 1024
    assert found["max"] == [1] and found["mean"] == pytest.approx([0.075 - 0.25], abs=0.025)
