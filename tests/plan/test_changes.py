"""A run whose datasets select other frames after a resume. Only the plan is made, no sample."""

import json
import random
from collections import Counter

import numpy as np
import pytest

import ingest
from ingest.catalog import open_catalog
from ingest.plan.cohorts import new_cohort
from ingest.plan.frame_sets import frame_set
from ingest.plan.plan import Plan
from ingest.plan.ranges import Ranges
from ingest.plan.remainder import PassOrder
from ingest.plan.sizes import gop_runs
from ingest.plan.state_io import read_state
from tests.bench.growth import write_metadata
from tests.plan.test_plan import CAMERA, frames, plan, stopped
from tests.properties.cases import SEED_COUNT
from tests.support import config_for

LENGTHS = [41, 60, 1, 37, 90, 12, 55, 23]


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    folder = tmp_path_factory.mktemp("changes")
    lengths = {"a": LENGTHS, "young": LENGTHS[:5], "b": [70, 30], "long": [300] * 40}
    return {name: write_metadata(folder / name, value) for name, value in lengths.items()}


def selected(entry):
    selection = open_catalog(config_for(entry, CAMERA)).datasets[0].selection
    return set(zip(*(each.tolist() for each in selection.frame_indices()), strict=True))


def draw_entry(draw, path, episodes):
    entry = {"path": path, "name": "a", "drop_first": draw.choice([0, 0, 3])}
    entry["drop_last"] = draw.choice([0, 0, 7])
    entry["exclude_episodes"] = draw.sample(range(1, episodes), draw.randrange(episodes))
    return entry | draw.choice(
        [{}, {}, {"frame_ranges": {1: [[2, 9], [20, draw.randrange(21, 60)]]}}]
    )


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_a_finite_pass_has_each_frame_once_through_any_changes(roots, seed):
    draw, seen, state = random.Random(seed), Counter(), None
    gop, shuffle, grows_at = draw.choice([1, 2, 10, 250]), draw.random() < 0.8, draw.randrange(4)
    for start in range(6):
        if start in (0, grows_at) or draw.random() < 0.8:
            entry = draw_entry(
                draw, *((roots["young"], 5) if start < grows_at else (roots["a"], 8))
            )
        made = plan([entry, roots["b"]], [gop, 2], state, passes=1, shuffle=shuffle)
        rest, wanted = made.samples(0, made.total), selected(entry)
        assert sorted(frames(rest, 0)) == sorted(wanted - {key[1:] for key in seen if not key[0]})
        assert len(frames(rest, 1)) == 100 - sum(key[0] for key in seen)
        rows = [row for row in range(min(len(rest), draw.randrange(90))) if draw.random() < 0.7]
        seen.update(frames(rest)[row] for row in rows)
        state = stopped(made, rest.position[rows] - made.state.first_position)
    assert set(seen.values()) <= {1}


