"""A `Chat` on any server that speaks OpenAI's chat completions."""

import json
import re
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from anabranch.clients.chat import ChatReply, ChatRequest, Failure
from anabranch.clients.http import (
    BAD_JSON,
    MALFORMED,
    UNREACHABLE,
    Answer,
    Caller,
    Key,
    Transient,
    Workers,
    parse_address,
)
from anabranch.core.settings import EndpointSettings, Prompt, Sampling
from anabranch.errors import AnabranchError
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
        address = parse_address(url)
        self._url = address.copy_with(path=(address.path.rstrip("/") or "/v1").removesuffix(_ROUTE) + _ROUTE)
        self._model, self._prompt = model, prompt
        self._settings = settings or EndpointSettings()
        self._key = Key.read(self._settings)
        sent = sampling.model_fields_set & {"max_tokens", "min_tokens", "top_k", "top_p", "seed"}
        self._sampling = sampling.model_dump(include=sent | {"temperature"})
        # Without the address, since a server that is started again often gets another.
        self.identity: dict[str, Any] = {
            "model": model,
            "prompt": prompt.identity(),
            "sampling": self._sampling,
        }

    def ask(self, questions: Iterable[ChatRequest]) -> Iterator[tuple[ChatRequest, ChatReply | Failure]]:
        pending = iter(questions)
        with Caller(self._settings) as caller:
            # Places are refilled only as outcomes are taken, so a kill loses at most `concurrency` replies.
            workers = Workers(partial(self._outcome, caller), self._settings.concurrency)
            while True:
                for question in islice(pending, workers.free):
                    workers.start(question)
                if workers.idle:
                    return
                yield workers.take()

    def _body(self, question: ChatRequest) -> dict[str, Any]:
        messages = prompts.messages(question.problem, self._prompt, str)
        body = {"model": self._model, "messages": messages, **self._sampling}
        if "seed" in body:
            # Under one seed, all the samples of a problem would be the same.
            body["seed"] = zlib.crc32(f"{body['seed']} {question.sample}".encode()) >> 1
        if self._prompt.chat_arguments:
            body["chat_template_kwargs"] = self._prompt.chat_arguments
        return body

    def _outcome(self, caller: Caller, question: ChatRequest) -> ChatReply | Failure:
        body = self._body(question)
        try:
            return caller.persist(lambda: self._interpret(caller.send(self._url, self._key, body)))
        except Transient as fault:
            if fault.reason == UNREACHABLE:
                where = self._url.netloc.decode()
                raise AnabranchError(f"Cannot reach the endpoint at {where}: {fault.detail}") from None
            return Failure(fault.reason, fault.detail)

    def _interpret(self, answer: Answer) -> ChatReply | Failure:
        if answer.ok:
            return _reply(answer.content)
        code, status, said = answer.code, answer.status, answer.said
        if code in (404, 405) or 300 <= code < 400 or _UNKNOWN_MODEL.search(said):
            raise AnabranchError(
                f"The endpoint has no model '{self._model}' at {self._url.path} ({status}). {said}".rstrip()
            )
        if code == 402 or b"insufficient_quota" in answer.content:
            raise AnabranchError(f"The endpoint's account has no credit left ({status}). {said}".rstrip())
        answer.raise_if_transient()
        return Failure(status, said)


def _reply(content: bytes) -> ChatReply:
    try:
        choice = json.loads(content)["choices"][0]
        message, finish = choice["message"], choice.get("finish_reason")
        text = message.get("content") or ""
        if isinstance(text, list):
            text = "".join(part["text"] for part in text if part["type"] == "text")
        empty, thinking = not text.strip(), message.get("reasoning_content") or message.get("reasoning")
    except BAD_JSON:
        raise Transient(MALFORMED) from None
    # A model that spent its whole budget on thinking did reply, and would cost as much again.
    cut_short = finish in ("length", "content_filter")
    if empty and not cut_short:
        raise Transient("empty reply")
    return ChatReply(f"<think>{thinking}</think>{text}" if thinking else text, "length" if cut_short else "stop")
