"""train/configs/five-formats.yaml, on small datasets of all its formats."""

import json
import os
import subprocess
import sys
from contextlib import suppress

import numpy as np
import psutil
import pytest
from ruamel.yaml import YAML

import ingest
from ingest.training import local
from tests.docs.support import blocks
from tests.formats.hdf5 import write_aloha
from tests.formats.mcap import write_bags
from tests.formats.rlds import write_marked_rlds
from tests.formats.zarr import write_diffusion_policy
from tests.support import (
    ROOT,
    command_here,
    kill_all,
    metrics,
    read_marks,
    samples,
    wait_until,
    write_marked,
)
from tests.training.conftest import NoChild

CONFIG, LENGTHS = ROOT / "train/configs/five-formats.yaml", [9, 14, 11]
SMALL = ["loader.decode_workers=0", "loader.batch_size=8", "sample.streams.top.size=[32, 96]"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    data = tmp_path_factory.mktemp("five") / "data"
    write_marked(data / "piper", LENGTHS, fps=15)
    write_aloha(data / "towels", LENGTHS, jpeg="padded")
    write_bags(data / "bags", LENGTHS)
    write_diffusion_policy(data / "pusht.zarr", LENGTHS)
    write_marked_rlds(data / "bridge", LENGTHS)
    return data.parent


def test_every_format_gives_its_share_of_the_right_samples(folder, monkeypatch):
    monkeypatch.chdir(folder)
    plain = [f"sample.streams.{name}.normalize=null" for name in ("state", "actions")]
    found = samples(ingest.load_config(CONFIG, [*SMALL, *plain]), 256)
    places = np.stack([found["episode_index"], found["frame_index"]], 1)
    np.testing.assert_array_equal(read_marks(found["top"])[:, 1::-1], places)
    np.testing.assert_array_equal(found["state"][:, :2], places)
    last = np.array(LENGTHS)[places[:, :1]] - 1
    np.testing.assert_array_equal(
        found["actions"][..., 1], np.minimum(places[:, 1:] + range(8), last)
    )
    assert np.bincount(found["dataset_index"]).tolist() == [64, 64, 64, 32, 32]
    assert set(found["task"][found["dataset_index"] == 1]) == {"fold the towel"}


def test_the_manuals_examples_give_samples(folder, monkeypatch):
    monkeypatch.chdir(folder)
    examples = blocks(ROOT / "docs/how-to/raw-formats.md", "yaml")
    configs = [ingest.parse_config(YAML(typ="safe").load(block)) for block in examples]
    assert all(len(samples(config, 4)["task"]) == 4 for config in configs)
    formats = [ingest.describe(config)["datasets"][0]["version"] for config in configs]
    assert formats[:4] == ["hdf5", "mcap", "zarr", "rlds"]


@pytest.mark.slow
def test_a_run_is_killed_and_resumed_as_if_it_had_never_stopped(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(ingest, "has_cluster", lambda: False)  # Other tests may have started Ray.
    monkeypatch.setattr(local, "Child", NoChild)
    run_dir = tmp_path / "run"
    settings = [*SMALL, f"train.run_dir={run_dir}", "train.checkpoint_every=5"]
    settings += ["train.log_samples=true", f"loader.cache_dir={tmp_path}/cache"]
    line = [sys.executable, "-m", "train", CONFIG, *settings]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen([*line, "train.steps=1000000"], env=environment) as run:
        try:
            wait_until(
                lambda: [*run_dir.glob("checkpoints/*/state.json")] or run.poll() is not None
            )
            assert run.poll() is None
        finally:
            with suppress(psutil.NoSuchProcess):
                kill_all([parent := psutil.Process(run.pid), *parent.children(recursive=True)])
    steps = len(metrics(run_dir)) + 10
    ingest.training.run(ingest.load_config(CONFIG, [*settings, f"train.steps={steps}"]))

    positions = [position for step in metrics(run_dir) for position in step["positions"]]
    assert positions == list(range(8 * steps))
    unbroken = samples(ingest.load_config(run_dir / "config.json"), 8 * steps)
    shown = json.loads(command_here("show", run_dir, "--step", steps, "--json").stdout)["samples"]
    for key in ("episode_index", "frame_index"):
        assert [sample[key] for sample in shown] == unbroken[key][-8:].tolist()

    frame = np.zeros((32, 96, 3), np.uint8)
    observation = {"observations/images/top": frame, "observations/qpos": np.zeros(14, np.float32)}
    assert ingest.training.load_policy(run_dir, "towels")(observation).shape == (8, 14)
