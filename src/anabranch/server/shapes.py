"""Deltas as OpenAI's objects: whole completions, and the chunks of a stream."""

import time
import uuid
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from anabranch.engine.stream import Alternatives, Token
from anabranch.server.bodies import Body, ChatBody
from anabranch.server.reply import Delta
from anabranch.server.worker import Usage
from anabranch.tokenizer.tokenizer import Tokenizer

Json = dict[str, Any]


class Shape:
    """Writes the answer to one request."""

    def __init__(self, body: Body, tokenizer: Tokenizer, model: str, seed: int, choices: int) -> None:
        self._body = body
        self._chat = isinstance(body, ChatBody)
        self._choices = choices
        self._hidden = tokenizer.hidden
        self._bytes_of = cache(tokenizer.bytes_of)
        self._offsets: Counter[int] = Counter()
        self._head = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": f"chat.completion{'.chunk' * body.stream}" if self._chat else "text_completion",
            "created": int(time.time()),
            "model": model,
            "seed": seed,
        }

    def whole(self, deltas: Iterable[Delta], usage: Usage) -> Json:
        grouped: list[list[Delta]] = [[] for _ in range(self._choices)]
        for delta in deltas:
            grouped[delta.choice].append(delta)
        choices = []
        for choice, own in enumerate(grouped):
            text, tokens = "".join(delta.text for delta in own), [token for delta in own for token in delta.tokens]
            choices.append(self._choice(Delta(choice, text, tokens, [], own[-1].finish)))
        return self._head | {"choices": choices, "usage": _usage(usage)}

    def opening(self) -> list[Json]:
        first = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._head | {"choices": [{"index": index} | first]} for index in range(self._choices) if self._chat]

    def chunks(self, deltas: Iterable[Delta]) -> list[Json]:
        news = (each for each in deltas if each.text or each.finish or (self._body.stream_paths and each.pieces))
        return [self._head | {"choices": [self._choice(delta)]} for delta in news]

    def closing(self, usage: Usage) -> list[Json]:
        wanted = self._body.stream_options.include_usage
        return [self._head | {"choices": [], "usage": _usage(usage)}] if wanted else []

    def _choice(self, delta: Delta) -> Json:
        choice: Json = {"index": delta.choice, "logprobs": None, "finish_reason": delta.finish}
        if not self._chat:
            choice["text"] = delta.text
        elif self._body.stream:
            choice["delta"] = {"content": delta.text}
        else:
            choice["message"] = {"role": "assistant", "content": delta.text}
        if self._body.alternatives is not None:
            shown = [token for token in delta.tokens if token.id not in self._hidden]
            choice["logprobs"] = self._chat_logprobs(shown) if self._chat else self._text_logprobs(shown, delta.choice)
        if self._body.stream_paths:
            choice["pieces"] = [piece._asdict() for piece in delta.pieces]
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
        return [(token.id, 0.0)] if token.logprob is None and self._body.alternatives else token.alternatives

    def _name(self, token: int) -> str:
        return self._bytes_of(token).decode(errors="backslashreplace")


def _usage(usage: Usage) -> Json:
    return usage._asdict() | {"total_tokens": usage.prompt_tokens + usage.completion_tokens}
