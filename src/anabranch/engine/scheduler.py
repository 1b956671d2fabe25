"""Decides what each forward pass computes. Plain Python: it knows slots and segments, and no tensors.

Older responses go first and may evict younger ones, which are recomputed later. Any one response fits the pool alone,
so the oldest always advances and a full pool cannot deadlock.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from anabranch.core.grammar import Grammar
from anabranch.core.graph import SegmentSlice
from anabranch.core.response import Branch, ResponseBuilder
from anabranch.engine.kv_cache import Cache
from anabranch.engine.request import Request
from anabranch.engine.sampler import request_key
from anabranch.errors import AnabranchError

_HEADROOM = 16  # Free slots for each running response before another starts, so that it is not evicted at once.


@dataclass(eq=False)
class Job:
    request: Request
    response: ResponseBuilder
    key: int


class Draw(NamedTuple):
    """A branch whose next token comes from the logits of one row of the pass."""

    job: Job
    branch: Branch
    row: int


@dataclass
class Pass:
    slices: list[SegmentSlice] = field(default_factory=list)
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
        response = ResponseBuilder(prefix, request.prompt_ids[-1], self._grammar, request.sampling)
        self.waiting.append(Job(request, response, request_key(request)))
        return self.waiting[-1]

    def schedule(self) -> Pass:
        work = Pass()
        age = 0
        while (age < len(self.running) or self._admit()) and self._schedule_job(age, work):
            age += 1
        return work

    def advance(self, draw: Draw, token: int, logprob: float) -> bool:
        """Give a branch its token, and say whether that finished the response."""
        response = draw.job.response
        before = response.segments
        response.push(draw.branch, token, logprob)
        if response.segments is not before:
            for leaf in set(before).difference(response.segments):
                self.cache.drop(leaf)
        if not response.open:
            self.remove(draw.job)
        return not response.open

    def remove(self, job: Job) -> None:
        """Take a job out, and free what it alone held."""
        if job not in self.running:
            self.waiting.remove(job)
            return
        self.running.remove(job)
        prefix, *own = job.response.segments
        for segment in own:
            self.cache.drop(segment)
        self.cache.unpin(prefix)

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self._max_responses:
            return False
        segments = self.waiting[0].response.segments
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
        tips = {branch.segment: branch for branch in job.response.open}
        for segment in job.response.segments:
            start, stop = len(slots.get(segment, ())), len(segment.ids)
            count = min(stop - start, self._max_rows - work.rows)
            if not self._make_room(count, age):
                return False
            self.cache.grow(segment, count)
            if count:
                work.slices.append(SegmentSlice(segment, start, start + count))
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
