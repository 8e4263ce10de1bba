"""The jobs give the same results on Ray as in one process, where the other tests run them."""

import numpy as np
import pytest

import ingest
from tests.formats.hdf5 import write_aloha
from tests.jobs.check.pictures.planting import STATE, drawn_episode, late
from tests.support import (
    TOP,
    assert_shows_its_row,
    config_for,
    data_file,
    edit_column,
    in_order,
    with_entry,
)


def test_check_stats_and_prepare(tmp_path, cluster):
    root = tmp_path / "d"
    ingest.write_dataset(root, [late(drawn_episode(seed), 2) for seed in range(5)], 30)
    edit_column(data_file(root), STATE, with_entry(4, [float("nan")] * 4))
    report = ingest.check(config_for(root, decode_workers=2), sync=True).to_dict()
    here = ingest.check(root, sync=True).to_dict()
    assert report | {"suggestion": ""} == here | {"suggestion": ""}  # That is the whole config.
    (dataset,) = report["datasets"]
    assert dataset["fix"] == {"frame_ranges": {0: [[0, 4], [5, 160]]}}
    assert dataset["camera_lag"][TOP]["frames"] == 2
    with pytest.raises(ingest.DataError, match="episode 0"):
        ingest.stats(config_for(root, decode_workers=2), tmp_path / "stats.json")

    statistics, samples = [], []
    for workers in (2, None):
        config = config_for({"path": root, "exclude_episodes": [0]}, decode_workers=workers)
        statistics.append(ingest.stats(config, tmp_path / "stats.json"))
        prepared = ingest.prepare(config, tmp_path / f"out-{workers}")
        samples.append(in_order(ingest.load_config(prepared["config"])))
    assert statistics[0] == statistics[1]
    np.testing.assert_equal(*samples)

    recorded = {"path": write_aloha(tmp_path / "aloha", [4, 5]), "fps": 50}
    converted = ingest.prepare(config_for(recorded, decode_workers=2), tmp_path / "converted")
    assert_shows_its_row(in_order(config_for(converted["datasets"][0]["path"])))
