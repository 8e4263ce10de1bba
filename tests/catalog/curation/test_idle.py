import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ingest
from ingest.catalog.curation.idle import moving_rows
from ingest.config.curation import DropIdle
from tests.catalog.curation.support import kept


def by_openpis_rule(values):
    """The rule of openpi's filter for DROID, row by row."""
    is_still = [False] + [all(abs(b - a) < 1e-3) for a, b in itertools.pairwise(values)]
    is_idle = []
    for still, group in itertools.groupby(is_still):
        count = len(list(group))
        is_idle += [still and count >= 7] * count
    rows = []
    for idle, group in itertools.groupby(range(len(values)), is_idle.__getitem__):
        if not idle and len(stretch := list(group)) >= 16:
            rows += stretch[:-10]
    return rows


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from([0, 9e-4, 2e-3]), st.integers(1, 20)), min_size=1))
def test_the_defaults_are_openpis_filter(stretches):
    steps = np.array([[0, step] for step, count in stretches for _ in range(count)])
    values = np.cumsum(steps, axis=0)
    twice = np.concatenate([values, values + values[-1]])
    found = moving_rows(twice, DropIdle(stream="actions"), np.array([len(values)] * 2))
    for episode, flags in zip(np.split(twice, 2), np.split(found, 2), strict=True):
        assert np.flatnonzero(flags).tolist() == by_openpis_rule(episode)


def test_a_stream_or_a_stored_column_is_watched(tmp_path):
    action = np.stack([np.clip(np.arange(60), 10, 45), np.arange(60)], axis=1).astype(np.float32)
    ingest.write_dataset(tmp_path, [{"action": action, "observation.state": action}], 30)
    for stream in ("actions", "observation.state"):
        rule = {"stream": stream, "dims": [0], "trim_end": 0}
        assert kept(tmp_path, drop_idle=rule) == [(0, row) for row in range(11, 46)]
    assert len(kept(tmp_path, drop_idle={"stream": "actions", "trim_end": 0})) == 60
    with pytest.raises(ingest.ConfigError, match="drop_idle finds no stretch"):
        kept(tmp_path, drop_idle={"stream": "actions", "threshold": 5})
    with pytest.raises(ingest.ConfigError, match=r"drop_idle.stream is 'acton'.*'action'"):
        kept(tmp_path, drop_idle={"stream": "acton"})
