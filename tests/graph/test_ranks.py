"""Two ranks' boards on the store of a process group that no launcher started."""

import threading

import pytest
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # noqa: F401  (It registers the backend.)

from ingest.graph import ranks


@pytest.fixture
def boards():
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=2)
    both = [ranks.Board("test", rank, 2) for rank in range(2)]
    for board in both:
        board.post(1, (1, []))
    both[0].post(2, (2, []))
    yield both
    dist.destroy_process_group()


def rounds(board):
    return [progress[0] for _, progress in sorted(board.read().items())]


def test_a_rank_that_is_behind_is_waited_for(boards, monkeypatch):
    monkeypatch.setattr(ranks, "_UNGROUPED_LAG_S", 0)
    threading.Timer(0.3, boards[1].post, [2, (2, [])]).start()
    assert rounds(boards[0]) == [2, 2]


def test_only_a_rank_that_has_stopped_may_be_behind_without_a_warning(boards, monkeypatch, caplog):
    monkeypatch.setattr(ranks, "_LAG_S", 0)
    boards[1].post(1, (1, []), stopped=True)
    assert rounds(boards[0]) == [2, 1] and not caplog.text
    boards[1].post(1, (1, []))
    assert rounds(boards[0]) == [2, 1] and "Rank 1 has not taken batch 2" in caplog.text


def test_a_restart_that_nodes_count_differently_replaces_the_old_posts(boards, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    ranks.Board("test", 1, 2).post(2, (7, []))
    assert rounds(boards[0]) == [2, 7]
