"""A dimension's name at two indices is refused, and the line in the message cures it."""

import json
import re

import numpy as np
import pytest

import ingest
from tests.number_support import HERE, robot, with_lines
from tests.support import config_for, in_order

STATE = "observation.state"
DELTA = {"state": {"source": STATE}, "actions": {"source": "action", "delta": "state"}}


def named(root, declare=list, **names):
    """Each dimension holds a number that follows from its name alone."""
    names = {STATE if key == "state" else key: listed.split() for key, listed in names.items()}
    episode = {key: np.float32([[value(n) for n in listed]] * 2) for key, listed in names.items()}
    return robot(root, [episode], {key: declare(listed) for key, listed in names.items()})


def value(name):
    return sum(ord(letter) * at for at, letter in enumerate(name.lower(), 1))


def cured(config):
    """Returns the samples with the message's line, which are also those with `check`'s lines."""
    with pytest.raises(ingest.ConfigError, match=r"The orders are \[.*\] and \[") as refusal:
        ingest.describe(config)
    name, line = re.search(r"dataset '(.*)' the line `sources: (.*)`", str(refusal.value)).groups()
    override = f"mixture.datasets.{config.mixture.names().index(name)}.sources={line}"
    found, report = in_order(ingest.parse_config(config, [override])), ingest.check(config)
    assert not report.usable and not report.mixture_faults
    np.testing.assert_equal(in_order(with_lines(config, report)), found)
    return found


@pytest.mark.parametrize(
    "declare",
    [
        list,
        lambda names: [names],
        lambda names: {"motors": names},
        lambda names: {name: names.index(name) for name in sorted(names)},
        lambda names: [name.upper() for name in names],
    ],
)
def test_arms_in_another_order(tmp_path, declare):
    roots = [
        named(tmp_path / "new", action="left.pos right.pos"),
        named(tmp_path / "old", declare, action="right.pos left.pos"),
    ]
    found = cured(config_for(roots, **HERE))["action"]
    assert found.tolist() == [[value("left.pos"), value("right.pos")]] * 4
    meant = in_order(config_for(roots, {"action": {"allow_name_mismatch": True}}))["action"]
    assert meant[0].tolist() == meant[-1, ::-1].tolist()


def test_generic_names_count_once_they_are_out_of_order(tmp_path):
    orders = "motor_0 motor_1", "motor_1 motor_0"
    roots = [named(tmp_path / str(n), action=order) for n, order in enumerate(orders)]
    assert (
        cured(config_for(roots, **HERE))["action"].tolist()
        == [[*map(value, orders[0].split())]] * 4
    )
    both = named(tmp_path / "d", action=orders[0], state=orders[1])
    assert not cured(config_for(both, DELTA, **HERE))["actions"].any()


@pytest.mark.parametrize("order", [1, -1])
def test_the_wider_robot_is_reordered(tmp_path, order):
    roots = [
        named(tmp_path / "a", action="j1 j2 gripper"),
        named(tmp_path / "b", action="j1 j2 j3 gripper"),
    ]
    found = cured(config_for(roots[::order], {"action": {"pad_to": 4}}, **HERE))["action"]
    assert found[:, 2].tolist() == [value("gripper")] * 4


def test_indices_joins_and_renames(tmp_path):
    first = named(tmp_path / "a", action="left right grip")
    second = named(tmp_path / "b", arms="spare right left", hand="grip")
    joined = ["hand", {"key": "both", "indices": [1, 2]}]
    entry = {"path": second, "rename": {"arms": "both"}, "sources": {"action": joined}}
    found = cured(config_for([first, entry], {"action": {}}, **HERE))["action"]
    assert (found == found[0]).all()


