"""A response while it is being written. Each branch follows a generator, which says what comes next in it."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from anabranch.core import graph
from anabranch.core.budget import Budget, Lengths
from anabranch.core.grammar import (
    ALLOW_NEXT,
    ALLOW_PATH_END,
    ALLOW_PLAN_END,
    ALLOW_SUMMARY_END,
    NEXT,
    PARALLEL,
    PATH,
    PATH_END,
    PLAN,
    PLAN_END,
    SUMMARY_END,
    Grammar,
)
from anabranch.core.graph import Segment
from anabranch.core.settings import Sampling
from anabranch.core.structure import TRUNK, Limit, TokenRecord, TokenRole

Steps = Generator[None, None, Any]
"""It pauses wherever its branch must wait: for the model's tokens, or for other branches."""


@dataclass(eq=False, slots=True)
class Branch:
    """A place where a response grows: the trunk (main chain, plans and summaries) or one path."""

    segment: Segment
    path: int = TRUNK
    ids: list[int] = field(default_factory=list)
    logprobs: list[float | None] = field(default_factory=list)
    records: list[TokenRecord] = field(default_factory=list)
    upcoming: TokenRecord = field(init=False)
    """The record of the model's next token, with its bans. It holds until a tag, an end token or `limit`."""
    limit: int = 0
    """The length that the model may bring `ids` to. It is 0 while the branch waits, and once it has ended."""

    def write(self, token: int, logprob: float) -> None:
        self.segment.ids.append(token)
        self.ids.append(token)
        self.logprobs.append(logprob)
        self.records.append(self.upcoming)

    def insert(self, tokens: Sequence[int], role: TokenRole, cut: Limit | None = None) -> None:
        """Add tokens that the runtime forces."""
        self.segment.ids += tokens
        self.ids += tokens
        self.logprobs += [None] * len(tokens)
        self.records += [TokenRecord(role, "runtime", cut=cut)] * len(tokens)

    def sample(self, role: TokenRole, allowed: int, limit: int) -> Steps:
        """Let the model write up to its first tag or end token, or until the branch has `limit` tokens."""
        self.upcoming, self.limit = TokenRecord(role, "model", allowed), limit
        yield
        self.limit = 0


