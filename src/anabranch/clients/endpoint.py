"""A sampler on any server that speaks OpenAI's chat completions. Its traces have no ids."""

import os
import threading
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from anabranch.clients import http
from anabranch.clients.chat import as_trace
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
_ABOUT_ONE_REQUEST = (400, 403, 413, 422)  # A 403 may mean that moderation flagged this one input.


class EndpointSampler:
    """It sends the temperature, and those other sampling fields that `sampling` sets, unless the model rejects them."""

    def __init__(self, url: str, model: str, prompt: Prompt, sampling: Sampling, settings: EndpointSettings) -> None:
        if prompt.template == "raw":
            raise AnabranchError("An endpoint applies its own chat template, so the prompt cannot be 'raw'.")
        if sampling.given().get("fork", "never") != "never":
            raise AnabranchError(f"An endpoint writes one token after another, so fork cannot be '{sampling.fork}'.")
        address = http.parse_address(url)
        self._url = address.copy_with(path=(address.path.rstrip("/") or "/v1").removesuffix(_ROUTE) + _ROUTE)
        self._model, self._prompt, self._sampling, self._settings = model, prompt, sampling, settings
        self._key = ApiKey.read(settings, otherwise=default_variable(self._url, os.environ.get("OPENAI_BASE_URL", "")))
        sent = sampling.model_fields_set & _SENT_IF_GIVEN
        self._fields = {key: value for key, value in sampling if key in sent or key == "temperature"}
        self._rejected: set[str] = set()
        self._rejecting = threading.Lock()
        # The address is left out, since a server that is started again often gets another.
        self.identity = Identity({"model": model, "prompt": prompt.identity(), "sampling": self._fields})

    def requests_for(self, problems: Iterable[Problem], samples: int) -> list[Request]:
        requests = [Request(problem, [], self._sampling) for problem in problems]
        return numbered(requests, samples, lambda request: digest(prompts.turns_of(request.problem, self._prompt)))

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
                where = self._url.netloc.decode()
                raise AnabranchError(f"Cannot reach the endpoint at {where}: {error.detail}") from None
            return NoReplyError(error.reason, error.detail)  # A new one holds no traceback.
        except RefusedError as refusal:
            if refusal.status not in _ABOUT_ONE_REQUEST:
                raise AnabranchError(f"Cannot ask the model '{self._model}'. {refusal}") from None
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
        body: dict[str, Any] = {"model": self._model, "messages": prompts.messages(request.problem, self._prompt, str)}
        for field, value in self._fields.items():
            if field not in self._rejected:
                body[field] = value
            elif field == "max_tokens":  # A limit is never dropped, since tokens cost money.
                body["max_completion_tokens"] = value
        if "seed" in body:
            # Under one seed, all the samples of a problem would be the same.
            body["seed"] = zlib.crc32(f"{body['seed']} {request.sample}".encode()) >> 1
        if self._prompt.chat_arguments:
            body["chat_template_kwargs"] = self._prompt.chat_arguments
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
            empty = not text.strip()
        except http.BAD_JSON:
            raise NoReplyError(http.MALFORMED, self._key.printable(http.reason_in(reply))) from None
        if message.get("refusal") or finish == "content_filter":
            return NoReplyError("refused", self._key.printable(str(message.get("refusal") or finish)))
        if thinking := message.get("reasoning_content") or message.get("reasoning"):
            text = f"<think>{thinking}</think>{text}"
        # A model that spent its whole budget on thinking did reply, and would cost as much again.
        if finish in _OUT_OF_TOKENS:
            return as_trace(request, text, "length")
        if finish not in _FINISHED:
            raise NoReplyError("unfinished reply", self._key.printable(f"finish_reason is '{finish}'"))
        if empty:
            raise NoReplyError("empty reply")
        return as_trace(request, text, "stop")
