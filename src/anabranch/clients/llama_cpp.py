"""llama.cpp's server, through its own `/completion`.

It thinks in text. It stops at strings and not at ids, and leaves out the probability of a token that completes a stop
string or ends inside a character. Those are asked for afterwards, from the prompt cache.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from anabranch.clients.backend import Address, Order, Piece, Server, checked, is_narrowed
from anabranch.clients.http import Caller, Transient
from anabranch.core.settings import Decoding
from anabranch.core.trace import LogprobKind
from anabranch.engine.sampler import draw
from anabranch.errors import AnabranchError
from anabranch.tokenizer.tokenizer import Tokenizer

_SHORT_LIST = 64
_NOT_UTF8 = "Failed to parse input"


class LlamaCpp(Server):
    kind = "llama.cpp"

    def __init__(self, address: Address, card: Mapping[str, Any], tokenizer: Tokenizer) -> None:
        super().__init__(address, card, tokenizer)
        meta = card.get("meta") or {}
        # The size tells one quantisation from another.
        self.identity += f" of {meta.get('size')} bytes"
        self.context, self.rows = meta.get("n_ctx"), meta.get("n_vocab")

    def write(self, caller: Caller, order: Order) -> Piece:
        try:
            reply = self._complete(caller, order)
        except Transient as fault:
            if _NOT_UTF8 not in fault.detail:
                raise
            # It will not return bytes that are not UTF-8, as when a piece starts inside a character. Draw one here.
            [token], [logprob] = draw(self._logits(caller, order)[None], [order.decoding], [[order.seed]])
            return checked([(token, self._look_up(caller, order, token) if self._raw(order) else logprob)])
        if reply["stop_type"] not in ("eos", "word", "limit"):
            raise Transient("aborted generation")
        tokens, rows = reply["tokens"], reply.get("completion_probabilities", [])
        piece = []
        for i, row in enumerate(_aligned(tokens, rows)):
            if row is None:
                logprob = self._look_up(caller, replace(order, context=order.context + tokens[:i]), tokens[i])
            else:
                logprob = _logprob(row)
            piece.append((tokens[i], logprob))
        return checked(piece)

    def logprob_kind(self, decoding: Decoding) -> LogprobKind:
        """It reports them from before all of its samplers or after all, and after a narrowing one they say little."""
        return "tempered" if decoding.temperature and not is_narrowed(decoding) else "raw"

    def text_of(self, caller: Caller, ids: list[int]) -> str:
        return self.address.call(caller, "/detokenize", {"model": self.name, "tokens": ids})["content"]

    def check_trainable(self) -> None:
        raise AnabranchError(f"llama.cpp, at {self.address}, cannot take new weights. Train with vLLM or SGLang.")

    def _raw(self, order: Order) -> bool:
        return self.logprob_kind(order.decoding) == "raw"

    def _complete(self, caller: Caller, order: Order, **changes: Any) -> dict[str, Any]:
        tag_of = self.tokenizer.grammar.tag_of
        stops = [tag_of[token] for token in sorted(order.stops) if token in tag_of]
        body = {
            "model": self.name,
            "prompt": order.context,
            "n_predict": order.tokens,
            "stop": stops,
            # A tag that is a special token has no text to stop at, unless it is named here.
            "preserved_tokens": stops,
            "logit_bias": [[token, False] for token in sorted(order.banned)],
            "seed": order.seed,
            # Only these, and in the local engine's order.
            "samplers": ["temperature", "top_k", "top_p"],
            "mirostat": 0,
            "dynatemp_range": 0,
            "temperature": order.decoding.temperature,
            "top_k": order.decoding.top_k,
            "top_p": order.decoding.top_p,
            "cache_prompt": True,
            "return_tokens": True,
            "n_probs": 1,
            "post_sampling_probs": not self._raw(order),
            "response_fields": ["tokens", "completion_probabilities", "stop_type"],
        }
        return self.address.call(caller, "/completion", body | changes)

    def _look_up(self, caller: Caller, order: Order, token: int) -> float:
        """The log-probability of `token` after the order's context. Most are among the likeliest few."""
        if self._raw(order):
            listed = self._likeliest(caller, order, _SHORT_LIST)
            return listed[token] if token in listed else self._likeliest(caller, order)[token]
        try:
            reply = self._complete(caller, order, n_predict=1, stop=[], n_probs=_SHORT_LIST)
        except Transient as fault:
            if _NOT_UTF8 not in fault.detail:
                raise
            reply = {}
        for row in reply.get("completion_probabilities", []):
            for entry in row["top_probs"]:
                if entry["id"] == token:
                    return _logprob(entry)
        return self._logits(caller, order).log_softmax(0)[token].item()

    def _likeliest(self, caller: Caller, order: Order, count: int | None = None) -> dict[int, float]:
        """Raw log-probabilities; by default all. It lists them only beside a whole character, so one is forced."""
        changes = {"n_predict": 1, "stop": [], "logit_bias": [[self.tokenizer.grammar.newline[0], 1000]]}
        reply = self._complete(caller, order, n_probs=count or self._size, post_sampling_probs=False, **changes)
        return {entry["id"]: _logprob(entry) for entry in reply["completion_probabilities"][0]["top_logprobs"]}

    def _logits(self, caller: Caller, order: Order) -> Tensor:
        """After bans and temperature, [V]."""
        listed = self._likeliest(caller, order)
        logits = torch.full((self._size,), -math.inf)
        logits[list(listed)] = torch.tensor(list(listed.values()))
        logits[list(order.banned)] = -math.inf
        return logits / (order.decoding.temperature or 1)

    @property
    def _size(self) -> int:
        return self.rows or self.tokenizer.size


def _logprob(row: Mapping[str, Any]) -> float:
    return math.log(row["prob"]) if "prob" in row else row["logprob"]


def _aligned(tokens: Sequence[int], rows: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any] | None]:
    """Each token's row, or None. Where a repeated id leaves it open which token a row belongs to, neither gets it."""

    def match(tokens: Iterable[int], waiting: list[Mapping[str, Any]]) -> list[Mapping[str, Any] | None]:
        return [waiting.pop() if waiting and waiting[-1]["id"] == token else None for token in tokens]

    earliest, latest = match(tokens, list(rows)[::-1]), match(reversed(tokens), list(rows))[::-1]
    return [first if first is last else None for first, last in zip(earliest, latest, strict=True)]
