"""Estimates with 95% intervals. The problem is the unit, since the samples of one problem are not independent."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import NormalDist, fmean, variance
from typing import NamedTuple

from anabranch.errors import AnabranchError

_Z = NormalDist().inv_cdf(0.975)


class Estimate(NamedTuple):
    """A share, its 95% interval, and its standard error."""

    value: float
    low: float
    high: float
    error: float


def share(per_problem: Sequence[float], samples: int = 1) -> Estimate:
    """The mean of shares that each come from `samples` samples."""
    count = len(per_problem)
    error = math.sqrt(variance(per_problem) / count) if count > 1 else 0.0
    return _wilson(fmean(per_problem), error, count, count * samples)


def average(estimates: Sequence[Estimate], problems: int, responses: int) -> Estimate:
    """The plain mean over benchmarks, which have this many problems and responses between them."""
    error = math.hypot(*(each.error for each in estimates)) / len(estimates)
    return _wilson(fmean(each.value for each in estimates), error, problems, responses)


def _wilson(value: float, error: float, problems: int, responses: int) -> Estimate:
    """Wilson's interval at the sample size that the observed error implies. It stays honest at 0% and 100%."""
    spread = value * (1 - value)
    size = min(spread / error**2, responses) if error > 1e-12 else problems
    pull = _Z**2 / size
    centre = (value + pull / 2) / (1 + pull)
    half = math.sqrt(pull * spread + pull**2 / 4) / (1 + pull)
    return Estimate(value, min(max(centre - half, 0.0), value), max(min(centre + half, 1.0), value), error)


def pass_at(k: int, samples: int, correct: int) -> float:
    """The unbiased chance that k of the samples, drawn without replacement, hold a correct one."""
    if not 1 <= k <= samples:
        raise AnabranchError(f"pass@{k} needs k from 1 to the number of samples, which is {samples}.")
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def vote(ballots: Sequence[tuple[str, bool]]) -> float:
    """The chance that the commonest answer is correct, with ties broken at random. A ballot is (answer, correct)."""
    counts, correct = Counter(answer for answer, _ in ballots), Counter(answer for answer, right in ballots if right)
    most = max(counts.values(), default=0)
    winners = [correct[answer] / most for answer, count in counts.items() if count == most]
    return fmean(winners) if winners else 0.0
