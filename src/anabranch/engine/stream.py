"""Responses as they are written: the engine's steps as tokens that know their text and their place.

Tokens come in the order in which they are made, so those of a block's paths alternate. `ReadingOrder` puts them in the
order of the finished text, and `pieces` drops the tags, for a view that draws the structure itself.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal, NamedTuple

from anabranch.core.grammar import NEXT, PARALLEL, PATH, PLAN, SUMMARY, SUMMARY_END
from anabranch.core.response import TRUNK, Branch
from anabranch.core.trace import Trace
from anabranch.engine.engine import Drawn, Engine
from anabranch.engine.request import Request
from anabranch.engine.scheduler import Job
from anabranch.tokenizer.tokenizer import Detokenizer, Tokenizer

Alternatives = Sequence[tuple[int, float]]
Part = Literal["main", "plan", "path", "summary"]
_OPENS: dict[str, Part] = {PLAN: "plan", NEXT: "plan", PATH: "path", SUMMARY: "summary", SUMMARY_END: "main"}


class Token(NamedTuple):
    """One token of a response, sampled or forced."""

    id: int
    logprob: float | None
    alternatives: Alternatives
    text: str
    """What it adds to the response's text: nothing while a character is incomplete, and then all of it."""
    tag: str | None
    block: int
    """Its block, from 1. In the main chain, the number of blocks before it."""
    path: int
    """From 1 in each block, and 0 outside the paths."""
    part: Part | None
    """None for what the runtime puts between the parts, and for the item that it copies to the start of a path."""
    closes: bool
    """It is the tag that ends its part."""
    item: int = 0
    """In a plan, the path that it describes."""


class Piece(NamedTuple):
    """More text, without tags, for one part of a response. A part's first piece may be empty."""

    block: int
    part: Part
    path: int
    """Each item of a plan is a part of its own, with the number of its path."""
    text: str
    closed: bool


Watch = Callable[[Mapping[Request, Sequence[Token]]], None]
"""Is called after each step with the new tokens of every response that advanced, the oldest response first."""


@dataclass
class _Lane:
    branch: Branch
    decoder: Detokenizer
    part: Part | None
    seen: int = 0


class Follower:
    """Turns what each step did to one job into tokens. Make it before the job's first step."""

    def __init__(self, job: Job, tokenizer: Tokenizer) -> None:
        self.job = job
        self._tokenizer = tokenizer
        self._trunk = _Lane(job.response.trunk, Detokenizer(tokenizer), "main")
        self._paths: list[_Lane] = []
        self._blocks = self._item = 0
        self._history: list[tuple[int, int, float]] = []
        self._forced_start = self._read_lanes({})

    @property
    def drawn(self) -> int:
        """How many tokens the model has drawn."""
        return len(self._history)

    def catch_up(self, drawn: Sequence[Drawn]) -> list[Token]:
        """The new tokens, given all that a step drew for this job."""
        self._history += [(each.branch.path, each.choice.token, each.choice.logprob) for each in drawn]
        tokens = self._forced_start + self._read_lanes({each.branch: each.choice.alternatives for each in drawn})
        self._forced_start = []
        if not self.job.response.open:
            tokens[-1] = tokens[-1]._replace(text=tokens[-1].text + self._trunk.decoder.flush())
        return tokens

    def move_to(self, job: Job) -> None:
        """Go on in a new job for the same request, which is given the tokens so far and will recompute their KV."""
        response = job.response
        for path, token, logprob in self._history:
            response.push(response.trunk if path == TRUNK else response.paths[path - 1], token, logprob)
        for lane, branch in zip([self._trunk, *self._paths], [response.trunk, *response.paths], strict=False):
            lane.branch = branch
        self.job = job

    def _read_lanes(self, others: Mapping[Branch, Alternatives]) -> list[Token]:
        response, trunk = self.job.response, self._trunk
        tokens = [token for lane in self._paths for token in self._read(lane, others)]
        if self._paths and not response.paths:  # The join copied the paths onto the trunk.
            trunk.seen += sum(lane.seen for lane in self._paths)
            self._paths = []
        tokens += self._read(trunk, others)
        for branch in response.paths[len(self._paths) :]:
            self._paths.append(_Lane(branch, Detokenizer(self._tokenizer, after=response.trunk.ids[-1]), None))
            tokens += self._read(self._paths[-1], others)
        return tokens

    def _read(self, lane: _Lane, others: Mapping[Branch, Alternatives]) -> list[Token]:
        branch, tokens = lane.branch, []
        for token, logprob in zip(branch.ids[lane.seen :], branch.logprobs[lane.seen :], strict=True):
            tag, before = self._tokenizer.grammar.tag_of.get(token), lane.part
            if tag:
                lane.part = _OPENS.get(tag)
            alternatives = () if logprob is None else others[branch]
            part = None if logprob is None and not tag else before or lane.part
            self._item = 1 if tag == PLAN else self._item
            place = self._blocks, branch.path, part, bool(tag and before), self._item * (part == "plan")
            tokens.append(Token(token, logprob, alternatives, lane.decoder.add(token), tag, *place))
            self._blocks += tag == PARALLEL
            self._item += tag == NEXT
        lane.seen = len(branch.ids)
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
                self._path += ready[-1].closes
        return ready


class Tally:
    """A response's `total_tokens` and `critical_tokens` so far."""

    def __init__(self) -> None:
        self.total = self.critical = 0
        self._lengths: Counter[tuple[int, int]] = Counter()
        self._longest: Counter[int] = Counter()

    def add(self, token: Token) -> None:
        self.total += 1
        if token.path != TRUNK:
            self._lengths[token.block, token.path] += 1
            if self._lengths[token.block, token.path] <= self._longest[token.block]:
                return
            self._longest[token.block] += 1
        self.critical += 1


def pieces(tokens: Iterable[Token]) -> list[Piece]:
    return [
        Piece(each.block, each.part, each.item or each.path, each.text.removesuffix(each.tag or ""), each.closes)
        for each in tokens
        if each.part and each.text
    ]


def by_job(drawn: Iterable[Drawn]) -> dict[Job, list[Drawn]]:
    grouped: dict[Job, list[Drawn]] = {}
    for each in drawn:
        grouped.setdefault(each.job, []).append(each)
    return grouped


class Watched:
    """A `Sampler` that draws what its engine would, and shows each step to `watch`."""

    def __init__(self, engine: Engine, watch: Watch) -> None:
        self._engine = engine
        self._watch = watch

    def sample(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Trace]]:
        engine, pending = self._engine, iter(requests)
        if engine.scheduler.running or engine.scheduler.waiting:
            engine.release()  # An earlier call was cut short.
        followers: dict[Job, Follower] = {}
        while True:
            for request in islice(pending, engine.settings.max_responses - len(followers)):
                job = engine.scheduler.add(request)
                followers[job] = Follower(job, engine.model.tokenizer)
            if not followers:
                return
            step = by_job(engine.step())
            self._watch({job.request: followers[job].catch_up(drawn) for job, drawn in step.items()})
            for job in step:
                if not job.response.open:
                    del followers[job]
                    yield job.request, engine.trace(job)

    def release(self) -> None:
        self._engine.release()
