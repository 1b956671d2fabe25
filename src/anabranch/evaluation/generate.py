"""Answers problems or a data set, and streams the answer to one problem."""

from collections import abc
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from anabranch.clients.opening import open_sampler
from anabranch.core import progress
from anabranch.core.decision import DEFAULT_ROUNDS, StrategyName
from anabranch.core.problem import Message, Problem
from anabranch.core.settings import EngineSettings, Prompt, Sampling
from anabranch.core.trace import Trace
from anabranch.data import Data, Source
from anabranch.data.chats import read_chat, roles_in
from anabranch.data.loading import load_prompts
from anabranch.engine.engine import Engine
from anabranch.engine.request import Request, Sampler, requests_for
from anabranch.engine.sequence import Sequence
from anabranch.engine.stream import Piece, Token, TokenStream, joined
from anabranch.errors import AnabranchError
from anabranch.evaluation.behaviour import warn_of_cut_paths, warn_of_timeouts
from anabranch.evaluation.from_run import RunSettings
from anabranch.evaluation.sampling import asked_with, grade_sampled, with_keywords, with_strategy
from anabranch.evaluation.settings import EvalSettings
from anabranch.functions.calling import Function
from anabranch.grading.verdicts import TraceGrader
from anabranch.model.loading import as_model
from anabranch.model.model import Model
from anabranch.storage import outputs
from anabranch.tokenizer.templated import marked
from anabranch.tools.environment import posed, started
from anabranch.tools.settings import ToolSettings
from anabranch.tools.toolbox import Toolbox, equipped, load_toolbox

Question = str | abc.Sequence[Message]
View = Callable[[Problem, Iterator[list[Token]]], None]
"""It shows a response while it takes the tokens of each step, up to the last."""


def generate(
    model: Model | str | Path,
    problem: Question | abc.Sequence[Question] | None = None,
    *,
    data: Source | None = None,
    samples: int = 1,
    strategy: StrategyName | None = None,
    rounds: int = DEFAULT_ROUNDS,
    grader: Function | None = None,
    tools: abc.Sequence[Function] | None = None,
    environment: Function | None = None,
    tool_timeout: float | None = None,
    prompt: Prompt | str | None = None,
    sampling: Sampling | None = None,
    engine: EngineSettings | None = None,
    out: str | Path | None = None,
    view: View | None = None,
    **sampling_keys: Any,
) -> list[Trace]:
    """Answer a problem, a list of them or a data set. The traces are graded where there is a gold or a user's grader.

    A problem is a string or a list of chat messages. If the last is the assistant's, the response continues it.
    An `environment` may pose the problem itself. A run's model has the run's built-in tools and grader by default. If
    its grader is a user's, the traces get verdicts only when that is named.

    There is one for each row and sample, in order, repeats too. With a `strategy`, a row's samples become one trace.
    The keys that `sampling` sets, or that are given as keywords, replace the model's own. With `engine.remote`, servers
    sample, and no weights are loaded. For a single local response, a `view` takes the progress bar's place.
    """
    if (problem is None) == (data is None) and (data is not None or environment is None):
        raise AnabranchError("Give either a problem or a data set.")
    sampling = with_keywords(sampling, sampling_keys, generate)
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
    given = ToolSettings.parse({"tools": tools, "environment": environment, "tool_timeout": tool_timeout})
    toolbox = load_toolbox(run.tools(given, sampling))
    if source:
        problems = list(equipped(load_prompts(posed(source, toolbox, "eval")), toolbox))
    else:
        is_several = isinstance(problem, list | tuple) and problem and not roles_in(problem)
        problems = _typed(list(problem or ()) if is_several else [problem], toolbox)
    info, sampler = open_sampler(model, engine)
    asked = asked_with(info, prompt, toolbox)
    if source:
        problems = marked(problems, info.tokenizer, asked, source.label)
    elif asked.template != "raw" and any(map(info.tokenizer.is_templated, problems)):
        progress.log.warning("A typed prompt stays text, even in the chat format. The raw prompt sends it as it is.")
    requests = requests_for(info, problems, asked, info.sampling_with(sampling), 1 if strategy else samples)
    sampler = with_strategy(sampler, info, asked, trace_grader, choosing)
    with trace_grader, closing(_shown(sampler, requests, view)) as sampled:
        finished = grade_sampled(sampled, trace_grader)
    if is_ungraded:
        finished = {request: replace(trace, verdict=None) for request, trace in finished.items()}
    warn_of_cut_paths(list(finished.values()))
    warn_of_timeouts(list(finished.values()))
    if out is not None:
        outputs.TRACES.write(Path(out), (finished[request].to_row(request.problem) for request in requests))
    return [finished[request] for request in requests]


