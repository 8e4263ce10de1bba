"""The ranks of a node open their datasets once. Each rank here is a real process."""

import logging
import multiprocessing
import os
import shutil
import signal
import tempfile
import threading
import time
from pathlib import Path

import pytest

import ingest
from ingest.storage import once_per_node as sharing
from ingest.storage.files import Store
from tests.servers import Proxy, S3Server
from tests.support import NUMBERS, TOP, config_for, wait_until, write_marked

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload([__name__, "ingest.samples.describe", "ingest.samples.indexed"])


class Job:
    """Ranks that each call `function(rank, barrier, *arguments)`."""

    def __init__(self, function, *arguments, ranks=3, local_ranks=None):
        variables = {**os.environ, "MASTER_PORT": str(os.getpid())}
        variables["LOCAL_WORLD_SIZE"] = str(local_ranks or ranks)
        self._results, self._barrier = CONTEXT.Queue(), CONTEXT.Barrier(ranks)
        shared = variables, self._barrier, self._results, function, arguments
        self.ranks = [CONTEXT.Process(target=run_rank, args=(r, *shared)) for r in range(ranks)]
        for process in self.ranks:
            process.start()

    def results(self, count=None):
        try:
            found = dict(self._results.get(timeout=40) for _ in range(count or len(self.ranks)))
            return [found[rank] for rank in sorted(found)]
        finally:
            for process in self.ranks:
                process.kill()
                process.join()


def run_rank(rank, variables, barrier, results, function, arguments):
    os.environ.update(variables)
    barrier.wait()
    sharing._LINGER_S = 30  # A loaded machine may delay a rank.
    time.sleep(0.02)  # Processes' start times are in hundredths of a second.
    results.put((rank, function(rank, barrier, *arguments)))
    time.sleep(60)


def shared(work, key="key", timeout_s=30):
    return sharing.once_per_node(work, lambda: key, timeout_s, True)


def open_in_every_way(rank, barrier, config):
    messages = []
    logging.getLogger("ingest").addFilter(
        lambda record: messages.append(record.getMessage()) or True
    )
    time.sleep(0.2 * rank)  # Some come while the first is at work, and some afterwards.
    config = ingest.as_config(config).replace({"loader.seed": rank})
    frames = ingest.describe(config)["frames"], len(ingest.dataset(config))
    ingest.OpenMixture(config).validate()
    return frames, messages


def test_four_ranks_send_the_requests_of_one_and_leave_no_secret(marked, tmp_path, monkeypatch):
    secret, root = "a-secret-that-no-file-holds", tmp_path / "s3"
    shutil.copytree(marked, root / "bucket/marked")
    (root / "bucket/good.csv").write_text(
        "episode_index,ok\n" + "".join(f"{n},{int(n != 1)}\n" for n in range(7))
    )
    streams = {TOP: {}, "action": {"normalize": "zscore"}}
    settings = [f"sample.norm_stats={root}/bucket/stats", "loader.decode_workers=0"]
    ingest.stats(config_for(marked, streams, *settings))
    for name in ("TMPDIR", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, tempfile.mkdtemp(dir=tmp_path))
    with S3Server(root, secret) as s3, Proxy(s3.port) as proxy:
        wait_until(lambda: Store("s3://bucket", s3.options()).exists("good.csv"))
        entry = {"path": "s3://bucket/marked", "where": "good.ok = 1 AND frame_index > 0"}
        entry["tables"] = {"good": {"path": "s3://bucket/good.csv"}}
        config = config_for(entry, streams, *settings).replace(
            {
                "sample.norm_stats": "s3://bucket/stats",
                "mixture.storage_options": s3.options(proxy.port),
            }
        )
        (alone,) = Job(open_in_every_way, config, ranks=1).results()
        requests, proxy.requests = proxy.requests, 0
        shutil.rmtree(Path(os.environ["XDG_CACHE_HOME"], "ingest"), ignore_errors=True)
        assert Job(open_in_every_way, config, ranks=4).results() == [alone] * 4
        assert proxy.requests == requests > 20
    assert alone[0] == (234, 234) and "has 234 training frames, but had 300" in alone[1][0]
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(secret.encode() in path.read_bytes() for path in files)


