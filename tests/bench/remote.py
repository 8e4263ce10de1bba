"""The first workload from a folder, and from an S3 server that answers each request 50 ms late."""

import json
import statistics
import sys
import tempfile
from pathlib import Path

import psutil

from tests.bench import workloads
from tests.bench.compare import run
from tests.servers import Proxy, S3Server


def cpu_s():
    """Of the server and the proxy, which share the loader's cores."""
    me = psutil.Process()
    return sum(
        sum(p.cpu_times()[:2]) for p in [me, *(c for c in me.children() if c.name() == "rclone")]
    )


def compare(runs=3, seconds=6):
    root, rates, servers = workloads.build("av1"), {"local": [], "s3": []}, []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "bench").mkdir()
        Path(folder, "bench/av1").symlink_to(root)
        with S3Server(folder) as server, Proxy(server.port, 0.05) as proxy:
            options = json.dumps(server.options(proxy.port))
            remote = [
                "mixture.datasets.0.path=s3://bench/av1",
                f"mixture.storage_options={options}",
            ]
            for _ in range(runs):
                rates["local"].append(
                    run(sys.executable, "ours", root, 3, seconds)["samples_per_s"]
                )
                before, requests = cpu_s(), proxy.requests
                rates["s3"].append(
                    run(sys.executable, "ours", root, 3, seconds, *remote)["samples_per_s"]
                )
                servers.append(1000 * (cpu_s() - before) / (proxy.requests - requests))
    return rates | {
        "ratio": statistics.median(rates["s3"]) / statistics.median(rates["local"]),
        "server_cpu_ms_per_request": statistics.median(servers),
        "bytes_per_request": proxy.bytes / proxy.requests,
    }


if __name__ == "__main__":
    print(json.dumps(compare(*map(int, sys.argv[1:])), indent=1))
