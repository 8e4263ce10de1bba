"""A fault that many episodes share is one line, which names its cause."""

import shutil

import numpy as np
import pytest

import ingest
from tests.jobs.support import WITHOUT_RAY, config_for
from tests.support import TOP, command_here, data_file, edit_column, marked_episode, write_marked

JITTER = np.random.default_rng(0).uniform(-0.004, 0.004, 200)
CLOCKS = {
    "recorded at 18.5 fps, declared 20.": lambda t: t * 20 / 18.5 + JITTER * (t > 0) / 4,
    "recorded at 19.98 fps, declared 20.": lambda t: t * 20 / 19.98,
    "the rows are unevenly spaced, with steps up to 1 s off": lambda t: t + (t > 1),
    "the rows are unevenly spaced, with steps up to 0.00": lambda t: t + JITTER * (t > 0),
    "the timestamps start at 0.5 s, and not at 0.": lambda t: t + 0.5,
}


def lines(report):
    return [finding.line for finding in report.findings(report.datasets[0])]


@pytest.fixture(scope="module")
def at_20_fps(tmp_path_factory):
    return write_marked(tmp_path_factory.mktemp("clock") / "d", [40] * 5, fps=20)


@pytest.mark.parametrize("cause", CLOCKS)
def test_a_recorders_clock(at_20_fps, tmp_path, cause):
    root = shutil.copytree(at_20_fps, tmp_path / "d")
    edit_column(data_file(root), "timestamp", lambda t: CLOCKS[cause](np.array(t)).tolist())
    report = ingest.check(config_for(root))
    (line,) = lines(report)
    assert line.startswith(f"all 5 episodes, timestamps: {cause}") and "They pass with" in line
    assert len(report.datasets[0].faults) == 5 and line in repr(report)
    assert ingest.check(report.fixed_config()).usable


def test_missing_files_are_one_line_and_another_fault_is_another(tmp_path):
    root = write_marked(tmp_path / "d", [4] * 12, version="v2.1")
    for file in sorted(root.glob("videos/*/*/*.mp4"))[8:]:
        file.unlink()
    edit_column(data_file(root, 2), "action", None)
    text = command_here("check", root, WITHOUT_RAY).stdout.splitlines()
    assert text[0] == "d: 12 episodes, 48 frames, 2 faults"
    assert text[1].startswith("  episode 2, rows: ")
    assert text[2].startswith("  4 episodes (8–11), video: as in episode 8: ")


@pytest.mark.parametrize("deep", [False, True])
def test_black_cameras(tmp_path, deep):
    episodes = [marked_episode(episode, 40) for episode in range(1, 6)]
    episodes[0][TOP][:2] = 0  # A camera that is still starting.
    episodes[1][TOP][:] = 5
    episodes[2][TOP][20:] = 0
    episodes[3][TOP][:20] = 0
    ingest.write_dataset(tmp_path / "d", episodes, 30)
    report = ingest.check(config_for(tmp_path / "d"), deep=deep)
    (line,) = lines(report)
    assert line.startswith("warning: 3 episodes (1–3), black: worst in episode 1: ")
    assert f"is black in all {40 if deep else 10} frames" in line
    assert deep or report.to_html().count("<h3>Episode 1: ") == 1


def failing_hook(sample):
    raise ZeroDivisionError("in the hook")


def test_a_hook_that_fails_is_not_called_usable(marked):
    config = ingest.as_config(marked, ["loader.decode_workers=0"])
    with pytest.raises(ZeroDivisionError, match="in the hook"):
        ingest.check(config.replace({"sample.hook": f"{__name__}:failing_hook"}))


def test_only_the_largest_normalised_values_are_listed(tmp_path):
    columns = {f"action.{n}": np.arange(30.0) ** (n + 1) for n in range(6)}
    ingest.write_dataset(tmp_path / "many", [columns], 10)
    line = ingest.check(tmp_path / "many").to_dict()["datasets"][0]["notes"][-1]
    assert "'action.5'" in line and "'action.1'" not in line and "2 other streams" in line
