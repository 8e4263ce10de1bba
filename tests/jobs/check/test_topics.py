"""`check` reports each topic's rate, gaps and ages, and writes settings with which a bag loads."""

import numpy as np
import pytest

import ingest
from tests.datasets.mcap.support import STATE, TOP, config_of, counting_camera, counting_joints
from tests.formats import mcap
from tests.support import command_here, in_order, saved

GRIP = {"grip": {"source": "/grip.data"}}


def write(path, *more, pause=(0, 0)):
    camera = mcap.shifted(counting_camera(mcap.times(50, 25)), log_s=0.04)
    del camera[slice(*pause)]
    return mcap.write_bag(path, camera, counting_joints(mcap.times(200, 100)), *more)


def test_a_gap_costs_only_its_samples_and_does_not_raise_the_limit(tmp_path):
    battery = mcap.floats("/battery", [[1], [2]], mcap.times(2, 1))
    for episode in range(6):
        write(tmp_path / f"bags/{episode}.mcap", battery, pause=(20, 30 if episode == 4 else 20))
    streams = {"top": TOP["top"] | {"history": 2}, "actions": STATE["state"]}
    path = saved(config_of(tmp_path / "bags", streams, fps=25), tmp_path)
    (report,) = ingest.check(path).datasets
    camera = report.topics[mcap.CAMERA]
    assert (camera["gaps"], camera["longest_gap_episode"], camera["stale_rows"]) == (1, 4, 8)
    figures = [camera[k] for k in ("rate_hz", "usual_rate_hz", "longest_gap_s", "oldest_s")]
    assert figures == pytest.approx([25 * 284 / 294, 25, 0.44, 0.4])
    assert [(f.kind, f.episode, f.rows) for f in report.faults] == [("stale", 4, [(22, 31)])]

    result = command_here("check", path, "--write")
    assert "/camera/top: 24.15 Hz by stamp, logged 40 ms later; 1 gap in a" in result.output
    assert "/joint_states: 100 Hz by stamp; no gaps; age usually 0 ms" in result.output
    assert "not in use: /battery 1 Hz" in result.output
    (entry,) = (config := ingest.load_config(path)).mixture.datasets
    assert (entry.max_age_s, entry.frame_ranges) == (0.1, {4: ((0, 22), (31, 50))})
    assert len(in_order(config)["top"]) == 6 * 50 - 9
    again = ingest.check(config)
    assert again.usable and not again.changes()


@pytest.mark.parametrize(
    ("seconds", "given", "expected"),
    [
        (np.arange(20) / 10, None, 0.25),
        (np.arange(20) / 10, 0.05, 0.25),
        (np.arange(4) / 2, None, {mcap.CAMERA: 0.1, "/grip": 1.2}),
        (np.arange(4) / 2, {"/grip": 0.1}, {"/grip": 1.2}),
        ([0, 0.01, 0.02, 0.03, 0.04, 0.6, 1.2, 1.98], None, {mcap.CAMERA: 0.1, "/grip": 0.76}),
    ],
)
def test_the_limit_follows_slow_and_sporadic_topics(tmp_path, seconds, given, expected):
    stamps = [mcap.START + round(second * 1e9) for second in seconds]
    bag = write(tmp_path / "a.mcap", mcap.floats("/grip", np.c_[seconds], stamps))
    fixed = ingest.check(config_of(bag, TOP | GRIP, fps=25, max_age_s=given)).fixed_config()
    assert fixed.mixture.datasets[0].max_age_s == expected
    assert len(in_order(fixed)["top"]) == 50
