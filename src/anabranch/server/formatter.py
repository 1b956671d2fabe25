"""Formats deltas as OpenAI's objects: whole completions, and the chunks of a stream."""

import time
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import cache
from typing import Any

from anabranch.engine.request import Request, no_room_to_fork
from anabranch.engine.sequence import Alternatives
from anabranch.engine.stream import Token
from anabranch.server.bodies import Body, ChatBody
from anabranch.server.choice import Delta
from anabranch.server.engine_loop import Usage
from anabranch.tokenizer.tokenizer import Tokenizer

Json = dict[str, Any]


class ResponseFormatter:
    """Formats the answer to one body. `requests` has the engine's request for each response."""

    def __init__(self, body: Body, requests: list[Request], tokenizer: Tokenizer, model: str) -> None:
        self.body = body
        self.requests = requests
        self._choices = 1 if body.strategy else len(requests)
        self._chat = isinstance(body, ChatBody)
        self._hidden = tokenizer.hidden
        self._bytes_of = cache(tokenizer.bytes_of)
        self._offsets: Counter[int] = Counter()
        chat_object = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head: Json = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_object if self._chat else "text_completion",
            "created": int(time.time()),
            "model": model,
            "seed": requests[0].sampling.seed,
        }
        if warning := no_room_to_fork(tokenizer.grammar, requests[0].sampling):
            self._head["warning"] = warning

    def whole(self, deltas: Iterable[Delta], usage: Usage) -> Json:
        by_choice: list[list[Delta]] = [[] for _ in range(self._choices)]
        for delta in deltas:
            by_choice[delta.choice].append(delta)
        choices = []
        for index, own in enumerate(by_choice):
            text = "".join(delta.text for delta in own)
            tokens = [token for delta in own for token in delta.tokens]
            choices.append(self._choice(Delta(index, text, tokens, [], own[-1].finish, own[-1].decision)))
        return self._head | {"choices": choices, "usage": _usage(usage)}

    def opening(self) -> Iterator[Json]:
        if self._chat:
            first = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
            for index in range(self._choices):
                yield self._head | {"choices": [{"index": index} | first]}

    def chunks(self, deltas: Iterable[Delta]) -> Iterator[Json]:
        for delta in deltas:
            if delta.text or delta.finish or (self.body.stream_paths and delta.pieces):
                yield self._head | {"choices": [self._choice(delta)]}

    def closing(self, usage: Usage) -> list[Json]:
        wanted = self.body.stream_options.include_usage
        return [self._head | {"choices": [], "usage": _usage(usage)}] if wanted else []

    def _choice(self, delta: Delta) -> Json:
        choice: Json = {"index": delta.choice, "logprobs": None, "finish_reason": delta.finish}
        if not self._chat:
            choice["text"] = delta.text
        elif self.body.stream:
            choice["delta"] = {"content": delta.text}
        else:
            choice["message"] = {"role": "assistant", "content": delta.text}
        if self.body.alternatives is not None:
            shown = [token for token in delta.tokens if token.id not in self._hidden]
            choice["logprobs"] = self._chat_logprobs(shown) if self._chat else self._text_logprobs(shown, delta.choice)
        if self.body.stream_paths:
            choice["pieces"] = [piece._asdict() for piece in delta.pieces]
        if delta.decision:
            choice["candidates"] = [asdict(each) for each in delta.decision.candidates]
            choice["winner"] = delta.decision.winner
        return choice

    def _chat_logprobs(self, tokens: Sequence[Token]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            return {"token": self._name(token), "logprob": logprob, "bytes": list(self._bytes_of(token))}

        content = [
            entry(token.id, token.logprob or 0.0) | {"top_logprobs": [entry(*pair) for pair in self._top(token)]}
            for token in tokens
        ]
        return {"content": content, "refusal": None}

    def _text_logprobs(self, tokens: Sequence[Token], choice: int) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[choice])
            self._offsets[choice] += len(token.text)
        return {
            "tokens": [self._name(token.id) for token in tokens],
            "token_logprobs": [token.logprob or 0.0 for token in tokens],
            "top_logprobs": [{self._name(other): logprob for other, logprob in self._top(token)} for token in tokens],
            "text_offset": offsets,
        }

    def _top(self, token: Token) -> Alternatives:
        """A forced token was certain, and clients need a number for it."""
        return [(token.id, 0.0)] if token.logprob is None and self.body.alternatives else token.alternatives

    def _name(self, token: int) -> str:
        return self._bytes_of(token).decode(errors="backslashreplace")


def _usage(usage: Usage) -> Json:
    return usage._asdict() | {"total_tokens": usage.prompt_tokens + usage.completion_tokens}
