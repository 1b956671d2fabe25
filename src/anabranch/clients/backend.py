"""The interface to an inference server, which vLLM, SGLang and llama.cpp each implement."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from httpx2 import URL

from anabranch.clients.http import MALFORMED, HttpClient, NoReplyError, RefusedError, reason_in
from anabranch.clients.keys import ApiKey
from anabranch.core.settings import Decoding
from anabranch.core.trace import LogprobKind
from anabranch.tokenizer.tokenizer import Tokenizer

MAX_GAP = 0.1
"""Two programs' log-probabilities for the same weights differ by less than this on average, even in half precision."""

Completion = Iterable[tuple[int, float]]
"""Tokens that a server writes one after another, each with its log-probability."""


@dataclass(frozen=True)
class CompletionRequest:
    """Asks a server to continue `prompt_ids` under one set of bans."""

    prompt_ids: list[int]
    max_tokens: int
    stops: frozenset[int]
    banned: frozenset[int]
    decoding: Decoding
    seed: int
    streams: bool = False
    """Whether each token is wanted as soon as it is made."""


@dataclass(frozen=True)
class Address:
    """Where a server is, and the keys that it takes."""

    url: URL
    key: ApiKey
    admin_key: ApiKey

    def __str__(self) -> str:
        return str(self.url.copy_with(query=None)).rstrip("/")

    def call(self, client: HttpClient, route: str, body: Any = None, *, admin: bool = False) -> Any:
        """POST `body` to the route, or GET it without one, and return the reply's JSON."""
        return client.send(self._url_of(route), self.admin_key if admin else self.key, body)

    def replies(self, client: HttpClient, route: str, body: Mapping[str, Any]) -> Iterator[Any]:
        """Yield the one reply to `body`, or each server-sent event if it asks for a stream."""
        if not body["stream"]:
            yield self.call(client, route, body)
            return
        unread = b""
        for chunk in client.stream(self._url_of(route), self.key, body):
            *lines, unread = (unread + chunk).split(b"\n")
            for event in (json.loads(line[5:]) for line in lines if line.startswith(b"data: {")):
                if error := event.get("error"):
                    said = self.key.printable(reason_in(error))
                    raise RefusedError(said, 400, said) if error["code"] == 400 else NoReplyError("error event", said)
                yield event
        raise NoReplyError("broken connection")  # Callers stop at the event that finishes the generation.

    def _url_of(self, route: str) -> URL:
        path, _, query = route.partition("?")
        return self.url.copy_with(path=self.url.path.rstrip("/") + path).copy_merge_params(query)


class Backend(ABC):
    """One server. `card` is its entry in `/v1/models`. Where a retry may help, methods raise `NoReplyError`.

    Every sampling field is sent, since servers fill the missing ones from the model's `generation_config.json`.
    """

    kind: ClassVar[str]
    max_gap: ClassVar[float] = MAX_GAP
    """How far its log-probabilities may be from those of the local weights, on average."""

    def __init__(self, address: Address, card: Mapping[str, Any], tokenizer: Tokenizer) -> None:
        self.address = address
        self.tokenizer = tokenizer
        self.name = str(card["id"])
        self.identity = f"{self.kind} as {self.name}"
        self.context: int | None = card.get("max_model_len")
        self.vocab_size: int | None = None

    @abstractmethod
    def complete(self, client: HttpClient, request: CompletionRequest) -> Completion:
        """The tokens may stop early, or ignore the bans and stops. An aborted generation raises an error."""

    @abstractmethod
    def logprob_kind(self, decoding: Decoding) -> LogprobKind: ...

    @abstractmethod
    def detokenize(self, client: HttpClient, ids: list[int]) -> str: ...

    @abstractmethod
    def prepare(self, client: HttpClient, training: bool) -> None:
        """Find out how the server was started. In training, refuse one that cannot be trained with."""

    def load_weights(self, client: HttpClient, folder: Path) -> None:
        """Replace the weights, and drop all that was cached from the old ones."""
        raise NotImplementedError


def sampling_fields(decoding: Decoding) -> dict[str, float]:
    """The fields that vLLM and SGLang name alike, with those that we do not use switched off."""
    unused = {"min_p": 0.0, "repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
    return {"temperature": decoding.temperature, "top_p": decoding.top_p, **unused}


def is_narrowed(decoding: Decoding) -> bool:
    return bool(decoding.top_k) or decoding.top_p < 1


def parse_completion(pairs: Any) -> Completion:
    """Check that a reply holds pairs of a token id and a log-probability."""
    completion = [(token, float(logprob)) for token, logprob in pairs]
    if not all(type(token) is int and token >= 0 and -math.inf < logprob < 1e-3 for token, logprob in completion):
        raise NoReplyError(MALFORMED, "it should hold token ids and log-probabilities")
    return completion
