"""Estimates with 95% intervals. The problem is the unit, since the samples of one problem are not independent."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import NormalDist, fmean, variance
from typing import NamedTuple

from anabranch.errors import AnabranchError

_Z = NormalDist().inv_cdf(0.975)

Runs = Sequence[Sequence[float]]
"""One benchmark's shares of correct samples, as [runs, problems]."""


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


def share_over_seeds(benchmarks: Sequence[Runs], responses: int) -> Estimate:
    """The mean over benchmarks and runs. Its interval covers the problems and, given several runs, the seed."""
    per_problem = [_over_runs(runs) for runs in benchmarks]
    error, half = _spread(per_problem, [benchmarks])
    value, problems = fmean(map(fmean, per_problem)), sum(map(len, per_problem))
    return _wilson(value, half / _Z, problems, responses)._replace(error=error)


def difference(benchmarks: Sequence[Runs], baseline: Sequence[Runs], *, same_seeds: bool = False) -> Estimate:
    """The mean difference from a baseline on the same problems, in which a problem's difficulty cancels.

    The interval also covers the seed of each side that has several runs. With `same_seeds` the runs are paired in
    order, so that a seed's luck cancels too.
    """
    pairs = list(zip(benchmarks, baseline, strict=True))
    per_problem = [_less(_over_runs(ours), _over_runs(theirs)) for ours, theirs in pairs]
    value = fmean(map(fmean, per_problem))
    sides = [[list(map(_less, ours, theirs)) for ours, theirs in pairs]] if same_seeds else [benchmarks, baseline]
    error, half = _spread(per_problem, sides)
    if error < 1e-12:  # No spread at all is no certainty: by Wilson's bound, this share of problems may yet differ.
        half = _Z**2 / (sum(map(len, per_problem)) + _Z**2)
    return Estimate(value, max(value - half, -1.0), min(value + half, 1.0), error)


def _less(ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
    return [one - other for one, other in zip(ours, theirs, strict=True)]


def _over_runs(runs: Runs) -> list[float]:
    return [fmean(problem) for problem in zip(*runs, strict=True)]


def _spread(per_problem: Sequence[Sequence[float]], sides: Sequence[Sequence[Runs]]) -> tuple[float, float]:
    """The standard error and the interval's half-width, with problems and seeds as crossed random effects.

    Sampling noise shows both among problems and among runs, so it is taken off once. Each of the two variances is
    widened by its own t before they are added, because one t for their sum is too narrow with a few seeds.
    """
    squares = len(per_problem) ** 2
    problems = [(variance(each) / len(each) / squares, len(each) - 1) for each in per_problem if len(each) > 1]
    seeds, noise = [], 0.0
    for side in sides:
        if (count := len(side[0])) > 1:
            means = [fmean(fmean(runs[seed]) for runs in side) for seed in range(count)]
            seeds.append((variance(means) / count, count - 1))
            noise += sum(map(_noise, side)) / squares
    among_problems, among_seeds = (sum(term for term, _ in terms) for terms in (problems, seeds))
    error = math.sqrt(among_problems + max(among_seeds - noise, 0))
    return error, math.sqrt(_widened(problems) + max(_widened(seeds) - _Z**2 * noise, 0))


def _widened(terms: Sequence[tuple[float, int]]) -> float:
    """The squared half-width for a sum of variances, each with its degrees of freedom, by Welch's rule."""
    if (total := sum(term for term, _ in terms)) < 1e-24:
        return 0.0
    return student_t(total**2 / sum(term**2 / freedom for term, freedom in terms)) ** 2 * total


def _noise(runs: Runs) -> float:
    """The variance of the overall mean that neither problem nor run explains."""
    seeds, problems = len(runs), len(runs[0])
    if problems == 1:
        return 0.0
    means = _over_runs(runs)
    return sum(variance(_less(run, means)) for run in runs) / (seeds - 1) / (seeds * problems)


def student_t(freedom: float) -> float:
    """The 97.5% point of Student's t. With t = √freedom · tan(angle), the angle's density is a power of its cosine."""
    freedom = min(freedom, 1e6)
    scale = math.exp(math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2)) / math.sqrt(math.pi)
    low, high = 1.9, 13.0
    while high - low > 1e-5:
        middle = (low + high) / 2
        width = math.atan(middle / math.sqrt(freedom)) / 100
        mass = scale * width * sum(math.cos((i + 0.5) * width) ** (freedom - 1) for i in range(100))
        low, high = (middle, high) if mass < 0.475 else (low, middle)
    return high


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
