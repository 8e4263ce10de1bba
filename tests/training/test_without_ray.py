import json
import os
import threading
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

import ingest
from ingest.storage.files import Store
from ingest.training import checkpoints
from ingest.training.advice import Setup
from ingest.training.loop import bind_gloo_to
from ingest.training.metrics import MetricsWriter
from ingest.training.policy import ChunkPolicy
from ingest.training.run_dir import RunDir
from ingest.training.saver import Saver
from tests.support import NUMBERS, TOP, config_for, metrics, samples, wait_until

SETUP = Setup(frames=100, spare_cpus=1)


@pytest.fixture
def run_dir(tmp_path):
    return RunDir(config_for("unused", None, f"train.run_dir={tmp_path}"))


def line(step, wait_s=0.0):
    timing = {
        "wait_s": wait_s,
        "step_s": 1.0,
        "queue_depth": 0,
        "stage_s": {"read": 2.0, "decode": 1.0},
    }
    return {
        "step": step,
        "rank": 0,
        "loss": 1 / step,
        "samples": 4,
        "datasets": {"a": 4},
        "skipped": 0,
        "frames": 0,
        "cached_frames": 0,
        "workers": 0,
        "max_workers": 0,
    } | timing


def test_the_policy_sees_its_cameras_and_ignores_padding(marked):
    streams = NUMBERS | {
        TOP: {"offsets": [-1, 0]},
        "actions": {"source": "action", "horizon": 40, "pad_to": 5},
    }
    config = config_for(marked, streams)
    batch = {k: torch.from_numpy(v) for k, v in samples(config, 16).items() if k != "task"}
    policy = ChunkPolicy(ingest.describe(config))
    loss = policy(batch)
    assert policy.predict(batch).shape == (16, 40, 5)
    assert policy(batch | {TOP: 255 - batch[TOP]}) != loss
    batch["actions"][batch["actions_is_pad"]] = 99
    batch["actions"][..., 3:] = 99
    assert policy(batch) == loss


