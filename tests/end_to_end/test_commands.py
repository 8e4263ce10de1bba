"""`ingest bench` and `ingest train`, and how they end when something is wrong."""

import json
import subprocess
import sys

import pytest
import ray
import torch

import ingest
import train
from tests.support import (
    NUMBERS,
    command,
    command_here,
    config_for,
    data_file,
    edit_column,
    metrics,
    saved,
    wait_until,
    with_entry,
)


def assert_one_plain_message(result, words):
    assert result.returncode == 2
    assert result.stderr.splitlines()[-1].startswith("Error: ")
    assert words in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr and "ray::" not in result.stderr


def test_help_lists_the_commands():
    assert "prepare" in command_here("--help").stdout


def test_a_misspelt_setting_gets_one_plain_message(marked):
    result = command("ingest", "bench", marked, "loader.sed=1")
    assert_one_plain_message(result, "Did you mean 'seed'")


def test_train_run_is_the_built_in_trainer():
    assert train.run is ingest.training.run


def test_bench(marked, tmp_path, cluster):
    config = saved(config_for(marked, frame_cache_gb=0), tmp_path)
    result = command_here("bench", config, "--seconds=1", "--loader.batch_size=8", "--json")
    found = json.loads(result.stdout)
    assert min(found["samples_per_s"], found["first_batch_s"], found["stage_s"]["decode"]) > 0
    assert found["decoder"] == "pyav"
    assert found["shares"] == {"marked": 1} and 3 < found["episodes_per_batch"] < 6


def test_trainers_that_cannot_fit_are_refused(marked, tmp_path, cluster):
    cpus = int(ray.cluster_resources()["CPU"])
    message = f"is {cpus + 1} and each needs 1 CPU, but the cluster has {cpus} CPU"
    settings = f"train.workers={cpus + 1}", f"train.run_dir={tmp_path}", "train.use_gpu=false"
    with pytest.raises(ingest.IngestError, match=message):
        command_here("train", marked, *settings)


def test_bad_data_ends_training_with_its_message(damaged, tmp_path, cluster):
    (tmp_path / "train.py").write_text("raise SystemExit('The user has a train.py of their own.')")
    edit_column(data_file(damaged), "timestamp", with_entry(46, 9.0))
    config = saved(config_for(damaged, NUMBERS, decode_workers=1), tmp_path)
    result = command("ingest", "train", config, cwd=tmp_path)
    assert_one_plain_message(result, "Dataset 'marked', episode 1: row")


def test_sigterm_saves_the_last_step_and_a_late_checkpoint_is_ignored(marked, tmp_path, cluster):
    """An earlier attempt's checkpoint lands after the run has chosen to start afresh.

    Its weights must not be loaded, since they would not match the data state.
    """
    late, run_dir = tmp_path / "step-00000009", tmp_path / "run"
    late.mkdir()
    torch.save({}, late / "weights.pt")
    (late / "state.json").write_text(json.dumps({"version": 1, "step": 9, "data": {}}))
    settings = ["train.workers=2", "train.steps=1000000", "train.checkpoint_every=1000000"]
    settings += ["train.run_dir=run", "train.model=tests.plugins:model_beside_a_late_checkpoint"]
    settings += [f"train.model_args={{late: {late}, run_dir: {run_dir}}}"]
    config = config_for(marked, NUMBERS, *settings, decode_workers=0)
    line = [sys.executable, "-m", "ingest", "train", saved(config, tmp_path)]
    with subprocess.Popen(line, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as run:
        try:
            wait_until(lambda: len(metrics(run_dir)) > 400 or run.poll() is not None)
            assert (run_dir / "checkpoints" / late.name).exists()
            run.terminate()
            _, errors = run.communicate(timeout=120)
        finally:
            run.kill()
    assert run.returncode == 143, errors
    first, *_, last = (line["step"] for line in metrics(run_dir))
    assert first == 1 and f"resumes from step {last}." in errors
    state = json.loads((run_dir / f"checkpoints/step-{last:08d}/state.json").read_text())
    assert sum(stop - start for start, stop in state["data"]["done"]) == last * 2 * 32
    assert not (run_dir / "stop-requested").exists()
