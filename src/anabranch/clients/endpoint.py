"""A `Chat` on any server that speaks OpenAI's chat completions."""

import re
import threading
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from anabranch.clients import http
from anabranch.clients.chat import ChatReply, ChatRequest, Failure
from anabranch.clients.http import HttpClient, HttpResponse, TransientError
from anabranch.core.progress import log
from anabranch.core.settings import PENALTIES, EndpointSettings, Prompt, Sampling
from anabranch.errors import AnabranchError
from anabranch.storage.identity import Identity
from anabranch.tokenizer import prompts

_SENT_IF_GIVEN = {"max_tokens", "max_critical_tokens", "min_tokens", "stop", "top_k", "top_p", "seed", *PENALTIES}
_ROUTE = "/chat/completions"
_FINISHED = ("stop", "eos", "eos_token", "end_turn", "stop_sequence", "complete")
_OUT_OF_TOKENS = ("length", "max_tokens", "model_length")

# Endpoints share no codes for these errors, so they are told by their words.
_UNKNOWN_MODEL = re.compile(
    r"(unknown|invalid|no such) model|not a valid model|\bmodel\b.{0,120}not (exist|found)", re.I
)
_UNSUPPORTED = re.compile(
    r"unsupported|not support|unrecogni[sz]ed|unknown|deprecated|not permitted|only .+ allowed", re.I
)
_ABOUT_THE_KEY = re.compile(r"^$|api.?key|(?<!\[)\bkey\b|credential|authenticat|permission", re.I)
_NO_ROOM_TO_ANSWER = "output limit was reached"


class EndpointChat:
    """It sends the temperature, and those other sampling fields that `sampling` sets, unless the model rejects them."""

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
        sent = sampling.model_fields_set & _SENT_IF_GIVEN
        self._sampling = {key: value for key, value in sampling if key in sent or key == "temperature"}
        self._rejected: set[str] = set()
        self._rejecting = threading.Lock()
        # The address is left out, since a server that is started again often gets another.
        described = {"model": model, "prompt": prompt.identity(), "sampling": self._sampling}
        self.identity = Identity(described)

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

    def _outcome(self, client: HttpClient, question: ChatRequest) -> ChatReply | Failure:
        try:
            return client.retry(lambda: self._interpret(self._send(client, question)))
        except TransientError as error:
            if error.reason == http.UNREACHABLE:
                where = self._url.netloc.decode()
                raise AnabranchError(f"Cannot reach the endpoint at {where}: {error.detail}") from None
            return Failure(error.reason, error.detail)

    def _send(self, client: HttpClient, question: ChatRequest) -> HttpResponse:
        """If the model rejects a sampling field, as OpenAI's reasoning models do, ask again without it."""
        while True:
            body = self._body(question)
            response = client.send(self._url, self._key, body)
            if response.code not in (400, 422) or not _UNSUPPORTED.search(response.message):
                return response
            rejected = body.keys() & self._sampling.keys() & set(re.findall(r"\w+", response.message))
            if not rejected:
                return response
            with self._rejecting:
                for field in rejected - self._rejected - {"max_tokens"}:
                    log.warning(f"Going on without {field}, which {self._model} rejects ({response}).")
                self._rejected |= rejected

    def _body(self, question: ChatRequest) -> dict[str, Any]:
        messages = prompts.messages(question.problem, self._prompt, str)
        body: dict[str, Any] = {"model": self._model, "messages": messages}
        for field, value in self._sampling.items():
            if field not in self._rejected:
                body[field] = value
            elif field == "max_tokens":  # A limit is never dropped, since tokens cost money.
                body["max_completion_tokens"] = value
        if "seed" in body:
            # Under one seed, all the samples of a problem would be the same.
            body["seed"] = zlib.crc32(f"{body['seed']} {question.sample}".encode()) >> 1
        if self._prompt.chat_arguments:
            body["chat_template_kwargs"] = self._prompt.chat_arguments
        return body

    def _interpret(self, response: HttpResponse) -> ChatReply | Failure:
        """An error that every request would meet stops the job. Any other is this request's alone."""
        if response.ok:
            return _reply(response)
        code, message = response.code, response.message
        # A 403 may also mean that moderation flagged this one input.
        if code == 401 or (code == 403 and _ABOUT_THE_KEY.search(message)):
            raise self._key.refused(response)
        if (
            code in (404, 405)
            or 300 <= code < 400
            or "model_not_found" in response.text
            or _UNKNOWN_MODEL.search(message)
        ):
            raise AnabranchError(f"The endpoint has no model '{self._model}' at {self._url.path} ({response}).")
        if code == 402 or "insufficient_quota" in response.text:
            raise AnabranchError(f"The endpoint's account has no credit left ({response}).")
        if _NO_ROOM_TO_ANSWER in message:
            return ChatReply("", "length")
        response.raise_if_transient()
        return Failure(response.status, message)


def _reply(response: HttpResponse) -> ChatReply | Failure:
    """A reply is kept only if it is known to have finished, or to have used up its tokens."""
    try:
        choice = response.body["choices"][0]
        finish = (choice.get("finish_reason") or "stop").lower()
        message = choice.get("message") or {}
        text = message.get("content") or ""
        if isinstance(text, list):
            text = "".join(part["text"] for part in text if part["type"] == "text")
        empty = not text.strip()
    except http.BAD_JSON:
        raise TransientError(http.MALFORMED, response.message) from None
    if message.get("refusal") or finish == "content_filter":
        return Failure("refused", response.key.printable(str(message.get("refusal") or finish)))
    if thinking := message.get("reasoning_content") or message.get("reasoning"):
        text = f"<think>{thinking}</think>{text}"
    # A model that spent its whole budget on thinking did reply, and would cost as much again.
    if finish in _OUT_OF_TOKENS:
        return ChatReply(text, "length")
    if finish not in _FINISHED:
        raise TransientError("unfinished reply", response.key.printable(f"finish_reason is '{finish}'"))
    if empty:
        raise TransientError("empty reply")
    return ChatReply(text)
