"""A response while it is being written: its graph, its open branches, and the tokens that the runtime forces."""

from dataclasses import dataclass, field
from typing import Literal

from anabranch.core import graph
from anabranch.core.budget import Budget, Spent
from anabranch.core.grammar import NEXT, PARALLEL, PATH, PATH_END, PLAN, PLAN_END, SUMMARY_END, Grammar, State
from anabranch.core.graph import Segment
from anabranch.core.settings import Sampling

TRUNK = 0
_CLOSING_TAGS = {State.PLAN: PLAN_END, State.PATH: PATH_END, State.SUMMARY: SUMMARY_END}


@dataclass(eq=False, slots=True)
class Branch:
    """A place where the model is writing: the trunk (main chain, plans and summaries) or one path."""

    segment: Segment
    state: State
    limit: int
    """The length that `ids` may reach in this state."""
    ids: list[int] = field(default_factory=list)
    logprobs: list[float | None] = field(default_factory=list)
    path: int = TRUNK

    def write(self, token: int, logprob: float | None = None) -> None:
        self.segment.ids.append(token)
        self.ids.append(token)
        self.logprobs.append(logprob)


class ResponseBuilder:
    """Builds a response from one sampled token at a time, on any open branch, until no branch is open.

    `prefix` is the prompt without its last token. That token starts the response's first segment, so that every logit
    that a response needs comes from a segment that it shares with no other.
    """

    def __init__(self, prefix: Segment, last_prompt_id: int, grammar: Grammar, sampling: Sampling) -> None:
        self.grammar = grammar
        self.sampling = sampling
        self.budget = Budget(grammar, sampling)
        self.trunk = Branch(Segment([last_prompt_id], [prefix]), State.MAIN, self.budget.for_main_chain())
        self.segments = [prefix, self.trunk.segment]
        """The segments that later tokens will see, parents first."""
        self.open = [self.trunk]
        self.paths: list[Branch] = []
        self.blocks = 0
        self._items: list[list[int]] = []
        """The finished items of the latest block's plan."""
        self._item_start = 0
        self._max_items = 0
        self._off_critical_path = 0
        self.finish: Literal["stop", "length"] = "stop"
        if sampling.fork == "always":
            self.push(self.trunk, grammar.id_of(PARALLEL), None)

    @property
    def spent(self) -> Spent:
        """What the trunk holds, which leaves out the paths of an open block."""
        return Spent(len(self.trunk.ids), len(self.trunk.ids) - self._off_critical_path)

    @property
    def most_segments(self) -> int:
        """How long `segments` can grow under `reencode`, where a block leaves its first path and a new trunk."""
        blocks = 0 if self.sampling.fork == "never" else self.sampling.max_blocks
        return 2 * blocks + max(2, self.sampling.paths) if blocks else 2

    def allowed(self, branch: Branch) -> int:
        """The `ALLOW_` bits for the branch's next token."""
        items_left = self._max_items - 1 - len(self._items)
        return self.budget.allowed(branch.state, self.spent, self.blocks, items_left)

    def keeps_allowed(self, branch: Branch, tokens: int) -> bool:
        """Whether `allowed` is sure to stay as it is while the branch writes this many tokens of text."""
        if branch.state is not State.MAIN:
            return True
        if len(branch.ids) < self.sampling.min_tokens <= len(branch.ids) + tokens:
            return False
        # The room for a block shrinks unevenly, since its shares are rounded. So look twice as far.
        return not self.budget.may_fork(self.blocks) or not self.budget.too_low_to_fork(self.spent.plus(2 * tokens))

    def is_plain(self, branch: Branch, token: int) -> bool:
        """Whether the token ends and forces nothing, so that `push` would only write it."""
        return token not in self.grammar.needs and len(branch.ids) + 2 < branch.limit

    def push(self, branch: Branch, token: int, logprob: float | None) -> None:
        """Write a token, and then whatever the runtime forces after it. A forced token has no `logprob`."""
        branch.write(token, logprob)
        tag = self.grammar.tag_of.get(token)
        if tag in (NEXT, PLAN_END):
            self._items.append(branch.ids[self._item_start : -1])
            self._item_start = len(branch.ids)
        if tag == PARALLEL:
            self._open_block()
        elif tag == PLAN_END:
            self._fork([self.grammar.item_copy(item) for item in self._items])
        elif tag == PATH_END:
            self.open.remove(branch)
            if not self.open:
                self._join()
        elif token in self.grammar.ends:
            self.end("stop")
        else:
            if tag == SUMMARY_END:
                branch.state = State.MAIN
                branch.limit = len(branch.ids) + self.budget.for_main_chain(self.spent)
            self._keep_to_budget(branch)

    def end(self, finish: Literal["stop", "length"]) -> None:
        self.open = []
        self.finish = finish

    def _keep_to_budget(self, branch: Branch) -> None:
        if branch.state is State.MAIN:
            if len(branch.ids) >= branch.limit:
                self.end("length")
        elif len(branch.ids) + 1 >= branch.limit:
            self.push(branch, self.grammar.id_of(_CLOSING_TAGS[branch.state]), None)

    def _open_block(self) -> None:
        trunk = self.trunk
        self.blocks += 1
        if not self.sampling.plan:
            self._fork([[] for _ in range(self.sampling.paths)])
            return
        self._max_items = self.budget.max_plan_items(self.spent)
        trunk.state = State.PLAN
        trunk.limit = len(trunk.ids) + self.budget.for_plan(self.spent)
        trunk.write(self.grammar.id_of(PLAN))
        self._items = []
        self._item_start = len(trunk.ids)

    def _fork(self, item_copies: list[list[int]]) -> None:
        """Open a path for each entry, which holds the tokens to force after `<Path>`."""
        limits = self.budget.for_paths(self.spent, [len(item_copy) for item_copy in item_copies])
        for number, (item_copy, limit) in enumerate(zip(item_copies, limits, strict=True), 1):
            path = Branch(Segment((), [self.trunk.segment]), State.PATH, limit, path=number)
            for token in (self.grammar.id_of(PATH), *item_copy):
                path.write(token)
            self.paths.append(path)
            self.segments.append(path.segment)
        self.open = list(self.paths)

    def _join(self) -> None:
        trunk = self.trunk
        for path in self.paths:
            trunk.ids += path.ids
            trunk.logprobs += path.logprobs
        lengths = [len(path.ids) for path in self.paths]
        self._off_critical_path += sum(lengths) - max(lengths)
        trunk.segment = graph.join([path.segment for path in self.paths], self.sampling.join)
        self.segments = [*trunk.segment.ancestors, trunk.segment]
        for token in self.grammar.join_ids:
            trunk.write(token)
        trunk.state = State.SUMMARY
        trunk.limit = len(trunk.ids) + self.budget.for_summary(self.spent)
        self.open = [trunk]
        self.paths = []
        self._keep_to_budget(trunk)
