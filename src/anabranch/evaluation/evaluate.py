"""`evaluate`: scoring a model on benchmarks."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from anabranch.clients.endpoint import EndpointSampler
from anabranch.clients.http import NoReplyError
from anabranch.clients.opening import open_sampler
from anabranch.core import dates
from anabranch.core.decision import DEFAULT_ROUNDS, StrategyName
from anabranch.core.problem import Problem
from anabranch.core.settings import EndpointSettings, EngineSettings, Prompt, Sampling, read_template
from anabranch.core.trace import Trace
from anabranch.data import Source
from anabranch.engine.request import SamplerOf
from anabranch.errors import AnabranchError
from anabranch.evaluation.from_run import RunSettings
from anabranch.evaluation.runner import Evaluator
from anabranch.evaluation.sampling import asked_with, with_keywords
from anabranch.evaluation.scorer import Evaluation, Scorer
from anabranch.evaluation.settings import EvalSettings, has_users_function
from anabranch.functions.calling import TIMEOUT, Function
from anabranch.model.model import Model
from anabranch.storage import files
from anabranch.storage.evaluation_folder import EvaluationFolder
from anabranch.storage.identity import Identity, digest, digest_problems
from anabranch.storage.run_folder import run_around
from anabranch.tokenizer.templated import marked
from anabranch.tools.settings import ToolSettings
from anabranch.tools.toolbox import load_toolbox


def evaluate(
    model: Model | str | Path,
    *data: Source,
    protocol: str | None = None,
    samples: int | None = None,
    k: int | None = None,
    vote_tokens: int | None = None,
    strategy: StrategyName | None = None,
    rounds: int = DEFAULT_ROUNDS,
    limit: int | None = None,
    grader: Function | None = None,
    reward: Function | None = None,
    reward_timeout: float = TIMEOUT,
    tools: Sequence[Function] | None = None,
    environment: Function | None = None,
    tool_timeout: float | None = None,
    prompt: Prompt | str | None = None,
    sampling: Sampling | None = None,
    engine: EngineSettings | None = None,
    endpoint: str | None = None,
    requests: EndpointSettings | None = None,
    out: str | Path | None = None,
    under: str | Path | None = None,
    **sampling_keys: Any,
) -> Evaluation:
    """Score a model on benchmarks. The keywords are those of a recipe's `[eval]`, and any key of `Sampling`.

    Traces and results are kept in the folder `out`, or in a folder below `under` that is named after the model and
    the settings. Calling again with the same folder resumes. A run's model has the run's grader by default.
    With `endpoint`, the address of a server with OpenAI's chat API, `model` is that server's name for it.
    """
    if endpoint is not None and (engine or not isinstance(model, str)):
        raise AnabranchError("With an endpoint, the model is the server's name for it, and there is no engine.")
    if out is not None and (owner := run_around(Path(out))):
        raise AnabranchError(f"{out} belongs to the run in {owner.path}. Name another folder.")
    sampling = with_keywords(sampling, sampling_keys, evaluate)
    run = RunSettings(model)
    given = {"protocol": protocol, "samples": samples, "k": k, "vote_tokens": vote_tokens, "limit": limit}
    given |= {"strategy": strategy, "rounds": rounds}
    functions = {"grader": grader or run.grader(), "reward": reward, "reward_timeout": reward_timeout}
    settings = EvalSettings.parse({"data": data, **given, **functions})
    is_users = has_users_function(settings.grader, settings.reward)
    settings = settings.replace(data=[run.reading(each).for_function(is_users) for each in settings.data])
    scorer = Scorer(settings)
    given_tools = ToolSettings.parse({"tools": tools, "environment": environment, "tool_timeout": tool_timeout})
    toolbox = load_toolbox(run.tools(given_tools, sampling) if endpoint is None else given_tools)
    if toolbox and endpoint is not None:
        raise AnabranchError("An endpoint's model runs its own turns, so it takes no tools. Serve it with --tool.")
    is_rewarded = reward is not None or bool(toolbox and toolbox.has_reward)
    benchmarks = settings.load(need_answer=scorer.grader.is_maths and not is_rewarded, toolbox=toolbox)
    problems = [problem for own in benchmarks.values() for problem in own]
    if not is_rewarded:
        scorer.grader.check_golds(problems)
    if not benchmarks:
        raise AnabranchError("Name a data set or a protocol to evaluate on.")
    sampling = Sampling.parse(settings.sampling_changes | sampling.given())
    sampler: SamplerOf[Trace | NoReplyError]
    if endpoint is None:
        opened, sampler = open_sampler(model, engine)
        asked, sampling = asked_with(opened, prompt, toolbox), opened.sampling_with(sampling)
        benchmarks = {name: marked(own, opened.tokenizer, asked, name) for name, own in benchmarks.items()}
        make_evaluator = partial(Evaluator, opened, benchmarks, scorer, asked, sampling)
    else:
        asked = Prompt.parse(read_template(prompt, Path()) if isinstance(prompt, str) else prompt or {})
        sampler = EndpointSampler.as_listed(endpoint, str(model), asked, sampling, requests or EndpointSettings())
        make_evaluator = partial(Evaluator, sampler, benchmarks, scorer, sampler.prompt, sampler.sampling)
    evaluator = make_evaluator()
    if out is None and under is not None:
        out = _folder_under(Path(under), evaluator.identity, problems, endpoint)
    if out is None:
        return evaluator.run(sampler, None)
    folder = EvaluationFolder(Path(out))
    with files.locked(folder.path), dates.fixed(folder.date()):
        folder.claim(evaluator.identity)
        folder.note(model_name=run.model_name if endpoint is None else str(model))
        if endpoint is None and opened.tokenizer.writes_date:
            folder.note(date=dates.now().isoformat())
            evaluator = make_evaluator()
        return evaluator.run(sampler, folder)


def _folder_under(parent: Path, identity: Identity, problems: list[Problem], endpoint: str | None) -> Path:
    """A folder that is named after the identity and the problems, unless one of the earliest kind is there."""
    address = [endpoint] if endpoint else []  # Two servers may have different models under one name.
    own = parent / f"eval-{digest(identity.values, digest_problems(problems), *address)[:10]}"
    asked = {(problem.benchmark, problem.text, problem.answer) for problem in problems}
    for folder in map(EvaluationFolder, [] if own.exists() else sorted(parent.glob("eval-????????"))):
        if folder.exists() and not identity.differences(folder.header()):
            stored = {(row["benchmark"], row["problem"], row["answer"]) for row in folder.traces}
            if stored == asked or (stored < asked and not folder.results()):
                return folder.path
    return own
