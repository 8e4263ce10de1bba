"""ingest in the trainers' environments, under the versions that they pin."""

import json

import pytest

from tests.servers import torchrun
from tests.trainers import FOLDER
from tests.trainers.environments import ENVIRONMENTS, versions


@pytest.mark.parametrize("trainer", ENVIRONMENTS)
def test_installing_changes_no_version(trainer, inside):
    before = json.loads((FOLDER / trainer / "before.json").read_text())
    after = versions(FOLDER / trainer)
    assert "ingest" in after and {name: after.get(name) for name in before} == before


def test_our_side_of_openpi_under_its_pins(robot, run_inside):
    result = run_inside("openpi", "-m", "tests.trainers.openpi.pins", robot("one"))
    assert json.loads(result.stdout.splitlines()[-1]) == {
        "decoder": "pyav",
        "image": ["uint8", [8, 64, 96, 3]],
        "actions": ["float32", [8, 5, 4]],
        "samples": 40,
        "takes_bytes": [True, False],
    }


def test_ranks_learn_each_others_progress_under_openpis_torch(run_inside, tmp_path):
    (tmp_path / "rank.py").write_text("""
import torch.distributed as dist
from ingest.delivery.progress_store import ProgressRecord, ProgressStore
dist.init_process_group("gloo")
store = ProgressStore("run", dist.get_rank(), 2, ProgressRecord(0, 0, (0, [])))
store.publish(ProgressRecord(0, 1, (5 + dist.get_rank(), [])))
if dist.get_rank() == 0:
    print(sorted(rounds for rounds, _ in store.read().values()))
dist.barrier()
""")
    assert run_inside("openpi", *torchrun(), "rank.py").stdout.splitlines()[-1] == "[5, 6]"