def frames_while_growing(rank, barrier, config, root, larger):
    def replace(source):
        if rank == 0:
            shutil.rmtree(root)
            shutil.copytree(source, root)
        barrier.wait()

    if rank == 0:  # No other rank takes this opening.
        assert ingest.describe(config)["frames"] == 5
    found = []
    for source in larger:
        replace(source)
        found.append(ingest.describe(config)["frames"])
        barrier.wait()
    for turn, source in enumerate(reversed(larger)):  # Each rank's first call of this line.
        replace(source)
        if turn == rank:
            found.append(ingest.describe(config)["frames"])
        barrier.wait()
    return found


def test_each_opening_sees_the_dataset_as_it_is_then(tmp_path):
    root, *larger = (write_marked(tmp_path / str(n), [5] * n) for n in (1, 2, 3))
    job = Job(frames_while_growing, config_for(root, NUMBERS), root, larger)
    assert job.results() == [[10, 15, 15], [10, 15, 10], [10, 15]]


def read_file(rank, barrier, path):
    def work():
        text = path.read_text()
        path.with_suffix(".read").touch()
        return text

    return shared(work)


def test_a_later_run_takes_nothing_from_a_rank_that_is_left_over(tmp_path):
    (path := tmp_path / "info").write_text("old")
    earlier = Job(read_file, path, ranks=1, local_ranks=2)  # It lingers for its other rank.
    wait_until(path.with_suffix(".read").exists)
    path.write_text("new")
    time.sleep(0.02)
    assert Job(read_file, path, ranks=1, local_ranks=2).results() == ["new"]
    earlier.ranks[0].kill()


def first_rank_has_trouble(rank, barrier, trouble):
    sharing._SILENCE_S = 1.0

    def work():
        if rank == 0:
            barrier.wait()
            time.sleep(0.2)  # The others connect meanwhile.
            if trouble == "error":
                raise OSError
            if trouble == "unpicklable":
                return rank, threading.Lock()
            if trouble == "hang":
                time.sleep(60)
            if trouble == "SIGKILL" and not os.fork():  # This child keeps the sockets open.
                time.sleep(5)
                os._exit(0)
            os.kill(os.getpid(), getattr(signal, trouble))
        return rank, None

    if rank:
        barrier.wait()
    try:
        return shared(work, timeout_s=1 if trouble == "hang" else 30)[0]
    except OSError:
        return "error"


@pytest.mark.parametrize(
    ("trouble", "expected"),
    [
        ("error", ["error", 1, 2]),
        ("unpicklable", [0, 1, 2]),
        *((trouble, [1, 2]) for trouble in ("SIGKILL", "SIGSTOP", "hang")),
    ],
)
def test_the_others_do_the_work_if_the_first_rank_cannot(trouble, expected):
    assert Job(first_rank_has_trouble, trouble).results(len(expected)) == expected


def workers_by_key(rank, barrier):
    same = shared(lambda: rank)
    sharing._LINGER_S = 0.2
    return same, shared(lambda: rank, rank)


def test_only_equal_keys_share_a_result():
    same, own = zip(*Job(workers_by_key).results(), strict=True)
    assert len(set(same)) == 1 and own == (0, 1, 2)


def take_turns(rank, barrier):
    sharing._LINGER_S, found = 0.2, []
    for turn in range(40):
        if turn % 2 == rank:
            found.append(shared(lambda: turn))  # noqa: B023
        barrier.wait()
    return found, sharing._last_takers


def test_ranks_that_take_turns_share_nothing_and_stop_lingering():
    expected = [(list(range(rank, 40, 2)), 0) for rank in (0, 1)]
    assert Job(take_turns, ranks=2).results() == expected
