"""Rows hold numbers as they are stored, whatever type a stream delivers."""

import numpy as np
import pyarrow as pa
import pytest

import ingest
from ingest.catalog import open_catalog
from ingest.datasets.file_cache import FileCache
from ingest.datasets.rows import read_many_rows, read_rows
from tests.support import config_for, data_file, edit_column, edit_json, in_order

WALL = 1_763_000_000.25 + np.arange(6) / 30


def rows_of(entry, key):
    """The key's values in the first episode, by both ways of reading rows."""
    config = config_for(entry, {"x": {"source": key}})
    (dataset,) = open_catalog(config).datasets
    arguments = FileCache(config.loader), dataset.source, dataset.features
    many = read_many_rows(*arguments, np.array([0]), map)
    return [rows.values[key] for rows in (read_rows(*arguments, 0), many) if rows]


@pytest.mark.parametrize(
    ("declared", "stored", "held"),
    [
        ("float64", WALL, "float64"),
        ("float32", WALL, "float64"),
        ("float32", np.arange(6) + 2**24, "float64"),
        ("float64", np.float32(np.arange(6) / 7), "float32"),
        ("uint64", np.arange(6, dtype=np.uint64), "int64"),
        ("uint64", np.arange(6, dtype=np.uint64) + 2**63, "uint64"),
    ],
)
def test_rows_hold_the_stored_values(tmp_path, declared, stored, held):
    root = tmp_path / "d"
    ingest.write_dataset(root, [{"wall": np.zeros(6, np.float32), "task": "push"}], 30)
    edit_column(data_file(root), "wall", lambda _: pa.array(stored))
    edit_json(root / "meta/info.json", lambda info: info["features"]["wall"].update(dtype=declared))
    one, many = rows_of(root, "wall")
    assert one.dtype == many.dtype == held
    assert one.tolist() == many.tolist() == stored.tolist()


def test_float64_timestamps_are_held_as_stored_and_delivered_as_float32(tmp_path):
    root, seconds = tmp_path / "d", np.arange(6) / 30
    ingest.write_dataset(root, [{"action": np.zeros(6, np.float32), "task": "push"}], 30)
    edit_column(data_file(root), "timestamp", lambda _: pa.array(seconds))
    assert [values.tolist() for values in rows_of(root, "timestamp")] == [seconds.tolist()] * 2
    delivered = in_order(config_for(root))["timestamp"]
    np.testing.assert_array_equal(delivered, seconds.astype(np.float32), strict=True)


class Clock(ingest.EpisodeSource):
    def describe(self):
        return {"fps": 30, "features": {"wall": {"dtype": "float64", "shape": [1]}}}

    def list_episodes(self):
        return [{"episode_index": 0, "length": 6, "task": "push"}]

    def read_episode(self, episode_index, keys):
        return {"wall": WALL}


def test_an_episode_source_keeps_float64(tmp_path):
    (values,) = rows_of({"path": tmp_path, "format": f"{__name__}:Clock"}, "wall")
    assert values.tolist() == WALL.tolist()


def test_prepare_joins_episodes_of_unlike_precision(tmp_path):
    root, episode = tmp_path / "d", {"wall": np.zeros((6, 2), np.float32), "task": "push"}
    ingest.write_dataset(root, [episode] * 2, 30, version="v2.1")
    edit_column(data_file(root, 1), "wall", lambda _: [[values, 0.0] for values in WALL])
    streams = {"wall": {"float_dtype": "float64"}}
    made = ingest.prepare(config_for(root, streams), tmp_path / "out")
    found = in_order(ingest.load_config(made["config"]))["wall"]
    assert found[:, 0].tolist() == [0] * 6 + WALL.tolist()
