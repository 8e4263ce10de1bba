"""A shell process that outlives this one by a moment, to clean up after its Ray.

It leads the process group of a Ray that we start. A signal to the trainer's group thus misses Ray,
and however the trainer ends, nothing of Ray remains. Ray's agents would wait for their dead GCS.
"""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

# The last `read` returns when this process ends, which closes the pipe.
_SCRIPT = """trap '' HUP INT TERM PIPE TTOU
read -r logs; read -r message; read -r _
grep -qs 'connection to the plasma store is failed' "$logs"/python-core-driver-*_"$1".log &&
printf '%s\\n' "$message" >&2
kill -s KILL 0"""


class Reaper:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _SCRIPT, "ingest-reaper", str(os.getpid())],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            preexec_fn=os.setpgrp,  # Only a group of the same session can be joined.
        )
        self.group, self._parent = self._process.pid, os.getpid()

    def report_lost_store(self, logs: Path, message: str) -> None:
        """Has `message` printed if Ray's core ends this process over a lost object store.

        The core does so, silently, if a call to the store is under way when the raylet dies.
        """
        assert self._process.stdin is not None
        self._process.stdin.write(os.fsencode(f"{logs}\n{message}\n"))

    def kill(self) -> None:
        """Kills the group now. In a forked child of the trainer it does nothing."""
        if os.getpid() == self._parent and self._process.returncode is None:
            with self._process, suppress(ProcessLookupError):
                os.killpg(self.group, signal.SIGKILL)