@pytest.mark.parametrize("seed", range(SEED_COUNT // 2))
def test_an_endless_run_keeps_its_passes_level_through_any_changes(roots, seed):
    draw, seen, state, always = random.Random(seed), Counter(), None, None
    gop = draw.choice([1, 2, 10, 250])
    for _ in range(5):
        entry = draw_entry(draw, roots["a"], 8)
        entry["exclude_episodes"] = [number for number in entry["exclude_episodes"] if number != 7]
        made, wanted = plan(entry, [gop], state), selected(entry)
        always = wanted & (always or wanted)
        starts = draw.sample(range(0, 600, 50), 4)  # Blocks of other ranks are missing between.
        found = [made.samples(start, start + 50) for start in starts]
        assert all(set(frames(block, 0)) <= wanted for block in found)
        seen.update(frame for block in found for frame in frames(block, 0))
        state = stopped(
            made, [position for start in starts for position in range(start, start + 50)]
        )
    passes = 2 + max(part.consumed[-1][1] // part.frames for part in state.end_phase().values())
    seen.update(frames(plan(entry, [gop], state, passes=passes).samples(0, 10**6), 0))
    assert {seen[frame] for frame in always} == {passes} == {max(seen.values())}


@pytest.mark.parametrize("gop", [1, 2, 7, 250])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_frames_draw_is_the_one_that_gives_it(roots, gop, shuffle):
    catalog = open_catalog(config_for({"path": roots["a"], "drop_first": 3}, CAMERA))
    (dataset,), (runs,) = catalog.datasets, gop_runs(catalog, [gop])
    order = PassOrder(new_cohort(dataset, 0, dataset.selection, runs), 3, 5, shuffle, False)
    draws = np.random.default_rng(0).permutation(order.size)[:100]
    found = order.draws_of(Ranges.of(order.frames(draws)))
    assert found.pairs.tolist() == Ranges.of(draws).pairs.tolist()
    assert len(order.draws_of(frame_set(dataset.selection))) == order.size


def test_shares_stay_exact_and_the_change_is_forgotten_after_its_pass(roots):
    def entries(**settings):
        return [{"path": roots["a"], "weight": 3, **settings}, {"path": roots["b"], "weight": 1}]

    state = stopped(plan(entries(), [2, 2]), range(128))
    made = plan(entries(exclude_episodes=[1, 4]), [2, 2], state)
    assert set(made.samples(0, 1280).dataset.reshape(-1, 128).sum(1)) == {32}
    assert made.state.datasets["a"].changes
    later = plan(entries(exclude_episodes=[1, 4]), [2, 2], stopped(made, range(1280)), passes=99)
    assert not later.state.datasets["a"].changes


@pytest.mark.parametrize("gop", [2, 250])
def test_frames_that_join_late_in_a_pass_come_at_their_usual_rate(roots, gop):
    first = plan({"path": roots["long"], "drop_last": 100}, [gop])
    done = 7000 // first.grid_size * first.grid_size
    made = plan(roots["long"], [gop], stopped(first, range(done)))
    found = made.samples(0, 2048)
    is_new = (found.frame >= 200).reshape(-1, 32)
    assert is_new.mean() == pytest.approx(1 / 3, abs=0.03) and is_new.sum(1).max() <= 14
    assert np.median([len(set(batch)) for batch in found.episode_slot.reshape(-1, 32)]) > 19


def test_the_state_stays_small_through_many_exclusions(roots):
    state = None
    for count in range(12):
        made = plan({"path": roots["long"], "exclude_episodes": list(range(count))}, [2], state)
        state = stopped(made, range(made.grid_size))
    assert len(json.dumps(state.to_dict())) < 12 * 200


@pytest.mark.parametrize("lengths", [LENGTHS[1:], [*LENGTHS[:3], *LENGTHS[4:]], [42, *LENGTHS[1:]]])
@pytest.mark.parametrize("excluded", [[], [0], [3]])
def test_replaced_or_renumbered_files_are_no_change_of_settings(roots, tmp_path, lengths, excluded):
    state = stopped(plan(roots["a"], [2]), range(9))
    entry = {"path": write_metadata(tmp_path / "a", lengths), "exclude_episodes": excluded}
    for saved in (state, read_state(as_version_1(state))):
        with pytest.raises(ingest.ConfigError, match=r"'a' has changed.*episodes or their lengths"):
            plan(entry, [2], saved)


def as_version_1(state):
    saved = {key: value for key, value in state.to_dict().items() if key != "selections"}
    for part in saved["datasets"].values():
        del part["end"]
    return saved | {"version": 1}


@pytest.mark.parametrize(
    ("then", "now"),
    [
        ({}, {"exclude_episodes": [7]}),
        ({"exclude_episodes": [4]}, {"exclude_episodes": [4, 0, 1]}),
        ({"exclude_episodes": [1, 6]}, {"exclude_episodes": [1, 3, 6], "drop_last": 2}),
        ({}, {"episodes": [1, 3]}),
    ],
)
def test_a_version_1_state_takes_an_exclusion(roots, then, now):
    first = plan({"path": roots["a"]} | then, [2], passes=1)
    state, entry = read_state(as_version_1(stopped(first, range(70)))), {"path": roots["a"]} | now
    found = frames(plan(entry, [2], state, passes=1).samples(0, 999), 0)
    assert sorted(found) == sorted(selected(entry) - set(frames(first.samples(0, 70), 0)))


def split_plan(entries, state=None, fraction=0.25):
    config = config_for(entries, CAMERA, f"mixture.validation_fraction={fraction}")
    made = Plan(open_catalog(config), [2] * len(config.mixture.datasets), state)
    return stopped(made, range(9))


def test_no_change_moves_an_episode_between_the_splits(roots):
    def entry(**settings):
        return {"path": roots["a"], "validation_episodes": [1], **settings}

    state = split_plan(entry())
    for held, words in ([], "1 would move from validation to"), ([1, 2], "2 would move from train"):
        with pytest.raises(ingest.ConfigError, match=rf"episode {words}.*episodes: \[1\]"):
            split_plan(entry(validation_episodes=held), state)
    with pytest.raises(ingest.ConfigError, match="would move"):
        split_plan(roots["a"], split_plan(roots["a"]), fraction=0.5)

    # An episode remembers its side while it is left out.
    state = split_plan(entry(validation_episodes=[], exclude_episodes=[1, 2]), state)
    split_plan(entry(), state)
    with pytest.raises(ingest.ConfigError, match="episode 2 would move from training"):
        split_plan(entry(validation_episodes=[1, 2]), state)

    # The second entry does not train on what the first holds out.
    state = split_plan([entry(), entry(validation_episodes=[])])
    with pytest.raises(ingest.ConfigError, match=r"'a-2'.*episode 1 would move from validation"):
        split_plan([entry(exclude_episodes=[1]), entry(validation_episodes=[])], state)
    split_plan(
        [entry(exclude_episodes=[1]), entry(validation_episodes=[], exclude_episodes=[1])], state
    )


def test_a_damaged_record_is_refused(roots):
    saved = stopped(plan({"path": roots["a"], "exclude_episodes": [1]}, [2]), range(9)).to_dict()
    saved["selections"]["a"]["episodes"] = "eJw="
    with pytest.raises(ingest.ConfigError, match="The data state is damaged"):
        plan(roots["a"], [2], read_state(saved))
