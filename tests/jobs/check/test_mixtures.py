"""One run of `check` fixes a mixture of unlike robots, and what it then passes trains."""

import random
import shutil

import numpy as np
import pytest
import torch

import ingest
from ingest.training.policy import ChunkPolicy
from tests.jobs.support import config_for
from tests.number_support import with_lines
from tests.support import NUMBERS, TOP, command_here, edit_json, local_batches, saved

WRIST = "observation.images.wrist"
STREAMS = {
    "top": {"source": TOP},
    "wrist": {"source": WRIST, "size": [16, 16]},
    "state": {"source": "observation.state", "normalize": "zscore"},
    "actions": {"source": "action", "horizon": 3, "delta": "state"},
}


def robot(root, fps, cameras, numbers):
    episode = {key: np.full((6, *size, 3), 90, np.uint8) for key, size in cameras.items()}
    episode |= {key: np.random.default_rng(0).normal(size=(6, n)) for key, n in numbers.items()}
    ingest.write_dataset(root, [episode] * 2, fps)
    return root


def random_robot(root, draw):
    names = [TOP, WRIST, "observation.images.cam_high", "observation.images.left_wrist", "image"]
    cameras = {
        key: draw.choice([(16, 16), (16, 32)]) for key in draw.sample(names, draw.randint(0, 3))
    }
    state = draw.choice(
        [["observation.state"], ["state"], ["observation.state.a", "observation.state.b"]]
    )
    keys = [*state, draw.choice(["action", "actions"]), *draw.sample(["next.reward", "effort"], 1)]
    return robot(root, draw.choice([10, 30]), cameras, {key: draw.randint(2, 5) for key in keys})


def run_check(config, folder):
    result = command_here("check", saved(config, folder))
    return result.exit_code, result.stdout


