"""The summaries, the record of the mixture and `--ingest.bench`, without a trainer."""

import itertools
import re
import sys
from types import SimpleNamespace

import pytest
import torch

import ingest
from ingest.trainers import summary
from ingest.trainers.batches import TrainerLoader
from ingest.trainers.bench import StockLoader, bench, settled_rate, steady_rate
from ingest.trainers.launcher import launch
from ingest.trainers.options import Options, split_flags
from ingest.trainers.record import MIXTURE_FILE, record_mixture
from tests.trainers.support import CAMERAS

TOP, SIDE = CAMERAS


@pytest.fixture
def config(robot, tmp_path):
    datasets = [{"path": str(robot("one")), "weight": 3}, {"path": str(robot("two")), "weight": 1}]
    loader = {"batch_size": 8, "decode_workers": 0, "cache_dir": str(tmp_path / "cache")}
    streams = {"camera": {"source": TOP}, "action": {}}
    return ingest.parse_config(
        {"mixture": {"datasets": datasets}, "sample": {"streams": streams}, "loader": loader}
    )


def batches_of(config, rank=0, world_size=1, **others):
    return TrainerLoader(ingest.loader(config, rank=rank, world_size=world_size, **others), dict)


@pytest.fixture
def printed_by(monkeypatch, capsys):
    def run_job(job, ending=None):
        def run(options):
            job()
            if ending:
                raise ending

        monkeypatch.setattr(sys, "argv", ["launcher"])
        try:
            launch(run)
        except (KeyboardInterrupt, SystemExit, ZeroDivisionError):
            assert ending
        return capsys.readouterr().err

    return run_job


@pytest.mark.parametrize("ending", [None, KeyboardInterrupt, ZeroDivisionError, ingest.DataError])
def test_a_job_has_one_opening_and_one_closing_summary(config, printed_by, tmp_path, ending):
    def job():
        train, validation = batches_of(config), batches_of(config, sampler=range(16))
        train.use_for_training()
        validation.use_for_validation(train)
        for _ in range(2):
            list(itertools.islice(train, 20))
            assert len(list(validation)) == 2
            train.loader.close()  # As an error does.

    text = printed_by(job, ending)
    for line in (
        "ingest: Loading batches of 8.",
        "Datasets one: 75.0% of the samples, from 80 frames of 4 episodes",
        f"Cameras  decoded: {TOP}; left out: {SIDE}",
        "Workers  none",
        f"Cache    {tmp_path / 'cache'}, with",
        "First batch after",
        "Delivered 320 samples",
        "for the first batch, then",
    ):
        assert text.count(line) == 1, text
    counts = re.search(r"Samples  one: (\d+) .*\n +two: (\d+) ", text).groups()
    assert sum(map(int, counts)) == 320 and abs(int(counts[0]) - 240) <= 16
    assert 30 < float(re.search(r"gave ([\d.]+)%", text)[1]) < 90


def test_only_rank_0_prints(config, printed_by):
    def job(rank):
        batches = batches_of(config, rank, 2)
        batches.use_for_training()
        next(iter(batches))

    assert "ingest:" not in printed_by(lambda: job(1))
    assert "to rank 0 of 2" in printed_by(lambda: job(0))


def test_a_file_gets_whole_lines_until_the_first_batch(config, printed_by, monkeypatch):
    said = []

    def fail_after_progress(sample):
        while not any("so far" in line for line in said):
            pass
        raise KeyboardInterrupt

    def job():
        batches = batches_of(config, map_sample=fail_after_progress)
        batches.use_for_training()
        next(iter(batches))

    say = summary.report
    monkeypatch.setattr(summary, "_FIRST_LINE_S", 0)
    monkeypatch.setattr(summary, "report", lambda *lines: said.append(lines[0]) or say(*lines))
    text = printed_by(job, KeyboardInterrupt)
    assert text.count("Waiting for the first batch") == 1 and "\r" not in text
    assert "Datasets" in text and text.endswith("before the first batch.\n")


@pytest.mark.parametrize(
    ("overrides", "workers"),
    [(["16"], 4), (["3"], 0), (["2", "loader.runtime_env={env_vars: {A: b}}"], 1)],
)
def test_validation_gets_a_quarter_of_the_workers(config, overrides, workers):
    config = ingest.parse_config(config, [f"loader.decode_workers={overrides[0]}", *overrides[1:]])
    validation = batches_of(config, sampler=range(16))
    validation.use_for_validation(batches_of(config))
    iter(validation)
    assert (validation.loader.config.loader.decode_workers, len(validation)) == (workers, 2)


