"""Shards divide the frames among nodes, and change nothing else that a run can count."""

import json
import random
from collections import Counter

import numpy as np
import pytest

import ingest
from ingest.catalog import open_catalog
from ingest.delivery.progress import ProgressTracker
from ingest.plan import state_packing
from ingest.plan.placement import Node, assign_columns, default_shards, holding
from ingest.plan.state_io import read_state
from ingest.samples.pipeline import Pipeline
from tests.bench.growth import write_metadata
from tests.support import NUMBERS, TOP, config_for, joined, marked_episode, write_marked

CAMERA = {"top": {"source": TOP, "size": [8, 8]}}
ACTION = {"action": {}}
LENGTHS = {"many": [90 + 7 * n % 40 for n in range(80)], "few": [7, 300, 251], "tiny": [3]}


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    grown = {"grown": [*LENGTHS["many"], *[100] * 20]}
    roots = {n: write_metadata(folder / n, v, "v2.1") for n, v in (LENGTHS | grown).items()}
    episodes = (marked_episode(e, n, cameras=()) for e, n in enumerate(LENGTHS["many"]))
    ingest.write_dataset(folder / "rows", list(episodes), 30, version="v2.1")
    return roots | {"rows": folder / "rows"}  # Rules need the rows, and nothing else needs a file.


class Job:
    """Each rank's share of a plan, without reading any sample."""

    def __init__(self, datasets, gops, ranks, state=None, nodes=None, streams=CAMERA, **loader):
        config = config_for(datasets, streams, **loader)
        opened = Pipeline(config, "train", state, catalog=open_catalog(config), gops=gops)
        self.pipeline = opened.for_ranks(ranks, nodes)
        self.plan, self.batch = self.pipeline.plan, config.loader.batch_size
        shards = [self.pipeline.shard(self.plan, rank, ranks) for rank in range(ranks)]
        self.trackers = [ProgressTracker(self.plan.state, shard) for shard in shards]
        self.streams = [self._samples(shard) for shard in shards]

    def _samples(self, shard):
        for block in shard:
            found = self.plan.samples(*block)
            columns = found.dataset, found.episode_slot, found.frame, found.position
            yield from zip(*(column.tolist() for column in columns), strict=True)

    def take(self, count):
        """Returns each rank's next samples, as (dataset, episode, frame, position)."""
        each = [[s for _, s in zip(range(count), own, strict=False)] for own in self.streams]
        for tracker, own in zip(self.trackers, each, strict=True):
            tracker.add(np.array([sample[3] for sample in own], np.int64))
        return each

    def steps(self, count):
        return [sorted(s for own in self.take(self.batch) for s in own) for _ in range(count)]

    def state(self):
        states = [json.loads(json.dumps(t.state().to_dict())) for t in self.trackers]
        return ingest.merge_states(states)


def every_frame(*names):
    lengths = [LENGTHS[name] for name in names]
    return [(d, e, f) for d, own in enumerate(lengths) for e, n in enumerate(own) for f in range(n)]


def episodes(samples, dataset=0):
    return {sample[1] for sample in samples if sample[0] == dataset}


def apart(count):
    return [Node((rank,)) for rank in range(count)]


@pytest.mark.parametrize("seed", range(12))
def test_every_frame_comes_once_whatever_changes_on_the_way(roots, seed):
    draw = random.Random(seed)
    gops, shards = draw.choices([1, 2, 10, 250], k=3), draw.choice([1, 2, 3, 4, 7, 64])
    datasets, state, seen, positions = [roots[name] for name in LENGTHS], None, Counter(), []
    for start in range(4):
        ranks, batch = draw.choice([1, 2, 3, 5, 8]), draw.choice([1, 4, 6, 32])
        settings = draw.choice([{}, {"strict_batch_order": True}, {"block_size": 50}])
        job = Job(
            datasets, gops, ranks, state, shards=shards, passes=1, batch_size=batch, **settings
        )
        each = job.take(draw.randrange(1, 300) if start < 3 else 10**6)
        seen.update(sample[:3] for own in each for sample in own)
        positions += [sample[3] for own in each for sample in own]
        state = job.state()
    assert seen == Counter(every_frame(*LENGTHS))
    assert len(set(positions)) == len(positions)


