"""What earlier releases stored still opens. The files in tests/stored are never rewritten."""

import json

import torch

from ingest.plan.state import read_state
from tests.support import NUMBERS, ROOT, TOP, config_for, plan_of
from train import checkpoints
from train.run_dir import RunDir

STORED = ROOT / "tests/stored"


def test_a_version_1_checkpoint_resumes_with_the_same_samples(marked):
    """Its data state is in its second phase, after a dataset was added."""
    config = config_for([marked, marked], NUMBERS | {TOP: {}}, f"train.run_dir={STORED / 'run-1'}")
    saved = checkpoints.latest(run_dir := RunDir(config))
    assert saved.step == 7
    assert torch.equal(saved.load_weights(run_dir)["model"]["weight"], torch.ones(1, 2))
    found = plan_of(config, read_state(saved.data)).samples(0, 200)
    columns = [
        column.tolist() for column in (found.position, found.dataset, found.row, found.frame)
    ]
    assert columns == json.loads((STORED / "run-1/next-samples.json").read_text())
