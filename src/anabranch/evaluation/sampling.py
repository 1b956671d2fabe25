"""Sampling many requests: graded as they finish, or for a log that several ranks fill together."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from anabranch.clients.chat import Outcome, SamplerOf
from anabranch.core import progress
from anabranch.core.problem import Problem
from anabranch.core.progress import log
from anabranch.core.settings import Prompt
from anabranch.core.trace import Trace
from anabranch.engine.request import ModelInfo, Request, Sampler
from anabranch.evaluation.settings import EvalSettings
from anabranch.grading.verdicts import TraceGrader
from anabranch.strategies.sampler import StrategySampler

if TYPE_CHECKING:
    from anabranch.distributed.ranks import Ranks


def grade_sampled(sampled: Iterable[tuple[Request, Trace]], grader: TraceGrader) -> dict[Request, Trace]:
    """Grade what a sampler yields, while it goes on sampling."""
    requests = []

    def pairs() -> Iterator[tuple[Trace, Problem]]:
        for request, trace in sampled:
            requests.append(request)
            yield trace, request.problem

    traces = grader.grade(pairs())
    return dict(zip(requests, traces, strict=True))


def with_strategy(
    sampler: Sampler, model: ModelInfo, prompt: Prompt, grader: TraceGrader, settings: EvalSettings
) -> Sampler:
    """A sampler that answers each request by the settings' strategy, if they have one."""
    if settings.strategy is None:
        return sampler
    if settings.samples_for("") == 1 and settings.strategy != "aggregate":
        log.warning(f"With one sample, the strategy {settings.strategy} has nothing to choose from. Raise samples.")
    return StrategySampler(
        sampler=sampler,
        model=model,
        prompt=prompt,
        grader=grader,
        strategy=settings.strategy,
        samples_for=settings.samples_for,
        rounds=settings.rounds,
    )


def sample_share(
    sampler: SamplerOf[Outcome], missing: Sequence[Request], ranks: "Ranks | None", title: str, done: int
) -> Generator[tuple[Request, Outcome]]:
    """Sample this rank's share of the requests under a progress bar. `done` counts those that were stored earlier."""
    if ranks:
        missing = ranks.share(missing, lambda request: (request.problem.benchmark, request.problem.id))
        title, done = ranks.titled(title), done // ranks.size
    with progress.bar(title, done + len(missing), done, counts_tokens=True) as advance:
        for finished in sampler.sample(missing):
            yield finished
            advance()
