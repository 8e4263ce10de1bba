"""Timestamps, and which frame a row gets."""

import re

import numpy as np
import pytest

import ingest
from ingest.samples.report import Report
from tests.support import (
    NUMBERS,
    TOP,
    assert_shows_its_row,
    config_for,
    data_file,
    edit_column,
    episode_table,
    ffmpeg_over,
    in_order,
    marked_episode,
    samples,
    video_file,
    with_entry,
    write_marked,
)

START = f"videos/{TOP}/from_timestamp"


@pytest.fixture
def jittered(damaged):
    """Row 5 of episode 1 is 2 ms late."""
    edit_column(data_file(damaged), "timestamp", with_entry(46, 5 / 30 + 0.002))
    return damaged


@pytest.fixture
def single(tmp_path):
    return write_marked(tmp_path / "single", [40], version="v2.1")


@pytest.mark.parametrize(
    ("mixture", "dataset", "passes"),
    [
        ({}, {}, False),
        ({"tolerance_s": 0.01}, {}, True),
        ({"tolerance_s": 0.01}, {"tolerance_s": None}, True),
        ({"tolerance_s": 0.01}, {"tolerance_s": 0}, False),
        ({}, {"tolerance_s": 0.01}, True),
        ({"skip_timestamp_check": True}, {"skip_timestamp_check": None}, True),
        ({"skip_timestamp_check": True}, {"skip_timestamp_check": False}, False),
        ({}, {"skip_timestamp_check": True}, True),
    ],
)
def test_a_dataset_overrides_the_mixture_in_both_directions(jittered, mixture, dataset, passes):
    overrides = [f"mixture.{key}={value}" for key, value in mixture.items()]
    config = config_for({"path": jittered, **dataset}, NUMBERS, *overrides)
    if passes:
        assert len(samples(config)["index"]) == 300
    else:
        with pytest.raises(
            ingest.DataError, match=r"'marked', episode 1: row [56] .* 0\.002 s off"
        ):
            samples(config)


def test_the_tolerance_that_the_error_names_passes(jittered):
    with pytest.raises(ingest.DataError) as refusal:
        samples(config_for(jittered))
    (tolerance,) = re.findall(r"passes with tolerance_s: (\S+)", str(refusal.value))
    assert 0.002 <= float(tolerance) <= 0.0021
    assert_shows_its_row(samples(config_for({"path": jittered, "tolerance_s": float(tolerance)})))


def test_skipping_the_check_does_not_skip_frame_matching(jittered):
    entry = {"path": jittered, "skip_timestamp_check": True}
    with pytest.raises(
        ingest.DataError, match=r"row 5 .* 0\.002 s from the nearest frame.*does not skip this"
    ):
        samples(config_for(entry))
    assert_shows_its_row(samples(config_for(entry | {"align": "row"})))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda t: t[:7] + [x + 1 / 30 for x in t[7:]],
            r"row 7 has the timestamp 0\.266667 s where 0\.233333",
        ),
        (with_entry(7, float("nan")), r"row 7 has the timestamp nan s where 0\.233333"),
        (with_entry(0, float("inf")), r"row 0 has the timestamp inf s where 0\.000000"),
        (lambda t: [*t[:7], *t[6:-1]], r"row 7 has the timestamp 0\.200000 s where 0\.233333"),
        (
            lambda t: t[:7] + [x - 0.1 for x in t[7:]],
            r"row 7 has the timestamp 0\.133333 s where 0\.233333",
        ),
    ],
    ids=["dropped", "nan", "infinite", "repeated", "backward"],
)
def test_bad_steps_name_the_row_and_both_times(single, change, message):
    edit_column(data_file(single), "timestamp", change)
    with pytest.raises(ingest.DataError, match=message):
        samples(config_for(single))


def test_drift_never_takes_a_frame_from_the_next_episode(damaged):
    edit_column(data_file(damaged), "timestamp", lambda t: [x * 1.05 for x in t[:41]] + t[41:])
    entry = {"path": damaged, "tolerance_s": 1.0}
    with pytest.raises(ingest.DataError, match=r"episode 0: .*refused whole.*align: row"):
        samples(config_for(entry, shuffle=False), 1)
    assert_shows_its_row(samples(config_for(entry | {"align": "row"})))


