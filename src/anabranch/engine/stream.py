"""Streaming: the tokens of a sequence as they are written, each with its text and its place in the response.

Tokens come in the order in which they are made, so those of a block's paths alternate. `ReadingOrder` puts them in the
order of the finished text. A token's `piece` has no tags, and is for a view that draws the structure itself.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from anabranch.core.grammar import PATH, PATH_END, PLAN, SUMMARY
from anabranch.core.response import Branch
from anabranch.core.structure import TRUNK, Part
from anabranch.engine.request import Request
from anabranch.engine.sequence import Alternatives, Sequence
from anabranch.tokenizer.detokenizer import Detokenizer
from anabranch.tokenizer.tokenizer import Tokenizer


class Piece(NamedTuple):
    """More text, without tags, for one part of a response. A part's first piece may be empty."""

    block: int
    part: Part
    path: int
    """Each item of a plan is a part of its own, with the number of its path."""
    text: str
    closed: bool
    cut: bool
    """Whether it is the runtime that closed the part, for lack of room."""


class Token(NamedTuple):
    """One token of a response, sampled or forced."""

    id: int
    logprob: float | None
    alternatives: Alternatives
    text: str
    """What it adds to the response's text: nothing while a character is incomplete, and then all of it."""
    tag: str | None
    block: int
    """The number of its block, from 1. In the main chain, this is the number of blocks before it."""
    path: int
    """The number of its path, from 1 in each block, or 0 outside the paths."""
    piece: Piece | None
    """This is None without text, between the parts, and in the copy of a plan's item at the start of a path."""


Watch = Callable[[Mapping[Request, list[Token]]], None]
"""A function that is called after each step with the new tokens of every response that advanced, oldest first."""


@dataclass
class _BranchCursor:
    branch: Branch
    detokenizer: Detokenizer
    position: int = 0


class TokenStream:
    """Make it before the sequence's first step, and call `read` after every step in which the sequence advanced."""

    def __init__(self, sequence: Sequence, tokenizer: Tokenizer) -> None:
        self.sequence = sequence
        self._tokenizer = tokenizer
        self._trunk = _BranchCursor(sequence.response.trunk, Detokenizer(tokenizer))
        self._paths: list[_BranchCursor] = []
        self._forced_start = self._read_branches()

    def read(self) -> list[Token]:
        tokens = self._forced_start + self._read_branches()
        self._forced_start = []
        return tokens

    def _read_branches(self) -> list[Token]:
        response = self.sequence.response
        tokens = [token for path in self._paths for token in self._read_branch(path)]
        if self._paths and not response.paths:  # The join copied the paths onto the trunk.
            self._trunk.position += sum(path.position for path in self._paths)
            self._paths = []
        tokens += self._read_branch(self._trunk)
        for branch in response.paths[len(self._paths) :]:
            detokenizer = Detokenizer(self._tokenizer, after=response.trunk.ids[-1])
            self._paths.append(_BranchCursor(branch, detokenizer))
            tokens += self._read_branch(self._paths[-1])
        return tokens

    def _read_branch(self, cursor: _BranchCursor) -> list[Token]:
        branch = cursor.branch
        tokens = []
        for index in range(cursor.position, len(branch.ids)):
            cursor.position += 1
            token, logprob = branch.ids[index], branch.logprobs[index]
            part, block, number = branch.records[index].role
            forced = logprob is None
            tag = self._tokenizer.grammar.tag_of.get(token)
            text = cursor.detokenizer.add(token)
            if self.sequence.finished and cursor is self._trunk and cursor.position == len(branch.ids):
                text += cursor.detokenizer.flush()
            closed = tag not in (None, PLAN, PATH, SUMMARY)
            piece = None
            if part and text:
                cut = closed and forced and part != "main"
                piece = Piece(block, part, number, text.removesuffix(tag or ""), closed, cut)
            alternatives = [] if forced else self.sequence.alternatives.get(branch, [])
            tokens.append(Token(token, logprob, alternatives, text, tag, block, branch.path, piece))
        return tokens


class ReadingOrder:
    """Holds a path's tokens back until the paths before it are closed."""

    def __init__(self) -> None:
        self._waiting: defaultdict[int, deque[Token]] = defaultdict(deque)
        self._path = 1

    def add(self, tokens: Iterable[Token]) -> list[Token]:
        ready = []
        for token in tokens:
            if token.path == TRUNK:
                ready.append(token)
                self._path = 1
                continue
            self._waiting[token.path].append(token)
            while self._waiting[self._path]:
                ready.append(self._waiting[self._path].popleft())
                if ready[-1].tag == PATH_END:
                    self._path += 1
        return ready


class TokenCounts:
    """A response's `total_tokens`, `critical_tokens` and `cut_paths` so far."""

    def __init__(self) -> None:
        self.total = self.critical = self.cut_paths = 0
        self._path_lengths: Counter[tuple[int, int]] = Counter()
        self._longest_path: Counter[int] = Counter()

    def add(self, token: Token) -> None:
        self.total += 1
        self.cut_paths += token.tag == PATH_END and token.logprob is None
        if token.path != TRUNK:
            self._path_lengths[token.block, token.path] += 1
            if self._path_lengths[token.block, token.path] <= self._longest_path[token.block]:
                return
            self._longest_path[token.block] += 1
        self.critical += 1
