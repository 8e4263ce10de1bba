"""Shares a long scan with other processes, since parsing in Python holds the interpreter's lock.

They only fill the node's cache, from the end of the list of files. The process that started them
goes on from the start and finds their results there, so nothing is lost if they fail.
`multiprocessing` cannot do this: it would fork a process that has threads, or run the user's script
again.
"""

import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import IO

from ingest.errors import DataError
from ingest.node_limits import cores_for_rank

_POLL_S = 0.5
_WORTH_S = 4.0  # A process takes about a second to start.
_MAX_PROCESSES = 16
_running = threading.Lock()  # Many datasets may open at once. One at a time gets the CPUs.


@contextmanager
def sharing(
    scan: Callable[[str], object], names: Sequence[str], progress: Callable[[], tuple[int, int]]
) -> Iterator[None]:
    """Starts processes that call `scan`, which must pickle, if the block seems to take long.

    `progress` returns how many of `names` the block has begun, and how many were not cached.
    """
    has_ended, started = threading.Event(), time.monotonic()

    def watch() -> None:
        while not has_ended.wait(_POLL_S):
            begun, scanned = progress()
            left = names[begun:][::-1]
            is_long = scanned and (time.monotonic() - started) * len(left) > _WORTH_S * scanned
            if is_long and _running.acquire(blocking=False):
                with ExitStack() as stack, suppress(OSError):
                    stack.callback(_running.release)
                    count = min(cores_for_rank(1) - 1, _MAX_PROCESSES, len(left))
                    jobs = [
                        (stack.enter_context(_process()), left[at::count]) for at in range(count)
                    ]
                    for pipe, some in jobs:
                        pickle.dump((scan, some), pipe)
                        pipe.flush()
                    has_ended.wait()
                return

    watcher = threading.Thread(target=watch, name="ingest-scan", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        has_ended.set()
        watcher.join()


@contextmanager
def _process() -> Iterator[IO[bytes]]:
    """Runs this module until the block ends. Yields its standard input."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    quiet = subprocess.DEVNULL
    process = subprocess.Popen(
        [sys.executable, "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=quiet,
        stderr=quiet,
        env=environment,
    )
    with suppress(BrokenPipeError), process:
        try:
            assert process.stdin
            yield process.stdin
        finally:
            process.kill()


def _main() -> None:
    scan, names = pickle.load(sys.stdin.buffer)
    parent = os.getppid()
    for name in names:
        if os.getppid() != parent:  # It was killed.
            return
        with suppress(DataError):  # The parent meets it too, and reports it.
            scan(name)


if __name__ == "__main__":
    _main()
