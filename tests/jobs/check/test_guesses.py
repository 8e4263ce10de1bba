"""The guesses by name are those that an engineer makes of public datasets' features."""

import shutil

import numpy as np
import pytest

import ingest
from ingest.catalog.bindings import Binding, Part
from ingest.catalog.dimension_names import declared_names
from ingest.datasets.features import parse_feature
from ingest.jobs.check.guesses.cameras import match_cameras, ranked_cameras
from ingest.jobs.check.guesses.vectors import rank_vectors
from tests.jobs.support import config_for
from tests.support import TOP

# Each column is key:width or key:names. Then come the expected state and action.
ROBOTS = {
    "aloha": (
        "observation.effort:14 observation.velocity:14 observation.state:14 action:14 next.done:1",
        "observation.state",
        "action",
    ),
    "aloha in HDF5": (
        "observations/qvel:14 observations/effort:14 observations/qpos:14 action:14 base_action:2",
        "observations/qpos",
        "action",
    ),
    "robotwin": (
        "observation/state:14 joint_action/vector:14 joint_action/left_arm:6 "
        "joint_action/left_gripper:1 joint_action/right_arm:6 joint_action/right_gripper:1",
        "observation/state",
        "joint_action/vector",
    ),
    "droid": (
        "observation.state.gripper_position:1 observation.state.joint_position:7 "
        "observation.state:8 action.gripper_position:1 action.joint_position:7 action:8",
        "observation.state",
        "action",
    ),
    "droid in RLDS": (
        "observation/cartesian_position:6 observation/gripper_position:1 "
        "observation/joint_position:7 action_dict/gripper_velocity:1 "
        "action_dict/cartesian_position:6 action_dict/joint_velocity:7 "
        "action_dict/gripper_position:1 action_dict/joint_position:7 is_first:1 discount:1",
        "observation/joint_position observation/gripper_position",
        "action_dict/joint_position action_dict/gripper_position",
    ),
    "libero": (
        "state:8 observation.states.joint_state:7 observation.states.gripper_state:2 actions:7",
        "state",
        "actions",
    ),
    "rt-1": (
        "observation/base_pose_tool_reached:7 observation/gripper_closed:1 "
        "action/terminate_episode:3 action/rotation_delta:3 action/world_vector:3 "
        "action/gripper_closedness_action:1 action/base_displacement_vector:2",
        "observation/base_pose_tool_reached observation/gripper_closed",
        "action/world_vector action/rotation_delta action/gripper_closedness_action",
    ),
    "agibot": (
        "observation.states.effector.position:2 observation.states.head.position:2 "
        "observation.states.joint.current_value:14 observation.states.joint.position:14 "
        "observation.states.robot.position:3 actions.effector.position:2 actions.end.position:6 "
        "actions.joint.position:14 actions.robot.velocity:2 actions.waist.position:2",
        "observation.states.joint.position observation.states.effector.position",
        "actions.joint.position actions.effector.position",
    ),
    "robocoin": (
        "observation.state:left_joint,left_gripper_open action:left_joint,left_gripper_open "
        "eef_sim_pose_state:12 eef_sim_pose_action:12 gripper_open_scale_action:2 "
        "subtask_annotation:5",
        "observation.state",
        "action",
    ),
    "robomimic": (
        "obs/object:10 obs/robot0_eef_quat:4 obs/robot0_joint_pos_cos:7 obs/robot0_joint_pos:7 "
        "obs/robot0_gripper_qvel:2 obs/robot0_gripper_qpos:2 next_obs/robot0_joint_pos:7 actions:7",
        "obs/robot0_joint_pos obs/robot0_gripper_qpos",
        "actions",
    ),
    "a humanoid in parts": (
        "state.right_arm:7 state.left_arm:7 state.left_hand:6 state.right_hand:6 state.waist:3 "
        "action.left_arm:7 action.left_hand:6 action.right_arm:7 action.right_hand:6 "
        "annotation.human.action.task_description:1",
        "state.left_arm state.right_arm state.left_hand state.right_hand",
        "action.left_arm action.right_arm action.left_hand action.right_hand",
    ),
    "poses in two frames": (
        "state.eef_rotation:3 state.joints:7 state.gripper:1 action.delta_eef_position:3 "
        "action.eef_rotation_cam:3 action.eef_position_cam:3 action.eef_quat_world:4 "
        "action.eef_position:3 action.eef_rotation:3 action.eef_quat:4 action.gripper_close:1",
        "state.joints state.gripper",
        "action.eef_position action.eef_rotation action.gripper_close",
    ),
    "a gripper beside the whole": (
        "observation.state:6 observation.gripper:1 action:6 action.gripper:1",
        "observation.state observation.gripper",
        "action action.gripper",
    ),
    "a column for each number": (
        "state.joint_1:1 state.joint_2:1 state.gripper:1 action.x:1 action.y:1 action.yaw:1",
        "state.joint_1 state.joint_2 state.gripper",
        "action.x action.y action.yaw",
    ),
    "nothing of a robot": ("next.reward:1 observation.environment_state:16 force:6", "", ""),
}


