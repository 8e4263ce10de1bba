"""Episodes that are listed with the length 0."""

import json
import shutil

import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import ingest
from tests.datasets.test_lance import as_lance
from tests.support import (
    TOP,
    assert_shows_its_row,
    config_for,
    data_file,
    edit_column,
    episode_table,
    in_order,
    video_file,
    with_entry,
    write_marked,
)

VERSIONS = ["v2.0", "v2.1", "v3.0"]


def listed_as_empty(root, *episodes):
    lines = root / "meta/episodes.jsonl"
    for episode in episodes:
        if not lines.exists():
            edit_column(episode_table(root), "length", with_entry(episode, 0))
            continue
        entries = [json.loads(line) for line in lines.read_text().splitlines()]
        entries[episode]["length"] = 0
        lines.write_text("\n".join(map(json.dumps, entries)))
    return root


@pytest.mark.parametrize("episodes", [[1], [0, 1, 2]])
@pytest.mark.parametrize("version", VERSIONS)
def test_stored_rows_override_a_listed_length_of_zero(tmp_path, version, episodes):
    root = listed_as_empty(write_marked(tmp_path / "d", [4, 6, 5], version=version), *episodes)
    found = in_order(config_for(root))
    assert found["index"].tolist() == list(range(15))
    assert_shows_its_row(found)


def test_an_unlisted_length_extends_a_video_span_of_zero(tmp_path):
    root = listed_as_empty(write_marked(tmp_path / "d", [4, 6, 5]), 1)
    edit_column(episode_table(root), f"videos/{TOP}/to_timestamp", with_entry(1, 4 / 30))
    found = in_order(config_for(root))
    assert len(found["index"]) == 15
    assert_shows_its_row(found)


@pytest.mark.parametrize("episodes", [None, [1]])
def test_unlisted_rows_never_get_the_next_episodes_frames(tmp_path, episodes):
    root = listed_as_empty(write_marked(tmp_path / "d", [4, 6, 8]), 1)
    shutil.copy(video_file(write_marked(tmp_path / "e", [4, 8])), video_file(root))
    for name, frames in {"from": [0, 4, 4], "to": [4, 4, 12]}.items():
        column = f"videos/{TOP}/{name}_timestamp"
        edit_column(episode_table(root), column, lambda _, counts=frames: [n / 30 for n in counts])
    with pytest.raises(ingest.DataError, match="overlap"):
        in_order(config_for({"path": root, "episodes": episodes}))
    assert len(in_order(config_for({"path": root, "exclude_episodes": [1]}))["index"]) == 12


def test_check_counts_unlisted_rows_and_warns(tmp_path):
    root = listed_as_empty(write_marked(tmp_path / "d", [4, 6, 5]), 1)
    (verdict,) = ingest.check(root).datasets
    assert (verdict.frames, verdict.faults) == (15, [])
    assert "length 0 to the episodes [1], but they have rows" in verdict.warnings[0].message
    assert len(in_order(config_for({"path": root, "exclude_episodes": [1]}))["index"]) == 9


def test_unlisted_rows_without_an_episode_index(tmp_path):
    root = listed_as_empty(write_marked(tmp_path / "d", [4, 6], version="v2.1"), 1)
    edit_column(data_file(root, 1), "episode_index", None)
    assert in_order(config_for(root))["episode_index"].tolist() == [0] * 4 + [1] * 6


def test_unlisted_rows_in_lance(tmp_path):
    root = as_lance(listed_as_empty(write_marked(tmp_path / "d", [4, 6, 5]), 1), tmp_path / "e")
    assert in_order(config_for(root))["index"].tolist() == list(range(15))


def test_unlisted_rows_are_refused_if_the_entry_names_no_file(tmp_path):
    root = listed_as_empty(write_marked(tmp_path / "d", [4, 6, 5]), 1)
    edit_column(episode_table(root), "data/file_index", with_entry(1, None))
    with pytest.raises(ingest.DataError, match=r"episode 1: .*which file holds its data"):
        in_order(config_for(root))


@pytest.mark.parametrize(("version", "has_file"), [("v2.1", False), ("v2.1", True), ("v3.0", True)])
def test_an_episode_without_rows_is_no_fault(tmp_path, version, has_file):
    root = listed_as_empty(write_marked(tmp_path / "d", [4, 6, 5], cameras=(), version=version), 1)
    path = data_file(root, 0 if version == "v3.0" else 1)
    pq.write_table(pq.read_table(path).filter(pc.field("episode_index") != 1), path)
    if not has_file:
        path.unlink()
    assert in_order(config_for(root))["episode_index"].tolist() == [0] * 4 + [2] * 5
    (verdict,) = ingest.check(root).datasets
    assert (verdict.faults, verdict.warnings) == ([], [])
