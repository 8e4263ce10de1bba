"""Reads a file on the Hugging Face Hub by byte range, within the Hub's rate limits.

The Hub counts each request for a file's address against a quota, and answers with a signed address
on its CDN, where requests are not counted. So that address is kept for as long as it works.
"""

import functools
import json
import logging
import os
import random
import re
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar
from urllib.parse import urljoin, urlsplit

import requests

logger = logging.getLogger("ingest")
T = TypeVar("T")
_TIMEOUT_S = 30
_CONNECTIONS = 128
_MOST_REDIRECTS = 8
_WINDOW_S = 300  # The Hub's quotas start afresh this often.
_MOST_WAIT_S = 2 * _WINDOW_S + 10
_REFUSED = 401, 403
_EXPIRED = 400, 401, 403, 404, 410  # What CDNs answer for an old signature or content.
# Gives the text that others have found, unless that is the stale text which it is passed. Otherwise
# it calls the function, and tells the others.
Shared = Callable[[Callable[[], str], str | None], str]


class HubFile:
    """For any thread, and for many at once. Its errors are `OSError`s."""

    def __init__(self, url: str, token: str | bool | None, shared: Shared | None = None) -> None:
        """With `shared`, all workers of a node use the address that one of them was given."""
        from huggingface_hub.utils import build_hf_headers

        self._url, self._credentials, self._shared = url, build_hf_headers(token=token), shared
        self._found = within_quota(lambda: self._find(None))
        _, self._size, self._etag = json.loads(self._found)

    def size(self) -> int:
        return self._size

    def metadata(self) -> dict[str, bytes]:
        return {"ETag": self._etag.encode()} if self._etag else {}

    def read_at(self, count: int, offset: int) -> bytes:
        """Fewer than `count` bytes mean that the file has changed."""
        return within_quota(lambda: self._read(count, offset))

    def _read(self, count: int, offset: int) -> bytes:
        wanted = {"Range": f"bytes={offset}-{offset + count - 1}"}
        found = self._found
        for is_last_try in (False, False, True):  # Another worker's address may have expired too.
            address, size, etag = json.loads(found)
            if (size, etag) != (self._size, self._etag):
                return b""
            response = self._ask("GET", address, wanted)
            if is_last_try or response.status_code not in _EXPIRED:
                break
            self._found = found = self._find(found)
        _check(response)
        if response.status_code == requests.codes.partial_content:
            return response.content
        return response.content[offset : offset + count]  # A server may ignore the range.

    def _find(self, expired: str | None) -> str:
        """What `_resolve` gives, as JSON."""

        def ask_the_hub() -> str:
            return json.dumps(self._resolve())

        return self._shared(ask_the_hub, expired) if self._shared else ask_the_hub()

    def _resolve(self) -> tuple[str, int, str]:
        """Where the bytes are, how many, and their ETag."""
        address = self._url
        linked: dict[str, str] = {}
        for _ in range(_MOST_REDIRECTS):
            response = self._ask("HEAD", address, {"Cache-Control": "no-cache"})
            _check(response)
            linked |= {
                name: response.headers[name]
                for name in ("X-Linked-Size", "X-Linked-ETag")
                if name in response.headers
            }
            etag = linked.get("X-Linked-ETag") or response.headers.get("ETag", "")
            if not response.is_redirect:
                size = linked.get("X-Linked-Size") or response.headers.get("Content-Length")
                if size is None:
                    raise OSError("the Hub does not give its size")
                return address, int(size), etag
            address = urljoin(address, response.headers["Location"])
            if "X-Linked-Size" in linked and not self._is_on_hub(address):
                return address, int(linked["X-Linked-Size"]), etag
        raise OSError("the Hub redirects without end")

    def _ask(self, method: str, address: str, headers: Mapping[str, str]) -> requests.Response:
        credentials = self._credentials if self._is_on_hub(address) else {}
        try:
            return _session(os.getpid()).request(
                method,
                address,
                headers={**credentials, **headers, "Accept-Encoding": "identity"},
                allow_redirects=method == "GET",
                timeout=_TIMEOUT_S,
            )
        except requests.RequestException as error:  # Its text would hold the signed address.
            raise OSError(f"{type(error).__name__} from {urlsplit(address).hostname}") from None

    def _is_on_hub(self, address: str) -> bool:
        return urlsplit(address)[:2] == urlsplit(self._url)[:2]


def within_quota(call: Callable[[], T]) -> T:
    """Calls a function that asks the Hub, again after each wait that the Hub demands."""
    deadline = time.monotonic() + _MOST_WAIT_S
    while True:
        try:
            return call()
        except Exception as error:
            wait_s = _demanded_wait_s(getattr(error, "response", None))
            if wait_s is None or time.monotonic() + wait_s > deadline:
                raise
        _say_that_quota_is_spent(int(time.monotonic() // _WINDOW_S))
        time.sleep(wait_s + random.random())  # Not all threads and workers at the same instant.


def _demanded_wait_s(response: Any) -> int | None:
    if response is None or response.status_code != requests.codes.too_many_requests:
        return None
    reset = re.search(r"\bt=(\d+)", response.headers.get("RateLimit", ""))
    stated = reset[1] if reset else response.headers.get("Retry-After", "")
    return int(stated) if stated.isdigit() else 10


@functools.lru_cache(maxsize=1)
def _say_that_quota_is_spent(window: int) -> None:
    logger.warning(
        "Warning: The Hugging Face Hub's request quota is spent, so reading waits for up to five "
        "minutes. With HF_TOKEN set, the quota is larger."
    )


def _check(response: requests.Response) -> None:
    answer = f"the Hub answered {response.status_code} {response.reason}"
    if response.status_code == requests.codes.not_found:
        raise FileNotFoundError(answer)
    if response.status_code in _REFUSED:
        raise OSError(f"ACCESS_DENIED: {answer}. A private or gated dataset needs HF_TOKEN")
    if not response.ok:
        raise requests.HTTPError(answer, response=response)


@functools.cache
def _session(process: int) -> requests.Session:
    """A forked process must not share its parent's connections."""
    session = requests.Session()
    for scheme in ("http://", "https://"):
        session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=_CONNECTIONS))
    return session
