"""What earlier releases stored still opens. The files in tests/stored are never rewritten."""

import json

import numpy as np
import pytest
import torch

import ingest
from ingest.plan.state_io import read_state
from ingest.samples.pipeline import Pipeline
from ingest.trainers.options import Options
from ingest.training import checkpoints
from ingest.training.run_dir import RunDir
from tests.support import (
    NUMBERS,
    ROOT,
    TOP,
    assert_shows_its_row,
    config_for,
    in_order,
    joined,
    local_loader,
    plan_of,
)

STORED = ROOT / "tests/stored"


def test_a_version_1_checkpoint_resumes_with_the_same_samples(marked):
    """Its data state is in its second phase, after a dataset was added."""
    config = config_for([marked, marked], NUMBERS | {TOP: {}}, f"train.run_dir={STORED / 'run-1'}")
    saved = checkpoints.latest(run_dir := RunDir(config))
    assert saved.step == 7
    assert torch.equal(saved.load_weights(run_dir)["model"]["weight"], torch.ones(1, 2))
    found = plan_of(config, read_state(saved.data)).samples(0, 200)
    columns = [
        column.tolist()
        for column in (found.position, found.dataset, found.episode_slot, found.frame)
    ]
    assert columns == json.loads((STORED / "run-1/next-samples.json").read_text())


def test_a_prepared_dataset_of_the_first_release():
    folder = STORED / "prepared-1"
    config = ingest.load_config(folder / "config.yaml", [f"mixture.datasets.0.path={folder / 'd'}"])
    found = in_order(config)
    assert_shows_its_row(found)
    assert found["state"][:, :2].tolist() == [
        [e, f] for e, n in enumerate([5, 6]) for f in range(n)
    ]


def test_a_converted_recording_keeps_its_stale_rows_and_its_rotation():
    config = config_for(STORED / "converted-1", None, "mixture.on_error=skip")
    found = in_order(config)
    assert found["frame_index"].tolist() == [*range(6), *range(8, 12)]
    assert_shows_its_row(found | {TOP: found[TOP][..., ::-1, ::-1]})
    assert (
        '{"rotate": 180, "applied": true}' in ingest.describe(config)["datasets"][0]["warnings"][0]
    )


def test_statistics_of_the_first_release(marked):
    streams = {"state": NUMBERS["state"] | {"normalize": "zscore"}}
    found = in_order(config_for(marked, streams, f"sample.norm_stats={STORED / 'stats-1'}"))
    np.testing.assert_allclose([found["state"].mean(), found["state"].std()], [0, 1], atol=1e-4)


def test_statistics_with_a_version_1_record(marked):
    """They are of the same dataset at another path, with a transform."""
    entry = {"path": marked, "transform": "tests.plugins:double_state"}
    streams = {"actions": NUMBERS["actions"] | {"normalize": "zscore", "pad_to": 5}}
    streams["state"] = NUMBERS["state"] | {"normalize": "zscore"}
    config = config_for(entry, streams, f"sample.norm_stats={STORED / 'computed-from-1'}")
    found = in_order(config)
    np.testing.assert_allclose([found["state"].mean(), found["state"].std()], [0, 1], atol=1e-4)
    elsewhere = ingest.parse_config(config, ["mixture.datasets.0.path=/gone/marked"])
    stored = in_order(config_for(marked, NUMBERS))["actions"][7]
    served = ingest.Preprocessor(elsewhere).actions(found["actions"][7])
    np.testing.assert_allclose(served, stored, atol=1e-4)
    with pytest.raises(ingest.ConfigError, match="with the transform"):
        in_order(ingest.parse_config(config, ["mixture.datasets.0.transform=null"]))


def test_a_version_1_state_in_a_trainers_checkpoint(marked):
    options = Options().resumed(STORED / "trainer-1.json")
    config = config_for(marked, NUMBERS, *options.overrides, passes=1)
    loader = local_loader(config)
    loader.load_state_dict(options.state)
    assert config.loader.seed == 4
    assert sorted(joined(loader)["position"]) == [*range(32, 128), *range(192, 300)]


def test_a_version_2_state_whose_frames_changed_in_its_pass(marked):
    """Episodes have left and come back, and a rule was set. It takes a further change too."""
    stored = json.loads((STORED / "changes-2.json").read_text())
    for key, excluded in ("next", []), ("next_without_episode_4", [4]):
        entry = {"path": marked, "exclude_episodes": excluded} | stored["settings"]
        config = config_for(entry, NUMBERS | {TOP: {}}, "mixture.validation_fraction=0.2")
        found = plan_of(config, read_state(stored["state"])).samples(0, 128)
        assert [found.episode_slot.tolist(), found.frame.tolist()] == stored[key]


def test_a_version_1_checkpoint_takes_an_exclusion(marked):
    state = read_state(json.loads((STORED / "trainer-1.json").read_text())["data"])
    plans = [
        plan_of(
            config_for({"path": marked, "exclude_episodes": e}, NUMBERS, passes=1, seed=4), state
        )
        for e in ([], [3])
    ]
    before, after = (
        sorted(zip(found.episode_slot, found.frame, strict=True))
        for found in (plan.samples(0, 300) for plan in plans)
    )
    assert after == [frame for frame in before if frame[0] != 3] != before


def sharded_config(marked, passes=None):
    weighted = {"path": marked, "name": "a", "weight": 2, "frame_weight": "1 + frame_index % 3"}
    datasets = [weighted, {"path": marked, "name": "b", "weight": 1, "exclude_episodes": [1]}]
    return config_for(datasets, NUMBERS | {TOP: {}}, batch_size=5, passes=passes)


def test_a_version_3_state_with_shards_and_packed_parts(marked):
    """Two ranks read three shards. It is in its second phase, after an episode was left out."""
    stored = json.loads((STORED / "shards-3.json").read_text())
    assert stored["state"]["packed"].keys() == {
        "spent",
        "spent_by",
        "done",
        "selections",
        "commits",
    }
    for key, passes in ("next", None), ("rest_of_two_passes", 2):
        pipeline = Pipeline(sharded_config(marked, passes), "train", stored["state"]).for_ranks(2)
        found = pipeline.plan.samples(0, 1000 if passes else 400)
        columns = found.position, found.dataset, found.episode_slot, found.frame
        assert [column.tolist() for column in columns] == stored[key]
