"""NaNs and clocks stop a launcher only in the features that its policy reads."""

import numpy as np
import pytest

import ingest
from ingest.trainers import settings
from ingest.trainers.options import Options
from tests.number_support import counted, robot
from tests.support import config_for, in_order, saved
from tests.trainers.support import IN_PROCESS, SMALL_ACT

SPARE = {"observation.effort": np.full((12, 2), np.nan), "clock": 1763000000.25 + np.arange(12)}


def test_unused_streams_are_unchecked_unless_the_user_asks(tmp_path):
    root = robot(tmp_path / "d", [counted(0) | SPARE])

    def delivered(streams=None, *overrides):
        unused, options = ["index", *SPARE], Options(overrides=overrides)
        windows = dict.fromkeys(["action", *unused])
        return in_order(settings.with_streams(config_for(root, streams), windows, options, unused))

    assert np.isnan(delivered()["observation.effort"]).all()
    with pytest.raises(ingest.DataError, match=r"'clock' is 1763000000\.25"):
        delivered({"clock": {}})
    with pytest.raises(ingest.DataError, match=r"'observation\.effort' is NaN"):
        delivered(None, "sample.streams.observation.effort.allow_nonfinite=false")


def test_lerobot_is_stopped_only_by_what_a_policy_reads(tmp_path, inside, run_inside):
    episode = counted(0) | SPARE | {"observation.environment_state": np.eye(12, 2)}
    sound = robot(tmp_path / "sound", [episode])
    faulty = robot(tmp_path / "faulty", [episode | {"action": np.full((12, 2), np.inf)}])
    flags = ["-m", "ingest.trainers.lerobot", *SMALL_ACT, IN_PROCESS]
    flags += ["--steps=2", "--dataset.repo_id=x/one"]
    run_inside("lerobot", *flags, f"--dataset.root={sound}", "--output_dir=one")
    mixture = saved(config_for(sound), tmp_path)
    run_inside("lerobot", *flags, f"--ingest.config={mixture}", "--output_dir=mixed")
    with pytest.raises(AssertionError, match="episode 0: 'action' is NaN or infinite in row"):
        run_inside("lerobot", *flags, f"--dataset.root={faulty}", "--output_dir=refused")
