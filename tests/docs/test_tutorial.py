"""The tutorial leads from a folder of recordings to a served policy."""

import json
import re
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow
BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / "docs/tutorial.md").read_text(), re.M | re.S)


def follow(blocks, folder):
    """Runs Python blocks as scripts and shell blocks by bash, and returns what the last printed."""
    for language, block in blocks:
        block = re.sub(r"(ingest init .*)", r"\1 loader.decode_workers=0", block)
        line = {"python": [sys.executable, "-c"], "sh": ["bash", "-ec"]}[language]
        result = subprocess.run([*line, block], cwd=folder, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
    assert (folder / "runs/mix/checkpoints/step-00000030/state.json").exists()
    return result.stdout


def test_on_its_own_dataset(tmp_path):
    assert follow(BLOCKS, tmp_path) == "toy: 30 actions, 2 wide, to play at 30 Hz\n"
    assert "follow the bar" in (tmp_path / "step-17.html").read_text()


def test_on_four_robots(data, tmp_path):
    names = "cr5", "g1", "gr1", "piper"
    (tmp_path / "robots").mkdir()
    for name in names:
        (tmp_path / "robots" / name).symlink_to(data / name)
    printed, page = follow(BLOCKS[1:], tmp_path), (tmp_path / "step-17.html").read_text()
    for name in names:
        info = json.loads((data / name / "meta/info.json").read_text())
        (width,) = info["features"]["action"]["shape"]
        rate = re.search(rf"^{name}: \d+ actions, {width} wide, to play at (\S+) Hz", printed, re.M)
        assert rate and float(rate[1]) <= info["fps"], printed
        assert f"{name} · episode" in page
