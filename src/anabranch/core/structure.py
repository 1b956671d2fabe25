"""The one walk over a response's token ids, which finds its blocks and the role of each token."""

import copy
from collections.abc import Iterable
from typing import Literal, NamedTuple, Self

from anabranch.core.grammar import NEXT, PARALLEL, PARALLEL_END, PATH, PATH_END, PLAN_END, Grammar, State, advance

Part = Literal["main", "plan", "path", "summary"]


class TokenRole(NamedTuple):
    """Where a token lies in its response. The fields mean what they do in the server's streamed pieces."""

    part: Part | None
    """A tag belongs to the part that it ends or, if it ends none, to the part that it opens. None marks what the
    runtime puts between parts: `</Parallel>`, the newline after it, and a path's copy of its plan item."""
    block: int
    """Blocks are numbered from 1. In the main chain, this is the number of blocks before the token."""
    path: int
    """Paths are numbered from 1 in each block, and a plan's item has the number of its path. Elsewhere it is 0."""


class BlockSpan(NamedTuple):
    """Where a block lies among a response's tokens."""

    start: int
    """The index of `<Parallel>`."""
    paths: tuple[range, ...]
    """Each path's range includes its two tags."""
    plan: tuple[range, ...] = ()
    """The range of each path's item, without tags. It is empty in a block that has no plan."""


class Structure(NamedTuple):
    roles: list[TokenRole]
    spans: list[BlockSpan]


def find_structure(grammar: Grammar, ids: Iterable[int]) -> Structure:
    walker = Walker(grammar)
    roles = list(map(walker.read, ids))
    return Structure(roles, walker.spans)


class Walker:
    """Reads a response one token at a time, in reading order. A tag that is out of place raises `FormatError`."""

    def __init__(self, grammar: Grammar) -> None:
        self.state = State.MAIN
        self.spans: list[BlockSpan] = []
        """The blocks whose paths have all been read."""
        self.plan: list[range] = []
        """The finished items of the latest block's plan."""
        self._grammar = grammar
        self._tag_of = grammar.tag_of
        self._paths: list[range] = []
        self._block = self._path = 0
        self._index = -1
        self._block_start = self._last_tag = 0
        self._item_copy_stop = 0
        self._text_role = TokenRole("main", 0, 0)

    def read(self, token: int) -> TokenRole:
        self._index += 1
        if token in self._tag_of:
            return self._read_tag(self._tag_of[token])
        if self._index < self._item_copy_stop:
            return TokenRole(None, self._block, self._path)
        return self._text_role

    def for_path(self, number: int) -> Self:
        """A walker for one path of the block that has just forked, so that paths can be read as they are written.

        This walker stays where it is, and must read the finished paths before it reads what follows them.
        """
        walker = copy.copy(self)
        walker._paths = []
        walker._path = number - 1
        return walker

    def _read_tag(self, tag: str) -> TokenRole:
        self.state = advance(self.state, tag)
        index = self._index
        if tag == PARALLEL:
            self._block += 1
            self._block_start = index
            self._path = 0
            self._paths, self.plan = [], []
        elif tag in (NEXT, PLAN_END):
            self.plan.append(range(self._last_tag + 1, index))
        elif tag == PATH:
            self._path += 1
            if self._path <= len(self.plan):
                self._item_copy_stop = index + 1 + len(self._grammar.item_copy(self.plan[self._path - 1]))
        elif tag == PATH_END:
            self._paths.append(range(self._last_tag, index + 1))
        elif tag == PARALLEL_END:
            self.spans.append(BlockSpan(self._block_start, tuple(self._paths), tuple(self.plan)))
        self._last_tag = index
        before, self._text_role = self._text_role, self._role_of_text()
        return before if before.part else self._text_role

    def _role_of_text(self) -> TokenRole:
        match self.state:
            case State.MAIN:
                return TokenRole("main", self._block, 0)
            case State.PLAN:
                return TokenRole("plan", self._block, len(self.plan) + 1)
            case State.PATH:
                return TokenRole("path", self._block, self._path)
            case State.SUMMARY:
                return TokenRole("summary", self._block, 0)
        return TokenRole(None, self._block, 0)