def columns(text):
    found = {}
    for key, _, size in (column.partition(":") for column in text.split()):
        names = None if size.isdigit() else size.split(",")
        shape = [len(names) if names else int(size)]
        feature = parse_feature(key, {"dtype": "float32", "shape": shape, "names": names})
        parts = (Part(feature, None),)
        found[key] = Binding(parts, feature.shape, "float32", None, (), declared_names(feature))
    return found


@pytest.mark.parametrize("robot", ROBOTS)
def test_the_state_and_the_action(robot):
    stored, *expected = ROBOTS[robot]
    found = [next(iter(rank_vectors(role, columns(stored))), []) for role in ("state", "action")]
    assert found == [keys.split() for keys in expected]


@pytest.mark.parametrize(
    ("keys", "scene", "wrist"),
    [
        ("cam_low cam_right_wrist cam_high cam_left_wrist", "cam_high", "cam_left_wrist"),
        ("wrist_left exterior_1_left exterior_2_left", "exterior_1_left", "wrist_left"),
        ("wrist_image image", "image", "wrist_image"),
        ("head_center_fisheye head_depth hand_left top_head", "top_head", "hand_left"),
        ("robot0_eye_in_hand_image agentview_image", "agentview_image", "robot0_eye_in_hand_image"),
        ("topDepth left_tactile_0 laptop wristcam", "laptop", "wristcam"),
        ("depth_top wrist_depth gripper_gelsight", None, None),
    ],
)
def test_wrist_goes_with_wrist(keys, scene, wrist):
    chosen = match_cameras({"top": [TOP], "wrist": ["wrist"]}, keys.split())
    assert (chosen.get("top"), chosen.get("wrist")) == (scene, wrist)
    assert next(iter(ranked_cameras(keys.split(), "scene")), None) == scene


def test_sides_are_kept():
    streams = {"left": ["cam_left_wrist"], "right": ["cam_right_wrist"]}
    assert match_cameras(streams, ["hand_r", "hand_l"]) == {"left": "hand_l", "right": "hand_r"}
    assert match_cameras(streams, ["right_wrist"]) == {"right": "right_wrist"}


STREAMS = {
    "top": {"source": TOP},
    "state": {"source": "observation.state"},
    "actions": {"source": "action"},
}


@pytest.fixture
def franka(tmp_path):
    """Its joint commands were never filled in, and one camera lacks a file."""
    numbers = columns(ROBOTS["poses in two frames"][0])
    random = np.random.default_rng(0)
    episode = {key: random.normal(size=(4, *(b.shape or [1]))) for key, b in numbers.items()}
    episode["action.joints"] = np.zeros((4, 7))
    episode |= {f"video.{k}_view": np.full((4, 16, 16, 3), 90, np.uint8) for k in ("top", "side")}
    ingest.write_dataset(root := tmp_path / "franka", [episode] * 4, 30, version="v2.1")
    next(root.glob("videos/*/*top_view/*.mp4")).unlink()
    return root


def test_check_proposes_the_same_guesses(franka):
    _, state, action = ROBOTS["poses in two frames"]
    sources = {"top": "video.side_view", "state": state.split(), "actions": action.split()}
    assert ingest.check(config_for(franka, STREAMS)).datasets[0].fix == {"sources": sources}


def test_check_promises_no_lines_for_a_dataset_without_rows(franka):
    shutil.rmtree(franka / "data")
    (report,) = ingest.check(config_for(franka, STREAMS)).datasets
    messages = " ".join(fault.message for fault in report.faults)
    assert not report.fixable and "best guess" in messages and "lines below" not in messages
