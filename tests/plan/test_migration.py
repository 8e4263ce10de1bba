"""Data states of older releases resume with exactly the samples that they had not delivered."""

import itertools
import json

import pytest

import ingest
from ingest.plan.state_io import read_loader_state, read_state
from tests.support import NUMBERS, ROOT, config_for, local_loader

STORED = ROOT / "tests/stored"


@pytest.fixture
def stored():
    """Two ranks' separate states of 300 frames in blocks of 64. Rank 0 has begun the last round."""
    return json.loads((STORED / "loader-1.json").read_text())


def resume(config, state, rank, world_size, batches=None):
    """Returns the indices of the next batches, and the state after them."""
    loader = local_loader(config, rank, world_size)
    loader.load_state_dict(state)
    seen = [i for batch in itertools.islice(loader, batches) for i in batch["index"].tolist()]
    return seen, json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize(
    ("batch_size", "bounds"), [(32, (256, 288, 300)), (8, (256, 280, 300)), (64, (256, 300, 300))]
)
def test_the_last_round_was_dealt_in_whole_batches(stored, batch_size, bounds):
    assert read_loader_state(stored["states"][1], batch_size).last_round == bounds


@pytest.mark.parametrize("is_merged_alone", [False, True])
def test_each_rank_finishes_its_old_block_through_further_resumes(marked, stored, is_merged_alone):
    config, seen = config_for(marked, NUMBERS, passes=1), stored["delivered"]
    first, second = stored["states"]
    seen += resume(config, first, 0, 2)[0]
    for batches in (2, None):
        state = ingest.merge_states([second]) if is_merged_alone else second
        indices, second = resume(config, state, 1, 2, batches)
        seen += indices
    assert sorted(seen) == list(range(300))


def test_all_ranks_states_are_dealt_again_evenly(marked, stored):
    config = config_for(marked, NUMBERS, passes=1)
    seen, state = resume(config, ingest.merge_states(stored["states"]), 0, 1)
    assert sorted(seen + stored["delivered"]) == list(range(300))
    assert read_loader_state(state, 32).last_round is None


def test_stored_keys_are_written_as_they_were_read():
    saved = json.loads((STORED / "split-1/progress.json").read_text())["state"]
    written = read_state(saved).to_dict()["datasets"]["grown"]
    assert written == saved["datasets"]["grown"]
    assert read_loader_state(saved, 8).to_dict() == saved["loader"]
