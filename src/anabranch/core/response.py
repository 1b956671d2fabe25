"""A response while it is being written. Each branch follows a generator, which says what comes next in it."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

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
"""It pauses wherever its branch must wait: for the model's tokens, for a tool, or for other branches."""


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
    awaited: Callable[[], bool] | None = None
    """While the branch waits for the outside, this says whether it can go on."""
    results: dict[int, str] = field(default_factory=dict)
    """The text that stands for each run of tokens from the outside, by the index of its first."""
    calls_left: int = 0
    call_rounds: int = 0

    @property
    def last_sampled(self) -> int | None:
        """The last token, if the model wrote it."""
        return self.ids[-1] if self.records[-1].source == "model" else None

    def write(self, token: int, logprob: float) -> None:
        self.segment.ids.append(token)
        self.ids.append(token)
        self.logprobs.append(logprob)
        self.records.append(self.upcoming)

    def insert(self, tokens: Sequence[int], role: TokenRole, cut: Limit | None = None) -> None:
        """Add tokens that the runtime forces."""
        self._extend(tokens, TokenRecord(role, "runtime", cut=cut))

    def receive(self, tokens: Sequence[int], text: str) -> None:
        """Add tokens from the outside, where the model has just written."""
        self.results[len(self.ids)] = text
        self._extend(tokens, TokenRecord(self.upcoming.role._replace(part="result"), "outside"))

    def sample(self, role: TokenRole, allowed: int, limit: int) -> Steps:
        """Let the model write up to its first tag or end token, or until the branch has `limit` tokens."""
        self.upcoming, self.limit = TokenRecord(role, "model", allowed), limit
        yield
        self.limit = 0

    def wait(self, until: Callable[[], bool]) -> Steps:
        self.awaited = until
        yield
        self.awaited = None

    def _extend(self, tokens: Sequence[int], record: TokenRecord) -> None:
        self.segment.ids += tokens
        self.ids += tokens
        self.logprobs += [None] * len(tokens)
        self.records += [record] * len(tokens)


class Outside(Protocol):
    """The tools and the environment of one response."""

    def turn(
        self, response: "ResponseBuilder", branch: Branch, role: TokenRole, allowed: int, limit: int, end: int
    ) -> Steps:
        """Like `Branch.sample`, but the model may also make calls, whose results may take the branch up to `end`.

        If that ends the part, it returns why: `stop`, or `length` for lack of room.
        """

    def close(self, trunk: Branch) -> Steps:
        """The response has ended."""


class ResponseBuilder:
    """Builds a response from one sampled token at a time, on any open branch, until it is `finished`.

    `prefix` is the prompt without its last token. That token starts the response's first segment, so that every logit
    that a response needs comes from a segment that it shares with no other.
    """

    def __init__(
        self, prefix: Segment, last_prompt_id: int, grammar: Grammar, sampling: Sampling, outside: Outside | None = None
    ) -> None:
        self.grammar = grammar
        self.sampling = sampling
        self.trunk = Branch(Segment([last_prompt_id], [prefix]), calls_left=sampling.max_calls)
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
        self._outside = outside
        self._start(self.trunk, self._whole())

    @property
    def open(self) -> list[Branch]:
        """The branches that wait for the model."""
        return [branch for branch in self._unfinished if branch.limit]

    @property
    def is_waiting(self) -> bool:
        """Whether a branch waits for the outside."""
        return self._outside is not None and any(branch.awaited for branch in self._unfinished)

    @property
    def ready(self) -> list[Branch]:
        """The branches whose wait for the outside is over."""
        return [branch for branch in self._unfinished if branch.awaited and branch.awaited()]

    @property
    def unfinished_paths(self) -> list[Branch]:
        return [path for path in self.paths if path in self._unfinished]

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

    def poll(self) -> None:
        """Go on with the branches whose wait for the outside is over."""
        while ready := self.ready:
            self._resume(ready[0])

    def cut_short(self, finish: Literal["stop", "length"]) -> None:
        """End the main chain here. The response is finished once its environment has been told."""
        self.trunk.limit = 0
        self._start(self.trunk, self._closing(finish))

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

    def _whole(self) -> Steps:
        finish = yield from self._main_chain()
        return (yield from self._closing(finish))

    def _closing(self, finish: Literal["stop", "length"]) -> Steps:
        if self._outside:
            yield from self._outside.close(self.trunk)
        return finish

    def _main_chain(self) -> Steps:
        trunk = self.trunk
        if self.sampling.fork == "always":
            trunk.insert([self.grammar.id_of(PARALLEL)], TokenRole("main", 0, 0))
            yield from self._block()
        while (room := self._budget.for_main_chain(self.lengths)) > 0:
            allowed = self._budget.allowed_in_main_chain(self.lengths, self.blocks)
            limit = len(trunk.ids) + self._budget.until_bans_change(self.lengths, self.blocks)
            role = TokenRole("main", self.blocks, 0)
            if finish := (yield from self._turn(trunk, role, allowed, limit, len(trunk.ids) + room)):
                return finish
            if trunk.last_sampled in self.grammar.ends:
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
        while len(branch.ids) + 1 < limit:
            if finish := (yield from self._turn(branch, role, allowed, limit - 1, limit - 1)):
                cut = cut if finish == "length" else None
                break
            if self._last_tag(branch) in (closing_tag, NEXT):
                return
        branch.insert([self.grammar.id_of(closing_tag)], role, cut)

    def _turn(self, branch: Branch, role: TokenRole, allowed: int, limit: int, end: int) -> Steps:
        if self._outside and role.part != "plan":
            return self._outside.turn(self, branch, role, allowed, limit, end)
        return branch.sample(role, allowed, limit)

    def _fork(self, item_copies: Sequence[list[int]]) -> None:
        limits = self._budget.for_paths(self.lengths, [len(item_copy) for item_copy in item_copies])
        calls, spare_calls = divmod(self.trunk.calls_left, len(limits))
        for number, (item_copy, limit) in enumerate(zip(item_copies, limits, strict=True), 1):
            path = Branch(Segment((), [self.trunk.segment]), number)
            path.calls_left, path.call_rounds = calls + (number <= spare_calls), self.trunk.call_rounds
            self.paths.append(path)
            self.segments.append(path.segment)
            self._start(path, self._path(path, item_copy, limit))

    def _join(self) -> None:
        trunk, paths = self.trunk, self.paths
        trunk.calls_left = sum(path.calls_left for path in paths)
        trunk.call_rounds = max(path.call_rounds for path in paths)
        for path in paths:
            trunk.results |= {len(trunk.ids) + index: text for index, text in path.results.items()}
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
