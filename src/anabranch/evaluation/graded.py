"""Sampling and grading at the same time."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import replace

from anabranch.core.markup import for_grading
from anabranch.core.trace import Trace
from anabranch.engine.request import Request, Sampler
from anabranch.grading import Grade, Grader


def sample_graded(sampler: Sampler, grader: Grader, requests: Iterable[Request]) -> Iterator[tuple[Request, Trace]]:
    """Yield each trace once it has its verdict. One whose problem has no gold gets none."""
    waiting: deque[tuple[Request, Trace, Future[Grade]]] = deque()

    def settle() -> tuple[Request, Trace]:
        request, trace, future = waiting.popleft()
        grade = future.result()
        return request, replace(trace, verdict=grade.verdict, extracted=grade.extracted)

    for request, trace in sampler.sample(requests):
        if trace.answer is None:
            yield request, trace
        else:
            text = for_grading(trace.text, trace.prefill, trace.tag_names)
            waiting.append((request, trace, grader.submit(text, trace.answer)))
        while waiting and waiting[0][2].done():
            yield settle()
    while waiting:
        yield settle()
