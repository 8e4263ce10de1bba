"""What earlier releases stored still opens. The files in tests/stored are never rewritten."""

import json

import numpy as np
import pytest
import torch

import ingest
from ingest.plan.state_io import read_state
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
