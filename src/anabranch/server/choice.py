"""One choice as a client reads it: in reading order, and cut at its first stop string."""

from bisect import bisect_left
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from anabranch.core.trace import Trace
from anabranch.engine.sequence import Sequence
from anabranch.engine.stream import Piece, ReadingOrder, Token, TokenCounts, TokenStream, joined
from anabranch.tokenizer.call_syntax import Asked
from anabranch.tokenizer.detokenizer import settled_length
from anabranch.tokenizer.tokenizer import Tokenizer


class Delta(NamedTuple):
    """What a choice has gained since its last delta. Those of different choices sort by `choice`."""

    choice: int
    text: str
    tokens: list[tuple[int, Token]]
    """The tokens that make up `text`, each after its offset in the choice's whole text."""
    pieces: list[Piece]
    """What was written in every path, including the paths that `text` has not reached yet."""
    finish: str | None
    trace: Trace | None = None
    """The last delta has this, with the text that the client gets."""
    counts: TokenCounts = TokenCounts()
    """The last delta counts the tokens up to the stop string, however far later paths had got."""
    fields: dict[str, Any] | None = None
    """What else the client is told of the choice, such as a strategy's decision."""
    tool_calls: tuple[Asked, ...] = ()
    """The calls of the client's tools that the response ended with. They are not in its text."""


class ChoiceStream:
    """Call `read` after every step in which the sequence advanced, and `take` whenever a delta is wanted."""

    def __init__(self, index: int, sequence: Sequence, tokenizer: Tokenizer, stop: list[str], opening: str) -> None:
        self.finish: Literal["stop", "length"] | None = None
        self._index = index
        self._tokenizer = tokenizer
        self._stream = TokenStream(sequence, tokenizer, opening)
        self._stop = stop
        self._order = ReadingOrder()
        self._text = ""
        self._tokens: list[tuple[int, Token]] = []
        self._pieces: list[Piece] = []
        self._taken = 0
        toolbox, syntax = sequence.request.problem.toolbox, tokenizer.call_syntax
        self._call_openings = [syntax.opening] if toolbox and toolbox.handed_back and syntax else []
        self._turn_start = 0

    def read(self) -> None:
        new = self._stream.read()
        self._pieces += [token.piece for token in new if token.piece]
        for token in self._order.add(new):
            offset = len(self._text)
            self._tokens.append((offset, token))
            self._text += token.text
            if token.record.role.part != "main" or (token.piece and token.piece.part == "thinking"):
                self._turn_start = len(self._text)
            found = [self._text.find(stop, max(offset - len(stop), 0)) for stop in self._stop]
            if stops := [start for start in found if start >= 0]:
                self._text, self.finish = self._text[: min(stops)], "stop"
                return
        if self._stream.sequence.finished:
            self.finish = self._stream.sequence.response.finish

    def take(self) -> Delta:
        """Text is held back while a stop string may begin in it, or it may be a call for the client."""
        episode = self._stream.sequence.episode
        calls = tuple(episode.handed_back) if episode else ()
        start, awaited = self._taken, self._stop + self._call_openings
        end = len(self._text) if self.finish else settled_length(self._text, awaited)
        if (calls or not self.finish) and self._call_openings:
            opened = self._text.find(self._call_openings[0], self._turn_start)
            end = max(min(end, opened), start) if opened >= 0 else end
        first, last = (bisect_left(self._tokens, offset, key=lambda pair: pair[0]) for offset in (start, end))
        delta = Delta(self._index, self._text[start:end], self._tokens[first:last], joined(self._pieces), self.finish)
        self._taken, self._pieces = end, []
        if not self.finish:
            return delta
        trace = replace(self._stream.sequence.trace(self._tokenizer), text=self._text, finish=self.finish)
        counts = TokenCounts.of([token for _, token in self._tokens])
        return delta._replace(trace=trace, counts=counts, tool_calls=calls)
