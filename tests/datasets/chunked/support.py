"""Reads HDF5 and Zarr recordings whose numbers and pictures say which row they are."""

import numpy as np
import pytest

from ingest.catalog import open_catalog
from ingest.errors import DataError
from ingest.samples.report import Report
from tests.support import assert_shows_its_row, config_for, in_order

LENGTHS = [9, 21, 1, 12]


def config_of(path, camera, action="action", *overrides, **dataset):
    """Returns a config with the streams `top` and `action`, at 10 fps unless `fps` is given."""
    streams = {"action": {"source": action}} | ({"top": {"source": camera}} if camera else {})
    return config_for({"path": path, "fps": 10} | dataset, streams, *overrides)


def opened(config):
    return open_catalog(config, "train").datasets[0]


def assert_right(config, lengths=LENGTHS, **options):
    """Asserts that a pass has each row once, with its own picture and action. Returns the pass."""
    found = in_order(config, **options)
    rows = [[episode, frame] for episode, length in enumerate(lengths) for frame in range(length)]
    assert np.stack([found["episode_index"], found["frame_index"]], 1).tolist() == rows
    assert found["action"][:, :2].tolist() == rows
    if "top" in found:
        assert_shows_its_row(found, "top")
    return found


def assert_refused(config, episode, *words, lengths=LENGTHS):
    """Asserts that one episode is named with `words`, and that `on_error: skip` spares the rest."""
    with pytest.raises(DataError, match=rf"episode {episode}\b") as caught:
        in_order(config)
    assert all(word in str(caught.value) for word in words), caught.value
    skipping = config.replace({"mixture.on_error": "skip"})
    rest = [length * (number != episode) for number, length in enumerate(lengths)]
    assert_right(skipping, rest, report=Report())
