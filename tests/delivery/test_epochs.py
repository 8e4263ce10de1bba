"""Where an epoch ends, what a peek leaves, and what the weights mean for each way of reading."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest

import ingest
from tests.support import (
    NUMBERS,
    config_for,
    data_file,
    edit_column,
    joined,
    local_batches,
    local_loader,
    with_entry,
    write_marked,
)


@pytest.fixture
def config(marked):
    return config_for(marked, NUMBERS, passes=1, decode_workers=0)


def indices(batches):
    return [index for batch in batches for index in batch["index"].tolist()]


@pytest.mark.parametrize("make", [ingest.loader, local_loader])
@pytest.mark.parametrize("batch_size", [30, 32])
def test_epochs_that_are_stopped_by_length(config, make, batch_size):
    loader = make(ingest.parse_config(config, [f"loader.batch_size={batch_size}"]))
    epochs = [indices(itertools.islice(loader, len(loader))) for _ in range(4)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(300))] * 4
    assert len(set(map(tuple, epochs))) == 4


@pytest.mark.parametrize("is_marked", [True, False])
def test_a_state_of_an_epochs_last_batch_resumes_with_a_whole_epoch(config, is_marked):
    loader, resumed = ingest.loader(config), ingest.loader(config)
    *_, state = [loader.state_dict() for _ in loader]
    state["loader"]["ended"] = is_marked  # Release 0.1 left it false.
    resumed.load_state_dict(state)
    assert len(resumed) == 10 and indices(resumed) == indices(loader)


def test_an_epoch_whose_last_block_is_skipped_ends_on_its_last_batch(tmp_path, caplog):
    root = write_marked(tmp_path / "a", [8, 8, 8], cameras=())
    edit_column(data_file(root), "timestamp", with_entry(20, 9.0))
    settings = {"passes": 1, "shuffle": False, "batch_size": 8, "block_size": 8}
    loader = ingest.loader(
        config_for(root, NUMBERS, "mixture.on_error=skip", decode_workers=0, **settings)
    )
    assert [indices(itertools.islice(loader, 2)) for _ in range(2)] == [list(range(16))] * 2
    assert caplog.text.count("Skipping: ") == 1


@pytest.mark.parametrize("peeks", [1, 3])
def test_a_peek_on_one_rank_changes_nothing(config, peeks):
    def rank_0(peeks):
        loader = ingest.loader(config, rank=0, world_size=2)
        for _ in range(peeks):
            next(iter(loader))["index"].zero_()
        assert not loader.state_dict()["done"]
        return [batch["index"].tolist() for batch in loader]

    assert rank_0(peeks) == rank_0(0) and len(rank_0(0)) == 5


def test_a_peeked_batch_comes_after_the_workers_were_stopped(config):
    with ingest.loader(config) as loader:
        next(iter(loader))
    assert sorted(indices(loader)) == list(range(300))


def test_a_checkpoint_at_the_first_step_counts_that_step(config):
    loader, resumed = ingest.loader(config), ingest.loader(config)
    first = next(loop := iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert indices(resumed) == indices(loop) and len(set(indices([first]))) == 32


def test_what_one_rank_left_of_an_epoch_is_sharded_among_all_ranks(marked):
    config = config_for(marked, NUMBERS, passes=1, decode_workers=0, batch_size=4, block_size=150)
    loader = ingest.loader(config)
    seen, ranks = indices(itertools.islice(loader, 70)), []
    for rank in range(2):
        resumed = ingest.loader(config, rank=rank, world_size=2)
        resumed.load_state_dict(loader.state_dict())
        ranks.append(list(resumed))
    assert list(map(len, ranks)) == [3, 3] and len(resumed) == 38
    assert sorted(seen + indices(ranks[0] + ranks[1])) == list(range(300))


def test_merged_states_of_a_later_epoch_resume_a_loader_and_a_stream(config):
    seen, states = [], []
    for rank in range(2):
        loader = ingest.loader(config, rank=rank, world_size=2)
        list(loader)
        seen += indices(itertools.islice(loader, 2))
        states.append(json.loads(json.dumps(loader.state_dict())))
    merged, resumed = ingest.merge_states(states), ingest.loader(config)
    resumed.load_state_dict(merged)
    assert sorted(seen + indices(resumed)) == list(range(300))
    assert sorted(seen + indices(local_batches(config, merged))) == list(range(300))
    with pytest.raises(ingest.ConfigError, match=r"covers only the ranks \[0\] of 2"):
        resumed.load_state_dict(ingest.merge_states(states[:1]))


def test_an_endless_loader_has_no_length(marked):
    loader = ingest.loader(config_for(marked, NUMBERS))
    with pytest.raises(TypeError, match=r"endless.*loader\.passes"):
        len(loader)
    assert loader


def test_a_sample_by_index_has_no_position(config):
    sample = ingest.dataset(config)[128]
    assert (sample["index"], sample["position"]) == (128, -1)


def weighted(marked, *weights, **loader):
    held_out = {"validation_episodes": [0]}
    datasets = [{"path": marked, "weight": weight, **held_out} for weight in weights]
    return config_for(datasets, NUMBERS, decode_workers=0, **loader)


@pytest.mark.parametrize("shuffle", [True, False])
def test_weight_0_is_left_out_of_finite_passes_but_is_validated_on(marked, shuffle, caplog):
    config = weighted(marked, 0, 1, passes=2, shuffle=shuffle)
    assert Counter(joined(ingest.loader(config))["dataset_index"].tolist()) == {1: 2 * 259}
    assert [d["share"] for d in ingest.describe(config)["datasets"]] == [0, 1] and not caplog.text
    assert set(joined(ingest.loader(config, split="validation"))["dataset_index"]) == {0, 1}


def test_weights_that_do_not_apply_are_named(marked, caplog):
    ingest.loader(weighted(marked, 1, 3, passes=1))
    assert "weights only leave out those of weight 0" in caplog.text
    ingest.loader(weighted(marked, 1, 3), sampler=range(9))
    assert "A sampler alone chooses the frames" in caplog.text


def test_a_samplers_weights_have_the_datasets_shares(marked):
    weights = ingest.dataset(weighted(marked, 0, 1, 3)).frame_weights()
    np.testing.assert_allclose(weights.reshape(3, -1).mean(axis=1), [0, 0.75, 2.25])


@pytest.mark.parametrize(("batch_size", "batches"), [(1, 42), (2, 22)])
def test_a_rank_that_cannot_keep_step_says_so(config, caplog, batch_size, batches):
    config = ingest.parse_config(config, [f"loader.batch_size={batch_size}"])
    assert len(list(ingest.loader(config, rank=6, world_size=7))) == batches
    assert ("has only 42 samples in this epoch" in caplog.text) == (batch_size == 1)


def ranks_of(config, world_size, states=None):
    loaders = [ingest.loader(config, rank=r, world_size=world_size) for r in range(world_size)]
    for loader, state in zip(loaders, states or (), strict=False):
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loaders


@pytest.mark.parametrize("shards", [1, 3])
def test_ranks_that_resume_their_own_states_keep_step(config, shards, caplog):
    """Six ranks have 43 samples, and the last has 42, which are a whole number of batches."""
    config = config.replace({"loader.batch_size": 6, "loader.shards": shards})
    expected = [[indices([batch]) for batch in loader] for loader in ranks_of(config, 7)]
    found, states = [[] for _ in expected], None
    for steps in 2, 0, 1, 4, None:
        loaders = ranks_of(config, 7, states)
        loops = [iter(loader) for loader in loaders] if steps != 0 else []
        for own, loop in zip(found, loops, strict=False):
            own += [indices([batch]) for batch in itertools.islice(loop, steps)]
        before, states = states, [loader.state_dict() for loader in loaders]
    assert found == expected and {len(own) for own in found} == {8}
    assert "has only" not in caplog.text
    with pytest.raises(ingest.ConfigError, match="own with the same config"):
        ranks_of(config.replace({"loader.batch_size": 5}), 7, before)


@pytest.mark.parametrize("epochs", [0, 1])
@pytest.mark.parametrize("resumes", [False, True])
def test_a_peek_on_one_rank_leaves_the_states_of_one_checkpoint(config, epochs, resumes):
    config = config.replace({"loader.shards": 2})
    loaders = ranks_of(config, 2)
    for loader in loaders * epochs:
        list(loader)
    if resumes:
        loaders = ranks_of(config, 2, [loader.state_dict() for loader in loaders])
    next(iter(loaders[0]))
    merged = ingest.merge_states([loader.state_dict() for loader in loaders])
    expected = [indices(loader) for loader in loaders]
    assert [indices(loader) for loader in ranks_of(config, 2, [merged] * 2)] == expected


def test_a_resume_with_batches_of_one_keeps_the_steps(config):
    settings = {"strict_batch_order": True, "batch_size": 7, "run_length": 4}
    config = config.replace({f"loader.{key}": value for key, value in settings.items()})
    expected = [sorted(indices([batch])) for batch in ingest.loader(config)]
    list(itertools.islice(first := ingest.loader(config), 3))
    loaders = ranks_of(config.replace({"loader.batch_size": 1}), 7, [first.state_dict()] * 7)
    steps = itertools.zip_longest(*loaders)
    assert [sorted(indices(filter(None, step))) for step in steps] == expected[3:]


@pytest.mark.parametrize("shards", [1, 2])
def test_a_rank_that_skips_leave_short_of_batches_says_so(tmp_path, caplog, shards):
    """With shards, all of the faulty episode is one rank's."""
    root = write_marked(tmp_path / "a", [32, 32], cameras=())
    edit_column(data_file(root), "timestamp", with_entry(40, 9.0))
    settings = {"passes": 1, "batch_size": 8, "shards": shards, "decode_workers": 0}
    loaders = ranks_of(config_for(root, NUMBERS, "mixture.on_error=skip", **settings), 2)
    assert sorted(len(list(loader)) for loader in loaders) == ([4, 4] if shards == 1 else [0, 4])
    assert caplog.text.count("leave this rank 0 of the epoch's 4 batches") == shards - 1


def test_an_endless_rank_whose_whole_shard_is_faulty_does_not_wait_for_ever(tmp_path):
    root = write_marked(tmp_path / "a", [32, 32], cameras=())
    edit_column(data_file(root), "timestamp", with_entry(40, 9.0))
    settings = {"batch_size": 2, "block_size": 64, "shards": 2, "decode_workers": 0}
    sound, faulty = ranks_of(config_for(root, NUMBERS, "mixture.on_error=skip", **settings), 2)
    assert set(indices(itertools.islice(sound, 64))) == set(range(32))
    with pytest.raises(ingest.DataError, match=r"without filling a batch.*episode 1: row 8"):
        next(iter(faulty))
