"""A cluster of several nodes on this machine, each started by `ray start` as users do."""

import os
import secrets
import subprocess
import sys

import psutil

from tests.servers import free_port, wait_for_port
from tests.support import kill_all, wait_until

RAY = [sys.executable, "-m", "ray.scripts.scripts"]


class Nodes:
    """A head without CPUs, and the nodes that a test adds.

    Each node has its name as the label `name`, and as NODE_NAME in its processes' environment.
    """

    def __init__(self, folder, variables):
        self._folder, self._processes = folder, {}
        self._port, self._dashboard_port, self._agent_port = free_port(), free_port(), free_port()
        self.dashboard = f"http://127.0.0.1:{self._dashboard_port}"
        # A driver with this environment joins the cluster.
        self.environment = os.environ | variables
        self.environment |= {
            "RAY_ADDRESS": f"127.0.0.1:{self._port}",
            "RAY_TMPDIR": str(folder),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }

    def start_head(self):
        self._start(
            "head",
            "--head",
            "--num-cpus=0",
            f"--port={self._port}",
            f"--dashboard-port={self._dashboard_port}",
            f"--dashboard-agent-listen-port={self._agent_port}",
            f"--ray-client-server-port={free_port()}",
        )
        wait_for_port(self._dashboard_port)

    def add(self, name, cpus, gpus=0, accelerator=None):
        self._start(
            name,
            f"--address={self.environment['RAY_ADDRESS']}",
            f"--num-cpus={cpus}",
            f"--num-gpus={gpus}",
            "--dashboard-agent-listen-port=0",
            labels=[f"ray.io/accelerator-type={accelerator}"] if accelerator else [],
        )

    def kill(self, name):
        """Kills all of a node's processes at once, as when its machine is lost."""
        process = self._processes.pop(name)
        kill_all([process, *process.children(recursive=True)])
        process.wait()

    def kill_all_except(self, *names):
        for name in reversed([name for name in self._processes if name not in names]):
            self.kill(name)

    def _start(self, name, *options, labels=()):
        line = [*RAY, "start", "--block", "--node-ip-address=127.0.0.1", *options]
        line += [f"--object-store-memory={512 << 20}", "--min-worker-port=0", "--max-worker-port=0"]
        line += [f"--labels={','.join([f'name={name}', *labels])}"]
        variables = self.environment | {"NODE_NAME": name, "PYTHONUNBUFFERED": "1"}
        with (log := self._folder / f"{name}.log").open("w") as output:
            process = psutil.Popen(
                line, env=variables, stdout=output, stderr=subprocess.STDOUT, start_new_session=True
            )
        self._processes[name] = process
        wait_until(lambda: "Ray runtime started" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
