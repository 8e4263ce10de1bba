"""The episode table against itself and against the files."""

import json
import re
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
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
    edit_json,
    episode_table,
    ffmpeg_over,
    in_order,
    samples,
    video_file,
    with_entry,
    write_marked,
)

FILE, START, END = (f"videos/{TOP}/{x}" for x in ("file_index", "from_timestamp", "to_timestamp"))


def put(root, files=None, starts=None):
    """Rewrites where the table says that the videos are. `starts` are in frames."""
    table = episode_table(root)
    if files:
        edit_column(table, FILE, lambda _: files)
    if starts:
        lengths = pq.read_table(table)["length"].to_numpy()
        edit_column(table, START, lambda _: [start / 30 for start in starts])
        edit_column(table, END, lambda _: ((np.array(starts) + lengths) / 30).tolist())


def passing(root, **entry):
    """The episodes that stream when each is asked for alone. Their frames have to be right."""
    found = []
    for episode in range(pq.read_table(episode_table(root)).num_rows):
        try:
            made = samples(config_for({"path": root, "episodes": [episode], **entry}))
        except ingest.DataError:
            continue
        assert_shows_its_row(made)
        found.append(episode)
    return found


UNEQUAL, EQUAL = [30, 25, 36, 41], [20] * 4
# Lengths, episodes per file, the table's files and starts, and the episodes that may still stream.
CONTRADICTIONS = {
    "all in the last file": (UNEQUAL, 2, [1, 1, 1, 1], None, []),
    "all in the last file, equal lengths": (EQUAL, 2, [1, 1, 1, 1], None, []),
    "all in the first file": (UNEQUAL, 2, [0, 0, 0, 0], None, []),
    "all in the last file, times summed": (UNEQUAL, 2, [1, 1, 1, 1], [0, 30, 55, 91], []),
    "the same, equal lengths": (EQUAL, 2, [1, 1, 1, 1], [0, 20, 40, 60], []),
    "times not reset for a new file": (UNEQUAL, 2, None, [0, 30, 55, 91], [0, 1]),
    "one start for all": (UNEQUAL, 4, None, [0, 0, 0, 0], [0]),
    "starts out of step": (EQUAL, 4, None, [20, 0, 0, 60], [3]),
    "files swapped": (UNEQUAL, 2, [1, 1, 0, 0], None, []),
    "files counted from 1": (UNEQUAL, 2, [1, 1, 2, 2], None, []),
    "files counted from 1, equal lengths": (EQUAL, 1, [1, 2, 3, 4], None, []),
}


@pytest.mark.parametrize("case", CONTRADICTIONS.values(), ids=CONTRADICTIONS)
def test_entries_that_cannot_all_be_true_give_no_wrong_frame(tmp_path, case):
    lengths, per_file, files, starts, sound = case
    root = write_marked(tmp_path / "d", lengths, episodes_per_video_file=per_file)
    put(root, files, starts)
    assert passing(root) == sound
    (verdict,) = ingest.check(root).datasets
    assert {fault.episode for fault in verdict.faults} == set(range(4)) - set(sound)
    if sound:
        assert_shows_its_row(samples(config_for({"path": root, **verdict.fix})))


def test_overlapping_entries_are_named_and_skipped_together(tmp_path):
    root = write_marked(tmp_path / "d", [*UNEQUAL, *[9] * 6], episodes_per_video_file=2)
    put(root, [1, 1, 1, 1, 2, 2, 3, 3, 4, 4])
    with pytest.raises(ingest.DataError, match=r"episode 0 .* episode 2 .* episodes 0, 1, 2, 3\."):
        samples(config_for(root))
    found = in_order(config_for(root, None, "mixture.on_error=skip"))
    assert set(found["episode_index"]) == set(range(4, 10))
    with pytest.raises(ingest.DataError, match="same frames"):
        samples(config_for({"path": root, "exclude_episodes": [2, 3]}))
    # Without these two, the others fill the file exactly.
    assert_shows_its_row(samples(config_for({"path": root, "exclude_episodes": [0, 1]})))


def test_episodes_may_share_footage_on_purpose(tmp_path):
    root = write_marked(tmp_path / "d", [20, 10])
    put(root, starts=[0, 5])
    found = in_order(config_for({"path": root, "episodes_overlap": True}))
    np.testing.assert_array_equal(found[TOP][20:], found[TOP][5:15])


def test_deleted_entries_and_stray_videos_are_harmless(damaged):
    shutil.copy(video_file(damaged, 1), video_file(damaged).with_name("file-003.mp4"))
    pq.write_table(pq.read_table(episode_table(damaged)).take([3, 5, 6]), episode_table(damaged))
    report = Report()
    assert_shows_its_row(samples(config_for(damaged), report=report))
    assert not report.warnings


def delayed(root, frames):
    """Makes the clock of the first video start `frames` late."""
    ffmpeg_over(video_file(root), "-c", "copy", "-output_ts_offset", frames / 30)


