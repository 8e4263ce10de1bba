"""Changes to the environment, beside a thread that reads it in native code."""

import os
import subprocess
import sys

import pytest

from ingest.graph.cluster.environment import make_writes_thread_safe
from tests.support import NUMBERS, config_for, saved

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The fault is glibc's.")

# A `getenv` that was descheduled goes on in the array that it began with.
_WITH_A_PAUSED_READER = """
import ctypes, os, sys
import ingest

next(iter(ingest.loader(sys.argv[1], format="numpy")))
environ, paused = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "environ"), []
for number in range(1000):
    os.environ[f"ADDED_{number}"] = "x"
    entries = ctypes.cast(environ.value, ctypes.POINTER(ctypes.c_void_p))
    paused.append((entries, entries[:number]))
assert all(entries[: len(seen)] == seen for entries, seen in paused)
"""


def test_a_new_variable_frees_nothing_that_getenv_may_be_reading(marked, tmp_path):
    config = saved(config_for(marked, NUMBERS, decode_workers=0), tmp_path)
    subprocess.run([sys.executable, "-c", _WITH_A_PAUSED_READER, config], check=True)


def test_children_inherit_exactly_what_was_set(monkeypatch):
    make_writes_thread_safe()
    for number in range(500):
        monkeypatch.setenv(f"ADDED_{number}", "first")
        if number % 3 == 0:
            monkeypatch.delenv(f"ADDED_{number}")
        elif number % 3 == 1:
            monkeypatch.setenv(f"ADDED_{number}", f"ü={number}")
    for name, value in [("ADDED_A=B", "c"), ("ADDED_A", "b\0"), ("", "a")]:
        with pytest.raises((ValueError, OSError)):
            os.environ[name] = value
    lines = subprocess.check_output(["env"], encoding="utf-8").splitlines()
    expected = [f"{name}={value}" for name, value in os.environ.items() if "ADDED_" in name]
    assert [line for line in lines if line.startswith(("ADDED_", "="))] == expected
    assert len(expected) == 333
