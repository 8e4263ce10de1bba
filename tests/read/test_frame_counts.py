"""Videos whose frames are not simply one per row, or whose clock is coarse."""

import re
import shlex
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

import ingest
from ingest.blocks.report import Report
from tests.support import (
    TOP,
    assert_shows_its_row,
    config_for,
    edit_column,
    episode_table,
    ffmpeg,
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
def test_spare_frames_stream_with_one_warning(tmp_path, version, in_process, caplog):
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


@pytest.mark.parametrize(
    ("version", "fps"), [("v3.0", 30), ("v3.0", 29.97), ("v3.0", 60), ("v2.1", 29.97)]
)
@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        ("mkv", ["-c", "copy"]),
        ("mkv", ["-bf", "3"]),
        ("webm", ["-c:v", "libvpx-vp9", "-deadline", "realtime"]),
        ("avi", ["-c:v", "mpeg4", "-q:v", "2"]),
        ("mp4", ["-bf", "3", "-movflags", "frag_keyframe+empty_moov"]),
    ],
    ids=["matroska", "b-frames", "webm", "avi", "fragmented"],
)
def test_our_advice_to_repack_leads_to_a_dataset_that_streams(
    tmp_path, version, fps, suffix, options
):
    root = write_marked(tmp_path / "d", [41, 32], fps, version=version)
    ffmpeg("-i", video_file(root), *options, recorded := tmp_path / f"recorded.{suffix}")
    shutil.copy(recorded, video_file(root))
    with pytest.raises(ingest.DataError) as refusal:
        samples(config_for(root))
    (advice,) = re.findall(r"ffmpeg (.*OUT\.mp4)", str(refusal.value))
    names = {"IN": recorded, "OUT.mp4": video_file(root)}
    ffmpeg(*(names.get(word, word) for word in shlex.split(advice)))
    assert_shows_its_row(samples(config_for(root)))


def test_milliseconds_survive_a_second_repacking(tmp_path):
    root = write_marked(tmp_path / "d", [41])
    for timescale in (1000, 15360):
        ffmpeg_over(video_file(root), "-c", "copy", "-video_track_timescale", timescale)
    assert_shows_its_row(samples(config_for(root)))
