import itertools
import json
import shutil
from collections import Counter

import numpy as np
import pytest

import ingest
from ingest.plan import changes, records
from ingest.samples.pipeline import Pipeline
from tests.catalog.curation.support import LENGTHS, config_with, frames_where, kept, pairs
from tests.support import (
    NUMBERS,
    TOP,
    config_for,
    data_file,
    edit_column,
    in_order,
    joined,
    local_batches,
    local_loader,
    write_marked,
)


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


def run_through(root, *starts, between=lambda: None):
    """Takes two batches with each start's settings, and with the last the rest of one pass."""
    seen, state = [], None
    for settings in starts:
        config = config_with(root, NUMBERS, "loader.passes=1", "loader.batch_size=8", **settings)
        found, state = taken(config, None if settings is starts[-1] else 2, state)
        seen += pairs(found)
        between()
    assert len(set(seen)) == len(seen)
    return set(seen), set(pairs(found))


def label(path, bad):
    lines = [f"{episode},{int(episode != bad)},{1 + episode}\n" for episode in range(4)]
    path.write_text("episode_index,ok,weight\n" + "".join(lines))
    return {"tables": {"labels": str(path)}, "where": "labels.ok = 1"}


@pytest.mark.parametrize("lists_frames", [True, False])
def test_rules_that_change_twice_in_a_pass(labelled, monkeypatch, lists_frames):
    """A quantile selects other frames of every episode when one is left out."""
    if not lists_frames:  # As with a large dataset.
        monkeypatch.setattr(records, "_SPARE_BYTES", 0)
        monkeypatch.setattr(changes.Changes, "_shorter", lambda self, before, after, record: record)
    idle = {"drop_idle": {"stream": "state", "dims": [2], "threshold": 0.5, "min_idle": 1}}
    idle["drop_idle"] |= {"min_moving": 1, "trim_end": 0}
    median = {"where": "index > quantile_cont(index, 0.3) OVER ()"}
    last = median | {"exclude_episodes": [3]}
    seen, rest = run_through(labelled, idle, median, last)
    assert rest <= set(kept(labelled, **last)) <= seen


def test_a_side_table_that_is_edited_and_then_deleted(labelled, tmp_path):
    path = tmp_path / "labels.csv"
    edits = iter([lambda: label(path, 2), path.unlink, lambda: None])
    starts = label(path, 0), label(path, 0), {"exclude_episodes": [1]}
    seen, rest = run_through(labelled, *starts, between=lambda: next(edits)())
    assert rest <= set(frames_where(lambda episode, _: episode != 1)) <= seen


