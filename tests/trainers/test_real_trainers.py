"""The launchers in the trainers' own environments. `make test-trainers` runs these."""

import json
import re
import shutil
import signal
import subprocess

import numpy as np
import pyarrow.parquet as pq
import pytest

import ingest
from tests.servers import torchrun
from tests.support import config_for, data_file, ffmpeg_over, saved, with_images
from tests.trainers import FOLDER
from tests.trainers.conftest import CAMERAS
from tests.trainers.environments import ENVIRONMENTS, versions
from tests.trainers.in_turn import SEPARATOR

TOP, SIDE = CAMERAS
STILL = "observation.images.still"
QUIET = ["--policy.device=cpu", "--policy.push_to_hub=false", "--trackio.enable=false"]
ONE_WORKER = "--ingest.loader.decode_workers=1"
SMALL_ACT = [
    *["--policy.type=act", "--policy.pretrained_backbone_weights=null", "--batch_size=8"],
    *["--policy.chunk_size=5", "--policy.n_action_steps=5", "--policy.dim_model=32"],
    *["--policy.dim_feedforward=32", "--policy.n_encoder_layers=1", "--policy.use_vae=false"],
    *QUIET,
    ONE_WORKER,
]


@pytest.fixture
def in_turn(run_inside):
    """Each run's output and exit status."""

    def run(trainer, runs):
        listed = json.dumps([list(map(str, arguments)) for arguments in runs])
        result = run_inside(
            trainer, "-m", "tests.trainers.in_turn", f"ingest.trainers.{trainer}", listed
        )
        found = re.findall(rf"(.*?){SEPARATOR} (\w+)\n", result.stdout, re.S)
        print(result.stdout, result.stderr)
        return [(text, int(status)) for text, status in found]

    return run


def one_frame_late(root, folder):
    """A copy in which each row of the top camera shows the next row's frame."""
    copy = shutil.copytree(root, folder / "late")
    shift = "trim=start_frame=1,setpts=PTS-STARTPTS,tpad=stop=1:stop_mode=clone"
    for video in copy.glob(f"videos/{TOP}/*/*.mp4"):
        ffmpeg_over(video, "-vf", shift, "-qp", 0, "-r", 30)
    return copy


def with_an_image_camera(root):
    frames = np.random.default_rng(0).integers(0, 256, (80, 64, 96, 3), np.uint8)
    names = ["height", "width", "channels"]
    with_images(root, STILL, frames, "PNG", shape=[64, 96, 3], names=names)
    # OpenTau learns from the file itself which columns are images.
    note = json.dumps({"info": {"features": {STILL: {"_type": "Image"}}}})
    table = pq.read_table(data_file(root)).replace_schema_metadata({"huggingface": note})
    pq.write_table(table, data_file(root))
    return root


def seen(folder, rank=0, trains=True):
    lines = map(json.loads, (folder / f"seen-{rank}.jsonl").read_text().splitlines())
    return [line for line in lines if line["trains"] == trains]


def samples_in(lines):
    return [tuple(sample) for line in lines for sample in line["samples"]]


def action_mean(run_inside, folder):
    """Returns the mean that LeRobot's last checkpoint normalises the actions with."""
    model = folder / "run/checkpoints/last/pretrained_model"
    (file,) = model.glob("policy_preprocessor*normalizer*.safetensors")
    script = f"import safetensors.numpy as s; print(*s.load_file('{file}')['action.mean'])"
    return np.array(run_inside("lerobot", "-c", script).stdout.split(), float)


@pytest.mark.parametrize("trainer", ENVIRONMENTS)
def test_installing_changes_no_version(trainer, inside):
    before = json.loads((FOLDER / trainer / "before.json").read_text())
    after = versions(FOLDER / trainer)
    assert "ingest" in after and {name: after.get(name) for name in before} == before


