import os
import subprocess
import sys
import zipfile

import pytest

from tests.support import ROOT, command

OFFLINE = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index"]


def test_the_demo_runs_outside_the_checkout_from_a_git_url_and_its_wheel(tmp_path, cluster):
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    built = command("pip", "wheel", *OFFLINE, "--wheel-dir", tmp_path, f"git+{ROOT.as_uri()}")
    assert built.returncode == 0, built.stderr
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert "ingest/jobs/check/page.html" in names and not any(n.startswith("tests") for n in names)
    assert command("pip", "install", *OFFLINE, "--target", tmp_path / "site", wheel).returncode == 0
    outside = {
        "cwd": tmp_path,
        "env": os.environ | {"PYTHONPATH": f"{tmp_path}/site:{ROOT}/tests/startup"},
        "text": True,
    }
    where = subprocess.check_output(
        [sys.executable, "-c", "import train; print(train.__file__)"], **outside
    )
    assert where.startswith(str(tmp_path))
    demo = subprocess.run([tmp_path / "site/bin/ingest", "demo"], capture_output=True, **outside)
    assert demo.returncode == 0, demo.stderr
    assert "Trained to step 200" in demo.stdout and "200/200" in demo.stderr
