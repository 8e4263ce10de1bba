"""Servers on loopback: S3 (rclone), and a proxy in front of it that delays or refuses."""

import asyncio
import os
import shutil
import socket
import subprocess
import threading
import time

import pytest

from ingest.storage.files import Store


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun():
    """Returns Python's arguments that start two ranks on loopback."""
    address = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    return "-m", "torch.distributed.run", "--nproc-per-node=2", *address


def wait_for_port(port, seconds=60):
    deadline = time.monotonic() + seconds
    while True:
        try:
            return socket.create_connection(("127.0.0.1", port), 1).close()
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


class S3Server:
    """Each folder in `root` is a bucket."""

    def __init__(self, root, key="dummy"):
        self.root, self.port, self._key = root, free_port(), key

    def __enter__(self):
        if not shutil.which("rclone"):
            pytest.skip("rclone, which serves S3, is not installed")
        line = ["rclone", "serve", "s3", self.root, "--addr", f"127.0.0.1:{self.port}", "--quiet"]
        line += ["--auth-key", f"dummy,{self._key}", "--etag-hash", "", "--dir-cache-time", "1s"]
        line += ["--copy-links", "--buffer-size", "0", "--config", os.devnull]
        self._process = subprocess.Popen(line, stderr=subprocess.DEVNULL)
        wait_for_port(self.port)
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def store(self, bucket):
        return Store(f"s3://{bucket}", self.options())

    def options(self, port=None):
        """Returns the `storage_options` for this server, or for a proxy of it at `port`."""
        return {
            "endpoint_override": f"127.0.0.1:{port or self.port}",
            "scheme": "http",
            "region": "us-east-1",
            "access_key": "dummy",
            "secret_key": self._key,
        }


class Proxy:
    """Adds `delay_s` to each request, and drops every connection while `failing`."""

    def __init__(self, target_port, delay_s=0.0):
        self.port, self.failing, self.requests, self.bytes = free_port(), False, 0, 0
        self.refused = 0
        self._target_port, self._delay_s = target_port, delay_s

    def __enter__(self):
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve()], daemon=True)
        self._thread.start()
        wait_for_port(self.port)
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._over.set)
        self._thread.join(10)

    async def _serve(self):
        self._loop, self._over = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(self._connect, "127.0.0.1", self.port, limit=1 << 20)
        await self._over.wait()
        server.close()

    async def _connect(self, client_reader, client_writer):
        reader, writer = await asyncio.open_connection(
            "127.0.0.1", self._target_port, limit=1 << 20
        )
        pipes = self._pipe(client_reader, writer, True), self._pipe(reader, client_writer, False)
        try:
            await asyncio.gather(*pipes, return_exceptions=True)
        except asyncio.CancelledError:
            return

    async def _pipe(self, reader, writer, is_request):
        try:
            while (data := await reader.read(1 << 20)) and not self.failing:
                if is_request and data.startswith((b"GET ", b"HEAD ")):
                    self.requests += 1
                    await asyncio.sleep(self._delay_s)
                if data.startswith(b"HTTP/1.1 200 OK") and b"\nContent-Range:" in data[:1000]:
                    # rclone gives a range the status of a whole file, which Lance refuses.
                    data = data.replace(b"200 OK", b"206 Partial Content", 1)
                self.bytes += len(data)
                writer.write(data)
                await writer.drain()
        finally:
            self.refused += self.failing
            writer.close()
