"""Numbers that must not reach a policy: the loader, `check` and `stats` agree on each."""

import numpy as np
import pyarrow as pa
import pytest

import ingest
from tests.number_support import HERE, assert_check_agrees, counted, robot, with_lines
from tests.support import config_for, data_file, edit_column, in_order, local_batches, with_images

STATE = {"source": "observation.state"}
CHUNK = {"source": "action", "horizon": 4}
DELTA = {"state": STATE, "actions": CHUNK | {"delta": "state"}}
SKIP = "mixture.on_error=skip"


def with_nan(tmp_path, key="action", row=6, value=np.nan, episodes=(1,)):
    made = [counted(number) for number in range(6)]
    for number in episodes:
        made[number][key][row, 1] = value
    return robot(tmp_path / "d", made)


def invert(values):
    with np.errstate(divide="ignore"):
        return values | {"actions": 1 / (values["actions"] - np.float32([-1, 106]))}


def fill(values):
    return {name: np.nan_to_num(array) for name, array in values.items()}


def refuse_106(values):
    if (values["actions"] == 106).any():
        raise ingest.DataError("the arm was off.")
    return values


def narrow(values):
    return {name: array[..., :1] for name, array in values.items() if name != "state"}


def to_radians(values):
    return {name: np.radians(array) for name, array in values.items()}


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e300])
@pytest.mark.parametrize("key", ["action", "observation.state"])
def test_a_value_that_is_not_finite_is_named_with_its_own_row(tmp_path, key, value):
    config = config_for(with_nan(tmp_path, key, value=value), DELTA, **HERE)
    with pytest.raises(ingest.DataError, match=rf"episode 1: .* in row 6, where '{key}' has"):
        in_order(config)
    assert_check_agrees(config, [1])


@pytest.mark.parametrize(
    ("entry", "streams", "is_refused"),
    [
        ({"where": "frame_index != 6"}, {"actions": {"source": "action"}}, False),
        ({"where": "frame_index != 6"}, {"actions": CHUNK}, True),
        ({"where": "frame_index not between 3 and 6"}, {"actions": CHUNK}, False),
        ({"drop_first": 7}, {"actions": CHUNK}, False),
        ({"drop_first": 7}, {"actions": {"source": "action", "offsets": [-1, 0]}}, True),
        ({}, {"actions": {"source": {"key": "action", "indices": [0]}}}, False),
        ({}, {"state": STATE}, False),
        ({"transform": f"{__name__}:fill"}, {"actions": CHUNK}, False),
    ],
)
def test_only_what_a_sample_sees_counts(tmp_path, entry, streams, is_refused):
    config = config_for({"path": with_nan(tmp_path)} | entry, streams, **HERE)
    assert_check_agrees(config, [1] if is_refused else [])


def test_a_stream_may_allow_them_but_not_for_its_deltas(tmp_path):
    root, state = with_nan(tmp_path, "observation.state"), STATE | {"allow_nonfinite": True}
    config = config_for(root, {"state": state, "actions": CHUNK}, **HERE)
    assert np.isnan(in_order(config)["state"]).sum() == 1
    assert_check_agrees(config, [])
    assert_check_agrees(config_for(root, DELTA | {"state": state}, **HERE), [1])
    first = DELTA["actions"] | {"delta_dims": [0]}
    assert_check_agrees(config_for(root, {"state": state, "actions": first}, **HERE), [])


@pytest.mark.parametrize(
    ("transform", "words"),
    [("invert", "in row 6, after the transform"), ("refuse_106", "at row 6, the arm was off")],
)
def test_what_a_transform_makes_or_raises(tmp_path, transform, words):
    entry = {"path": with_nan(tmp_path, episodes=()), "transform": f"{__name__}:{transform}"}
    config = config_for(entry, {"actions": CHUNK}, **HERE)
    with pytest.raises(ingest.DataError, match=f"episode 1: .*{words}"):
        in_order(config)
    assert_check_agrees(config, [1])


def test_check_reports_a_transform_that_cannot_work(tmp_path):
    entry = {"path": with_nan(tmp_path, episodes=()), "transform": f"{__name__}:narrow"}
    (verdict,) = ingest.check(config_for(entry, DELTA, **HERE)).datasets
    (fault,) = verdict.faults
    assert "did not return ['state']" in fault.message and not verdict.fixable


def test_an_episode_is_skipped_whole_however_blocks_are_cut(tmp_path):
    config = config_for(with_nan(tmp_path), DELTA, SKIP, passes=1, block_size=2, batch_size=2)
    with local_batches(config) as batches:
        episodes = np.concatenate([batch["episode_index"] for batch in batches])
    assert np.bincount(episodes).tolist() == [12, 0, 12, 12, 12, 12]


