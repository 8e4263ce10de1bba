"""`init` and `check` on raw recordings, which leave the rate, the task and the pictures open."""

import json
from functools import partial

import h5py
import numpy as np
import pytest
from PIL import Image

import ingest
from ingest.cli import check, init, questions
from tests.formats.hdf5 import write_aloha, write_isaac_lab, write_libero
from tests.formats.mcap import ACTION, CAMERA, STATE, marked_topics, write_bag, write_bags
from tests.formats.rlds import write_marked_rlds
from tests.formats.zarr import write_diffusion_policy, write_umi
from tests.support import assert_shows_its_row, command_here, config_for, in_order, saved

LENGTHS, TOP, LOCAL = [9, 12], "observations/images/top", "loader.decode_workers=0"
LIBERO = "obs/agentview_rgb"


def unnormalised(file):
    plain = [f"sample.streams.{name}.normalize=null" for name in ("state", "actions")]
    return ingest.load_config(file, plain)


@pytest.fixture
def typed(monkeypatch):
    """Puts a user at a terminal. Returns the list of what they will type."""
    answers = []
    for command in (init, check):
        monkeypatch.setattr(command, "terminal", lambda _: questions.Terminal())
    monkeypatch.setattr("typer.prompt", lambda _, default, **__: answers.pop(0) or default)
    return answers


def test_a_folder_of_every_format_gives_a_config_that_delivers_upright_pictures(tmp_path):
    data = tmp_path / "data"
    write_aloha(data / "aloha", LENGTHS)
    write_libero(data / "libero", {"open the drawer": LENGTHS})
    (data / "isaac").mkdir()
    write_isaac_lab(data / "isaac/stack.hdf5", LENGTHS)
    write_bags(data / "bags", LENGTHS)
    write_diffusion_policy(data / "pusht.zarr", LENGTHS)
    write_umi(data / "cup.zarr.zip", LENGTHS)
    write_marked_rlds(data / "bridge", LENGTHS)
    result = ingest.init(data, tmp_path / "mix.yaml", overrides=[LOCAL])

    hand = [f"robot0_{part}" for part in ("eef_pos", "eef_rot_axis_angle", "gripper_width")]
    assert {d["name"]: list(d["sources"].values()) for d in result["datasets"]} == {
        "aloha": [[TOP], ["observations/qpos"], ["action"]],
        "bags": [[CAMERA], [STATE], [ACTION]],
        "bridge": [["observation/image_0"], ["observation/state"], ["action"]],
        "isaac": [["obs/table_cam"], ["obs/joint_pos"], ["actions"]],
        "libero": [[LIBERO], ["obs/joint_pos"], ["actions"]],
        "pusht.zarr": [["img"], ["state"], ["action"]],
        "cup.zarr.zip": [["camera0_rgb"], hand, hand],
    }
    aloha = result["datasets"][0]
    assert aloha["fps"] == 50 and "Set fps" in aloha["notices"][0] and "task" in aloha["notices"][1]
    assert_shows_its_row(in_order(unnormalised(result["out"])), "scene")
    assert Image.open(result["pictures"]).height > 7 * 200
    assert ingest.check(result["out"]).usable


def test_at_a_terminal_init_asks_for_the_rate_the_task_and_the_pictures(tmp_path, typed):
    root, out = write_aloha(tmp_path / "d", LENGTHS), tmp_path / "mix.yaml"
    typed += ["fast", "-1", "25", "fold: the # towel", "3 4", "9", "2, 5"]
    result = command_here("init", root, LOCAL, "--out", out)
    (entry,) = ingest.load_config(out).mixture.datasets
    assert (entry.fps, entry.task, typed) == (25, "fold: the # towel", [])
    assert entry.pictures[TOP].model_dump(exclude_unset=True) == {"channels": "bgr", "rotate": 90}
    assert "▀" in result.output and not [*tmp_path.glob("*.png")]
    assert not ingest.check(out).datasets[0].unconfirmed_cameras


def test_check_suggests_what_the_files_hint_at_until_the_config_says_otherwise(tmp_path):
    root = write_libero(tmp_path / "d", {"open the drawer": LENGTHS})
    file = saved(config_for(root, {"top": {"source": LIBERO}}, LOCAL), tmp_path)
    page = tmp_path / "page.html"
    result = command_here("check", file, "--write", "--report", page)
    assert result.exit_code == 0 and "seems to need {flip: vertical}" in result.output
    assert "Which is right?" in page.read_text()
    assert_shows_its_row(in_order(ingest.load_config(file)), "top")
    kept = ingest.load_config(file).replace({"mixture.datasets.0.pictures": {LIBERO: {}}})
    assert not ingest.check(kept).changes()


