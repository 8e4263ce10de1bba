"""`ingest train` computes the statistics that do not exist yet, and no others."""

import json
import shutil

import numpy as np
import pytest

import ingest
from tests.support import NUMBERS, config_for, write_marked

STREAMS = {name: stream | {"normalize": "zscore"} for name, stream in NUMBERS.items()}
pytestmark = pytest.mark.usefixtures("no_child")


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sets")
    return [write_marked(folder / name, [12] * n, cameras=()) for name, n in (("a", 3), ("b", 5))]


def train(datasets, run_dir, steps, *overrides):
    settings = f"train.run_dir={run_dir}", f"train.steps={steps}", "train.model_args.width=4"
    config = config_for(datasets, STREAMS, *settings, *overrides, decode_workers=0, batch_size=4)
    assert ingest.training.refusal(config) is None
    return config, ingest.training.run(config)


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def computing(caplog):
    lines = [line for line in caplog.messages if line.startswith("Computing")]
    caplog.clear()
    return lines


@pytest.mark.parametrize("location", [None, "stats", "pooled.json"])
def test_they_are_those_of_ingest_stats_and_a_resume_keeps_them(sets, tmp_path, caplog, location):
    run = tmp_path / "run"
    where = f"sample.norm_stats={tmp_path / location if location else 'null'}"
    datasets = [sets[0], {"path": sets[1], "name": "lab/b"}]
    config, summary = train(datasets, run, 1, where)
    assert len(computing(caplog)) == 1
    assert json.loads((run / "summary.json").read_text()) | {"run_dir": str(run)} == summary
    expected = ingest.stats(config, tmp_path / f"by-hand-{location}")["groups"]
    copies = files_in(run / "run_norm_stats")
    found = json.loads(copies["lab%2Fb/norm_stats.json"])["norm_stats"]
    assert found == expected["all" if location == "pooled.json" else "lab/b"]["norm_stats"]
    if location:  # The config now works with a loader too.
        assert np.isfinite(ingest.dataset(config)[0]["state"]).all()
        shutil.move(tmp_path / location, tmp_path / "gone")
    assert train(datasets, run, 2, where)[1]["resumed_from"] == 1
    assert not computing(caplog) and files_in(run / "run_norm_stats") == copies


def test_only_a_new_datasets_group_is_added(sets, tmp_path, caplog):
    run, stats = tmp_path / "run", tmp_path / "stats"
    (stats / "a").mkdir(parents=True)
    theirs = json.dumps({"norm_stats": {k: {"mean": [1] * 3, "std": [2] * 3} for k in STREAMS}})
    (stats / "a/norm_stats.json").write_text(theirs)
    train(sets[:1], run, 1, f"sample.norm_stats={stats}")
    assert not computing(caplog)
    train(sets, run, 2, f"sample.norm_stats={stats}")
    assert computing(caplog) == [f"Computing the missing statistics of b, into {stats}."]
    assert files_in(stats) == files_in(run / "run_norm_stats") and len(files_in(stats)) == 2
    assert (stats / "a/norm_stats.json").read_text() == theirs


def test_what_a_run_has_trained_with_is_never_computed_again(sets, tmp_path):
    train(sets, tmp_path, 1)
    shutil.rmtree(tmp_path / "run_norm_stats/b")
    with pytest.raises(ingest.ConfigError, match=r"trained on 'b'.*would change"):
        train(sets, tmp_path, 2)
    shutil.rmtree(tmp_path / "checkpoints")  # Without one, a's copy is stale and is replaced too.
    assert train(sets, tmp_path, 1, "sample.streams.actions.horizon=2")[1]["steps"] == 1


def test_a_borrowed_file_is_not_made_up(sets, tmp_path):
    with pytest.raises(ingest.ConfigError, match=r"theirs\.json does not exist"):
        train({"path": sets[0], "norm_stats": str(tmp_path / "theirs.json")}, tmp_path / "run", 1)
    assert not list(tmp_path.iterdir())
