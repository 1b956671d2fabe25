"""A response while it is being written: its graph, its open branches, and the tokens that the runtime forces."""

from dataclasses import dataclass, field
from typing import Literal

from anabranch.core import graph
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
    """Takes one sampled token at a time for any open branch, until none is open.

    `prefix` is the prompt without its last token, which starts the response's own first segment. That way every
    logit that a response needs comes from a segment that it does not share.
    """

    def __init__(self, prefix: Segment, last_prompt_id: int, grammar: Grammar, sampling: Sampling) -> None:
        self.grammar = grammar
        self.sampling = sampling
        self.trunk = Branch(Segment([last_prompt_id], [prefix]), State.MAIN, sampling.max_tokens)
        self.segments = [prefix, self.trunk.segment]
        """Those that later tokens will see, parents first."""
        self.open = [self.trunk]
        self.paths: list[Branch] = []
        self.blocks = 0
        self._items: list[list[int]] = []
        """Those of the block's plan that are complete."""
        self._item_start = self._widest = 0
        self.finish: Literal["stop", "length"] = "stop"
        if sampling.fork == "always":
            self.push(self.trunk, grammar.id_of(PARALLEL), None)

    def allowed(self, branch: Branch) -> int:
        spare = self._widest - 1 - len(self._items)
        return self.grammar.allowed(branch.state, self.sampling, len(self.trunk.ids), self.blocks, spare)

    def push(self, branch: Branch, token: int, logprob: float | None) -> None:
        branch.write(token, logprob)
        tag = self.grammar.tag_of.get(token)
        if tag in (NEXT, PLAN_END):
            self._items.append(branch.ids[self._item_start : -1])
            self._item_start = len(branch.ids)
        if tag == PARALLEL:
            self._open_block()
        elif tag == PLAN_END:
            self._fork([self.grammar.told(item) for item in self._items])
        elif tag == PATH_END:
            self.open.remove(branch)
            if not self.open:
                self._join()
        elif token in self.grammar.ends:
            self.open = []
        else:
            if tag == SUMMARY_END:
                branch.state, branch.limit = State.MAIN, self.sampling.max_tokens
            self._keep_to_budget(branch)

    def _keep_to_budget(self, branch: Branch) -> None:
        if branch.state is State.MAIN:
            if len(branch.ids) >= branch.limit:
                self.open, self.finish = [], "length"
        elif len(branch.ids) + 1 >= branch.limit:
            self.push(branch, self.grammar.id_of(_CLOSING_TAGS[branch.state]), None)

    def _open_block(self) -> None:
        trunk = self.trunk
        self.blocks += 1
        if not self.sampling.plan:
            self._fork([[]] * self.sampling.paths)
            return
        self._widest = self.grammar.widest(self.sampling, len(trunk.ids))
        trunk.state = State.PLAN
        trunk.limit = len(trunk.ids) + self.grammar.plan_budget(self.sampling, len(trunk.ids))
        trunk.write(self.grammar.id_of(PLAN))
        self._items, self._item_start = [], len(trunk.ids)

    def _fork(self, starts: list[list[int]]) -> None:
        """Open a path for each entry, which holds the tokens that follow its tag."""
        share = self.grammar.path_budget(self.sampling, len(self.trunk.ids) + sum(map(len, starts)), len(starts))
        for number, start in enumerate(starts, 1):
            path = Branch(Segment((), [self.trunk.segment]), State.PATH, len(start) + share, path=number)
            for token in (self.grammar.id_of(PATH), *start):
                path.write(token)
            self.paths.append(path)
            self.segments.append(path.segment)
        self.open = list(self.paths)

    def _join(self) -> None:
        trunk = self.trunk
        for path in self.paths:
            trunk.ids += path.ids
            trunk.logprobs += path.logprobs
        trunk.segment = graph.join([path.segment for path in self.paths], self.sampling.join)
        self.segments = [*trunk.segment.ancestors, trunk.segment]
        for token in self.grammar.join_ids:
            trunk.write(token)
        trunk.state = State.SUMMARY
        trunk.limit = len(trunk.ids) + self.grammar.summary_budget(self.sampling, len(trunk.ids))
        self.open, self.paths = [trunk], []
        self._keep_to_budget(trunk)
