"""`ingest.dataset`."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from torch.utils.data import DataLoader

import ingest
from ingest.video.packets import ClipDecoder
from tests.support import (
    NUMBERS,
    TOP,
    assert_shows_its_row,
    config_for,
    data_file,
    edit_column,
    in_order,
    joined,
    saved,
    with_entry,
)


@pytest.fixture
def config(marked):
    return config_for([{"path": marked, "episodes": [3]}, marked], NUMBERS | {TOP: {}})


def test_the_samples_are_the_streams(config):
    samples, expected = ingest.dataset(config), in_order(config) | {"position": np.full(337, -1)}
    assert len(samples) == 337
    wanted = [336, 0, 40, 40, np.int64(7)]
    for index, sample in zip(
        [*wanted, -1], [*samples.__getitems__(wanted), samples[-1]], strict=True
    ):
        np.testing.assert_equal(sample, {key: values[index] for key, values in expected.items()})
    with pytest.raises(IndexError, match="337 frames"):
        samples[337]
    assert pickle.loads(pickle.dumps(samples))[5]["task"] == expected["task"][5]


def test_neighbours_share_a_gop(config, monkeypatch):
    clips, frames = [], ClipDecoder.frames
    monkeypatch.setattr(
        ClipDecoder, "frames", lambda self, clip: clips.append(clip) or frames(self, clip)
    )
    ingest.dataset(config).__getitems__([37, 38, 39, 40])
    assert len(clips) == 2


def test_a_plain_dataloader_with_workers(config):
    samples = ingest.dataset(config)
    assert samples[0]["frame_index"] == 0  # The workers are forked from a process that has decoded.
    found = joined(DataLoader(samples, 64, shuffle=True, num_workers=2, timeout=60))
    assert len(set(zip(found["dataset_index"], found["index"], strict=True))) == 337
    assert_shows_its_row(found)


def test_no_other_sample_stands_in_for_a_faulty_one(damaged):
    edit_column(data_file(damaged), "timestamp", with_entry(46, 9.0))
    samples = ingest.dataset(config_for(damaged, NUMBERS, "mixture.on_error=skip"))
    with pytest.raises(ingest.DataError, match="episode 1"):
        samples.__getitems__([0, 50])
    assert samples[101]["episode_index"] == 2


def test_it_loads_no_ray(marked, tmp_path):
    script = "import sys, ingest; ingest.dataset(ingest.load_config(sys.argv[1]))[3]"
    script += "; print(*sys.modules)"
    line = [sys.executable, "-c", script, saved(config_for(marked, NUMBERS), tmp_path)]
    assert "ray" not in subprocess.check_output(line, text=True).split()
