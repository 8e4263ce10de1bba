"""A Hugging Face Hub on loopback, with one dataset and one bucket, for the real client to talk to.

Like the real one, it counts requests against quotas, and sends large files from a CDN by signed
addresses. The quotas are the documented ones for a user without a token.
"""

import hashlib
import json
import math
import re
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

REPOSITORY = "lab/robot"


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, handler, hub):
        super().__init__(("127.0.0.1", 0), handler)
        self.hub, self.url = hub, f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()


class Hub:
    def __init__(self, delay_s=0.0):
        self.folders, self.main, self.delay_s = {}, None, delay_s
        self.quotas, self.window_s = {"api": 500, "resolvers": 3000}, 300
        self.signature = "first"  # Changing it makes all signed addresses expire.
        self.requests = Counter()  # "api", "resolvers", "cdn", and "refused" for each 429.
        self.tokens_sent_to_cdn = 0
        self.before_sending = lambda: None  # The CDN calls it for each request.
        self._spent, self._window_ends, self._lock = Counter(), 0.0, threading.Lock()
        self.site, self.cdn = _Server(_Site, self), _Server(_Cdn, self)
        self.options = {"endpoint": self.site.url, "token": "dummy"}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for server in (self.site, self.cdn):
            server.shutdown()
            server.server_close()

    def push(self, folder):
        """Makes `folder` the main branch and the bucket, and returns its commit."""
        self.main = hashlib.sha1(str(folder).encode()).hexdigest()
        self.folders[self.main] = folder
        return self.main

    def spend(self, kind):
        """Counts a request. Returns the seconds to wait if it is over its quota, and else None."""
        time.sleep(self.delay_s)
        with self._lock:
            if (now := time.monotonic()) >= self._window_ends:
                self._spent, self._window_ends = Counter(), now + self.window_s
            if self._spent[kind] >= self.quotas.get(kind, math.inf):
                self.requests["refused"] += 1
                return math.ceil(self._window_ends - now)
            self._spent[kind] += 1
            self.requests[kind] += 1
            return None


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def send_file(self, path):
        size = path.stat().st_size
        if self.command == "HEAD":
            return self.answer(200, b"", {"Content-Length": size, "ETag": _etag(path)})
        first, last = map(int, re.findall(r"\d+", self.headers.get("Range", f"0-{size}")))
        with path.open("rb") as file:
            file.seek(first)
            content = file.read(last + 1 - first)
        given = f"bytes {first}-{first + len(content) - 1}/{size}"
        self.answer(206, content, {"Content-Range": given})

    def answer(self, status, body, headers=None):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


class _Cdn(_Handler):
    def do_GET(self):
        hub = self.server.hub
        hub.spend("cdn")
        hub.tokens_sent_to_cdn += "Authorization" in self.headers
        _, signature, commit, name = unquote(self.path).split("/", 3)
        if signature != hub.signature:
            return self.answer(403, b"Expired")
        hub.before_sending()
        self.send_file(hub.folders[commit] / name)


class _Site(_Handler):
    def do_GET(self):
        hub, url = self.server.hub, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        kind = "api" if url.path.startswith("/api/") else "resolvers"
        if (wait_s := hub.spend(kind)) is not None:
            return self.answer(429, {}, {"RateLimit": f'"{kind}";r=0;t={wait_s}'})
        actions = "revision|tree|paths-info|resolve"
        if is_bucket := "/buckets/" in url.path:
            pattern = rf"(?:/api)?/buckets/{REPOSITORY}(?:/({actions})()/?(.*))?"
        else:
            pattern = rf"(?:/api)?/datasets/{REPOSITORY}(?:/({actions})/([^/]+)/?(.*))?"
        if not (match := re.fullmatch(pattern, url.path)):
            return self.answer(404 if is_bucket else 401, {}, {"X-Error-Code": "RepoNotFound"})
        action, revision, name = (unquote(part or "") for part in match.groups())
        commit = hub.main if revision in ("", "main") else revision
        if commit not in hub.folders:
            return self.answer(404, {}, {"X-Error-Code": "RevisionNotFound"})
        self.root = hub.folders[commit]
        path = self.root / name
        if action in ("", "revision"):
            bucket = {"private": False, "createdAt": "2026-01-01T00:00:00.000Z", "size": 0}
            return self.answer(200, {"id": REPOSITORY, "sha": commit, "totalFiles": 0, **bucket})
        if action == "paths-info":
            asked = (json.loads(body) if is_bucket else parse_qs(body))["paths"]
            return self.answer(200, self.entries(self.root / name for name in asked))
        if action == "tree" and (path.is_dir() or is_bucket):
            is_recursive = "recursive=true" in url.query.lower()
            listed = path.glob("**/*" if is_recursive else "*") if path.is_dir() else [path]
            return self.answer(200, self.entries(listed))
        if action == "tree" or not path.is_file():
            return self.answer(404, {}, {"X-Error-Code": "EntryNotFound"})
        if path.suffix not in (".mp4", ".parquet"):
            return self.send_file(path)
        address = f"{hub.cdn.url}/{hub.signature}/{commit}/{quote(name)}"
        linked = {"X-Linked-Size": path.stat().st_size, "X-Linked-ETag": _etag(path)}
        self.answer(302, b"", {"Location": address, **linked})

    do_POST = do_HEAD = do_GET

    def entries(self, paths):
        return [
            {
                "type": "file" if path.is_file() else "directory",
                "path": path.relative_to(self.root).as_posix(),
                "size": path.stat().st_size,
                "oid": "0" * 40,
                "xetHash": "0" * 64,
            }
            for path in paths
            if path.exists()
        ]


def _etag(path):
    return f'"{path.stat().st_ino}-{path.stat().st_mtime_ns}"'
