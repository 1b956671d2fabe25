"""Decides what each forward pass computes. Plain Python: it knows slots and segments, and no tensors.

Older responses go first and may evict younger ones, which are recomputed later. Any one response fits the pool alone,
so the oldest always advances and a full pool cannot deadlock.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from anabranch.draft import Branch, Draft
from anabranch.errors import AnabranchError
from anabranch.grammar import Grammar
from anabranch.graph import Stretch
from anabranch.sampling.cache import Cache
from anabranch.sampling.draw import request_key
from anabranch.sampling.sampler import Request

_HEADROOM = 16  # Free slots for each running response before another starts, so that it is not evicted at once.


@dataclass(eq=False)
class Job:
    request: Request
    draft: Draft
    key: int


class Draw(NamedTuple):
    """A branch whose next token comes from the logits of one row of the pass."""

    job: Job
    branch: Branch
    row: int


@dataclass
class Pass:
    stretches: list[Stretch] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)
    rows: int = 0


class Scheduler:
    def __init__(self, grammar: Grammar, capacity: int, max_responses: int, max_rows: int) -> None:
        self.cache = Cache(capacity)
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self.evictions = 0
        self._grammar = grammar
        self._max_responses = max_responses
        self._max_rows = max_rows

    def add(self, request: Request) -> Job:
        needed = len(request.prompt_ids) + request.sampling.max_tokens
        if needed > self.cache.capacity:
            raise AnabranchError(
                f"Problem {request.problem.id} may need {needed} tokens, and the KV pool holds {self.cache.capacity}. "
                "Lower max_tokens, or raise pool_tokens."
            )
        prefix = self.cache.prompt(request.prompt_ids[:-1])
        draft = Draft(prefix, request.prompt_ids[-1], self._grammar, request.sampling)
        self.waiting.append(Job(request, draft, request_key(request)))
        return self.waiting[-1]

    def schedule(self) -> Pass:
        work = Pass()
        age = 0
        while (age < len(self.running) or self._admit()) and self._schedule_job(age, work):
            age += 1
        return work

    def advance(self, draw: Draw, token: int, logprob: float) -> bool:
        """Give a branch its token, and say whether that finished the response."""
        draft = draw.job.draft
        before = draft.segments
        draft.push(draw.branch, token, logprob)
        if draft.segments is not before:
            for leaf in set(before).difference(draft.segments):
                self.cache.drop(leaf)
        if not draft.open:
            self.remove(draw.job)
        return not draft.open

    def remove(self, job: Job) -> None:
        """Take a job out, and free what it alone held."""
        if job not in self.running:
            self.waiting.remove(job)
            return
        self.running.remove(job)
        prefix, *own = job.draft.segments
        for segment in own:
            self.cache.drop(segment)
        self.cache.unpin(prefix)

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self._max_responses:
            return False
        segments = self.waiting[0].draft.segments
        self.cache.pin(segments[0])
        needed = sum(len(segment.ids) for segment in segments) - len(self.cache.slots[segments[0]])
        if self.running and not self.cache.make_room(needed + _HEADROOM * len(self.running)):
            self.cache.unpin(segments[0])
            return False
        self.running.append(self.waiting.popleft())
        return True

    def _schedule_job(self, age: int, work: Pass) -> bool:
        """Add the job's uncomputed tokens to the pass, and say whether they all fitted."""
        job, slots = self.running[age], self.cache.slots
        tips = {branch.segment: branch for branch in job.draft.open}
        for segment in job.draft.segments:
            start, stop = len(slots.get(segment, ())), len(segment.ids)
            count = min(stop - start, self._max_rows - work.rows)
            if not self._make_room(count, age):
                return False
            self.cache.grow(segment, count)
            if count:
                work.stretches.append(Stretch(segment, start, start + count))
                work.rows += count
            if start + count < stop:
                return False
            if segment in tips:
                work.draws.append(Draw(job, tips[segment], work.rows - 1))
        return True

    def _make_room(self, count: int, age: int) -> bool:
        while not self.cache.make_room(count):
            if age == len(self.running) - 1:
                return False
            youngest = self.running[-1]
            self.remove(youngest)
            self.waiting.appendleft(youngest)
            self.evictions += 1
        return True
