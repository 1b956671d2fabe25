"""Sampling and grading at the same time."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace

from anabranch.core.markup import for_grading
from anabranch.core.trace import Trace
from anabranch.engine.request import Request, Sampler
from anabranch.grading import Grade, Grader


def grade_all(traces: Sequence[Trace], grader: Grader) -> list[Trace]:
    """The traces with their verdicts. One whose problem has no gold gets none."""
    futures = [_submit(trace, grader) for trace in traces]
    return [_with_grade(trace, future) for trace, future in zip(traces, futures, strict=True)]


def sample_graded(sampler: Sampler, grader: Grader, requests: Iterable[Request]) -> Iterator[tuple[Request, Trace]]:
    """Yield each trace once it has its verdict. Slow comparisons run beside the sampling."""
    waiting: deque[tuple[Request, Trace, Future[Grade] | None]] = deque()
    for request, trace in sampler.sample(requests):
        waiting.append((request, trace, _submit(trace, grader)))
        while waiting and (waiting[0][2] is None or waiting[0][2].done()):
            request, trace, future = waiting.popleft()
            yield request, _with_grade(trace, future)
    for request, trace, future in waiting:
        yield request, _with_grade(trace, future)


def _submit(trace: Trace, grader: Grader) -> Future[Grade] | None:
    if trace.answer is None:
        return None
    return grader.submit(for_grading(trace.text, trace.prefill, trace.tag_names), trace.answer)


def _with_grade(trace: Trace, future: Future[Grade] | None) -> Trace:
    return replace(trace, **future.result()._asdict()) if future else trace
