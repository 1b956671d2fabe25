"""Sampling many requests: graded as they finish, or for a log that several ranks fill together."""

from collections.abc import Generator, Iterable, Iterator, Sequence

from anabranch.core import progress
from anabranch.core.problem import Problem
from anabranch.core.trace import Trace
from anabranch.distributed.ranks import Ranks
from anabranch.engine.request import Request, Sampler
from anabranch.grading.verdicts import TraceGrader


def grade_sampled(sampled: Iterable[tuple[Request, Trace]], grader: TraceGrader) -> dict[Request, Trace]:
    """Grade what a sampler yields, while it goes on sampling."""
    requests = []

    def pairs() -> Iterator[tuple[Trace, Problem]]:
        for request, trace in sampled:
            requests.append(request)
            yield trace, request.problem

    traces = grader.grade(pairs())
    return dict(zip(requests, traces, strict=True))


def sample_share(
    sampler: Sampler, missing: Sequence[Request], ranks: Ranks, title: str, done: int
) -> Generator[tuple[Request, Trace]]:
    """Sample this rank's share of the requests under a progress bar. `done` counts those that were stored earlier."""
    own = ranks.share(missing, lambda request: request.problem.text)
    done //= ranks.size
    with progress.bar(ranks.titled(title), done + len(own), done, counts_tokens=True) as advance:
        for finished in sampler.sample(own):
            yield finished
            advance()