def test_a_depth_image_that_is_not_finite(tmp_path):
    root, frames = with_nan(tmp_path, episodes=()), np.ones((72, 4, 4), np.float32)
    frames[12, 1, 1] = np.nan
    with_images(root, "depth", frames, "TIFF")
    streams = {"depth": {"offsets": [1, 0]}}
    with pytest.raises(ingest.DataError, match=r"episode 1: 'depth' has pixels .* row 0\b"):
        in_order(config_for(root, streams))
    assert_check_agrees(config_for(root, streams, **HERE), [1])
    allowed = config_for(root, {"depth": {"allow_nonfinite": True}}, **HERE)
    assert np.isnan(in_order(allowed)["depth"]).sum() == 1 and ingest.check(allowed).usable


def test_prepare_refuses_skips_and_keeps_what_the_loader_does(tmp_path):
    made = [counted(number) | {"clock": TIMES} for number in range(6)]
    made[1]["action"][6] = np.nan
    streams = DELTA | {"clock": {"float_dtype": "float64"}}
    config = config_for(robot(tmp_path / "d", made), streams, **HERE)
    with pytest.raises(ingest.DataError, match="episode 1: 'actions' is NaN or infinite in row 6"):
        ingest.prepare(config, tmp_path / "refused")
    for number, setting in enumerate([SKIP, "sample.streams.actions.allow_nonfinite=true"]):
        own = ingest.parse_config(config, [setting])
        prepared = ingest.load_config(ingest.prepare(own, tmp_path / str(number))["config"])
        found, expected = in_order(prepared), in_order(own)
        for name in streams:
            np.testing.assert_array_equal(found[name], expected[name], strict=True)


def test_statistics_refuse_what_the_loader_refuses(tmp_path):
    angles = wrapped(181 + RISING * 3.0, -180, 360)
    for words, root, streams in [
        ("episode 1: .* in row 6", with_nan(tmp_path / "a"), DELTA),
        ("episode 1: .* wraps", following(tmp_path / "b", angles, angles), DELTA),
        ("would flatten", with_column(tmp_path / "c", TIMES), None),
    ]:
        with pytest.raises(ingest.DataError, match=words):
            ingest.stats(config_for(root, streams, **HERE), tmp_path / "stats")


def test_statistics_leave_out_what_the_loader_skips(tmp_path):
    config = config_for(with_nan(tmp_path), DELTA, SKIP, **HERE)
    (found,) = ingest.stats(config, tmp_path / "stats")["groups"].values()
    assert found["norm_stats"]["state"]["mean"] == pytest.approx(in_order(config)["state"].mean(0))


@pytest.mark.parametrize(
    ("row", "episodes", "fix"),
    [
        (0, range(6), {"drop_first": 1}),
        (11, range(6), {"drop_last": 4}),
        (6, (0, 2), {"frame_ranges": {e: [[0, 3], [7, 12]] for e in (0, 2)}}),
    ],
)
def test_check_keeps_the_sound_samples(tmp_path, row, episodes, fix):
    config = config_for(with_nan(tmp_path, row=row, episodes=episodes), DELTA, **HERE)
    assert assert_check_agrees(config, list(episodes)).datasets[0].fix == fix


@pytest.mark.parametrize(("key", "frames"), [("force", 72), ("action", 24)])
def test_check_gives_up_a_spare_feature_before_most_episodes(tmp_path, key, frames):
    made = [counted(number) | {"force": np.ones((12, 2))} for number in range(6)]
    for episode in made[2:]:
        episode[key][:] = np.nan
    config = config_for(robot(tmp_path / "d", made), **HERE)
    fixed = with_lines(config, assert_check_agrees(config, [2, 3, 4, 5]))
    assert len(in_order(fixed)["action"]) == frames


@pytest.mark.parametrize("key", ["action", "observation.state"])
def test_a_bad_rotation(tmp_path, key):
    pose = np.tile(np.float32([1, 2, 3, 0, 0, 0, 1]), (12, 1))
    made = [{"action": pose.copy(), "observation.state": pose.copy()} for _ in range(6)]
    made[2][key][7, 3:] = 0
    poses = "sample.streams.actions.poses=[{rotation: quaternion_xyzw}]"
    config = config_for(robot(tmp_path / "d", made), DELTA, poses, **HERE)
    with pytest.raises(ingest.DataError, match=r"episode 2: at row 7, .* no rotation"):
        in_order(config)
    assert_check_agrees(config, [2])


TIMES = 1763000000.25 + np.arange(12) / 30


def with_column(tmp_path, values):
    return robot(tmp_path / "d", [counted(n) | {"clock": values} for n in range(2)])


