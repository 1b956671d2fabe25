"""A sampler on any server that speaks OpenAI's chat completions. Its traces have no ids."""

import math
import os
import re
import sys
import threading
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Self

from httpx2 import URL

from anabranch.clients import http
from anabranch.clients.chat import TOO_LONG, as_trace
from anabranch.clients.http import HttpClient, NoReplyError, RefusedError
from anabranch.clients.keys import ApiKey, default_variable
from anabranch.clients.threads import as_finished
from anabranch.core.problem import Problem
from anabranch.core.progress import log
from anabranch.core.settings import PENALTIES, EndpointSettings, Prompt, Sampling
from anabranch.core.trace import Trace
from anabranch.engine.request import Request, numbered
from anabranch.errors import AnabranchError
from anabranch.storage.identity import Identity, digest
from anabranch.tokenizer import prompts

_SENT_IF_GIVEN = {"max_tokens", "max_critical_tokens", "min_tokens", "stop", "top_k", "top_p", "seed", *PENALTIES}
_ROUTE = "/chat/completions"
_FINISHED = ("stop", "eos", "eos_token", "end_turn", "stop_sequence", "complete")
_OUT_OF_TOKENS = ("length", "max_tokens", "model_length")
_COUNTS = ("completion_tokens", "critical_tokens", "cut_paths")
_ABOUT_THE_MODEL = ("id", "root", "meta", "fingerprint", "sampling")  # The rest of a listing may change by the minute.
_ABOUT_ONE_REQUEST = (400, 403, 413, 422)  # A 403 may mean that moderation flagged this one input.
_ABOUT_THE_CONTEXT = re.compile("context (length|size|window)")  # Servers share these words, and no error code.


class EndpointSampler:
    """It sends the temperature, and those other sampling fields that `sampling` sets, unless the model rejects them.

    If the server is `ours`, it gets the fields about blocks too.
    """

    context = sys.maxsize
    """Only the server can tell whether a prompt fits."""

    def __init__(
        self, url: str, model: str, prompt: Prompt, sampling: Sampling, settings: EndpointSettings, ours: bool = False
    ) -> None:
        if prompt.template == "raw":
            raise AnabranchError("An endpoint applies its own chat template, so the prompt cannot be 'raw'.")
        if sampling.given().get("fork", "never") != "never" and not ours:
            raise AnabranchError(f"An endpoint writes one token after another, so fork cannot be '{sampling.fork}'.")
        self._url, self._key = _locate(url, _ROUTE, settings)
        self._model, self.prompt, self.sampling, self._settings = model, prompt, sampling, settings
        sent = sampling.model_fields_set if ours else sampling.model_fields_set & _SENT_IF_GIVEN
        self._fields = {key: value for key, value in sampling if key in sent or key == "temperature"}
        self._rejected: set[str] = set()
        self._rejecting = threading.Lock()
        # The address is left out, since a server that is started again often gets another.
        self.identity = Identity({"model": model, "prompt": prompt.identity(), "sampling": self._fields})

    @classmethod
    def as_listed(cls, url: str, model: str, prompt: Prompt, sampling: Sampling, settings: EndpointSettings) -> Self:
        """Ask as a local evaluation would. What the server lists about the model becomes a part of the identity."""
        listed = _listing(url, model, settings)
        if ours := listed.get("owned_by") == "anabranch":
            # Its own stop strings apply anyway, and those in a request would match inside paths too.
            defaults = {key: value for key, value in listed["sampling"].items() if key != "stop"}
            sampling = Sampling.parse(defaults | {"seed": 0} | sampling.given())
        # Our server adds its model's instruction, and says what that calls the tags.
        usual = Prompt(template="{problem}", **listed.get("tag_names", {})) if ours else Prompt(template="baseline")
        sampler = cls(url, model, usual.replace(**prompt.given()), sampling, settings, ours)
        known_as = {"name": model, "listing": digest([listed.get(key) for key in _ABOUT_THE_MODEL])}
        sampler.identity = Identity(sampler.identity.values | {"model": known_as})
        return sampler

    def requests_for(self, problems: Iterable[Problem], samples: int) -> list[Request]:
        requests = [Request(problem, [], self.sampling) for problem in problems]
        return numbered(requests, samples, lambda request: digest(prompts.turns_of(request.problem, self.prompt)))

    def sample(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Trace | NoReplyError]]:
        """Yield each outcome when it is known, in any order. A fault that every request would meet is raised."""
        with HttpClient(self._settings) as client:
            # Places are refilled only as outcomes are taken, so a kill loses at most `concurrency` replies.
            yield from as_finished(partial(self._outcome, client), requests, self._settings.concurrency)

    def _outcome(self, client: HttpClient, request: Request) -> Trace | NoReplyError:
        try:
            return client.retry(lambda: self._read(self._send(client, request), request))
        except NoReplyError as error:
            if error.reason == http.UNREACHABLE:
                raise _unreachable(self._url, error) from None
            return NoReplyError(error.reason, error.detail)  # A new one holds no traceback.
        except RefusedError as refusal:
            if refusal.status not in _ABOUT_ONE_REQUEST:
                raise AnabranchError(f"Cannot ask the model '{self._model}'. {refusal}") from None
            if _ABOUT_THE_CONTEXT.search(refusal.detail):
                return NoReplyError(TOO_LONG, refusal.detail)
            advice = f" {self._key.advice}" if refusal.status == 403 and not self._key.value else ""
            return NoReplyError(f"HTTP {refusal.status}", refusal.detail + advice)

    def _send(self, client: HttpClient, request: Request) -> Any:
        """If the model rejects a sampling field, as OpenAI's reasoning models do, ask again without it."""
        body = self._body(request)
        try:
            return client.send(self._url, self._key, body)
        except RefusedError as refusal:
            if not refusal.code.startswith("unsupported_") or refusal.field not in body.keys() & self._fields:
                raise
            with self._rejecting:
                if refusal.field not in {*self._rejected, "max_tokens"}:
                    log.warning(f"Going on without {refusal.field}, which {self._model} rejects ({refusal.detail}).")
                self._rejected.add(refusal.field)
        return self._send(client, request)

    def _body(self, request: Request) -> dict[str, Any]:
        body: dict[str, Any] = {"model": self._model, "messages": prompts.messages(request.problem, self.prompt, str)}
        for field, value in self._fields.items():
            if field not in self._rejected:
                body[field] = value
            elif field == "max_tokens":  # A limit is never dropped, since tokens cost money.
                body["max_completion_tokens"] = value
        if "seed" in body and (request.sample or request.step):
            # Under one seed, all the samples of a problem would be the same.
            body["seed"] = zlib.crc32(f"{body['seed']} {request.step} {request.sample}".encode()) >> 1
        if request.min_confidence is not None:
            body["logprobs"] = True
        if self.prompt.chat_arguments:
            body["chat_template_kwargs"] = self.prompt.chat_arguments
        return body

    def _read(self, reply: Any, request: Request) -> Trace | NoReplyError:
        """A reply is kept only if it is known to have finished, or to have used up its tokens."""
        try:
            # A gateway sends its status before the model has answered, so it reports a later error in the body.
            if error := reply.get("error") or reply["choices"][0].get("error"):
                raise NoReplyError("error in the reply", self._key.printable(http.reason_in(error)))
            choice = reply["choices"][0]
            finish = (choice.get("finish_reason") or "stop").lower()
            message = choice.get("message") or {}
            text = message.get("content") or ""
            if isinstance(text, list):
                text = "".join(part["text"] for part in text if part["type"] == "text")
            counted = reply.get("usage") or {}
            usage = {key: int(counted[key]) for key in _COUNTS if counted.get(key) and counted.get("completion_tokens")}
            empty = not (text.strip() or usage)  # If it was counted, then the model itself wrote nothing.
            logprobs = [float(token["logprob"]) for token in (choice.get("logprobs") or {}).get("content") or ()]
        except http.BAD_JSON:
            raise NoReplyError(http.MALFORMED, self._key.printable(http.reason_in(reply))) from None
        if message.get("refusal") or finish == "content_filter":
            return NoReplyError("refused", self._key.printable(str(message.get("refusal") or finish)))
        if thinking := message.get("reasoning_content") or message.get("reasoning"):
            tag = self.prompt.think_tag
            text = f"<{tag}>{thinking}" + (text and f"</{tag}>{text}")  # With no answer, it may never have ended.
        # A model that spent its whole budget on thinking did reply, and would cost as much again.
        is_cut = finish in _OUT_OF_TOKENS
        if not is_cut and finish not in _FINISHED:
            raise NoReplyError("unfinished reply", self._key.printable(f"finish_reason is '{finish}'"))
        if not is_cut and empty:
            raise NoReplyError("empty reply")
        trace = as_trace(request, text, "length" if is_cut else "stop")
        if request.min_confidence is not None:
            trace = replace(trace, confidence=_confidence(trace, logprobs))
        return replace(trace, sampling=Sampling(**self._fields), tag_names=self.prompt.tag_names, usage=usage or None)


