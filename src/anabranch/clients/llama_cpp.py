"""llama.cpp's server, through its own `/completion`.

It stops at strings and not at ids, and it leaves out the probability of a token that completes a stop string or ends
inside a character. We ask for those probabilities afterwards, which its prompt cache makes cheap.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from anabranch.clients.backend import Address, Backend, Completion, CompletionRequest, is_narrowed, parse_completion
from anabranch.clients.http import HttpClient, NoReplyError
from anabranch.core.settings import Decoding
from anabranch.core.trace import LogprobKind
from anabranch.engine.sampler import filters_of, sample_tokens
from anabranch.errors import AnabranchError
from anabranch.tokenizer.tokenizer import Tokenizer

_SHORT_LIST = 64
_STREAMED_TOKENS = 16  # Its own stream omits the tokens that end inside a character, so we ask for a few at a time.
_NOT_UTF8 = "Failed to parse input"


class LlamaCpp(Backend):
    kind = "llama.cpp"
    max_gap = 0.5  # Its weights are usually quantised.

    def __init__(self, address: Address, card: Mapping[str, Any], tokenizer: Tokenizer) -> None:
        super().__init__(address, card, tokenizer)
        meta = card.get("meta") or {}
        # The size tells one quantisation from another.
        self.identity += f" of {meta.get('size')} bytes"
        self.context = meta.get("n_ctx")
        self.vocab_size = meta.get("n_vocab")
        self._size = self.vocab_size or tokenizer.size

    def complete(self, client: HttpClient, request: CompletionRequest) -> Completion:
        count = min(request.max_tokens, _STREAMED_TOKENS) if request.streams else request.max_tokens
        reply = self._post(client, request, n_predict=count)
        if not reply:  # Then the next token is sampled here.
            logits = self._logits(client, request)
            [token], [logprob] = sample_tokens(logits[None], filters_of([request.decoding]), [[request.seed]])
            return parse_completion([(token, self._look_up(client, request, token) if self._raw(request) else logprob)])
        if reply["stop_type"] not in ("eos", "word", "limit"):
            raise NoReplyError("aborted generation")
        tokens = reply["tokens"]
        completion = []
        for i, row in enumerate(_aligned(tokens, reply.get("completion_probabilities", []))):
            if row is None:
                logprob = self._look_up(client, replace(request, prompt_ids=request.prompt_ids + tokens[:i]), tokens[i])
            else:
                logprob = _logprob(row)
            completion.append((tokens[i], logprob))
        return parse_completion(completion)

    def logprob_kind(self, decoding: Decoding) -> LogprobKind:
        """It can report them before all of its samplers or after all. After top-k or top-p they say little."""
        return "tempered" if decoding.temperature and not is_narrowed(decoding) else "raw"

    def detokenize(self, client: HttpClient, ids: list[int]) -> str:
        return self.address.call(client, "/detokenize", {"model": self.name, "tokens": ids})["content"]

    def prepare(self, client: HttpClient, training: bool) -> None:
        if training:
            raise AnabranchError(f"llama.cpp, at {self.address}, cannot take new weights. Train with vLLM or SGLang.")

    def _raw(self, request: CompletionRequest) -> bool:
        return self.logprob_kind(request.decoding) == "raw"

    def _post(self, client: HttpClient, request: CompletionRequest, **changes: Any) -> dict[str, Any]:
        """The reply is empty if its text is not UTF-8, as when a completion starts inside a character."""
        tag_of = self.tokenizer.grammar.tag_of
        stops = [tag_of[token] for token in sorted(request.stops) if token in tag_of]
        body = {
            "model": self.name,
            "prompt": request.prompt_ids,
            "stop": stops,
            # A tag that is a special token has no text to stop at, unless it is named here.
            "preserved_tokens": stops,
            "logit_bias": [[token, False] for token in sorted(request.banned)],
            "seed": request.seed,
            # Only these, and in the local engine's order.
            "samplers": ["temperature", "top_k", "top_p"],
            "mirostat": 0,
            "dynatemp_range": 0,
            "temperature": request.decoding.temperature,
            "top_k": request.decoding.top_k,
            "top_p": request.decoding.top_p,
            "cache_prompt": True,
            "return_tokens": True,
            "n_probs": 1,
            "post_sampling_probs": not self._raw(request),
            "response_fields": ["tokens", "completion_probabilities", "stop_type"],
        }
        try:
            return self.address.call(client, "/completion", body | changes)
        except NoReplyError as error:
            if _NOT_UTF8 not in error.detail:
                raise
            return {}

    def _look_up(self, client: HttpClient, request: CompletionRequest, token: int) -> float:
        """The log-probability of `token` after the request's prompt. Most tokens are among the likeliest few."""
        if self._raw(request):
            listed = self._likeliest(client, request, _SHORT_LIST)
            return listed[token] if token in listed else self._likeliest(client, request)[token]
        reply = self._post(client, request, n_predict=1, stop=[], n_probs=_SHORT_LIST)
        for row in reply.get("completion_probabilities", []):
            for entry in row["top_probs"]:
                if entry["id"] == token:
                    return _logprob(entry)
        return self._logits(client, request).log_softmax(0)[token].item()

    def _likeliest(self, client: HttpClient, request: CompletionRequest, count: int | None = None) -> dict[int, float]:
        """Raw log-probabilities, by default of all tokens. They come only with a whole character, so we force one."""
        changes = {"n_predict": 1, "stop": [], "logit_bias": [[self.tokenizer.grammar.newline[0], 1000]]}
        reply = self._post(client, request, n_probs=count or self._size, post_sampling_probs=False, **changes)
        return {entry["id"]: _logprob(entry) for entry in reply["completion_probabilities"][0]["top_logprobs"]}

    def _logits(self, client: HttpClient, request: CompletionRequest) -> Tensor:
        """The next token's logits [V], after bans and temperature."""
        listed = self._likeliest(client, request)
        logits = torch.full((self._size,), -math.inf)
        logits[list(listed)] = torch.tensor(list(listed.values()))
        logits[list(request.banned)] = -math.inf
        return logits / (request.decoding.temperature or 1)


def _logprob(row: Mapping[str, Any]) -> float:
    return math.log(row["prob"]) if "prob" in row else row["logprob"]


def _aligned(tokens: Sequence[int], rows: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any] | None]:
    """Find each token's row, or None. If a row could belong to either of two equal tokens, neither gets it."""

    def match(tokens: Iterable[int], waiting: list[Mapping[str, Any]]) -> list[Mapping[str, Any] | None]:
        return [waiting.pop() if waiting and waiting[-1]["id"] == token else None for token in tokens]

    earliest = match(tokens, list(rows)[::-1])
    latest = match(reversed(tokens), list(rows))[::-1]
    return [first if first is last else None for first, last in zip(earliest, latest, strict=True)]
