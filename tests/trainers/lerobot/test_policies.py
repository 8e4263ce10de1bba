"""What each of LeRobot's policy types gets from the launcher."""

import json

import numpy as np
import pyarrow as pa
import pytest

import ingest
from ingest.trainers.lerobot import data as lerobot_data
from ingest.trainers.options import remedies_as_flags
from tests.catalog.curation.support import add_column
from tests.support import config_for, data_file, edit_column, edit_json

STATE, ACTION = "observation.state", "action"
FRONT, WRIST = CAMERAS = "observation.images.image", "observation.images.wrist_image"
JOINTS = [*(f"joint_{number}.pos" for number in range(1, 7)), "gripper.pos"]


def write_robot(root, width=7, cameras=CAMERAS, length=100, side=32, fps=30, **options):
    """Writes two episodes, and returns their numbers. The sixth joint is 87 deviations from 0."""
    states = np.random.default_rng(width).uniform(-1, 1, (2, length, 7)).astype(np.float32)
    states[..., 5] += 50
    numbers = {STATE: states[..., :width], ACTION: 0.9 * states[..., :width]}
    shades = np.arange(length, dtype=np.uint8).reshape(-1, 1, 1, 1) * 2
    episodes = [
        {key: values[episode] for key, values in numbers.items()}
        | {k: np.tile(shades + 20 * n + episode, (side, side, 3)) for n, k in enumerate(cameras)}
        | {"task": f"{root.name} {episode}"}
        for episode in range(2)
    ]
    ingest.write_dataset(root, episodes, fps, **options)

    def name(info):
        info["robot_type"] = root.name
        for key in numbers:
            info["features"][key]["names"] = JOINTS[:width]

    edit_json(root / "meta/info.json", name)
    return {key: values.reshape(-1, width) for key, values in numbers.items()}


def write_irregular(root):
    """A doubled and a skipped timestamp, a wrong size, a null in text, and language columns."""
    write_robot(root, length=6)
    times = np.float32([0, 1, 1, 3, 4, 5] * 2) / 30
    edit_column(data_file(root), "timestamp", lambda _: times.tolist())
    add_column(root, "note", pa.array(["fine", None] * 6), "string")
    said = {"role": "user", "style": "plan", "timestamp": 0.0, "camera": None, "tool_calls": None}
    rows = [[said | {"content": f"row {row}"}] for row in range(12)]
    add_column(root, "language_persistent", pa.array(rows), "language")
    edit_json(root / "meta/info.json", lambda i: i["features"][WRIST].update(shape=[48, 64, 3]))


def write_inputs(folder):
    wide = write_robot(folder / "wide")
    narrow = write_robot(folder / "narrow", 5, side=48, version="v2.1")
    write_robot(folder / "blind", cameras=[FRONT])
    write_robot(folder / "slow", fps=15)
    write_irregular(folder / "irregular")
    measures = {"mean": np.mean, "std": np.std, "min": np.min, "max": np.max, "q50": np.median}
    measures["q99"] = lambda values: np.quantile(values, 0.99)
    expected = {}
    for key in wide:
        joints = [np.append(wide[key][:, at], narrow[key][:, at : at + 1]) for at in range(7)]
        expected[key] = {
            name: [float(f(joint)) for joint in joints] for name, f in measures.items()
        }
    (folder / "statistics.json").write_text(json.dumps(expected))
    streams = {key: {"pad_to": 7} for key in wide} | {key: {"size": [32, 32]} for key in CAMERAS}
    streams[WRIST]["optional"] = True
    others = {"unlike": "narrow", "blind": "blind", "language": "irregular", "rates": "slow"}
    for name, other in others.items():
        datasets = [folder / "wide", folder / other]
        config = config_for(
            datasets, streams, "mixture.skip_timestamp_check=true", "sample.fps=native"
        )
        (folder / f"{name}.json").write_text(config.model_dump_json(exclude_unset=True))