@pytest.mark.parametrize(
    "seed", [0, 1, 2, *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 12))]
)
def test_check_merge_check_train(seed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    draw = random.Random(seed)
    roots = [random_robot(tmp_path / f"robot-{number}", draw) for number in range(3)]
    config = config_for(roots, STREAMS if seed % 3 else None, batch_size=8)
    report = ingest.check(config)
    assert not report.usable
    assert [(d.fixable, d.episodes) for d in report.datasets] == [(True, 2)] * 3
    config = with_lines(config, report)
    if report.needs_statistics:
        ingest.stats(config)
    second = ingest.check(config)
    assert second.usable, second.to_dict()
    if ingest.training.refusal(config):  # No dataset has a feature that is called `action`.
        assert not seed % 3
        return
    policy = ChunkPolicy(ingest.describe(config))
    with local_batches(config) as batches:
        batch = {k: torch.as_tensor(v) for k, v in next(batches).items() if k != "task"}
    assert policy(batch).isfinite()


def test_one_run_lists_all_and_proposes_features_of_the_same_kind(tmp_path):
    numbers = {"observation.state": 3, "action": 3}
    others = {"observation.images.high": (16, 32), "observation.images.l_wrist": (16, 32)}
    roots = [
        robot(tmp_path / "a", 30, {TOP: (16, 16), WRIST: (16, 16)}, numbers),
        robot(tmp_path / "b", 10, others, {"observation.state": 5, "action": 6}),
        robot(tmp_path / "c", 30, {TOP: (16, 16)}, numbers),
    ]
    streams = NUMBERS | {"top": {"source": TOP}, "wrist": {"source": WRIST}}
    report = ingest.check(config_for(roots, streams))
    _, b, c = report.datasets
    assert b.fix == {"sources": dict(zip(["top", "wrist"], others, strict=True))}
    for fault in b.faults:
        assert f"unused cameras: {', '.join(others)}." in fault.message
    assert "no other cameras" in c.faults[0].message
    together = " ".join(report.mixture_faults)
    for words in (
        "'state' is 3 in 'a', 'c'; 5 in 'b'",
        "6 in 'b'",
        "10 fps in 'b'",
        "16×32 in 'b'",
    ):
        assert words in together
    with pytest.raises(ingest.ConfigError) as refusal:
        ingest.describe(config_for(roots[2], streams))
    assert "observation.state" not in str(refusal.value)


@pytest.mark.parametrize("lost", [["top_2"], ["top_2", "side"]])
def test_a_camera_whose_files_are_missing_is_not_proposed(tmp_path, lost):
    cameras = {f"observation.images.{name}": (16, 16) for name in ("top_2", "side")}
    roots = [
        robot(tmp_path / "a", 30, {TOP: (16, 16)}, {"action": 3}),
        robot(tmp_path / "b", 30, cameras, {"action": 3}),
    ]
    for name in lost:
        shutil.rmtree(roots[1] / f"videos/observation.images.{name}")
    config = config_for(roots, {"top": {"source": TOP}, "action": {}})
    report = ingest.check(config)
    expected = {} if "side" in lost else {"sources": {"top": "observation.images.side"}}
    assert report.datasets[1].fix == expected
    assert "Too few episodes of" in report.datasets[1].faults[0].message
    assert ingest.check(with_lines(config, report)).usable


@pytest.mark.parametrize("has_another", [True, False])
def test_a_camera_that_lacks_most_files_gives_way_to_a_whole_one(tmp_path, has_another):
    names = ["top_2", "side"] if has_another else ["top_2"]
    frames = {f"observation.images.{name}": np.zeros((4, 16, 16, 3), np.uint8) for name in names}
    ingest.write_dataset(root := tmp_path / "b", [frames] * 4, 30, version="v2.1")
    for file in sorted(root.glob("videos/*/*top_2/*.mp4"))[1:]:
        file.unlink()
    for streams in ({"top": {"source": TOP}}, None):
        config = config_for(root, streams)
        fixed = with_lines(config, ingest.check(config))
        assert ingest.check(fixed).usable
        assert len(ingest.dataset(fixed)) == (16 if has_another else 4)
        assert list(ingest.describe(fixed)["streams"].values()).count("rgb") == 1


def test_unlike_units_are_reported_before_stats_would_refuse_them(tmp_path):
    radians = np.random.default_rng(0).normal(size=(30, 3)).astype(np.float32)
    for name, scale in (("radians", 1), ("degrees", 57.3)):
        ingest.write_dataset(tmp_path / name, [{"action": radians * scale}], 30)
    shared = [{"path": tmp_path / name, "group": "arm"} for name in ("radians", "degrees")]
    settings = {"action": {"normalize": "zscore"}}, f"sample.norm_stats={tmp_path}/stats"
    config = config_for(shared, *settings)
    with pytest.raises(ingest.ConfigError, match="unlike units") as error:
        ingest.stats(config)
    report = ingest.check(config)
    assert str(error.value) in report.mixture_faults and not report.needs_statistics

    rescaled = config.replace({"mixture.datasets.1.rescale.action.scale": 0.017453})
    for fixed in (rescaled, config.replace({"mixture.datasets.1.group": "other"})):
        report = ingest.check(fixed)
        assert report.needs_statistics and "unlike units" not in str(report.mixture_faults)


def test_a_wrong_setting_is_not_blamed_on_the_files(marked, tmp_path):
    status, text = run_check(config_for({"path": marked, "episodes": [70]}), tmp_path)
    assert status == 1 and "7 episodes, 300 frames" in text and "No setting" not in text
    assert "0 episodes" not in run_check(config_for(tmp_path / "nowhere"), tmp_path)[1]


def test_a_camera_that_one_dataset_has_lost_gets_advice(marked, damaged):
    edit_json(damaged / "meta/info.json", lambda i: i["features"][TOP].update(shape=[96, 32, 3]))
    streams = NUMBERS | {TOP: {"size": [8, 8]}}
    shutil.rmtree(damaged / "videos")
    assert (
        "remove that from the streams"
        in ingest.check(config_for([marked, damaged], streams)).datasets[1].advice
    )


def test_the_last_line_leads_to_training(marked, tmp_path):
    streams = NUMBERS | {"state": {"source": "observation.state", "normalize": "zscore"}}
    config, file = (
        config_for(marked, streams, f"sample.norm_stats={tmp_path}/s"),
        tmp_path / "config.yaml",
    )
    for absent in (config, config.replace({"sample.norm_stats": None})):
        status, text = run_check(absent, tmp_path)
        assert (status, text.splitlines()[-1]) == (0, f"ingest train {file}")
        assert "computes the absent statistics" in text and "Suggested" not in text
    borrowed = config.replace({"mixture.datasets.0.norm_stats": f"{tmp_path}/other.json"})
    assert not ingest.check(borrowed).usable
    ingest.stats(config)
    status, text = run_check(config, tmp_path)
    assert (status, text.splitlines()[-1]) == (0, f"ingest train {file}")
    assert "statistics" not in text
    status, text = run_check(config.replace({"sample.streams.state.source": "action"}), tmp_path)
    assert (status, text.splitlines()[-1]) == (1, f"ingest stats {file}")
    status, text = run_check(config_for(marked, {TOP: {}}), tmp_path)
    assert (status, text.splitlines()[-1]) == (0, f"ingest bench {file}")


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("train.model=no.such:Model", "Cannot use train.model"),
        ("train.model_args.action=nothing", "predicts a stream of numbers"),
        ("mixture.datasets.0.validation_episodes=[0,1,2,3,4,5,6]", "no frames are left"),
    ],
)
def test_what_training_would_refuse(marked, tmp_path, override, words):
    status, text = run_check(config_for(marked, NUMBERS, override), tmp_path)
    assert status == 1 and words in text and "ingest train" not in text.splitlines()[-1]


def test_a_runs_folder_serves_alone(marked, tmp_path):
    streams = {"state": {"source": "observation.state", "normalize": "zscore"}}
    config = config_for(marked, streams, f"sample.norm_stats={tmp_path}/stats")
    ingest.stats(config)
    observation = {"state": np.float32([1, 2, 3])}
    expected = ingest.Preprocessor(config).observation(observation)["state"]
    copied = ingest.copy_statistics(config, str(tmp_path / "run"))
    (tmp_path / "run/config.json").write_text(copied.model_dump_json())
    shutil.rmtree(tmp_path / "stats")
    moved = ingest.load_config(shutil.move(tmp_path / "run", tmp_path / "moved") / "config.json")
    np.testing.assert_array_equal(
        ingest.Preprocessor(moved).observation(observation)["state"], expected
    )