def _locate(address: str, route: str, settings: EndpointSettings) -> tuple[URL, ApiKey]:
    base = http.parse_address(address)
    url = base.copy_with(path=(base.path.rstrip("/") or "/v1").removesuffix(_ROUTE) + route)
    return url, ApiKey.read(settings, otherwise=default_variable(url, os.environ.get("OPENAI_BASE_URL", "")))


def _listing(address: str, model: str, settings: EndpointSettings) -> dict[str, Any]:
    """What the server says of the model, or of its only one, since such a server may answer to any name."""
    url, key = _locate(address, "/models", settings)

    def ask() -> dict[str, Any]:
        try:
            entries = client.send(url, key)["data"]
            return next((dict(each) for each in entries if each["id"] == model or len(entries) == 1), {})
        except (RefusedError, NoReplyError, *http.BAD_JSON) as error:
            if isinstance(error, NoReplyError) and error.reason not in ("HTTP 500", "HTTP 501"):
                raise
            return {}  # Not every server has a list.

    with HttpClient(settings) as client:
        try:
            return client.retry(ask)
        except NoReplyError as error:
            raise _unreachable(url, error) from None


def _unreachable(url: URL, error: NoReplyError) -> AnabranchError:
    return AnabranchError(f"Cannot reach the endpoint at {url.netloc.decode()} ({error}).")


def _confidence(trace: Trace, logprobs: list[float]) -> float:
    """As on a remote sampler, a token's own probability stands for its confidence."""
    from anabranch.engine.confidence import Confidence

    if trace.text and not logprobs:
        raise AnabranchError("The strategy confidence needs logprobs, and the endpoint gives none. Use vote.")
    confidence = Confidence(trace.sampling.max_tokens)
    for logprob in logprobs:
        confidence.add(None, math.exp(logprob))
    return confidence.value
