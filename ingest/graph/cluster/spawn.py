"""Starts processes from one thread without disturbing the trainer in another.

`Popen(preexec_fn=...)`, which Ray uses, forks the whole trainer. That runs each library's fork
handlers, and OpenBLAS's can hang a thread that is in a matrix product. Without that argument Popen
uses vfork, so a small Python program prepares the process instead, and then becomes the command.
"""

import os
import signal
import subprocess
import sys
import threading
from typing import Any

_PREPARE = """import sys
del sys.path[0]
import os, signal
group, parent = map(int, sys.argv[1:3])
os.setpgid(0, group)
if group and sys.platform == "linux":
    import ctypes
    ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG
    if os.getppid() != parent:
        sys.exit(1)
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
os.execvp(sys.argv[3], sys.argv[3:])"""

# Popen waits for the end of a pipe. A DataLoader's worker, if forked meanwhile, would keep it open.
_no_fork = threading.RLock()
os.register_at_fork(
    before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_no_fork.release
)


def popen(command: list[str], **options: Any) -> "subprocess.Popen[Any]":
    """Calls `subprocess.Popen`, and makes a fork in another thread wait for that."""
    with _no_fork:
        return subprocess.Popen(command, **options)


def popen_in_group(command: list[str], group: int, **options: Any) -> "subprocess.Popen[Any]":
    """Starts a process that blocks SIGINT, and that joins the process group `group` shortly after.

    Linux kills it when the calling thread ends. With a `group` of 0 it lives on, and leads a new
    group instead.
    """
    prepare = [sys.executable, "-S", "-c", _PREPARE, str(group), str(os.getpid())]
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})  # The child inherits it.
    try:
        return popen([*prepare, *command], **options)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
