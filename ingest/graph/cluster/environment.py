"""Lets one thread set environment variables while another is in native code that reads them.

To add a variable, glibc before 2.41 reallocates the array `environ`, and a `getenv` in another
thread then crashes in freed memory. Ray's start adds a dozen, torch adds one with its first
optimiser, and the S3 client calls `getenv` for every request. So we add the entry ourselves, to an
array that is never freed, and leave glibc only to overwrite it.
"""

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

_Array = ctypes.POINTER(ctypes.c_void_p)
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


@functools.cache
def make_writes_thread_safe() -> None:
    """Wraps `os.putenv` and `os.unsetenv`, which `os.environ` calls, until the process ends."""
    if sys.platform == "linux":
        environ = _Environ()
        os.putenv = functools.partial(_putenv, environ, os.putenv)
        os.unsetenv = functools.partial(_unsetenv, os.unsetenv)


def _putenv(environ: "_Environ", putenv: Callable[..., None], name: Any, value: Any) -> None:
    key, text = os.fsencode(name), os.fsencode(value)
    with _lock:
        if key and b"=" not in key and b"\0" not in key + text:  # Otherwise `putenv` raises.
            environ.add_if_absent(key, text)
        putenv(name, value)


def _unsetenv(unsetenv: Callable[..., None], name: Any) -> None:
    with _lock:  # It frees nothing, but moves the array's end.
        unsetenv(name)


class _Environ:
    """The C library's `environ`. What it allocates has to outlive the interpreter."""

    def __init__(self) -> None:
        self._libc = libc = ctypes.PyDLL(None)
        libc.getenv.restype = libc.strdup.restype = libc.calloc.restype = ctypes.c_void_p
        libc.calloc.argtypes = ctypes.c_size_t, ctypes.c_size_t
        self._pointer = ctypes.c_void_p.in_dll(libc, "environ")
        self._copy_of = functools.cache(libc.strdup)
        self._ours, self._capacity = 0, 0

    def add_if_absent(self, name: bytes, value: bytes) -> None:
        if self._libc.getenv(name):
            return
        entries, count = ctypes.cast(self._pointer.value or 0, _Array), 0
        while entries and entries[count]:
            count += 1
        if self._pointer.value != self._ours or count + 2 > self._capacity:
            self._capacity = 2 * (count + 2)
            self._ours = self._libc.calloc(self._capacity, ctypes.sizeof(ctypes.c_void_p))
            previous, entries = entries, ctypes.cast(self._ours, _Array)
            for index in range(count):
                entries[index] = previous[index]
        entries[count + 1] = None  # First, so that a reader always finds an end.
        entries[count] = self._copy_of(name + b"=" + value)
        self._pointer.value = self._ours