@pytest.mark.parametrize("starts", [[0, 41], [3, 44]], ids=["from the first frame", "on the clock"])
def test_a_late_clock_with_one_reading(tmp_path, starts):
    root = write_marked(tmp_path / "d", [41, 31])
    delayed(root, 3)
    put(root, starts=starts)
    assert passing(root) == [0, 1]


def test_a_late_clock_with_two_readings(tmp_path):
    root = write_marked(tmp_path / "d", [41, 31, 37])
    delayed(root, 3)
    put(root, starts=[3, 44, 75])
    pq.write_table(pq.read_table(episode_table(root)).slice(0, 2), episode_table(root))
    with pytest.raises(ingest.DataError, match=r"3 frames apart.*video_clock: file, or"):
        samples(config_for(root))
    (verdict,) = ingest.check(root).datasets
    assert "two ways" in verdict.advice and not verdict.drop_streams
    assert passing(root, video_clock="file") == [0, 1]


@pytest.mark.parametrize("spare", [0, 5])
def test_rows_that_count_on_a_late_clock(tmp_path, spare):
    root = write_marked(tmp_path / "d", [20], version="v2.1")
    longer = write_marked(tmp_path / "e", [20 + spare], version="v2.1")
    shutil.copy(video_file(longer), video_file(root))
    delayed(root, 3)
    assert_shows_its_row(samples(config_for(root)))
    edit_column(data_file(root), "timestamp", lambda times: [t + 0.1 for t in times])
    if spare:
        with pytest.raises(ingest.DataError, match="video_clock"):
            samples(config_for(root))
    entry = {"path": root, "video_clock": "file" if spare else None}
    assert_shows_its_row(samples(config_for(entry)))


ENTRY_FAULTS = {
    "no video place": dict.fromkeys([FILE, START, END]),
    "no start": {START: None},
    "ends before it starts": {END: 0.0},
    "no data file": {"data/file_index": None},
    "no length": {"length": None},
    "negative length": {"length": -1},
}


@pytest.mark.parametrize("changes", ENTRY_FAULTS.values(), ids=ENTRY_FAULTS)
def test_a_faulty_entry_affects_only_its_episode(tmp_path, changes):
    root = write_marked(tmp_path / "d", [20, 24, 20, 22])
    ffmpeg_over(video_file(root), "-c", "copy", "-frames:v", "64")
    for column, value in changes.items():
        edit_column(episode_table(root), column, with_entry(3, value))
    with pytest.raises(ingest.DataError, match=r"episode 3: .*exclude_episodes"):
        samples(config_for(root))
    assert ingest.check(root).datasets[0].fix == {"exclude_episodes": [3]}
    found = samples(config_for({"path": root, "exclude_episodes": [3]}))
    assert len(found["index"]) == 64
    assert_shows_its_row(found)


def test_a_v2_entry_without_a_length(tmp_path):
    root = write_marked(tmp_path / "d", [5, 6], version="v2.1")
    path = root / "meta/episodes.jsonl"
    path.write_text(path.read_text().replace('"length": 5', '"length": null'))
    with pytest.raises(ingest.DataError, match=r"episode 0: .*episodes.jsonl gives it no length"):
        samples(config_for(root))
    assert len(samples(config_for({"path": root, "episodes": [1]}))["index"]) == 6


@pytest.mark.parametrize("kept", [0, 4, 400])
def test_a_table_that_its_recorder_never_closed(damaged, kept):
    last = episode_table(damaged).with_name("file-001.parquet")
    last.write_bytes(episode_table(damaged).read_bytes()[:kept])
    with pytest.raises(ingest.DataError, match=r"file-001.*recorder dies.*the 7 episodes") as error:
        ingest.describe(config_for(damaged))
    assert "ownload" not in str(error.value)
    (verdict,) = ingest.check(damaged).datasets
    assert verdict.fix == {"skip_unfinished_files": True}
    assert len(samples(config_for({"path": damaged, **verdict.fix}))["index"]) == 300


def test_a_data_file_that_its_recorder_never_closed(tmp_path):
    root = write_marked(tmp_path / "d", [5, 6, 7], episodes_per_data_file=2)
    data_file(root, 1).write_bytes(data_file(root, 1).read_bytes()[:300])
    with pytest.raises(ingest.DataError, match=r"recorder died.*skip_unfinished_files: true"):
        samples(config_for(root))
    config = config_for({"path": root, "skip_unfinished_files": True})
    assert len(samples(config)["index"]) == 11
    assert "data/chunk-000/file-001" in ingest.describe(config)["datasets"][0]["warnings"][0]


def test_a_last_line_that_its_recorder_never_ended(tmp_path):
    root = write_marked(tmp_path / "d", [5, 6], version="v2.1")
    path = root / "meta/episodes.jsonl"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ingest.DataError, match=r"skip_unfinished_files: true .* the 1 episodes"):
        samples(config_for(root))
    assert len(samples(config_for({"path": root, "skip_unfinished_files": True}))["index"]) == 5


def templates(root, **paths):
    edit_json(root / "meta/info.json", lambda info: info.update(paths))


