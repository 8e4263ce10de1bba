"""One Ray for all the ranks of a node, which lasts as long as any of them does.

It runs in a process of its own, the keeper, so that no rank depends on another's staying alive.
They find each other through three locked files in a private folder, which the keeper removes when
it leaves. The system drops a lock when its holder dies.

    door      Held by whoever is joining, and by the keeper while it decides to leave.
    ranks     Held, shared, by every rank. When the keeper can take it, they are all gone.
    address   Held by the keeper. It has its Ray's address and token.
"""

import errno
import fcntl
import hashlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import psutil

from ingest.errors import SetupError
from ingest.graph.cluster.allowance import cores_of

# The variables that are alike for the ranks of one run, and tell it from other runs.
_RUN = ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT", "SLURM_JOB_ID", "SLURM_STEP_ID")
_held: list[IO[str]] = []
_LEAVING_S = 20.0


def join(after_loss: bool = False) -> tuple[str, str]:
    """Returns the address and the token of this run's Ray on this node, which it may start.

    `after_loss` says that the last one has died. Its keeper may not have noticed that yet.
    """
    folder = _folder()
    try:
        deadline = time.monotonic() + (_LEAVING_S if _held else 0)
        while after_loss and time.monotonic() < deadline and _is_at(_held[-1], folder / "ranks"):
            with at_door(folder):
                after_loss = _has_keeper(folder)
            time.sleep(0.1)
        _remove_abandoned(folder)
        with at_door(folder):
            _held.append(open_lock(folder / "ranks"))
            fcntl.flock(_held[-1], fcntl.LOCK_SH)
            if not _has_keeper(folder) and (failure := _start_keeper(folder)):
                _held.pop().close()
                discard(folder)
                raise SetupError(failure)
            address, token = (folder / "address").read_text().split()
            return address, token
    except OSError as error:
        if error.errno in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):  # No rank can use it.
            shutil.rmtree(folder, ignore_errors=True)
        raise SetupError(
            f"The ranks of this node cannot share a Ray through {folder}: "
            f"{error.strerror or error}. Set TMPDIR to a local folder in which files can be locked."
        ) from None


@contextmanager
def at_door(folder: Path, wait: bool = True) -> Iterator[None]:
    """Has sole use of the folder, which is made anew if a keeper has just discarded it."""
    while True:
        folder.mkdir(mode=0o700, exist_ok=True)
        try:
            status = folder.lstat()
            if status.st_uid != os.geteuid() or status.st_mode & 0o077:
                raise SetupError(f"{folder} is not yours alone. Set TMPDIR to your own folder.")
            door = open_lock(folder / "door")
        except FileNotFoundError:
            continue
        try:
            fcntl.flock(door, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            if _is_at(door, folder / "door"):
                yield
                return
        finally:
            door.close()  # First, since NFS keeps a folder in which a file is open.
            shutil.rmtree(_discarded(folder), ignore_errors=True)


def open_lock(path: Path) -> IO[str]:
    """Opens a file for reading and writing. NFS needs both, to lock it shared and exclusively."""
    return path.open("a+")


def is_unlocked(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    fcntl.flock(file, fcntl.LOCK_UN)
    return True


def discard(folder: Path) -> None:
    """For the holder of the door: moves the folder aside, to be deleted when the door closes."""
    folder.rename(_discarded(folder))


def _discarded(folder: Path) -> Path:
    return folder.with_suffix(f".{os.getpid()}")


def _has_keeper(folder: Path) -> bool:
    with suppress(FileNotFoundError), open(folder / "address", "r+") as address:
        return not is_unlocked(address)
    return False


def _remove_abandoned(own: Path) -> None:
    """Removes this user's folders on this node whose keepers were killed, as SLURM does."""
    for folder in own.parent.glob(f"{own.name.rpartition('-')[0]}-*"):
        if folder != own and not folder.suffix:
            with suppress(OSError, SetupError), at_door(folder, wait=False):
                if not _has_keeper(folder):
                    discard(folder)


def _is_at(file: IO[str], path: Path) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    return False


def _folder() -> Path:
    """Names the folder after the host too, since several nodes may share a temporary folder."""
    run = [os.environ.get(name, "") for name in _RUN]
    facts = [sys.executable, os.environ.get("RAY_TMPDIR"), run if any(run) else os.getppid()]
    digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
    host = hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]
    return Path(tempfile.gettempdir(), f"ingest-ray-{os.getuid()}-{host}-{digest}")


def _start_keeper(folder: Path) -> str | None:
    """Returns why the keeper failed, if it did. It prints that as one line, or an empty line."""
    cores = {*cores_of(psutil.Process()), *cores_of(psutil.Process().parent())}
    # Not with -m, which would let files in the working directory stand in for libraries.
    program = "import sys; del sys.path[0]; from ingest.graph.cluster.keeper import main; main()"
    line = [sys.executable, "-c", program, str(folder), *map(str, cores)]
    package_folder = str(Path(__file__).parents[3])
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), package_folder]))
    with tempfile.TemporaryFile("a+", errors="replace") as log:
        keeper = subprocess.Popen(
            line,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            env=os.environ | {"PYTHONPATH": paths},
            text=True,
            start_new_session=True,  # A launcher signals a rank's whole process group.
        )
        assert keeper.stdout is not None
        with keeper.stdout:
            answer = keeper.stdout.readline()
        if answer == "\n":
            return None
        log.seek(0)
        return answer.strip() or f"Cannot start Ray. Its process says:\n{log.read()[-2000:]}"
