"""Lets all the ranks of a run on one node share one Ray, which lasts as long as any of them does.

That Ray runs in a separate *head process* (head_process.py), so that no rank depends on another
staying alive. The ranks find it through a private folder. The OS releases a lock if its owner dies.

    $TMPDIR/ingest-ray-USER-HOST/
        join.lock       Held by whoever reads or changes anything below. It is never deleted.
        RUN/            Deleted by the head process when it exits.
            head.lock   Held by the head process for as long as it runs.
            address     Ray's address and auth token.
            rank-PID    Left by each rank that joins, so that the head process waits for its exit.
"""

import hashlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from ingest.errors import SetupError
from ingest.graph.cluster.spawn import popen
from ingest.node_limits import cpu_affinity
from ingest.storage.once_per_node import run_identity

_JOIN_TIMEOUT_S = 600.0  # Where locking fails, filelock 3.18 would otherwise wait for ever.
_HEAD_EXIT_TIMEOUT_S = 20.0
_last_joined: str | None = None  # The address file of the Ray that this process joined last.


def join(after_failure: bool = False) -> tuple[str, str]:
    """Returns the address and auth token of this run's Ray on this node, and starts it if needed.

    Args:
        after_failure: Whether the Ray that this process joined last has died. Its head process may
            not have noticed yet, and is then given time to exit.

    Raises:
        SetupError: Ray cannot start, or the temporary folder is unusable.
    """
    global _last_joined
    folder = _run_folder()
    deadline = time.monotonic() + (_HEAD_EXIT_TIMEOUT_S if after_failure else 0)
    try:
        while True:
            with join_lock(folder).acquire(_JOIN_TIMEOUT_S):
                _delete_stale_runs(folder.parent)
                if not folder.exists():
                    _start_head_process(folder)
                contents = (folder / "address").read_text()
                if contents != _last_joined or time.monotonic() >= deadline:
                    (folder / f"rank-{os.getpid()}").touch()
                    break
            time.sleep(0.1)
    except (OSError, NotImplementedError) as error:  # The second is from openpi's filelock 3.18.
        reason = getattr(error, "strerror", None) or error
        raise SetupError(
            f"The ranks of this node cannot share a Ray through {folder}: "
            f"{reason}. Set TMPDIR to a local folder in which files can be locked."
        ) from None
    _last_joined = contents
    address, auth_token = contents.split()
    return address, auth_token


def join_lock(run_folder: Path) -> FileLock:
    """Returns the lock that guards `run_folder`. Raises unless its parent is this user's alone."""
    root = run_folder.parent
    root.mkdir(mode=0o700, exist_ok=True)
    status = root.lstat()
    if status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise SetupError(f"{root} is not yours alone. Set TMPDIR to your own folder.")
    return FileLock(root / "join.lock")


def _run_folder() -> Path:
    """Returns this run's folder. Its path includes the host, since nodes may share a TMPDIR."""
    identity = [sys.executable, os.environ.get("RAY_TMPDIR"), run_identity()]
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    host = hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]
    return Path(tempfile.gettempdir(), f"ingest-ray-{os.getuid()}-{host}", digest)


def _delete_stale_runs(root: Path) -> None:
    """Deletes the folders of runs whose head process was killed, as SLURM does at a job's end."""
    for folder in filter(Path.is_dir, root.iterdir()):
        try:
            with FileLock(folder / "head.lock", timeout=0):
                pass
        except Timeout:  # Its head process is alive.
            continue
        shutil.rmtree(folder, ignore_errors=True)


def _start_head_process(folder: Path) -> None:
    """Starts the head process, and blocks until its Ray is up. Raises `SetupError` if that fails.

    The process answers with one line on its stdout: an empty one, or the error.
    """
    folder.mkdir()
    cores = {*cpu_affinity(psutil.Process()), *cpu_affinity(psutil.Process().parent())}
    # With `python -m`, files in the working directory could shadow libraries.
    program = "import sys; del sys.path[0]; import ingest.graph.cluster.head_process as h; h.main()"
    package_folder = str(Path(__file__).parents[3])
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), package_folder]))
    with tempfile.TemporaryFile("a+", errors="replace") as log:
        head = popen(
            [sys.executable, "-c", program, str(folder), *map(str, cores)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            env=os.environ | {"PYTHONPATH": paths},
            text=True,
            start_new_session=True,  # A launcher signals a rank's whole process group.
        )
        assert head.stdout is not None
        with head.stdout:
            answer = head.stdout.readline()
        if answer != "\n":
            shutil.rmtree(folder, ignore_errors=True)
            log.seek(0)
            raise SetupError(
                answer.strip() or f"Cannot start Ray. Its process says:\n{log.read()[-2000:]}"
            )
