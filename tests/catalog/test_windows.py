"""Strides, histories and whole windows. The property tests combine them with other settings."""

import itertools
import json

import numpy as np
import pytest

import ingest
from tests.support import (
    TOP,
    command_here,
    config_for,
    in_order,
    joined,
    read_marks,
    saved,
    stacked,
    write_marked,
)

WHOLE, IN_PROCESS = "sample.whole_windows=true", "loader.decode_workers=0"
FUTURE_FRAMES = f"sample.streams.top={{source: {TOP}, horizon: 3}}"
CLIPS = {
    "top": {"source": TOP, "history": 2, "stride": 2},
    "actions": {"source": "action", "horizon": 3},
}


@pytest.fixture(scope="module")
def fast(tmp_path_factory):
    return write_marked(tmp_path_factory.mktemp("windows") / "fast", [16, 12, 13, 3], 30)


@pytest.fixture(scope="module")
def slow(tmp_path_factory):
    return write_marked(tmp_path_factory.mktemp("windows") / "slow", [7, 5, 4], 10)


def places(found):
    keys = "dataset_index", "episode_index", "frame_index"
    return list(zip(*(found[key].tolist() for key in keys), strict=True))


def frames_of_first_episode(config):
    found = in_order(config)
    return found["frame_index"][found["episode_index"] == 0].tolist()


@pytest.mark.parametrize(
    ("short", "offsets"),
    [
        ({"horizon": 3, "stride": 2}, [0, 2, 4]),
        ({"history": 3, "stride": 2}, [-4, -2, 0]),
        ({"history": 2}, [-1, 0]),
        ({"horizon": 2, "stride": 1}, [0, 1]),
    ],
)
def test_a_stride_is_its_offsets_and_shares_their_statistics(fast, slow, tmp_path, short, offsets):
    def config_with(window, folder):
        streams = {
            "top": {"source": TOP, **window},
            "state": {"source": "observation.state", **window},
            "actions": {"source": "action", "delta": "state", "normalize": "zscore", **window},
        }
        overrides = "sample.fps=15", f"sample.norm_stats={tmp_path / folder}", IN_PROCESS
        config = config_for([fast, slow], streams, *overrides)
        ingest.stats(config)
        return config, json.loads((tmp_path / folder / "fast/norm_stats.json").read_text())

    one, its_statistics = config_with(short, "one")
    other, statistics = config_with({"offsets": offsets}, "other")
    assert its_statistics == statistics
    np.testing.assert_equal(in_order(one), in_order(other))


def test_statistics_of_another_stride_are_refused(fast, tmp_path):
    streams = {"action": {"horizon": 3, "stride": 2, "normalize": "zscore"}}
    ingest.stats(config := config_for(fast, streams, f"sample.norm_stats={tmp_path}", IN_PROCESS))
    with pytest.raises(ingest.ConfigError, match=r"offsets .0, 2, 4."):
        ingest.Preprocessor(config.replace({"sample.streams.action.stride": None}))


def test_each_dataset_drops_what_its_rate_requires(fast, slow):
    found = in_order(config_for([fast, slow], CLIPS, WHOLE, "sample.fps=10"))
    at_30_fps = [(0, 0, frame) for frame in range(6, 10)] + [(0, 2, 6)]
    at_10_fps = [(1, 0, 2), (1, 0, 3), (1, 0, 4), (1, 1, 2)]
    assert places(found) == at_30_fps + at_10_fps
    assert not (found["top_is_pad"].any() or found["actions_is_pad"].any())
    back = np.where(found["dataset_index"] == 0, 6, 2)
    assert (read_marks(found["top"][:, 0])[:, 0] == found["frame_index"] - back).all()


@pytest.mark.parametrize(
    ("overrides", "frames"),
    [
        ([WHOLE], range(2, 14)),
        (["sample.streams.top.whole_windows=true"], range(2, 16)),
        ([WHOLE, "sample.streams.top.whole_windows=false"], range(14)),
        (
            [WHOLE, "mixture.datasets.0.drop_first=1", "mixture.datasets.0.drop_last=3"],
            range(2, 13),
        ),
        ([WHOLE, "mixture.datasets.0.frame_ranges={0: [[0, 4], [12, 16]]}"], [2, 3, 12, 13]),
        ([WHOLE, f"mixture.datasets.0.camera_lag={{{TOP}: -1}}"], range(3, 14)),
        ([WHOLE, f"mixture.datasets.0.camera_lag={{{TOP}: 1}}"], range(2, 14)),
        ([WHOLE, f"mixture.datasets.0.camera_lag={{{TOP}: 1}}", FUTURE_FRAMES], range(13)),
        ([WHOLE, "sample.streams.actions={source: action, offsets: [5]}"], range(2, 11)),
        ([WHOLE, "sample.streams.task={whole_windows: true}"], range(2, 14)),
    ],
)
def test_which_frames_are_left(fast, overrides, frames):
    assert frames_of_first_episode(config_for(fast, CLIPS, *overrides)) == list(frames)


