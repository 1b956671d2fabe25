"""Answers a problem or a data set."""

from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

from anabranch.clients.opening import open_sampler
from anabranch.core import progress
from anabranch.core.problem import Problem
from anabranch.core.settings import EngineSettings, Prompt, Sampling
from anabranch.core.trace import Trace
from anabranch.data import Data, Source, load_problems
from anabranch.engine.engine import Engine
from anabranch.engine.request import requests_for
from anabranch.engine.stream import Watch
from anabranch.errors import AnabranchError
from anabranch.evaluation.graded import sample_graded
from anabranch.grading import Grader
from anabranch.model.model import Model
from anabranch.storage import files, outputs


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
        outputs.check_output(Path(out), outputs.TRACES, source and source.source)
    problems = load_problems(source, need_answer=False) if source else [Problem("0", problem or "")]
    info, sampler = open_sampler(model, engine)
    requests = requests_for(info, problems, info.prompt_with(prompt), info.sampling_with(sampling), samples)
    finished = {}
    advance = None
    with Grader() as grader, ExitStack() as shown:
        if view and isinstance(sampler, Engine):
            sampler.watch = shown.enter_context(view)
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
