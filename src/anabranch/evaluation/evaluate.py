"""Runs an evaluation, keeping each trace as it is graded so that an interrupted one goes on where it stopped."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from anabranch import files, progress
from anabranch.errors import AnabranchError
from anabranch.evaluation.graded import sample_graded
from anabranch.evaluation.scores import Score, average, score
from anabranch.evaluation.settings import EvalSettings
from anabranch.grading import Grader
from anabranch.grading.rewards import Reward
from anabranch.model.model import Model
from anabranch.problem import Problem
from anabranch.sampling.sampler import Request, Sampler, requests_for
from anabranch.settings import Prompt, Sampling, differences
from anabranch.trace import Trace

VERSION = 1
_TRACES = "traces.jsonl"


@dataclass(frozen=True)
class Evaluation:
    scores: list[Score]
    """One for each benchmark."""
    traces: list[Trace]
    folder: Path | None

    @property
    def average(self) -> Score:
        return average(self.scores)


class _Store:
    """The traces so far and the time spent on them, in memory and, given a folder, on disk."""

    def __init__(self, folder: Path | None, identity: dict[str, Any]) -> None:
        self._folder = folder
        self._traces: dict[tuple[str | None, str, int], Trace] = {}
        self._seconds: dict[tuple[str | None, str, int], float] = {}
        if folder is None:
            return
        if (header := folder / "evaluation.json").exists():
            stored = files.read_json(header)
            files.check_version(stored.pop("version", None), VERSION, header)
            if changed := differences(stored, identity):
                raise AnabranchError(
                    f"{folder} holds an evaluation with another {', '.join(changed)}. Use a new folder."
                )
        elif (folder / _TRACES).exists() or (folder / "results.json").exists():
            raise AnabranchError(f"{folder} holds results that are not an evaluation's. Use a new folder.")
        files.write_json(header, {"version": VERSION, **identity})
        for row in files.recover_lines(folder / _TRACES):
            self._remember(Trace.from_row(row), row["seconds"])

    def find(self, request: Request) -> Trace | None:
        problem = request.problem
        trace = self._traces.get((problem.benchmark, problem.id, request.sample))
        if trace and (trace.prompt_ids, trace.answer) != (request.prompt_ids, problem.answer):
            raise AnabranchError(
                f"Problem {problem.id} has changed since {self._folder} was written. Use a new folder."
            )
        return trace

    def add(self, trace: Trace, seconds: float) -> None:
        """`seconds` is the wall time since the trace before, so a benchmark's sum to its wall time."""
        self._remember(trace, seconds)
        if self._folder:
            files.append_lines(self._folder / _TRACES, [trace.to_row() | {"seconds": seconds}])

    def seconds(self, traces: Sequence[Trace]) -> float:
        return sum(self._seconds[trace.benchmark, trace.id, trace.sample] for trace in traces)

    def _remember(self, trace: Trace, seconds: float) -> None:
        key = (trace.benchmark, trace.id, trace.sample)
        self._traces[key], self._seconds[key] = trace, seconds


def run_evaluation(
    model: Model,
    sampler: Sampler,
    benchmarks: Mapping[str, Sequence[Problem]],
    settings: EvalSettings,
    prompt: Prompt,
    sampling: Sampling,
    folder: Path | None,
    title: str = "eval",
) -> Evaluation:
    reward = Reward(settings.reward) if settings.reward else None
    requests = {
        name: requests_for(model, problems, prompt, sampling, settings.samples_for(name))
        for name, problems in benchmarks.items()
    }
    identity = {"model": model.fingerprint(), "prompt": prompt.identity(), "sampling": sampling.identity()}
    with files.locked(folder), Grader() as grader:
        store = _Store(folder, identity)
        everything = [request for each in requests.values() for request in each]
        missing = [request for request in everything if store.find(request) is None]
        with progress.bar(title, len(everything), len(everything) - len(missing)) as advance:
            clock = time.perf_counter()
            for _, trace in sample_graded(sampler, grader, missing):
                before, clock = clock, time.perf_counter()
                store.add(trace, clock - before)
                advance()
        scores, everyone = [], []
        for name, each in requests.items():
            traces = [
                replace(found, reward=reward(found, request.problem)) if reward else found
                for request in each
                if (found := store.find(request))
            ]
            seconds = store.seconds(traces)
            scores.append(score(name, traces, k=settings.k, vote_tokens=settings.vote_tokens, seconds=seconds))
            everyone += traces
        if folder:
            files.write_json(folder / "results.json", [each.to_row() for each in scores])
    return Evaluation(scores, everyone, folder)
