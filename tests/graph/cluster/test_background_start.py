"""Starting processes, and exiting, beside a trainer in another thread. No Ray is started."""

import os
import signal
import subprocess
import sys
import threading

import pytest

from ingest.graph.cluster.cleanup_process import CleanupProcess
from ingest.graph.cluster.spawn import popen_in_group

SCRIPT = """import atexit, collections, sys, threading
from ingest.graph.cluster import interpreter_exit
entered, woken = threading.Event(), threading.Event()
def start():
    with interpreter_exit.delayed(woken.set):
        entered.set()
        woken.wait()
        collections.namedtuple("Executes", "a_string")
        print("finished")
    with interpreter_exit.delayed():
        print("too late")
atexit.register(lambda: print("shut down", thread.join()))
(thread := threading.Thread(target=start, daemon=True)).start()
entered.wait()
"""


@pytest.mark.parametrize(
    ("end", "status", "tracebacks"),
    [("sys.exit(7)", 7, 0), ("1 / 0", 1, 1), ("raise KeyboardInterrupt", -signal.SIGINT, 1)],
)
def test_the_exit_waits_for_a_start_and_keeps_its_status(end, status, tracebacks):
    result = subprocess.run([sys.executable, "-c", SCRIPT + end], capture_output=True, text=True)
    assert result.stdout == "finished\nshut down None\n"
    assert (result.returncode, result.stderr.count("Traceback")) == (status, tracebacks)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has vfork and a death signal.")
def test_a_process_joins_its_group_without_a_fork_and_dies_with_its_thread():
    forks, started = [], []
    os.register_at_fork(before=lambda: forks.append(1))
    cleanup = CleanupProcess()

    def start():
        command = ["/bin/sh", "-c", "echo; exec sleep 60"]
        started.append(process := popen_in_group(command, cleanup.group, stdout=subprocess.PIPE))
        process.stdout.readline()
        started.append(os.getpgid(process.pid))

    (thread := threading.Thread(target=start)).start()
    thread.join()
    process, group = started
    with process:
        assert process.wait(10) == -signal.SIGKILL
    cleanup.kill()
    assert group == cleanup.group != os.getpgid(0) and not forks