@pytest.mark.parametrize(
    ("values", "stream"),
    [
        (TIMES, {}),
        (TIMES * 1e9, {}),
        (np.full(12, TIMES[0]), {}),
        (TIMES - 1762000000, {"horizon": 2}),
        (np.append(0, TIMES[1:]), {}),
        (47.3769 + np.arange(12) * 1e-6, {}),
        (-122.4194 - np.arange(12) * 2e-6, {"horizon": 2}),
        (TIMES, {"delta": "first"}),
        ((TIMES * 1e3).astype(np.int64), {"source": ["clock", "action"]}),
        ((TIMES * 1e3).astype(np.int64), {"delta": "first"}),
        (2**30 + 1 + np.arange(12, dtype=np.int32), {"delta": "first"}),
    ],
)
def test_values_that_float32_flattens(tmp_path, values, stream):
    first = {"source": {"key": "action", "indices": [0]}}
    config = config_for(with_column(tmp_path, values), {"clock": stream, "first": first}, **HERE)
    with pytest.raises(ingest.DataError, match=r"'clock' is -?\d.*clock.float_dtype: float64"):
        in_order(config)
    found = in_order(with_lines(config, ingest.check(config)))["clock"]
    np.testing.assert_array_equal(found.reshape(24, -1)[:12, 0], values)


def test_coordinates_on_the_earth_are_not_rounded_to_a_metre(tmp_path):
    place = np.c_[47.3769 + np.arange(12) * 1e-4, np.full(12, 8.5417)]
    made = [counted(0) | {"place": place}]
    config = config_for(robot(tmp_path / "d", made, {"place": ["lat", "lon"]}), **HERE)
    with pytest.raises(ingest.DataError, match=r"'place' is 47.3769 .*float_dtype: float64"):
        in_order(config)
    found = in_order(with_lines(config, ingest.check(config)))["place"]
    np.testing.assert_array_equal(found, place, strict=True)


def test_float32_may_be_asked_for(tmp_path):
    asked = {"float_dtype": "float32", "allow_nonfinite": True}
    streams = dict.fromkeys(["clock", "index"], asked)
    found = in_order(config_for(with_column(tmp_path, TIMES), streams))
    assert found["clock"].dtype == np.float32 and found["index"].dtype == np.int64


@pytest.mark.parametrize(
    "values",
    [
        1.2345678901 + np.arange(12) * 1e-11,
        179.99 + np.arange(12) * 1e-7,
        180000.3 + np.arange(12) * 1e-5,
        1e6 + np.arange(12.0),
        90 + 0.1 ** np.arange(1.0, 13),
        1.2 + np.arange(12) * 5e-8,
        np.random.default_rng(0).normal(size=12) * 1e12,
    ],
)
def test_float64_that_is_only_rounded_stays_float32(tmp_path, values):
    found = in_order(config_for(with_column(tmp_path, values)))["clock"]
    np.testing.assert_array_equal(found[:12], values.astype(np.float32), strict=True)


def test_an_integer_that_int64_cannot_hold(tmp_path):
    root = with_column(tmp_path, np.arange(12))
    large = pa.array([2**63 + 5 if row == 15 else row for row in range(24)], pa.uint64())
    edit_column(data_file(root), "clock", lambda _: large)
    with pytest.raises(ingest.DataError, match=f"episode 1: .*'clock' is {2**63 + 5} in row 3"):
        in_order(config_for(root))
    assert_check_agrees(config_for(root, **HERE), [1])


def following(tmp_path, state, action, names=None):
    def episode(state, action):
        still = np.zeros(len(state))
        return {"observation.state": np.c_[still, state], "action": np.c_[still, action]}

    calm = np.linspace(0, 1, 12)
    return robot(tmp_path / "d", [episode(calm, calm), episode(state, action)], names)


def wrapped(angles, low, turn):
    return (angles - low) % turn + low


RISING = np.arange(-6, 6)


@pytest.mark.parametrize("window", [{"horizon": None}, {}, {"horizon": None, "offsets": [5]}])
@pytest.mark.parametrize(
    ("angles", "low", "turn"),
    [
        (np.pi + 0.01 + RISING * 0.02, -np.pi, 2 * np.pi),
        (np.pi + 0.1 - RISING * 0.4, -np.pi, 2 * np.pi),
        (0.01 + RISING * 0.02, 0, 2 * np.pi),
        (np.pi + 0.01 * (-1) ** np.arange(12), -np.pi, 2 * np.pi),
        (181 + RISING * 3.0, -180, 360),
        (1 + RISING * 3.0, 0, 360),
        (100.5 + RISING * 1.5, -100, 200),
        (3 + RISING * 20.0, 0, 4096),
        (2**15 + 9 - RISING * 300.0, -(2**15), 2**16),
    ],
)
def test_a_delta_of_an_angle_that_wraps(tmp_path, angles, low, turn, window):
    angles = wrapped(angles, low, turn)
    root = following(tmp_path, angles[:-1], angles[1:])
    config = config_for(root, DELTA | {"actions": DELTA["actions"] | window}, **HERE)
    with pytest.raises(ingest.DataError, match=r"episode 1: dimension 1 .* wraps .*\.poses"):
        in_order(config)
    assert assert_check_agrees(config, [1]).datasets[0].fix == {"delta_dims": {"actions": [0]}}
    meant = in_order(ingest.parse_config(config, ["sample.streams.actions.allow_delta_jumps=true"]))
    assert np.abs(meant["actions"]).max() > turn / 2


