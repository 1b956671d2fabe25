"""Streaming: the tokens of a sequence as they are written, each with its text and its place in the response.

Tokens come in the order in which they are made, so those of a block's paths alternate. `ReadingOrder` puts them in the
order of the finished text. A token's `piece` has no tags, and is for a view that draws the structure itself.
"""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Literal, NamedTuple, Self

from anabranch.core.grammar import CALL_TAGS, PATH, PLAN, SUMMARY
from anabranch.core.markup import EXCHANGE_PATTERN
from anabranch.core.response import Branch
from anabranch.core.structure import TRUNK, Limit, Part, TokenRecord
from anabranch.engine.request import Request
from anabranch.engine.sequence import Alternatives, Sequence
from anabranch.tokenizer.detokenizer import Detokenizer, settled_length
from anabranch.tokenizer.thinking import tag_pattern
from anabranch.tokenizer.tokenizer import Tokenizer


class Piece(NamedTuple):
    """More text, without tags, for one part of a response. A part's first piece may be empty."""

    block: int
    part: Part | Literal["thinking"]
    path: int
    """Each item of a plan is a part of its own, with the number of its path."""
    text: str
    closed: bool
    cut: bool
    """Whether it is the runtime that closed the part, for lack of room."""
    limit: Limit | None
    """The limit that cut the part, if that is a path."""


class Token(NamedTuple):
    """One token of a response, sampled or forced."""

    id: int
    logprob: float | None
    alternatives: Alternatives
    text: str
    """What it adds to the response's text: nothing while a character is incomplete, and then all of it."""
    record: TokenRecord
    piece: Piece | None
    """This is None without text, between the parts, and in the copy of a plan's item at the start of a path."""

    @property
    def block(self) -> int:
        return self.record.role.block


Watch = Callable[[Mapping[Request, list[Token]]], None]
"""A function that is called after each step with the new tokens of every response that advanced, oldest first."""


class ThinkingReader:
    """Splits arriving text into the thinking that it starts with and the answer, and drops the tags between them.

    `opening` is the tag that the prompt has left open, if any.
    """

    def __init__(self, opening: str, tag_names: Mapping[str, str]) -> None:
        self.state = "thinking" if opening else "start"
        self._closing = opening.replace("<", "</")
        self._tags = tag_pattern(tag_names)
        self._held = ""

    def add(self, text: str, last: bool) -> tuple[str, str]:
        """Return the new thinking and the new answer. What may become a tag is held back, unless this is the last."""
        text, thinking, self._held = self._held + text, "", ""
        if self.state == "start":
            if (tag := self._tags.match(text.lstrip())) and not tag["closes"]:
                self.state, self._closing, text = "thinking", f"</{tag['name']}>", text.partition(tag[0])[2]
            elif not last and re.fullmatch(r"\s*(<\w*)?", text):
                self._held, text = text, ""
            else:
                self.state = "answer"
        if self.state == "thinking":
            thinking, closed, text = text.partition(self._closing)
            settled = len(thinking) if closed or last else settled_length(thinking, [self._closing])
            thinking, self._held = thinking[:settled], thinking[settled:]
            self.state = "gap" if closed else "thinking"
        if self.state == "gap" and (text := text.lstrip()):
            self.state = "answer"
        return thinking, text


