import os
import shutil
import subprocess
import sys
import zipfile

from tests.support import ROOT, command

OFFLINE = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index"]


def test_the_demo_runs_outside_the_checkout_from_its_wheel(tmp_path, cluster):
    for name in ("ingest", "train"):
        shutil.copytree(ROOT / name, tmp_path / "source" / name)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "source")
    built = command("pip", "wheel", *OFFLINE, "--wheel-dir", tmp_path, tmp_path / "source")
    assert built.returncode == 0, built.stderr
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert "ingest/jobs/check/page.html" in names and not any(n.startswith("tests") for n in names)
    assert command("pip", "install", *OFFLINE, "--target", tmp_path / "site", wheel).returncode == 0
    outside = {
        "cwd": tmp_path,
        "env": os.environ | {"PYTHONPATH": f"{tmp_path}/site"},
        "text": True,
    }
    where = subprocess.check_output(
        [sys.executable, "-c", "import train; print(train.__file__)"], **outside
    )
    assert where.startswith(str(tmp_path))
    demo = subprocess.run(
        [tmp_path / "site/bin/ingest", "demo", "train.steps=20"], capture_output=True, **outside
    )
    assert demo.returncode == 0, demo.stderr
    assert "Trained to step 20" in demo.stdout and "20/20" in demo.stderr
