import hashlib
import json
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest

import ingest
from tests.jobs.support import config_for
from tests.support import (
    NUMBERS,
    TOP,
    command_here,
    data_file,
    edit_json,
    in_order,
    saved,
    video_file,
    wait_until,
    write_marked,
)


def psnr(a, b):
    return 10 * np.log10(255**2 / max(np.mean((a.astype(np.float32) - b) ** 2), 1e-9))


def snapshot(root):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in root.rglob("*")}


def assert_same_samples(config, report, renumbered=()):
    before, after = in_order(config), in_order(ingest.load_config(report["config"]))
    assert set(before) == set(after)
    for key in set(before) - {"position", "task_index", *renumbered}:
        if before[key].dtype == np.uint8:
            assert psnr(before[key], after[key]) >= 39.9, key
        else:
            np.testing.assert_array_equal(before[key], after[key], key)


def test_the_prepared_config_gives_the_same_samples(marked, tmp_path):
    streams = NUMBERS | {
        "odd": {"source": "cam", "size": [31, 45], "offsets": [-1, 0]},
        "cut": {"source": "cam", "size": [20, 20], "fit": "crop"},
        "whole": {"source": "cam"},
    }
    entry = {
        "path": marked,
        "rename": {TOP: "cam"},
        "episodes": [2, 3, 5, 6],
        "frame_ranges": {5: [[3, 9]]},
    }
    config, source = config_for(entry, streams), snapshot(marked)
    report = ingest.prepare(config, tmp_path / "out")
    assert_same_samples(config, report, ["episode_index", "index"])
    assert not in_order(ingest.load_config(report["config"]))["odd"][..., :8, :].any()  # Padding.
    assert snapshot(marked) == source
    (dataset,) = report["datasets"]
    assert (dataset["episodes"], dataset["frames"], len(dataset["psnr_db"])) == (4, 147, 3)
    assert min(dataset["psnr_db"].values()) >= 40
    assert ingest.check(config_for(dataset["path"]), deep=True).usable


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rgbd", "cr5"])
def test_real_datasets(data, name, tmp_path):
    config = config_for(data / name)
    if name == "cr5":
        entry = {"path": data / name, "tolerance_s": 0.11, "align": "row", "episodes": [0]}
        config = config_for(entry, {TOP: {"size": [96, 96]}, "action": {}})
    assert_same_samples(config, ingest.prepare(config, tmp_path / "out"))


def test_preparing_keeps_the_split_and_absent_cameras(marked, tmp_path):
    entry = {"path": marked, "exclude_episodes": [0], "rename": {TOP: "wrist"}}
    streams = NUMBERS | {"wrist": {}, TOP: {"optional": True, "size": [8, 8]}}
    config = config_for(entry, streams, "mixture.validation_fraction=0.4")
    prepared = ingest.load_config(ingest.prepare(config, tmp_path / "out")["config"])
    before, after = (in_order(c, split="validation") for c in (config, prepared))
    np.testing.assert_array_equal(after["state"], before["state"])
    assert not after[f"{TOP}_mask"].any()


@pytest.mark.parametrize(
    ("weight", "frames"), [("1", 10), ("CASE WHEN frame_index < 7 THEN 1 END", 7)]
)
def test_shorter_windows_get_back_the_frames_that_whole_windows_trimmed(tmp_path, weight, frames):
    entry = {"path": write_marked(tmp_path / "d", [10], cameras=()), "frame_weight": weight}
    config = config_for(entry, NUMBERS, "sample.whole_windows=true")
    assert_same_samples(config, report := ingest.prepare(config, tmp_path / "out"))
    prepared = ingest.load_config(report["config"], ["sample.streams.actions.horizon=1"])
    assert ingest.describe(prepared)["frames"] == frames


def test_a_video_that_falls_short_of_its_trial_is_encoded_again(tmp_path, monkeypatch):
    frames = np.zeros((70, 16, 16, 3), np.uint8)
    frames[:4] = np.random.default_rng(0).integers(0, 256, frames[:4].shape)  # No trial sees these.
    lossless = ingest.Encoding("libx264rgb", crf=0, pixel_format="rgb24")
    ingest.write_dataset(tmp_path / "d", [{TOP: frames}], 30, encoding=lossless)
    monkeypatch.setattr("ingest.jobs.prepare.frames._CHUNK_BYTES", 9 * frames[0].nbytes)
    report = ingest.prepare(config_for(tmp_path / "d"), tmp_path / "out", min_psnr=45)
    found = in_order(ingest.load_config(report["config"]))[TOP].transpose(0, 2, 3, 1)
    assert 45 <= psnr(found, frames) == pytest.approx(report["datasets"][0]["psnr_db"][TOP])


