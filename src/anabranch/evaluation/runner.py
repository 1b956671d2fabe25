"""Runs an evaluation. Each trace is stored when it is finished, so an interrupted one goes on where it stopped.

A stored trace is found by its prompt and its sample's number, which is all that decides it under one identity. Grading
comes last and is always done afresh, so a changed gold, id or reward costs no sampling and is never stale.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from anabranch.core.problem import Problem
from anabranch.core.settings import Prompt, Sampling
from anabranch.core.trace import Trace
from anabranch.distributed.mesh import Mesh
from anabranch.engine.request import ModelInfo, Sampler, requests_for
from anabranch.evaluation.graded import grade_all
from anabranch.evaluation.sampling import sample_share
from anabranch.evaluation.scores import Score, average, score
from anabranch.evaluation.settings import EvalSettings
from anabranch.grading import Grader
from anabranch.grading.rewards import Reward
from anabranch.storage.evaluation_folder import EvaluationFolder
from anabranch.storage.identity import Identity, digest

_Rows = dict[str, dict[str, Any]]
"""Stored traces by their keys."""


@dataclass(frozen=True)
class Evaluation:
    scores: list[Score]
    """One for each benchmark."""
    traces: list[Trace]
    folder: Path | None

    @property
    def average(self) -> Score:
        return average(self.scores)


class Evaluator:
    """One model on some benchmarks. On several ranks, each makes one and calls `run` with the same folder."""

    def __init__(
        self,
        model: ModelInfo,
        benchmarks: Mapping[str, Sequence[Problem]],
        settings: EvalSettings,
        prompt: Prompt,
        sampling: Sampling,
    ) -> None:
        self._settings = settings
        self._reward = Reward(settings.reward) if settings.reward else None
        self._requests = {
            name: requests_for(model, problems, prompt, sampling, settings.samples_for(name))
            for name, problems in benchmarks.items()
        }
        self._model, self._asked = model, {"prompt": prompt.identity(), "sampling": sampling.identity()}

    @cached_property
    def identity(self) -> Identity:
        return Identity.of(self._model, **self._asked)

    def run(
        self, sampler: Sampler, folder: EvaluationFolder | None, title: str = "eval", mesh: Mesh | None = None
    ) -> Evaluation:
        """All ranks get the scores, and the first gets the traces too. The caller has claimed and locked `folder`."""
        mesh = mesh or Mesh(torch.device("cpu"))
        wanted = {_key(each.prompt_ids, each.sample): each for own in self._requests.values() for each in own}
        stored = mesh.world.on_first(lambda: set(_by_key(folder.recover() if folder else ())))
        missing = [request for key, request in wanted.items() if key not in stored]
        unstored: list[dict[str, Any]] = []
        traces: list[Trace] = []

        def sample() -> None:
            clock = time.perf_counter()
            for _, trace in sample_share(sampler, missing, mesh.data, title, len(wanted) - len(missing)):
                # Each row has the wall time since the row before, so those of a benchmark add up to its wall time.
                previous, clock = clock, time.perf_counter()
                row = trace.to_row() | {"seconds": (clock - previous) / mesh.data.size}
                if folder:
                    folder.traces.append(row, mesh.data.rank)
                else:
                    unstored.append(row)

        def conclude() -> list[Score]:
            rows = _by_key(folder.recover() if folder else unstored)
            scores, seconds = [], []
            for name, requests in self._requests.items():
                own_rows = [rows[_key(each.prompt_ids, each.sample)] for each in requests]
                own_traces = self._judge(own_rows, [each.problem for each in requests])
                own_seconds = [row["seconds"] for row in own_rows]
                scores.append(self._score(name, own_traces, sum(own_seconds)))
                traces.extend(own_traces)
                seconds.extend(own_seconds)
            if folder:
                scored = (trace.to_row() | {"seconds": each} for trace, each in zip(traces, seconds, strict=True))
                unscored = [row for key, row in rows.items() if key not in wanted]
                folder.finish([each.to_row() for each in scores], scored, unscored)
            return scores

        mesh.world.together(sample)
        return Evaluation(mesh.world.on_first(conclude), traces, folder.path if folder else None)

    def _judge(self, rows: Sequence[Mapping[str, Any]], problems: Sequence[Problem]) -> list[Trace]:
        traces = [_as_answer_to(problem, Trace.from_row(row)) for row, problem in zip(rows, problems, strict=True)]
        with Grader() as grader:
            traces = grade_all(traces, grader)
        if self._reward is None:
            return traces
        return [replace(t, reward=self._reward(t, problem)) for t, problem in zip(traces, problems, strict=True)]

    def _score(self, name: str, traces: Sequence[Trace], seconds: float) -> Score:
        return score(name, traces, k=self._settings.k, vote_tokens=self._settings.vote_tokens, seconds=seconds)


def _key(prompt_ids: list[int], sample: int) -> str:
    return digest(prompt_ids, sample)


def _by_key(rows: Iterable[dict[str, Any]]) -> _Rows:
    return {_key(row["prompt_ids"], row["sample"]): row for row in rows}


def _as_answer_to(problem: Problem, trace: Trace) -> Trace:
    """A stored trace, with the problem as it is now and with no verdict."""
    named = replace(trace, id=problem.id, problem=problem.text, answer=problem.answer, benchmark=problem.benchmark)
    return replace(named, extracted=None, verdict=None, reward=None)
