import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ingest
from ingest.catalog import open_catalog
from ingest.hashing import hash64, permute
from ingest.plan.plan import Plan
from ingest.plan.ranges import Ranges
from ingest.plan.rank_shard import RankShard
from ingest.plan.state_io import read_state
from tests.bench.growth import write_metadata
from tests.support import TOP, config_for

CAMERA = {"top": {"source": TOP, "size": [8, 8]}}


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    """Metadata with no files: planning reads none."""
    folder = tmp_path_factory.mktemp("plans")
    lengths = {
        "a": [41, 60, 1, 37],
        "b": [7, 300, 251],
        "c": [3],
        "wide": [270 + i for i in range(40)],
    }
    return {name: write_metadata(folder / name, value) for name, value in lengths.items()}


def plan(datasets, gops, state=None, **loader):
    return Plan(open_catalog(config_for(datasets, CAMERA, **loader)), gops, state)


def frames(samples, dataset=None):
    rows = zip(
        samples.dataset.tolist(), samples.episode_slot.tolist(), samples.frame.tolist(), strict=True
    )
    return [row if dataset is None else row[1:] for row in rows if dataset in (None, row[0])]


def all_frames(*lengths):
    return [(row, frame) for row, length in enumerate(lengths) for frame in range(length)]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    gops=st.tuples(*[st.sampled_from([1, 2, 3, 10, 16, 250])] * 2),
    seed=st.integers(0, 99),
    batch=st.integers(1, 70),
)
def test_every_pass_has_every_frame_once_in_a_new_order(roots, gops, seed, batch):
    datasets = [{"path": roots["a"], "weight": 1}, {"path": roots["b"], "weight": 3}]
    found = plan(datasets, gops, seed=seed, batch_size=batch).samples(0, 3000)
    for number, expected in enumerate([all_frames(41, 60, 1, 37), all_frames(7, 300, 251)]):
        drawn, size = frames(found, number), len(expected)
        passes = [drawn[i * size : (i + 1) * size] for i in range(3)]
        assert [sorted(one) for one in passes] == [expected] * 3
        assert passes[0] != passes[1] != passes[2]


@pytest.mark.parametrize("gop", [1, 2, 250])
@pytest.mark.parametrize("passes", [1, 3])
def test_finite_passes_ignore_weights_and_keep_the_tail(roots, gop, passes):
    datasets = [{"path": roots[name], "weight": w} for name, w in (("a", 9), ("b", 0.1), ("c", 1))]
    found = plan(datasets, [gop] * 3, passes=passes).samples(0, 10**6)
    assert found.position.tolist() == list(range(700 * passes))
    for number, lengths in enumerate([(41, 60, 1, 37), (7, 300, 251), (3,)]):
        assert sorted(frames(found, number)) == sorted(all_frames(*lengths) * passes)


def test_without_shuffle_frames_come_as_stored(roots):
    found = plan([roots["c"], roots["a"]], [2, 2], shuffle=False, passes=2).samples(0, 999)
    one = [(0, *f) for f in all_frames(3)] + [(1, *f) for f in all_frames(41, 60, 1, 37)]
    assert frames(found) == one * 2


def test_a_position_is_the_same_sample_however_blocks_are_cut(roots):
    made = plan([roots["a"], roots["b"]], [2, 250])
    pieces = [frames(made.samples(start, start + 77)) for start in range(0, 77 * 30, 77)]
    assert list(itertools.chain(*pieces)) == frames(made.samples(0, 77 * 30))
    assert frames(plan([roots["a"], roots["b"]], [2, 250], seed=1).samples(0, 77)) != pieces[0]


@pytest.mark.parametrize("gop", [1, 2, 250])
def test_weights_hold_inside_each_batch(roots, gop):
    datasets = [{"path": roots["a"], "weight": 3}, {"path": roots["wide"], "weight": 1}]
    second = plan(datasets, [gop, gop]).samples(10**12, 10**12 + 9600).dataset.reshape(-1, 32)
    assert set(second.sum(1)) <= {7, 8, 9}
    assert abs(second.mean() - 0.25) < 0.002