def test_lerobot_gets_the_stock_loaders_batches(robot, in_turn, tmp_path):
    root = with_an_image_camera(robot("one"))
    common = ["--dataset.repo_id=x/one", f"--dataset.root={root}", "--ingest.verify=4", ONE_WORKER]
    only_top = json.dumps({TOP: {"type": "VISUAL", "shape": [3, 64, 96]}})
    act, diffusion, language, planted = in_turn(
        "lerobot",
        [
            [*common, *SMALL_ACT, f"--policy.input_features={only_top}"],
            [*common, *QUIET, "--policy.type=diffusion", "--dataset.episodes=[1,3]"],
            [*common, *QUIET, "--policy.type=smolvla"],
            [
                *common,
                *SMALL_ACT,
                f"--ingest.mixture.datasets.0.path={one_frame_late(root, tmp_path)}",
            ],
        ],
    )
    assert [status for _, status in (act, diffusion, language, planted)] == [0, 0, 0, 1]
    assert f"does not use them: {SIDE}, {STILL}" in act[0]
    assert all(f"torch.{kind} [8, 2, 3, 64, 96]" in diffusion[0] for kind in ("uint8", "float32"))
    assert "torch.uint8 [8, 3, 64, 96]" in language[0] and f"{TOP}_is_pad" in language[0]
    assert "DIFFERENT in 1 of" in planted[0] and f"keys\n  {TOP}" in planted[0]


def test_lerobot_trains_is_killed_and_resumes(robot, inside, run_inside, tmp_path):
    darker = {"b": {"type": "ColorJitter", "weight": 1, "kwargs": {"brightness": [0.5, 0.5]}}}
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
    line, options = inside("lerobot", *script, *SMALL_ACT, *flags)
    options["env"] |= {"KILL_AT": "7"}
    killed = subprocess.run(line, capture_output=True, **options)
    assert killed.returncode == -signal.SIGKILL, killed.stderr[-6000:]
    checkpoint = "run/checkpoints/last/pretrained_model/train_config.json"
    resumed = run_inside("lerobot", *script, f"--config_path={checkpoint}", "--resume=true")
    steps = seen(tmp_path)
    assert samples_in(steps[4:6]) == samples_in(steps[6:8])  # Those after the checkpoint, again.
    assert sorted(samples_in(steps[:4] + steps[6:])) == [(0, index) for index in range(80)]
    held_out = seen(tmp_path, trains=False)
    assert samples_in(held_out) == [(0, index) for index in range(80, 120)]
    assert max(s["brightest"] for s in steps) < 130 and held_out[0]["brightest"] > 200
    assert "eval_loss" in resumed.stderr
    assert action_mean(run_inside, tmp_path)[:2] == pytest.approx([250, 1050])


