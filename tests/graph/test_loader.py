import json
import os
import tempfile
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
    script = Path(__file__).with_name("own_trainer.py")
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
    keeper = int((tmp_path / "keeper").read_text())
    wait_until(
        lambda: not psutil.pid_exists(keeper) or psutil.Process(keeper).status() == "zombie", 60
    )
    assert not [*tmp_path.glob("ingest-ray-*"), *tmp_path.glob(".ray")]
    assert len(trained) == 2 * 11 * 32
    assert sorted([*trained, *joined(loader)["position"]]) == list(range(2400))


@pytest.mark.parametrize("has_sampler", [False, True])
def test_one_pool_serves_all_epochs(marked, has_sampler):
    config = config_for(
        marked, NUMBERS, "sample.hook=tests.plugins:note_worker", passes=1, decode_workers=1
    )
    sampler = DistributedSampler(range(300), num_replicas=1, rank=0) if has_sampler else None
    epochs = []
    with ingest.loader(config, sampler=sampler, format="numpy") as loader:
        for epoch in range(3):
            if sampler:
                sampler.set_epoch(epoch)
                next(iter(loader))  # This epoch is abandoned.
            epochs.append(joined(loader))
            assert sorted(epochs[-1]["index"]) == list(range(300))
            assert not sampler or epochs[-1]["index"].tolist() == list(sampler)
    (worker,) = set(joined(epochs)["pid"].tolist())
    assert epochs[0]["index"].tolist() != epochs[1]["index"].tolist()
    wait_until(lambda: not psutil.pid_exists(worker), 30)
