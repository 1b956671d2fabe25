"""Answers a problem or a data set."""

from collections.abc import Generator
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from pathlib import Path

from anabranch.clients.opening import open_sampler
from anabranch.core import progress
from anabranch.core.decision import DEFAULT_ROUNDS, StrategyName
from anabranch.core.problem import Problem
from anabranch.core.settings import EngineSettings, Prompt, Sampling
from anabranch.core.trace import Trace
from anabranch.data import Data, Source
from anabranch.data.loading import load_prompts
from anabranch.engine.engine import Engine
from anabranch.engine.request import Request, Sampler, requests_for
from anabranch.engine.stream import Watch
from anabranch.errors import AnabranchError
from anabranch.evaluation.behaviour import warn_of_cut_paths
from anabranch.evaluation.from_run import RunSettings
from anabranch.evaluation.sampling import grade_sampled, with_strategy
from anabranch.evaluation.settings import EvalSettings
from anabranch.functions.calling import Function
from anabranch.grading.verdicts import TraceGrader
from anabranch.model.model import Model
from anabranch.storage import outputs


def generate(
    model: Model | str | Path,
    problem: str | None = None,
    *,
    data: Source | None = None,
    samples: int = 1,
    strategy: StrategyName | None = None,
    rounds: int = DEFAULT_ROUNDS,
    grader: Function | None = None,
    prompt: Prompt | str | None = None,
    sampling: Sampling | None = None,
    engine: EngineSettings | None = None,
    out: str | Path | None = None,
    view: AbstractContextManager[Watch] | None = None,
) -> list[Trace]:
    """Answer one problem or a data set. The traces are graded where there is a gold or a user's grader.

    A run's model has the run's grader by default. If that is a user's, the traces get verdicts only when it is named.

    There is one for each row and sample, in order, repeats too. With a `strategy`, a row's samples become one trace.
    The keys that `sampling` sets replace the model's own. With `engine.remote`, servers sample, and no weights are
    loaded. On the local engine, a `view` takes the progress bar's place and is shown each step's tokens.
    """
    if (problem is None) == (data is None):
        raise AnabranchError("Give either a problem or a data set.")
    if not isinstance(problem, str | None):
        raise AnabranchError("A problem is one string. Give several, or rows, as `data`.")
    if problem is not None and not problem.strip():
        raise AnabranchError("The prompt is empty.")
    if samples < 1:
        raise AnabranchError(f"samples must be at least 1, not {samples}.")
    choosing = EvalSettings.parse({"samples": samples, "strategy": strategy, "rounds": rounds})
    run = RunSettings(model)
    is_ungraded = grader is None and run.has_users_grader
    # The exact grader marks answers and counts votes just as a user's does.
    trace_grader = TraceGrader("exact" if is_ungraded else grader or run.grader())
    source = None if data is None else Data.parse(data).for_function(not trace_grader.needs_gold)
    if out is not None:
        outputs.check_output(Path(out), outputs.TRACES, source and source.source)
    problems = load_prompts(source) if source else [Problem("0", problem or "")]
    info, sampler = open_sampler(model, engine)
    asked = info.prompt_with(prompt)
    requests = requests_for(info, problems, asked, info.sampling_with(sampling), 1 if strategy else samples)
    sampler = with_strategy(sampler, info, asked, trace_grader, choosing)
    with trace_grader, closing(_shown(sampler, requests, view)) as sampled:
        finished = grade_sampled(sampled, trace_grader)
    if is_ungraded:
        finished = {request: replace(trace, verdict=None) for request, trace in finished.items()}
    warn_of_cut_paths(list(finished.values()))
    if out is not None:
        outputs.TRACES.write(Path(out), (finished[request].to_row(request.problem) for request in requests))
    return [finished[request] for request in requests]


def _shown(
    sampler: Sampler, requests: list[Request], view: AbstractContextManager[Watch] | None
) -> Generator[tuple[Request, Trace]]:
    if view and isinstance(sampler, Engine):
        with view as sampler.watch:
            yield from sampler.sample(requests)
        return
    with progress.bar("generate", len(requests), counts_tokens=True) as advance:
        for finished in sampler.sample(requests):
            yield finished
            advance()
