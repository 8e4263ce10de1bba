"""A cluster of several nodes on this machine's loopback, with a token."""

import multiprocessing
import os
import secrets
from concurrent.futures import ProcessPoolExecutor

from ray.cluster_utils import Cluster

from tests.servers import free_port, wait_for_port

_cluster, _nodes = None, {}  # These are set in the process that owns the nodes.


class Nodes:
    """A head without CPUs, and the nodes that a test adds.

    Each node has its name as the label `name`, and as NODE_NAME in its processes' environment.
    A separate process owns them, since Ray allows a process one token and `cluster` has another.
    """

    def __init__(self, variables):
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self.environment = os.environ | token | variables  # For drivers, which then join.
        self._owner = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def __enter__(self):
        port = free_port()
        address = self._owner.submit(_start_head, self.environment, port).result()
        self.environment["RAY_ADDRESS"], self.dashboard = address, f"http://127.0.0.1:{port}"
        wait_for_port(port)
        return self

    def __exit__(self, *_):
        with self._owner:
            self._owner.submit(_shut_down).result()

    def add(self, name, cpus, gpus=0, accelerator=None):
        labels = {"ray.io/accelerator-type": accelerator} if accelerator else {}
        self._owner.submit(_add, name, labels, num_cpus=cpus, num_gpus=gpus).result()

    def kill(self, *names):
        """Kills those of the nodes that are running, with no graceful shutdown."""
        self._owner.submit(_kill, names).result()


def _start_head(variables, port):
    global _cluster
    os.environ.update(variables)
    _cluster = Cluster()
    dashboard = {"include_dashboard": True, "dashboard_host": "127.0.0.1", "dashboard_port": port}
    _add("head", {}, num_cpus=0, dashboard_agent_listen_port=free_port(), **dashboard)
    return _cluster.address


def _add(name, labels, **options):
    os.environ["NODE_NAME"] = name
    if name != "head":  # Each node unpacks a job's working folder anew, deleting what is there.
        options["runtime_env_dir_name"] = f"runtime_resources_{name}"
    defaults = {"object_store_memory": 512 << 20, "dashboard_agent_listen_port": 0}
    _nodes[name] = _cluster.add_node(labels=labels | {"name": name}, **defaults | options)


def _kill(names):
    for name in _nodes.keys() & names:
        _cluster.remove_node(_nodes.pop(name), allow_graceful=False)


def _shut_down():
    _cluster.shutdown()
