"""A `Chat` on any server that speaks OpenAI's chat completions."""

import json
import re
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from anabranch.clients import http
from anabranch.clients.chat import ChatReply, ChatRequest, Failure
from anabranch.clients.http import HttpClient, HttpResponse, TransientError
from anabranch.core.settings import EndpointSettings, Prompt, Sampling
from anabranch.errors import AnabranchError
from anabranch.storage.identity import Identity
from anabranch.tokenizer import prompts

_ROUTE = "/chat/completions"
_UNKNOWN_MODEL = re.compile(
    r"model_not_found|(?:unknown|invalid|no such) model|not a valid model|\bmodel\b.{0,120}not (?:exist|found)", re.I
)


class EndpointChat:
    """The temperature is always sent. The other keys are the server's to choose unless `sampling` sets them."""

    def __init__(
        self, url: str, model: str, prompt: Prompt, sampling: Sampling, settings: EndpointSettings | None = None
    ) -> None:
        if prompt.template == "raw":
            raise AnabranchError("An endpoint applies its own chat template, so the prompt cannot be 'raw'.")
        if sampling.given().get("fork", "never") != "never":
            raise AnabranchError(f"An endpoint writes one token after another, so fork cannot be '{sampling.fork}'.")
        address = http.parse_address(url)
        self._url = address.copy_with(path=(address.path.rstrip("/") or "/v1").removesuffix(_ROUTE) + _ROUTE)
        self._model = model
        self._prompt = prompt
        self._settings = settings or EndpointSettings()
        self._key = http.ApiKey.read(self._settings)
        sent = sampling.model_fields_set & {"max_tokens", "min_tokens", "top_k", "top_p", "seed"}
        self._sampling = sampling.model_dump(include=sent | {"temperature"})
        # The address is left out, since a server that is started again often gets another.
        described = {"model": model, "prompt": prompt.identity(), "sampling": self._sampling}
        self.identity = Identity(described, legacy=described)

    def ask(self, questions: Iterable[ChatRequest]) -> Iterator[tuple[ChatRequest, ChatReply | Failure]]:
        pending = iter(questions)
        with HttpClient(self._settings) as client:
            # Places are refilled only as outcomes are taken, so a kill loses at most `concurrency` replies.
            threads = http.ThreadPool(partial(self._outcome, client), self._settings.concurrency)
            while True:
                for question in islice(pending, threads.free):
                    threads.start(question)
                if threads.idle:
                    return
                yield threads.take()

    def _body(self, question: ChatRequest) -> dict[str, Any]:
        messages = prompts.messages(question.problem, self._prompt, str)
        body = {"model": self._model, "messages": messages, **self._sampling}
        if "seed" in body:
            # Under one seed, all the samples of a problem would be the same.
            body["seed"] = zlib.crc32(f"{body['seed']} {question.sample}".encode()) >> 1
        if self._prompt.chat_arguments:
            body["chat_template_kwargs"] = self._prompt.chat_arguments
        return body

    def _outcome(self, client: HttpClient, question: ChatRequest) -> ChatReply | Failure:
        body = self._body(question)
        try:
            return client.retry(lambda: self._interpret(client.send(self._url, self._key, body)))
        except TransientError as fault:
            if fault.reason == http.UNREACHABLE:
                where = self._url.netloc.decode()
                raise AnabranchError(f"Cannot reach the endpoint at {where}: {fault.detail}") from None
            return Failure(fault.reason, fault.detail)

    def _interpret(self, response: HttpResponse) -> ChatReply | Failure:
        if response.ok:
            return _reply(response.content)
        code, status, message = response.code, response.status, response.message
        if code in (404, 405) or 300 <= code < 400 or _UNKNOWN_MODEL.search(message):
            raise AnabranchError(
                f"The endpoint has no model '{self._model}' at {self._url.path} ({status}). {message}".rstrip()
            )
        if code == 402 or b"insufficient_quota" in response.content:
            raise AnabranchError(f"The endpoint's account has no credit left ({status}). {message}".rstrip())
        response.raise_if_transient()
        return Failure(status, message)


def _reply(content: bytes) -> ChatReply:
    try:
        choice = json.loads(content)["choices"][0]
        message = choice["message"]
        text = message.get("content") or ""
        if isinstance(text, list):
            text = "".join(part["text"] for part in text if part["type"] == "text")
        empty = not text.strip()
        thinking = message.get("reasoning_content") or message.get("reasoning")
    except http.BAD_JSON:
        raise TransientError(http.MALFORMED) from None
    # A model that spent its whole budget on thinking did reply, and would cost as much again.
    cut_short = choice.get("finish_reason") in ("length", "content_filter")
    if empty and not cut_short:
        raise TransientError("empty reply")
    return ChatReply(f"<think>{thinking}</think>{text}" if thinking else text, "length" if cut_short else "stop")
