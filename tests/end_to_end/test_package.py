"""The demo as a new user meets it: from the wheel, at its defaults and with a Ray of its own."""

import json
import os
import shutil
import signal
import subprocess
import sys
import zipfile

import psutil
import pytest

from tests.support import ROOT, command, is_running, kill_all, metrics, wait_until

OFFLINE = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index"]


def install_wheel(folder):
    """Builds the wheel in `folder`, and returns the folder that it is installed in."""
    for name in ("ingest", "train"):
        shutil.copytree(ROOT / name, folder / "source" / name)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder / "source")
    built = command("pip", "wheel", *OFFLINE, "--wheel-dir", folder, folder / "source")
    assert built.returncode == 0, built.stderr
    (wheel,) = folder.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert "ingest/jobs/check/page.html" in names and not any(n.startswith("tests") for n in names)
    assert command("pip", "install", *OFFLINE, "--target", folder / "site", wheel).returncode == 0
    return folder / "site"


@pytest.mark.ray
def test_the_demo_trains_outside_the_checkout_and_ctrl_c_leaves_no_process(tmp_path):
    site = install_wheel(tmp_path)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    script = "import train; print(train.__file__)"
    assert subprocess.check_output([sys.executable, "-c", script], **outside).startswith(
        bytes(site)
    )

    summary = json.loads(
        subprocess.check_output([site / "bin/ingest", "demo", "--json"], **outside)
    )
    assert summary["steps"] == 200 and summary["last_loss"] < summary["first_loss"] / 5

    def has_workers_and_trains():
        steps = sum(len(metrics(run_dir)) for run_dir in tmp_path.glob("more/run-*"))
        return steps >= 20 and len(demo.children(recursive=True)) > 5

    line = [site / "bin/ingest", "demo", "--out=more", "train.steps=100000"]
    line.append("loader.decode_workers=1")
    demo, children = psutil.Popen(line, start_new_session=True, **outside), []
    try:
        wait_until(lambda: has_workers_and_trains() or demo.poll() is not None)
        assert demo.poll() is None
        children = demo.children(recursive=True)
        os.killpg(demo.pid, signal.SIGINT)
        assert demo.wait(90) == 130
        wait_until(lambda: not any(map(is_running, children)), 30)
    finally:
        kill_all([demo, *children])