def test_slices_of_modality_json_name_the_dimensions(tmp_path):
    roots = []
    for name, arms in {"a": ["left", "right"], "b": ["right", "left"]}.items():
        roots.append(
            named(tmp_path / name, lambda _: ["motor_0", "motor_1"], action=" ".join(arms))
        )
        slices = {arm: {"start": at, "end": at + 1} for at, arm in enumerate(arms)}
        (roots[-1] / "meta/modality.json").write_text(json.dumps({"action": slices}))
    expected = [[value("left"), value("right")]] * 4
    assert cured(config_for(roots, **HERE))["action"].tolist() == expected
    by_alias = {"action": {"source": ["action.left", "action.right"]}}
    assert in_order(config_for(roots, by_alias))["action"].tolist() == expected


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("leader_left leader_right", "follower_right follower_left"),
        ("left motor_0 motor_1", "motor_0 motor_1"),
        ("joint_0 joint_1 joint_2", "joint_1 joint_2 joint_3"),
        ("x y x y", "x y"),
    ],
)
def test_names_that_merely_differ(tmp_path, first, second):
    roots = [named(tmp_path / "a", action=first), named(tmp_path / "b", action=second)]
    assert len(in_order(config_for(roots, {"action": {"pad_to": 4}}))["action"]) == 4
    both = named(tmp_path / "c", action=second, state=first)
    assert len(in_order(config_for(both, DELTA))["actions"]) == 2


def swap(values):
    return {name: array[..., ::-1] for name, array in values.items()}


def test_a_transform_may_reorder(tmp_path):
    roots = [named(tmp_path / "a", action="left right"), named(tmp_path / "b", action="right left")]
    entries = [{"path": root, "transform": f"{__name__}:swap"} for root in roots]
    found = in_order(config_for([roots[0], entries[1]]))["action"]
    assert (found == found[0]).all()
    found = cured(config_for(entries, **HERE))["action"]
    assert (found == found[0]).all()


def test_a_delta_from_an_interleaved_state(tmp_path):
    state = "left.pos left.vel right.pos right.vel"
    root = named(tmp_path / "d", action="left.pos right.pos", state=state)
    with pytest.raises(ingest.ConfigError, match=r"subtract 'left\.vel' from 'right\.pos'"):
        ingest.describe(config_for(root, DELTA))
    assert not cured(config_for(root, DELTA, **HERE))["actions"].any()
    first = in_order(config_for({"path": root, "delta_dims": {"actions": [0]}}, DELTA))
    assert first["actions"][0].tolist() == [0, value("right.pos")]


def test_a_velocity_is_not_subtracted_from_a_position(tmp_path):
    root = named(tmp_path / "d", action="left.pos right.pos", state="left.vel right.vel")
    (verdict,) = ingest.check(config_for(root, DELTA, **HERE)).datasets
    assert "subtract 'left.vel' from 'left.pos'" in verdict.faults[0].message
    assert not verdict.fixable


def test_a_pose_is_compared_with_its_reference(tmp_path):
    pose = "x y z roll pitch yaw"
    root = named(tmp_path / "d", action=f"{pose} grip", state=f"grip {pose}")
    poses = "sample.streams.actions.poses=[{{rotation: euler_xyz, reference_start: {}}}]"
    config = config_for(root, DELTA, poses.format(1), **HERE)
    assert np.abs(in_order(config)["actions"][:, :6]).max() < 1e-5 and ingest.check(config).usable
    found = cured(config_for(root, DELTA, poses.format(0), **HERE))
    assert np.abs(found["actions"][:, :6]).max() < 1e-5


def test_a_pose_is_compared_with_the_one_that_it_pairs_with_in_order(tmp_path):
    pose = "x y z roll pitch yaw"
    root = named(tmp_path / "d", action=f"{pose} grip", state=f"grip {pose}")
    actions = "sample.streams.actions.poses=[{rotation: euler_xyz}]"
    state = "sample.streams.state.poses=[{start: 1, rotation: euler_xyz}]"
    assert (
        np.abs(in_order(config_for(root, DELTA, actions, state, **HERE))["actions"][:, :6]).max()
        < 1e-5
    )


def test_check_reorders_every_dataset_in_one_run(tmp_path):
    orders = ["hip knee toe", "toe hip knee", "knee toe hip"]
    roots = [named(tmp_path / str(n), action=orders[n], state=orders[n - 1]) for n in range(3)]
    config = config_for(roots, DELTA, **HERE)
    found = in_order(with_lines(config, ingest.check(config)))
    assert not found["actions"].any() and (found["state"] == found["state"][0]).all()