@pytest.mark.parametrize("shards", [1, 3, 8, 64])
@pytest.mark.parametrize(("gop", "passes"), [(2, None), (250, None), (10, 1)])
def test_a_step_has_the_same_samples_on_any_number_of_ranks(roots, shards, gop, passes):
    datasets = [{"path": roots["few"], "weight": 3}, {"path": roots["tiny"], "weight": 0.1}]

    def job(ranks, state=None):
        settings = {"shards": shards, "passes": passes, "strict_batch_order": True}
        return Job(datasets, [gop, 1], ranks, state, batch_size=24 // ranks, **settings)

    expected, found, state = job(1).steps(24), [], None
    assert job(8).steps(24) == expected
    for ranks, steps in (2, 5), (8, 1), (1, 7), (4, 11):
        found += (resumed := job(ranks, state)).steps(steps)
        state = resumed.state()
    assert found == expected


@pytest.mark.parametrize("gop", [2, 250])
@pytest.mark.parametrize("rule", [{}, {"frame_weight": "1 + episode_index % 3"}])
def test_a_node_has_the_same_episodes_in_every_pass_and_run(roots, gop, rule):
    tiny = {"path": roots["rows"], "name": "tiny", "frame_ranges": {0: [[0, 3]]}, "episodes": [0]}
    datasets = [{"path": roots["rows"], "weight": 20} | rule, tiny | {"weight": 1}]
    jobs = (Job(datasets, [gop, 1], 4, None, apart(4), ACTION, seed=seed) for seed in (0, 1))
    runs = [job.take(7000) for job in jobs]
    own = [episodes(first + second) for first, second in zip(*runs, strict=True)]
    assert set().union(*own) == set(range(80)) and sum(map(len, own)) <= 80 + 9
    assert all(max(each) - min(each) > 40 for each in own)  # A random part, and no block.
    assert all({s[2] for s in samples if s[0] == 1} == {0, 1, 2} for samples in runs[0])


def test_weights_hold_in_each_shard_and_frame_weights_over_all(roots):
    weighted = {"path": roots["rows"], "weight": 3, "frame_weight": "if(episode_index < 8, 4, 1)"}
    datasets = [weighted, {"path": roots["rows"], "name": "plain", "weight": 1}]
    each = Job(datasets, [2, 10], 4, streams=ACTION, shards=4).take(16_000)
    assert all(abs(sum(s[0] for s in own) - 4000) <= 10 for own in each)
    counts = Counter(s[1] < 8 for own in each for s in own if s[0] == 0)
    heavy, light = sum(LENGTHS["many"][:8]) * 4, sum(LENGTHS["many"][8:])
    assert counts[True] / counts[False] == pytest.approx(heavy / light, rel=0.02)


def test_a_global_batch_has_the_mixture_even_with_one_lane_for_each_shard(roots):
    datasets = [{"path": roots["many"], "weight": 3}, {"path": roots["few"], "weight": 1}]
    steps = Job(datasets, [2, 2], 1, shards=64, batch_size=64).steps(20)
    assert {sum(sample[0] for sample in step) for step in steps} == {16}


def test_growth_and_exclusion_leave_a_node_its_episodes(roots):
    def job(name, state, **entry):
        dataset = {"path": roots[name], "name": "arm"} | entry
        return Job([dataset], [2], 4, state, apart(4), passes=1)

    whole, first = job("many", None).take(10**5), job("many", None)
    before = first.take(800)
    after = job("grown", first.state(), exclude_episodes=[5]).take(10**5)
    seen = Counter(s[:3] for own in before + after for s in own if s[1] != 5)
    assert set(seen.values()) == {1} and len(seen) == sum(LENGTHS["many"]) - 125 + 2000
    assert not any(s[1] == 5 for own in after for s in own)
    for own, rest in zip(whole, after, strict=True):
        kept = episodes(own)
        assert np.mean([s[1] in kept for s in rest if s[1] < 80]) > 0.95


def test_the_other_nodes_keep_their_frames_when_one_is_lost_and_when_one_joins(roots):
    def job(holds, state):
        nodes = [Node((rank,), own) for rank, own in enumerate(holds)]
        return Job([roots["many"]], [2], len(nodes), state, nodes, batch_size=12)

    first = job([()] * 4, None)
    had, holds = (
        [episodes(own) for own in first.take(2500)],
        [first.plan.holding([r]) for r in range(4)],
    )
    fewer = job([holds[3], holds[0], holds[2]], first.state())
    for old, own in zip([3, 0, 2], fewer.take(3000), strict=True):
        assert len(had[old] - episodes(own)) <= 1 and len(episodes(own) - had[old] - had[1]) <= 2
    more = job([(), *(fewer.plan.holding([r]) for r in range(3)), ()], fewer.state())
    for old, own in zip([3, 0, 2], more.take(2000)[1:4], strict=True):
        assert len(episodes(own) - had[old]) <= 2


@pytest.mark.parametrize("has_caches", [False, True])
def test_a_resume_on_the_same_ranks_leaves_each_its_batches(roots, has_caches):
    def job(ranks, state, nodes=None):
        settings = {"shards": 8, "batch_size": 16, "strict_batch_order": True}
        return Job([roots["many"]], [2], ranks, state, nodes, **settings)

    state = None
    for ranks in 3, 5, 7, 6:
        (first := job(ranks, state)).take(32)
        state = first.state()
        nodes = [Node((rank,), first.plan.holding([rank])) for rank in range(ranks)]
        assert job(ranks, state, nodes if has_caches else None).take(32) == first.take(32)


def test_unlike_nodes_get_whole_shards_and_a_later_run_the_nearest():
    nodes = [Node((0, 2, 3, 4)), Node((1, 5))]
    assert default_shards(nodes) == 3 and default_shards([Node(tuple(range(8))), Node((8,))]) == 2
    columns = assign_columns(nodes, 3, 4)
    assert holding(columns, (1, 5), 3) == ((2 / 3, 1.0, 1.0),)
    later = [Node((0,), holding(columns, (1, 5), 3)), Node((1,), holding(columns, (0, 2), 3))]
    assert assign_columns(later, 2, 4) == (((4, 8),), ((0, 4),))


@pytest.mark.parametrize(("survivors", "new", "shards"), [([3, 0, 2], 0, 12), (range(4), 1, 20)])
def test_a_later_run_on_other_nodes_leaves_each_its_part(survivors, new, shards):
    holds = [((n / 4, (n + 1) / 4, 1.0),) for n in survivors] + [()] * new
    nodes = [Node((rank,), own) for rank, own in enumerate(holds)]
    assert default_shards(nodes) == shards
    assert default_shards(nodes, heeds_caches=False) == len(nodes)
    columns = assign_columns(nodes, shards, 32)
    for rank, old in enumerate(survivors):
        parts = holding(columns, [rank], shards)
        kept = sum(share for start, stop, share in parts if int((start + stop) * 2) == old)
        assert kept == pytest.approx(min(1, len(nodes) / 4))


def test_a_run_keeps_its_shards_and_says_so(roots):
    first = Job([roots["many"]], [2], 2, nodes=apart(2))
    first.take(10)
    resumed = Job([roots["many"]], [2], 4, first.state(), apart(4), shards=8)
    assert resumed.plan.shards == 2 and "keeps the 2 that it began with" in resumed.plan.notice
    unstarted = Job([roots["many"]], [2], 1).state()
    assert Job([roots["many"]], [2], 4, unstarted, apart(4)).plan.shards == 4


def test_loaders_give_equal_steps_with_the_same_random_choices(tmp_path):
    """Prompts are drawn from a sample's position, so that too must not depend on the ranks."""
    entry = {"path": write_marked(tmp_path / "d", [20, 31, 12, 27])}
    entry["prompts"] = {f"task {n}": list("abcdef") for n in range(3)}

    def steps(ranks, count, state=None):
        settings = {"shards": 3, "strict_batch_order": True, "decode_workers": 0, "passes": 1}
        config = config_for(entry, NUMBERS | {TOP: {}}, batch_size=8 // ranks, **settings)
        loaders = [
            ingest.loader(config, rank=r, world_size=ranks, format="numpy") for r in range(ranks)
        ]
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        found, iterators = [], [_epochs(loader) for loader in loaders]
        for _ in range(count):
            step = joined(next(each) for each in iterators)
            found.append(sorted(zip(step["position"], step["index"], step["task"], strict=True)))
        return found, [loader.state_dict() for loader in loaders]

    (expected, _), (first, state) = steps(1, 20), steps(2, 5)
    assert first + steps(2, 15, state)[0] == expected
    assert first + steps(1, 15, state)[0] == expected


def _epochs(loader):
    while True:
        yield from loader


def test_a_state_stays_small_over_many_phases_and_is_read_back_whole(roots, monkeypatch):
    monkeypatch.setattr(state_packing, "_PLAIN_PAIRS", 5)
    draw, state, gaps = random.Random(0), None, []
    for _ in range(30):
        entry = {"path": roots["many"], "weight": 1}
        datasets = [entry | {"name": name, "weight": draw.uniform(1, 3)} for name in "abc"]
        job = Job(datasets, [2, 10, 250], draw.choice([3, 4]), state, shards=8, batch_size=4)
        job.take(draw.randrange(100, 400))
        state = job.state()
        gaps.append(sum(len(d.consumed) for d in read_state(state).datasets.values()))
        assert read_state(state).to_dict() == state
    assert "spent" in state["packed"] and max(gaps[15:]) < 2 * max(gaps[:5]) < 200
    with pytest.raises(ingest.ConfigError, match="not a saved data state"):
        read_state(state | {"packed": state["packed"] | {"spent": "AAAA"}})
