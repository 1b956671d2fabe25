"""HTTP calls that survive a busy or failing server: deadlines, retries, keys, and a bounded number of threads."""

import json
import os
import queue
import random
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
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
_REASON_KEYS = ("error", "message", "detail", "metadata", "raw", "reasons")
_MASKED = re.compile(r"\*{3}|(\.{3}|…)\w")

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
        """Read the variable that `field` names. The default one may be unset, since many servers need no key."""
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
        words = ("[key]" if self._is_quoted_in(word) else word for word in text.split())
        return "".join(filter(str.isprintable, " ".join(words)[:400]))

    def _is_quoted_in(self, word: str) -> bool:
        """Servers quote a wrong key with its middle masked or its end cut off."""
        return bool(self.value and (self.value[:8] in word or _MASKED.search(word)))

    def refused(self, response: "HttpResponse") -> "AccessError":
        advice = "Check the key in" if self.value else "Put its key in"
        return AccessError(f"The server refused access ({response}). {advice} the variable {self.variable}.")


class AccessError(AnabranchError):
    """A server did not accept the key."""


@dataclass(frozen=True)
class HttpResponse:
    """A server's whole reply, whatever its status."""

    code: int
    """The HTTP status, or the code of an error that came inside a reply with status 200."""
    ok: bool
    body: Any
    """The reply's JSON, or None if it is not JSON."""
    text: str
    key: ApiKey
    retry_after: float

    def __str__(self) -> str:
        return f"{self.status}: {self.message}" if self.message else self.status

    @property
    def status(self) -> str:
        return f"HTTP {self.code}"

    @property
    def message(self) -> str:
        """The server's reason for a failure, made safe to print."""
        return self.key.printable(_reason(self.body) or self.text)

    def raise_if_transient(self) -> None:
        """An error with no code of its own, inside a reply with status 200, is taken to be a passing one."""
        if self.ok or not (self.code in (200, 408, 409, 429) or self.code >= 500):
            return
        if self.retry_after > _LONGEST_RETRY_AFTER:
            raise AnabranchError(
                f"The server asks for a pause of {self.retry_after:.0f} seconds ({self}). Run again later."
            )
        raise TransientError(self.status, self.message, self.retry_after)


class HttpClient:
    """Connections that several threads share. Leaving the `with` block ends all retries."""

    def __init__(self, settings: EndpointSettings, *, keep_alive: bool = True) -> None:
        self._settings = settings
        self.stopped = threading.Event()
        self._httpx = httpx.Client(
            headers={"Content-Type": "application/json"},
            timeout=httpx.Timeout(settings.timeout, connect=_CONNECT_SECONDS),
            limits=httpx.Limits(
                max_connections=None, max_keepalive_connections=settings.concurrency if keep_alive else 0
            ),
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
        return _parse_response(response, content.decode(errors="replace"), key)

    def retry(self, attempt: Callable[[], Result]) -> Result:
        """Try until `attempt` succeeds or the retries are spent, and then raise its last `TransientError`."""
        settings = self._settings
        for number in range(settings.retries):
            try:
                return attempt()
            except TransientError as error:
                backoff = min(settings.backoff * 2**number, _LONGEST_BACKOFF) * random.uniform(1, 1.5)
                if self.stopped.wait(max(error.wait, backoff)):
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


def _parse_response(response: httpx.Response, text: str, key: ApiKey) -> HttpResponse:
    code, ok = response.status_code, response.is_success
    try:
        body = json.loads(text)
    except BAD_JSON:
        body = None
    # A gateway sends its status before the model has answered, so it reports a later error in the body.
    if ok and (failed := _failed_part(body)):
        ok, body = False, {"error": failed["error"]}
        with suppress(*BAD_JSON):
            code = int(failed["error"]["code"])
        code = code if 400 <= code < 600 else 200
    return HttpResponse(code, ok, body, text, key, _seconds(response.headers.get("Retry-After", "")))


def _failed_part(body: Any) -> Any:
    """The reply or its first choice, whichever holds an error."""
    with suppress(*BAD_JSON):
        if body.get("error"):
            return body
        if body["choices"][0].get("error"):
            return body["choices"][0]
    return None


def _reason(error: Any) -> str:
    """Servers nest the words of an error under a few usual keys."""
    if isinstance(error, dict):
        return " ".join(_reason(error[key]) for key in _REASON_KEYS if error.get(key)).strip()
    return "" if error is None else str(error)


def _seconds(retry_after: str) -> float:
    """The header holds either seconds or a date."""
    if re.fullmatch(r"\d+(\.\d+)?", retry_after):
        return float(retry_after)
    try:
        date = parsedate_tz(retry_after)
        return mktime_tz(date) - time.time() if date else 0
    except (ValueError, OverflowError):
        return 0