def test_validation_gets_workers_once_the_training_pool_has_grown(config):
    config = config.replace({"loader.decode_workers": None})
    training = SimpleNamespace(loader=SimpleNamespace(config=config, workers=0))
    validation, given = batches_of(config, sampler=range(16)), []
    validation.use_for_validation(training)
    for training.loader.workers in (0, 2, 8, None, 16):
        iter(validation)
        given.append(validation.loader.config.loader.decode_workers)
    assert given == [0, 0, 2, 2, 4]


def test_a_checkpoint_holds_no_secret(config, tmp_path):
    overrides = (
        "mixture.storage_options={secret_key: m4rk, endpoint_override: m4rk}",
        "mixture.datasets.0.storage_options={access_key: m4rk}",
        "loader.runtime_env={env_vars: {ANY: m4rk}}",
        "sample.transforms=[{call: 'tests.plugins:darken', args: {api_key: m4rk}}]",
        "sample.transforms.0.args.url=https://user:m4rk@127.0.0.1/?token=m4rk",
    )
    with_secrets = ingest.parse_config(config, ["loader.decode_workers=1", *overrides])
    record_mixture(tmp_path / "model", ingest.loader(config), with_secrets)
    Options(overrides=overrides).save({}, tmp_path / "model/state.json")
    assert not any("m4rk" in file.read_text() for file in (tmp_path / "model").iterdir())
    record_mixture(tmp_path / "model", ingest.loader(config))
    assert ingest.load_config(file := tmp_path / "model" / MIXTURE_FILE) == config
    assert file.read_text().startswith("# one: 75.0% of the samples, from 80 frames")


def bursts(period_s, batches, gap_s, backlog=0):
    """A loader that makes `batches` of 10 samples at once, and starts with a `backlog` of them."""
    yield from ((number * gap_s, 10) for number in range(backlog))
    for burst in itertools.count(1):
        yield from ((burst * period_s + number * gap_s, 10) for number in range(batches))


@pytest.mark.parametrize(
    ("period_s", "batches", "gap_s", "backlog"),
    [(0.1, 1, 0, 0), (0.5, 4, 1e-4, 500), (13, 2, 1e-3, 4), (100, 64, 0.05, 64)],
)
def test_prefetched_batches_do_not_count_as_speed(period_s, batches, gap_s, backlog):
    rate = steady_rate(bursts(period_s, batches, gap_s, backlog), seconds=5)
    assert rate == pytest.approx(10 * batches / period_s)


def test_a_backlog_that_outlasts_the_time_does_not_count():
    assert steady_rate(bursts(100, 64, 0.5, 64), 5, prefetched=640) == pytest.approx(6.4, rel=0.1)


@pytest.mark.slow
def test_bench_times_the_pool_at_its_final_size():
    pool = [0]

    def arrivals(*stages):
        now = 0.0
        for workers, batches, gap_s in stages:
            pool[0] = workers
            for _ in range(batches):
                yield (now := now + gap_s), 8

    starting, small, grown = (0, 50, 1.0), (2, 10, 0.5), (4, 100, 0.25)
    rate = settled_rate(arrivals(starting, small, grown), 10, lambda: pool[0])
    assert rate == pytest.approx(32)
    assert settled_rate(arrivals(starting, small), 10, lambda: pool[0]) is None


def test_bench_keeps_first_pass_and_cached_apart(config, capsys, tmp_path):
    blank = ["sample.streams.other.optional=true", f"mixture.datasets.0.sources.other={SIDE}"]
    config = ingest.parse_config(config, blank)  # A blank frame is no miss of the cache.
    list(itertools.islice(ingest.loader(config), 40))  # The user's own cache is warm.
    before = ingest.cache_usage(config)["frames"]["bytes"], sorted((tmp_path / "cache").iterdir())
    stock = StockLoader(lambda: torch.utils.data.DataLoader(range(20), 8), 0, len)
    with pytest.raises(SystemExit) as ended:
        bench(0.5, stock, lambda: batches_of(config))
    lines = capsys.readouterr().out.splitlines()
    rows = {line[:20].strip(): line[20:].split() for line in lines[1:4]}
    assert ended.value.code == 0
    assert {name: row[3] for name, row in rows.items()} == {
        "stock": "0%",
        "ingest, first pass": "0%",
        "ingest, cached": "100%",
    }
    for row in rows.values():
        assert float(row[4]) == pytest.approx(float(row[2]) / float(rows["stock"][2]), abs=0.01)
    after = ingest.cache_usage(config)["frames"]["bytes"], sorted((tmp_path / "cache").iterdir())
    assert after == before


def test_bench_takes_seconds():
    assert split_flags(["--ingest.bench", "2.5"]) == (Options(bench=2.5), [])
    for wrong in (["0"], ["nan"], ["-1"], ["20s"], ["5", "--ingest.verify=1"]):
        with pytest.raises(ingest.ConfigError, match=r"--ingest\.bench"):
            split_flags(["--ingest.bench", *wrong])
