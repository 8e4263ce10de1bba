"""A shell process that waits for the trainer's process to exit, and then kills its Ray.

It leads the process group of a Ray that we start. So a signal to the trainer's group does not reach
Ray, and nothing of Ray remains however the trainer ends. Without it, Ray's agents would go on
waiting for their dead GCS.
"""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from ingest.graph.cluster.spawn import popen_in_group

# The last `read` returns when the trainer's process exits, which closes the pipe.
_SCRIPT = """trap '' HUP INT TERM PIPE TTOU
echo
read -r logs; read -r message; read -r _
grep -qs 'connection to the plasma store is failed' "$logs"/python-core-driver-*_"$1".log &&
printf '%s\\n' "$message" >&2
kill -s KILL 0"""


class CleanupProcess:
    """Starts the shell process. `group` is the id of the process group that it will kill."""

    def __init__(self) -> None:
        self._process = popen_in_group(
            ["/bin/sh", "-c", _SCRIPT, "ingest-cleanup", str(os.getpid())],
            group=0,  # Not a new session, since only a group of the same session can be joined.
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._process.stdout is not None
        self._process.stdout.readline()  # The group exists once the script has begun.
        self.group, self._parent = self._process.pid, os.getpid()

    def explain_silent_exit(self, logs: Path, message: str) -> None:
        """Makes the shell print `message` if Ray's core kills this process over a lost object
        store.

        The core does that silently if a call to the store is in progress when the raylet dies. The
        shell detects it by a line in the driver's log, in the folder `logs`.
        """
        assert self._process.stdin is not None
        self._process.stdin.write(os.fsencode(f"{logs}\n{message}\n"))

    def kill(self) -> None:
        """Kills the process group now. In a forked child of the trainer it does nothing."""
        if os.getpid() == self._parent and self._process.returncode is None:
            with self._process, suppress(ProcessLookupError):
                os.killpg(self.group, signal.SIGKILL)
