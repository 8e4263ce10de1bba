"""Epochs, ranks and resuming, on blocks that come from no Ray."""

import itertools
import json

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler

import ingest
from ingest.delivery.collate import make_collate
from ingest.errors import GraphExhaustedError
from tests.support import (
    NUMBERS,
    ROOT,
    LocalBlocks,
    config_for,
    data_file,
    edit_column,
    joined,
    local_loader,
    with_entry,
)


@pytest.fixture
def config(marked):
    return config_for(marked, NUMBERS, passes=1)


def indices(batches):
    return [index for batch in batches for index in batch["index"].tolist()]


def through_json(state):
    return json.loads(json.dumps(state))


def test_epochs_share_one_source_and_stay_apart(config):
    before, loader = LocalBlocks.started, local_loader(config)
    epochs = [indices(loader) for _ in range(4)]
    assert all(sorted(epoch) == list(range(300)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 4 and loader.stats.samples == 300
    assert LocalBlocks.started == before + 1


class ShortLivedBlocks(LocalBlocks):
    """Like a graph, it can make only so many blocks, and take only so many epochs."""

    epochs = 1

    def __iter__(self):
        yield from itertools.islice(super().__iter__(), 7)
        raise GraphExhaustedError("This stream has made 7 blocks")

    def start_epoch(self, work):
        self.epochs += 1
        return self.epochs <= 2 and super().start_epoch(work)


def short_lived_loader(config, rank=0, world_size=1, sampler=None):
    collate = make_collate("numpy", None)
    return ingest.Loader(config, rank, world_size, sampler, "train", collate, ShortLivedBlocks)


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_source_that_runs_out_of_blocks_is_replaced_in_mid_epoch(marked, world_size):
    config = config_for(marked, NUMBERS, passes=1, batch_size=16, block_size=24)
    before = LocalBlocks.started
    ranks = [short_lived_loader(config, rank, world_size) for rank in range(world_size)]
    for _ in range(3):
        batches = [list(rank) for rank in ranks]
        assert sorted(indices(itertools.chain(*batches))) == list(range(300))
        assert list(map(len, batches)) == list(map(len, ranks))
        assert sum(rank.stats.samples for rank in ranks) == 300
    assert LocalBlocks.started > before + 4


def test_a_source_that_takes_no_more_epochs_is_replaced(config, monkeypatch):
    before, loader = LocalBlocks.started, short_lived_loader(config, sampler=range(40))
    assert [indices(loader) for _ in range(5)] == [list(range(40))] * 5
    assert LocalBlocks.started == before + 3


def test_iteration_continues_after_a_break_or_a_close(config):
    loader = local_loader(config)
    first = [*itertools.islice(loader, 3), *itertools.islice(loader, 2)]
    loader.close()  # In the middle of a block.
    first += loader
    assert len(first) == len(list(loader)) == len(loader) == 10
    assert sorted(indices(first)) == list(range(300))


@pytest.mark.parametrize("taken", [0, 3, 9])
def test_resuming_in_a_later_epoch(config, taken):
    loader, resumed = local_loader(config), local_loader(config)
    list(loader), list(loader)
    begun = list(itertools.islice(loader, taken))
    resumed.load_state_dict(through_json(loader.state_dict()))
    assert sorted(indices([*begun, *resumed])) == list(range(300))
    list(loader)
    later, expected = joined(resumed), joined(loader)
    by_position = [epoch["index"][np.argsort(epoch["position"])] for epoch in (later, expected)]
    np.testing.assert_array_equal(*by_position)


@pytest.mark.parametrize("frames", [3, 65, 96, 97, 98, 200, 300])
def test_ranks_get_equally_many_batches(marked, frames):
    ranges = {episode: [[0, 1]] for episode in range(7)}
    entry = (
        {"path": marked, "episodes": [0, 1, 2], "frame_ranges": ranges} if frames == 3 else marked
    )
    config = config_for(entry, NUMBERS, passes=1)
    if frames > 3:
        state = local_loader(config).state_dict() | {"done": [[0, 300 - frames]]}
    loaders = [local_loader(config, rank, 3) for rank in range(3)]
    for loader in loaders if frames > 3 else ():
        loader.load_state_dict(state)
    each = [list(loader) for loader in loaders]
    assert len(set(map(len, each))) == 1
    assert len(set(found := indices(itertools.chain(*each)))) == len(found) == frames
    assert [len(list(loader)) for loader in loaders] == list(map(len, loaders))


def test_a_rank_with_skipped_samples_still_gets_as_many_batches(damaged):
    edit_column(data_file(damaged), "timestamp", with_entry(46, 9.0))
    config = config_for(damaged, NUMBERS, "mixture.on_error=skip", passes=1, batch_size=8)
    loaders = [local_loader(config, rank, 2) for rank in range(2)]
    each = [list(loader) for loader in loaders]
    assert list(map(len, each)) == [19, 19] and len(indices(each[0] + each[1])) == 240
    assert sum(loader.stats.skipped["marked"] for loader in loaders) == 60


def test_a_rank_with_nothing_to_do_just_ends(marked):
    loader = local_loader(config_for({"path": marked, "episodes": [2]}, NUMBERS, passes=1), 1, 2)
    assert list(loader) == list(loader) == [] and len(loader) == 0


def test_ranks_without_torch_distributed_need_each_others_states(config):
    seen, states = [], []
    for rank in range(2):
        with local_loader(config, rank, 2) as loader:
            seen += itertools.islice(loader, 3)
            states.append(through_json(loader.state_dict()))
    whole = local_loader(config)
    with pytest.raises(ingest.ConfigError, match=r"covers only the ranks \[0\] of 2"):
        whole.load_state_dict(states[0])
    rank_1 = local_loader(config, 1, 2)
    rank_1.load_state_dict(states[1])
    seen += rank_1
    whole.load_state_dict([states[0], rank_1.state_dict()])
    assert sorted(indices([*seen, *whole])) == list(range(300))


def test_each_ranks_own_state_of_the_first_release(config):
    stored = json.loads((ROOT / "tests/stored/loader-1.json").read_text())
    seen = stored["delivered"]
    for rank, state in enumerate(stored["states"]):
        loader = local_loader(config, rank, 2)
        loader.load_state_dict(state)
        seen += indices(loader)
    assert sorted(seen) == list(range(300))


def test_a_sampler_is_run_afresh_on_the_same_source(config):
    sampler = DistributedSampler(range(300), num_replicas=2, rank=1)
    before, loader = LocalBlocks.started, local_loader(config, sampler=sampler)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        next(iter(loader))
        assert indices(loader) == list(sampler) and len(loader) == 5
    assert LocalBlocks.started == before + 1
    with pytest.raises(ingest.ConfigError, match="Save the sampler's"):
        loader.state_dict()


class Unsized:
    def __iter__(self):
        return iter(range(70, 0, -1))


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [
        (Unsized(), list(range(70, 0, -1))),
        (BatchSampler(range(40), 32, False), list(range(40))),
        (torch.tensor([4, 4, 9]), [4, 4, 9]),
        ([], []),
    ],
)
def test_other_kinds_of_sampler(config, sampler, expected, monkeypatch):
    loader = local_loader(config, sampler=sampler)
    assert indices(loader) == indices(loader) == expected
    assert isinstance(sampler, Unsized) or len(loader) == len(list(loader))


@pytest.mark.parametrize(
    ("sampler", "message"),
    [([300], "index 300"), ([-1], "index -1"), ([0.5], "whole"), ([[1] * 33], "batch_size")],
)
def test_a_bad_sampler(config, sampler, message):
    with pytest.raises(ingest.ConfigError, match=message):
        list(local_loader(config, sampler=sampler))


def test_tensors_go_to_the_device(config):
    batch = next(iter(local_loader(config, format="torch", device="meta")))
    assert batch["actions"].is_meta and isinstance(batch["task"], list)


def test_accelerate_saves_and_resumes_it(config, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    loaders = [local_loader(config, format="torch") for _ in range(2)]
    runs = [accelerate.Accelerator(cpu=True) for _ in loaders]
    for accelerator, loader in zip(runs, loaders, strict=True):
        assert accelerator.prepare(loader) is loader
        accelerator.register_for_checkpointing(loader)
    begun = list(itertools.islice(loaders[0], 3))
    runs[0].save_state(tmp_path)
    runs[1].load_state(tmp_path)
    assert sorted(indices([*begun, *loaders[1]])) == list(range(300))
