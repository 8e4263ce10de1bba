import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ingest
from ingest.datasets.tables.table_files import parse_table
from tests.catalog.curation.support import LENGTHS, config_with, frames_where, kept
from tests.support import NUMBERS, in_order

CLEAN = 'episode_index,success,score,note\n0,true,0.5,café\n1,false,1.25,"a, b"\n3,true,2,c\n'
SEMICOLONS = "episode_index;success;score;note\n0;TRUE;0,5;café\n1;FALSE;1,25;a, b\n3;TRUE;2;c\n"
EPISODE, ROW = np.array(frames_where(lambda e, row: True)).T


@pytest.fixture
def root(labelled, tmp_path):
    return shutil.copytree(labelled, tmp_path / "copy")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.encode("cp1252"),
        SEMICOLONS.encode("cp1252"),
        f"sep=;\n{SEMICOLONS}".encode(),
        SEMICOLONS.replace(";", "\t").replace("0,5", "0.5").replace("1,", "1.").encode("utf-16"),
        (CLEAN.replace("\n", ",,\n") + ",,,,,\n\n").encode(),
        CLEAN.replace("\n0,", "\n0.0,").replace(",score", ", score ").encode(),
        CLEAN.replace(",true,", ", true, ").encode(),
        f"Labels of the first round,,,\n\n{CLEAN}".encode(),
        CLEAN.replace("episode_index", "Episode_Index").encode(),
    ],
)
def test_a_csv_reads_alike_however_it_was_saved(labelled, tmp_path, content):
    (path := tmp_path / "labels.csv").write_bytes(content)
    streams = {name: {"source": f"labels.{name}"} for name in ("success", "score", "note")}
    settings = {"tables": {"labels": str(path)}, "where": "frame_index = 0 AND labels.score > 0"}
    found = in_order(config_with(labelled, streams, **settings))
    assert found["episode_index"].tolist() == [0, 1, 3]
    assert found["success"].tolist() == [True, False, True]
    assert found["score"].tolist() == [0.5, 1.25, 2]
    assert found["note"].tolist() == ["café", "a, b", "c"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("episode_index,x\n0,1\n1,1\n1,0\n", "doubled keys in 1 .*episode_index 1"),
        ("episode_index,frame_index,x\n0,4,1\n0,4,1\n", "doubled .*frame_index 4"),
        ("episode,x\n0,1\n", "no column episode_index"),
        ("episode_index,x\n0,1\n,1\n", "Row 2 .*whole number"),
        ("episode_index,x\n0.5,1\n", "Row 1 .*whole number"),
        ("episode_index,x\nfirst,1\n", "no number"),
        ("episode_index,x\n0,1\n1,1,5\n2,1\n", "cells"),
        ("episode_index,x,x\n0,1,2\n", "'x' twice"),
        (
            'episode_index,x\n0,"1,234"\n1,"2,500"\n',
            "'x' of .* is read as text, since it has '1,234'",
        ),
        ("episode_index,x\n0,1\n1,#DIV/0!\n2,3\n", "since it has '#DIV/0!'"),
        ("episode_index,x\n", "no rows"),
        ("", "empty"),
        ("PK\3\4", "Save it as CSV"),
    ],
)
def test_a_faulty_table_is_refused(root, content, words):
    (root / "labels.csv").write_text(content)
    with pytest.raises(ingest.IngestError, match=words):
        kept(root, tables={"labels": "labels.csv"}, where="labels.x > 0")


@pytest.mark.parametrize(
    "cells",
    ['"1,250.5"\t-2\tn/a', "1.250,5\t\N{MINUS SIGN}2\t", "1\xa0250,5\t-2\t#N/A"],
)
def test_numbers_are_read_as_spreadsheets_write_them(cells):
    rows = [f"{episode};{cell}\n  \n" for episode, cell in enumerate(cells.split("\t"))]
    table = parse_table(f"episode_index;x\n{''.join(rows)}".encode(), "labels.csv")
    assert table["x"].to_pylist() == [1250.5, -2, None]


def test_missing_keys_are_reported_and_never_made_up(root):
    (root / "labels.csv").write_text("episode_index,x\n0,1\n1,2\n9,3\n")
    streams = {"x": {"source": "labels.x"}}
    config = config_with(root, streams, tables={"labels": "labels.csv"})
    missing, unknown = ingest.describe(config)["datasets"][0]["warnings"]
    assert "missing rows for 2 of the episodes: 2, 3" in missing and unknown.endswith("lacks: 9.")
    with pytest.raises(ingest.DataError, match=r"'labels.x' has no value"):
        in_order(config)


def test_columns_by_frame_serve_as_streams_with_windows(root):
    embedding = np.stack([EPISODE, ROW, EPISODE * ROW], axis=1).astype(np.float32)
    table = pa.table({"frame_index": ROW, "episode_index": EPISODE, "vector": embedding.tolist()})
    pq.write_table(table.take(np.random.default_rng(0).permutation(len(ROW))), root / "t.parquet")
    streams = {"vector": {"source": "extra.vector", "horizon": 2}}
    found = in_order(config_with(root, streams, tables={"extra": "t.parquet"}))
    np.testing.assert_array_equal(found["vector"][:, 0], embedding)
    last = np.array(LENGTHS)[EPISODE] - 1
    np.testing.assert_array_equal(found["vector"][:, 1, 1], np.minimum(ROW + 1, last))


def test_a_name_in_two_tables_has_to_say_which(root):
    (root / "labels.csv").write_text("episode_index,intervention\n0,true\n")
    tables = {"labels": "labels.csv"}
    with pytest.raises(ingest.ConfigError, match=r"frames.intervention or labels.intervention"):
        kept(root, tables=tables, where="intervention")
    found = kept(root, tables=tables, where="labels.intervention AND frames.intervention")
    assert found == [(0, row) for row in range(10, 15)]


def test_lerobots_scores_are_found_unasked(root):
    (root / "scores").mkdir()
    columns = {"episode_index": EPISODE, "frame_index": ROW, "progress": ROW / 100}
    pq.write_table(pa.table(columns | {"index": np.arange(len(ROW))}), root / "scores/sarm.parquet")
    expected = frames_where(lambda e, row: row > 45)
    assert kept(root, where="progress > 0.455") == kept(root, where="sarm.progress > 0.455")
    assert kept(root, where="progress > 0.455") == expected
    pq.write_table(pa.table(columns | {"index": ROW}), root / "scores/sarm.parquet")
    with pytest.raises(ingest.ConfigError, match="Score the dataset again"):
        kept(root, where="progress > 0.455")


def test_opentaus_advantages_are_found_unasked(root):
    entries = zip(EPISODE.tolist(), ROW.tolist(), strict=True)
    advantages = {f"{e},{float(np.float32(row / 30))}": row - 30.0 for e, row in entries}
    (root / "meta/advantages.json").write_text(json.dumps(advantages))
    streams = NUMBERS | {"advantage": {"source": "advantages.advantage"}}
    found = in_order(config_with(root, streams, where="advantage > 0"))
    assert len(found["advantage"]) == sum(LENGTHS) - 4 * 31
    np.testing.assert_array_equal(found["advantage"], found["frame_index"] - 30)
