"""Hosts in Linux namespaces, on a bridge that has no route to anywhere else.

The bridge is in a network namespace of its own, so the machine's network is never touched. Each
namespace lasts as long as a pipe from this process, and takes all of its processes with it.
"""

import ipaddress
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support import kill_all

_SUBNET = ipaddress.ip_network("192.0.2.0/24")  # Reserved for examples, so it is nobody's.
_AS_ROOT = os.geteuid() == 0
# The first process of a namespace: it runs a script, and then waits for the end of its input.
_INIT = "set -e; {script}; echo ready; read -r _"
# A host's folder is mounted over that of all hosts. So they all use the same paths, as real hosts
# do, and none sees another's files. Its name resolves to 127.0.1.1, as on Debian and Ubuntu.
_BOOT = """hostname "$1"
printf '127.0.0.1 localhost\\n127.0.1.1 %s\\n' "$1" > "$2/$1/hosts"
mount --bind "$2/$1/hosts" /etc/hosts
mount --bind "$2/$1" "$2"
mount -t tmpfs shm /dev/shm
ip link set lo up"""
_INHERITED = "PYTHONPATH", "LANG", "LD_LIBRARY_PATH", "AWS_REQUEST_CHECKSUM_CALCULATION"


class _Namespaces:
    """Some new namespaces, and the process that keeps them."""

    def __init__(self, kinds, script, *arguments, within=()):
        line = [*within, "unshare", *kinds, "sh", "-c", _INIT.format(script=script), "init"]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        self._process = subprocess.Popen([*line, *map(str, arguments)], text=True, **pipes)
        if self._process.stdout.readline() != "ready\n":
            raise OSError(self._process.communicate()[1].strip())
        self.pid = self._process.pid

    def enter(self, *kinds):
        """Returns the start of a command that runs in these namespaces."""
        user = () if _AS_ROOT else ("--user", "--preserve-credentials")
        return ["nsenter", f"--target={self.pid}", *user, "--net", *kinds]

    def ip(self, *commands):
        line = [*self.enter(), "ip", "-batch", "-"]
        result = subprocess.run(line, input="\n".join(commands), text=True, capture_output=True)
        if result.returncode:
            raise OSError(result.stderr.strip())

    def close(self):
        self._process.stdin.close()
        self._process.wait()


class Network:
    """The bridge, and the hosts that a test adds. It skips the test if they cannot be made."""

    def __init__(self, variables):
        self._variables, self.hosts = variables, {}

    def __enter__(self):
        for tool in ("unshare", "nsenter", "ip", "mount", "hostname"):
            if not shutil.which(tool):
                pytest.skip(f"Hosts need Linux namespaces, and `{tool}` is not installed")
        # Ray's sockets need a short path.
        self.folder, self._switch = Path(tempfile.mkdtemp(prefix="h", dir="/tmp")), None
        try:
            user = () if _AS_ROOT else ("--map-root-user",)
            self._switch = _Namespaces([*user, "--net"], "true")
            self._switch.ip("link add name bridge0 up type bridge")
            self.add("trial").power_off()
        except OSError as error:
            self.__exit__()
            pytest.skip(f"Hosts need Linux namespaces, which cannot be made here: {error}")
        return self

    def __exit__(self, *_):
        for host in self.hosts.values():
            host.power_off()
        if self._switch:
            self._switch.close()
        shutil.rmtree(self.folder)

    def add(self, name):
        address = str(_SUBNET[len(self.hosts) + 1])
        host = self.hosts[name] = Host(name, address, self._switch, self.folder, self._variables)
        host.plug_in()
        return host


class Host:
    """A machine with its own name, address, processes, home, temporary folder and /dev/shm.

    Attributes:
        disk: Its files, as the test sees them. Its commands run in that folder.
    """

    def __init__(self, name, address, switch, root, variables):
        self.name, self.address, self.disk = name, address, root / name
        self._switch, self._root, self._started = switch, root, []
        (self.disk / "home").mkdir(parents=True)
        kinds = ["--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
        self._own = _Namespaces(kinds, _BOOT, name, root, within=switch.enter())
        self._environment = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        self._environment |= variables | {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "HOME": str(root / "home"),
            "TMPDIR": str(root),
        }

    def plug_in(self):
        pair = f"type veth peer name eth0 netns {self._own.pid}"
        self._switch.ip(f"link add name to-{self.name} up master bridge0 {pair}")
        self._own.ip(f"address add {self.address}/{_SUBNET.prefixlen} dev eth0", "link set eth0 up")

    def cut_off(self):
        """Drops all packets to and from this host. Nobody is told, and its own link stays up."""
        self._switch.ip(f"link set dev to-{self.name} nomaster")

    def reconnect(self):
        self._switch.ip(f"link set dev to-{self.name} master bridge0")

    def crash(self):
        """Kills all its processes. Its address then refuses connections, as after a reboot."""
        kill_all(self.processes())

    def power_off(self):
        """Ends the host, without closing its connections to the others."""
        unplug = [*self._switch.enter(), "ip", "link", "delete", "dev", f"to-{self.name}"]
        subprocess.run(unplug, capture_output=True)  # It may not be plugged in.
        self._own.close()
        for process in self._started:
            process.wait()

    def start(self, log, *command, **variables):
        """Starts a command, with its output in the file `log` of `disk`, and returns its Popen."""
        pids = f"--pid=/proc/{self._own.pid}/ns/pid_for_children"
        line = [*self._own.enter("--mount", "--uts", pids), "env", f"--chdir={self._root}"]
        with (self.disk / log).open("w") as output:
            process = subprocess.Popen(
                [*line, *map(str, command)],
                env=self._environment | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        self._started.append(process)
        return process

    def run(self, *command, **variables):
        """Runs a command that must succeed, and returns its output."""
        log = f"{len(self._started)}.log"
        status = self.start(log, *command, **variables).wait(360)
        output = (self.disk / log).read_text()
        assert status == 0, output
        return output

    def processes(self):
        """Returns the processes of its commands, with their daemons."""
        (init,) = psutil.Process(self._own.pid).children()
        orphans = init.children(recursive=True)
        running = [psutil.Process(each.pid) for each in self._started if each.poll() is None]
        return orphans + [child for each in running for child in each.children(recursive=True)]

    def is_listening(self, port):
        rows = map(str.split, Path(f"/proc/{self._own.pid}/net/tcp").read_text().splitlines())
        return any(row[1].endswith(f":{port:04X}") and row[3] == "0A" for row in rows)

    def bytes_sent(self):
        """Returns how many bytes have left by its network interface, with all headers."""
        lines = Path(f"/proc/{self._own.pid}/net/dev").read_text().splitlines()
        return next(int(line.split(":")[1].split()[8]) for line in lines if "eth0:" in line)
