"""`camera_lag` pairs row n with frame n + lag."""

import itertools

import numpy as np
import pytest

import ingest
from tests.jobs.support import config_for
from tests.support import (
    NUMBERS,
    TOP,
    in_order,
    local_batches,
    read_marks,
    write_marked,
)

SIDE, LENGTHS = "observation.images.side", [20, 4, 31]
STREAMS = NUMBERS | {"top": {"source": TOP, "offsets": [-2, 0, 2]}, "side": {"source": SIDE}}
LAGS = {TOP: 3, SIDE: -1}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_marked(tmp_path_factory.mktemp("lag"), LENGTHS, cameras=(TOP, SIDE))


def assert_corrected(found):
    episodes, rows = found["state"][:, :2].astype(int).T
    assert rows.tolist() == [*range(1, 17), *range(1, 28)]
    np.testing.assert_array_equal(read_marks(found["side"])[:, 0], rows - 1)
    wanted = rows[:, None] + [-2, 0, 2]
    reached = np.clip(wanted, 0, np.array(LENGTHS)[episodes, None] - 4)
    np.testing.assert_array_equal(read_marks(found["top"])[..., 0], reached + 3)
    np.testing.assert_array_equal(found["top_is_pad"], reached != wanted)
    assert not found["actions_is_pad"].any()


@pytest.mark.parametrize("align", ["timestamp", "row"])
def test_rows_get_their_partners_also_from_a_cache_filled_without_the_lag(root, align):
    in_order(config_for(root, STREAMS), reuses_cache=True)
    config = config_for({"path": root, "camera_lag": LAGS, "align": align}, STREAMS)
    assert_corrected(in_order(config))
    assert_corrected(in_order(config, reuses_cache=True))
    assert ingest.describe(config)["datasets"][0]["dropped"] == {"camera_lag": 12}


def test_a_prepared_dataset_is_corrected_once(root, tmp_path):
    report = ingest.prepare(config_for({"path": root, "camera_lag": LAGS}, STREAMS), tmp_path)
    assert_corrected(in_order(ingest.load_config(report["config"])))


def test_a_run_resumes_with_its_lag_or_another(root):
    config = config_for({"path": root, "camera_lag": LAGS}, STREAMS, passes=1, batch_size=8)
    with local_batches(config) as batches:
        first, state = list(itertools.islice(batches, 2)), batches.state_dict()
    both = [*first, *local_batches(config, state)]
    assert sorted(i for batch in both for i in batch["index"]) == [*range(1, 17), *range(25, 52)]
    other = config_for({"path": root, "camera_lag": {TOP: 2}}, STREAMS, passes=1)
    both = [*first, *local_batches(other, state)]
    assert sorted(i for batch in both for i in batch["index"]) == sorted(in_order(other)["index"])


def test_the_lag_of_an_unused_camera_drops_nothing_and_a_misspelt_one_is_refused(root):
    assert len(ingest.dataset(config_for({"path": root, "camera_lag": LAGS}, NUMBERS))) == 55
    with pytest.raises(ingest.ConfigError, match="camera_lag lists 'top'"):
        ingest.dataset(config_for({"path": root, "camera_lag": {"top": 1}}, STREAMS))
