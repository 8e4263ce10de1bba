"""The launcher with the real LeRobot, in its environment."""

import json
import shutil
import signal
import subprocess

import numpy as np
import pytest

from tests.servers import torchrun
from tests.support import config_for, ffmpeg_over, saved
from tests.trainers.support import (
    CAMERAS,
    IN_PROCESS,
    ONE_WORKER,
    QUIET,
    SIDE,
    SMALL_ACT,
    STILL,
    TOP,
    samples_in,
    seen,
    shown,
    with_an_image_camera,
)


def one_frame_late(root, folder):
    """A copy in which each row of the top camera shows the next row's frame."""
    copy = shutil.copytree(root, folder / "late")
    shift = "trim=start_frame=1,setpts=PTS-STARTPTS,tpad=stop=1:stop_mode=clone"
    for video in copy.glob(f"videos/{TOP}/*/*.mp4"):
        ffmpeg_over(video, "-vf", shift, "-qp", 0, "-r", 30)
    return copy


def action_mean(run_inside, folder):
    """Returns the mean that LeRobot's last checkpoint normalises the actions with."""
    model = folder / "run/checkpoints/last/pretrained_model"
    (file,) = model.glob("policy_preprocessor*normalizer*.safetensors")
    script = f"import safetensors.numpy as s; print(*s.load_file('{file}')['action.mean'])"
    return np.array(run_inside("lerobot", "-c", script).stdout.split(), float)


def test_lerobot_gets_the_stock_loaders_batches(robot, in_turn, tmp_path):
    root = with_an_image_camera(robot("one"))
    common = ["--dataset.repo_id=x/one", f"--dataset.root={root}", "--ingest.verify=4"]
    only_top = json.dumps({TOP: {"type": "VISUAL", "shape": [3, 64, 96]}})
    act, diffusion, language, planted = in_turn(
        "lerobot",
        [
            # This run has the default workers.
            [*common, *SMALL_ACT, f"--policy.input_features={only_top}"],
            [*common, *QUIET, IN_PROCESS, "--policy.type=diffusion", "--dataset.episodes=[1,3]"],
            [*common, *QUIET, IN_PROCESS, "--policy.type=smolvla"],
            [
                *common,
                *SMALL_ACT,
                IN_PROCESS,
                f"--ingest.mixture.datasets.0.path={one_frame_late(root, tmp_path)}",
            ],
        ],
    )
    assert [status for _, status in (act, diffusion, language, planted)] == [0, 0, 0, 1]
    assert f"does not use them: {SIDE}, {STILL}" in act[0]
    assert all(f"torch.{kind} [8, 2, 3, 64, 96]" in diffusion[0] for kind in ("uint8", "float32"))
    assert "torch.uint8 [8, 3, 64, 96]" in language[0] and f"{TOP}_is_pad" in language[0]
    assert "DIFFERENT in 1 of" in planted[0] and f"keys\n  {TOP}" in planted[0]


