"""One job on three hosts, while one is cut off, one is killed and one joins.

The datasets and the run are on S3 servers on two further hosts, so that the bytes that leave the
first are those fetched. No two hosts share a folder.
"""

import itertools
import json
import shutil
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

import ingest
from tests.hosts import cluster
from tests.support import TOP, config_for, marked_episode, metrics, wait_until

EPISODES, LENGTH, GLOBAL_BATCH = 96, 32, 48
PASS_STEPS = EPISODES * LENGTH // GLOBAL_BATCH
CUT_S = 30
_STREAMS = {"top": {"source": TOP}, "state": {"source": "observation.state"}}
_RUN_DIR, _PATIENCE_S = "train.run_dir=s3://runs/first", 400


def _episode(number):
    """Returns a marked episode, with noise below the marks so that its file has some size."""
    episode = marked_episode(number, LENGTH)
    noise = np.random.default_rng(number).integers(256, size=(LENGTH, 64, 96, 3), dtype=np.uint8)
    return episode | {TOP: np.concatenate([episode[TOP], noise], axis=1)}


class Scenario:
    """Runs the job, and keeps what the tests check.

    Attributes:
        history: By step, from 0: each sample as in `witness.Model`, from the last checkpoint.
        seconds: How long each stage took, up to the next checkpoint.
    """

    def __init__(self, network):
        self._network, self.seconds = network, {}
        self._store, runs = network.add("store"), network.add("runs")
        self._head, self._b, self._c = map(network.add, "abc")
        self.dataset, self.run_dir = self._store.disk / "s3/data/noisy", runs.disk / "s3/runs/first"
        files = {"episodes_per_video_file": 1, "episodes_per_data_file": 1}
        ingest.write_dataset(self.dataset, map(_episode, range(EPISODES)), 30, **files)
        dataset = {
            "path": "s3://data/noisy",
            "storage_options": cluster.serve_s3(self._store, "data"),
        }
        self._config = {
            "mixture": {"datasets": [dataset], "storage_options": cluster.serve_s3(runs, "runs")},
            "sample": {"streams": _STREAMS, "hook": "hooks:note"},
            "loader": {"batch_size": GLOBAL_BATCH // 3, "strict_batch_order": True},
            "train": {"workers": 3, "min_workers": 2, "cpus_per_worker": 2, "steps": 10**6}
            | {"model": "witness:Model", "checkpoint_every": 10},
        }

    def play(self):
        self._start()
        self._cut_off()
        self._kill()
        self._join()
        self._stop()

    @property
    def log(self):
        return (self._head.disk / "job.log").read_text()

    def show(self, step):
        """Returns the samples that `ingest show` lists for a step, on the head."""
        line = "env", "--chdir=job", "ingest", "show", "run.yaml", _RUN_DIR, "--json"
        return json.loads(self._head.run(*line, f"--step={step}"))["samples"]

    def made_on(self, name):
        """Returns the (episode, frame) of all samples that the job has made on a host."""
        lines = (self._network.hosts[name].disk / "home/made").read_text().splitlines()
        return {tuple(map(int, line.split())) for line in lines}

    def on_one_rank(self, steps, state=None):
        """Returns the sorted (episode, frame) of each step, of one rank with the whole batch."""
        settings = {"batch_size": GLOBAL_BATCH, "shards": 3, "strict_batch_order": True}
        config = config_for(self.dataset, _STREAMS, decode_workers=0, **settings)
        loader = ingest.loader(config, format="numpy")
        if state:
            loader.load_state_dict(state)
        batches = (batch["state"][:, :2].astype(int) for batch in itertools.islice(loader, steps))
        return [sorted(map(tuple, batch.tolist())) for batch in batches]

    def _start(self):
        with self._timed("cluster"):
            cluster.start_head(self._head)
            cluster.join(self._head, self._b, self._c)
        self._copy_job(self._head, "job")
        with self._timed("start"):
            submit = "ray", "job", "submit", "--working-dir", "job", "--"
            self._job = self._head.start(
                "job.log", *submit, "ingest", "train", "run.yaml", _RUN_DIR
            )
            self._train_to(1)
        self._train_to(3 * PASS_STEPS)
        self.fetched = self._store.bytes_sent()

    def _cut_off(self):
        with self._timed("cut"):
            self._c.cut_off()
            reconnect_at = time.monotonic() + CUT_S
            ranks = self._start_torchrun(self._head, self._b)  # The cores are idle meanwhile.
            time.sleep(max(0, reconnect_at - time.monotonic()))
            step = self._saved_step()
            self._c.reconnect()
            self._train_to(step + 1)
        self._finish_torchrun(ranks)
        self.log_after_cut = self.log

    def _kill(self):
        with self._timed("kill"):
            self._b.crash()
            self.shrank_at = self._wait_for_restart("2 of 3")
        self._train_to(self.shrank_at + PASS_STEPS)

    def _join(self):
        with self._timed("join"):
            cluster.join(self._head, self._network.add("d"))
            self.grew_at = self._wait_for_restart("3 of 3", times=2)
        self._train_to(self.grew_at + PASS_STEPS)

    def _stop(self):
        (driver,) = (process for process in self._head.processes() if process.name() == "ingest")
        driver.terminate()
        self._job.wait(_PATIENCE_S)
        weights = self.run_dir / f"checkpoints/step-{self._saved_step():08d}/weights.pt"
        self.history = by_step(torch.load(weights)["model"]["_extra_state"])
        self.metrics = metrics(self.run_dir)

    def _copy_job(self, host, folder):
        shutil.copytree(Path(__file__).parent / "job", host.disk / folder)
        (host.disk / folder / "run.yaml").write_text(json.dumps(self._config))

    def _start_torchrun(self, *hosts):
        """Starts a rank on each host, with a Ray, a home and a cache apart from the job's."""
        variables = {"RAY_ADDRESS": "local", "GLOO_SOCKET_IFNAME": "eth0"}
        variables["HOME"] = str(self._network.folder / "own")
        line = ["env", "--chdir=own", "torchrun", "--nnodes=2", f"--master-addr={hosts[0].address}"]
        ranks = {}
        for rank, host in enumerate(hosts):
            self._copy_job(host, "own")
            script = f"--node-rank={rank}", "own_loop.py"
            ranks[host] = host.start("torchrun.log", *line, *script, **variables)
        return ranks

    def _finish_torchrun(self, ranks):
        statuses = [process.wait(_PATIENCE_S) for process in ranks.values()]
        assert statuses == [0, 0], [(host.disk / "torchrun.log").read_text() for host in ranks]
        self.torchrun = json.loads((self._head.disk / "own/result.json").read_text())

    def _saved_step(self):
        states = self.run_dir.glob("checkpoints/*/state.json")
        return max((int(path.parent.name.removeprefix("step-")) for path in states), default=0)

    def _train_to(self, step):
        self._wait_until(lambda: self._saved_step() >= step)

    def _wait_for_restart(self, trainers, times=1):
        """Waits until so many trainers have trained, and returns the step that they began after."""
        self._wait_until(lambda: self.log.count(f"Starting {trainers} trainers") >= times)
        self._train_to((step := self._saved_step()) + 1)
        return step

    def _wait_until(self, condition):
        wait_until(lambda: condition() or self._job.poll() is not None, _PATIENCE_S)
        assert self._job.poll() is None

    @contextmanager
    def _timed(self, stage):
        started = time.monotonic()
        yield
        self.seconds[stage] = round(time.monotonic() - started)


def by_step(history):
    return [history[at : at + GLOBAL_BATCH] for at in range(0, len(history), GLOBAL_BATCH)]
