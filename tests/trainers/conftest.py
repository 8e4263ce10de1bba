import functools
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

import ingest
from tests.trainers import FOLDER, ROOT
from tests.trainers.in_turn import SEPARATOR
from tests.trainers.support import CAMERAS


def pytest_collection_modifyitems(items):
    for item in items:
        if "inside" in item.fixturenames:
            item.add_marker(pytest.mark.trainers)


@pytest.fixture
def inside(tmp_path):
    """Makes the command line and the options that run Python in a trainer's environment."""

    def prepare(trainer, *arguments):
        python = FOLDER / trainer / "bin/python"
        assert python.exists(), "Run `make test-trainers`, which builds the environments."
        variables = os.environ | {
            "PYTHONPATH": str(ROOT),
            "RAY_ADDRESS": "local",
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_OFFLINE": "1",
            "WANDB_MODE": "disabled",
        }
        return [python, *map(str, arguments)], {"cwd": tmp_path, "env": variables, "text": True}

    return prepare


@pytest.fixture
def run_inside(inside):
    def run(trainer, *arguments):
        line, options = inside(trainer, *arguments)
        result = subprocess.run(line, capture_output=True, **options)
        assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
        return result

    return run


@pytest.fixture
def in_turn(run_inside):
    """Runs a launcher once per argument list, and returns each output and exit status."""

    def run(trainer, runs):
        listed = json.dumps([list(map(str, arguments)) for arguments in runs])
        result = run_inside(
            trainer, "-m", "tests.trainers.in_turn", f"ingest.trainers.{trainer}", listed
        )
        found = re.findall(rf"(.*?){SEPARATOR} (\w+)\n", result.stdout, re.S)
        print(result.stdout, result.stderr)
        return [(text, int(status)) for text, status in found]

    return run


@pytest.fixture(scope="session")
def cached_robot(tmp_path_factory):
    @functools.cache
    def write(episodes=4, level=0.0, fps=30, size=(64, 96), **options):
        random, rows = np.random.default_rng(0), []
        for episode in range(episodes):
            state = random.normal(level, size=(20, 4)).astype(np.float32)
            state[:, :2] = np.stack([np.full(20, episode), np.arange(20)], axis=1)
            coarse = random.integers(0, 256, (2, 20, size[0] // 8, size[1] // 8, 3), np.uint8)
            frames = dict(zip(CAMERAS, coarse.repeat(8, 2).repeat(8, 3), strict=True))
            task = f"task {episode % 2}"
            rows.append(frames | {"observation.state": state, "action": state + 1, "task": task})
        ingest.write_dataset(root := tmp_path_factory.mktemp("robot") / "d", rows, fps, **options)
        return root

    return write


@pytest.fixture
def robot(tmp_path, cached_robot):
    """Makes a dataset of two moving cameras, whose state holds its episode and frame."""

    def copy(name, *arguments, **options):
        return shutil.copytree(cached_robot(*arguments, **options), tmp_path / name)

    return copy
