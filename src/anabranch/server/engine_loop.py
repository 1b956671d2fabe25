"""The one thread that drives the engine. Other threads submit requests to it, and it delivers what each step wrote."""

import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

from anabranch.core.decision import Decision
from anabranch.core.progress import log
from anabranch.engine.engine import Engine
from anabranch.engine.request import Request
from anabranch.engine.sequence import Sequence
from anabranch.engine.stream import TokenStream
from anabranch.server.choice import ChoiceStream, Delta
from anabranch.server.errors import ApiError, internal_error, shutting_down
from anabranch.server.metrics import ServerMetrics
from anabranch.strategies.contest import Contest


class Usage(NamedTuple):
    prompt_tokens: int
    completion_tokens: int
    critical_tokens: int
    cut_paths: int


Update = list[Delta] | Usage | ApiError
"""A submission gets deltas, and at the end its usage or an error."""


@dataclass(eq=False)
class Submission:
    """One HTTP request, with an engine request for each response. The fields after `contest` belong to the loop."""

    requests: list[Request]
    stop: list[str]
    streams: bool
    deliver: Callable[[Update], None]
    """This is called on the engine's thread, and must not block."""
    contest: Contest | None = None
    """If there is one, its waves are sampled in place of `requests`, and only the winner is delivered."""
    accepted: float = field(default_factory=time.monotonic)
    choices: dict[Sequence, ChoiceStream] = field(default_factory=dict)
    unsent: list[Delta] = field(default_factory=list)
    has_tokens: bool = False
    wave: list[Sequence] = field(default_factory=list)
    decision: Decision | None = None