def test_every_policy_type_gets_what_it_expects_or_is_refused(tmp_path, inside, run_inside):
    write_inputs(tmp_path)
    result = run_inside("lerobot", "-m", "tests.trainers.lerobot.every_policy", tmp_path)
    found = json.loads(result.stdout.splitlines()[-1])

    def having(fact, value):
        return {kind for kind, facts in found["types"].items() if facts[fact] == value}

    assert len(found["types"]) >= 31
    assert having("steps", ["all", "all"]) >= {"act", "diffusion", "fastwam", "pi05", "smolvla"}
    assert all(len(set(facts["steps"])) == 1 for facts in found["types"].values())
    assert having("absent camera", "masked") == {"smolvla"}
    assert having("absent camera", "unused") == {"tdmpc", "vqbet"}  # These take one camera.
    assert having("cameras", 1) >= {"act", "pi0"}
    assert having("cameras", 2) >= {"groot", "fastwam", "molmoact2", "longwam"}
    assert "'fineart_vla' with a mixture" in found["fits tokenizer"]
    assert found["language"]["g05"] is None  # Its recipe is off unless a flag turns it on.
    assert "recipe of the policy 'wall_x'" in found["language"]["wall_x"]
    assert "episode 0: row 2 has the timestamp 0.033333 s" in result.stderr
    assert "passes with --ingest.mixture.datasets.0.tolerance_s=0.034." in found["irregular"]
    assert "'lawam' with datasets at [15.0, 30.0] fps" in found["rates"]
    assert found["resumed"] == list(range(7))


RANKS = """
import pathlib, time
import accelerate, ingest
from ingest.trainers.distributed import compute_on_rank_0
from ingest.trainers.lerobot.statistics import _compute_once

state, arrived = accelerate.PartialState(cpu=True), pathlib.Path("arrived")

def compute():
    while not arrived.exists():  # Rank 1 has then left the script's barrier.
        time.sleep(0.01)
    return {"by": state.process_index}

def fail():
    raise ingest.DataError(f"from rank {state.process_index}")

if state.is_main_process:
    found = _compute_once(compute)
state.wait_for_everyone()
if not state.is_main_process:
    arrived.touch()
    found = _compute_once(compute)
state.wait_for_everyone()
try:
    compute_on_rank_0(fail)
except ingest.DataError as error:
    pathlib.Path(f"rank{state.process_index}").write_text(f"{found['by']}, {error}")
"""


def test_ranks_wait_for_the_statistics_of_rank_0_outside_a_collective(tmp_path, inside, run_inside):
    (tmp_path / "ranks.py").write_text(RANKS)
    two_ranks = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    run_inside("lerobot", *two_ranks, "--local-addr=127.0.0.1", "ranks.py")
    assert [(tmp_path / f"rank{rank}").read_text() for rank in (0, 1)] == ["0, from rank 0"] * 2


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ([["a", "Grip"], ["a", "grip", "lift"]], ["a", "Grip", "lift", "dim_3"]),
        ([["a", "grip"], []], ["a", "grip", "dim_2", "dim_3"]),
        ([["a", "grip"], ["a", "b", "claw"]], None),
    ],
)
def test_joint_names_are_kept_where_the_datasets_agree(names, expected, caplog):
    described = {
        "datasets": [{"name": n, "names": {ACTION: joints}} for n, joints in enumerate(names)]
    }
    assert lerobot_data._joint_names(ACTION, 4, config_for(["a", "b"]), described) == expected
    assert ("is named 'grip' in" in caplog.text) == (expected is None)


@pytest.mark.parametrize(
    ("remedy", "flags"),
    [
        ("Set align: row on this dataset to", "Set --ingest.mixture.datasets.0.align=row to"),
        ("set pixels: {a.b: rgb8}.", "set '--ingest.mixture.datasets.0.pixels={a.b: rgb8}'."),
        ("set sample.streams.a.b.fit: crop.", "set --ingest.sample.streams.a.b.fit=crop."),
        ("Set loader.cache_dir to a disk.", "Set --ingest.loader.cache_dir to a disk."),
        ("episode 3: /data/loader.v2/a: gone", "episode 3: /data/loader.v2/a: gone"),
    ],
)
def test_remedies_become_flags_unless_there_is_a_config(remedy, flags):
    for applies, expected in ((lambda: True, flags), (lambda: False, remedy)):
        with pytest.raises(ingest.DataError) as error, remedies_as_flags(applies):
            raise ingest.DataError(remedy)
        assert str(error.value) == expected
