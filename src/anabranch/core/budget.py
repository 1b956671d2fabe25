"""The rules that share out a response's tokens among its parts, and ban what would not fit.

There are two limits. `max_tokens` counts every path, so paths divide it. The deadline, `max_critical_tokens`, counts
only the longest path of a block, so each path may use all of it. Both keep room to join and to answer.
"""

import sys
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from anabranch.core.grammar import ALLOW_END, ALLOW_FORK, Grammar
from anabranch.core.settings import Decoding
from anabranch.core.structure import Limit

MIN_PATH_TOKENS = 8


class Lengths(NamedTuple):
    """The tokens that a response has so far, in all and on its critical path."""

    total: int = 0
    critical: int = 0

    def plus(self, tokens: int) -> "Lengths":
        return Lengths(self.total + tokens, self.critical + tokens)


_NOTHING = Lengths()


class Budget:
    def __init__(self, grammar: Grammar, decoding: Decoding) -> None:
        self._grammar = grammar
        self._decoding = decoding
        self._deadline = decoding.max_critical_tokens or sys.maxsize

    def for_main_chain(self, written: Lengths = _NOTHING) -> int:
        """The most tokens that can still be written one after another."""
        return min(self._decoding.max_tokens - written.total, self._deadline - written.critical)

    def for_plan(self, written: Lengths) -> int:
        """The most tokens in a plan, with its tags. `written` runs up to `<Parallel>`."""
        return self.for_main_chain(written) // 4

    def for_paths(self, written: Lengths, item_copies: Sequence[int]) -> list[int]:
        """The most tokens in each path, with its tags. `item_copies` has the length of each one's copy of its item."""
        share = self._share_of_total(written.total + sum(item_copies), len(item_copies))
        return [min(copy + share, self._share_of_deadline(written.critical)) for copy in item_copies]

    def for_summary(self, written: Lengths) -> int:
        """The most tokens in a summary, with its closing tag. `written` runs up to `<Summary>`."""
        return self.for_main_chain(written) // 2

    def max_plan_items(self, written: Lengths) -> int:
        """`written` runs up to `<Parallel>`."""
        return sum(not self._too_low(written, paths) for paths in range(1, self._decoding.paths + 1))

    def can_fork(self, written: Lengths = _NOTHING, blocks: int = 0) -> bool:
        """Whether the settings allow another block after this many, and there is room for it."""
        may_fork = bool(self._grammar.tags) and self._decoding.fork != "never" and blocks < self._decoding.max_blocks
        return may_fork and not self.too_low_to_fork(written)

    def too_low_to_fork(self, written: Lengths = _NOTHING) -> Limit | None:
        """The limit that leaves no room for a block, if either does."""
        decoding = self._decoding
        return self._too_low(written.plus(1), min(decoding.paths, 2) if decoding.plan else decoding.paths)

    def limit_on(self, path_tokens: int, written: Lengths) -> Limit:
        """The limit that cut a path at this length. `written` runs up to the block's first path."""
        return "max_critical_tokens" if path_tokens >= self._share_of_deadline(written.critical) else "max_tokens"

    def allowed_in_main_chain(self, written: Lengths, blocks: int) -> int:
        """The `ALLOW_` bits for the next token."""
        may_end = written.total >= self._decoding.min_tokens
        return (ALLOW_END if may_end else 0) | (ALLOW_FORK if self.can_fork(written, blocks) else 0)

    def until_bans_change(self, written: Lengths, blocks: int) -> int:
        """How many tokens the main chain may write before it may end, can no longer fork, or runs out of room."""
        room = self.for_main_chain(written)
        if written.total < self._decoding.min_tokens:
            room = min(room, self._decoding.min_tokens - written.total)
        if self.can_fork(written, blocks):
            room = bisect_left(range(room), True, lo=1, key=lambda more: not self.can_fork(written.plus(more), blocks))
        return room

    def _too_low(self, written: Lengths, paths: int) -> Limit | None:
        """With plans, there must be room for the longest plan, and for the copies of its items in the paths."""
        total, critical, longest_copy = written.total, written.critical, 0
        if self._decoding.plan:
            total += (self._decoding.max_tokens - total) // 2 + paths * len(self._grammar.newline)
            longest_plan = self.for_plan(written)
            critical += longest_plan
            longest_copy = longest_plan + len(self._grammar.newline)
        if self._share_of_total(total, paths) < MIN_PATH_TOKENS:
            return "max_tokens"
        if self._share_of_deadline(critical) - longest_copy < MIN_PATH_TOKENS:
            return "max_critical_tokens"
        return None

    def _share_of_total(self, total: int, paths: int) -> int:
        return self._less_reserve(self._decoding.max_tokens - total) // paths

    def _share_of_deadline(self, critical: int) -> int:
        return self._less_reserve(self._deadline - critical)

    def _less_reserve(self, left: int) -> int:
        """A quarter is kept for the summary and the answer, and the join takes its own tokens."""
        return left - left // 4 - len(self._grammar.join_ids)
