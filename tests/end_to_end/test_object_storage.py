"""The commands read from S3 and write to it, and show its secret key nowhere."""

import json
import logging
import os
import shutil
import subprocess
import sys
import time

import pytest

import ingest
from tests.servers import Proxy, S3Server
from tests.support import (
    NUMBERS,
    ROOT,
    TOP,
    command,
    command_here,
    config_for,
    metrics,
    saved,
    wait_until,
    write_marked,
)

SECRET = "m4rk3d"


@pytest.fixture
def server(marked, tmp_path):
    """An S3 server whose key is SECRET, with `marked` in its one bucket."""
    shutil.copytree(marked, tmp_path / "s3/bucket/marked")
    with S3Server(tmp_path / "s3", key=SECRET) as s3:
        yield s3


def config_with_secrets(server, names, *overrides, **loader):
    entries = [{"path": f"s3://bucket/{n}", "storage_options": server.options()} for n in names]
    secrets = [
        f"mixture.storage_options={json.dumps(server.options())}",
        f"loader.runtime_env={{env_vars: {{WANDB_API_KEY: {SECRET}}}}}",
    ]
    return config_for(entries, NUMBERS | {TOP: {}}, *secrets, *overrides, **loader)


def assert_no_secret_in(folders, expected_names):
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    assert expected_names <= {path.name for path in files}
    assert not [path for path in files if SECRET.encode() in path.read_bytes()]


def test_the_jobs_show_no_secret(server, tmp_path, monkeypatch, cluster, caplog, capfd):
    """`check` runs as Ray tasks. The other jobs send theirs in the same way."""
    path = saved(config_with_secrets(server, ["marked"], decode_workers=0), tmp_path)
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    caplog.set_level(logging.DEBUG, "ingest")
    wrong_key = f"mixture.datasets.0.storage_options.secret_key={SECRET}-wrong"
    for status, name, *arguments in (
        (0, "check", "loader.decode_workers=1", "--report", "report.html", "--json"),
        (0, "stats", "--out", "s3://bucket/stats", "--json"),
        (0, "prepare", "--out", "prepared"),
        (0, "bench", "--seconds=0.1", "--json"),
        (1, "check", wrong_key, "--report", "refused.html"),
    ):
        result = command_here(name, path, *arguments)
        assert result.exit_code == status, result.output
        assert SECRET not in result.output + caplog.text + "".join(capfd.readouterr()), name
    result = command("ingest", "train", path, wrong_key, env=os.environ | {"INGEST_VERBOSE": "1"})
    assert result.returncode == 2 and SECRET not in result.stdout + result.stderr
    assert_no_secret_in([work, server.root], {"config.yaml", "norm_stats.json", "refused.html"})


def test_two_trainers_finish_a_finite_stream_validate_and_show_no_secret(server, tmp_path, cluster):
    write_marked(server.root / "bucket/one", [12])
    wait_until(lambda: server.store("bucket").exists("one/meta/info.json"))
    settings = ["train.workers=2", "train.log_samples=true", "train.validate_every=5"]
    settings += ["train.run_dir=s3://bucket/run", "mixture.validation_fraction=0.15"]
    config = config_with_secrets(server, ["marked", "one"], *settings, passes=7)
    (work := tmp_path / "work").mkdir()
    began = time.monotonic()
    line = "train", saved(config, tmp_path), "train.precision=bf16", "--json"
    result = command(*line, cwd=work, env=os.environ | {"INGEST_VERBOSE": "1"})
    assert result.returncode == 0, result.stderr
    summary, lines = json.loads(result.stdout), metrics(server.root / "bucket/run")
    total = 7 * ingest.describe(config)["frames"]
    assert sorted(p for line in lines for p in line["positions"]) == list(range(total))
    assert {line["rank"] for line in lines} == {0, 1}
    credentials = [
        f"mixture.{key}storage_options={json.dumps(server.options())}"
        for key in ("", "datasets.*.")
    ]
    for step in (lines[-1]["step"] // 2, lines[-1]["step"]):
        shown = ingest.show("s3://bucket/run", step, overrides=credentials).batches
        positions = [line["positions"] for line in lines if line["step"] == step]
        assert [batch.columns["position"].tolist() for batch in shown] == positions
    assert summary["samples"] == total and summary["last_loss"] < summary["first_loss"]
    losses = [line["validation_loss"] for line in lines if "validation_loss" in line]
    assert losses[-1] < losses[0]
    assert summary["validation_loss_by_dataset"] == {"marked": summary["validation_loss"]}
    assert "'one' is too small" in summary["warnings"][0] and "'one' is too small" in result.stderr
    assert lines[0]["step_s"] < summary["first_batch_s"] < time.monotonic() - began
    for stage in ("Planning", "Starting the trainers", "Training"):
        assert stage in result.stderr
    assert list((server.root / "bucket/run/tensorboard").iterdir())
    assert SECRET not in result.stdout + result.stderr
    assert_no_secret_in([work, server.root], {"config.json", "state.json", "metrics.jsonl"})


def test_four_real_robots_train_through_an_outage(data, s3, cluster):
    path = ROOT / "train/configs/four-robots.yaml"
    (bucket := s3.root / "robots").mkdir(exist_ok=True)
    for name in ("g1", "cr5", "gr1", "piper"):
        (bucket / name).symlink_to(data / name)
    wait_until(lambda: s3.store("robots").exists("piper/meta/info.json"))
    run_dir, direct = bucket / "runs/four-robots", json.dumps(s3.options())
    options = [f"mixture.storage_options={direct}", "train.steps=80"]
    options.append("loader.cache_dir_gb=0.001")  # Without the files cached, the run must wait.
    # Small pictures make the policy's steps cheap.
    options += [f"sample.streams.{camera}.size=[64, 64]" for camera in ("top", "wrist")]
    assert command_here("stats", path, *options, "loader.decode_workers=0").exit_code == 0
    with Proxy(s3.port) as proxy:
        proxied = f"mixture.datasets.0.storage_options={json.dumps(s3.options(proxy.port))}"
        line = [sys.executable, "-m", "train", path, *options, proxied, "train.checkpoint_every=40"]
        with subprocess.Popen([*line, "--json"], stdout=subprocess.PIPE) as run:
            try:
                wait_until(lambda: proxy.requests > 100 or run.poll() is not None)
                proxy.failing = True
                wait_until(lambda: proxy.refused > 30 or run.poll() is not None)
                proxy.failing = False
                summary = json.loads(run.communicate(timeout=300)[0])
            finally:
                run.kill()
    assert proxy.refused > 30, "The run ended before the outage."
    assert summary["last_loss"] < summary["first_loss"] and summary["skipped"] == 0
    for dataset in ingest.describe(ingest.load_config(path, options))["datasets"]:
        assert abs(summary["shares"][dataset["name"]] - dataset["share"]) < 0.03
    assert [line["step"] for line in metrics(run_dir)] == list(range(1, 81))
    assert "complete at step 80" in command_here("train", path, *options).stdout
    assert "dummy" not in (run_dir / "config.json").read_text()
