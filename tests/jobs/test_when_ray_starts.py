"""A job starts Ray only if its settings ask for workers, or if its work repays the start."""

import subprocess
import sys

import pytest

import ingest
from ingest.graph.cluster import tasks
from ingest.graph.cluster.tasks import Task, needs_ray
from ingest.jobs import faults
from ingest.jobs.check.pictures import run as pictures
from ingest.storage.files import Store
from tests.support import config_for

COMMANDS = """
import sys
from ingest.cli.main import app
for name, *options in (["describe"], ["stats"], ["check", "--sync"], ["prepare", "--out=out"]):
    assert not app([name, sys.argv[1], *options], standalone_mode=False), name
    assert "ray" not in sys.modules, name
"""


@pytest.mark.parametrize(
    ("seconds", "settings", "expected"),
    [
        ([1, 1], {}, False),
        ([60, 60], {}, True),
        ([120], {}, False),  # One task gains nothing from workers.
        ([60, 60], {"decode_workers": 0}, False),
        ([1], {"decode_workers": 1}, True),
        ([1], {"runtime_env": {"pip": ["scipy"]}}, True),
        ([1], {"runtime_env": {"pip": ["scipy"]}, "decode_workers": 0}, False),
    ],
)
def test_the_rule(seconds, settings, expected):
    listed = [Task(None, None, 1, each) for each in seconds]
    assert needs_ray(listed, ingest.LoaderConfig(**settings)) is expected


@pytest.mark.slow
def test_the_commands_import_no_ray_for_a_small_dataset(marked, tmp_path):
    subprocess.run([sys.executable, "-c", COMMANDS, marked], cwd=tmp_path, check=True)


def test_decoding_and_remote_files_count_as_work(data, monkeypatch):
    def estimate(**options):
        seconds.clear()
        ingest.check(config_for(data / "g1"), **options)
        return sum(seconds)

    def record(work, listed, loader, title):
        seconds.extend(task.seconds for task in listed)
        return []

    seconds = []
    for module in (faults, pictures):
        monkeypatch.setattr(module, "run_tasks", record)
    plain = estimate()
    assert 5 * plain < estimate(sync=True) < tasks._RAY_START_S
    assert 5 * plain < estimate(deep=True)
    dataset = ingest.dataset(config_for(data / "g1"))._pipeline.catalog.datasets[0]
    local = faults.estimate_seconds(dataset, 100, 10_000, 0)
    monkeypatch.setattr(Store, "is_remote", True)
    assert local < tasks._RAY_START_S < faults.estimate_seconds(dataset, 100, 10_000, 0)
