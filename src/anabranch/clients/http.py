"""Calls of any route of a server, through OpenAI's client. That is slow to import, so only a call imports it."""

import json
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypeVar

import httpx2

from anabranch.clients.keys import ApiKey
from anabranch.core.settings import EndpointSettings
from anabranch.errors import AnabranchError

if TYPE_CHECKING:
    from openai import APIStatusError

UNREACHABLE = "no connection"
MALFORMED = "malformed reply"
BAD_JSON = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
"""The errors that reading a JSON reply of the wrong shape can raise."""
_CONNECT_SECONDS = 10
_LONGEST_BACKOFF = 60
_LONGEST_RETRY_AFTER = 900
_REASON_KEYS = ("error", "message", "detail", "metadata", "raw", "reasons")

Result = TypeVar("Result")


@dataclass
class NoReplyError(Exception):
    """No usable reply came. Asking again, no sooner than `wait` seconds from now, may bring one."""

    reason: str
    """A few words, by which failures are counted."""
    detail: str = ""
    """What the server said."""
    wait: float = 0

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}" if self.detail else self.reason


class RefusedError(AnabranchError):
    """A server refused a request, and a retry would not help. `code` and `field` are those of OpenAI's errors."""

    def __init__(self, message: str, status: int = 0, detail: str = "", code: str = "", field: str = "") -> None:
        super().__init__(message)
        self.status, self.detail, self.code, self.field = status, detail, code, field


class HttpClient:
    """Connections that several threads share. Leaving the `with` block ends all retries."""

    def __init__(self, settings: EndpointSettings, *, keep_alive: bool = True) -> None:
        import openai

        self._settings = settings
        self.stopped = threading.Event()
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=settings.concurrency * keep_alive)
        self._openai = openai.OpenAI(
            api_key="unused",
            timeout=httpx2.Timeout(settings.timeout, connect=_CONNECT_SECONDS),
            max_retries=0,  # Its retries take no `backoff`, never read a reply, and cannot move to another server.
            http_client=openai.DefaultHttpxClient(limits=limits, follow_redirects=False),
        )
        # Its headers hold whatever the environment says of an organisation, a project or a key.
        omitted = dict.fromkeys([*self._openai.default_headers, "Authorization"], openai.omit)
        self._headers = omitted | {"Content-Type": "application/json"}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stopped.set()
        self._openai.close()

    def send(self, url: httpx2.URL, key: ApiKey, body: Any = None) -> Any:
        """POST `body` as JSON, or GET without one. Return the reply's JSON, or else its text."""
        text = b"".join(self.stream(url, key, body)).decode(errors="replace")
        try:
            return json.loads(text)
        except BAD_JSON:
            return text

    def stream(self, url: httpx2.URL, key: ApiKey, body: Any = None) -> Iterator[bytes]:
        """Like `send`, but yield the reply's bytes as they arrive. Dropping the iterator closes the connection."""
        import openai

        try:
            yield from self._receive(url, key, body)
        except openai.APIStatusError as error:
            raise _from_status(error, url, key) from None
        except (openai.APIConnectionError, httpx2.RequestError) as error:
            cause = error.__cause__ if isinstance(error, openai.APIError) else error
            if isinstance(cause, httpx2.ReadTimeout):
                raise NoReplyError("timed out") from None
            never_reached = isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError)
            reason = UNREACHABLE if never_reached else "broken connection"
            raise NoReplyError(reason, key.printable(str(cause))) from None

    def retry(self, attempt: Callable[[], Result], retries: int | None = None) -> Result:
        """Try until `attempt` succeeds or the retries are spent, and then raise its last `NoReplyError`."""
        settings = self._settings
        for number in range(retries or settings.retries):
            try:
                return attempt()
            except NoReplyError as error:
                backoff = min(settings.backoff * 2**number, _LONGEST_BACKOFF) * random.uniform(1, 1.5)
                if self.stopped.wait(max(error.wait, backoff)):
                    raise
        return attempt()

    def _receive(self, url: httpx2.URL, key: ApiKey, body: Any) -> Iterator[bytes]:
        deadline = time.monotonic() + self._settings.timeout
        headers = self._headers | ({"Authorization": f"Bearer {key.value}"} if key.value else {})
        call: Any = self._openai.get if body is None else self._openai.post
        content = {} if body is None else {"content": json.dumps(body, default=str).encode()}
        with closing(call(str(url), cast_to=object, options={"headers": headers}, stream=True, **content)) as reply:
            # The client times each read alone, and some servers send spaces to keep a connection open.
            for chunk in reply.response.iter_bytes():
                if time.monotonic() > deadline and not chunk.strip():
                    raise NoReplyError("timed out")
                yield chunk


def parse_address(address: str) -> httpx2.URL:
    try:
        url = httpx2.URL(address)
    except httpx2.InvalidURL:
        url = httpx2.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise AnabranchError("The endpoint must be an http or https address, such as http://localhost:8000/v1.")
    if url.userinfo:
        raise AnabranchError("The endpoint's address holds a user or a password. Give the key in the environment.")
    return url


def reason_in(error: Any) -> str:
    """Servers nest the words of an error under a few usual keys."""
    if isinstance(error, dict) and (keys := [key for key in _REASON_KEYS if error.get(key)]):
        return " ".join(reason_in(error[key]) for key in keys)
    return str(error or "")


def _from_status(error: "APIStatusError", url: httpx2.URL, key: ApiKey) -> Exception:
    status = error.status_code
    detail = "" if status == 401 else key.printable(reason_in(error.body))  # That one often quotes parts of the key.
    said = f"HTTP {status}: {detail}" if detail else f"HTTP {status}"
    if (status in (408, 409, 429) or status >= 500) and error.code != "insufficient_quota":
        retry_after = error.response.headers.get("Retry-After", "")
        wait = float(retry_after) if retry_after.replace(".", "", 1).isdecimal() else 0
        if wait > _LONGEST_RETRY_AFTER:
            return AnabranchError(f"The server asks for a pause of {wait:.0f} seconds ({said}). Run again later.")
        return NoReplyError(f"HTTP {status}", detail, wait)
    advice = f" {key.advice}" if status in (401, 403) else ""
    message = f"The server at {url.netloc.decode()} refused {url.path} ({said}).{advice}"
    return RefusedError(message, status, detail, error.code or "", str(error.param or ""))
