"""A user's script that survives the death of each part of Ray.

It takes a config, and has to lead its process group.
"""

import faulthandler
import ipaddress
import itertools
import os
import random
import re
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import grpc
import psutil
import pytest

import ingest


def assert_private_ray(processes):
    """These processes and this one listen on loopback alone, and the GCS asks for a token."""
    import ray

    for process in [psutil.Process(), *processes]:
        with suppress(psutil.NoSuchProcess):
            for connection in process.net_connections():
                host = ipaddress.ip_address(connection.laddr.ip.removeprefix("::ffff:"))
                assert connection.status != "LISTEN" or host.is_loopback, (process, connection)
    with (
        grpc.insecure_channel(ray.get_runtime_context().gcs_address) as channel,
        pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"),
    ):
        channel.unary_unary("/ray.rpc.NodeInfoGcsService/GetClusterId")(b"", timeout=60)


def handlers():
    """As Python knows them, and as the kernel does, which also sees those of C++."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    caught = int(status["SigCgt"], 16) & (1 << 31) - 1  # The others are the thread library's.
    return [*map(signal.getsignal, range(1, 32)), caught, faulthandler.is_enabled()]


def family():
    return psutil.Process().children(recursive=True)


def kill(name):
    for process in family():
        with suppress(psutil.NoSuchProcess):
            if process.cmdline() and Path(process.cmdline()[0]).name.startswith(name):
                process.kill()


def main():
    config, signals, seen = ingest.load_config(sys.argv[1]), [], []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    before, loader = handlers(), ingest.loader(config, format="numpy")
    generator, excepthook, batches = random.getstate(), sys.excepthook, iter(loader)

    def train(steps):
        for batch in itertools.islice(batches, steps):
            seen.extend(batch["position"].tolist())

    def train_until_the_workers_take_over():
        while not loader.workers:
            train(1)
            time.sleep(0.01)

    train_until_the_workers_take_over()
    assert handlers() == before and os.environ["RAY_AUTH_MODE"] == "disabled"
    assert not {"RAY_AUTH_TOKEN", "RAY_BACKEND_LOG_LEVEL", "PYTHONBREAKPOINT"} & set(os.environ)
    assert random.getstate() == generator and sys.excepthook is excepthook
    unneeded = "dashboard.py|DashboardAgent|/monitor.py|StatsActor|AutoscalingCoordinator"
    for process in family():
        with suppress(psutil.NoSuchProcess):
            assert not re.search(unneeded, " ".join(process.cmdline()[:3]))
    assert_private_ray(family())
    assert os.getpgid(0) == os.getpid()
    os.killpg(os.getpid(), signal.SIGTERM)
    train(60)
    assert signals == [signal.SIGTERM]
    pids = set()
    for name, words in [
        ("ray::Coordinator", "was lost"),
        ("raylet", "raylet"),
        ("gcs_server", "GCS"),
    ]:
        time.sleep(2)  # A step, in which the loader fills its queue and comes to rest.
        pids |= {process.pid for process in family()}
        kill(name)
        time.sleep(1)
        with pytest.raises(ingest.LostWorkerError, match=words):
            train(10**6)
        state, loader = loader.state_dict(), ingest.loader(config, format="numpy")
        loader.load_state_dict(state)
        batches = iter(loader)
        print(f"Resuming without {name}", file=sys.stderr, flush=True)
        with ThreadPoolExecutor() as thread:  # Ray has to outlast the thread that started it.
            thread.submit(train_until_the_workers_take_over).result()
        train(20)
    assert handlers() == before and len(seen) == len(set(seen))
    assert_private_ray(family())
    print(*pids, *(process.pid for process in family()), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