def test_a_side_table_whose_frames_were_too_many_to_list(labelled, tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_NEEDED_BYTES", 0)
    first = label(tmp_path / "labels.csv", 0)
    with pytest.raises(ingest.ConfigError, match=r"too many.*an additional table"):
        run_through(labelled, first, dict(first), between=lambda: label(tmp_path / "labels.csv", 2))
    first, more = label(tmp_path / "labels.csv", 0), label(tmp_path / "more.csv", 2)
    tables = first["tables"] | {"more": more["tables"]["labels"]}
    seen, rest = run_through(labelled, first, {"tables": tables, "where": "more.ok = 1"})
    assert rest <= set(frames_where(lambda episode, _: episode != 2)) <= seen


def test_an_episode_that_breaks_can_be_left_out(tmp_path):
    root = write_marked(tmp_path / "a", LENGTHS, cameras=(), episodes_per_data_file=1)
    rule = {"where": "action[3] > 0"}
    last = rule | {"exclude_episodes": [1]}
    seen, rest = run_through(root, rule, last, between=lambda: data_file(root, 1).write_text("cut"))
    assert rest <= set(kept(root, **last)) <= seen


@pytest.mark.parametrize("excluded", [[], [1]])
def test_other_values_of_the_same_lengths_are_refused(tmp_path, excluded):
    root, rule = grown(tmp_path / "a", LENGTHS), {"where": "action[3] > 0"}
    _, state = taken(config_with(root, **rule), 1)
    edit_column(data_file(root), "action", lambda values: values[::-1])
    with pytest.raises(ingest.ConfigError, match="or the values that where go by"):
        taken(config_with(root, **rule, exclude_episodes=excluded), 1, state)


def planned(pipeline, count):
    found = pipeline.plan.samples(0, count)
    return list(zip(found.episode_slot.tolist(), found.frame.tolist(), strict=True))


@pytest.mark.parametrize("by_table", [False, True])
def test_weighted_frames_keep_their_cycle_when_an_episode_leaves(labelled, tmp_path, by_table):
    settings = label(tmp_path / "labels.csv", None) | {"frame_weight": "labels.weight"}
    first = Pipeline(config_with(labelled, **settings))
    state, cycle = first.plan.state.to_dict() | {"done": [[0, 60]]}, planned(first, 185)
    settings |= label(tmp_path / "labels.csv", 3) if by_table else {"exclude_episodes": [3]}
    rest = Counter(frame for frame in cycle[60:] if frame[0] != 3)
    for _ in range(2):  # The second start builds the rest of the cycle from the state alone.
        resumed = Pipeline(config_with(labelled, **settings), state=state)
        assert Counter(planned(resumed, rest.total())) == rest
        state = resumed.plan.state.to_dict()


def test_new_weights_apply_at_once(labelled, tmp_path):
    (path := tmp_path / "labels.csv").write_text("episode_index,w\n0,9\n1,1\n2,1\n3,1\n")
    config = config_with(labelled, tables={"labels": str(path)}, frame_weight="labels.w")
    _, state = taken(config, 1)
    path.write_text("episode_index,w\n0,1\n1,1\n2,0\n3,2\n")
    episodes = [episode for episode, _ in planned(Pipeline(config, state=state), 1024)]
    assert np.bincount(episodes) / 1024 == pytest.approx([0.2, 0.3, 0, 0.5], abs=0.03)
    with pytest.raises(ingest.ConfigError, match="other frame weights"):
        Pipeline.as_saved(config, "train", state)


def test_old_samples_are_found_again_after_a_table_was_edited_and_the_dataset_grew(tmp_path):
    root, path = grown(tmp_path / "a", LENGTHS[:3]), tmp_path / "labels.csv"
    config = config_with(root, **label(path, 0))
    _, state = taken(config, 1)
    label(path, 1)
    second = Pipeline(config, state=state)
    label(path, 2)
    grown(root, LENGTHS)
    again = Pipeline.as_saved(config, "train", second.plan.state.to_dict())
    assert planned(again, 500) == planned(second, 500)


def test_a_state_of_one_rank_cannot_take_a_change_of_equally_many_frames(tmp_path):
    root = grown(tmp_path / "a", [30] * 4)
    with local_loader(config_with(root, exclude_episodes=[0]), 0, 2) as loader:
        list(itertools.islice(loader, 2))
        state = loader.state_dict()
    with pytest.raises(ingest.ConfigError, match="covers only the ranks"):
        local_loader(config_with(root, exclude_episodes=[1]), 0, 2).load_state_dict(state)


def test_an_exclusion_keeps_the_statistics_and_the_length_follows(tmp_path, caplog):
    """The dataset is in the mixture twice, so its statistics record which frames each selects."""
    root, streams = grown(tmp_path / "a", LENGTHS), {"action": {"normalize": "zscore"}}
    entries = [{"path": root, "episodes": [0, 1]}, {"path": root, "episodes": [2, 3]}]
    where = f"sample.norm_stats={tmp_path / 'stats'}"
    config = config_for(entries, streams, where, passes=1, batch_size=5, strict_batch_order=True)
    ingest.stats(config)
    before, (first, state) = in_order(config), taken(config, 4)
    config = config.replace({"mixture.datasets.0.exclude_episodes": [0]})
    rest, _ = taken(config, None, state)
    Pipeline(config.replace({"mixture.validation_fraction": 0.5}), "validation")
    assert len(caplog.messages) == 1
    np.testing.assert_array_equal(rest["action"], before["action"][rest["index"]])
    assert sorted(rest["index"]) == sorted(set(range(40, 185)) - set(first["index"]))
    with local_loader(config) as loader:
        loader.load_state_dict(state)
        assert sorted(joined(loader)["index"]) == sorted(rest["index"])
        assert len(loader) == len(list(loader)) == 29


def test_an_epoch_whose_remaining_frames_are_all_left_out_is_over(labelled):
    settings = "loader.passes=1", "loader.shuffle=false", "loader.decode_workers=0"
    with ingest.loader(config_with(labelled, NUMBERS, *settings), format="numpy") as loader:
        list(itertools.islice(loader, 2))
        state = loader.state_dict()
    config = config_with(labelled, NUMBERS, *settings, episodes=[0])
    with ingest.loader(config, format="numpy") as loader:
        loader.load_state_dict(state)
        assert not list(loader) and len(joined(loader)["index"]) == 40
