"""Videos whose frames are not simply one per row, or whose clock is coarse."""

import re
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

import ingest
from ingest.samples.report import Report
from tests.support import (
    TOP,
    assert_shows_its_row,
    config_for,
    edit_column,
    episode_table,
    ffmpeg_over,
    in_order,
    local_batches,
    read_marks,
    samples,
    video_file,
    write_marked,
)

START, END = (f"videos/{TOP}/{name}_timestamp" for name in ("from", "to"))


def with_videos_of(tmp_path, rows, fps, frames, video_fps, version):
    """A dataset of `rows` per episode, that has the videos of one with `frames` per episode."""
    root = write_marked(tmp_path / "d", rows, fps, version=version)
    other = write_marked(tmp_path / "other", frames, video_fps, version=version)
    shutil.copytree(other / "videos", root / "videos", dirs_exist_ok=True)
    if version == "v3.0":
        stated = pq.read_table(episode_table(other))
        for column in (START, END):
            edit_column(episode_table(root), column, lambda _, c=column: stated[c].to_pylist())
    return root


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_spare_frames_stream_with_one_warning(tmp_path, version, caplog):
    root = with_videos_of(tmp_path, [41, 31, 37], 30, [41, 32, 39], 30, version)
    report = ingest.check(root)
    first, second = report.datasets[0].warnings
    assert report.usable and (first.episode, second.episode) == (1, 2)
    assert re.search("has 32 frames .* for 31 rows", first.message)
    assert "32 frames" in report.to_html()
    config = config_for(root, passes=3, block_size=32, decode_workers=1)
    assert sum(len(batch["task"]) for batch in local_batches(config)) == 327
    assert caplog.text.count("The spare frames are taken to be at the end") == 1


def test_spare_frames_that_the_table_does_not_know_of_warn_too(tmp_path):
    root = write_marked(tmp_path / "d", [10, 10])
    shutil.copy(video_file(write_marked(tmp_path / "other", [11, 11])), video_file(root))
    samples(config_for(root), report=(report := Report()))
    assert "22 frames, for episodes of 20 rows" in report.warnings["d"]


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize(("every", "rows"), [(3, [14, 12]), (3, [13, 11]), (2, [20, 18])])
def test_rows_thinned_over_a_faster_video(tmp_path, version, every, rows):
    root = with_videos_of(tmp_path, rows, 30 / every, [40, 35], 30, version)
    found = in_order(config_for(root), report=(report := Report()))
    marks = read_marks(found[TOP])
    np.testing.assert_array_equal(marks[:, 0], every * found["frame_index"])
    np.testing.assert_array_equal(marks[:, 1], found["episode_index"])
    assert len(marks) == sum(rows) and not report.warnings


@pytest.mark.parametrize(("rows", "fps"), [(10, 10), (28, 20)], ids=["too short", "between frames"])
def test_a_faster_video_that_the_rows_do_not_name(tmp_path, rows, fps):
    root = with_videos_of(tmp_path, [rows], fps, [42], 30, "v2.1")
    with pytest.raises(ingest.DataError, match=f"42 frames of it at 30 fps, for {rows} rows"):
        samples(config_for({"path": root, "tolerance_s": 1}))


def assert_nearest(found, fps, frame_times):
    """`frame_times` gives the times of an episode's frames, by the number that each shows."""
    marks = read_marks(found[TOP])
    for (frame, episode, _), row, expected_episode in zip(
        marks, found["frame_index"], found["episode_index"], strict=True
    ):
        distances = np.abs(frame_times(expected_episode) - row / fps)
        assert episode == expected_episode and distances[frame] <= distances.min() + 1e-6


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize(
    ("rows", "fps", "frames", "video_fps", "tolerance_s"),
    [
        ([39, 40, 3], 60, [20, 20, 2], 30, 0.02),
        ([39, 41], 60, [19, 20], 30, 0.04),
        ([30, 44], 30, [25, 37], 25, 0.035),
        ([50, 32], 50, [5, 4], 5, 0.19),
    ],
)
def test_a_slower_camera_gives_each_row_its_nearest_frame(
    tmp_path, version, rows, fps, frames, video_fps, tolerance_s
):
    root = with_videos_of(tmp_path, rows, fps, frames, video_fps, version)
    found = in_order(config_for({"path": root, "tolerance_s": tolerance_s}))
    assert len(found[TOP]) == sum(rows)
    assert_nearest(found, fps, lambda episode: np.arange(frames[episode]) / video_fps)


def test_a_slower_camera_through_check_and_prepare(tmp_path):
    root = with_videos_of(tmp_path, [39, 21], 60, [20, 11], 30, "v3.0")
    with pytest.raises(ingest.DataError, match=r"frames of this episode.*tolerance_s: 0\.017"):
        samples(config_for(root))
    with pytest.raises(ingest.DataError, match="Set align: timestamp"):
        samples(config_for({"path": root, "align": "row"}))
    (verdict,) = ingest.check(root).datasets
    config = config_for({"path": root, **verdict.fix})
    assert ingest.check(config, deep=True, sync=True).usable
    prepared = ingest.load_config(ingest.prepare(config, tmp_path / "out")["config"])
    for found in (in_order(config), in_order(prepared)):
        assert read_marks(found[TOP])[:, 0].tolist() == (np.r_[:39, :21] // 2).tolist()


def test_an_episode_that_starts_between_a_slower_cameras_frames(tmp_path):
    root = write_marked(tmp_path / "d", [10, 11], 30)
    shutil.copy(video_file(write_marked(tmp_path / "other", [7], 10)), video_file(root))
    found = in_order(config_for({"path": root, "tolerance_s": 0.07}))
    # The second episode starts at 0.333 s, and its frames are those from 0.4 s on.
    expected = [0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 4, 4, 4, 4, 5, 5, 5, 6, 6, 6, 6]
    assert read_marks(found[TOP])[:, 0].tolist() == expected


def test_a_camera_that_missed_frames_needs_a_tolerance_that_covers_the_gaps(tmp_path):
    root = write_marked(tmp_path / "d", [20], version="v2.1")
    ffmpeg_over(video_file(root), "-vf", "select='not(between(n,7,8))'", "-vsync", "passthrough")
    with pytest.raises(ingest.DataError, match=r"row [78] .*18 frames of this episode, for 20"):
        samples(config_for(root))
    found = in_order(config_for({"path": root, "tolerance_s": 0.04}))
    assert read_marks(found[TOP])[:, 0].tolist() == [*range(7), 6, 9, *range(9, 20)]


@pytest.mark.parametrize(("frames", "video_fps"), [(12, 30), (38, 30), (38, 60)])
def test_no_tolerance_covers_a_video_of_another_duration(tmp_path, frames, video_fps):
    root = with_videos_of(tmp_path, [39], 60, [frames], video_fps, "v2.1")
    with pytest.raises(ingest.DataError, match=f"{frames} frames of it at {video_fps} fps, for 39"):
        samples(config_for({"path": root, "tolerance_s": 9}))


def test_milliseconds_survive_a_second_repacking(tmp_path):
    root = write_marked(tmp_path / "d", [41])
    for timescale in (1000, 15360):
        ffmpeg_over(video_file(root), "-c", "copy", "-video_track_timescale", timescale)
    assert_shows_its_row(samples(config_for(root)))
