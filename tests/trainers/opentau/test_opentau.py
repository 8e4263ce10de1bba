"""The launcher with the real OpenTau, in its environment."""

import json
import os
import re
import shutil
import sys

import pytest

import ingest
from ingest.trainers.launcher import launch
from ingest.trainers.opentau.adapter import run
from tests.support import config_for, saved
from tests.trainers.support import (
    IN_PROCESS,
    SIDE,
    STILL,
    TOP,
    samples_in,
    seen,
    shown,
    with_an_image_camera,
)


def opentau_config(folder, name, datasets, second_camera=SIDE, policy=None, **mixture):
    cameras = {"camera0": TOP, "camera1": second_camera}
    mapping = {
        "state": "observation.state",
        "actions": "action",
        "prompt": "task",
        "response": "response",
    }
    entries = [
        {"repo_id": f"x/{number}", "data_features_name_mapping": cameras | mapping} | entry
        for number, entry in enumerate(datasets)
    ]
    config = {
        "dataset_mixture": {"datasets": entries, **mixture},
        "policy": {"type": "pi05", "n_action_steps": 5, "device": "cpu"} | (policy or {}),
        "use_policy_training_preset": True,
        "action_chunk": 5,
        "batch_size": 8,
        "val_freq": 5,
    }
    (folder / name).write_text(json.dumps(config, default=str))
    return f"--config_path={folder / name}"


def test_opentau_gets_the_stock_loaders_batches(robot, in_turn, tmp_path):
    one = robot("one")
    datasets = [
        {"root": one, "robot_type": "a", "control_mode": "joint", "episodes": [0, 1, 2]},
        {
            "root": robot("two", fps=20, size=(32, 48), version="v2.1"),
            "tolerance_s": 0.01,
            "image_transforms": {"enable": True},
            "prompt_substitutions": {"task 0": ["this", "that"]},
        },
    ]
    mixture = opentau_config(tmp_path, "a.json", datasets, weights=[1, 2], action_freq=20)
    still = [{"root": with_an_image_camera(robot("three"))}]
    policy = {"type": "pi05_mem", "n_obs_steps": 3, "history_interval": 2}
    history = opentau_config(tmp_path, "b.json", still, STILL, policy, n_obs_history=3)
    flags = ["--ingest.verify=3", "--ingest.mixture.frame_weight=frame_index % 3"]
    stale = json.loads((file := (old := robot("old")) / "meta/stats.json").read_text())
    stale["action"]["mean"][2] += 1
    file.write_text(json.dumps(stale))
    alike = {"robot_type": "a", "control_mode": "joint"}
    ticks = [{"root": one} | alike, {"root": robot("ticks", level=2000)} | alike]
    ticks = opentau_config(tmp_path, "c.json", ticks)
    meant = [f"--ingest.sample.streams.{k}.allow_unlike_units=true" for k in ("state", "actions")]
    in_process = [IN_PROCESS, "--ingest.loader.block_size=8"]
    briefly = ["--ingest.verify=1", *in_process]
    runs = [
        [mixture, *flags],  # This run has the default workers.
        [history, "--ingest.verify=4", *in_process],
        [opentau_config(tmp_path, "d.json", [{"root": old, "action_index": [2, 3]}]), *briefly],
        [ticks, *briefly],
        [ticks, *briefly, *meant],
        [mixture, "--ingest.bench=0.5", "--num_workers=0", *in_process],
    ]
    texts, statuses = zip(*in_turn("opentau", runs), strict=True)
    assert statuses == (0, 0, 1, 2, 0, 0)
    assert "torch.bfloat16 [8, 3, 224, 224]" in texts[0] and "dataset_index" in texts[0]
    for name in ("x/0", "x/1"):
        assert f"Compared: 24 samples of {name}" in texts[0]
        assert f"Compared: 8 statistics of {name}" in texts[0]
    assert "Cameras compared: camera0, camera1." in texts[0]
    assert "torch.bfloat16 [8, 3, 3, 224, 224]" in texts[1]
    assert re.search(r"actions mean .*\(dimension 0\)", texts[2]) and "DIFFERENT in 1 " in texts[2]
    assert re.search(r"^stock .*\ningest, first pass .*\ningest, cached .* 100% ", texts[5], re.M)


def test_opentau_resumes_and_validates_on_an_ingest_config(
    robot, run_inside, tmp_path, s3, monkeypatch
):
    shutil.copytree(robot("far", version="v2.1"), s3.root / "opentau/far")
    datasets = [
        {"path": (far := "s3://opentau/far"), "storage_options": s3.options(), "weight": 1},
        {"path": robot("near", level=8), "weight": 1, "prompts": {"task 0": ["reworded"]}},
    ]
    loader = {"cache_dir": str(tmp_path / "cache"), "strict_batch_order": True, "block_size": 16}
    ours = saved(config_for(datasets, **loader), tmp_path)
    theirs = opentau_config(tmp_path, "a.json", [{}], val_split_ratio=0.1)
    script = ["-m", "accelerate.commands.launch", "--cpu", "-m", "tests.trainers.opentau.watched"]
    flags = [f"--ingest.config={ours}", IN_PROCESS, "--output_dir=run", "--val_freq=18"]
    flags.append("--gradient_accumulation_steps=2")
    flags.append("--ingest.sample.transforms=[tests.plugins:darken_at_random]")
    run_inside("opentau", *script, theirs, *flags, "--steps=7")
    (checkpoint,) = tmp_path.glob("run/checkpoints/*7/train_config.json")
    recorded = ingest.load_config(checkpoint.with_name("ingest_mixture.yaml")).mixture
    assert (recorded.datasets[0].path, recorded.datasets[0].storage_options) == (far, None)
    resumed = [f"--config_path={checkpoint}", "--resume=true", "--steps=18"]
    secret = f"mixture.datasets.0.storage_options={json.dumps(s3.options())}"
    monkeypatch.setenv("SHOW", json.dumps(["run", 6, "camera0", secret]))
    result = run_inside("opentau", *script, *resumed)
    log, rebuilt = result.stderr, json.loads(result.stdout.splitlines()[-1])
    for key in "pictures", "prompts":
        assert rebuilt[key] == [line[key] for line in seen(tmp_path)[10:12]], rebuilt["notes"]
    report, places = shown(tmp_path / "run", 8, secret)
    assert places == samples_in(seen(tmp_path)[14:16]) and report.loss > 0
    for line in ("Datasets far: 50.0%", "Workers  none", "Delivered 88 samples"):
        assert log.count(line) == 1
    trained, held_out = (samples_in(seen(tmp_path, trains=trains)) for trains in (True, False))
    assert (len(trained), len(held_out), len({*trained, *held_out})) == (144, 16, 160)
    assert [round(mean) for mean in seen(tmp_path)[-1]["state_means"]] == [0, 8]
    for trains in (True, False):
        steps = seen(tmp_path, trains=trains)
        assert any("reworded" in prompt for s in steps for prompt in s["prompts"]) == trains
        assert (max(step["brightest"] for step in steps) < 0.6) == trains


def test_it_restarts_under_accelerate_with_all_its_flags(monkeypatch):
    flags = ["--accelerate-config", "acc.yaml", "--ingest.loader.seed", "3", "--steps=2"]
    monkeypatch.setattr(sys, "argv", ["launcher", *flags])
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(os, "execv", lambda _, command: sys.exit(command))
    with pytest.raises(SystemExit) as ended:
        launch(run)
    accelerate = ["-m", "accelerate.commands.launch", "--config_file", "acc.yaml"]
    assert ended.value.code[1:] == [*accelerate, "-m", "ingest.trainers.opentau", *flags]
