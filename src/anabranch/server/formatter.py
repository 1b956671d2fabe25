"""Formats deltas as OpenAI's objects: whole completions, and the chunks of a stream."""

import json
import time
import uuid
from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from typing import Any

from anabranch.core.decision import Candidate, Decision
from anabranch.engine.request import Request
from anabranch.engine.sequence import Alternatives
from anabranch.engine.stream import ThinkingReader, Token
from anabranch.server.bodies import ChatBody, TextBody
from anabranch.server.choice import Delta
from anabranch.server.deployment import Deployment
from anabranch.strategies.interface import weight
from anabranch.tokenizer.call_syntax import Asked

Json = dict[str, Any]


class ResponseFormatter:
    """Formats the answer to one body. `request` is that of its first response."""

    def __init__(self, deployment: Deployment, body: ChatBody | TextBody, request: Request) -> None:
        self._body = body
        self._chat = isinstance(body, ChatBody)
        self.opening = deployment.open_thinking(body) if isinstance(body, ChatBody) else ""
        self._reader_of = cache(lambda choice: ThinkingReader(self.opening, request.tag_names))
        self._hidden = deployment.model.tokenizer.hidden
        self._bytes_of = cache(deployment.model.tokenizer.bytes_of)
        chat_object = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head: Json = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_object if self._chat else "text_completion",
            "created": int(time.time()),
            "model": deployment.name,
            "seed": request.sampling.seed,
            "room": deployment.room(request),
        }
        if warning := deployment.warning(request, body):
            self._head["warning"] = warning

    def openings(self, choices: int) -> list[str]:
        """What a stream says of each choice before its text."""
        first = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._encode({"choices": [{"index": index} | first]}) for index in range(choices) if self._chat]

    def answer(self, deltas: Sequence[Delta], usage: Json | None = None) -> str:
        """A whole answer, or one chunk of a stream."""
        return self._encode({"choices": list(map(self._choice, deltas))} | ({"usage": usage} if usage else {}))

    def decision(self, decision: Decision, tally: list[list[Candidate]], responses: Sequence[Delta]) -> Json:
        """The fields that a strategy adds to its one choice. `responses` has the whole of each candidate."""
        return {
            "candidates": [
                asdict(candidate) | {"finish_reason": response.finish} | self._pieces(response)
                for candidate, response in zip(decision.candidates, responses, strict=True)
            ],
            "winner": decision.winner,
            "tally": [{"answer": same[0].extracted, "votes": len(same), "weight": weight(same)} for same in tally],
        }

    def _encode(self, fields: Json) -> str:
        """Use ASCII only, so that no client splits an event at a Unicode separator, and no terminal sees escapes."""
        return json.dumps(self._head | fields, separators=(",", ":"))

    def _choice(self, delta: Delta) -> Json:
        choice: Json = {"index": delta.choice, "logprobs": None, "finish_reason": delta.finish}
        if self._chat:
            thinking, content = self._reader_of(delta.choice).add(delta.text, last=bool(delta.finish))
            # vLLM's clients read the first name, and those of SGLang and llama.cpp the second.
            said: Json = {"content": content} | dict.fromkeys(
                ["reasoning", "reasoning_content"] if thinking else [], thinking
            )
            if delta.tool_calls and isinstance(self._body, ChatBody):
                calls = delta.tool_calls if self._body.parallel_tool_calls else delta.tool_calls[:1]
                said |= {"content": content or None, "tool_calls": [_tool_call(*each) for each in enumerate(calls)]}
                choice["finish_reason"] = "tool_calls"
            choice |= {"delta": said} if self._body.stream else {"message": {"role": "assistant"} | said}
        else:
            choice["text"] = delta.text
        if self._body.alternatives is not None:
            shown = [(offset, token) for offset, token in delta.tokens if token.id not in self._hidden]
            choice["logprobs"] = self._chat_logprobs(shown) if self._chat else self._text_logprobs(shown)
        return choice | self._pieces(delta) | (delta.fields or {})

    def _pieces(self, delta: Delta) -> Json:
        return {"pieces": [piece._asdict() for piece in delta.pieces]} if self._body.stream_paths else {}

    def _chat_logprobs(self, tokens: Sequence[tuple[int, Token]]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            return {"token": self._name(token), "logprob": logprob, "bytes": list(self._bytes_of(token))}

        content = [
            entry(token.id, token.logprob or 0.0) | {"top_logprobs": [entry(*pair) for pair in self._top(token)]}
            for _, token in tokens
        ]
        return {"content": content, "refusal": None}

    def _text_logprobs(self, placed: Sequence[tuple[int, Token]]) -> Json:
        tokens = [token for _, token in placed]
        return {
            "tokens": [self._name(token.id) for token in tokens],
            "token_logprobs": [token.logprob or 0.0 for token in tokens],
            "top_logprobs": [{self._name(other): logprob for other, logprob in self._top(token)} for token in tokens],
            "text_offset": [offset for offset, _ in placed],
        }

    def _top(self, token: Token) -> Alternatives:
        """A forced token was certain, and clients need a number for it."""
        return [(token.id, 0.0)] if token.logprob is None and self._body.alternatives else token.alternatives

    def _name(self, token: int) -> str:
        return self._bytes_of(token).decode(errors="backslashreplace")


def _tool_call(index: int, call: Asked) -> Json:
    """Mistral's templates take an id of nine characters and no other."""
    function = {"name": call.name, "arguments": json.dumps(call.arguments)}
    return {"index": index, "id": uuid.uuid4().hex[:9], "type": "function", "function": function}
