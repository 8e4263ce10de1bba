"""Batches and their data state, on blocks that come from no Ray."""

import itertools
import json

import numpy as np
import pytest

import ingest
from ingest.delivery.batching import next_batch_size
from tests.support import (
    NUMBERS,
    config_for,
    data_file,
    edit_column,
    joined,
    local_batches,
    with_entry,
)


@pytest.fixture
def config(marked):
    return config_for(marked, NUMBERS, passes=3, block_size=48)


def test_merged_states_resume_with_another_number_of_ranks(config):
    seen, states = [], []
    for rank in range(3):
        with local_batches(config, rank=rank, world_size=3) as batches:
            seen += itertools.islice(batches, 2 + rank)
            states.append(json.loads(json.dumps(batches.state_dict())))
            with pytest.raises(ingest.ConfigError, match=r"all_ranks needs torch\.distributed"):
                batches.state_dict(all_ranks=True)
    for rank in range(2):
        seen += local_batches(config, ingest.merge_states(states), rank, 2)
    assert sorted(joined(seen)["position"]) == list(range(900))


def test_skipped_samples_count_as_done(damaged):
    edit_column(data_file(damaged), "timestamp", with_entry(46, 9.0))
    config = config_for(damaged, NUMBERS, passes=1, shuffle=False, block_size=16)
    with pytest.raises(ingest.DataError, match=r"^Dataset 'marked', episode 1: row"):
        list(local_batches(config))
    batches = local_batches(ingest.parse_config(config, ["mixture.on_error=skip"]))
    assert [len(batch["task"]) for batch in batches] == [32] * 7 + [16]
    assert batches.stats.skipped == {"marked": 60}
    assert batches.state_dict()["done"] == [[0, 300]]


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda c: {"state": c["state"]}, "select_columns"),
        (lambda c: c | {"position": c["state"]}, "replaced the column 'position'"),
        (lambda c: {k: v[c["index"] % 2 == 0] for k, v in c.items()}, "filter"),
        (lambda c: {k: v.repeat(2, 0) for k, v in c.items()}, "flat_map"),
        (lambda c: c | {"position": c["position"] + 1}, "other positions"),
    ],
)
def test_a_state_that_an_operator_has_invalidated_is_refused(config, edit, words):
    batches = local_batches(config, edit=edit)
    next(batches)
    with pytest.raises(ingest.ConfigError, match=words):
        batches.state_dict()
    assert len(list(batches)) > 10


def test_an_operator_that_keeps_the_rows_keeps_the_state(config):
    batches = local_batches(config, edit=lambda c: {"position": c["position"][::-1]})
    begun = joined(itertools.islice(batches, 5))["position"]
    rest = joined(local_batches(config, batches.state_dict()))["position"]
    assert sorted(np.append(begun, rest)) == list(range(900))


def test_a_rank_that_is_short_divides_its_last_samples():
    sizes, left = [], 96
    for batches_left in (4, 3, 2, 1):
        sizes.append(min(left, next_batch_size(32, left, batches_left)))
        left -= sizes[-1]
    assert sizes == [32, 22, 32, 10]


@pytest.mark.parametrize("is_loader", [False, True])
def test_one_ranks_state_does_not_pass_for_the_whole_runs(config, is_loader, monkeypatch):
    """The other ranks' samples would come again."""
    monkeypatch.setattr("ingest.graph.stream.connect", pytest.fail)
    config = config.replace({"loader.shards": 2, "loader.decode_workers": 0})
    make = ingest.loader if is_loader else local_batches
    with make(config, rank=0, world_size=2) as batches:
        list(itertools.islice(batches, 2))
        state = batches.state_dict()
    for resume in (
        lambda: ingest.stream(config, state=state),
        lambda: ingest.OpenMixture(config).batches(state=state),
        lambda: ingest.loader(config).load_state_dict(state),
    ):
        with pytest.raises(ingest.ConfigError, match=r"covers only the ranks \[0\] of 2"):
            resume()
