"""`ingest.loader` on a real Ray."""

import itertools
import json
import os
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from torch.utils.data import DistributedSampler

import ingest
from tests.servers import torchrun
from tests.support import NUMBERS, command, config_for, joined, local_loader, saved, wait_until

pytestmark = pytest.mark.usefixtures("cluster")


def test_two_ranks_under_torchrun_resume_as_one(marked, tmp_path):
    config = config_for(
        marked, NUMBERS, "sample.hook=tests.plugins:note_worker", passes=8, block_size=96
    )
    _, *launcher = torchrun()
    script = Path(__file__).with_name("torchrun_trainer.py")
    # The ranks start a Ray and share it. It has a token, although RAY_AUTH_MODE says otherwise.
    alone = os.environ | {"HOME": str(tmp_path)}
    alone["TMPDIR"] = str(tmp_path)
    alone.setdefault("RAY_TMPDIR", tempfile.gettempdir())  # Its sockets need a short path.
    del alone["RAY_ADDRESS"], alone["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]
    result = command(*launcher, script, saved(config, tmp_path), tmp_path, env=alone)
    assert result.returncode == 0, result.stderr
    trained = [p for rank in "01" for p in json.loads((tmp_path / f"{rank}.json").read_text())]
    loader = local_loader(config_for(marked, NUMBERS, passes=8))
    loader.load_state_dict(json.loads((tmp_path / "state.json").read_text()))
    assert (tmp_path / "node-0").read_text() == (tmp_path / "node-1").read_text()
    head = int((tmp_path / "head").read_text())
    wait_until(lambda: not psutil.pid_exists(head) or psutil.Process(head).status() == "zombie", 60)
    assert [path.name for path in tmp_path.glob("ingest-ray-*/*")] == ["join.lock"]
    assert not (tmp_path / ".ray").exists()
    assert len(trained) == 2 * 11 * 32
    assert sorted([*trained, *joined(loader)["position"]]) == list(range(2400))


def config_with_pids(marked, **loader):
    hook = "sample.hook=tests.plugins:note_worker"
    return config_for(marked, NUMBERS, hook, passes=1, decode_workers=1, **loader)


def test_one_pool_serves_all_epochs_until_its_graph_runs_out_of_blocks(
    marked, workers_only, monkeypatch
):
    monkeypatch.setattr("ingest.graph.read_tasks.MAX_READ_TASKS", 6)
    epochs, pids = [], set()
    with ingest.loader(config_with_pids(marked, block_size=32), format="numpy") as loader:
        while len(pids) < 2:
            assert len(epochs) < 40  # Six read tasks have tokens for 38 epochs.
            epochs.append(joined(loader))
            assert sorted(epochs[-1]["index"]) == list(range(300))
            pids.update(epochs[-1]["pid"].tolist())
    assert len(set(joined(epochs[:3])["pid"])) == 1
    assert epochs[0]["index"].tolist() != epochs[1]["index"].tolist()
    wait_until(lambda: not any(map(psutil.pid_exists, pids)), 30)


def test_one_pool_takes_over_a_sampler_and_serves_all_later_epochs(marked):
    sampler, pids = DistributedSampler(range(300), num_replicas=1, rank=0), []
    with ingest.loader(config_with_pids(marked), sampler=sampler, format="numpy") as loader:
        for epoch in itertools.count():
            sampler.set_epoch(epoch)
            next(iter(loader))  # This epoch is abandoned.
            found = joined(loader)
            assert found["index"].tolist() == list(sampler)
            pids.append(set(found["pid"].tolist()))
            if sum(os.getpid() not in each for each in pids) == 3:
                break
            time.sleep(0.1)
        assert loader.workers == 1 and pids[0] == {os.getpid()}
    (worker,) = set.union(*pids[-3:])
    wait_until(lambda: not psutil.pid_exists(worker), 30)


def test_the_pool_takes_over_without_a_gap_and_grows_only_while_the_trainer_waits(
    marked, monkeypatch
):
    monkeypatch.setattr("ingest.graph.cluster.pool._INITIAL_SIZE", 1)
    monkeypatch.setattr("ingest.graph.growth._WINDOW_S", 0.5)
    monkeypatch.setattr("ingest.graph.growth._SUSTAINED_S", 1.5)
    monkeypatch.setattr("ingest.node_limits.workers_for_rank", lambda *_: 2)

    def slow(sample):
        time.sleep(0.004)
        return {"pid": os.getpid()}

    config = config_for(marked, NUMBERS, block_size=32, strict_batch_order=True)
    with ingest.loader(config, format="numpy", map_sample=slow) as loader:
        batches, found = iter(loader), []

        def train(step_s, is_done):
            deadline = time.monotonic() + 120
            while not is_done():
                assert time.monotonic() < deadline
                found.append(next(batches))
                time.sleep(step_s)

        train(0.4, lambda: loader.workers)
        taken_over = len(found)
        train(0.4, lambda: len(found) > taken_over + 8)
        assert loader.workers == 1
        train(0, lambda: len(set(joined(found)["pid"])) == 3)
        assert (loader.workers, loader.stats.max_workers) == (2, 2)
    assert found[0]["pid"][0] == os.getpid()
    assert joined(found)["position"].tolist() == list(range(32 * len(found)))
