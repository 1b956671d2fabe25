"""A `Chat` on any server that speaks OpenAI's chat completions."""

import json
import os
import queue
import random
import re
import threading
import time
import zlib
from collections.abc import Iterable, Iterator
from email.utils import mktime_tz, parsedate_tz
from itertools import islice
from typing import Any

import httpx

from anabranch.errors import AnabranchError
from anabranch.model import prompts
from anabranch.sampling.chat import EndpointSettings, Failure, Question, Reply
from anabranch.settings import Prompt, Sampling

_ROUTE = "/chat/completions"
_CONNECT_SECONDS = 10
_LONGEST_BACKOFF = 60
_LONGEST_RETRY_AFTER = 900
_UNREACHABLE = "no connection"
_UNKNOWN_MODEL = re.compile(
    r"model_not_found|(?:unknown|invalid|no such) model|not a valid model|\bmodel\b.{0,120}not (?:exist|found)", re.I
)


class _Transient(Exception):
    """A failure that is worth another attempt, no sooner than `wait` seconds from now."""

    def __init__(self, reason: str, detail: str = "", wait: float = 0) -> None:
        self.failure, self.wait = Failure(reason, detail), wait


class EndpointChat:
    """The temperature is always sent. The other keys are the server's to choose unless `sampling` sets them."""

    def __init__(
        self, url: str, model: str, prompt: Prompt, sampling: Sampling, settings: EndpointSettings | None = None
    ) -> None:
        if prompt.template == "raw":
            raise AnabranchError("An endpoint applies its own chat template, so the prompt cannot be 'raw'.")
        if sampling.given().get("fork", "never") != "never":
            raise AnabranchError(f"An endpoint writes one token after another, so fork cannot be '{sampling.fork}'.")
        self._url, self._model, self._prompt = _completions_url(url), model, prompt
        self._settings = settings or EndpointSettings()
        self._key = _read_key(self._settings.key_variable)
        sent = sampling.model_fields_set & {"max_tokens", "min_tokens", "top_k", "top_p", "seed"}
        self._sampling = sampling.model_dump(include=sent | {"temperature"})
        # Without the address, since a server that is started again often gets another.
        self.identity: dict[str, Any] = {
            "model": model,
            "prompt": prompt.identity(),
            "sampling": self._sampling,
        }

    def ask(self, questions: Iterable[Question]) -> Iterator[tuple[Question, Reply | Failure]]:
        settings, pending, stopped = self._settings, iter(questions), threading.Event()
        finished: queue.SimpleQueue[tuple[Question, Reply | Failure | Exception]] = queue.SimpleQueue()
        client = httpx.Client(
            headers={"Content-Type": "application/json"}
            | ({"Authorization": f"Bearer {self._key}"} if self._key else {}),
            timeout=httpx.Timeout(settings.timeout, connect=_CONNECT_SECONDS),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=settings.concurrency),
        )

        def work(question: Question) -> None:
            try:
                finished.put((question, self._persist(client, self._body(question), stopped)))
            except Exception as error:
                finished.put((question, error))

        running = 0
        try:
            while True:
                # A place is refilled only once its outcome was taken, so a kill loses at most `concurrency` replies.
                for question in islice(pending, settings.concurrency - running):
                    # An executor's threads are joined at exit, and Ctrl-C would wait for the slowest reply.
                    threading.Thread(target=work, args=(question,), daemon=True).start()
                    running += 1
                if not running:
                    return
                question, outcome = finished.get()
                running -= 1
                if isinstance(outcome, Exception):
                    raise outcome
                yield question, outcome
        finally:
            stopped.set()
            client.close()

    def _body(self, question: Question) -> bytes:
        messages = prompts.messages(question.problem, self._prompt, str)
        body = {"model": self._model, "messages": messages, **self._sampling}
        if "seed" in body:
            # Under one seed, all the samples of a problem would be the same.
            body["seed"] = zlib.crc32(f"{body['seed']} {question.sample}".encode()) >> 1
        if self._prompt.chat_arguments:
            body["chat_template_kwargs"] = self._prompt.chat_arguments
        return json.dumps(body, default=str).encode()

    def _persist(self, client: httpx.Client, body: bytes, stopped: threading.Event) -> Reply | Failure:
        settings = self._settings
        for attempt in range(settings.retries + 1):
            try:
                return self._interpret(*self._post(client, body))
            except _Transient as fault:
                failure, wait = fault.failure, fault.wait
            backoff = min(settings.backoff * 2**attempt, _LONGEST_BACKOFF) * random.uniform(1, 1.5)
            if attempt == settings.retries or stopped.wait(max(wait, backoff)):
                break
        if failure.reason == _UNREACHABLE:
            raise AnabranchError(f"Cannot reach the endpoint at {self._url.netloc.decode()}: {failure.detail}")
        return failure

    def _post(self, client: httpx.Client, body: bytes) -> tuple[httpx.Response, bytes]:
        deadline = time.monotonic() + self._settings.timeout
        content = bytearray()
        try:
            with client.stream("POST", self._url, content=body) as response:
                # httpx times each read alone, and some servers send spaces to keep a connection open.
                for chunk in response.iter_bytes():
                    if time.monotonic() > deadline and not chunk.strip():
                        raise _Transient("timed out")
                    content += chunk
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            raise _Transient(_UNREACHABLE, self._printable(str(error))) from None
        except httpx.TimeoutException:
            raise _Transient("timed out") from None
        except httpx.RequestError as error:
            raise _Transient("broken connection", self._printable(str(error))) from None
        return response, bytes(content)

    def _interpret(self, response: httpx.Response, content: bytes) -> Reply | Failure:
        if response.is_success:
            return _reply(content)
        code, status = response.status_code, f"HTTP {response.status_code}"
        if code in (401, 403):
            # Without the server's words, which often quote a part of the key.
            advice = "Check the key in" if self._key else "Put its key in"
            raise AnabranchError(
                f"The endpoint refused access ({status}). {advice} the variable {self._settings.key_variable}."
            )
        said = self._printable(content.decode(errors="replace"))
        if code in (404, 405) or response.is_redirect or _UNKNOWN_MODEL.search(said):
            raise AnabranchError(
                f"The endpoint has no model '{self._model}' at {self._url.path} ({status}). {said}".rstrip()
            )
        if code == 402 or b"insufficient_quota" in content:
            raise AnabranchError(f"The endpoint's account has no credit left ({status}). {said}".rstrip())
        if code not in (408, 409, 429) and code < 500:
            return Failure(status, said)
        wait = _seconds(response.headers.get("Retry-After", ""))
        if wait > _LONGEST_RETRY_AFTER:
            raise AnabranchError(f"The endpoint asks for a pause of {wait:.0f} seconds ({status}). Run again later.")
        raise _Transient(status, said, wait)

    def _printable(self, text: str) -> str:
        text = text.replace(self._key, "[key]") if self._key else text
        return "".join(filter(str.isprintable, " ".join(text.split())[:300]))


