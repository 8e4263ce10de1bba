"""Trains, verifies, resumes and serves on the oldest and the newest LeRobot.

INGEST_TEST_LEROBOT names the environment of another release to run this in.
"""

import ast
import json
import os
import re
import shutil

import h5py
import numpy as np
import pytest

import ingest
from tests.support import config_for, in_order, saved
from tests.trainers.in_turn import SEPARATOR
from tests.trainers.support import CAMERAS, SMALL_ACT

TOP, SIDE = CAMERAS
STATE, HIGH = "observation.state", "observation.images.high"
OTHER = os.environ.get("INGEST_TEST_LEROBOT")
ACT = [flag for flag in SMALL_ACT if not flag.startswith("--trackio")]
ACT += ["--ingest.loader.decode_workers=0", "--ingest.loader.frame_cache_gb=0", "--num_workers=0"]
STREAMS = {
    TOP: {"size": [32, 32]},
    SIDE: {"size": [32, 32], "fit": "crop"},
    STATE: {"pad_to": 6},
    "action": {"pad_to": 6},
}


def write(root, width, size, top=TOP, unit=1.0, level=0.0):
    """Returns the actions of a new dataset of 16 frames."""
    random, episodes = np.random.default_rng(width), []
    for _ in range(2):
        frames = random.integers(0, 256, (2, 8, size[0] // 4, size[1] // 4, 3), np.uint8)
        state, action = (random.normal(size=(2, 8, width)) * unit + level).astype(np.float32)
        cameras = dict(zip((top, SIDE), frames.repeat(4, 2).repeat(4, 3), strict=True))
        episodes.append(cameras | {STATE: state, "action": action, "task": "push"})
    ingest.write_dataset(root, episodes, 30)
    return np.concatenate([episode["action"] for episode in episodes])


def converted(twin, folder):
    """Records a dataset's frames as HDF5, and returns its copy, whose pictures are turned."""
    found = in_order(config_for(twin))
    keys = {f"observations/images/{key.rpartition('.')[2]}": key for key in CAMERAS}
    with h5py.File(folder / "turned.hdf5", "w") as file:
        file["observations/qpos"], file["action"] = found[STATE].astype(float), found["action"]
        for stored, key in keys.items():
            file[stored] = found[key].transpose(0, 2, 3, 1)
    pictures = {stored: {"rotate": 90, "flip": "horizontal"} for stored in keys}
    config = config_for({"path": folder / "turned.hdf5", "fps": 30, "pictures": pictures})
    return ingest.prepare(config, folder / "prepared", min_psnr=90)["datasets"][0]["path"]


def mixture(folder, name, datasets):
    (folder / name).mkdir()
    return f"--ingest.config={saved(config_for(datasets, STREAMS), folder / name)}"


def resume(run, step):
    model = f"{run}/checkpoints/{step:06}/pretrained_model"
    return [f"--config_path={model}/train_config.json", "--resume=true"]


@pytest.mark.parametrize("release", [OTHER] if OTHER else ["lerobot-oldest", "lerobot"])
def test_a_release(release, tmp_path, robot, run_inside):
    actions = {
        "narrow": write(tmp_path / "narrow", 4, (48, 64), top=HIGH),
        "wide": write(tmp_path / "wide", 6, (72, 96)),
        "ticks": write(tmp_path / "ticks", 5, (64, 40), unit=500, level=2048),
    }
    narrow = {"path": tmp_path / "narrow", "rename": {HIGH: TOP}}
    narrow["storage_options"] = {"secret_key": "m4rk"}
    wide = {"path": tmp_path / "wide"}
    ticks = {
        "path": tmp_path / "ticks",
        "sources": {key: {"key": key, "indices": [1, 2, 0, 3, 4]} for key in (STATE, "action")},
        "rescale": {key: {"scale": 0.002, "offset": -4.096} for key in (STATE, "action")},
    }
    old = {"path": robot("old", version="v2.1"), "weight": 0}
    alike = mixture(tmp_path, "alike", [narrow, wide])
    unlike = mixture(tmp_path, "unlike", [narrow, ticks])
    with_old = mixture(tmp_path, "with-old", [wide | {"weight": 1}, old])
    one = ["--dataset.repo_id=x/wide", f"--dataset.root={tmp_path / 'wide'}"]
    turned = ["--dataset.repo_id=x/y", f"--dataset.root={converted(tmp_path / 'wide', tmp_path)}"]
    lacking = {"observation.images.wrist": {"type": "VISUAL", "shape": [3, 72, 96]}}
    tune = [flag for flag in ACT if not flag.startswith("--policy.") or "push" in flag]
    tune.append("--policy.path=a/checkpoints/last/pretrained_model")
    runs = {
        "one": [*ACT, *one, "--output_dir=one", "--steps=2", "--save_freq=1"],
        "one resumed": resume("one", 1),
        "alike": [*ACT, alike, "--output_dir=a", "--steps=4", "--save_freq=2"],
        "alike resumed": resume("a", 2),
        "unlike": [*ACT, unlike, "--output_dir=u", "--steps=4"],
        "tuned": [*tune, alike, "--output_dir=t", "--steps=4", "--ingest.serve=narrow"],
        "converted": [*ACT, *turned, "--output_dir=c", "--steps=2"],
        "verify converted": [*ACT, *turned, "--ingest.verify=1"],
        "raw": [*ACT, turned[0], "--dataset.root=turned.hdf5", "--output_dir=r"],
        "hook": [*ACT, alike, "--output_dir=h", "--ingest.sample.hook=tests.plugins:scale_action"],
        "verify one": [*ACT, *one, "--ingest.verify=2"],
        "verify unlike": [*ACT, unlike, "--ingest.verify=2"],
        "verify with old": [*ACT, with_old, "--ingest.verify=1"],
        "no camera": [
            *ACT,
            *one,
            "--ingest.verify=1",
            f"--policy.input_features={json.dumps(lacking)}",
        ],
        "bench": [*ACT, *one, "--ingest.bench=0.2"],
    }
    module = "tests.trainers.lerobot.recorded"
    result = run_inside(
        release, "-m", "tests.trainers.in_turn", module, json.dumps([*runs.values()])
    )
    print(result.stdout, result.stderr[-6000:])
    found = re.findall(rf"(.*?){SEPARATOR} (\w+)\n", result.stdout, re.S)
    text = {name: output for name, (output, _) in zip(runs, found, strict=True)}
    failed = {name: code for name, (_, code) in zip(runs, found, strict=True) if code != "0"}
    assert failed == {"raw": "2", "hook": "2", "no camera": "1"}
    assert "ingest prepare turned.hdf5 --out" in result.stderr
    assert "cannot redo sample.hook" in result.stderr
    assert "takes observation.images.wrist, of which no pixel" in text["no camera"]
    assert re.search(r"^stock .* 1\.00$", text["bench"], re.M)

    def steps(name):
        return ast.literal_eval(re.search("Trained on (.*)", text[name])[1])

    assert steps("one resumed") == steps("one")[1:] and steps("alike resumed") == steps("alike")[2:]
    for name in ("verify one", "verify unlike", "verify with old"):
        assert f"Cameras compared: {TOP}, {SIDE}." in text[name]
    assert f"Cameras compared: {SIDE}, {TOP}." in text["verify converted"]
    assert "statistics of the mixture" in text["verify unlike"]
    assert "16 samples of ticks" in text["verify unlike"]
    assert "NOT compared: old." in text["verify with old"]
    assert "statistics of wide" in text["verify with old"]

    models = {run: tmp_path / run / "checkpoints/last/pretrained_model" for run in ("one", *"autc")}
    models["a"] = shutil.copytree(models["a"], tmp_path / "moved")
    assert "pad_to: 6" in (models["a"] / "ingest_mixture.yaml").read_text()
    assert not any(b"m4rk" in file.read_bytes() for file in models["a"].glob("*.*[ln]"))

    def case(run, trained, dataset, name, **others):
        where = {"folder": str(models[run]), "root": str(tmp_path / name), "index": 5}
        return where | {"trained": f"trained-{trained}.pt", "dataset": dataset} | others

    cases = [
        case("one", 0, 0, "wide"),  # Bytes that were not scaled would show here.
        case("a", 2, 0, "narrow"),  # Its steps are those that the resumed run saved.
        case("a", 2, 1, "wide"),
        case("a", 2, 0, "narrow", robot="narrow"),
        case("t", 5, 0, "narrow"),
        case("u", 4, 0, "narrow", robot="narrow"),
        case("u", 4, 1, "ticks", robot="ticks"),
        case(
            "u",
            4,
            1,
            "ticks",
            postprocessor_config_filename="policy_postprocessor.ticks.json",
            trust_remote_code=True,
        ),
        case("c", 6, 0, "wide", trust_remote_code=True),  # The robot's frames are not turned.
        case("u", 4, 1, "ticks", trust_remote_code=True),
    ]
    result = run_inside(release, "-m", "tests.trainers.lerobot.served", json.dumps(cases))
    *served, ambiguous = json.loads(result.stdout.splitlines()[-1])
    print(served)
    for given, outcome in zip(cases, served, strict=False):
        assert outcome["errors"].pop(STATE) < 1e-5
        assert outcome["errors"].keys() == {*CAMERAS}
        assert max(outcome["errors"].values()) < 1.5 / 255 / 0.224  # In ImageNet's deviations.
        expected = actions[os.path.basename(given["root"])][5]
        width = 6 if given is cases[1] else len(expected)
        assert len(outcome["actions"]) == width
        np.testing.assert_allclose(
            outcome["actions"][: len(expected)], expected, rtol=1e-5, atol=1e-5
        )
    assert "policy_preprocessor.narrow.json" in ambiguous["error"]
    if release == "lerobot":
        assert [outcome["ingest"] for outcome in served] == [False] * 7 + [True] * 2
