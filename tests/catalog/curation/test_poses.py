import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import ingest
from tests.catalog.curation.support import config_with
from tests.support import in_order

FORMS = {
    "quaternion_xyzw": lambda r: r.as_quat(canonical=True),
    "quaternion_wxyz": lambda r: r.as_quat(canonical=True, scalar_first=True),
    "euler_xyz": lambda r: r.as_euler("xyz"),
    "euler_ZYZ_degrees": lambda r: r.as_euler("ZYZ", degrees=True),
    "axis_angle": lambda r: r.as_rotvec(),
    "rot6d_rows": lambda r: r.as_matrix()[:, :2].reshape(-1, 6),
    "rot6d_columns": lambda r: np.hstack([r.as_matrix()[:, :, 0], r.as_matrix()[:, :, 1]]),
}


def motions(seed, count=12):
    """Rigid motions as 4×4 matrices."""
    matrices = np.tile(np.eye(4), (count, 1, 1))
    matrices[:, :3, :3] = Rotation.random(count, seed).as_matrix()
    matrices[:, :3, 3] = np.random.default_rng(seed).normal(size=(count, 3))
    return matrices


def numbers(matrices, form):
    """Position, rotation, and a gripper that is half open."""
    rotation = FORMS[form](Rotation.from_matrix(matrices[:, :3, :3]))
    gripper = np.full((len(matrices), 1), 0.5)
    return np.hstack([matrices[:, :3, 3], rotation, gripper]).astype(np.float32)


def posed(root, stored, pose, **actions):
    episode = {"state": numbers(motions(0), stored), "action": numbers(motions(1), stored)}
    ingest.write_dataset(root, [episode], 30)
    stream = {"source": "action", "horizon": 3, "delta": "state", "poses": [pose]} | actions
    return config_with(root, {"state": {}, "actions": stream})


@pytest.mark.filterwarnings("ignore:Gimbal lock")  # The config is first tried on no rotation.
@pytest.mark.parametrize("stored", FORMS)
@pytest.mark.parametrize("output", FORMS)
def test_actions_become_rigid_motions_and_back(tmp_path, stored, output):
    config = posed(tmp_path, stored, {"rotation": stored, "output": output})
    sample = ingest.dataset(config)[4]
    expected = numbers(np.linalg.inv(motions(0)[4]) @ motions(1)[4:7], output)
    np.testing.assert_allclose(sample["actions"], expected, atol=1e-3, rtol=1e-5)
    assert ingest.describe(config)["shapes"]["actions"] == expected.shape
    back = ingest.Preprocessor(config).actions(sample["actions"], {"state": sample["state"]})
    np.testing.assert_allclose(back, numbers(motions(1)[4:7], stored), atol=1e-3, rtol=1e-5)


def test_statistics_measure_relative_poses_and_serving_undoes_all(tmp_path):
    pose = {"rotation": "quaternion_wxyz", "output": "rot6d_rows"}
    config = posed(tmp_path / "a", "quaternion_wxyz", pose, normalize="zscore", pad_to=16)
    config = ingest.parse_config(config, [f"sample.norm_stats={tmp_path / 'stats'}"])
    ingest.stats(config)
    found = in_order(config)
    np.testing.assert_allclose(found["actions"][..., :9].std(axis=(0, 1)), 1, atol=1e-3)
    assert found["actions_dim_mask"][0].sum() == 10
    back = ingest.Preprocessor(config).actions(found["actions"][0], {"state": found["state"][0]})
    np.testing.assert_allclose(back, numbers(motions(1)[:3], "quaternion_wxyz"), atol=1e-4)
    other = ingest.parse_config(config, ["sample.streams.actions.poses.0.output=rot6d_columns"])
    with pytest.raises(ingest.ConfigError, match=r"poses.*ingest stats"):
        in_order(other)


@pytest.mark.parametrize(
    ("pose", "words"),
    [
        ({"rotation": "quaternion"}, "quaternion_xyzw, quaternion_wxyz"),
        ({"rotation": "euler_xxy"}, "three axes"),
        ({"rotation": "rot6d_rows"}, "takes the dimensions 0 to 8"),
        ({"rotation": "quaternion_xyzw"}, "which is no rotation as quaternion_xyzw"),
    ],
)
def test_a_pose_that_does_not_fit_is_refused(tmp_path, pose, words):
    with pytest.raises(ingest.IngestError, match=words):
        in_order(posed(tmp_path, "euler_xyz", pose))


def two_arms(root, state_poses, action_poses, **actions):
    """The state has seven joints before its two poses. Each action stays where its arm is."""
    arms = np.hstack([numbers(motions(seed), "euler_xyz") for seed in (0, 1)])
    state = np.hstack([np.full((12, 7), 0.3, np.float32), arms])
    ingest.write_dataset(root, [{"state": state, "action": arms}], 30)
    state_poses, action_poses = (
        [{"rotation": "euler_xyz"} | pose for pose in poses]
        for poses in (state_poses, action_poses)
    )
    stream = {"source": "action", "delta": "state", "poses": action_poses} | actions
    return config_with(root, {"state": {"poses": state_poses}, "actions": stream}), state, arms


@pytest.mark.parametrize("second", [{"start": 7}, {"start": 7, "reference_start": 14}])
def test_poses_pair_with_those_of_the_reference(tmp_path, second):
    config, state, arms = two_arms(tmp_path, [{"start": 7}, {"start": 14}], [{"start": 0}, second])
    still = ([0] * 6 + [0.5]) * 2
    np.testing.assert_allclose(in_order(config)["actions"], [still] * 12, atol=1e-5)
    back = ingest.Preprocessor(config).actions(still, {"state": state[3]})
    np.testing.assert_allclose(back, arms[3], atol=1e-5)


@pytest.mark.parametrize(
    ("poses", "settings", "words"),
    [
        ([{"start": 0}], {}, "Give each a reference_start"),
        ([{"start": 0, "reference_start": 0}], {}, r"poses start at \[7, 14\]"),
        ([{"start": 0, "reference_start": 7}], {"delta_dims": [8]}, "part of a pose of 'state'"),
    ],
)
def test_a_pose_with_no_clear_reference_is_refused(tmp_path, poses, settings, words):
    config, _, _ = two_arms(tmp_path, [{"start": 7}, {"start": 14}], poses, **settings)
    with pytest.raises(ingest.ConfigError, match=words):
        in_order(config)


def test_statistics_of_wrongly_paired_poses_are_refused(tmp_path):
    """A file records where each reference started, which once was where the pose itself does."""
    config, _, _ = two_arms(tmp_path / "a", [{"start": 7}], [{"start": 0}], normalize="zscore")
    config = ingest.parse_config(config, [f"sample.norm_stats={tmp_path / 'stats.json'}"])
    ingest.stats(ingest.parse_config(config, ["sample.streams.state.poses=[]"]))
    with pytest.raises(ingest.ConfigError, match=r"poses.*ingest stats"):
        in_order(config)
