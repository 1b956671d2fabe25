"""Turns an evaluation's stored traces into scores. It needs no model, so a changed gold or function is cheap."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from anabranch.core.problem import Problem
from anabranch.core.progress import log
from anabranch.core.trace import Trace
from anabranch.evaluation.scores import Score, average, score
from anabranch.evaluation.settings import EvalSettings
from anabranch.functions.calling import Function, FunctionError
from anabranch.grading.rewards import Reward
from anabranch.grading.verdicts import TraceGrader
from anabranch.storage.evaluation_folder import EvaluationFolder

StoredResponse = tuple[Mapping[str, Any], Problem]
"""A stored trace with its `seconds`, and its problem as that is now."""


@dataclass(frozen=True)
class Evaluation:
    scores: list[Score]
    """One for each benchmark."""
    traces: list[Trace]
    folder: Path | None

    @property
    def average(self) -> Score:
        return average(self.scores)


class Scorer:
    """Making one loads the users' functions. `stage_reward` is reported where the settings name no reward.

    A stage's reward was not written for every benchmark, so it is left out, and is no error, where it cannot be had.
    """

    def __init__(self, settings: EvalSettings, stage_reward: Function | None = None) -> None:
        self.settings = settings
        self.grader = TraceGrader(settings.grader or "math", settings.reward_timeout)
        reward = settings.reward or stage_reward
        self._reward = Reward(reward, settings.reward_timeout) if reward else None

    def score(
        self,
        responses: Mapping[str, Sequence[StoredResponse]],
        folder: EvaluationFolder | None,
        too_long: Mapping[str, int],
        unscored: Sequence[dict[str, Any]] = (),
    ) -> Evaluation:
        """Grade, reward and score each benchmark's responses. In `folder`, the `unscored` rows are set aside.

        `too_long` counts each benchmark's problems that could not be sampled.
        """
        scores, traces, seconds = [], [], []
        for name, own in responses.items():
            own_traces, own_seconds = self._judge(name, own), [row["seconds"] for row, _ in own]
            scores.append(replace(self._figures(name, own_traces, sum(own_seconds)), too_long=too_long.get(name, 0)))
            traces += own_traces
            seconds += own_seconds
        if folder:
            scored = (trace.to_row() | {"seconds": each} for trace, each in zip(traces, seconds, strict=True))
            folder.finish([each.to_row() for each in scores], scored, unscored, self.grader.digest)
        return Evaluation(scores, traces, folder.path if folder else None)

    def rescore(self, folder: EvaluationFolder, problems: Iterable[Problem]) -> Evaluation:
        """Score a finished evaluation again. Its problems may have other golds and columns, but not another text."""
        by_text = {(problem.benchmark, problem.text): problem for problem in problems}
        responses: dict[str, list[StoredResponse]] = {}
        for row in folder.traces:
            responses.setdefault(row["benchmark"], []).append((row, by_text[row["benchmark"], row["problem"]]))
        return self.score(responses, folder, {row["data"]: row.get("too_long", 0) for row in folder.results()})

    def _figures(self, name: str, traces: Sequence[Trace], seconds: float) -> Score:
        k, vote_tokens = self.settings.k, self.settings.vote_tokens
        return score(name, traces, k=k, vote_tokens=vote_tokens, seconds=seconds, answer_key=self.grader.answer_key)

    def _judge(self, benchmark: str, responses: Sequence[StoredResponse]) -> list[Trace]:
        problems = [problem for _, problem in responses]
        with self.grader:
            traces = self.grader.grade((_as_answer_to(problem, row), problem) for row, problem in responses)
        reward, is_inherited = self._reward, self.settings.reward is None
        if reward is None or (is_inherited and reward.needs_verdict and not all(trace.verdict for trace in traces)):
            return traces
        try:
            values = reward(traces, problems)
        except FunctionError as error:
            if not is_inherited:
                raise
            log.warning(f"{benchmark} is scored without the stage's reward. {error}")
            return traces
        return [replace(trace, reward=value.total) for trace, value in zip(traces, values, strict=True)]


def _as_answer_to(problem: Problem, row: Mapping[str, Any]) -> Trace:
    current = {"id": problem.id, "problem": problem.text, "answer": problem.answer, "benchmark": problem.benchmark}
    return Trace.from_row({**row, **current, "reward": None})
