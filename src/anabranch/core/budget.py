"""The rules that share out a response's tokens among its parts, and ban what would not fit.

There are two limits. `max_tokens` counts every path, so paths divide it. The deadline, `max_critical_tokens`, counts
only the longest path of a block, so each path may use all of it. Both keep room to join and to answer.
"""

import sys
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from anabranch.core.grammar import (
    ALLOW_END,
    ALLOW_FORK,
    ALLOW_NEXT,
    ALLOW_PATH_END,
    ALLOW_PLAN_END,
    ALLOW_SUMMARY_END,
    Grammar,
    State,
)
from anabranch.core.settings import Decoding
from anabranch.core.structure import BlockSpan

MIN_PATH_TOKENS = 8

Limit = Literal["max_tokens", "max_critical_tokens"]


class Spent(NamedTuple):
    """The tokens that a response has so far, in all and on its critical path."""

    total: int = 0
    critical: int = 0

    @classmethod
    def before(cls, index: int, spans: Iterable[BlockSpan]) -> "Spent":
        """What is spent before a token that is in no path."""
        critical = index
        for span in spans:
            if span.paths[-1].stop <= index:
                lengths = [len(path) for path in span.paths]
                critical -= sum(lengths) - max(lengths)
        return cls(index, critical)

    def plus(self, tokens: int) -> "Spent":
        return Spent(self.total + tokens, self.critical + tokens)


_NOTHING = Spent()


class Budget:
    def __init__(self, grammar: Grammar, decoding: Decoding) -> None:
        self._grammar = grammar
        self._decoding = decoding
        self._deadline = decoding.max_critical_tokens or sys.maxsize

    def for_main_chain(self, spent: Spent = _NOTHING) -> int:
        """The most tokens that can still be written one after another."""
        return min(self._decoding.max_tokens - spent.total, self._deadline - spent.critical)

    def for_plan(self, spent: Spent) -> int:
        """The most tokens in a plan, with its tags. `spent` runs up to `<Parallel>`."""
        return self.for_main_chain(spent) // 4

    def for_paths(self, spent: Spent, item_copies: Sequence[int]) -> list[int]:
        """The most tokens in each path, with its tags. `item_copies` has the length of each one's copy of its item."""
        share = self._share_of_total(spent.total + sum(item_copies), len(item_copies))
        return [min(copy + share, self._share_of_deadline(spent.critical)) for copy in item_copies]

    def for_summary(self, spent: Spent) -> int:
        """The most tokens in a summary, with its closing tag. `spent` runs up to `<Summary>`."""
        return self.for_main_chain(spent) // 2

    def max_plan_items(self, spent: Spent) -> int:
        """`spent` runs up to `<Parallel>`."""
        return sum(not self._too_low(spent, paths) for paths in range(1, self._decoding.paths + 1))

    def may_fork(self, blocks: int) -> bool:
        """Whether the settings allow another block, if there is room for it."""
        return bool(self._grammar.tags) and self._decoding.fork != "never" and blocks < self._decoding.max_blocks

    def can_fork(self, spent: Spent = _NOTHING, blocks: int = 0) -> bool:
        return self.may_fork(blocks) and not self.too_low_to_fork(spent)

    def too_low_to_fork(self, spent: Spent = _NOTHING) -> Limit | None:
        """The limit that leaves no room for a block, if either does."""
        decoding = self._decoding
        return self._too_low(spent.plus(1), min(decoding.paths, 2) if decoding.plan else decoding.paths)

    def limit_on(self, path_tokens: int, spent: Spent) -> Limit:
        """The limit that cut a path at this length. `spent` runs up to the block's first path."""
        return "max_critical_tokens" if path_tokens >= self._share_of_deadline(spent.critical) else "max_tokens"

    def allowed(self, state: State, spent: Spent, blocks: int, items_left: int = 0) -> int:
        """The `ALLOW_` bits for the next token. `items_left` is how many more items the current plan may open."""
        if state is State.PATH:
            return ALLOW_PATH_END
        if state is State.SUMMARY:
            return ALLOW_SUMMARY_END
        if state is State.PLAN:
            return (ALLOW_PLAN_END | ALLOW_NEXT) if items_left > 0 else ALLOW_PLAN_END
        bits = ALLOW_END if spent.total >= self._decoding.min_tokens else 0
        if self.can_fork(spent, blocks):
            bits |= ALLOW_FORK
        return bits

    def _too_low(self, spent: Spent, paths: int) -> Limit | None:
        """With plans, there must be room for the longest plan, and for the copies of its items in the paths."""
        total, critical, longest_copy = spent.total, spent.critical, 0
        if self._decoding.plan:
            total += (self._decoding.max_tokens - total) // 2 + paths * len(self._grammar.newline)
            longest_plan = self.for_plan(spent)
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
