"""A Ray cluster and its object storage, on the hosts of a `Network`, set up as the manual says."""

import shutil

import pytest

from tests.support import wait_until

VARIABLES = {
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "AWS_EC2_METADATA_DISABLED": "true",
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
}
# As in the cluster files. With Ray's defaults, an outage of 30 s ends a node's Ray.
_OUTAGES = {"RAY_health_check_failure_threshold": "7", "RAY_grpc_keepalive_timeout_ms": "90000"}
_TOKEN, _S3_PORT = "home/.ray/auth_token", 9000


def serve_s3(host, bucket):
    """Serves `host.disk / "s3" / bucket`, and returns the `storage_options` for that."""
    if not shutil.which("rclone"):
        pytest.skip("rclone, which serves S3, is not installed")
    (host.disk / "s3" / bucket).mkdir(parents=True, exist_ok=True)
    address = f"{host.address}:{_S3_PORT}"
    line = ["rclone", "serve", "s3", "s3", "--addr", address, "--auth-key", "dummy,dummy"]
    host.start("s3.log", *line, "--etag-hash=", "--buffer-size=0", "--config=/dev/null")
    wait_until(lambda: host.is_listening(_S3_PORT))
    keys = {"access_key": "dummy", "secret_key": "dummy"}
    return {"endpoint_override": address, "scheme": "http", "region": "us-east-1", **keys}


def start_head(host):
    host.run("ray", "get-auth-token", "--generate")
    host.run(*_ray_start(host), "--head", "--disable-usage-stats", **_OUTAGES)


def join(head, *hosts):
    """Adds the hosts to the cluster, each with a copy of the head's token."""
    starting = {}
    for host in hosts:
        (host.disk / _TOKEN).parent.mkdir()
        shutil.copy(head.disk / _TOKEN, host.disk / _TOKEN)
        line = *_ray_start(host), f"--address={head.address}:6379"
        starting[host] = host.start("ray.log", *line, **_OUTAGES)
    for host, process in starting.items():
        assert process.wait(360) == 0, (host.disk / "ray.log").read_text()


def _ray_start(host):
    """A host has room for one trainer with two CPUs, and one decode worker."""
    resources = "--num-cpus=3", f"--object-store-memory={256 << 20}"
    # Ray finds a host's address by its default route, and these have none.
    return "ray", "start", f"--node-ip-address={host.address}", *resources
