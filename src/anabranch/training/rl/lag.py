"""`lag = 1`: while one step trains, the next is sampled from the weights that this one began with."""

from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from anabranch.core.trace import Trace
from anabranch.engine.request import Request, Sampler
from anabranch.errors import AnabranchError
from anabranch.training.learner import Learner


class Lookahead:
    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self._thread = ThreadPoolExecutor(1)
        self._sampling: Future[list[Trace]] | None = None
        self._failure: BaseException | None = None

    def sample(self, sampler: Sampler, requests: list[Request]) -> Iterable[tuple[Request, Trace]]:
        """What was sampled ahead. A first step has nothing, and nor has one whose data has changed since."""
        if self._failure:
            raise self._failure
        stored = {_key(trace.id, trace): trace for trace in self._learner.next_rollouts}
        if all(_key(each.problem.id, each) in stored for each in requests):
            return [(each, stored[_key(each.problem.id, each)]) for each in requests]
        return sampler.sample(requests)

    def start(self, sampler: Sampler, requests: list[Request], *, beside_training: bool) -> None:
        def sample() -> list[Trace]:
            return [trace for _, trace in sampler.sample(requests)]

        if beside_training:
            self._sampling = self._thread.submit(sample)
        else:
            self._sampling = Future()
            self._sampling.set_result(sample())

    @contextmanager
    def step(self) -> Iterator[None]:
        """Wait for any sampling that starts within the block. Its traces replace the last only if the step is made.

        By then the weights have changed, so a failure to sample is left for the next step to raise.
        """
        self._sampling = None
        try:
            yield
        finally:
            failure = self._sampling.exception() if self._sampling else None
        if failure and not isinstance(failure, AnabranchError):
            raise failure
        self._failure = failure
        self._learner.next_rollouts = self._sampling.result() if self._sampling and not failure else []


def _key(problem: str, asked: Request | Trace) -> Hashable:
    return problem, asked.sample, tuple(asked.prompt_ids)