def test_only_finished_checkpoints_count_and_old_ones_are_deleted(run_dir, tmp_path):
    saver, weight = Saver(run_dir, keep=2), torch.zeros(1)
    for step in (1, 2, 3):
        saver.save(step, {"model": weight}, {"n": step}, before=lambda: None)
        weight += 1  # Training goes on while the file is written.
        saver.wait()
    (tmp_path / "checkpoints/step-00000009").mkdir()
    (tmp_path / "checkpoints/step-00000009/weights.pt").write_bytes(b"half")
    found = checkpoints.latest(run_dir)
    assert (found.step, found.data, found.load_weights(run_dir)["model"].item()) == (3, {"n": 3}, 2)
    assert not (tmp_path / "checkpoints/step-00000001").exists()
    (tmp_path / found.folder / "state.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(ingest.ConfigError, match="format version 2"):
        checkpoints.latest(run_dir)


def test_slow_storage_blocks_no_step_and_gets_the_newest_checkpoint(run_dir):
    saver = Saver(run_dir, keep=9)
    writing, gate = threading.Event(), threading.Event()
    saver.save(1, {}, {}, before=lambda: (writing.set(), gate.wait(60)))
    assert writing.wait(60)
    for step in (2, 3, 4):
        saver.save(step, {}, {}, before=lambda: None)
    assert checkpoints.latest(run_dir) is None
    gate.set()
    saver.wait()
    assert run_dir.names_in("checkpoints") == ["step-00000001", "step-00000004"]
    assert saver.skipped == 2


def test_a_checkpoint_survives_an_outage_of_object_storage(s3):
    (s3.root / "outage").mkdir()
    settings = [
        "train.run_dir=s3://outage/run",
        f"mixture.storage_options={json.dumps(s3.options())}",
    ]
    run_dir = RunDir(config_for("unused", None, *settings))
    failures = [OSError("no connection")] * 2

    def upload_metrics():
        if failures:
            raise failures.pop()

    saver = Saver(run_dir, keep=1)
    saver.save(5, {"model": torch.ones(1)}, {}, before=upload_metrics)
    saver.wait()
    assert checkpoints.latest(run_dir).load_weights(run_dir)["model"].item() == 1


def test_a_checkpoint_that_cannot_be_written_is_a_storage_error(run_dir, tmp_path):
    (tmp_path / "checkpoints").write_text("in the way")
    saver = Saver(run_dir, keep=1)
    saver.save(1, {}, {}, before=lambda: None)
    with pytest.raises(ingest.StorageError, match=r"Cannot write to .* Check its room"):
        saver.wait()


def test_a_disk_that_fills_in_mid_write_is_a_storage_error(run_dir, monkeypatch):
    monkeypatch.setattr(run_dir, "create", lambda name: open("/dev/full", "wb"))  # noqa: SIM115
    saver = Saver(run_dir, keep=1)
    saver.save(1, {"model": torch.ones(100_000)}, {}, before=lambda: None)
    with pytest.raises(ingest.StorageError, match="No space left"):
        saver.wait()


def test_an_upload_that_fails_is_retried(run_dir, monkeypatch):
    failures = [OSError("connection reset")]

    create = run_dir.create

    @contextmanager
    def flaky(name, **options):
        def write(data):
            if len(data) > 10_000 and failures:
                raise failures.pop()
            return file.write(data)

        with create(name, **options) as file:
            yield SimpleNamespace(write=write, flush=file.flush)

    monkeypatch.setattr(run_dir, "create", flaky)
    monkeypatch.setattr(run_dir, "_retry_s", 60)
    saver = Saver(run_dir, keep=1)
    saver.save(1, {"model": torch.ones(100_000)}, {}, before=lambda: None)
    saver.wait()
    assert not failures
    assert checkpoints.latest(run_dir).load_weights(run_dir)["model"].sum() == 100_000


def test_a_run_dir_that_cannot_be_read_is_a_storage_error(run_dir, tmp_path):
    (tmp_path / "checkpoints").symlink_to("checkpoints")
    with pytest.raises(ingest.StorageError, match=r"Cannot read .* permissions"):
        checkpoints.latest(run_dir)


def test_a_stalled_disk_blocks_no_line_of_metrics(run_dir, tmp_path, monkeypatch):
    writer, gate = MetricsWriter(run_dir, 0, SETUP), threading.Event()
    write = writer._file.write
    monkeypatch.setattr(writer._file, "write", lambda data: gate.wait(60) and write(data))
    for step in (1, 2):
        writer.write([line(step)])
    assert metrics(tmp_path) == []
    gate.set()
    writer.persist()
    assert metrics(tmp_path) == [line(1), line(2)]
    writer.close()


def test_resuming_rewrites_the_steps_after_the_checkpoint(run_dir, tmp_path):
    (tmp_path / "metrics.jsonl").write_text(
        "".join(f"{json.dumps(line(s))}\n" for s in (1, 2, 3)) + '{"st'
    )
    writer = MetricsWriter(run_dir, 2, SETUP)
    writer.write([line(3, 0.5)])
    writer.close()
    assert metrics(tmp_path) == [line(1), line(2), line(3, 0.5)]


def test_metrics_go_to_object_storage_once_and_survive_a_crash(s3, monkeypatch):
    (s3.root / "metrics").mkdir()
    wait_until(lambda: Store("s3://metrics", s3.options()).exists(""))
    options = f"mixture.storage_options={json.dumps(s3.options())}"
    run_dir = RunDir(config_for("unused", None, "train.run_dir=s3://metrics/run", options))
    create, sent = run_dir.create, Counter()

    @contextmanager
    def counting(name, **options):
        with create(name, **options) as stream:
            yield stream
            sent[name[:7]] += stream.tell()

    monkeypatch.setattr(run_dir, "create", counting)
    writer = MetricsWriter(run_dir, 0, SETUP)
    for step in range(1, 31):
        writer.write([line(step)])
        writer.persist()
    assert sent["metrics"] < 3.5 * 30 * len(json.dumps(line(1)))
    assert sent["tensorb"] == sum(
        p.stat().st_size for p in s3.root.glob("metrics/run/tensorboard/*")
    )
    writer = MetricsWriter(run_dir, 28, SETUP)  # The first one was never closed.
    writer.write([line(29, 0.5)])
    writer.close()
    assert metrics(s3.root / "metrics/run") == [*map(line, range(1, 29)), line(29, 0.5)]


def test_gloo_uses_the_interface_of_rays_address(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    bind_gloo_to("127.0.0.1")
    assert os.environ["GLOO_SOCKET_IFNAME"] == "lo"
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "chosen")
    bind_gloo_to("127.0.0.1")
    assert os.environ["GLOO_SOCKET_IFNAME"] == "chosen"
