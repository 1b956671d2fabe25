"""The one thread that owns the engine. Others hand it calls, and it hands back what each step wrote."""

import threading
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

from anabranch.core.progress import log
from anabranch.engine.engine import Drawn, Engine
from anabranch.engine.request import Request
from anabranch.engine.scheduler import Job
from anabranch.engine.stream import Follower, by_job
from anabranch.server.errors import ApiError, internal_error
from anabranch.server.metrics import Metrics
from anabranch.server.reply import Delta, Reply


class Usage(NamedTuple):
    prompt_tokens: int
    completion_tokens: int
    critical_tokens: int


Update = list[Delta] | Usage | ApiError
"""A call gets deltas, and then its usage or an error."""


@dataclass(eq=False)
class Call:
    """One client's request. `deliver` is called on the worker's thread, and must not block."""

    requests: Sequence[Request]
    stop: Sequence[str]
    streams: bool
    deliver: Callable[[Update], None]
    accepted: float = field(default_factory=time.monotonic)


@dataclass
class _Progress:
    replies: list[Reply]
    unfinished: int
    unsent: list[Delta] = field(default_factory=list)
    started: bool = False


class _Writing(NamedTuple):
    call: Call
    reply: Reply
    follower: Follower


class Worker:
    """`submit`, `cancel` and `stop` are for any thread, and the rest for the one in `run`."""

    def __init__(self, engine: Engine, metrics: Metrics) -> None:
        self.engine = engine
        self.stopped = False
        self._metrics = metrics
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._accepting = threading.Lock()
        self._open: set[Call] = set()
        self._calls: dict[Call, _Progress] = {}
        self._writing: dict[Job, _Writing] = {}

    def submit(self, call: Call) -> None:
        with self._accepting:
            if self.stopped:
                raise _stopping()
            self._open.add(call)
        self._inbox.put(partial(self._start, call))

    def cancel(self, call: Call) -> None:
        """Free what a call still holds, if anything."""
        self._inbox.put(partial(self._forget, call))

    def stop(self) -> None:
        self.stopped = True
        self._inbox.put(lambda: None)

    def run(self) -> None:
        """Serve calls until `stop` or an interrupt, and then tell the open ones."""
        try:
            while not self.stopped:
                self._measure()
                for _ in range(self._inbox.qsize() or not self._writing):  # With nothing to do, wait for a task.
                    self._inbox.get()()
                if self._writing and not self._step():
                    self._recover()
        finally:
            with self._accepting:
                self.stopped = True
            for call in self._open:
                call.deliver(_stopping())

    def _start(self, call: Call) -> None:
        replies = [Reply(choice, call.stop) for choice in range(len(call.requests))]
        self._calls[call] = _Progress(replies, len(replies))
        try:
            for request, reply in zip(call.requests, replies, strict=True):
                job = self.engine.scheduler.add(request)
                self._writing[job] = _Writing(call, reply, Follower(job, self.engine.model.tokenizer))
        except Exception as error:
            _report("A request could not start", error)
            self._end(call, internal_error())

    def _step(self) -> bool:
        """Say whether the engine survived. If not, its pool may be half written, so it is released with its jobs."""
        computed = self.engine.computed_tokens
        try:
            step = by_job(self.engine.step())
        except Exception as error:
            _report("A forward pass failed", error)
            self._metrics.step_failures.inc()
            self.engine.release()
            return False
        self._metrics.computed_tokens.inc(self.engine.computed_tokens - computed)
        calls = dict.fromkeys(self._writing[job].call for job in step)
        for job, drawn in step.items():
            if job in self._writing:  # Another choice of its call may just have failed.
                self._advance(job, drawn)
        for call in calls:
            if call in self._calls:
                self._publish(call)
        return True

    def _advance(self, job: Job, drawn: Sequence[Drawn]) -> None:
        call, reply, follower = self._writing[job]
        try:
            delta = reply.add(follower.catch_up(drawn), None if job.response.open else job.response.finish)
        except Exception as error:
            _report("A response could not be decoded", error)
            self._end(call, internal_error())
            return
        self._calls[call].unsent.append(delta)
        if delta.finish:
            self._calls[call].unfinished -= 1
            self._remove(job)

    def _publish(self, call: Call) -> None:
        progress, metrics = self._calls[call], self._metrics
        if not progress.started:
            progress.started = True
            metrics.first_token.observe(time.monotonic() - call.accepted)
        if call.streams or not progress.unfinished:
            call.deliver(progress.unsent)
            progress.unsent = []
        if not progress.unfinished:
            usage = Usage(
                sum(len(request.prompt_ids) for request in call.requests if request.sample == 0),
                sum(reply.tally.total for reply in progress.replies),
                sum(reply.tally.critical for reply in progress.replies),
            )
            metrics.prompt_tokens.inc(usage.prompt_tokens)
            metrics.completion_tokens.inc(usage.completion_tokens)
            metrics.critical_tokens.inc(usage.critical_tokens)
            metrics.duration.observe(time.monotonic() - call.accepted)
            self._end(call, usage)

    def _recover(self) -> None:
        """After a failed pass, give each response a step on its own. Only those that fail again are lost."""
        suspects, self._writing = self._writing.values(), {}
        cleared = []
        for suspect in suspects:
            if suspect.call not in self._calls:
                continue
            job = self._resume(suspect)
            before, survived = suspect.follower.drawn, True
            while survived and job in self._writing and suspect.follower.drawn == before:
                survived = self._step()
            if not survived:
                self._writing.clear()
                self._end(suspect.call, internal_error())
            elif job in self._writing:
                self._remove(job)
                cleared.append(suspect)
        for writing in cleared:
            if writing.call in self._calls:
                self._resume(writing)

    def _resume(self, writing: _Writing) -> Job:
        job = self.engine.scheduler.add(writing.follower.job.request)
        writing.follower.move_to(job)
        self._writing[job] = writing
        return job

    def _end(self, call: Call, outcome: Usage | ApiError) -> None:
        self._forget(call)
        call.deliver(outcome)

    def _forget(self, call: Call) -> None:
        self._open.discard(call)
        if (progress := self._calls.pop(call, None)) and progress.unfinished:
            for job in [job for job, writing in self._writing.items() if writing.call is call]:
                self._remove(job)

    def _remove(self, job: Job) -> None:
        del self._writing[job]
        if job.response.open:  # The scheduler lets go of a finished job by itself.
            self.engine.scheduler.remove(job)

    def _measure(self) -> None:
        scheduler, metrics = self.engine.scheduler, self._metrics
        metrics.running.set(len(scheduler.running))
        metrics.waiting.set(len(scheduler.waiting))
        metrics.kv_capacity.set(scheduler.cache.capacity)
        metrics.kv_used.set(scheduler.cache.capacity - scheduler.cache.free)


def _stopping() -> ApiError:
    return ApiError("The server is shutting down.", status=503)


def _report(what: str, error: Exception) -> None:
    log.error(f"{what}.\n{''.join(traceback.format_exception(error)).rstrip()}")