class ResponseBuilder:
    """Builds a response from one sampled token at a time, on any open branch, until it is `finished`.

    `prefix` is the prompt without its last token. That token starts the response's first segment, so that every logit
    that a response needs comes from a segment that it shares with no other.
    """

    def __init__(self, prefix: Segment, last_prompt_id: int, grammar: Grammar, sampling: Sampling) -> None:
        self.grammar = grammar
        self.sampling = sampling
        self.trunk = Branch(Segment([last_prompt_id], [prefix]))
        self.paths: list[Branch] = []
        """Those of the open block. When they join, their tokens move to the trunk."""
        self.segments = [prefix, self.trunk.segment]
        """The segments that later tokens will see, parents first."""
        self.blocks = 0
        self.finished = False
        self.finish: Literal["stop", "length"] = "stop"
        self._budget = Budget(grammar, sampling)
        self._off_critical_path = 0
        self._unfinished: dict[Branch, Steps] = {}
        self._start(self.trunk, self._main_chain())

    @property
    def open(self) -> list[Branch]:
        """The branches that wait for the model."""
        return [branch for branch in self._unfinished if branch.limit]

    @property
    def lengths(self) -> Lengths:
        """What the trunk holds, which leaves out the paths of an open block."""
        return Lengths(len(self.trunk.ids), len(self.trunk.ids) - self._off_critical_path)

    @property
    def most_segments(self) -> int:
        """How long `segments` can grow under `reencode`, where a block leaves its first path and a new trunk."""
        blocks = 0 if self.sampling.fork == "never" else self.sampling.max_blocks
        return 2 * blocks + max(2, self.sampling.paths) if blocks else 2

    def is_plain(self, branch: Branch, token: int) -> bool:
        """Whether the token ends and changes nothing, so that `push` would only write it."""
        return token not in self.grammar.needs and len(branch.ids) + 1 < branch.limit

    def push(self, branch: Branch, token: int, logprob: float) -> None:
        """Write a sampled token, and then whatever the runtime forces after it."""
        is_plain = self.is_plain(branch, token)
        branch.write(token, logprob)
        if not is_plain:
            self._resume(branch)

    def end(self, finish: Literal["stop", "length"]) -> None:
        self.finished, self.finish = True, finish
        self._unfinished = {}

    def _start(self, branch: Branch, steps: Steps) -> None:
        self._unfinished[branch] = steps
        self._resume(branch)

    def _resume(self, branch: Branch) -> None:
        try:
            next(self._unfinished[branch])
        except StopIteration as ending:
            del self._unfinished[branch]
            if branch is self.trunk:
                self.end(ending.value)
            elif list(self._unfinished) == [self.trunk]:
                self._resume(self.trunk)

    def _main_chain(self) -> Steps:
        trunk = self.trunk
        if self.sampling.fork == "always":
            trunk.insert([self.grammar.id_of(PARALLEL)], TokenRole("main", 0, 0))
            yield from self._block()
        while self._budget.for_main_chain(self.lengths) > 0:
            allowed = self._budget.allowed_in_main_chain(self.lengths, self.blocks)
            limit = len(trunk.ids) + self._budget.until_bans_change(self.lengths, self.blocks)
            yield from trunk.sample(TokenRole("main", self.blocks, 0), allowed, limit)
            if trunk.ids[-1] in self.grammar.ends:
                return "stop"
            if self._last_tag(trunk) == PARALLEL:
                yield from self._block()
        return "length"

    def _block(self) -> Steps:
        self.blocks += 1
        item_copies = (yield from self._plan()) if self.sampling.plan else [[]] * self.sampling.paths
        self._fork(item_copies)
        yield  # The trunk waits until every path has ended.
        self._join()
        limit = len(self.trunk.ids) + self._budget.for_summary(self.lengths)
        yield from self._part(self.trunk, TokenRole("summary", self.blocks, 0), ALLOW_SUMMARY_END, SUMMARY_END, limit)

    def _plan(self) -> Steps:
        """Return the copy of each item that its path starts with."""
        trunk, most_items = self.trunk, self._budget.max_plan_items(self.lengths)
        limit = len(trunk.ids) + self._budget.for_plan(self.lengths)
        trunk.insert([self.grammar.id_of(PLAN)], TokenRole("plan", self.blocks, 1))
        item_copies: list[list[int]] = []
        while self._last_tag(trunk) in (PLAN, NEXT):
            number, start = len(item_copies) + 1, len(trunk.ids)
            allowed = ALLOW_PLAN_END | (ALLOW_NEXT if number < most_items else 0)
            yield from self._part(trunk, TokenRole("plan", self.blocks, number), allowed, PLAN_END, limit)
            item_copies.append(self.grammar.item_copy(trunk.ids[start:-1]))
        return item_copies

    def _path(self, path: Branch, item_copy: list[int], limit: int) -> Steps:
        role = TokenRole("path", self.blocks, path.path)
        path.insert([self.grammar.id_of(PATH)], role)
        path.insert(item_copy, role._replace(part=None))
        yield from self._part(path, role, ALLOW_PATH_END, PATH_END, limit, self._budget.limit_on(limit, self.lengths))

    def _part(
        self, branch: Branch, role: TokenRole, allowed: int, closing_tag: str, limit: int, cut: Limit | None = None
    ) -> Steps:
        """Let the model write up to a tag. If there is room for only one more token, the runtime closes the part."""
        if len(branch.ids) + 1 < limit:
            yield from branch.sample(role, allowed, limit - 1)
            if self._last_tag(branch):
                return
        branch.insert([self.grammar.id_of(closing_tag)], role, cut)

    def _fork(self, item_copies: Sequence[list[int]]) -> None:
        limits = self._budget.for_paths(self.lengths, [len(item_copy) for item_copy in item_copies])
        for number, (item_copy, limit) in enumerate(zip(item_copies, limits, strict=True), 1):
            path = Branch(Segment((), [self.trunk.segment]), number)
            self.paths.append(path)
            self.segments.append(path.segment)
            self._start(path, self._path(path, item_copy, limit))

    def _join(self) -> None:
        trunk, paths = self.trunk, self.paths
        for path in paths:
            trunk.ids += path.ids
            trunk.logprobs += path.logprobs
            trunk.records += path.records
        lengths = [len(path.ids) for path in paths]
        self._off_critical_path += sum(lengths) - max(lengths)
        trunk.segment = graph.join([path.segment for path in paths], self.sampling.join)
        self.segments = [*trunk.segment.ancestors, trunk.segment]
        self.paths = []
        *between, summary_tag = self.grammar.join_ids
        trunk.insert(between, TokenRole(None, self.blocks, 0))
        trunk.insert([summary_tag], TokenRole("summary", self.blocks, 0))

    def _last_tag(self, branch: Branch) -> str | None:
        """The branch's last token, if that is a tag."""
        return self.grammar.tag_of.get(branch.ids[-1])
