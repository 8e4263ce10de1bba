import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ingest
from ingest.config.tables import TableConfig
from ingest.datasets.tables.table_files import parse_table, text_column_warning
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
        SEMICOLONS.encode(),
        SEMICOLONS.replace("0,5", "0.5").replace("1,", "1.").encode(),
        SEMICOLONS.replace(";", "\t").encode("utf-16"),
        CLEAN.replace("0.5", '"0,5"').replace("1.25", '"1,25"').encode(),
        CLEAN.replace("\n", "\n  \n").encode(),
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
        ("episode_index,x\n0,1\n1,２\n2,3\n", "since it has '２'"),
        ("episode_index,x\n0,1\n1,−2\n", "since it has '−2'"),
        ("episode_index,x\n", "no rows"),
        ("", "empty"),
        (",,\n,,\n", "empty"),
        ("PK\3\4", "Save it as CSV"),
    ],
)
def test_a_faulty_table_is_refused(root, content, words):
    (root / "labels.csv").write_text(content)
    with pytest.raises(ingest.IngestError, match=words):
        kept(root, tables={"labels": "labels.csv"}, where="labels.x > 0")


@pytest.mark.parametrize(
    ("encoding", "note"), [("cp1252", "café"), ("gbk", "成功"), ("cp1251", "успех")]
)
def test_a_code_page_is_named_and_never_guessed(labelled, tmp_path, encoding, note):
    (path := tmp_path / "labels.csv").write_bytes(f"episode_index;note\n1;{note}".encode(encoding))
    where = f"frame_index = 0 AND labels.note = '{note}'"
    with pytest.raises(ingest.DataError, match=r"not UTF-8: line 2 .*encoding: cp1252"):
        kept(labelled, tables={"labels": path}, where=where)
    assert kept(labelled, tables={"labels": {"path": path, "encoding": encoding}}, where=where) == [
        (1, 0)
    ]


def column_of(cells, delimiter, /, **settings):
    rows = "".join(f'{episode}{delimiter}"{cell}"\n' for episode, cell in enumerate(cells))
    content = f"episode_index{delimiter}x\n{rows}".encode()
    return parse_table(content, "labels.csv", TableConfig(path="labels.csv", **settings))["x"]


@pytest.mark.parametrize(
    ("cells", "delimiter", "settings"),
    [
        (["1,250", "980"], ",", {"thousands": ","}),
        (["1,250", "980"], "\t", {"thousands": ","}),
        (["1.250", "980"], ";", {"thousands": "."}),
        (["1.250,0", "980"], ";", {"decimal_separator": ",", "thousands": "."}),
        (["1,250.0", "980"], ";", {"thousands": ","}),
        (["1'250.0", "980"], ";", {"thousands": "'"}),
        (["1 250,0", "980"], ";", {"thousands": " "}),
        (["1\xa0250,0", "980"], ";", {"thousands": " "}),
    ],
)
def test_thousands_stay_text_until_their_separator_is_named(cells, delimiter, settings):
    text = column_of(cells, delimiter)
    assert text.to_pylist() == cells
    assert "thousands:" in text_column_warning("x", text, "labels.csv")
    assert column_of(cells, delimiter, **settings).to_pylist() == [1250, 980]


@pytest.mark.parametrize(
    ("cells", "delimiter", "settings", "expected"),
    [
        (["1,250", "-2"], ";", {}, [1.25, -2]),
        (["1.250", "-2"], ",", {}, [1.25, -2]),
        (["1,250", "-2"], "\t", {"decimal_separator": ","}, [1.25, -2]),
        (["1.250", "-2"], ";", {"decimal_separator": "."}, [1.25, -2]),
        (["0,5", "n/a", "", "#N/A"], ";", {}, [0.5, None, None, None]),
        (["none", "NA", "slip"], ",", {}, ["none", "NA", "slip"]),
        (["yes", "no", "none"], ",", {}, ["yes", "no", "none"]),
        ([" 0,5 ", " n/a ", "   "], ";", {}, [0.5, None, None]),
        (["007", "008"], ",", {}, ["007", "008"]),
        (["0,5", "2"], ":", {"delimiter": ":"}, [0.5, 2]),
    ],
)
def test_cells_are_typed_by_their_whole_column(cells, delimiter, settings, expected):
    assert column_of(cells, delimiter, **settings).to_pylist() == expected


def test_a_weight_that_may_be_in_thousands_is_refused(root):
    (root / "labels.csv").write_text("episode_index;x\n0;1.250\n1;980\n2;1\n3;1\n")
    with pytest.raises(ingest.ConfigError, match=r"'1\.250'.*thousands"):
        kept(root, tables={"labels": "labels.csv"}, frame_weight="labels.x")


def test_cached_results_follow_a_tables_settings(root):
    (root / "labels.csv").write_text("By episode_index\nepisode_index;x\n0;1.250\n1;980\n")
    table, where = {"path": "labels.csv", "skip": 1}, "frame_index = 0 AND labels.x > 1000"
    assert kept(root, tables={"labels": table | {"thousands": "."}}, where=where) == [(0, 0)]
    with pytest.raises(ingest.ConfigError):  # No frame is left.
        kept(root, tables={"labels": table | {"decimal_separator": "."}}, where=where)


def test_a_tables_settings_are_saved_as_they_were_given(root, tmp_path):
    tables = {"a": "a.csv", "b": {"path": "b.csv", "encoding": "gbk", "skip": 0}}
    config = config_with(root, NUMBERS, tables=tables)
    ingest.save_config(config, tmp_path / "saved.yaml")
    assert ingest.load_config(tmp_path / "saved.yaml") == config
    assert config.model_dump()["mixture"]["datasets"][0]["tables"] == tables
    with pytest.raises(ingest.ConfigError, match=r"tables\.b\.encoding: is no text encoding"):
        config_with(root, NUMBERS, tables={"b": {"path": "b.csv", "encoding": "base64"}})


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