def _reply(content: bytes) -> Reply:
    try:
        choice = json.loads(content)["choices"][0]
        message, finish = choice["message"], choice.get("finish_reason")
        text = message.get("content") or ""
        if isinstance(text, list):
            text = "".join(part["text"] for part in text if part["type"] == "text")
        empty, thinking = not text.strip(), message.get("reasoning_content") or message.get("reasoning")
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise _Transient("malformed reply") from None
    # A model that spent its whole budget on thinking did reply, and would cost as much again.
    cut_short = finish in ("length", "content_filter")
    if empty and not cut_short:
        raise _Transient("empty reply")
    return Reply(f"<think>{thinking}</think>{text}" if thinking else text, "length" if cut_short else "stop")


def _seconds(retry_after: str) -> float:
    """The header holds either seconds or a date."""
    if re.fullmatch(r"\d+(\.\d+)?", retry_after):
        return float(retry_after)
    try:
        return mktime_tz(date) - time.time() if (date := parsedate_tz(retry_after)) else 0
    except (ValueError, OverflowError):
        return 0


def _completions_url(address: str) -> httpx.URL:
    try:
        url = httpx.URL(address)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise AnabranchError("The endpoint must be an http or https address, such as http://localhost:8000/v1.")
    if url.userinfo:
        raise AnabranchError("The endpoint's address holds a user or a password. Give the key in the environment.")
    return url.copy_with(path=(url.path.rstrip("/") or "/v1").removesuffix(_ROUTE) + _ROUTE)


def _read_key(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not key and variable != EndpointSettings().key_variable:
        # The name is not repeated, in case it is the key itself.
        raise AnabranchError("key_variable must name an environment variable that is set.")
    if not (key.isascii() and key.isprintable()):
        raise AnabranchError(f"The variable {variable} holds characters that a key cannot have.")
    return key