class EngineLoop:
    """Any thread may call `submit`, `cancel` and `stop`. Everything else happens on the thread that calls `run`."""

    def __init__(self, engine: Engine, metrics: ServerMetrics) -> None:
        self.engine = engine
        self.stopped = False
        self._metrics = metrics
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._accepting = threading.Lock()
        self._open: set[Submission] = set()
        self._unfinished: dict[Sequence, Submission] = {}

    def submit(self, submission: Submission) -> None:
        with self._accepting:
            if self.stopped:
                raise shutting_down()
            self._open.add(submission)
        self._inbox.put(partial(self._add, submission))

    def cancel(self, submission: Submission) -> None:
        self._inbox.put(partial(self._abort, submission))

    def stop(self) -> None:
        self.stopped = True
        self._inbox.put(lambda: None)

    def run(self) -> None:
        """Serve until `stop` or an interrupt, and then send an error to the submissions that are still open."""
        try:
            while not self.stopped:
                self._metrics.record(self.engine.stats())
                if not self._unfinished:
                    self._inbox.get()()  # There is nothing to compute, so wait.
                for _ in range(self._inbox.qsize()):
                    self._inbox.get()()
                if self._unfinished and self._step() is None:
                    self._recover()
        finally:
            with self._accepting:
                self.stopped = True
            for submission in self._open:
                submission.deliver(shutting_down())

    def _add(self, submission: Submission) -> None:
        try:
            self._start(submission, submission.contest.wave if submission.contest else submission.requests)
        except Exception as error:
            _log_failure("A request could not start", error)
            self._end(submission, internal_error())

    def _start(self, submission: Submission, requests: list[Request]) -> None:
        submission.wave = []
        for request in requests:
            sequence = self.engine.add(request)
            tokens = TokenStream(sequence, self.engine.model.tokenizer)
            submission.choices[sequence] = ChoiceStream(len(submission.choices), tokens, submission.stop)
            submission.wave.append(sequence)
            self._unfinished[sequence] = submission

    def _step(self) -> list[Sequence] | None:
        """Step the engine and deliver its tokens. Return the sequences that advanced, or None if the pass failed."""
        computed = self.engine.computed_tokens
        try:
            advanced = self.engine.step()
        except Exception as error:
            _log_failure("A forward pass failed", error)
            self._metrics.step_failures.inc()
            self.engine.release()
            return None
        self._metrics.computed_tokens.inc(self.engine.computed_tokens - computed)
        by_submission: dict[Submission, list[Sequence]] = {}
        for sequence in advanced:
            by_submission.setdefault(self._unfinished[sequence], []).append(sequence)
        for submission, sequences in by_submission.items():
            try:
                self._publish(submission, sequences)
            except Exception as error:
                _log_failure("A response could not be decoded", error)
                self._end(submission, internal_error())
        return advanced

    def _publish(self, submission: Submission, advanced: list[Sequence]) -> None:
        for sequence in advanced:
            delta = submission.choices[sequence].read()
            submission.unsent.append(delta)
            if delta.finish:
                del self._unfinished[sequence]
                self.engine.abort(sequence)  # The engine does not know about stop strings.
        seconds = time.monotonic() - submission.accepted
        if not submission.has_tokens:
            submission.has_tokens = True
            self._metrics.first_token.observe(seconds)
        finished = not any(sequence in self._unfinished for sequence in submission.choices)
        if finished and submission.contest:
            finished = self._advance(submission, submission.contest)
        if finished or (submission.streams and not submission.contest):
            submission.deliver(submission.unsent)
            submission.unsent = []
        if finished:
            usage = _usage(submission)
            self._metrics.prompt_tokens.inc(usage.prompt_tokens)
            self._metrics.completion_tokens.inc(usage.completion_tokens)
            self._metrics.critical_tokens.inc(usage.critical_tokens)
            self._metrics.duration.observe(seconds)
            self._end(submission, usage)

    def _advance(self, submission: Submission, contest: Contest) -> bool:
        """Start the contest's next wave, or keep only its winner's deltas and say that it is over."""
        winner = contest.advance([self.engine.trace(sequence) for sequence in submission.wave])
        if not winner or not winner.decision:
            self._start(submission, contest.wave)
            return False
        submission.decision = decision = winner.decision
        *earlier, last = [each._replace(choice=0) for each in submission.unsent if each.choice == decision.winner]
        submission.unsent = [*earlier, last._replace(decision=decision)]
        return True

    def _recover(self) -> None:
        """After a failed pass, run each sequence alone until it samples a token. Those that fail again are lost."""
        for sequence, submission in list(self._unfinished.items()):
            if submission not in self._open:  # Another of its choices has just failed.
                continue
            self.engine.resume(sequence)
            advanced = self._step()
            while advanced == []:  # A long sequence takes several passes to recompute.
                advanced = self._step()
            self.engine.abort(sequence)
            if advanced is None:
                self._end(submission, internal_error())
        for sequence in self._unfinished:
            self.engine.abort(sequence)  # A contest may have started a wave meanwhile.
            self.engine.resume(sequence)

    def _end(self, submission: Submission, outcome: Usage | ApiError) -> None:
        self._abort(submission)
        submission.deliver(outcome)

    def _abort(self, submission: Submission) -> None:
        self._open.discard(submission)
        for sequence in submission.choices:
            if self._unfinished.pop(sequence, None):
                self.engine.abort(sequence)


def _usage(submission: Submission) -> Usage:
    """A prompt that several responses share counts once."""
    choices, decision = submission.choices.values(), submission.decision
    prompts = [request.prompt_ids for request in submission.requests if request.sample == 0]
    if decision:
        prompts += [each.request.prompt_ids for each in submission.choices if each.request.prompt_ids != prompts[0]]
    return Usage(
        sum(map(len, prompts)),
        sum(choice.counts.total for choice in choices),
        decision.critical_tokens if decision else sum(choice.counts.critical for choice in choices),
        sum(choice.counts.cut_paths for choice in choices),
    )


def _log_failure(what: str, error: Exception) -> None:
    log.error(f"{what}.\n{''.join(traceback.format_exception(error)).rstrip()}")
