"""Rules give the same result everywhere, see the stored values, and block no other job."""

import _thread
import queue
import subprocess
import sys
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ingest
from ingest.catalog import open_catalog
from ingest.catalog.curation.evaluate import Evaluator
from ingest.catalog.curation.rules import Scan
from ingest.catalog.parallel import for_each_dataset
from ingest.storage.cache.tables import DiskCache
from tests.catalog.curation.support import LENGTHS, config_with, frames_where, kept
from tests.support import NUMBERS, ROOT, config_for, saved, wait_until

ENDLESS = "frame_index < (SELECT sum(hash(i) % 2) FROM range(1000000000000000) r(i))"


@pytest.mark.parametrize(
    "where",
    [
        "episode_index IN (SELECT episode_index FROM episodes USING SAMPLE 2 ROWS)",
        "index IN (SELECT index FROM frames TABLESAMPLE 50%)",
        "index IN (WITH a AS (FROM (FROM frames USING SAMPLE 5)) SELECT index FROM a)",
        "current_date > '2020-01-01'",
        "CURRENT_TIMESTAMP IS NOT NULL",
        "localtime IS NOT NULL",
        "(SELECT localtimestamp) IS NOT NULL",
        "current_localtimestamp() IS NOT NULL",
        "ago(INTERVAL 1 DAY) IS NOT NULL",
        "pg_postmaster_start_time() IS NOT NULL",
        "age(TIMESTAMP '2020-01-01') IS NOT NULL",
        '"RANDOM"() < 0.5',
        "index > reservoir_quantile(index, 0.5, 10) OVER ()",
        "version() > ''",
    ],
)
def test_randomness_and_the_clock_are_refused(labelled, where):
    with pytest.raises(ingest.ConfigError, match="could select different frames"):
        kept(labelled, where=where)


@pytest.mark.parametrize(
    "table", ["query('SELECT random()')", "duckdb_settings()", "pg_catalog.pg_settings", "pg_class"]
)
def test_duckdbs_system_tables_are_refused(labelled, table):
    with pytest.raises(ingest.ConfigError, match="may read only frames"):
        kept(labelled, where=f"EXISTS (FROM {table})")


@pytest.mark.parametrize("sample", ["20 ROWS (reservoir, 42)", "30% (bernoulli, 7)"])
def test_a_sample_with_a_seed_is_the_same_on_every_node(labelled, tmp_path, sample):
    where, found = f"index IN (SELECT index FROM frames USING SAMPLE {sample})", set()
    for node in "abc":
        config = config_with(labelled, NUMBERS, f"loader.cache_dir={tmp_path / node}", where=where)
        (dataset,) = open_catalog(config).datasets
        found.add(dataset.selection.fingerprint(dataset.episodes))
    assert len(found) == 1 and 10 < dataset.selection.frames < 90


def test_the_nodes_time_zone_has_no_effect(labelled, tmp_path, monkeypatch):
    where = "frame_index = hour(to_timestamp(0))"
    config = config_with(labelled, NUMBERS, f"loader.cache_dir={tmp_path}", where=where)
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    assert in_new_process(config, tmp_path, "print(selection.start.tolist())") == "[0, 0, 0, 0]"


def in_new_process(config, folder, report):
    code = "import sys, ingest; from ingest.catalog import open_catalog\n"
    code += "selection = open_catalog(ingest.load_config(sys.argv[1])).datasets[0].selection\n"
    line = [sys.executable, "-c", code + report, saved(config, folder)]
    return subprocess.check_output(line, text=True, cwd=ROOT).strip()


def test_an_unspecified_order_is_the_stored_one(tmp_path):
    length = 60_000
    ingest.write_dataset(root := tmp_path / "d", [{"action": np.zeros(length)}] * 5, 30)
    for where in [
        "row_number() OVER (PARTITION BY episode_index) = frame_index + 1",
        "lag(index, 1, index - 1) OVER (ORDER BY -episode_index) = index - 1 OR frame_index = 0",
        "first(frame_index) OVER (PARTITION BY episode_index) = 0",
        "(SELECT first(index) + last(index) FROM frames) = 299999",
        "(SELECT max(index) FROM (SELECT index FROM frames LIMIT 10)) = 9",
    ]:
        config = config_with(root, {"action": {}}, where=where)
        assert open_catalog(config).datasets[0].selection.frames == 5 * length, where


@pytest.mark.parametrize(
    "subquery",
    [
        "SELECT max(f.action[2]) FROM frames f WHERE f.episode_index = frames.episode_index",
        "SELECT max(F.observation.state[2]) FROM frames AS f WHERE f.length = frames.length",
        "SELECT e.length - 1 FROM episodes e WHERE e.episode_index = frames.episode_index",
        "SELECT max(t.action[2]) FROM (FROM frames) t WHERE t.episode_index = frames.episode_index",
        "WITH c AS (FROM frames) SELECT max(d.action[2]) FROM c d WHERE d.length = frames.length",
        "SELECT max(f.action[2]) FROM frames f JOIN episodes e USING (episode_index) "
        "WHERE e.length = frames.length",
    ],
)
def test_a_subquery_may_give_a_table_an_alias(labelled, subquery):
    assert kept(labelled, where=f"({subquery}) > 45") == frames_where(lambda e, _: LENGTHS[e] > 46)