def test_lerobot_trains_two_ranks_on_a_mixture_of_formats(robot, run_inside, tmp_path):
    datasets = [
        {"path": robot("old", version="v2.1", size=(32, 48)), "weight": 3},
        {"path": robot("new", level=8), "weight": 1},
    ]
    config = saved(config_for(datasets), tmp_path)
    sizes = [f"--ingest.sample.streams.{key}.size=[64,64]" for key in CAMERAS]
    run_inside(
        "lerobot",
        *[*torchrun(), "-m", "tests.trainers.lerobot.watched"],
        *[f"--ingest.config={config}", *sizes, *SMALL_ACT, "--output_dir=run", "--steps=4"],
        *["--ingest.loader.block_size=32", "--ingest.loader.strict_batch_order=true"],
        "--ingest.mixture.where=frame_index < 16",
        "--ingest.loader.runtime_env={env_vars: {A: b}}",  # So the statistics need Ray's workers.
        *["--ingest.sample.transforms=[tests.plugins:darken]", "--ingest.serve=none"],
    )
    both = samples_in(steps := seen(tmp_path, 0) + seen(tmp_path, 1))
    assert max(index % 20 for _, index in both) < 16 and max(s["brightest"] for s in steps) < 128
    assert len(set(both)) == 64 and sum(dataset for dataset, _ in both) == pytest.approx(16, abs=3)
    saved_with = tmp_path / "run/checkpoints/last"
    state = json.loads((saved_with / "training_state/ingest_state.json").read_text())
    assert state["data"]["done"] == [[0, 64]]
    assert state["statistics"]["action"]["max"][:2] == [4, 20]  # Windows reach the last frame.
    np.testing.assert_allclose(action_mean(run_inside, tmp_path), [2.5, 8.5, 3, 3], atol=0.3)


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
    flags = ["--ingest.verify=3", ONE_WORKER, "--ingest.mixture.frame_weight=frame_index % 3"]
    stale = json.loads((file := (old := robot("old")) / "meta/stats.json").read_text())
    stale["action"]["mean"][2] += 1
    file.write_text(json.dumps(stale))
    alike = {"robot_type": "a", "control_mode": "joint"}
    ticks = [{"root": one} | alike, {"root": robot("ticks", level=2000)} | alike]
    ticks = opentau_config(tmp_path, "c.json", ticks)
    meant = [f"--ingest.sample.streams.{k}.allow_unlike_units=true" for k in ("state", "actions")]
    in_process = ["--ingest.loader.decode_workers=0", "--ingest.loader.block_size=8"]
    briefly = ["--ingest.verify=1", *in_process]
    runs = [
        [mixture, *flags],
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


def test_opentau_resumes_and_validates_on_an_ingest_config(robot, run_inside, tmp_path, s3):
    shutil.copytree(robot("far", version="v2.1"), s3.root / "opentau/far")
    datasets = [
        {"path": (far := "s3://opentau/far"), "storage_options": s3.options(), "weight": 1},
        {"path": robot("near", level=8), "weight": 1, "prompts": {"task 0": ["reworded"]}},
    ]
    loader = {"cache_dir": str(tmp_path / "cache"), "strict_batch_order": True, "block_size": 16}
    ours = saved(config_for(datasets, **loader), tmp_path)
    theirs = opentau_config(tmp_path, "a.json", [{}], val_split_ratio=0.1)
    script = ["-m", "accelerate.commands.launch", "--cpu", "-m", "tests.trainers.opentau.watched"]
    flags = [f"--ingest.config={ours}", ONE_WORKER, "--output_dir=run", "--val_freq=18"]
    flags.append("--ingest.sample.transforms=[tests.plugins:darken_at_random]")
    run_inside("opentau", *script, theirs, *flags, "--steps=7")
    (checkpoint,) = tmp_path.glob("run/checkpoints/*7/train_config.json")
    recorded = ingest.load_config(checkpoint.with_name("ingest_mixture.yaml")).mixture
    assert (recorded.datasets[0].path, recorded.datasets[0].storage_options) == (far, None)
    resumed = [f"--config_path={checkpoint}", "--resume=true", "--steps=18"]
    log = run_inside("opentau", *script, *resumed).stderr
    for line in ("Datasets far: 50.0%", "Workers  1\n", "Delivered 88 samples"):
        assert log.count(line) == 1
    trained, held_out = (samples_in(seen(tmp_path, trains=trains)) for trains in (True, False))
    assert (len(trained), len(held_out), len({*trained, *held_out})) == (144, 16, 160)
    assert [round(mean) for mean in seen(tmp_path)[-1]["state_means"]] == [0, 8]
    for trains in (True, False):
        steps = seen(tmp_path, trains=trains)
        assert any("reworded" in prompt for s in steps for prompt in s["prompts"]) == trains
        assert (max(step["brightest"] for step in steps) < 0.6) == trains


def test_our_side_of_openpi_under_its_pins(robot, run_inside):
    result = run_inside("openpi", "-m", "tests.trainers.openpi.pins", robot("one"))
    assert json.loads(result.stdout.splitlines()[-1]) == {
        "decoder": "pyav",
        "image": ["uint8", [8, 64, 96, 3]],
        "actions": ["float32", [8, 5, 4]],
        "samples": 40,
        "takes_bytes": [True, False],
    }


def test_ranks_learn_each_others_progress_under_openpis_torch(run_inside, tmp_path):
    (tmp_path / "rank.py").write_text("""
import torch.distributed as dist
from ingest.delivery.progress_store import ProgressRecord, ProgressStore
dist.init_process_group("gloo")
store = ProgressStore("run", dist.get_rank(), 2, ProgressRecord(0, 0, (0, [])))
store.publish(ProgressRecord(0, 1, (5 + dist.get_rank(), [])))
if dist.get_rank() == 0:
    print(sorted(rounds for rounds, _ in store.read().values()))
dist.barrier()
""")
    assert run_inside("openpi", *torchrun(), "rank.py").stdout.splitlines()[-1] == "[5, 6]"