def test_lerobot_trains_is_killed_and_resumes(robot, inside, run_inside, tmp_path, monkeypatch):
    darker = {"b": {"type": "ColorJitter", "weight": 1, "kwargs": {"brightness": [0.3, 0.5]}}}
    flags = [
        *["--dataset.repo_id=x/one", f"--dataset.root={robot('one', 6)}", "--output_dir=run"],
        *["--dataset.eval_split=0.3", "--eval_steps=10", "--steps=10", "--save_freq=4"],
        "--dataset.image_transforms.enable=true",
        "--dataset.image_transforms.max_num_transforms=1",
        f"--dataset.image_transforms.tfs={json.dumps(darker)}",
        "--ingest.loader.block_size=16",
        "--ingest.loader.strict_batch_order=true",
        *["--ingest.sample.hook=tests.plugins:scale_action", "--ingest.serve=none"],
    ]
    script = ["-m", "tests.trainers.lerobot.watched"]
    line, options = inside("lerobot", *script, *SMALL_ACT, ONE_WORKER, *flags)
    options["env"] |= {"KILL_AT": "7"}
    killed = subprocess.run(line, capture_output=True, **options)
    assert killed.returncode == -signal.SIGKILL, killed.stderr[-6000:]
    checkpoint = "run/checkpoints/last/pretrained_model/train_config.json"
    monkeypatch.setenv("SHOW", json.dumps(["run", 3, TOP]))
    resumed = run_inside(
        "lerobot", *script, f"--config_path={checkpoint}", "--resume=true", IN_PROCESS
    )
    steps = seen(tmp_path)
    assert samples_in(steps[4:6]) == samples_in(steps[6:8])  # Those after the checkpoint, again.
    assert sorted(samples_in(steps[:4] + steps[6:])) == [(0, index) for index in range(80)]
    held_out = seen(tmp_path, trains=False)
    assert samples_in(held_out) == [(0, index) for index in range(80, 120)]
    assert max(s["brightest"] for s in steps) < 130 and held_out[0]["brightest"] > 200
    rebuilt = json.loads(resumed.stdout.splitlines()[-1])
    assert rebuilt["pictures"] == [steps[2]["pictures"]] and len(rebuilt["notes"]) == 1
    for step, line in (1, 0), (5, 6), (10, 11):  # Here, LeRobot is missing.
        report, places = shown(tmp_path / "run", step)
        assert [(0, 20 * e + f) for _, e, f in places] == samples_in([steps[line]])
    assert report.loss > 0 and "in the trainer's environment" in report.notes[1]
    assert "eval_loss" in resumed.stderr
    assert action_mean(run_inside, tmp_path)[:2] == pytest.approx([250, 1050])


def test_lerobot_trains_two_ranks_on_a_mixture_of_formats(robot, run_inside, tmp_path):
    datasets = [
        {"path": robot("old", version="v2.1", size=(32, 48)), "weight": 3},
        {"path": robot("new", level=8), "weight": 1},
    ]
    config = saved(config_for(datasets), tmp_path)
    sizes = [f"--ingest.sample.streams.{key}.size=[64,64]" for key in CAMERAS]
    (tmp_path / "run/sample_log/rank-00000").mkdir(parents=True)  # An attempt saved nothing else.
    run_inside(
        "lerobot",
        *[*torchrun(), "-m", "tests.trainers.lerobot.watched"],
        *[f"--ingest.config={config}", *sizes, *SMALL_ACT, "--output_dir=run", "--steps=4"],
        ONE_WORKER,
        *["--ingest.loader.block_size=32", "--ingest.loader.strict_batch_order=true"],
        "--ingest.mixture.where=frame_index < 16",
        "--ingest.loader.runtime_env={env_vars: {A: b}}",  # So the statistics need Ray's workers.
        *["--ingest.sample.transforms=[tests.plugins:darken]", "--ingest.serve=none"],
    )
    both = samples_in(steps := seen(tmp_path, 0) + seen(tmp_path, 1))
    assert max(index % 20 for _, index in both) < 16 and max(s["brightest"] for s in steps) < 128
    assert len(set(both)) == 64 and sum(dataset for dataset, _ in both) == pytest.approx(16, abs=3)
    report, places = shown(tmp_path / "run", 2)
    assert [(int(d == "new"), 20 * e + f) for d, e, f in places] == samples_in(steps[1::4])
    assert [batch.columns[TOP].max() for batch in report.batches] == [
        step["brightest"] for step in steps[1::4]
    ]
    saved_with = tmp_path / "run/checkpoints/last"
    state = json.loads((saved_with / "training_state/ingest_state.json").read_text())
    assert state["data"]["done"] == [[0, 64]]
    assert state["statistics"]["action"]["max"][:2] == [4, 20]  # Windows reach the last frame.
    np.testing.assert_allclose(action_mean(run_inside, tmp_path), [2.5, 8.5, 3, 3], atol=0.3)
