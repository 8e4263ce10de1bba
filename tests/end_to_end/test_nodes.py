"""Training and streaming on several nodes, while workers, nodes and the driver are killed."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile

import psutil
import pytest

from tests.end_to_end.nodes import Nodes
from tests.support import NUMBERS, command, config_for, metrics, saved, wait_until

pytestmark = pytest.mark.ray
H100 = {"cpus": 3, "accelerator": "H100"}


@pytest.fixture(scope="module")
def witness(tmp_path_factory):
    """The folder in which plugins.py records where it runs."""
    return tmp_path_factory.mktemp("witness")


@pytest.fixture(scope="module")
def head_and_h100(witness):
    variables = {
        "WITNESS": str(witness),
        # The tests kill nodes, and by default Ray takes 15 s to notice each.
        "RAY_health_check_period_ms": "500",
    }
    with (
        tempfile.TemporaryDirectory() as folder,  # Ray's sockets need a short path.
        Nodes(variables | {"RAY_TMPDIR": folder}) as nodes,
    ):
        nodes.add("h100", **H100)
        yield nodes


@pytest.fixture
def nodes(head_and_h100):
    yield head_and_h100
    head_and_h100.kill("first", "second", "small")


def submit(nodes, folder, *overrides):
    """Trains on the folder's config.yaml by `ray job submit`."""
    line = ["job", "submit", "--address", nodes.dashboard, "--working-dir", folder, "--"]
    line += [sys.executable, "-m", "train", "config.yaml", *overrides]
    variables = {key: value for key, value in nodes.environment.items() if key != "RAY_ADDRESS"}
    return command("ray.scripts.scripts", *line, env=variables)


@pytest.mark.timeout(900)
def test_a_run_survives_every_fault_and_resumes_as_a_job(nodes, witness, marked, tmp_path):
    """Each sample must be trained on exactly once, though the job has other ranks and batches."""

    def seen(role):
        """Returns {pid: node} of the processes of a role that have run."""
        found = (path.name.split("-")[1:] for path in witness.glob(f"{role}-*"))
        return {int(pid): node for node, pid in found}

    def trainers():
        return [node for pid, node in seen("trainer").items() if psutil.pid_exists(pid)]

    def wait_for_progress():
        steps = len(metrics(run_dir))
        wait_until(lambda: len(metrics(run_dir)) > steps + 30 or driver.poll() is not None)
        assert driver.poll() is None

    run_dir, job = tmp_path / "run", tmp_path / "job"
    settings = [
        "sample.hook=tests.end_to_end.plugins:record_worker",
        "train.model=tests.end_to_end.plugins:recording_model",
        "train.accelerator_type=H100",
        "train.use_gpu=false",
        "train.workers=2",
        "train.steps=100000",
        "train.checkpoint_every=7",
        "train.log_samples=true",
        f"train.run_dir={run_dir}",
    ]
    job.mkdir()
    config = saved(config_for(marked, NUMBERS, *settings, passes=60, block_size=64), job)
    (witness / "slow").touch()
    nodes.add("first", cpus=1)
    driver = subprocess.Popen([sys.executable, "-m", "train", config], env=nodes.environment)
    try:
        wait_for_progress()
        assert trainers() == ["h100"] * 2
        # The small CPU node is used, and does not keep the pool off the H100 node's free CPU.
        wait_until(lambda: len(seen("worker")) >= 2)
        assert set(seen("worker").values()) == {"first", "h100"}

        os.kill(next(iter(seen("worker"))), signal.SIGKILL)
        wait_until(lambda: len(seen("worker")) > 2)
        nodes.add("second", cpus=1)
        wait_until(lambda: "second" in seen("worker").values())
        nodes.kill("first")
        wait_for_progress()

        nodes.kill("h100")
        wait_until(lambda: not trainers())
        nodes.add("h100", **H100)
        wait_until(lambda: trainers() == ["h100"] * 2)
        wait_for_progress()

        (witness / "stall").touch()
        wait_until((witness / "stalled").exists)
    finally:
        driver.kill()
        driver.wait()
    nodes.kill("second")
    wait_until(lambda: not trainers())
    assert list(run_dir.glob("checkpoints/*/.weights.pt.*.partial"))

    result = submit(nodes, job, "loader.batchsize=3")
    assert result.returncode != 0 and "Traceback" not in result.stdout
    assert result.stdout.strip().endswith("unknown key. Did you mean 'batch_size' or 'block_size'?")

    for path in witness.iterdir():
        path.unlink()
    changes = "train.workers=1", "loader.batch_size=64", "train.checkpoint_every=500"
    result = submit(nodes, job, *changes)
    assert result.returncode == 0, result.stdout + result.stderr
    last = re.search(r"Trained to step (\d+), resumed from step [1-9]", result.stdout)[1]
    state = json.loads((run_dir / f"checkpoints/step-{int(last):08d}/state.json").read_text())
    assert state["step"] == int(last)
    assert sorted(p for line in metrics(run_dir) for p in line["positions"]) == list(range(18_000))
    assert set(seen("worker").values()) == {"h100"}  # There is no CPU node left to decode on.


def test_actors_are_placed_and_a_worker_that_cannot_restart_is_an_error(nodes, marked, tmp_path):
    """placement_driver.py has the checks of placement. Its GPU is only a number that Ray counts."""
    nodes.add("small", cpus=1, gpus=1)
    line = [sys.executable, "-m", "tests.end_to_end.placement_driver", marked, tmp_path]
    with (log := tmp_path / "errors.log").open("w") as errors:
        driver = subprocess.Popen(line, env=nodes.environment, stderr=errors)
    try:
        wait_until(lambda: (tmp_path / "small").exists() or driver.poll() is not None, 300)
        assert driver.poll() is None, log.read_text()
        nodes.kill("small")
        assert driver.wait(120) == 1
        assert "ingest.errors.LostWorkerError: Decode workers were lost" in log.read_text()
    finally:
        driver.kill()
