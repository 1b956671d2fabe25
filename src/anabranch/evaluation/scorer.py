"""Turns an evaluation's stored traces into scores. It needs no model, so a changed gold or function is cheap."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from anabranch.core.problem import Problem
from anabranch.core.progress import log
from anabranch.core.trace import Trace
from anabranch.evaluation.behaviour import tool_use
from anabranch.evaluation.scores import Score, average, score
from anabranch.evaluation.settings import EvalSettings
from anabranch.functions.calling import Function, FunctionError, digest_function
from anabranch.grading.rewards import Reward, RewardValue, functions_of
from anabranch.grading.verdicts import RULES_VERSION, TraceGrader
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
        self._scored_by = {
            "rules": RULES_VERSION,
            "grader": None if self.grader.is_maths else self.grader.digest,
            "reward": " ".join(map(digest_function, functions_of(reward))) if reward else None,
        }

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
        scores, traces, notes = [], [], []
        for name, own in responses.items():
            own_traces, seconds = self._judge(name, own), sum(row["seconds"] for row, _ in own)
            use: dict[str, Any] = tool_use(own_traces) if any(problem.toolbox for _, problem in own) else {}
            scores.append(replace(self._figures(name, own_traces, seconds), too_long=too_long.get(name, 0), **use))
            traces += own_traces
            notes += [{key: row[key] for key in ("seconds", "request") if key in row} for row, _ in own]
        if folder:
            scored = (trace.to_row() | each for trace, each in zip(traces, notes, strict=True))
            folder.finish([each.to_row() for each in scores], scored, unscored, self._scored_by)
        return Evaluation(scores, traces, folder.path if folder else None)

    def rescore(self, folder: EvaluationFolder, problems: Iterable[Problem]) -> Evaluation | None:
        """Score a finished evaluation again, if the folder has one of these problems.

        They may have other ids, golds and columns than before. Those with the same text must keep their order.
        """
        unmatched: defaultdict[tuple[str | None, str], deque[Problem]] = defaultdict(deque)
        for problem in problems:
            unmatched[problem.benchmark, problem.text].append(problem)
        responses: dict[str, list[StoredResponse]] = {}
        for (benchmark, text, _), rows in groupby(folder.scored_rows(), itemgetter("benchmark", "problem", "id")):
            if not unmatched[benchmark, text]:
                return None
            problem = unmatched[benchmark, text].popleft()
            responses.setdefault(benchmark, []).extend((row, problem) for row in rows)
        too_long = {row["data"]: row.get("too_long", 0) for row in folder.results()}
        return self.score(responses, folder, too_long) if responses else None

    def _figures(self, name: str, traces: Sequence[Trace], seconds: float) -> Score:
        k, vote_tokens = self.settings.k, self.settings.vote_tokens
        return score(name, traces, k=k, vote_tokens=vote_tokens, seconds=seconds, answer_key=self.grader.answer_key)

    def _judge(self, benchmark: str, responses: Sequence[StoredResponse]) -> list[Trace]:
        problems = [problem for _, problem in responses]
        with self.grader:
            traces = self.grader.grade((_as_answer_to(problem, row), problem) for row, problem in responses)
        reward, is_inherited = self._reward, self.settings.reward is None
        if reward is None and all(trace.environment_reward is not None for trace in traces):
            reward = Reward("environment")
        if reward is None or (is_inherited and reward.needs_verdict and not all(trace.verdict for trace in traces)):
            return traces
        try:
            values = reward(traces, problems)
        except FunctionError as error:
            if not is_inherited:
                raise
            log.warning(f"{benchmark} is scored without the stage's reward. {error}")
            return traces
        return [rewarded(trace, value) for trace, value in zip(traces, values, strict=True)]


def rewarded(trace: Trace, value: RewardValue) -> Trace:
    return replace(trace, reward=value.total, reward_parts=dict(value.parts) or None)


def _as_answer_to(problem: Problem, row: Mapping[str, Any]) -> Trace:
    current = {"id": problem.id, "problem": problem.text, "answer": problem.answer, "benchmark": problem.benchmark}
    return Trace.from_row({**row, **current, "reward": None, "reward_parts": None})