def test_a_stream_that_a_dataset_lacks_costs_it_no_frames(fast):
    extra = {"source": "observation.images.side", "size": [8, 8], "horizon": 9, "optional": True}
    found = in_order(config_for(fast, {"action": {}, "side": extra}, WHOLE))
    assert len(found["index"]) == 44
    assert found["side_is_pad"].all() and not found["side_mask"].any()


def test_describe_says_what_was_left_out(fast, slow, tmp_path):
    config = config_for([fast, slow], CLIPS, WHOLE, "sample.fps=10")
    found = [(d["dropped"], d["too_short"]) for d in ingest.describe(config)["datasets"]]
    assert found == [({"whole_windows": 39}, [1, 3]), ({"whole_windows": 12}, [2])]
    text = command_here("describe", saved(config, tmp_path)).stdout
    assert "dropped by whole_windows" in text and "too short for a whole window: 2 (1, 3)" in text


def test_a_dataset_or_a_split_without_a_whole_window_is_named(fast, slow):
    with pytest.raises(ingest.ConfigError, match=r"'slow'.* needs 4 frames before .* 4 after it"):
        ingest.describe(config_for([fast, slow], {"action": {"offsets": [-4, 4]}}, WHOLE))
    config = config_for({"path": fast, "validation_episodes": [3]}, CLIPS, WHOLE)
    with pytest.raises(ingest.ConfigError, match=r"validation split is empty.* too short"):
        ingest.describe(config, split="validation")


def test_a_sampler_counts_only_whole_windows(fast):
    config = config_for(fast, CLIPS, WHOLE, IN_PROCESS, batch_size=3)
    samples = ingest.dataset(config)
    assert len(samples) == len(samples.frame_weights()) == 12 + 8 + 9
    with ingest.loader(config, sampler=[0, 12, 28], format="numpy") as loader:
        (batch,) = loader
    expected = [(0, 0, 2), (0, 1, 2), (0, 2, 10)]
    assert sorted(places(batch)) == places(stacked([samples[n] for n in (0, 12, 28)])) == expected


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"sample.whole_windows": False}, "with 15 more frames: episodes now lose their first 0"),
        ({"sample.streams.top.stride": 3}, "without 3 frames: episodes now lose their first 3"),
    ],
)
def test_resuming_with_other_whole_windows(fast, change, words, caplog):
    config = config_for(fast, CLIPS, WHOLE, IN_PROCESS, batch_size=2, passes=1)
    with ingest.loader(config, format="numpy") as loader:
        seen, state = places(joined(itertools.islice(loader, 4))), loader.state_dict()
    with ingest.loader(config.replace(change), format="numpy") as loader:
        loader.load_state_dict(state)
        rest, every = places(joined(loader)), places(joined(loader))
    assert sorted(rest) == sorted(set(every) - set(seen)) and words in caplog.text


@pytest.mark.parametrize("rule", ["null", "frame_index % 2 = 0"])
def test_a_prepared_dataset_has_the_same_windows(fast, tmp_path, rule):
    entry = {"path": fast, "camera_lag": {TOP: -1}}
    config = config_for(entry, CLIPS, WHOLE, IN_PROCESS, f"mixture.where={rule}")
    result = ingest.prepare(config, tmp_path / "out")
    assert result["datasets"][0]["frames"] == 16 + 12 + 13
    found, expected = in_order(ingest.load_config(result["config"])), in_order(config)
    assert places(found) == places(expected) and not found["top_is_pad"].any()
    np.testing.assert_array_equal(found["actions"], expected["actions"])
    np.testing.assert_array_equal(*(read_marks(each["top"][:, 0]) for each in (found, expected)))


@pytest.mark.parametrize("fps", [60, 90, 300])
def test_past_actions_never_include_the_current_one(marked, fps):
    streams = {"now": {"source": "action"}, "past": {"source": "action", "offsets": [-2, -1]}}
    samples = ingest.dataset(config_for(marked, streams, f"sample.fps={fps}"))
    assert (samples[10]["past"] == samples[9]["now"]).all()
    assert (samples[10]["past"] != samples[10]["now"]).any()
