"""The one thread that drives the engine. Other threads submit requests to it, and it delivers what they write."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue

from anabranch.clients.remote_sampler import Outcome, RemoteEngine
from anabranch.core.progress import log
from anabranch.engine.engine import Engine
from anabranch.engine.request import Request
from anabranch.engine.sequence import Sequence
from anabranch.server.choice import ChoiceStream, Delta
from anabranch.server.errors import ApiError, internal_error, remote_error, shutting_down
from anabranch.server.metrics import ServerMetrics


@dataclass(eq=False)
class Submission:
    """Responses that are wanted together, so that they fail and are cancelled together."""

    requests: list[Request]
    stop: list[str]
    opening: str
    """The thinking tag that the prompts leave open, if any."""
    streams: bool
    """Whether each step gives a delta. Otherwise a response has only one, which is all of it."""
    deliver: Callable[[Delta | ApiError], None]
    """This is called on the engine's thread, and must not block."""
    accepted: float | None
    """When its client began to wait for a first token. It is None once there has been one."""
    choices: dict[Sequence, ChoiceStream] = field(default_factory=dict)


class EngineLoop:
    """The HTTP thread calls `places`, `submit` and `cancel`. The private methods run on the one that calls `run`."""

    def __init__(self, engine: Engine | RemoteEngine, max_queue: int) -> None:
        self.engine = engine
        self.stopped = False
        self.metrics = ServerMetrics()
        self._max_queue = max_queue
        self._taken = 0
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._open: set[Submission] = set()
        self._unfinished: dict[Sequence, Submission] = {}
        self.metrics.queued.set_function(lambda: self._taken)

    @contextmanager
    def places(self, wanted: int) -> Iterator[None]:
        """Bound the responses in the server. Each keeps its place until it is read, so slow readers count too."""
        limit = self._max_queue
        if wanted > limit:
            raise ApiError(f"That is {wanted} responses, and this server's queue holds {limit}.", param="n")
        if self._taken + wanted > limit:
            raise ApiError(f"The queue of {limit} responses is full. Try again soon.", status=429, code="queue_full")
        self._taken += wanted
        try:
            yield
        finally:
            self._taken -= wanted

    def submit(self, submission: Submission) -> None:
        """Its owner must `cancel` it in the end, whatever has become of it."""
        self._open.add(submission)
        self._inbox.put(partial(self._add, submission))
        if self.stopped:
            submission.deliver(shutting_down())

    def cancel(self, submission: Submission) -> None:
        self._inbox.put(partial(self._abort, submission))

    def stop(self) -> None:
        self.stopped = True
        self._inbox.put(lambda: None)

    def run(self) -> None:
        """Serve until `stop` or an interrupt, and then send an error to the submissions that are still open."""
        try:
            while not self.stopped:
                self.metrics.record(self.engine)
                if not self._unfinished:
                    self._inbox.get()()  # There is nothing to compute, so wait.
                for _ in range(self._inbox.qsize()):
                    self._inbox.get()()
                if isinstance(self.engine, RemoteEngine):
                    self._deliver(self.engine.step())
                    continue
                try:
                    self._step(self.engine)
                except Exception as error:
                    log.warning(f"A forward pass failed, so each of its responses is tried alone: {error!r}")
                    self._recover(self.engine)
        finally:
            self.stopped = True
            for submission in self._open.copy():
                submission.deliver(shutting_down())

    def _add(self, submission: Submission) -> None:
        tokenizer = self.engine.model.tokenizer
        try:
            for index, request in enumerate(submission.requests):
                sequence = self.engine.add(request)
                choice = ChoiceStream(index, sequence, tokenizer, submission.stop, submission.opening)
                submission.choices[sequence] = choice
                self._unfinished[sequence] = submission
        except Exception as error:
            self._fail(submission, internal_error(error))

    def _step(self, engine: Engine) -> list[Sequence]:
        """Step the engine and deliver its tokens. Return the sequences that advanced."""
        computed = engine.computed_tokens
        try:
            advanced = engine.step() if self._unfinished else []
        except Exception:
            self.metrics.step_failures.inc()
            engine.release()
            raise
        self.metrics.computed_tokens.inc(engine.computed_tokens - computed)
        self._deliver(dict.fromkeys(advanced))
        return advanced

    def _deliver(self, outcomes: Mapping[Sequence, Outcome | None]) -> None:
        for sequence, submission in [(each, self._unfinished[each]) for each in outcomes]:
            try:
                if isinstance(outcome := outcomes[sequence], Exception):
                    self._fail(submission, remote_error(outcome))
                else:
                    self._publish(submission, sequence)
            except Exception as error:
                self._fail(submission, internal_error(error))

    def _publish(self, submission: Submission, sequence: Sequence) -> None:
        if submission.accepted is not None:
            self.metrics.first_token.observe(time.monotonic() - submission.accepted)
            submission.accepted = None
        choice = submission.choices[sequence]
        choice.read()
        if choice.finish:
            self._remove(sequence)  # The engine does not know about stop strings.
        if choice.finish or submission.streams:
            submission.deliver(choice.take())

    def _recover(self, engine: Engine) -> None:
        """After a failed pass, run each sequence alone until it samples a token. Those that fail again are lost."""
        for sequence, submission in list(self._unfinished.items()):
            if submission not in self._open:  # Another of its choices has just failed.
                continue
            engine.resume(sequence)
            try:
                while not self._step(engine):  # A long sequence takes several passes to recompute.
                    pass
            except Exception as error:
                self._fail(submission, internal_error(error))
            engine.abort(sequence)
        for sequence in self._unfinished:
            engine.resume(sequence)

    def _fail(self, submission: Submission, error: ApiError) -> None:
        submission.deliver(error)
        self._abort(submission)

    def _abort(self, submission: Submission) -> None:
        self._open.discard(submission)
        for sequence in submission.choices:
            self._remove(sequence)

    def _remove(self, sequence: Sequence) -> None:
        if self._unfinished.pop(sequence, None):
            self.engine.abort(sequence)