class TokenStream:
    """Make it before the sequence's first step, and call `read` after every step in which the sequence advanced."""

    def __init__(self, sequence: Sequence, tokenizer: Tokenizer, opening: str = "") -> None:
        request = sequence.request
        self._thinking = ThinkingReader(
            opening or tokenizer.prefill(request.prompt_ids, request.tag_names), request.tag_names
        )
        self.sequence = sequence
        self._tokenizer = tokenizer
        self._paths: list[Branch] = []
        self._positions: Counter[Branch] = Counter()
        self._detokenizers = {sequence.response.trunk: Detokenizer(tokenizer)}
        self._forced_start = self._read_branches()

    def read(self) -> list[Token]:
        tokens = self._forced_start + self._read_branches()
        self._forced_start = []
        return tokens

    def _read_branches(self) -> list[Token]:
        response = self.sequence.response
        for path in set(response.paths).difference(self._detokenizers):
            self._detokenizers[path] = Detokenizer(self._tokenizer, after=response.trunk.ids[-1])
        branches = [*self._paths, response.trunk, *response.paths]  # A block may have joined or forked since.
        self._paths = list(response.paths)
        return [token for branch in branches for token in self._read_branch(branch)]

    def _read_branch(self, branch: Branch) -> Iterator[Token]:
        start, self._positions[branch] = self._positions[branch], len(branch.ids)
        for index in range(start, len(branch.ids)):
            token, record = branch.ids[index], branch.records[index]
            if record.role.branch != branch.path:  # A join has copied it from a path.
                continue
            if record.source == "outside":
                yield self._from_outside(branch, index)
                continue
            text = self._detokenizers[branch].add(token)
            last = self.sequence.finished and branch.path == TRUNK and index == len(branch.ids) - 1
            if last or token in self._tokenizer.grammar.ends:
                text += self._detokenizers[branch].flush()
            piece = _piece(text, self._tokenizer.grammar.tag_of.get(token), record)
            if record.role.part == "main":
                piece = self._sort(piece or Piece(record.role.block, "main", 0, "", False, False, None), last)
            alternatives = self.sequence.alternatives.pop((branch, index), [])
            yield Token(token, branch.logprobs[index], alternatives, text, record, piece)

    def _from_outside(self, branch: Branch, index: int) -> Token:
        """The first token of a round's results has the text of them all."""
        record, shown = branch.records[index], branch.results.get(index, "")
        results = "\n".join(result for _, result in EXCHANGE_PATTERN.findall(shown))
        piece = Piece(record.role.block, "result", record.role.path, results, True, False, None) if shown else None
        self._detokenizers[branch].skip(branch.ids[index])
        return Token(branch.ids[index], None, [], shown, record, piece)

    def _sort(self, piece: Piece, last: bool) -> Piece | None:
        """Tell thinking from the rest of the main chain."""
        was_thinking = self._thinking.state == "thinking"
        thinking, answer = self._thinking.add(piece.text, last or piece.closed)
        closed = piece.closed or (was_thinking and self._thinking.state == "gap")
        piece = piece._replace(text=thinking + answer, closed=closed)
        if not (piece.text or closed):
            return None
        return piece._replace(part="thinking") if thinking or (was_thinking and not answer) else piece


def _piece(text: str, tag: str | None, record: TokenRecord) -> Piece | None:
    part, block, path = record.role
    if not (part and text):
        return None
    tag = None if tag in CALL_TAGS else tag  # A call is shown as it was written.
    closed = tag not in (None, PLAN, PATH, SUMMARY)
    cut = closed and record.source == "runtime" and part != "main"
    return Piece(block, part, path, text.removesuffix(tag or ""), closed, cut, record.cut)


def joined(pieces: Iterable[Piece]) -> list[Piece]:
    """One piece for each part, with all its text so far. A result stays apart, and divides the part that it is in."""
    parts: defaultdict[tuple[int, str, int, int], list[Piece]] = defaultdict(list)
    results: Counter[tuple[int, int]] = Counter()
    for piece in pieces:
        results[piece.block, piece.path] += piece.part == "result"
        parts[piece.block, piece.part, piece.path, results[piece.block, piece.path]].append(piece)
    return [own[-1]._replace(text="".join(piece.text for piece in own)) for own in parts.values()]


class ReadingOrder:
    """Holds a path's tokens back until the paths before it are closed."""

    def __init__(self) -> None:
        self._waiting: defaultdict[int, deque[Token]] = defaultdict(deque)
        self._path = 1

    def add(self, tokens: Iterable[Token]) -> list[Token]:
        ready = []
        for token in tokens:
            if token.record.role.branch == TRUNK:
                ready.append(token)
                self._path = 1
                continue
            self._waiting[token.record.role.branch].append(token)
            while self._waiting[self._path]:
                ready.append(self._waiting[self._path].popleft())
                if ready[-1].piece and ready[-1].piece.closed and ready[-1].piece.part == "path":
                    self._path += 1
        return ready


class TokenCounts(NamedTuple):
    """A trace's `total_tokens`, `critical_tokens` and `cut_paths`, for a response that may end inside a block."""

    total: int = 0
    critical: int = 0
    cut_paths: int = 0

    @classmethod
    def of(cls, tokens: Collection[Token]) -> Self:
        lengths = Counter((token.block, token.record.role.branch) for token in tokens)
        paths: defaultdict[int, list[int]] = defaultdict(list)
        for (block, branch), length in lengths.items():
            if branch != TRUNK:
                paths[block].append(length)
        off_critical_path = sum(sum(own) - max(own) for own in paths.values())
        return cls(len(tokens), len(tokens) - off_critical_path, sum(bool(token.record.cut) for token in tokens))
