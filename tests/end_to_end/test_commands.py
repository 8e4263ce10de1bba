import json
import subprocess
import sys
import time

import torch

import ingest
import train
from tests.support import (
    NUMBERS,
    TOP,
    command,
    config_for,
    data_file,
    edit_column,
    metrics,
    saved,
    wait_until,
    with_entry,
    write_marked,
)


def assert_one_plain_message(result, words):
    assert result.returncode == 2
    assert result.stderr.splitlines()[-1].startswith("Error: ")
    assert words in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr and "ray::" not in result.stderr


def test_help_loads_no_heavy_library():
    script = "import sys, ingest.cli.main, train.__main__; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"ray", "torch", "numpy", "pyarrow"} & set(loaded)
    assert "prepare" in command("ingest", "--help").stdout


def test_bench(marked, tmp_path, cluster):
    config = saved(config_for(marked, frame_cache_gb=0), tmp_path)
    result = command("ingest", "bench", config, "--seconds=2", "--loader.batch_size=8", "--json")
    found = json.loads(result.stdout)
    assert (
        found["samples_per_s"] > 0 and found["first_batch_s"] > 0 and found["stage_s"]["decode"] > 0
    )
    assert found["decoder"] == "pyav"
    assert found["shares"] == {"marked": 1} and 3 < found["episodes_per_batch"] < 6
    assert_one_plain_message(
        command("ingest", "bench", config, "loader.sed=1"), "Did you mean 'seed'"
    )


def test_trainers_that_cannot_fit_are_refused(marked, tmp_path, cluster):
    result = command(
        "ingest", "train", saved(config_for(marked), tmp_path), "train.workers=3", cwd=tmp_path
    )
    assert_one_plain_message(result, "is 3 and each needs 1 CPU, but the cluster has 2 CPU")


def test_bad_data_ends_training_with_its_message(damaged, tmp_path, cluster):
    (tmp_path / "train.py").write_text("raise SystemExit('The user has a train.py of their own.')")
    edit_column(data_file(damaged), "timestamp", with_entry(46, 9.0))
    result = command("ingest", "train", saved(config_for(damaged, NUMBERS), tmp_path), cwd=tmp_path)
    assert_one_plain_message(result, "Dataset 'marked', episode 1: row")


def test_two_trainers_finish_a_finite_stream_and_validate(marked, tmp_path, cluster):
    settings = [
        "train.workers=2",
        "train.log_samples=true",
        "train.validate_every=5",
        "train.run_dir=run",
    ]
    settings += ["mixture.validation_fraction=0.15"]
    datasets = [marked, write_marked(tmp_path / "one", [12])]
    config = config_for(datasets, NUMBERS | {TOP: {}}, *settings, passes=7)
    began = time.monotonic()
    result = command(
        "ingest", "train", saved(config, tmp_path), "train.precision=bf16", "--json", cwd=tmp_path
    )
    assert result.returncode == 0, result.stderr
    summary, lines = json.loads(result.stdout), metrics(tmp_path / "run")
    total = 7 * ingest.describe(config)["frames"]
    assert sorted(p for line in lines for p in line["positions"]) == list(range(total))
    assert {line["rank"] for line in lines} == {0, 1}
    assert summary["samples"] == total and summary["last_loss"] < summary["first_loss"]
    losses = [line["validation_loss"] for line in lines if "validation_loss" in line]
    assert losses[-1] < losses[0]
    assert summary["validation_loss_by_dataset"] == {"marked": summary["validation_loss"]}
    assert "'one' is too small" in summary["warnings"][0] and "'one' is too small" in result.stderr
    assert lines[0]["step_s"] < summary["first_batch_s"] < time.monotonic() - began
    for stage in ("Starting Ray", "Starting the trainers", "Reading the validation", "Training"):
        assert stage in result.stderr
    assert list((tmp_path / "run/tensorboard").iterdir())


def test_weights_and_data_state_come_from_one_checkpoint(marked, tmp_path, cluster):
    late = tmp_path / "step-00000009"
    late.mkdir()
    torch.save({}, late / "weights.pt")
    (late / "state.json").write_text(json.dumps({"version": 1, "step": 9, "data": {}}))
    settings = [
        "train.model=tests.plugins:model_beside_a_late_checkpoint",
        f"train.model_args={{late: {late}, run_dir: {tmp_path / 'run'}}}",
        f"train.run_dir={tmp_path / 'run'}",
    ]
    summary = train.run(config_for(marked, NUMBERS, *settings, "train.steps=3"))
    assert (summary["resumed_from"], summary["steps"]) == (0, 3)


def test_sigterm_saves_a_checkpoint_of_the_last_step(marked, tmp_path, cluster):
    settings = "train.workers=2", "train.steps=1000000", "train.checkpoint_every=1000000"
    config = config_for(marked, NUMBERS, *settings, "train.run_dir=run", decode_workers=0)
    line = [sys.executable, "-m", "ingest", "train", saved(config, tmp_path)]
    with subprocess.Popen(line, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as run:
        wait_until(lambda: len(metrics(tmp_path / "run")) > 400 or run.poll() is not None)
        run.terminate()
        _, errors = run.communicate(timeout=120)
    step = metrics(tmp_path / "run")[-1]["step"]
    assert run.returncode == 143 and f"resumes from step {step}." in errors, errors
    state = json.loads((tmp_path / f"run/checkpoints/step-{step:08d}/state.json").read_text())
    assert sum(stop - start for start, stop in state["data"]["done"]) == step * 2 * 32
    assert not (tmp_path / "run/stop-requested").exists()
