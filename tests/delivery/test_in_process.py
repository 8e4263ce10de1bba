"""`loader.decode_workers: 0`."""

import os
import random
import subprocess
import sys
import threading

import pytest

import ingest
from ingest.trainers.batches import SampleMapper
from tests.support import NUMBERS, TOP, assert_shows_its_row, config_for, joined, saved

SCRIPT = """
import sys
import ingest
from ingest.cli.main import app

config, out = sys.argv[1:]
assert len(next(iter(ingest.loader(ingest.load_config(config))))["task"]) == 32
for line in ("stats --out {}/stats", "check --sync", "prepare --out {}/new", "bench --seconds 0.1"):
    command, *flags = line.format(out).split()
    assert not app([command, config, *flags], standalone_mode=False), line
assert not [name for name in sys.modules if name.partition(".")[0] == "ray"]
"""


def test_importing_ingest_changes_no_environment_variable():
    script = "import os; before = dict(os.environ); import ingest; assert os.environ == before"
    without_rays = {name: value for name, value in os.environ.items() if name[:4] != "RAY_"}
    subprocess.run([sys.executable, "-c", script], env=without_rays, check=True)


@pytest.mark.slow
def test_the_loader_and_the_jobs_do_not_import_ray(marked, tmp_path):
    config = config_for(marked, NUMBERS | {TOP: {}}, decode_workers=0, cache_dir=tmp_path / "cache")
    line = [sys.executable, "-c", SCRIPT, saved(config, tmp_path), tmp_path]
    result = subprocess.run(line, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert (tmp_path / "stats/marked/norm_stats.json").exists()
    assert (tmp_path / "new/config.yaml").exists() and "samples/s" in result.stdout


def test_the_iterating_thread_makes_the_samples_in_the_plans_order(marked):
    threads = set()

    def note_thread(sample):
        threads.add(threading.current_thread())
        return sample

    config = config_for(marked, {TOP: {}}, passes=1, decode_workers=0)
    found = joined(ingest.loader(config, map_sample=note_thread))
    assert_shows_its_row(found)
    assert found["position"].tolist() == list(range(300))
    assert threads == {threading.current_thread()}


def test_a_samplers_epochs_whole_abandoned_and_without_a_length(marked):
    class Countdown:
        def __iter__(self):
            return iter(range(96, 0, -1))

    config = config_for(marked, NUMBERS, decode_workers=0, block_size=32)
    for sampler in (range(96, 0, -1), Countdown()):
        loader = ingest.loader(config, sampler=sampler)
        for _ in range(2):
            next(iter(loader))
            assert joined(loader)["index"].tolist() == joined(loader)["index"].tolist()
            assert joined(loader)["index"].tolist() == list(sampler)


def test_a_launchers_seeding_leaves_the_trainers_generators_alone(marked):
    draw = SampleMapper(lambda sample: {"drawn": random.random()}, seed=0)
    loader = ingest.loader(config_for(marked, NUMBERS, decode_workers=0), map_sample=draw)
    before = random.getstate()
    assert len(set(next(iter(loader))['["drawn"]'].tolist())) == 32
    assert random.getstate() == before