def test_a_wrap_counts_only_within_a_sample_and_after_the_transform(tmp_path):
    angles = wrapped(181 + RISING * 3.0, -180, 360)
    root = following(tmp_path, angles, angles)
    single = DELTA | {"actions": {"source": "action", "delta": "state"}}
    assert_check_agrees(config_for(root, single, **HERE), [])
    assert_check_agrees(config_for({"path": root, "drop_first": 6}, DELTA, **HERE), [])
    config = config_for({"path": root, "transform": f"{__name__}:to_radians"}, DELTA, **HERE)
    assert "in radians" in assert_check_agrees(config, [1]).datasets[0].faults[0].message


def test_a_command_and_a_state_on_either_side_of_the_wrap(tmp_path):
    root = following(tmp_path, np.full(12, 3.13), np.full(12, -3.14))
    assert_check_agrees(config_for(root, DELTA, **HERE), [1])


TURNING = RISING[:, None] * 0.02 + 0.01
AXIS = np.float32([0.6, -0.8, 0])
ROTATIONS = {
    "a rotation vector": wrapped(np.pi + TURNING, -np.pi, 2 * np.pi) * AXIS,
    "a quaternion": np.c_[np.cos(TURNING) * AXIS, np.sin(TURNING)] * np.sign(TURNING),
}


@pytest.mark.parametrize("form", ROTATIONS)
def test_a_delta_of_a_rotation_that_changes_its_sign(tmp_path, form):
    pose = np.c_[np.full((12, 3), 0.03), ROTATIONS[form]]
    made = [dict.fromkeys(["action", "observation.state"], own) for own in (pose[:6], pose)]
    config = config_for(robot(tmp_path / "d", made), DELTA, **HERE)
    with pytest.raises(ingest.DataError, match=rf"episode 1: .* sign like {form}.*\.poses"):
        in_order(config)
    assert assert_check_agrees(config, [1]).datasets[0].fix == {
        "delta_dims": {"actions": [0, 1, 2]}
    }
    assert_check_agrees(ingest.parse_config(config, ["mixture.datasets.0.drop_first=6"]), [])
    rotation = "quaternion_xyzw" if "quaternion" in form else "axis_angle"
    posed = f"sample.streams.actions.poses=[{{rotation: {rotation}, output: axis_angle}}]"
    assert np.abs(in_order(ingest.parse_config(config, [posed]))["actions"]).max() < 0.13


def test_a_gripper_of_either_sign_and_noise_are_no_rotation(tmp_path):
    still = np.c_[np.full((12, 3), 0.022), np.sign(RISING + 0.5)]
    noise = np.random.default_rng(0).uniform(-np.pi, np.pi, (40000, 4))
    made = [dict.fromkeys(["action", "observation.state"], own) for own in (still, noise)]
    assert ingest.check(config_for(robot(tmp_path / "d", made), DELTA, **HERE)).usable


SWITCH = np.repeat([0.0, 1.0, 0.0], 4)
NOISE = np.random.default_rng(0).uniform(-np.pi, np.pi, (2, 200))


@pytest.mark.parametrize(
    ("state", "action"),
    [
        (np.arange(12) * 6.28, np.arange(1, 13) * 6.28),
        (np.arange(12) * 360.0, np.arange(1, 13) * 360.0),
        (np.linspace(-3.1, 3.1, 12), np.full(12, 3.1)),
        (np.linspace(-179, 179, 12), np.full(12, 179.0)),
        (np.linspace(0, 4095, 12), np.linspace(360, 4455, 12)),
        *((np.roll(SWITCH, 1) * top, SWITCH * top) for top in (1, 6.28, 100, 255, 360, 4095)),
        (np.roll(SWITCH, 1) * 200 - 100, SWITCH * 200 - 100),
        (np.r_[np.zeros(4), np.linspace(0, 359, 8)] + 1, np.repeat([1.0, 360.0], [4, 8])),
        NOISE,
    ],
)
def test_what_merely_moves_far_is_no_angle(tmp_path, state, action):
    config = config_for(following(tmp_path, state, action), DELTA, **HERE)
    found = in_order(config)["actions"][12:, 0, 1]
    np.testing.assert_array_equal(found, np.float32(action) - np.float32(state))
    assert_check_agrees(config, [])