@pytest.mark.parametrize(("gop", "most_gops_per_sample"), [(2, 0.52), (16, 0.16), (250, 0.05)])
def test_runs_share_gops_but_batches_stay_mixed(roots, gop, most_gops_per_sample):
    made = plan(roots["wide"], [gop])
    size = made.grid_size
    blocks = [made.samples(i * size, (i + 1) * size) for i in range(30_000 // size)]
    gops = [len({(row, frame // gop) for row, frame in frames(b, 0)}) for b in blocks]
    assert np.mean(gops) / size < most_gops_per_sample
    rows = np.concatenate([block.episode_slot for block in blocks]).reshape(-1, 32)
    assert np.mean([len(set(batch)) for batch in rows.tolist()]) > 21
    # No batch is all at one stage of the task.
    assert np.concatenate([b.frame for b in blocks]).reshape(-1, 32).std(1).min() > 45


def test_the_permutation_is_uniform():
    size, draws = 5, 60_000
    keys = hash64(np.arange(draws)).repeat(size)
    orders = permute(np.tile(np.arange(size), draws), np.full(size * draws, size), keys)
    _, counts = np.unique(orders.reshape(draws, size), axis=0, return_counts=True)
    assert len(counts) == 120
    assert ((counts - 500) ** 2 / 500).sum() < 180  # Chi-squared with 119 degrees of freedom.


def test_the_order_is_the_same_in_every_release(roots):
    """Saved data states rely on it."""
    made = plan([roots["a"], roots["b"]], [2, 250], seed=5)
    assert frames(made.samples(5000, 5004)) == [(1, 2, 158), (1, 1, 156), (1, 1, 142), (1, 2, 186)]
    earlier = made.state.to_dict() | {"version": 2}
    del earlier["mix"]["shards"]
    made = plan([roots["a"], roots["b"]], [2, 250], read_state(earlier), seed=5, shards=4)
    assert frames(made.samples(5000, 5004)) == [(1, 2, 179), (1, 1, 163), (1, 2, 193), (0, 3, 3)]


def stopped(made, places):
    return read_state(json.loads(json.dumps(made.state.with_done(Ranges.of(places)).to_dict())))


def test_resuming_leaves_out_exactly_what_was_delivered(roots):
    first = plan([roots["a"], roots["b"]], [2, 2])
    done = [*range(300), *range(400, 450), 777]
    again = plan([roots["a"], roots["b"]], [2, 2], stopped(first, done)).samples(0, 1000)
    expected = [(p, f) for p, f in enumerate(frames(first.samples(0, 1000))) if p not in done]
    assert list(zip(again.position.tolist(), frames(again), strict=True)) == expected


@pytest.mark.parametrize("gop", [2, 250])
def test_each_dataset_keeps_its_progress_when_the_mixture_changes(roots, gop):
    def entries(**weights):
        return [{"path": roots[name], "weight": weight} for name, weight in weights.items()]

    seen, positions, state = {"a": [], "b": [], "wide": []}, [], None
    phases = [
        {"a": 1, "wide": 9},
        {"wide": 5, "b": 1, "a": 0.2},
        {"b": 1},
        {"wide": 9, "a": 1, "b": 1},
    ]
    for number, weights in enumerate(phases):
        made = plan(entries(**weights), [gop] * len(weights), state, batch_size=32 + number)
        for start, stop in [(0, 40_000)] if number == 3 else [(0, 100), (150, 260)]:
            found = made.samples(start, stop)
            positions += found.position.tolist()
            for dataset, name in enumerate(weights):
                seen[name] += frames(found, dataset)
        state = stopped(made, [*range(100), *range(150, 260)])
    assert len(set(positions)) == len(positions)
    for name, lengths in (("b", (7, 300, 251)), ("wide", range(270, 310))):
        expected = all_frames(*lengths)
        assert sorted(seen[name][: len(expected)]) == expected


def test_states_that_cannot_be_resumed_are_named(roots):
    state = stopped(plan([roots["a"], roots["b"]], [2, 2]), range(9))
    with pytest.raises(ingest.ConfigError, match="Dataset 'b' has changed"):
        plan([roots["a"], {"path": roots["c"], "name": "b"}], [2, 2], state)
    with pytest.raises(ingest.ConfigError, match=r"loader\.seed: 0"):
        plan([roots["a"], roots["b"]], [2, 2], state, seed=1)
    with pytest.raises(ingest.ConfigError, match="format version 4"):
        read_state(state.to_dict() | {"version": 4})


def test_restoring_costs_no_replay(roots):
    first = plan([roots["a"], roots["b"]], [2, 2])
    state = first.state.with_done(Ranges([0, 10**12]))
    assert len(json.dumps(state.to_dict())) < 600
    assert next(iter(RankShard(128, None, Ranges(state.done)))) == (10**12, 10**12 + 128)
    assert plan([roots["b"]], [2], state).samples(0, 1).position.tolist() == [10**12]


@pytest.mark.parametrize("total", [1, 100, 1000, 1153])
def test_ranks_divide_the_plan_and_add_it_up_again(total):
    ranks = [RankShard(64, total, Ranges(), 16, rank, 3) for rank in range(3)]
    shares = [np.concatenate([np.arange(0), *(np.arange(*s) for s in blocks)]) for blocks in ranks]
    assert sorted(np.concatenate(shares)) == list(range(total))
    assert np.ptp([-(-len(share) // 16) for share in shares]) <= 1
    taken = [np.delete(share[:200], np.s_[70:90]) for share in shares]
    progress = {r: ranks[r].advance((0, []), taken[r]) for r in range(3)}
    expected = Ranges.of(np.concatenate(taken)).pairs.tolist()
    assert ranks[0].delivered(progress.items()).pairs.tolist() == expected
