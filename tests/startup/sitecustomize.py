"""Runs first in every Python that the tests start. Ray starts hundreds, and they mostly import."""

import gc
import os
import sys

# At its default threshold, the cycle collector takes a fifth of the time of importing.
gc.set_threshold(100_000)

# If Ray renames these scripts, its workers start as usual, and the tests are only slower.
is_worker = sys.argv[0].endswith(("setup_worker.py", "default_worker.py"))
is_command = sys.orig_argv[1:3] in (["-m", "ingest"], ["-m", "train"])
if (is_worker or is_command) and (address := os.environ.get("INGEST_TEST_FORK_SERVER")):
    import fork_server

    fork_server.run_in_a_fork(address, sys.orig_argv[2] if is_command else None)
