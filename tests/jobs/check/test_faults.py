import json
import shutil

import numpy as np
import pytest

import ingest
from tests.jobs.support import WITHOUT_RAY, config_for
from tests.number_support import with_lines
from tests.support import (
    TOP,
    assert_shows_its_row,
    command_here,
    data_file,
    edit_column,
    edit_json,
    samples,
    video_file,
    with_entry,
    with_images,
    write_marked,
)


def kinds(dataset):
    return [(fault.episode, fault.kind) for fault in dataset.faults]


@pytest.fixture
def faulty(tmp_path):
    root = write_marked(tmp_path / "faulty", [20] * 6, version="v2.1")
    edit_column(data_file(root, 0), "action", with_entry(4, [float("nan")] * 3))
    video_file(root, 1).unlink()
    edit_column(data_file(root, 1), "action", lambda rows: [row[:2] for row in rows])
    edit_column(data_file(root, 1), "observation.state", None)
    edit_column(data_file(root, 3), "timestamp", with_entry(9, 0.31))
    return root


def test_every_fault_is_listed_and_the_fix_works(faulty, marked, tmp_path):
    report = ingest.check(config_for([faulty, tmp_path / "nowhere", marked]))
    first, second, third = report.datasets
    assert kinds(first) == [
        (0, "values"),
        (1, "rows"),
        (1, "rows"),
        (1, "video"),
        (3, "timestamps"),
    ]
    assert (kinds(second), second.fixable, kinds(third)) == ([(None, "metadata")], False, [])
    assert not report.usable
    assert first.fix == {"exclude_episodes": [0, 1, 3]}
    fixed = config_for({"path": faulty, **first.fix})
    assert ingest.check(fixed).usable
    assert_shows_its_row(samples(fixed))


def test_only_deep_finds_damage_in_mid_video(tmp_path):
    from ingest.storage.files import File, Store
    from ingest.video.containers import read_track

    root = write_marked(tmp_path / "d", [20])
    track = read_track(File(Store(str(root)), str(video_file(root))))
    with video_file(root).open("r+b") as file:
        file.seek(track.packet_offset[10])
        file.write(b"\xff" * track.packet_size[10])
    assert ingest.check(config_for(root)).usable
    assert kinds(ingest.check(config_for(root), deep=True).datasets[0]) == [(0, "decode")]


def test_two_embedded_cameras_and_one_of_depth(tmp_path):
    ingest.write_dataset(root := tmp_path / "d", [{"action": np.zeros((2, 2))}], 10)
    for key in "ab":
        with_images(root, key, np.ones((2, 4, 4, 3), "u1"), "png", shape=[4, 4, 3])
    with_images(root, "far", np.ones((2, 4, 4), "u2"), "png", shape=[4, 4, 3])
    (dataset,) = ingest.check(config_for(root)).datasets
    (fault,) = dataset.faults
    assert fault.key == "far" and "gray, of 16 bits" in fault.message
    assert dataset.fix == {"pixels": {"far": "one_channel"}}


def test_a_wrong_frame_size_gets_a_size_and_keeps_the_camera(damaged):
    edit_json(
        damaged / "meta/info.json", lambda info: info["features"][TOP].update(shape=[8, 8, 3])
    )
    report = ingest.check(config_for(damaged))
    (dataset,) = report.datasets
    assert (dataset.drop_streams, dataset.fix, len(dataset.faults)) == ([], {}, 7)
    assert report.sample_fix["streams"][TOP] == {"size": [32, 96]}
    assert_shows_its_row(samples(with_lines(config_for(damaged), report)))


def test_a_lost_camera_is_dropped_and_the_rest_is_tried(damaged):
    shutil.rmtree(damaged / "videos")
    edit_column(data_file(damaged), "action", with_entry(4, [float("nan")] * 3))
    report = ingest.check(config_for(damaged))
    (dataset,) = report.datasets
    assert (dataset.drop_streams, dataset.fix) == ([TOP], {"exclude_episodes": [0]})
    assert ingest.check(with_lines(config_for(damaged), report)).usable


@pytest.mark.parametrize(
    ("name", "fix"),
    [
        *((name, None) for name in ("g1", "piper", "rgbd", "tactile")),
        ("cr5", {"tolerance_s": 0.11, "align": "row"}),
        ("gr1", {"align": "row"}),
    ],
)
def test_real_datasets(data, name, fix, tmp_path):
    report = ingest.check(config_for(data / name))
    assert (report.usable, report.datasets[0].fix) == (fix is None, fix or {})
    if fix:
        (tmp_path / "fixed.yaml").write_text(report.suggestion())
        assert ingest.check(ingest.load_config(tmp_path / "fixed.yaml", [WITHOUT_RAY])).usable


def test_the_command_and_its_page(faulty, marked, tmp_path):
    hostile = shutil.move(faulty, tmp_path / "<img src=x onerror=f()> $a_$")
    (hostile / "meta/tasks.jsonl").write_text(
        '{"task_index": 0, "task": "<script>x</script>"}\n'
        + "".join(f'{{"task_index": {n}, "task": "t"}}\n' for n in (1, 2))
    )
    result = command_here("check", hostile, WITHOUT_RAY, "--report", tmp_path / "report.html")
    assert result.exit_code == 1
    assert "exclude_episodes: [0, 1, 3]" in result.stdout
    assert result.stdout.splitlines()[-1] == f"ingest check run.yaml {WITHOUT_RAY}"
    assert "Checking" not in result.stderr  # A short job leaves no progress bar in a log.
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page and "<img src=x" not in page and "&lt;script&gt;" in page
    assert page.count('src="data:image/') == 3 and "<h3>State and action of episode" in page
    result = command_here("check", marked, WITHOUT_RAY, "--json")
    assert result.exit_code == 0
    assert json.loads(result.stdout)["next"] == f"ingest train {marked} {WITHOUT_RAY}"
