"""Unlike units are not pooled, like ones are, and `rescale` converts them."""

import re

import numpy as np
import pytest

import ingest
from tests.support import config_for, stacked

STATE = "observation.state"
BOTH = {STATE: {}, "action": {}}
TICK = 2 * np.pi / 4096


def arm(seed=0):
    """Six joints in radians, and a gripper in 0..1."""
    rng = np.random.default_rng(seed)
    joints = rng.normal([0, -1, 1.2, 0.3, -0.5, 0], [0.4, 0.3, 0.3, 0.2, 0.5, 0.1], (60, 6))
    return np.hstack([joints, rng.uniform(size=(60, 1))])


def write(tmp_path, *robots):
    for number, values in enumerate(robots):
        values = values.astype(np.float32) if values.dtype.kind == "f" else values
        episode = {STATE: values, "action": np.roll(values, -1, 0)}
        ingest.write_dataset(tmp_path / f"r{number}", [episode], 30)
    return [tmp_path / f"r{number}" for number in range(len(robots))]


def with_proposals(config, message):
    lines = re.findall(r"dataset 'r(\d)' the line `rescale: (.*)`", message)
    assert lines
    return ingest.parse_config(config, [f"mixture.datasets.{n}.rescale={v}" for n, v in lines])


def in_degrees_with(last, seed=0):
    return np.column_stack([arm(seed)[:, :6] * 57.3, last])


RARELY_SET, RAMP = np.arange(60) == 7, np.linspace(0, 1, 60)
JOINTS, POSITION = np.arange(7) < 6, np.arange(7) < 3
UNLIKE = {
    "ticks": [arm(), np.int16(arm(1) / TICK + 2048)],
    "degrees first": [arm() * 57.3, arm(1)],
    "one gripper unit": [arm() * np.where(JOINTS, 1, 100), arm(1) * np.where(JOINTS, 57.3, 100)],
    "millimetres": [arm(), arm(1) * np.where(POSITION, 1000, 1)],
    "gripper alone": [arm(), arm(1) * np.where(JOINTS, 1, 100)],
    "gripper alone beside degrees": [
        arm() * np.where(JOINTS, 57.3, 1),
        arm(1) * np.where(JOINTS, 57.3, 100),
    ],
    "rarely closed gripper": [in_degrees_with(RARELY_SET), in_degrees_with(RAMP * 100, 1)],
    "small steps": [arm() * np.where(JOINTS, 0.01, 1), arm(1)],
    "ticks that never move": [arm(), np.full((60, 7), 2048.0)],
    "narrower": [arm()[:, :4], arm(1) / TICK + 2048],
    "wider": [arm(), arm(1)[:, :4] / TICK + 2048],
    "odd one out": [arm() * 57.3, arm(1), arm(2) * 57.3],
    "three units": [arm(), arm(1) * 57.3, arm(2) / TICK + 2048, arm(3)],
}
LIKE = {
    "other places": [arm(), arm(1) + 2],
    "other places in degrees": [arm() * 5, arm(1) * 5 + 90],
    "smaller moves": [arm() * 0.15, arm(1)],
    "constant joint": [arm() * (np.arange(7) != 2), arm(1)],
    "locked joint": [arm() * 57.3, np.where(np.arange(7) == 5, 170, arm(1) * 57.3)],
    "idle arm": [np.hstack([arm(), arm(2) * 0.01]), np.hstack([arm(1), arm(3)])],
    "idle joint in degrees": [arm() * np.where(np.arange(7) == 3, 0.6, 57.3), arm(1) * 57.3],
    "rare flag beside 0..6": [in_degrees_with(RARELY_SET), in_degrees_with(RAMP * 6, 1)],
    "never moves": [arm() * 0, arm(1)],
}