@pytest.mark.parametrize("command", ["init", "check"])
def test_jpegs_are_not_taken_as_bgr_until_the_user_says_so(tmp_path, command):
    root, file = write_aloha(tmp_path / "d", LENGTHS, jpeg="padded"), tmp_path / "mix.yaml"
    if command == "init":
        result = command_here("init", root, LOCAL, "--out", file)
    else:
        streams = f"sample: {{streams: {{scene: {{source: {TOP}}}}}}}"
        file.write_text(f"mixture:\n  datasets:\n  - path: {root}\n{streams}\n")
        result = command_here("check", file, LOCAL, "--write")
    assert result.exit_code == 0 and "Look at the pictures" in result.output
    text, line = file.read_text(), f"pictures: {{{TOP}: {{channels: bgr}}}}"
    command_here("check", file, LOCAL, "--write")
    assert file.read_text() == text and text.count(f"# {line}") == 1
    plain = [LOCAL, "sample.streams.*.normalize=null"]
    stored = in_order(ingest.load_config(file, plain))
    assert not ingest.load_config(file).mixture.datasets[0].pictures
    file.write_text(text.replace(f"# {line}", line))
    swapped = in_order(ingest.load_config(file, plain))["scene"]
    np.testing.assert_array_equal(swapped, np.flip(np.asarray(stored["scene"]), -3))


def test_pressing_enter_leaves_the_colours_of_jpegs_as_stored(tmp_path, typed):
    root, out = write_aloha(tmp_path / "d", LENGTHS, jpeg="padded"), tmp_path / "mix.yaml"
    typed += ["", "", ""]
    command_here("init", root, LOCAL, "--out", out)
    assert ingest.load_config(out).mixture.datasets[0].pictures[TOP].channels == "rgb"


def test_at_a_terminal_check_asks_before_it_writes(tmp_path, typed):
    root = write_libero(tmp_path / "d", {"open the drawer": LENGTHS})
    file = saved(config_for(root, {"top": {"source": LIBERO}}, LOCAL), tmp_path)
    stored = in_order(ingest.load_config(file))["top"]
    typed.append("3")
    command_here("check", file, "--write")
    np.testing.assert_array_equal(
        in_order(ingest.load_config(file))["top"], stored[..., ::-1, ::-1]
    )


def test_check_finds_the_rate_and_the_sources_of_a_single_file_in_one_go(tmp_path):
    path = write_aloha(tmp_path / "d", [9]) / "episode_0.hdf5"
    streams = {"top": {"size": [16, 48]}, "state": {}, "action": {"horizon": 2}}
    file = saved(config_for(path, streams, LOCAL), tmp_path)
    assert command_here("check", file, "--write").exit_code == 0
    (entry,) = ingest.load_config(file).mixture.datasets
    assert entry.fps == 50 and entry.sources["top"][0].key == TOP
    shown = command_here("describe", path, "mixture.datasets.0.fps=50", "--json")
    assert json.loads(shown.stdout)["frames"] == 9


def test_init_says_how_to_give_a_formats_argument(tmp_path):
    with h5py.File(tmp_path / "trajectory.h5", "w") as file:  # As ManiSkill writes it.
        file["traj_0/actions"], file["traj_0/obs/agent/qpos"] = np.eye(9), np.eye(10)
    run = partial(ingest.init, tmp_path / "trajectory.h5", tmp_path / "mix.yaml")
    with pytest.raises(ingest.ConfigError, match=r"trim: true.*datasets\.0\.format_args\.KEY="):
        run(overrides=[LOCAL])
    (dataset,) = run(overrides=[LOCAL, "mixture.datasets.0.format_args.trim=true"])["datasets"]
    assert dataset["frames"] == 9


def test_a_gap_in_a_bags_camera_costs_only_its_frames(tmp_path):
    for episode in range(3):
        camera, *joints = marked_topics(episode, 40)
        del camera[10 : 22 if episode == 1 else 10]
        write_bag(tmp_path / f"bags/{episode}.mcap", camera, *joints)
    result = ingest.init(tmp_path / "bags", tmp_path / "mix.yaml", overrides=[LOCAL])
    (dataset,) = result["datasets"]
    assert dataset["sources"]["scene"] == [CAMERA] and 105 < dataset["frames"] < 120
    assert len(in_order(unnormalised(result["out"]))["scene"])