@pytest.mark.parametrize("template", [None, "data/chunk-000/file-000.parquet"])
def test_a_table_without_the_data_files_numbers(marked, damaged, template):
    for column in ("data/chunk_index", "data/file_index"):
        edit_column(episode_table(damaged), column, None)
    if template:
        templates(damaged, data_path=template)
    np.testing.assert_equal(in_order(config_for(damaged)), in_order(config_for(marked)))


def test_two_data_files_need_their_numbers_in_the_table(tmp_path):
    root = write_marked(tmp_path / "d", [5, 6], episodes_per_data_file=1)
    edit_column(episode_table(root), "data/file_index", None)
    with pytest.raises(ingest.DataError, match=r"needs \{file_index\}") as error:
        samples(config_for(root))
    assert "camera" not in str(error.value)


@pytest.mark.parametrize(
    ("chunk", "file"),
    [("chunk", "file"), ("episode_chunk", "file_id"), ("shard", "part"), ("chunk_index", "n")],
)
def test_a_template_with_other_names_for_the_numbers(marked, damaged, chunk, file):
    name = f"chunk-{{{chunk}:03d}}/file-{{{file}:03d}}"
    templates(damaged, data_path=f"data/{name}.parquet", video_path=f"videos/{TOP}/{name}.mp4")
    edit_json(damaged / "meta/info.json", lambda info: info.update(chunks_size=2))
    np.testing.assert_equal(in_order(config_for(damaged)), in_order(config_for(marked)))


def test_a_template_with_two_readings_is_refused(tmp_path):
    root = write_marked(tmp_path / "d", [5, 5], episodes_per_video_file=1)
    put(root, files=[1, 0])
    templates(root, video_path="videos/{video_key}/chunk-000/file-{n:03d}.mp4")
    with pytest.raises(ingest.DataError, match=r"needs \{n\}.* several ways"):
        samples(config_for(root))


def test_an_episode_that_is_listed_twice(marked, damaged):
    again = episode_table(damaged).with_name("file-001.parquet")
    pq.write_table(pq.read_table(episode_table(damaged)).take([6, 1]), again)
    np.testing.assert_equal(in_order(config_for(damaged)), in_order(config_for(marked)))
    edit_column(again, "length", with_entry(0, 63))
    with pytest.raises(ingest.DataError, match=r"episode 6: .*file-000.* and .*file-001.* length"):
        samples(config_for(damaged))
    (verdict,) = ingest.check(damaged).datasets
    assert verdict.fix == {"exclude_episodes": [6]}
    assert_shows_its_row(samples(config_for({"path": damaged, **verdict.fix})))


def test_a_v2_episode_that_is_listed_twice(tmp_path):
    root = write_marked(tmp_path / "d", [5, 6], version="v2.1")
    path = root / "meta/episodes.jsonl"
    path.write_text(path.read_text() * 2)
    assert len(samples(config_for(root))["index"]) == 11
    path.write_text(path.read_text().replace("task 1", "another", 1))
    with pytest.raises(ingest.DataError, match=r"episode 1: .*episodes\.jsonl.* differ in tasks"):
        samples(config_for(root))


def test_modality_json_names_an_absent_camera(damaged):
    content = {"video": {"webcam": {"original_key": "observation.images.webcam"}}}
    (damaged / "meta/modality.json").write_text(json.dumps(content))
    message = f"maps to 'observation.images.webcam'.* Did you mean '{re.escape(TOP)}'"
    with pytest.raises(ingest.ConfigError, match=message):
        ingest.describe(config_for(damaged, {"camera": {"source": "video.webcam"}}))


def test_the_table_is_read_once_for_files_without_task_index(tmp_path):
    root = write_marked(tmp_path / "d", [5, 6, 7])
    edit_column(data_file(root), "task_index", None)
    from ingest.catalog import open_catalog
    from ingest.samples.read.reader import Reader

    catalog = open_catalog(config_for(root, NUMBERS))
    shutil.rmtree(root / "meta")
    episodes = [Reader(catalog).episode(catalog.datasets[0], row) for row in range(3)]
    assert [episode.rows.values["task_index"][0] for episode in episodes] == [0, 1, 2]


def test_features_that_cannot_be_delivered_are_named(damaged, caplog, monkeypatch):
    language = {"language_events": {"dtype": "language", "shape": [1]}}
    edit_json(damaged / "meta/info.json", lambda info: info["features"].update(language))
    table = pq.read_table(data_file(damaged))
    pq.write_table(table.append_column("language_events", pa.nulls(300)), data_file(damaged))
    config = config_for(damaged)
    assert ingest.describe(config)["datasets"][0]["left_out"] == ["language_events"]
    report = ingest.check(config)
    assert report.usable and "'language_events'" in report.datasets[0].warnings[0].message
    for start in (
        ingest.dataset,
        ingest.loader,
        lambda c: ingest.prepare(c, damaged.parent / "out"),
    ):
        caplog.clear()
        start(config)
        assert caplog.text.count("'language_events' has the type 'language'") == 1
    caplog.clear()
    ingest.dataset(config_for(damaged, NUMBERS))
    assert not caplog.text
