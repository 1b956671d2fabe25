"""What `generate` and evaluations share: keywords for sampling, grading while a sampler works, and a strategy."""

from collections.abc import Callable, Iterable, Mapping
from inspect import getfullargspec
from itertools import tee
from typing import Any

from anabranch.clients.endpoint import EndpointSampler
from anabranch.core.problem import Problem
from anabranch.core.progress import log
from anabranch.core.settings import Prompt, Sampling, suggest
from anabranch.core.trace import Trace
from anabranch.engine.request import ModelInfo, Request, SamplerOf, check_tools
from anabranch.errors import AnabranchError
from anabranch.evaluation.settings import EvalSettings
from anabranch.grading.verdicts import TraceGrader
from anabranch.strategies.driver import StrategyDriver
from anabranch.strategies.interface import StrategyInputs, noted
from anabranch.strategies.sampler import Outcome, StrategySampler
from anabranch.tools.outage import watched
from anabranch.tools.toolbox import Toolbox


def with_keywords(sampling: Sampling | None, keywords: Mapping[str, Any], function: Callable[..., Any]) -> Sampling:
    """`sampling`, changed by the keywords that are not the function's own."""
    if unknown := sorted(keywords.keys() - Sampling.model_fields.keys()):
        known = [*getfullargspec(function).kwonlyargs, *Sampling.model_fields]
        raise AnabranchError(f"{function.__name__} takes no keyword '{unknown[0]}'. {suggest(unknown[0], known)}")
    return (sampling or Sampling()).replace(**keywords)


def asked_with(model: ModelInfo, prompt: Prompt | str | None, toolbox: Toolbox | None) -> Prompt:
    """An environment poses its own task, so a model from elsewhere gets no instruction around it."""
    check_tools(model.tokenizer, toolbox)
    if model.tokenizer.grammar.calls and not toolbox:
        log.warning("This model was trained to call tools, and has none. Name them with --tool (tools= in Python).")
    asked = model.prompt_with(prompt)
    is_chosen = model.scoring or isinstance(prompt, str) or (prompt and "template" in prompt.given())
    return asked.replace(template="as-is") if toolbox and toolbox.environment and not is_chosen else asked


def grade_sampled(sampled: Iterable[tuple[Request, Trace]], grader: TraceGrader) -> dict[Request, Trace]:
    """Grade what a sampler yields, while it goes on sampling."""
    for_grader, for_requests = tee(watched(sampled))
    traces = grader.grade((trace, request.problem) for request, trace in for_grader)
    return {request: trace for (request, _), trace in zip(for_requests, traces, strict=True)}


def with_strategy(
    sampler: SamplerOf[Outcome],
    model: ModelInfo | EndpointSampler,
    prompt: Prompt,
    grader: TraceGrader,
    settings: EvalSettings,
) -> SamplerOf[Outcome]:
    """A sampler that answers each request by the settings' strategy, if they have one."""
    if (strategy := settings.strategy) is None:
        return sampler
    if settings.samples_for("") == 1 and strategy != "aggregate":
        log.warning(f"With one sample, the strategy {strategy} has nothing to choose from. Raise samples.")

    def encode(problem: Problem) -> list[int]:
        return [] if isinstance(model, EndpointSampler) else model.tokenizer.encode_prompt(problem, prompt)

    def driver_for(request: Request) -> StrategyDriver:
        inputs = StrategyInputs(
            request=request,
            samples=settings.samples_for(request.problem.benchmark or ""),
            rounds=settings.rounds,
            grader=grader,
            context=model.context,
            prompt_with_note=lambda note: encode(noted(request.problem, note)),
        )
        return StrategyDriver(strategy, inputs)

    return StrategySampler(sampler, driver_for)
