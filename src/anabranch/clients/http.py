"""HTTP calls that survive a busy or failing server: deadlines, retries, keys, and a bounded number of threads."""

import json
import os
import queue
import random
import re
import threading
import time
from collections.abc import Callable
from email.utils import mktime_tz, parsedate_tz
from typing import Any, Generic, NamedTuple, Self, TypeVar

import httpx

from anabranch.core.settings import EndpointSettings
from anabranch.errors import AnabranchError

UNREACHABLE = "no connection"
MALFORMED = "malformed reply"
BAD_JSON = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
"""The errors that reading a JSON reply of the wrong shape can raise."""
_CONNECT_SECONDS = 10
_LONGEST_BACKOFF = 60
_LONGEST_RETRY_AFTER = 900

Task = TypeVar("Task")
Result = TypeVar("Result")


class TransientError(Exception):
    """A failure that is worth another attempt, no sooner than `wait` seconds from now."""

    def __init__(self, reason: str, detail: str = "", wait: float = 0) -> None:
        super().__init__(f"{reason}: {detail}" if detail else reason)
        self.reason = reason
        self.detail = detail
        self.wait = wait


class ApiKey(NamedTuple):
    variable: str
    value: str

    @classmethod
    def read(cls, settings: EndpointSettings, field: str = "key_variable") -> Self:
        """The default variable may be unset, since many servers need no key."""
        variable = getattr(settings, field)
        value = os.environ.get(variable, "").strip()
        if not value and variable != type(settings).model_fields[field].default:
            # The name is not repeated, in case it is the key itself.
            raise AnabranchError(f"{field} must name an environment variable that is set.")
        if not (value.isascii() and value.isprintable()):
            raise AnabranchError(f"The variable {variable} holds characters that a key cannot have.")
        return cls(variable, value)

    def printable(self, text: str) -> str:
        """Shorten a server's message, and remove the key and the characters that would disturb a terminal."""
        text = text.replace(self.value, "[key]") if self.value else text
        return "".join(filter(str.isprintable, " ".join(text.split())[:300]))


class HttpResponse(NamedTuple):
    """A server's whole reply, whatever its status."""

    code: int
    content: bytes
    message: str
    """After a failure, this is the start of the content, made safe to print."""
    retry_after: str

    @property
    def ok(self) -> bool:
        return 200 <= self.code < 300

    @property
    def status(self) -> str:
        return f"HTTP {self.code}"

    def raise_if_transient(self) -> None:
        if self.code in (408, 409, 429) or self.code >= 500:
            wait = _seconds(self.retry_after)
            if wait > _LONGEST_RETRY_AFTER:
                raise AnabranchError(
                    f"The endpoint asks for a pause of {wait:.0f} seconds ({self.status}). Run again later."
                )
            raise TransientError(self.status, self.message, wait)


class HttpClient:
    """Connections that several threads share. Leaving the `with` block ends all retries."""

    def __init__(self, settings: EndpointSettings) -> None:
        self._settings = settings
        self.stopped = threading.Event()
        self._httpx = httpx.Client(
            headers={"Content-Type": "application/json"},
            timeout=httpx.Timeout(settings.timeout, connect=_CONNECT_SECONDS),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=settings.concurrency),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stopped.set()
        self._httpx.close()

    def send(self, url: httpx.URL, key: ApiKey, body: Any = None) -> HttpResponse:
        """POST `body` as JSON, or GET without one."""
        deadline = time.monotonic() + self._settings.timeout
        sent = None if body is None else json.dumps(body, default=str).encode()
        headers = {"Authorization": f"Bearer {key.value}"} if key.value else {}
        content = bytearray()
        try:
            with self._httpx.stream("POST" if sent else "GET", url, content=sent, headers=headers) as response:
                # httpx times each read alone, and some servers send spaces to keep a connection open.
                for chunk in response.iter_bytes():
                    if time.monotonic() > deadline and not chunk.strip():
                        raise TransientError("timed out")
                    content += chunk
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            raise TransientError(UNREACHABLE, key.printable(str(error))) from None
        except httpx.TimeoutException:
            raise TransientError("timed out") from None
        except httpx.RequestError as error:
            raise TransientError("broken connection", key.printable(str(error))) from None
        code = response.status_code
        if code in (401, 403):  # The server's message is left out, since it often quotes a part of the key.
            advice = "Check the key in" if key.value else "Put its key in"
            raise AnabranchError(f"The endpoint refused access (HTTP {code}). {advice} the variable {key.variable}.")
        message = "" if response.is_success else key.printable(content.decode(errors="replace"))
        return HttpResponse(code, bytes(content), message, response.headers.get("Retry-After", ""))

    def retry(self, attempt: Callable[[], Result]) -> Result:
        """Try until `attempt` succeeds or the retries are spent, and then raise its last `TransientError`."""
        settings = self._settings
        for number in range(settings.retries):
            try:
                return attempt()
            except TransientError as fault:
                backoff = min(settings.backoff * 2**number, _LONGEST_BACKOFF) * random.uniform(1, 1.5)
                if self.stopped.wait(max(fault.wait, backoff)):
                    raise
        return attempt()


class ThreadPool(Generic[Task, Result]):
    """Runs `work` on a daemon thread for each task. A place is free again only once its result was taken.

    The standard library's executor joins its threads at exit, so Ctrl-C would wait for the slowest reply.
    """

    def __init__(self, work: Callable[[Task], Result], places: int) -> None:
        self._work = work
        self._finished: queue.SimpleQueue[tuple[Task, Result | Exception]] = queue.SimpleQueue()
        self._places = self.free = places

    @property
    def idle(self) -> bool:
        return self.free == self._places

    def start(self, task: Task) -> None:
        self.free -= 1
        threading.Thread(target=self._run, args=(task,), daemon=True).start()

    def take(self) -> tuple[Task, Result]:
        """Wait for the next task to finish, and raise what it raised."""
        task, result = self._finished.get()
        self.free += 1
        if isinstance(result, Exception):
            raise result
        return task, result

    def _run(self, task: Task) -> None:
        try:
            self._finished.put((task, self._work(task)))
        except Exception as error:
            self._finished.put((task, error))


def parse_address(address: str) -> httpx.URL:
    try:
        url = httpx.URL(address)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise AnabranchError("The endpoint must be an http or https address, such as http://localhost:8000/v1.")
    if url.userinfo:
        raise AnabranchError("The endpoint's address holds a user or a password. Give the key in the environment.")
    return url


def _seconds(retry_after: str) -> float:
    """The header holds either seconds or a date."""
    if re.fullmatch(r"\d+(\.\d+)?", retry_after):
        return float(retry_after)
    try:
        date = parsedate_tz(retry_after)
        return mktime_tz(date) - time.time() if date else 0
    except (ValueError, OverflowError):
        return 0
