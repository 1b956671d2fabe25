"""One choice as a client reads it: in reading order, and cut at its first stop string."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from anabranch.engine.stream import Piece, ReadingOrder, Tally, Token, pieces
from anabranch.tokenizer.tokenizer import settled_length


class Delta(NamedTuple):
    """What a step added to a choice."""

    choice: int
    text: str
    tokens: list[Token]
    """Those of `text`."""
    pieces: list[Piece]
    """What the step wrote in every path, whether or not reading has got there."""
    finish: str | None


class Reply:
    """`tally` counts what was read up to the stop, so it does not depend on how far other paths had got by then."""

    def __init__(self, choice: int, stop: Sequence[str]) -> None:
        self.tally = Tally()
        self._choice = choice
        self._stop = stop
        self._order = ReadingOrder()
        self._text = ""  # read, and held back because a stop string may begin in it
        self._tokens: deque[tuple[int, Token]] = deque()  # likewise, each with its offset in the whole text
        self._sent = 0

    def add(self, made: Sequence[Token], finish: str | None) -> Delta:
        for token in self._order.add(made):
            self.tally.add(token)
            self._tokens.append((self._sent + len(self._text), token))
            self._text += token.text
            if found := [at for stop in self._stop if (at := self._text.find(stop)) >= 0]:
                return self._send(min(found), made, "stop")
        return self._send(len(self._text) if finish else settled_length(self._text, self._stop), made, finish)

    def _send(self, length: int, made: Sequence[Token], finish: str | None) -> Delta:
        text, self._text = self._text[:length], self._text[length:]
        self._sent += length
        tokens = []
        while self._tokens and self._tokens[0][0] < self._sent:
            tokens.append(self._tokens.popleft()[1])
        return Delta(self._choice, text, tokens, pieces(made), finish)
