"""Code that only the trainer's `sys.path` finds, as that of `trust_remote_code`."""

import importlib
import sys

import ingest
from ingest.graph.cluster.tasks import Task, run_tasks
from tests.support import config_for

MODULE = """
def hook(sample):
    return sample | {"action": sample["action"] * 0 + 2}

def triple(batch, rng):
    return batch | {"action": batch["action"] * 3}

class Add:
    def __call__(self, sample, more=1):
        return {"sum": sample["action"] + more}
"""


def test_workers_import_what_the_trainer_added_to_its_path(
    cluster, workers_only, marked, tmp_path, monkeypatch
):
    for folder, name in (("first", "wave"), ("last", "added_last"), ("last", "added_later")):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / f"{name}.py").write_text(MODULE)
    # `wave` is also a standard module, which the trainer's own hides.
    monkeypatch.setattr(sys, "path", [str(tmp_path / "first"), *sys.path, str(tmp_path / "last")])
    monkeypatch.delitem(sys.modules, "wave", raising=False)
    try:
        add = importlib.import_module("added_last").Add()
        overrides = "sample.hook=wave:hook", "sample.transforms=[added_later:triple]"
        config = config_for(marked, {"action": {}}, *overrides, decode_workers=1)
        with ingest.loader(config, format="numpy", map_sample=add) as loader:
            assert (next(iter(loader))["sum"] == 7).all()
        tasks = [Task({"action": 4}, 5, 1, 0.0)]
        assert [r for _, r in run_tasks(add, tasks, config.loader, "Adding")] == [{"sum": 9}]
    finally:
        sys.modules.pop("wave", None)
