"""What we write has the statistics that LeRobot trains with, and that its tools recombine."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

import ingest
from tests.jobs.support import config_for
from tests.support import DEPTH, TOP, episode_table, in_order, with_images, write_marked

NAMES = {"min", "max", "mean", "std", "count", "q01", "q10", "q50", "q90", "q99"}


def stats_of(root):
    return json.loads((root / "meta/stats.json").read_text())


def prepared(source, tmp_path):
    ingest.prepare(config_for(source), tmp_path / "out")
    return tmp_path / "out" / source.name


@pytest.mark.parametrize("writer", ["write_dataset", "prepare"])
def test_each_dataset_and_episode_has_them(tmp_path, writer):
    root = write_marked(tmp_path / "d", [400, 300, 1, 350])
    root = prepared(root, tmp_path) if writer == "prepare" else root
    found, stats = in_order(config_for(root)), stats_of(root)
    assert set(stats) == set(json.loads((root / "meta/info.json").read_text())["features"])
    assert all(set(feature) == NAMES and feature["count"] == [1051] for feature in stats.values())
    action = found["action"].astype(float)
    np.testing.assert_allclose(stats["action"]["std"], action.std(0))
    for level in (1, 10, 50, 90, 99):
        np.testing.assert_allclose(stats["action"][f"q{level:02}"], np.percentile(action, level, 0))
    assert np.shape(stats[TOP]["q99"]) == (3, 1, 1)
    np.testing.assert_allclose(stats[TOP]["mean"], found[TOP].mean() / 255, atol=0.02)
    second = pq.read_table(episode_table(root)).to_pylist()[1]
    assert second["stats/action/count"] == second[f"stats/{TOP}/count"] == [300]
    np.testing.assert_allclose(second["stats/action/q99"], np.percentile(action[400:700], 99, 0))


def test_a_prepared_video_declares_an_encoding_that_lerobot_can_cut_it_with(marked, tmp_path):
    info = json.loads((prepared(marked, tmp_path) / "meta/info.json").read_text())
    assert info["features"][TOP]["info"]["video.pix_fmt"] == "yuv444p"


def test_depth_video_has_lerobots_own_statistics(data, tmp_path):
    ours, theirs = (
        stats_of(prepared(data / "rgbd", tmp_path))[DEPTH],
        stats_of(data / "rgbd")[DEPTH],
    )
    for name in ("mean", "std", "min", "max"):
        np.testing.assert_allclose(ours[name], theirs[name], rtol=0.05)


@pytest.mark.parametrize(("value", "kind"), [(np.uint16(1500), "png"), (np.float32(1.5), "tiff")])
def test_depth_statistics_are_in_the_stored_unit(tmp_path, value, kind):
    root = write_marked(tmp_path / "d", [4])
    with_images(root, DEPTH, np.full((4, 8, 8), value), kind, info={"is_depth_map": True})
    assert stats_of(prepared(root, tmp_path))[DEPTH]["mean"] == [[[value]]]


def test_version_2_1_lists_each_episodes(tmp_path):
    root = write_marked(tmp_path / "d", [3, 4], version="v2.1")
    lines = (root / "meta/episodes_stats.jsonl").read_text().splitlines()
    assert [json.loads(line)["stats"]["action"]["count"] for line in lines] == [[3], [4]]