@pytest.mark.parametrize(
    "where",
    [
        " + ".join(["frame_index"] * 900) + " > 0",
        " + ".join(["index"] * 9000) + " > 0",
        "abs(" * 900 + "1" + ")" * 900,
        "(SELECT " * 190 + "1" + ")" * 190,
        "(" * 50_000,
        "NOT " * 900 + "true",
        "nullif(" * 30 + "index" + ", 1)" * 30,
        "list_transform([1], lambda x: " * 30 + "1" + ")[1]" * 30,
    ],
    ids=lambda where: where[:20],
)
def test_a_deep_expression_is_refused(labelled, where):
    with pytest.raises(ingest.ConfigError, match="nested too deeply"):
        kept(labelled, where=where)


@pytest.mark.slow
def test_a_long_expression_is_evaluated(labelled):
    expected = frames_where(lambda e, row: row > 0)
    assert kept(labelled, where=" + ".join(["frame_index"] * 280) + " > 0") == expected
    assert (
        kept(labelled, where=" OR ".join(f"frame_index = {n}" for n in range(1, 999))) == expected
    )
    assert kept(labelled, where="least(" * 40 + "frame_index" + ", 1)" * 40) == expected


def test_rules_see_float64(tmp_path):
    root, wall = tmp_path / "d", 1.7e9 + np.minimum(np.arange(60), 40) / 30
    ingest.write_dataset(root, [{"wall": wall, "action": wall, "observation.state": wall}], 30)
    table = pa.table({"episode_index": [0] * 60, "frame_index": range(60), "time": wall})
    pq.write_table(table, root / "t.parquet")
    settings = {"tables": {"t": "t.parquet"}, "streams": {"timestamp": {}}}
    for name in ("wall", "t.time"):
        assert len(kept(root, where=f"{name} < 1700000000.5", **settings)) == 15
        assert len(kept(root, drop_idle={"stream": name, "trim_end": 0}, **settings)) == 41


def test_cached_results_are_found_without_the_engine(labelled, tmp_path):
    rules = {"where": "length > 45", "frame_weight": "1 + frame_index"}
    config = config_with(labelled, NUMBERS, f"loader.cache_dir={tmp_path}", **rules)
    open_catalog(config)
    report = "print(selection.frames, 'duckdb' in sys.modules)"
    assert in_new_process(config, tmp_path, report) == "110 False"


def test_a_slow_rule_blocks_only_the_same_rule(labelled, monkeypatch):
    started, run = threading.Event(), Scan.run
    monkeypatch.setattr(Scan, "run", lambda scan: started.set() or run(scan))
    stopped = queue.SimpleQueue()

    def work(number):
        if number == 0:
            started.wait()
            assert len(kept(labelled, where="frame_index = 17")) == 4
            raise KeyboardInterrupt
        try:
            kept(labelled, where=ENDLESS)
        except CancelledError:
            stopped.put(number)

    with pytest.raises(KeyboardInterrupt):
        for_each_dataset(config_for([labelled] * 3, read_threads=3), work)
    assert {stopped.get(timeout=60) for _ in range(2)} == {1, 2}


@pytest.mark.slow
def test_ranks_wait_for_one_evaluation_for_as_long_as_it_runs(labelled, monkeypatch):
    scans, run = [], Scan.run
    monkeypatch.setattr("ingest.storage.cache.locks._EXPIRY_S", 1)
    monkeypatch.setattr(Scan, "run", lambda scan: scans.append(time.sleep(2)) or run(scan))
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda _: kept(labelled, where="frame_index = 19"), range(3)))
    assert found == [frames_where(lambda e, row: row == 19)] * 3 and len(scans) == 1


@pytest.mark.slow
def test_a_suspended_job_does_not_block_even_the_same_rule(labelled, tmp_path):
    config = config_with(labelled, NUMBERS, f"loader.cache_dir={tmp_path}", where="index < 7")
    code = """if True:
        import os, signal, sys, ingest
        from ingest.catalog.curation.rules import Scan
        Scan.run = lambda scan: os.kill(os.getpid(), signal.SIGSTOP)
        ingest.describe(ingest.load_config(sys.argv[1]))
    """
    line = [sys.executable, "-c", code, saved(config, tmp_path)]
    with subprocess.Popen(line, cwd=ROOT) as job, ThreadPoolExecutor(1) as pool:
        try:
            wait_until(lambda: psutil.Process(job.pid).status() == psutil.STATUS_STOPPED)
            assert pool.submit(open_catalog, config).result(30).datasets[0].selection.frames == 7
        finally:
            job.kill()


@pytest.mark.parametrize(
    ("name", "value"), [("rules._REVISION", 1), ("rules.engine_version", lambda: "0.9")]
)
def test_another_releases_cached_results_are_not_used(labelled, monkeypatch, name, value):
    where = f"frame_index = 20 -- {name}"
    with monkeypatch.context() as patch:
        patch.setattr(f"ingest.catalog.curation.{name}", value)
        patch.setattr(Scan, "run", lambda scan: {"where": np.ones(185, bool)})
        assert len(kept(labelled, where=where)) == 185
    assert len(kept(labelled, where=where)) == 4


def test_a_cached_result_is_read_without_a_lease(labelled, monkeypatch):
    before = kept(labelled, where="frame_index = 18")
    monkeypatch.setattr(DiskCache, "lease", None)
    assert kept(labelled, where="frame_index = 18") == before


def test_ctrl_c_stops_a_slow_query(labelled, monkeypatch):
    run, stopped = Evaluator._run, threading.Event()

    def interrupted(*arguments):
        _thread.interrupt_main()
        try:
            return run(*arguments)
        finally:
            stopped.set()

    monkeypatch.setattr(Evaluator, "_check_types", lambda self: None)
    monkeypatch.setattr(Evaluator, "_run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        kept(labelled, where=ENDLESS)
    assert stopped.is_set()
