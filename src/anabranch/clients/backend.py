"""What is asked of a server, whichever program it is."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import httpx

from anabranch.clients.http import MALFORMED, Caller, Key, Transient
from anabranch.core.settings import Decoding
from anabranch.core.trace import LogprobKind
from anabranch.errors import AnabranchError
from anabranch.tokenizer.tokenizer import Tokenizer

Piece = list[tuple[int, float]]
"""Tokens that a server wrote one after another, each with its log-probability."""


@dataclass(frozen=True)
class Order:
    """A piece to write: a run of tokens under one set of bans."""

    context: list[int]
    tokens: int
    """The most that it may have."""
    stops: frozenset[int]
    banned: frozenset[int]
    decoding: Decoding
    seed: int


class Refusal(AnabranchError):
    """A server will not do what it was asked, however often."""


@dataclass(frozen=True)
class Address:
    url: httpx.URL
    key: Key
    admin_key: Key

    def __str__(self) -> str:
        return str(self.url.copy_with(query=None)).rstrip("/")

    def call(self, caller: Caller, route: str, body: Any = None, *, admin: bool = False) -> Any:
        """The reply's JSON, or None for an empty one."""
        path, _, query = route.partition("?")
        url = self.url.copy_with(path=self.url.path.rstrip("/") + path).copy_merge_params(query)
        answer = caller.send(url, self.admin_key if admin else self.key, body)
        answer.raise_if_transient()
        if not answer.ok:
            raise Refusal(f"The server at {self} refused {path} ({answer.status}). {answer.said}".rstrip())
        return json.loads(answer.content or "null")


class Server(ABC):
    """A server that has said what it serves. Methods raise `Transient`, or one of `BAD_JSON`, where a retry may help.

    Every sampling field is sent, since servers fill the missing ones from the model's `generation_config.json`.
    """

    kind: ClassVar[str]

    def __init__(self, address: Address, card: Mapping[str, Any], tokenizer: Tokenizer) -> None:
        self.address, self.tokenizer = address, tokenizer
        self.name = str(card["id"])
        self.identity = f"{self.kind} as {self.name}"
        self.context: int | None = card.get("max_model_len")
        self.rows: int | None = None

    @abstractmethod
    def write(self, caller: Caller, order: Order) -> Piece:
        """It may stop early or break the order, but is never what is left of an aborted generation."""

    @abstractmethod
    def logprob_kind(self, decoding: Decoding) -> LogprobKind: ...

    @abstractmethod
    def text_of(self, caller: Caller, ids: list[int]) -> str: ...

    def examine(self, caller: Caller) -> None:  # noqa: B027 (most servers have nothing to hide)
        """Find out what the list of models does not tell."""

    def check_trainable(self) -> None:  # noqa: B027 (most servers can be trained with)
        """Refuse a server that cannot take new weights, or report the distribution that it sampled."""

    def load(self, caller: Caller, folder: Path) -> None:
        """Replace the weights, and drop all that was cached from the old ones."""
        raise NotImplementedError


def is_narrowed(decoding: Decoding) -> bool:
    return bool(decoding.top_k) or decoding.top_p < 1


def checked(pairs: Any) -> Piece:
    """A reply's pairs of id and log-probability, once they have proved to be that."""
    piece = [(token, float(logprob)) for token, logprob in pairs]
    if not all(type(token) is int and token >= 0 and -math.inf < logprob < 1e-3 for token, logprob in piece):
        raise Transient(MALFORMED, "it holds what are not ids and log-probabilities")
    return piece
