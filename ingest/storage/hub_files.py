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
from typing import TypeVar
from urllib.parse import urljoin, urlsplit

import requests
import tenacity

logger = logging.getLogger("ingest")
T = TypeVar("T")
_TIMEOUT_S = 30
_CONNECTIONS = 128
_MAX_REDIRECTS = 8
_WINDOW_S = 300  # The Hub's quotas reset this often.
_MAX_WAIT_S = 2 * _WINDOW_S + 10
_LINKED = "X-Linked-Size", "X-Linked-ETag"  # A redirect gives these for the file it leads to.
_REFUSED = 401, 403
_EXPIRED = 400, 401, 403, 404, 410  # What CDNs answer for an old signature or content.
# Takes a function that resolves an address, and an expired address if there is one. It returns the
# node's cached address unless that is the expired one, and otherwise resolves and caches it.
AddressCache = Callable[[Callable[[], str], str | None], str]


class HubFile:
    """A file with the reading methods of pyarrow's. Thread-safe. Its errors are `OSError`s."""

    def __init__(
        self, url: str, token: str | bool | None, cache: AddressCache | None = None
    ) -> None:
        """Resolves the file's address, which all workers of a node share if there is a `cache`."""
        from huggingface_hub.utils import build_hf_headers

        self._url, self._credentials, self._cache = url, build_hf_headers(token=token), cache
        self._location = within_quota(lambda: self._locate(None))
        _, self._size, self._etag = json.loads(self._location)

    def size(self) -> int:
        return self._size

    def metadata(self) -> dict[str, bytes]:
        return {"ETag": self._etag.encode()} if self._etag else {}

    def read_at(self, count: int, offset: int) -> bytes:
        """Reads `count` bytes from `offset`. It returns fewer if the file has changed."""
        return within_quota(lambda: self._read(count, offset))

    def _read(self, count: int, offset: int) -> bytes:
        wanted = {"Range": f"bytes={offset}-{offset + count - 1}"}
        location = self._location
        for is_last_try in (False, False, True):  # Another worker's address may have expired too.
            address, size, etag = json.loads(location)
            if (size, etag) != (self._size, self._etag):
                return b""
            response = self._request("GET", address, wanted)
            if is_last_try or response.status_code not in _EXPIRED:
                break
            self._location = location = self._locate(location)
        _raise_for_status(response)
        if response.status_code == requests.codes.partial_content:
            return response.content
        return response.content[offset : offset + count]  # A server may ignore the range.

    def _locate(self, expired: str | None) -> str:
        """Returns the result of `_resolve`, from the cache if it can."""
        return self._cache(self._resolve, expired) if self._cache else self._resolve()

    def _resolve(self) -> str:
        """Returns the address of the file's bytes, its size and its ETag, as JSON.

        `huggingface_hub.get_hf_file_metadata` cannot replace this. New releases get no CDN address
        for Xet files, and 0.32, which openpi pins, may take a redirect's length for the file's.
        """
        address = self._url
        linked: dict[str, str] = {}
        for _ in range(_MAX_REDIRECTS):
            response = self._request("HEAD", address, {"Cache-Control": "no-cache"})
            _raise_for_status(response)
            linked |= {name: response.headers[name] for name in _LINKED if name in response.headers}
            etag = linked.get("X-Linked-ETag") or response.headers.get("ETag", "")
            if not response.is_redirect:
                size = linked.get("X-Linked-Size") or response.headers.get("Content-Length")
                if size is None:
                    raise OSError("the Hub does not give its size")
                return json.dumps([address, int(size), etag])
            address = urljoin(address, response.headers["Location"])
            if "X-Linked-Size" in linked and not self._is_on_hub(address):
                return json.dumps([address, int(linked["X-Linked-Size"]), etag])
        raise OSError("the Hub redirects without end")

    def _request(self, method: str, address: str, headers: Mapping[str, str]) -> requests.Response:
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
    """Calls a function that sends requests to the Hub, and retries it while it is rate-limited."""
    return tenacity.Retrying(
        retry=lambda state: _retry_after_s(state) is not None,
        # The jitter keeps threads and workers from all returning at the same instant.
        wait=lambda state: (_retry_after_s(state) or 0) + random.random(),
        stop=tenacity.stop_before_delay(_MAX_WAIT_S),
        before_sleep=lambda _: _warn_once(int(time.monotonic() // _WINDOW_S)),
        reraise=True,
    )(call)


def _retry_after_s(state: tenacity.RetryCallState) -> int | None:
    """Returns the wait that the Hub demands, or None if the attempt was not rate-limited."""
    response = getattr(state.outcome and state.outcome.exception(), "response", None)
    if response is None or response.status_code != requests.codes.too_many_requests:
        return None
    reset = re.search(r"\bt=(\d+)", response.headers.get("RateLimit", ""))
    stated = reset[1] if reset else response.headers.get("Retry-After", "")
    return int(stated) if stated.isdigit() else 10


@functools.lru_cache(maxsize=1)
def _warn_once(window: int) -> None:
    logger.warning(
        "Warning: The Hugging Face Hub's request quota is spent, so reading waits for up to five "
        "minutes. With HF_TOKEN set, the quota is larger."
    )


def _raise_for_status(response: requests.Response) -> None:
    answer = f"the Hub answered {response.status_code} {response.reason}"
    if response.status_code == requests.codes.not_found:
        raise FileNotFoundError(answer)
    if response.status_code in _REFUSED:
        raise OSError(f"ACCESS_DENIED: {answer}. A private or gated dataset needs HF_TOKEN")
    if not response.ok:
        raise requests.HTTPError(answer, response=response)


@functools.cache
def _session(pid: int) -> requests.Session:
    """Returns a session for each process, as a fork must not share its parent's connections."""
    session = requests.Session()
    for scheme in ("http://", "https://"):
        session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=_CONNECTIONS))
    return session
