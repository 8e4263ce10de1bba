"""Restarts, and training on other nodes than before. tests/hosts has both on a cluster."""

import os
import signal
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch

import ingest
from ingest.training import local
from ingest.training.gradients import backward
from ingest.training.job import Job, PreemptedError
from ingest.training.restarts import Attempts
from ingest.training.run_dir import STATUS, RunDir
from tests.support import NUMBERS, config_for


def fail_with(monkeypatch, fail):
    """Makes each attempt call `fail(number)` and then train, and returns the list of attempts."""
    train, attempts = vars(local)["_train"], []

    def attempt(job):
        attempts.append(job)
        fail(len(attempts))
        train(job)

    monkeypatch.setattr(local, "_train", attempt)
    return attempts


@pytest.fixture
def config(marked, tmp_path):
    settings = "train.steps=2", "train.max_failures=1", f"train.run_dir={tmp_path}"
    return config_for(marked, NUMBERS, *settings, decode_workers=0)


def test_a_preemption_is_not_counted_as_a_failure(config, monkeypatch, no_child):
    def fail(number):
        if number <= 3:
            raise (PreemptedError if number != 2 else ingest.LostWorkerError)("It is gone.")

    attempts = fail_with(monkeypatch, fail)
    assert ingest.training.run(config)["steps"] == 2 and len(attempts) == 4


def test_a_failure_after_a_sigterm_is_not_retried(config, monkeypatch, no_child, caplog):
    def fail(number):
        os.kill(os.getpid(), signal.SIGTERM)
        raise ingest.LostWorkerError("It is gone.")

    monkeypatch.setattr("ingest.training.restarts.Attempts.is_training", lambda self: True)
    attempts = fail_with(monkeypatch, fail)
    with pytest.raises(SystemExit, match="143"):
        ingest.training.run(config)
    assert len(attempts) == 1 and "resumes from step 0" in caplog.text


def test_an_attempt_counts_as_training_before_the_progress_bar_has_seen_it(config):
    def fit(job, is_training):
        seen.append(is_training())
        run_dir.write_json(STATUS, {"stage": "Building the model"})
        seen.append(is_training())
        run_dir.write_json(STATUS, {"first_batch_at": len(seen)})
        seen.append(is_training())
        if len(seen) == 3:
            raise ingest.LostWorkerError("It is gone.")

    seen, run_dir = [], RunDir(config)
    trainers = SimpleNamespace(fit=fit, failures=(), restart=lambda: None)
    Attempts(trainers, run_dir, {}).run(SimpleNamespace(config=config), lambda: None)
    assert seen == [False, False, True] * 2


@pytest.mark.parametrize(("workers", "batch_size"), [(64, 32), (56, 37), (32, 64), (1, 2048)])
def test_fewer_trainers_keep_the_global_batch(config, workers, batch_size):
    job = Job(ingest.OpenMixture(config.replace({"train.workers": 64})), {})
    assert job.on_trainers(workers).config.loader.batch_size == batch_size


def test_min_workers_is_at_most_workers(config):
    with pytest.raises(ingest.ConfigError, match="has min_workers: 3, but only 2 workers"):
        config.replace({"train.workers": 2, "train.min_workers": 3})


def test_a_node_that_lacks_the_run_or_a_dataset_says_so(config, marked, tmp_path):
    from ingest.training.ray_worker import require_on_this_node

    with pytest.raises(ingest.SetupError, match=r"cannot see .* Put train\.run_dir on a disk"):
        require_on_this_node(config, [])
    (tmp_path / "config.json").touch()
    require_on_this_node(config, [str(marked)])
    with pytest.raises(ingest.SetupError, match=r"cannot see the dataset .*absent\. Copy it"):
        require_on_this_node(config, [str(marked), str(tmp_path / "absent")])


class Regression(torch.nn.Linear):
    """Notes the size of each forward pass, and whether DDP would exchange its gradients."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(3, 1)
        self.passes, self.syncs = [], True

    @contextmanager
    def no_sync(self):
        self.syncs = False
        yield
        self.syncs = True

    def forward(self, batch):
        self.passes.append((len(batch["task"]), self.syncs))
        return super().forward(batch["state"]).square().mean()


@pytest.mark.parametrize(("size", "sizes"), [(37, [12, 12, 13]), (2, [1, 1]), (1, [1])])
def test_micro_batches_give_the_whole_batchs_gradients(size, sizes):
    whole, divided = Regression(), Regression()
    batch = {"state": torch.randn(size, 3), "task": [""] * size, "position": torch.arange(size)}
    (loss := whole(batch)).backward()
    torch.testing.assert_close(backward(divided, batch, 3, nullcontext(), 1.0), loss)
    torch.testing.assert_close(divided.weight.grad, whole.weight.grad)
    assert divided.passes == [(n, at == len(sizes)) for at, n in enumerate(sizes, 1)]
