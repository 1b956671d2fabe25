"""One choice as a client reads it: in reading order, and cut at its first stop string."""

from collections import deque
from typing import NamedTuple

from anabranch.core.decision import Decision
from anabranch.engine.stream import Piece, ReadingOrder, Token, TokenCounts, TokenStream
from anabranch.tokenizer.detokenizer import settled_length


class Delta(NamedTuple):
    """What a step added to a choice."""

    choice: int
    text: str
    tokens: list[Token]
    """The tokens that make up `text`."""
    pieces: list[Piece]
    """What the step wrote in every path, including the paths that `text` has not reached yet."""
    finish: str | None
    decision: Decision | None = None
    """Under a strategy, the last delta has this."""


class ChoiceStream:
    """`counts` covers the tokens up to the stop string, so it does not depend on how far later paths had got."""

    def __init__(self, index: int, stream: TokenStream, stop: list[str]) -> None:
        self.counts = TokenCounts()
        self._index = index
        self._stream = stream
        self._stop = stop
        self._order = ReadingOrder()
        # Text is held back while a stop string may begin in it. Each held token has its offset in the whole text.
        self._held_text = ""
        self._held_tokens: deque[tuple[int, Token]] = deque()
        self._sent = 0

    def read(self) -> Delta:
        new = self._stream.read()
        for token in self._order.add(new):
            self.counts.add(token)
            self._held_tokens.append((self._sent + len(self._held_text), token))
            self._held_text += token.text
            stops = [self._held_text.index(stop) for stop in self._stop if stop in self._held_text]
            if stops:
                return self._send(min(stops), new, "stop")
        if self._stream.sequence.finished:
            return self._send(len(self._held_text), new, self._stream.sequence.response.finish)
        return self._send(settled_length(self._held_text, self._stop), new, None)

    def _send(self, length: int, new: list[Token], finish: str | None) -> Delta:
        text, self._held_text = self._held_text[:length], self._held_text[length:]
        self._sent += length
        tokens = []
        while self._held_tokens and self._held_tokens[0][0] < self._sent:
            tokens.append(self._held_tokens.popleft()[1])
        return Delta(self._index, text, tokens, [token.piece for token in new if token.piece], finish)
