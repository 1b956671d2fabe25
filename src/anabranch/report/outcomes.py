"""What one evaluation did on each problem: its samples, and their mean or their vote."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from anabranch.core.trace import Trace
from anabranch.evaluation import statistics
from anabranch.storage.evaluation_folder import EvaluationFolder


class Outcome(NamedTuple):
    """What answering one problem once is worth, and what it costs."""

    accuracy: float
    """NaN where the problem has no verdict."""
    reward: float
    """NaN where the traces have none."""
    parallel_ratio: float
    total_tokens: float
    critical_tokens: float


class ScoredSample(NamedTuple):
    number: int
    extracted: str | None
    outcome: Outcome


def read_samples(evaluation: EvaluationFolder) -> dict[str, dict[bytes, list[ScoredSample]]]:
    """By benchmark and problem. A problem is known by its text and its gold, since ids are often row numbers."""
    found: dict[str, dict[bytes, list[ScoredSample]]] = {}
    for row in evaluation.scored_rows():
        trace = Trace.from_row(row)
        key = hashlib.blake2b(ascii((trace.problem, trace.answer)).encode(), digest_size=12).digest()
        accuracy = math.nan if trace.verdict is None else trace.correct
        reward = math.nan if trace.reward is None else trace.reward
        outcome = Outcome(accuracy, reward, bool(trace.spans), trace.total_tokens, trace.critical_tokens)
        problems = found.setdefault(row["benchmark"], defaultdict(list))
        problems[key].append(ScoredSample(trace.sample, trace.extracted, outcome))
    return found


def mean_of(samples: Sequence[ScoredSample]) -> Outcome:
    return Outcome(*np.mean([each.outcome for each in samples], axis=0))


def vote_of(samples: Sequence[ScoredSample], voters: float, answer_key: Callable[[str], str]) -> Outcome:
    """The mean over votes of this many samples. For 2.3 voters, 70% of the votes have two and 30% have three."""
    ordered = sorted(samples, key=lambda each: each.number)
    means = []
    for size in (math.floor(voters), math.ceil(voters)):
        starts = range(0, len(ordered) - size + 1, size)
        means.append(np.mean([_vote(ordered[start : start + size], answer_key) for start in starts], axis=0))
    return Outcome(*np.average(means, axis=0, weights=[1 - voters % 1, voters % 1]))


def _vote(voters: Sequence[ScoredSample], answer_key: Callable[[str], str]) -> Outcome:
    """A vote earns what its winning samples earn. The voters run side by side, so the longest is the critical path."""
    answers = [each.extracted and answer_key(each.extracted) for each in voters]
    outcomes = [each.outcome for each in voters]
    return Outcome(
        accuracy=statistics.vote([(answer, each.accuracy) for answer, each in zip(answers, outcomes, strict=True)]),
        reward=statistics.vote([(answer, each.reward) for answer, each in zip(answers, outcomes, strict=True)]),
        parallel_ratio=fmean(each.parallel_ratio for each in outcomes),
        total_tokens=sum(each.total_tokens for each in outcomes),
        critical_tokens=max(each.critical_tokens for each in outcomes),
    )
