"""`generate` and `evaluate`: using a model without training it."""

import hashlib
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

from anabranch import files, progress
from anabranch.data import Data, Source, load_problems
from anabranch.errors import AnabranchError
from anabranch.evaluation.evaluate import Evaluation, run_evaluation
from anabranch.evaluation.graded import sample_graded
from anabranch.evaluation.settings import EvalSettings
from anabranch.grading import Grader
from anabranch.grading.rewards import RewardFunction
from anabranch.model.model import Model
from anabranch.problem import Problem
from anabranch.sampling.engine import Engine
from anabranch.sampling.remote import open_sampler
from anabranch.sampling.sampler import requests_for
from anabranch.sampling.stream import Watch, Watched
from anabranch.settings import EngineSettings, Prompt, Sampling
from anabranch.trace import Trace


def generate(
    model: Model | str | Path,
    problem: str | None = None,
    *,
    data: Source | None = None,
    samples: int = 1,
    prompt: Prompt | str | None = None,
    sampling: Sampling | None = None,
    engine: EngineSettings | None = None,
    out: str | Path | None = None,
    view: AbstractContextManager[Watch] | None = None,
) -> list[Trace]:
    """Answer one problem or a data set. The traces come in order, graded where there is a gold.

    The keys that `sampling` sets replace the model's own. With `engine.remote`, servers sample, and no weights are
    loaded. On the local engine, a `view` takes the progress bar's place and is shown each step's tokens.
    """
    if (problem is None) == (data is None):
        raise AnabranchError("Give either a problem or a data set.")
    if not isinstance(problem, str | None):
        raise AnabranchError("A problem is one string. Give several, or rows, as `data`.")
    if samples < 1:
        raise AnabranchError(f"samples must be at least 1, not {samples}.")
    source = None if data is None else Data.parse(data)
    if out is not None:
        files.check_output(Path(out), source and source.source)
    problems = load_problems(source, need_answer=False) if source else [Problem("0", problem or "")]
    policy, sampler = open_sampler(model, engine)
    requests = requests_for(policy, problems, policy.prompt_with(prompt), policy.sampling_with(sampling), samples)
    finished = {}
    with Grader() as grader, ExitStack() as shown:
        if view and isinstance(sampler, Engine):
            sampler, advance = Watched(sampler, shown.enter_context(view)), None
        else:
            advance = shown.enter_context(progress.bar("generate", len(requests)))
        for request, trace in sample_graded(sampler, grader, requests):
            finished[request] = trace
            if advance:
                advance()
    traces = [finished[request] for request in requests]
    if out is not None:
        files.write_lines(Path(out), (trace.to_row() for trace in traces))
    return traces


def evaluate(
    model: Model | str | Path,
    *data: Source,
    protocol: str | None = None,
    samples: int | None = None,
    k: int | None = None,
    vote_tokens: int | None = None,
    limit: int | None = None,
    reward: str | RewardFunction | None = None,
    prompt: Prompt | str | None = None,
    sampling: Sampling | None = None,
    engine: EngineSettings | None = None,
    out: str | Path | None = None,
    under: str | Path | None = None,
) -> Evaluation:
    """Score a model on benchmarks. The keywords are those of a recipe's `[eval]`.

    Traces and results are kept in the folder `out`, or in a folder below `under` that is named after the model and
    the settings. Calling again with the same folder resumes.
    """
    given = {"protocol": protocol, "samples": samples, "k": k, "vote_tokens": vote_tokens, "limit": limit}
    settings = EvalSettings.parse(given | {"data": data, "reward": reward})
    benchmarks = settings.load()
    if not benchmarks:
        raise AnabranchError("Name a data set or a protocol to evaluate on.")
    policy, sampler = open_sampler(model, engine)
    sampling = policy.sampling.replace(**settings.sampling_changes | (sampling or Sampling()).given())
    prompt = policy.prompt_with(prompt)
    if out is None and under is not None:
        identity = repr((policy.fingerprint(), prompt.identity(), sampling.identity(), benchmarks)).encode(
            errors="replace"
        )
        out = Path(under) / f"eval-{hashlib.blake2b(identity, digest_size=4).hexdigest()}"
    folder = None if out is None else Path(out)
    return run_evaluation(policy, sampler, benchmarks, settings, prompt, sampling, folder)