def test_prepare_overwrites_nothing(damaged, tmp_path):
    config = config_for(damaged, NUMBERS)
    (tmp_path / "link").symlink_to(damaged)
    for out in (damaged / "small", tmp_path, tmp_path / "link/small"):
        with pytest.raises(ingest.ConfigError, match="inside the dataset 'marked'"):
            ingest.prepare(config, out)
    (tmp_path / "used/marked").mkdir(parents=True)
    (tmp_path / "used/marked/notes.txt").write_text("mine")
    with pytest.raises(ingest.ConfigError, match="is not empty"):
        ingest.prepare(config, tmp_path / "used")
    ingest.prepare(config, tmp_path / "out")
    with pytest.raises(ingest.ConfigError, match="other data or settings"):
        ingest.prepare(config_for(damaged), tmp_path / "out")
    data_file(damaged).touch()
    with pytest.raises(ingest.ConfigError, match="other data or settings"):
        ingest.prepare(config, tmp_path / "out")
    (tmp_path / "out/config.yaml").write_text("edited")
    with pytest.raises(ingest.ConfigError, match="would be lost"):
        ingest.prepare(config, tmp_path / "out")


def test_each_column_is_declared_as_it_is_stored(tmp_path):
    precise = 1.7e9 + np.arange(6) / 30
    episode = {
        "narrow": np.ones(6, np.float32),
        "wide": precise,
        "misdeclared": np.ones(6, np.float32),
    }
    ingest.write_dataset(root := tmp_path / "d", [episode], 30)
    pq.write_table(
        pq.read_table(data_file(root)).drop("misdeclared").append_column("misdeclared", [precise]),
        data_file(root),
    )
    streams = {key: {"float_dtype": "float64"} for key in ("wide", "misdeclared")}
    ingest.prepare(config_for(root, streams | {"narrow": {}}), tmp_path / "out")
    features = json.loads((tmp_path / "out/d/meta/info.json").read_text())["features"]
    stored = pq.read_table(data_file(tmp_path / "out/d"))
    declared = {key: feature["dtype"] for key, feature in features.items()}
    assert declared == {key: stored[key].to_numpy().dtype.name for key in stored.column_names}
    assert [declared[key] for key in ("narrow", "wide")] == ["float32", "float64"]
    assert stored["misdeclared"].to_pylist() == stored["wide"].to_pylist() == precise.tolist()


def test_a_finished_dataset_is_recognised_by_its_stored_signature(tmp_path):
    """The signature is stored, so what it hashes is spelt out here."""
    root = write_marked(tmp_path / "d", [3])
    config, out = config_for(root, {TOP: {}}), tmp_path / "out"
    ingest.prepare(config, out)
    video = {"height": 32, "width": 96, "fps": 30.0, "channels": 3}
    video |= {"codec": "h264", "pix_fmt": "gbrp", "g": 4}
    feature = {"dtype": "video", "shape": [32, 96, 3], "names": ["height", "width", "channels"]}
    feature["info"] = {f"video.{key}": value for key, value in video.items()} | {"has_audio": False}
    files = [[s.st_size, s.st_mtime_ns] for s in (data_file(root).stat(), video_file(root).stat())]
    hashed = [str(root), "timestamp", {0: "task 0"}, 40.0, ["pad_center"], [0], [3], [[0]]]
    signature = hashlib.sha256(json.dumps([*hashed, {TOP: feature}, files]).encode()).hexdigest()
    assert json.loads((out / "d/.prepare/job.json").read_text())["signature"] == signature
    assert ingest.prepare(config, out)["parts_written"] == 0

    edit_json(out / "d/.prepare/job.json", lambda record: record.update(version=1))
    before = snapshot(out)
    with pytest.raises(ingest.ConfigError, match="older format"):
        ingest.prepare(config, out)
    assert snapshot(out) == before


@pytest.mark.slow
def test_prepare_resumes_after_a_kill(tmp_path):
    root = write_marked(tmp_path / "d", [501] * 3)
    config = config_for(root, {TOP: {"size": [64, 192]}})
    arguments = ["prepare", saved(config, tmp_path), "--out", tmp_path / "out", "--json"]
    process = subprocess.Popen([sys.executable, "-m", "ingest", *arguments])
    wait_until(lambda: list(tmp_path.glob("out/d/.prepare/part-*.json")))
    process.kill()
    process.wait()
    assert not (tmp_path / "out/d/meta/info.json").exists()
    assert not (tmp_path / "out/config.yaml").exists()
    report = json.loads(command_here(*arguments).stdout)
    assert report["parts_kept"] >= 1 and report["parts_written"] >= 1
    assert_same_samples(config, report)