@pytest.mark.parametrize("case", UNLIKE)
def test_unlike_units_are_refused_and_the_proposal_cures_them(tmp_path, case):
    streams = {STATE: {"pad_to": 8}, "action": {"pad_to": 8}}
    config = config_for(write(tmp_path, *UNLIKE[case]), streams)
    with pytest.raises(ingest.ConfigError, match=r"is \S+ to \S+ in 'r\d', but \S+ to") as refusal:
        ingest.pooled_statistics(config)
    cured = with_proposals(config, str(refusal.value))
    std = np.array(ingest.pooled_statistics(cured)["action"]["std"])
    samples = stacked(list(ingest.dataset(cured)))
    for number, stored in enumerate(UNLIKE[case]):
        actions = samples["action"][samples["dataset_index"] == number][:, : stored.shape[1]]
        assert (
            (np.ptp(actions, axis=0) > std[: actions.shape[1]] / 2) | (stored.std(0) == 0)
        ).all()
    meant = [f"sample.streams.{name}.allow_unlike_units=true" for name in streams]
    assert ingest.pooled_statistics(ingest.parse_config(config, meant)).keys() == streams.keys()


@pytest.mark.parametrize("case", LIKE)
def test_like_units_are_pooled(tmp_path, case):
    found = ingest.pooled_statistics(config_for(write(tmp_path, *LIKE[case]), BOTH))
    np.testing.assert_allclose(found[STATE]["mean"], np.vstack(LIKE[case]).mean(0), atol=1e-4)


@pytest.mark.parametrize(("high", "expected"), [(6, None), (20, None), (21, (0, 1, 6))])
def test_a_unit_range_conflicts_only_with_one_over_20_times_as_large(high, expected):
    robots = in_degrees_with(RARELY_SET), in_degrees_with(RAMP * high, 1)
    statistics = [
        {"mean": x.mean(0), "std": x.std(0), "min": x.min(0), "max": x.max(0)} for x in robots
    ]
    assert ingest.unlike_units(statistics) == expected
    assert ingest.unlike_units([{"mean": x.mean(0), "std": x.std(0)} for x in robots]) is None


def test_what_map_sample_makes_is_checked_too(tmp_path):
    config = config_for(write(tmp_path, *UNLIKE["ticks"]), BOTH)
    with pytest.raises(ingest.ConfigError, match=r"Dimension . of 'action'"):
        ingest.pooled_statistics(config, map_sample=lambda sample: {"x": sample["action"]})


def test_a_group_with_deltas_is_cured_and_served_in_the_robots_units(tmp_path, caplog):
    roots, ticks = write(tmp_path, *UNLIKE["ticks"]), UNLIKE["ticks"][1]
    action = {"horizon": 2, "delta": STATE}
    out = f"sample.norm_stats={tmp_path}/stats", "loader.decode_workers=0"
    assert len(ingest.stats(config_for(roots, BOTH, *out))["groups"]) == 2 and not caplog.text
    shared = [{"path": root, "group": "arms"} for root in roots]
    ingest.stats(config_for(shared, {STATE: {}, "action": action}, *out))
    assert "unlike units" in caplog.text
    config = config_for(shared, {STATE: {}, "action": action | {"normalize": "zscore"}}, *out)
    with pytest.raises(ingest.ConfigError, match="unlike units") as refusal:
        ingest.stats(config)
    cured = with_proposals(config, str(refusal.value))
    assert len(set(cured.mixture.datasets[1].rescale.values())) == 1
    with pytest.raises(ingest.ConfigError, match="with rescale: none"):
        ingest.dataset(cured)
    ingest.stats(cured)
    sample, serving = ingest.dataset(cured)[60], ingest.Preprocessor(cured, "r1")
    np.testing.assert_array_equal(serving.observation({STATE: ticks[0]})[STATE], sample[STATE])
    served = serving.actions(sample["action"], {STATE: ticks[0]}, stream="action")
    np.testing.assert_allclose(served, ticks[1:3], atol=0.01)


@pytest.mark.parametrize(
    ("rescale", "message"),
    [
        ({"action": {"scale": 0}}, "should not be 0"),
        ({"action": {"offset": float("nan")}}, "finite"),
        ({"action": {"scale": [1, 2]}}, "lists 2 numbers, but the stream is 7 wide"),
        ({"actoin": {"scale": 2}}, "rescale lists 'actoin', which is not a stream"),
    ],
)
def test_a_wrong_rescale_is_refused(tmp_path, rescale, message):
    (root,) = write(tmp_path, arm())
    with pytest.raises(ingest.ConfigError, match=message):
        ingest.dataset(config_for({"path": root, "rescale": rescale}, BOTH))
