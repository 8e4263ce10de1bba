import itertools
import json
import shutil
from collections import Counter

import numpy as np
import pytest

import ingest
from tests.catalog.curation.support import LENGTHS, config_with, frames_where, pairs
from tests.support import NUMBERS, TOP, in_order, joined, local_batches, write_marked


def taken(config, count=None, state=None):
    """Some batches' samples, and the data state after them, as a file would hold it."""
    with local_batches(config, state) as batches:
        found = joined(itertools.islice(batches, count))
        return found, json.loads(json.dumps(batches.state_dict()))


def grown(root, lengths):
    shutil.rmtree(root, ignore_errors=True)
    return write_marked(root, lengths, cameras=())


def test_a_weighted_and_augmented_run_resumes_exactly(labelled):
    rules = {"frame_weight": "1 + frame_index", "prompts": {"task 1": ["one", "two"]}}
    overrides = "sample.transforms=[ingest.augment:ColorJitter]", "loader.block_size=20"
    config = config_with(labelled, {TOP: {}}, *overrides, where="NOT intervention", **rules)
    first, state = taken(config, 3)
    both, whole = joined([first, taken(config, 6, state)[0]]), taken(config, 14)[0]
    assert len(set(both["position"])) == 288 and set(range(200)) <= set(both["position"])
    at = np.argsort(whole["position"])[both["position"]]
    for key in both:
        np.testing.assert_array_equal(both[key], whole[key][at])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"where": "frame_index > 3"}, "without 4 frames: where is now frame_index > 3."),
        ({"where": None}, "with 12 more frames: where is now not set."),
        ({"frame_weight": "frame_index"}, "with new weights: frame_weight is now frame_index."),
        ({"exclude_episodes": [0]}, "without 37 frames: episode 0 is left out."),
        ({"drop_last": 1}, "without 4 frames: episodes now lose their first 0 and last 1 frames."),
    ],
)
def test_a_change_is_named_once(labelled, change, words, caplog):
    _, state = taken(config_with(labelled, where="frame_index > 2"), 1)
    for _ in range(2):
        _, state = taken(config_with(labelled, **{"where": "frame_index > 2"} | change), 1, state)
    (line,) = caplog.messages
    assert line.startswith(f"Dataset 'labelled' resumes {words}")


def test_a_dataset_that_grew_twice_gives_each_frame_once(tmp_path):
    root, state, seen = tmp_path / "a", None, []
    for episodes, batches in [(2, 2), (3, 1), (4, None)]:
        grown(root, LENGTHS[:episodes])
        config = config_with(root, NUMBERS, "loader.passes=1", where="frame_index > 0")
        found, state = taken(config, batches, state)
        seen += pairs(found)
    assert sorted(seen) == frames_where(lambda e, row: row > 0)


def test_new_episodes_join_an_endless_run_at_their_share(tmp_path):
    config = config_with(grown(tmp_path / "a", LENGTHS[:2]), NUMBERS, "loader.block_size=32")
    first, state = taken(config, 3)
    grown(tmp_path / "a", LENGTHS)
    later, _ = taken(config, 30, state)
    assert np.mean(later["episode_index"] >= 2) == pytest.approx(85 / 185, abs=0.01)
    counts = Counter(pairs(first) + pairs(later))
    old = [count for (episode, _), count in counts.items() if episode < 2]
    assert len(counts) == 185 and max(old) - min(old) <= 1


def test_growth_moves_no_episode_between_the_splits(tmp_path):
    config = config_with(
        grown(tmp_path / "a", [9] * 8), NUMBERS, "mixture.validation_fraction=0.25"
    )
    held_out = set(in_order(config, split="validation")["episode_index"])
    _, state = taken(config, 1)
    grown(tmp_path / "a", [9] * 16)
    now = set(in_order(ingest.pin_commits(config, state), split="validation")["episode_index"])
    assert now & set(range(8)) == held_out and len(now) == 4
    assert set(taken(config, 12, state)[0]["episode_index"]) == set(range(16)) - now


def test_a_change_to_old_episodes_is_no_growth(tmp_path):
    config = config_with(grown(tmp_path / "a", [40, 60]))
    _, state = taken(config, 1)
    grown(tmp_path / "a", [41, 59, 30])
    with pytest.raises(ingest.ConfigError, match="Dataset 'a' has changed"):
        taken(config, 1, state)
