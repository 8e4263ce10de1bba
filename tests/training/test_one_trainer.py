"""A run with one trainer and no cluster, which needs no Ray Train."""

import json
import logging
import os
import subprocess
import sys
from collections import Counter

import psutil
import pytest

import ingest
from ingest.catalog import build, probe
from ingest.training import local
from ingest.training.child import Child, ChildError
from tests import plugins
from tests.support import NUMBERS, TOP, config_for, is_running, metrics, saved, wait_until


def test_a_run_opens_and_probes_its_datasets_once(marked, tmp_path, monkeypatch, no_child):
    def count(module, name):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a: calls.update([name]) or function(*a))

    streams = NUMBERS | {TOP: {}, "state": NUMBERS["state"] | {"normalize": "zscore"}}
    settings = [f"sample.norm_stats={tmp_path}/stats", f"train.run_dir={tmp_path}/run"]
    settings += ["mixture.validation_fraction=0.3", "train.log_samples=true"]
    config = config_for(marked, streams, *settings, decode_workers=0, batch_size=8)
    ingest.stats(config)
    calls = Counter()
    count(build, "open_source")
    count(probe, "_probe")
    for steps in (2, 4):  # The second run resumes.
        calls.clear()
        summary = ingest.training.run(config.replace({"train.steps": steps}))
        assert calls == {"open_source": 1, "_probe": 2}  # Each split has its own longest episode.
        assert summary["resumed_from"] == steps - 2 and summary["validation_loss"] > 0
    positions = [position for line in metrics(tmp_path / "run") for position in line["positions"]]
    assert positions == list(range(32))


@pytest.mark.parametrize(
    ("error", "attempts"),
    [(ingest.StorageError, 3), (ingest.LostWorkerError, 3), (ChildError, 3), (ingest.DataError, 1)],
)
def test_only_what_may_pass_is_retried(marked, tmp_path, monkeypatch, no_child, error, attempts):
    def fail(job):
        tried.append(job)
        raise error("It failed.")

    tried = []
    monkeypatch.setattr(local, "_train", fail)
    config = config_for(marked, NUMBERS, "train.max_failures=2", f"train.run_dir={tmp_path}")
    with pytest.raises(error, match="It failed"):
        ingest.training.run(config)
    assert len(tried) == attempts


def test_a_bad_model_is_refused_before_anything_is_written(marked, tmp_path, no_child):
    config = config_for(marked, NUMBERS, "train.model=no:Such", f"train.run_dir={tmp_path}/run")
    with pytest.raises(ingest.ConfigError, match=r"Cannot use train\.model"):
        ingest.training.run(config)
    assert not (tmp_path / "run").exists()


def test_a_child_reports_logs_errors_and_its_death(caplog):
    child = Child(os.environ, "json")
    try:
        child.call(lambda: logging.getLogger("ingest").warning("From %s.", "afar"))
        assert caplog.messages == ["From afar."]
        with pytest.raises(ChildError, match=r"(?s)Traceback.*ValueError"):
            child.call(int, "x")
        with pytest.raises(ingest.DataError, match="bad"):
            child.call(exec, "import ingest; raise ingest.DataError('bad')", {})
        with pytest.raises(ingest.LostWorkerError, match="status 7"):
            child.call(os._exit, 7)
    finally:
        child.close()


@pytest.mark.slow
def test_a_child_ends_when_its_parent_is_killed():
    code = "import os, time; from ingest.training.child import Child\n"
    code += "Child(os.environ, 'json').call(time.sleep, 300)"
    with psutil.Popen([sys.executable, "-c", code]) as parent:
        wait_until(parent.children)
        (child,) = parent.children()
        parent.kill()
    wait_until(lambda: not is_running(child), 30)


@pytest.mark.slow
def test_a_crash_restarts_the_trainer_and_sigterm_saves_its_last_step(marked, tmp_path):
    run_dir, model = tmp_path / "run", plugins.model_that_crashes_once.__name__
    settings = ["train.steps=1000000", "train.checkpoint_every=50", "train.log_samples=true"]
    settings += [f"train.model=tests.plugins:{model}", f"train.run_dir={run_dir}"]
    settings += [f"train.model_args={{run_dir: {run_dir}}}"]
    config = saved(config_for(marked, NUMBERS, *settings, decode_workers=0), tmp_path)
    line = [sys.executable, "-m", "ingest", "train", config]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as run:
        try:
            wait_until(lambda: (run_dir / "restarted").exists() or run.poll() is not None)
            steps = len(metrics(run_dir))
            wait_until(lambda: len(metrics(run_dir)) > steps + 100 or run.poll() is not None)
            run.terminate()
            _, errors = run.communicate(timeout=120)
        finally:
            run.kill()
    assert run.returncode == 143, errors
    lines = metrics(run_dir)
    assert "ended with status 9" in errors and f"resumes from step {len(lines)}." in errors
    assert [p for line in lines for p in line["positions"]] == list(range(32 * len(lines)))
    state = json.loads((run_dir / f"checkpoints/step-{len(lines):08d}/state.json").read_text())
    assert state["data"]["done"] == [[0, 32 * len(lines)]]
