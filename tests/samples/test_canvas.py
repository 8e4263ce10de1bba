"""Camera arrays are reused, and nothing of what they held reaches a sample."""

import numpy as np
import pytest

from ingest.catalog import Column
from ingest.samples.cameras.canvas import Canvases
from ingest.samples.recycling import Recycler
from ingest.samples.report import Report
from tests.support import TOP, config_for, samples, write_marked


def test_memory_is_used_again_only_when_no_view_of_it_is_left():
    canvases = Canvases({"top": Column((3, 4, 4), "uint8")}, is_channels_last=False)
    first = canvases.take(2)["top"]
    first[...], address, view = 7, first.ctypes.data, first[1, 0]
    del first
    assert canvases.take(2)["top"].ctypes.data != address and (view == 7).all()
    del view
    assert canvases.take(2)["top"].ctypes.data == address and address % 4096 == 0


@pytest.mark.parametrize("window", [{}, {"horizon": 3}])
def test_padding_and_absent_cameras_are_zeros_whatever_the_memory_held(
    tmp_path, monkeypatch, window
):
    roots = [write_marked(tmp_path / "a", [12]), write_marked(tmp_path / "b", [6], cameras=())]
    streams = {
        "state": {"source": "observation.state"},
        "top": {"source": TOP, "size": [48, 48], "optional": True} | window,
    }
    config = config_for(roots, streams, passes=1)
    monkeypatch.setattr(Recycler, "empty", lambda _, shape, dtype: np.zeros(shape, dtype))
    expected = samples(config)
    assert not expected["top"][..., :16, :].any() and expected["top"].any()
    monkeypatch.setattr(Recycler, "empty", lambda _, shape, dtype: np.full(shape, 7, dtype))
    for _ in ("decoded", "cached"):
        found = samples(config, report=(report := Report()), reuses_cache=True)
        np.testing.assert_array_equal(found["top"], expected["top"])
    assert report.cached_frames == report.frames > 0
