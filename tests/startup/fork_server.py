"""Starts Ray's workers and our commands as forks of a process that has imported Ray and torch.

Each is a new process, which would spend 2 to 10 s on those imports. Here the process that was
started only hands its arguments, variables and output to a fork, and each ends when the other does.
No module of ingest is imported beforehand.

Ray starts a worker through a script that imports Ray, works out a command, and replaces itself with
that command. A fork runs the script too, and hands the command back to the process it stands for.
"""

import atexit
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys
import threading

LIBRARIES = "torch._dynamo", "pandas", "pyarrow.dataset", "av", "requests", "omegaconf"
EXECUTE = b"\xfe"  # In place of an exit status, it says that a command follows.


def run_in_a_fork(address, module=None):
    """Runs `module`, or else this process's script, in a fork of the server. It does not return."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b"\n"], [0, 1, 2])
        request = [module, sys.argv, sys.path, dict(os.environ), os.getcwd()]
        connection.sendall(json.dumps(request).encode() + b"\n")
        status = connection.recv(1)
        if status == EXECUTE:
            os.execvpe(*json.loads(connection.makefile().readline()))
    os._exit(status[0] if status else 1)


class Server:
    def __init__(self, address):
        self.listener, self.caller, self.status = socket.socket(socket.AF_UNIX), None, 1
        self.listener.bind(address)
        self.listener.listen(1000)
        atexit.register(self.tell_the_status)  # Before any library's handler, so it runs last.

    def fork_for_each_caller(self):
        """It returns only in a fork."""
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # So that forks leave no zombies.
        while True:
            caller, _ = self.listener.accept()
            if os.fork() == 0:
                break
            caller.close()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self.listener.close()
        self.caller = caller

    def run_for_the_caller(self):
        _, streams, _, _ = socket.recv_fds(self.caller, 1, 3)
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        module, sys.argv[:], paths, variables, folder = json.loads(
            self.caller.makefile().readline()
        )
        sys.path[:] = [folder if module else os.path.dirname(sys.argv[0]), *paths]
        os.environ.clear()
        os.environ.update(variables)
        if core := sys.modules.get("ray._raylet"):  # It has read RAY_AUTH_MODE on import.
            core.Config.initialize("")
        if not module:  # The raylet kills an ended worker's process group, so each needs its own.
            os.setpgid(0, 0)
        os.chdir(folder)
        threading.Thread(target=self.end_with_the_caller, daemon=True).start()
        os.execvp = self.execute_in_the_caller
        try:
            if module:
                runpy.run_module(module, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(sys.argv[0], run_name="__main__")
            self.status = 0
        except SystemExit as end:
            self.status = 1 if isinstance(end.code, str) else end.code or 0
            raise

    def execute_in_the_caller(self, file, args):
        self.caller.sendall(EXECUTE + json.dumps([file, args, dict(os.environ)]).encode() + b"\n")
        os._exit(0)

    def end_with_the_caller(self):
        self.caller.recv(1)
        os._exit(1)

    def tell_the_status(self):
        if self.caller:
            sys.__stdout__.flush()
            self.caller.sendall(bytes([self.status]))


def import_libraries():
    from importlib.metadata import version

    # Ray 2.60 reads a worker's job id from the environment on import, which would be too early.
    of_ray = () if version("ray").startswith("2.60.") else ("ray.data", "ray.train.torch")
    for name in (*LIBRARIES, *of_ray):
        importlib.import_module(name)


if __name__ == "__main__":
    server = Server(sys.argv[1])
    print("Listening.", flush=True)  # Callers wait their turn until the imports are done.
    import_libraries()
    gc.freeze()
    server.fork_for_each_caller()
    server.run_for_the_caller()