def test_float32_timestamps_beyond_1024_seconds(tmp_path):
    """Both a long episode, and one that starts late in its file."""
    root = write_marked(tmp_path / "long", [4000, 300], fps=0.9, encoding=ingest.Encoding(gop=30))
    edit = {"path": root, "frame_ranges": {0: [[3900, 4000]]}}
    assert np.spacing(np.float32(3900 / 0.9)) > 4e-4
    assert_shows_its_row(samples(config_for(edit)))


@pytest.mark.parametrize("frames_off", [-0.45, 0.3, 0.7])
def test_from_timestamp_a_fraction_of_a_frame_off(damaged, frames_off):
    edit_column(episode_table(damaged), START, lambda t: [x and x + frames_off / 30 for x in t])
    assert_shows_its_row(samples(config_for(damaged)))


def test_from_timestamp_whole_frames_off_is_refused(damaged):
    edit_column(episode_table(damaged), START, with_entry(1, 39 / 30))
    with pytest.raises(ingest.DataError, match=r"episode 1: .*Correct from_timestamp"):
        samples(config_for(damaged))


def test_a_frame_too_few_is_not_made_up_from_the_next_episode(damaged):
    """The file's total is right, but the table says that episode 0 has one frame less."""
    edit_column(episode_table(damaged), START, with_entry(1, 40 / 30))
    edit_column(episode_table(damaged), START.replace("from", "to"), with_entry(0, 40 / 30))
    with pytest.raises(
        ingest.DataError, match=r"episode 0: .*40 frames of it at 30 fps, for 41 rows"
    ):
        samples(config_for({"path": damaged, "episodes": [0]}))


def test_a_frame_lost_in_mid_file_shifts_no_episode(damaged):
    ffmpeg_over(video_file(damaged), "-vf", r"select=not(eq(n\,5)),setpts=N/30/TB")
    with pytest.raises(ingest.DataError, match="101 frames for episodes of 102 rows"):
        samples(config_for({"path": damaged, "episodes": [1]}))


def test_a_file_that_lost_its_end_keeps_its_other_episodes(tmp_path):
    root = write_marked(tmp_path / "d", [10, 10, 10])
    ffmpeg_over(video_file(root), "-c", "copy", "-frames:v", "26")
    assert_shows_its_row(samples(config_for({"path": root, "episodes": [0, 1]})))
    with pytest.raises(ingest.DataError, match=r"episode 2: .*has 6 frames of it"):
        samples(config_for(root))


@pytest.mark.parametrize("align", ["timestamp", "row"])
def test_a_short_video_gives_both_counts(single, align):
    ffmpeg_over(video_file(single), "-frames:v", "39")
    with pytest.raises(ingest.DataError, match=r"has 39 frames of it at 30 fps, for 40 rows"):
        samples(config_for({"path": single, "align": align, "tolerance_s": 1}))


def test_a_video_at_another_rate(single):
    ffmpeg_over(video_file(single), "-vf", "setpts=2*PTS", "-r", "15", "-frames:v", "40")
    with pytest.raises(
        ingest.DataError, match=r"40 frames of it at 15 fps, for 40 rows at 30 fps.*align: row"
    ):
        samples(config_for({"path": single, "tolerance_s": 1}))
    assert_shows_its_row(samples(config_for({"path": single, "align": "row"})))


def test_skipping_counts_what_it_leaves_out_and_stops_at_a_cap(jittered, caplog):
    report, config = Report(), config_for(jittered, None, "mixture.on_error=skip")
    found = in_order(config, report=report)
    assert set(found["episode_index"]) == {0, 2, 3, 4, 5, 6}
    assert_shows_its_row(found)
    left_out = [position for skipped in report.skipped for position in skipped.positions]
    assert sorted([*left_out, *found["position"]]) == list(range(300))
    assert caplog.text.count("Skipping: Dataset 'marked', episode 1") == 1
    with pytest.raises(ingest.DataError, match="over the cap of 0"):
        samples(ingest.parse_config(config, ["mixture.max_skipped_episodes=0"]))
    with pytest.raises(ingest.DataError, match="over the cap"):
        samples(ingest.parse_config(config, ["mixture.datasets.0.episodes=[1]"]))


@pytest.mark.parametrize("change", [lambda t: t + (t > 0.1) * 0.002, lambda t: t + 0.5])
def test_the_writer_always_checks(tmp_path, change):
    late = marked_episode(1, 9) | {"timestamp": change(np.arange(9) / 30)}
    with pytest.raises(ingest.DataError, match="Episode 1: row"):
        ingest.write_dataset(tmp_path / "out", [marked_episode(0, 5), late], 30)
    assert not (tmp_path / "out").exists()
