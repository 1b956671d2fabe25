"""What the compared models did on each problem that all of them have: their samples, and their mean or their vote."""

import math
from collections import ChainMap, Counter, defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from anabranch.core.trace import Trace
from anabranch.errors import AnabranchError
from anabranch.evaluation import statistics
from anabranch.evaluation.statistics import Matrix
from anabranch.grading import canonical
from anabranch.report.groups import ComparedEvaluation, Groups, by_model
from anabranch.report.typeset import visible
from anabranch.storage.identity import digest


class Outcome(NamedTuple):
    """What answering one problem once is worth, and what it costs. Whatever is missing or unknown is NaN."""

    accuracy: float
    reward: float
    parallel_ratio: float
    total_tokens: float
    critical_tokens: float


class ScoredSample(NamedTuple):
    extracted: str | None
    answer_key: Callable[[str], str]
    """What makes two answers the same in a vote. Only the maths grader reads them as maths."""
    outcome: Outcome


Samples = list[list[list[ScoredSample]]]
"""One group's samples of a benchmark, as [models, problems, samples]."""
Figures = dict[str, Matrix]
"""Each field of `Outcome`, and the number of `samples`."""


def shared_samples(groups: Groups, warnings: list[str]) -> dict[str, dict[str, Samples]]:
    """The problems that every evaluation has, by benchmark and group. It adds a warning for whatever it leaves out.

    A problem is known by its text and its gold, since ids are often row numbers. Where several problems have the same,
    and so differ in earlier turns or in hidden columns, their ids tell them apart.
    """
    evaluations = {member.evaluation.path: _read(member) for members in groups.values() for member in members}
    counts = (Counter(key[:2] for key in evaluation) for evaluation in evaluations.values())
    repeated = {key for own in counts for key, count in own.items() if count > 1}
    problems = {
        path: {key if key[:2] in repeated else key[:2]: draws for key, draws in evaluation.items()}
        for path, evaluation in evaluations.items()
    }
    keys = dict.fromkeys(key for own in problems.values() for key in own)

    def pooled(model: Sequence[ComparedEvaluation], key: tuple[Any, ...]) -> list[ScoredSample]:
        """A draw that two evaluations share counts once."""
        draws = ChainMap(*(problems[member.evaluation.path][key] for member in model))
        return [draws[draw] for draw in sorted(draws)]

    benchmarks, left_out = {}, []
    for data in dict.fromkeys(key[0] for key in keys):
        every = [key for key in keys if key[0] == data]
        shared = [key for key in every if all(key in own for own in problems.values())]
        lacking = [name for name, members in groups.items() if any(data not in each.scores for each in members)]
        if lacking:
            left_out.append(f"{data} is left out, because it is missing in {', '.join(lacking)}.")
        elif len(shared) < len(every):
            left_out.append(
                f"Of the {len(every)} problems of {data}, only the {len(shared)} that all have are compared."
            )
        if shared:
            benchmarks[data] = {
                name: [[pooled(model, key) for key in shared] for model in by_model(members)]
                for name, members in groups.items()
            }
    if not benchmarks:
        raise AnabranchError(visible(f"The evaluations have no problem in common. {' '.join(left_out)}"))
    warnings += left_out
    return benchmarks


def means(samples: Samples) -> Figures:
    return _figures(samples, lambda problem: np.mean([each.outcome for each in problem], axis=0))


def votes(samples: Samples, budget: float) -> Figures:
    """The means over votes that cost `budget` tokens. For 2.3 voters, 70% of the votes have two and 30% have three.

    The number of voters comes from mean lengths. A sample's own length must not decide it, since that hints at
    whether the sample is right.
    """
    alone = means(samples)
    voters = min(max(budget / alone["total_tokens"].mean(), 1), alone["samples"].min())

    def mean_vote(problem: Sequence[ScoredSample], size: int) -> ArrayLike:
        return np.mean([_vote(problem[i : i + size]) for i in range(0, len(problem) - size + 1, size)], axis=0)

    sizes, weights = (math.floor(voters), math.ceil(voters)), (1 - voters % 1, voters % 1)
    return _figures(samples, lambda problem: np.average([mean_vote(problem, size) for size in sizes], 0, weights))


def _figures(samples: Samples, outcome_of: Callable[[Sequence[ScoredSample]], ArrayLike]) -> Figures:
    outcomes = np.array([list(map(outcome_of, model)) for model in samples])
    counts = np.array([list(map(len, model)) for model in samples])
    return dict(zip(Outcome._fields, np.moveaxis(outcomes, -1, 0), strict=True)) | {"samples": counts}


def _vote(voters: Sequence[ScoredSample]) -> Outcome:
    """A vote earns what its winning samples earn. The voters run side by side, so the longest is the critical path."""
    answers = [each.extracted and each.answer_key(each.extracted) for each in voters]
    accuracy, reward, parallel, total, critical = zip(*(each.outcome for each in voters), strict=True)
    correct, earned = (statistics.vote(list(zip(answers, own, strict=True))) for own in (accuracy, reward))
    return Outcome(correct, earned, fmean(parallel), sum(total), max(critical))


def _read(member: ComparedEvaluation) -> dict[tuple[str, ...], dict[tuple[str, int], ScoredSample]]:
    """By benchmark, digest of text and gold, and id; and then by what decided the draw."""
    evaluation = member.evaluation
    settings = digest(evaluation.model, evaluation.protocol, evaluation.seed)
    answer_key = canonical if evaluation.grader == "math" else str.strip
    found: dict[tuple[str, ...], dict[tuple[str, int], ScoredSample]] = defaultdict(dict)
    for row in evaluation.scored_rows():
        trace = Trace.from_row(row)
        accuracy = math.nan if trace.verdict is None else trace.correct
        reward = math.nan if trace.reward is None else trace.reward
        total, critical = trace.total_tokens or math.nan, trace.critical_tokens or math.nan
        outcome = Outcome(accuracy, reward, bool(trace.blocks), total, critical)
        problem = row["benchmark"], digest(trace.problem, trace.answer), trace.id
        found[problem][settings, trace.sample] = ScoredSample(trace.extracted, answer_key, outcome)
    return found
