"""From a loss spike of the built-in trainer to its episode, and on without it."""

import json
import shutil

import numpy as np
import pytest

import ingest
from tests.jobs.show.support import small
from tests.support import command_here, marked_episode, metrics, saved


@pytest.mark.slow
def test_the_command_leads_from_a_spike_to_its_episode(tmp_path, monkeypatch, no_child):
    episodes = [marked_episode(number, 40, cameras=()) for number in range(6)]
    for episode in episodes:
        episode["action"] = episode["observation.state"] = episode["action"][:, 2:].repeat(2, 1)
    episodes[4]["action"] = episodes[4]["action"].copy()
    episodes[4]["action"][20, 1] = 1e9
    ingest.write_dataset(tmp_path / "robot", episodes, 30)
    settings = ["train.steps=20", f"train.run_dir={tmp_path}/run"]
    config = saved(small(tmp_path / "robot", *settings, batch_size=12, seed=1), tmp_path)
    worst, *others = json.loads(command_here("check", config, "--json").stdout)["ranking"]
    assert worst["episode_index"] == 4 and worst["score"] >= 1
    assert all(other["score"] < 1 for other in others)
    ingest.training.run(config)
    monkeypatch.chdir(tmp_path)
    found = json.loads(command_here("show", "run", "--json").stdout)
    lines = metrics(tmp_path / "run")
    assert found["loss"] == pytest.approx(lines[found["step"] - 1]["loss"], 1e-5)
    assert found["samples"][0].keys() == {"rank", "dataset", "episode_index", "frame_index"}
    assert found["outliers"][0]["episode_index"] == 4 and not list(tmp_path.glob("*.html"))
    text = command_here("show", config, "--step", found["step"]).stdout
    assert (
        "actions[1] reaches 1e+09" in text and "'mixture.datasets.0.exclude_episodes=[4]'" in text
    )
    excluded = ingest.load_config(config, [found["outliers"][0]["exclude"], "train.steps=30"])
    assert ingest.training.run(excluded)["resumed_from"] == 20
    again = ingest.show("run", found["step"]).to_dict()
    assert again["samples"] == found["samples"] and again["outliers"][0]["exclude"] is None
    later = [s for step in range(21, 31, 3) for s in ingest.show("run", step).samples]
    assert {sample["episode_index"] for sample in later} == {0, 1, 2, 3, 5}
    assert "robot · episode 4" in (tmp_path / f"step-{found['step']}.html").read_text()


def noisy(folder, name, episodes, spiked):
    draw = np.random.default_rng(0)
    rows = draw.uniform(-1, 1, (episodes, 40, 2, 2)).astype(np.float32)
    rows[spiked, 20, 1, 1] = 25
    data = [{"observation.state": e[:, 0], "action": e[:, 1], "task": "wave"} for e in rows]
    ingest.write_dataset(folder / name, data, 30)
    return small(folder / name, f"train.run_dir={folder}/run", batch_size=12, seed=1)


@pytest.mark.parametrize("episodes", [1, 6])
def test_a_spike_that_the_loss_hides_is_found_by_its_numbers(tmp_path, episodes):
    config, run = noisy(tmp_path, "robot", episodes, episodes - 1), str(tmp_path / "run")
    with ingest.loader(config) as loader:
        log = loader.log_samples(run)
        for step, _ in zip(range(1, 21), loader, strict=False):
            log.record(step, 1 + step % 2 / 10)
    note = ingest.show(run).reason
    assert "above the noise. Of 20 steps" in note and f"robot, episode {episodes - 1}," in note
    found = (report := ingest.show(run, int(note.split()[-1].rstrip(".")))).to_dict()
    assert ("Remove its dataset" in report.to_html()) == (episodes == 1)
    assert "reaches 25" in found["outliers"][0]["why"]
    if episodes == 1:  # Excluding it would be refused.
        assert found["outliers"][0]["exclude"] is None
    else:
        assert found["outliers"][0]["exclude"].endswith("=[5]")


def test_what_a_resumed_run_says_about_its_split_and_its_statistics(tmp_path, no_child):
    config = noisy(tmp_path, "robot", 6, 4)
    other = {"path": shutil.copytree(tmp_path / "robot", tmp_path / "other").as_posix()}
    config = config.replace({"mixture.datasets": [{"path": str(tmp_path / "robot")}, other]})
    changes = {"mixture.validation_fraction": 0.1, "sample.streams.actions.normalize": "zscore"}
    config = config.replace(changes)
    assert not ingest.training.run(config.replace({"train.steps": 1}))["warnings"]
    config = config.replace({"train.steps": 2, "mixture.datasets.0.exclude_episodes": [1]})
    with pytest.raises(ingest.ConfigError, match="undo that change to resume"):
        ingest.training.run(config.replace({"sample.streams.actions.delta": "state"}))
    assert "'robot' is not validated on" in ingest.training.run(config)["warnings"][0]
