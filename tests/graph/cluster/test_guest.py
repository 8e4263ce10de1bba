"""What a loader may do to the trainer's process and to its node."""

import fcntl
import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress

import psutil
import pytest

import ingest
from ingest.graph.cluster import node_ray, start
from tests.support import NUMBERS, command, config_for, saved, wait_until


@pytest.mark.ray
@pytest.mark.timeout(900)
def test_a_script_keeps_its_signals_and_outlives_its_private_ray(marked, tmp_path):
    config = saved(config_for(marked, NUMBERS, decode_workers=1, block_size=64), tmp_path)
    alone = os.environ | {"HOME": os.devnull}
    del alone["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]
    alone |= {"RAY_ADDRESS": "local", "RAY_AUTH_MODE": "disabled"}
    result = command(
        "tests.graph.cluster.preempted_trainer", config, env=alone, start_new_session=True
    )
    assert result.returncode == -signal.SIGKILL, result.stderr
    healthy, _, after_the_gate = result.stderr.partition("Resuming without ray::Gate")
    assert "log level" not in result.stderr and "max_restarts" not in healthy
    assert "raylet on this node has died" in after_the_gate and "Traceback" not in after_the_gate

    def is_running(pid):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE

    family = result.stdout.splitlines()[-1].split()
    assert len(family) > 5
    wait_until(lambda: not any(map(is_running, family)), 30)


def test_only_the_users_own_ray_start_is_joined(tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS")
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    (file := tmp_path / "ray/ray_current_cluster").parent.mkdir()
    file.write_text("127.0.0.1:6379")
    file.chmod(0o644)
    assert start.cluster_to_join() == "127.0.0.1:6379"
    file.chmod(0o666)
    assert start.cluster_to_join() is None
    file.chmod(0o644)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert start.cluster_to_join() is None


@pytest.fixture
def nfs(tmp_path, monkeypatch):
    """A temporary folder with the locking rules of NFS."""

    def flock(file, operation, real=fcntl.flock):
        mode = fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE
        if operation & {os.O_RDONLY: fcntl.LOCK_EX, os.O_WRONLY: fcntl.LOCK_SH}.get(mode, 0):
            raise OSError(9, "Bad file descriptor")
        real(file, operation)

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(node_ray, "_held", [])
    return tmp_path


def test_nodes_that_share_a_temporary_folder_have_a_ray_each(nfs, monkeypatch):
    def start_keeper(folder):
        (folder / "address").write_text(f"{socket.gethostname()} token")

    monkeypatch.setattr(node_ray, "_start_keeper", start_keeper)
    for host in ("a", "b"):
        monkeypatch.setattr(socket, "gethostname", lambda host=host: host)
        assert node_ray.join() == (host, "token")
    assert [folder.stat().st_mode & 0o777 for folder in nfs.glob("ingest-ray-*")] == [0o700] * 2
    earlier = set(nfs.glob("ingest-ray-*"))
    monkeypatch.setenv("SLURM_JOB_ID", "a later job")  # It clears away what killed keepers left.
    node_ray.join()
    assert len(now := set(nfs.glob("ingest-ray-*"))) == 2 and len(now & earlier) == 1


def test_a_ray_that_cannot_be_shared_is_explained_and_leaves_no_folder(nfs, monkeypatch):
    def refuse(*_):
        raise OSError(37, "No locks available")

    monkeypatch.setattr(node_ray, "_start_keeper", lambda _: "Cannot start Ray")
    with pytest.raises(ingest.SetupError, match="Cannot start Ray"):
        node_ray.join()
    assert not list(nfs.glob("ingest-ray-*"))
    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.raises(ingest.SetupError, match=r"No locks available.*TMPDIR"):
        node_ray.join()
    assert not list(nfs.glob("ingest-ray-*"))


def test_a_silent_exit_of_rays_core_is_explained(tmp_path):
    script = """import os, sys
from ingest.graph.cluster.reaper import Reaper
(reaper := Reaper()).report_lost_store(sys.argv[1], "The raylet has died.")
with open(f"{sys.argv[1]}/python-core-driver-01ff_{os.getpid()}.log", "w") as log:
    log.write(sys.argv[2])
os._exit(1)"""
    last_line = "The connection to the plasma store is failed. Terminate the process."
    for logged, printed in [(last_line, "The raylet has died.\n"), ("", "")]:
        line = [sys.executable, "-c", script, tmp_path, logged]
        assert subprocess.run(line, capture_output=True, text=True).stderr == printed
