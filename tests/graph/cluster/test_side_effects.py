"""What a loader may do to the trainer's process and to its node."""

import fcntl
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress

import psutil
import pytest
from filelock import FileLock

import ingest
from ingest.graph.cluster import head_process, shared_ray, start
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
    healthy, _, afterwards = result.stderr.partition("Resuming without ray::Coordinator")
    assert not healthy and "log level" not in result.stderr and result.stdout.count("\n") == 1
    assert "raylet on this node has died" in afterwards and "Traceback" not in afterwards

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
    return tmp_path


@pytest.fixture
def heads(nfs, monkeypatch):
    """Replaces head processes by their locks, which are listed here. No Ray is started."""
    locks = []

    def start_head_process(folder):
        folder.mkdir()
        locks.append(FileLock(folder / "head.lock", thread_local=False))
        locks[-1].acquire()
        (folder / "address").write_text(f"{socket.gethostname()} token-{len(locks)}")

    monkeypatch.setattr(shared_ray, "_start_head_process", start_head_process)
    monkeypatch.setattr(shared_ray, "_last_joined", None)
    return locks


def run_folders(temporary):
    return {path for path in temporary.glob("ingest-ray-*/*") if path.name != "join.lock"}


def test_nodes_that_share_a_temporary_folder_have_a_ray_each(nfs, heads, monkeypatch):
    for number, host in enumerate("ab", 1):
        monkeypatch.setattr(socket, "gethostname", lambda host=host: host)
        assert shared_ray.join() == shared_ray.join() == (host, f"token-{number}")
    assert [folder.stat().st_mode & 0o777 for folder in nfs.glob("ingest-ray-*")] == [0o700] * 2
    earlier = run_folders(nfs)
    for lock in heads:  # Both head processes are killed.
        lock.release()
    monkeypatch.setenv("SLURM_JOB_ID", "a later job")  # It deletes what its own node has left.
    shared_ray.join()
    assert len(now := run_folders(nfs)) == 2 and len(now & earlier) == 1
    monkeypatch.setenv("SLURM_JOB_ID", "a job beside it")
    assert shared_ray.join() == ("b", "token-4") and run_folders(nfs) > now


def test_after_a_failure_a_rank_waits_for_the_old_head_process_to_exit(heads):
    assert shared_ray.join()[1] == "token-1"
    threading.Timer(0.15, heads[0].release).start()
    assert shared_ray.join(after_failure=True)[1] == "token-2"


def test_the_head_process_tracks_each_rank_until_it_exits(tmp_path):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        (tmp_path / f"rank-{other.pid}").touch()
        ranks = head_process._running_ranks(tmp_path, [])
        (tmp_path / f"rank-{os.getpid()}").touch()
        ranks = head_process._running_ranks(tmp_path, ranks)
        assert [rank.pid for rank in ranks] == [other.pid, os.getpid()]
        other.kill()  # It stays a zombie, as under a launcher that has not waited for it yet.
        wait_until(lambda: head_process._running_ranks(tmp_path, ranks) == ranks[1:], 10)


def test_a_ray_that_cannot_be_shared_is_explained_and_leaves_no_run_folder(nfs, monkeypatch):
    def refuse(*_):
        raise OSError(37, "No locks available")

    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    with pytest.raises(ingest.SetupError, match="Cannot start Ray"):
        shared_ray.join()
    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.raises(ingest.SetupError, match=r"No locks available.*TMPDIR"):
        shared_ray.join()
    assert not run_folders(nfs)
    next(nfs.glob("ingest-ray-*")).chmod(0o755)
    with pytest.raises(ingest.SetupError, match="is not yours alone"):
        shared_ray.join()


def test_a_silent_exit_of_rays_core_is_explained(tmp_path):
    script = """import os, sys
from ingest.graph.cluster.cleanup_process import CleanupProcess
(cleanup := CleanupProcess()).explain_silent_exit(sys.argv[1], "The raylet has died.")
with open(f"{sys.argv[1]}/python-core-driver-01ff_{os.getpid()}.log", "w") as log:
    log.write(sys.argv[2])
os._exit(1)"""
    last_line = "The connection to the plasma store is failed. Terminate the process."
    for logged, printed in [(last_line, "The raylet has died.\n"), ("", "")]:
        line = [sys.executable, "-c", script, tmp_path, logged]
        assert subprocess.run(line, capture_output=True, text=True).stderr == printed
