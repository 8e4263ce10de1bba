"""Two ranks' loaders on the store of a process group that no launcher started."""

import itertools
import threading

import pytest

import ingest
from ingest.delivery import consistency, progress_store
from ingest.plan.ranges import Ranges
from tests.delivery.ranks import process_group
from tests.support import NUMBERS, config_for, write_marked


@pytest.fixture
def store():
    with process_group(2) as store:
        yield store


def loader(path, rank, **settings):
    """Each block is one batch, so the ranks' batches take turns along the positions."""
    config = config_for(path, NUMBERS, batch_size=4, block_size=4, decode_workers=0, **settings)
    return ingest.loader(config, rank=rank, world_size=2, format="numpy")


@pytest.fixture
def both(marked, store):
    return loader(marked, 0), loader(marked, 1)


def steps_saved(loader):
    """Each rank's batches in the data state."""
    done = Ranges(loader.state_dict()["done"])
    return [sum(done.covers(at, at + 4) for at in range(4 * rank, 400, 8)) for rank in range(2)]


def take(iterator, count):
    for _ in range(count):
        next(iterator)
    return iterator


def test_a_rank_that_is_behind_is_waited_for(both, monkeypatch):
    monkeypatch.setattr(progress_store, "_LAG_TIMEOUT_S", 60)
    loops = take(iter(both[0]), 3), take(iter(both[1]), 2)
    threading.Timer(0.3, next, [loops[1]]).start()
    assert steps_saved(both[0]) == [3, 3]


def test_only_a_rank_that_has_stopped_may_be_behind_without_a_warning(both, caplog):
    _loops = take(iter(both[0]), 3), take(iter(both[1]), 2)
    assert steps_saved(both[0]) == [3, 2] and "Rank 1 has not taken batch 3" in caplog.text
    caplog.clear()
    both[1].close()
    assert steps_saved(both[0]) == [3, 2] and not caplog.text


@pytest.mark.parametrize("ahead", [0, 4])
@pytest.mark.parametrize(("taken", "counted"), [(1, 0), (3, 3)])
@pytest.mark.parametrize("alone", [0, 1])
def test_batches_that_one_rank_takes_before_its_loop(both, caplog, alone, taken, counted, ahead):
    take(iter(both[alone]), taken)
    _loops = take(iter(both[0]), 9), take(iter(both[1]), 9 + ahead)
    assert steps_saved(both[0]) == [9 + counted * (rank == alone) for rank in range(2)]
    assert not caplog.text


@pytest.mark.parametrize("keeps_iterator", [False, True])
@pytest.mark.parametrize("at", [1, 5, 9])
def test_a_peek_within_the_loop(both, caplog, at, keeps_iterator):
    _other = take(iter(both[1]), 12)
    loop = take(iter(both[0]), at)
    _kept = take(iter(both[0]), 1) if keeps_iterator else next(iter(both[0]))
    assert steps_saved(both[0]) == [at, at]
    take(loop, 10 - at)
    assert steps_saved(both[0]) == [10, 10] and not caplog.text


def test_a_script_that_only_ever_peeks_moves_on(both):
    firsts = [[next(iter(rank))["position"][0] for _ in range(8)] for rank in both]
    next(iter(both[1]))
    assert firsts[0] == [0, 0, 0, 0, 8, 16, 24, 32] and steps_saved(both[0]) == [5, 5]


def test_a_second_loader_does_not_overwrite_the_first(both, marked):
    _loops = take(iter(both[0]), 5), take(iter(both[1]), 5)
    next(iter(loader(marked, 1)))
    assert steps_saved(both[0]) == [5, 5]


def test_epochs_leave_no_keys_behind_and_a_rank_may_be_an_epoch_ahead(store, tmp_path):
    root = write_marked(tmp_path / "small", [40], cameras=())
    ranks, keys = [loader(root, rank, passes=1) for rank in range(2)], []
    for _ in range(6):
        assert [len(list(rank)) for rank in ranks] == [5, 5]
        keys.append(store.num_keys())
    assert keys[1] == keys[-1]
    list(ranks[1])
    _loops = take(iter(ranks[1]), 4), take(iter(ranks[0]), 3)
    assert steps_saved(ranks[0]) == [3, 3]


def test_ranks_with_different_copies_of_a_dataset_are_refused(store, tmp_path, monkeypatch):
    def start(rank, node, lengths, agreed):
        monkeypatch.setattr(consistency, "_agreed", agreed)  # Each rank is a process of its own.
        root = write_marked(tmp_path / node / "cubes", lengths, cameras=())
        return list(itertools.islice(loader(root, rank), 2))

    known = {}, {}
    for rank in range(2):
        assert start(rank, f"first-{rank}", [20, 20], known[rank])
    assert start(0, "grown", [20, 20, 9], known[0])
    with pytest.raises(ingest.ConfigError, match="'cubes': ranks 0 and 1 have selected different"):
        start(1, "grown-further", [20, 20, 9, 9], known[1])
