"""An `OpenMixture` gives what the functions that open the datasets anew do."""

import numpy as np
import pytest

import ingest
from tests.support import NUMBERS, TOP, config_for


@pytest.fixture
def config(marked):
    settings = "mixture.validation_fraction=0.3", "mixture.where=frame_index > 2"
    return config_for(marked, NUMBERS | {TOP: {}}, *settings, decode_workers=0, passes=1)


@pytest.mark.parametrize("split", ["train", "validation"])
@pytest.mark.parametrize(
    ("changes", "stays_open"),
    [
        ({}, True),
        ({"loader.seed": 5, "loader.batch_size": 7, "train.steps": 1}, True),
        ({"sample.hook": "tests.plugins:note_width"}, True),
        ({"mixture.where": "frame_index > 9"}, False),
        ({"sample.streams.actions.horizon": 2}, False),
    ],
)
def test_it_describes_and_delivers_the_same(config, split, changes, stays_open):
    first, changed = ingest.OpenMixture(config), config.replace(changes)
    mixture = first.with_config(changed)
    assert (mixture._datasets is first._datasets) == stays_open
    assert mixture.describe(split=split) == ingest.describe(changed, split=split)
    with mixture.batches(split=split, format="numpy") as batches:
        found = list(batches)
    np.testing.assert_equal(found, list(ingest.loader(changed, split=split, format="numpy")))


def test_it_resumes_a_state_that_fits(config):
    mixture = ingest.OpenMixture(config)
    with mixture.batches() as batches:
        positions, state = next(batches)["position"].tolist(), batches.state_dict()
    positions += [p for batch in mixture.batches(state=state) for p in batch["position"].tolist()]
    assert sorted(positions) == list(range(mixture.describe()["frames"]))
    mixture.with_config(config.replace({"mixture.where": None})).validate(state=state)
    with pytest.raises(ingest.ConfigError, match=r"loader\.seed"):
        mixture.with_config(config.replace({"loader.seed": 99})).validate(state=state)


def test_it_refuses_to_give_each_rank_all_samples(config, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ingest.ConfigError, match="one of several ranks"):
        ingest.OpenMixture(config).batches()