def stream(
    model: Model | str | Path,
    problem: Question | None = None,
    *,
    tools: abc.Sequence[Function] | None = None,
    environment: Function | None = None,
    tool_timeout: float | None = None,
    prompt: Prompt | str | None = None,
    sampling: Sampling | None = None,
    engine: EngineSettings | None = None,
    **sampling_keys: Any,
) -> Generator[Piece]:
    """Yield the pieces of the response that `generate` would give, as they are written. A block's paths alternate.

    The model runs only while the caller waits for a piece, and leaving the loop frees the engine.
    """
    sampling = with_keywords(sampling, sampling_keys, stream)
    given = ToolSettings.parse({"tools": tools, "environment": environment, "tool_timeout": tool_timeout})
    toolbox = load_toolbox(RunSettings(model).tools(given, sampling))
    (question,) = _typed([problem], toolbox)
    if engine and engine.remote:
        raise AnabranchError("stream needs the local engine. To stream from other servers, use serve --remote.")
    model = as_model(model)
    asked, chat = asked_with(model, prompt, toolbox), question.messages
    (request,) = requests_for(model, [question], asked, model.sampling_with(sampling), 1)
    opening = model.tokenizer.open_thinking(chat, asked, chat[-1]["role"] == "assistant") if chat else ""
    return _pieces(Engine(model, engine), request, opening)


def _typed(questions: list[Any], toolbox: Toolbox | None) -> list[Problem]:
    """An environment gets each problem as a row with a `prompt`, and an empty row if there is none."""
    if questions == [None] and toolbox and toolbox.environment:
        return started([Problem("0", "")], [{}], toolbox, "eval")
    problems = [_problem(each, str(number)) for number, each in enumerate(questions)]
    if toolbox and toolbox.environment:
        return started(problems, [{"prompt": each} for each in questions], toolbox, "eval")
    return list(equipped(problems, toolbox))


def _problem(question: Any, problem_id: str) -> Problem:
    if isinstance(question, str):
        if not question.strip():
            raise AnabranchError("The prompt is empty.")
        return Problem(problem_id, question)
    if "user" not in roles_in(question):
        raise AnabranchError(
            "A problem is a string, or a list of messages that each have a role, and of which one is the user's. "
            f"Rows go in `data`. This is neither: {question!r:.100}"
        )
    chat = read_chat(question, f"Problem {problem_id}")
    asked = [message["content"] for message in chat if message["role"] == "user"]
    return Problem(problem_id, asked[-1], messages=chat)


def _pieces(engine: Engine, request: Request, opening: str) -> Generator[Piece]:
    for tokens in _steps(engine, engine.add(request), opening):
        yield from joined(token.piece for token in tokens if token.piece)


def _steps(engine: Engine, sequence: Sequence, opening: str = "") -> Generator[list[Token]]:
    tokens = TokenStream(sequence, engine.model.tokenizer, opening)
    try:
        while not sequence.finished:
            if engine.step():
                yield tokens.read()
    finally:
        engine.release()


def _shown(sampler: Sampler, requests: list[Request], view: View | None) -> Generator[tuple[Request, Trace]]:
    if view and isinstance(sampler, Engine) and len(requests) == 1:
        sequence = sampler.add(requests[0])
        view(sequence.request.problem, _steps(sampler, sequence))
        yield sequence.request, sampler.trace(sequence)
        return
    with progress.bar("generate", len(requests), counts_tokens=True) as advance:
        for finished in sampler.sample(requests):
            yield finished
            advance()
