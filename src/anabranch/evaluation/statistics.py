"""Estimates with 95% intervals. The problem is the unit, since the samples of one problem are not independent."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import NormalDist, fmean, variance
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from anabranch.errors import AnabranchError

_Z = NormalDist().inv_cdf(0.975)
_NO_ERROR = 1e-12
"""A standard error below this is only rounding."""
_SUFFIXES = ("", "_low", "_high", "_error")

Matrix = NDArray[np.float64]
"""One benchmark's mean score for each seed and problem, as [seeds, problems]."""


class Estimate(NamedTuple):
    """A value, its 95% interval, and its standard error."""

    value: float
    low: float
    high: float
    error: float

    @classmethod
    def exact(cls, value: float) -> "Estimate":
        return cls(value, value, value, 0.0)


class _Variance(NamedTuple):
    value: float
    degrees_of_freedom: int


def to_columns(name: str, estimate: Estimate | None) -> dict[str, float | None]:
    """An estimate as the columns of a stored row: `name`, `name_low`, `name_high` and `name_error`."""
    parts = estimate or (None, None, None, None)
    return {name + suffix: part for suffix, part in zip(_SUFFIXES, parts, strict=True)}


def from_columns(name: str, row: Mapping[str, Any]) -> Estimate | None:
    parts: list[Any] = [row.get(name + suffix) for suffix in _SUFFIXES]
    return None if None in parts else Estimate(*parts)


def share(per_problem: Sequence[float], samples: int = 1) -> Estimate:
    """The mean of shares that each come from `samples` samples."""
    count = len(per_problem)
    error = math.sqrt(variance(per_problem) / count) if count > 1 else 0.0
    return _wilson(fmean(per_problem), error, count, count * samples)


def average(estimates: Sequence[Estimate], problems: int, responses: int) -> Estimate:
    """The plain mean of the shares of several benchmarks, which have this many problems and responses in all."""
    error = math.hypot(*(each.error for each in estimates)) / len(estimates)
    return _wilson(fmean(each.value for each in estimates), error, problems, responses)


def share_over_seeds(benchmarks: Sequence[ArrayLike], responses: int) -> Estimate:
    """The mean share over benchmarks and seeds. With one seed, this is the estimate that its evaluation gave."""
    matrices = _matrices(benchmarks)
    problems = sum(matrix.shape[1] for matrix in matrices)
    if len(matrices[0]) == 1:
        return average([share(matrix[0].tolist()) for matrix in matrices], problems, responses)
    value, _, high, error = _student(matrices)
    return _wilson(value, (high - value) / _Z, problems, responses)._replace(error=error)


def mean_over_seeds(benchmarks: Sequence[ArrayLike]) -> Estimate | None:
    """The mean over benchmarks and seeds of a score that has no bounds, such as a reward, with Student's interval.

    It is None where a benchmark has only one problem, which shows no spread.
    """
    matrices = _matrices(benchmarks)
    if any(matrix.shape[1] == 1 for matrix in matrices):
        return None
    if len(matrices) > 1 and len(matrices[0]) == 1:  # This is then the estimate that the evaluation gave.
        return average_of_means([_student([matrix]) for matrix in matrices])
    return _student(matrices)


def average_of_means(estimates: Sequence[Estimate]) -> Estimate:
    """The plain mean of the unbounded scores of several benchmarks."""
    value = fmean(each.value for each in estimates)
    error = math.hypot(*(each.error for each in estimates)) / len(estimates)
    half_width = math.hypot(*(each.high - each.value for each in estimates)) / len(estimates)
    return Estimate(value, value - half_width, value + half_width, error)


def difference(benchmarks: Sequence[ArrayLike], baseline: Sequence[ArrayLike], *, same_seeds: bool = False) -> Estimate:
    """`mean_difference` for shares, whose bounds give the interval a width even where no problem differs."""
    value, low, high, error = mean_difference(benchmarks, baseline, same_seeds=same_seeds)
    if error < _NO_ERROR:  # By Wilson's bound, this share of problems may yet differ.
        problems = sum(matrix.shape[1] for matrix in _matrices(benchmarks))
        half_width = _Z**2 / (problems + _Z**2)
        low, high = value - half_width, value + half_width
    return Estimate(value, max(low, -1.0), min(high, 1.0), error)


def mean_difference(
    benchmarks: Sequence[ArrayLike], baseline: Sequence[ArrayLike], *, same_seeds: bool = False
) -> Estimate:
    """The mean difference from a baseline on the same problems, in which a problem's difficulty cancels.

    The interval also covers the seed of each side that has several. With `same_seeds` the seeds are paired in order,
    so that a seed's luck cancels too.
    """
    sides = [_matrices(benchmarks), _matrices(baseline)]
    per_problem = [ours.mean(axis=0) - theirs.mean(axis=0) for ours, theirs in zip(*sides, strict=True)]
    if same_seeds:
        sides = [[ours - theirs for ours, theirs in zip(*sides, strict=True)]]
    return _estimate(per_problem, sides)


def pass_at(k: int, samples: int, correct: int) -> float:
    """The unbiased chance that k of the samples, drawn without replacement, hold a correct one."""
    if not 1 <= k <= samples:
        raise AnabranchError(f"pass@{k} needs k from 1 to the number of samples, which is {samples}.")
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def vote(ballots: Sequence[tuple[str | None, float]]) -> float:
    """The expected score of the commonest answer, with ties broken at random.

    A ballot is an answer and its score, such as whether it is correct. One without an answer abstains, unless all do.
    """
    if not ballots:
        return 0.0
    ballots = [(answer, score) for answer, score in ballots if answer is not None] or ballots
    counts = Counter(answer for answer, _ in ballots)
    most = max(counts.values())
    return fmean(score for answer, score in ballots if counts[answer] == most)


def _matrices(benchmarks: Sequence[ArrayLike]) -> list[Matrix]:
    return [np.asarray(benchmark, dtype=np.float64) for benchmark in benchmarks]


def _student(matrices: Sequence[Matrix]) -> Estimate:
    return _estimate([matrix.mean(axis=0) for matrix in matrices], [matrices])


def _estimate(per_problem: Sequence[NDArray[np.float64]], sides: Sequence[Sequence[Matrix]]) -> Estimate:
    """The mean over benchmarks with its interval, with problems and seeds as crossed random effects.

    Sampling noise shows both among problems and among seeds, so it is subtracted once. Each of the two variances is
    widened by its own t before they are added, because one t for their sum is too narrow with a few seeds.
    """
    weight = 1 / len(per_problem) ** 2  # Benchmarks weigh equally in the mean.
    among_problems = [_variance_of_mean(scores, weight) for scores in per_problem if len(scores) > 1]
    among_seeds = []
    noise = 0.0
    for matrices in sides:
        per_seed = np.mean([matrix.mean(axis=1) for matrix in matrices], axis=0)
        if len(per_seed) > 1:
            among_seeds.append(_variance_of_mean(per_seed))
            noise += weight * sum(map(_residual_variance, matrices))
    error = math.sqrt(_total(among_problems) + max(_total(among_seeds) - noise, 0))
    half_width = math.sqrt(_widened(among_problems) + max(_widened(among_seeds) - _Z**2 * noise, 0))
    value = fmean(map(fmean, per_problem))
    return Estimate(value, value - half_width, value + half_width, error)


def _variance_of_mean(values: NDArray[np.float64], weight: float = 1) -> _Variance:
    return _Variance(weight * float(values.var(ddof=1)) / len(values), len(values) - 1)


def _total(variances: Sequence[_Variance]) -> float:
    return sum(each.value for each in variances)


def _widened(variances: Sequence[_Variance]) -> float:
    """The squared half-width of the interval for a sum of variances, with Welch's degrees of freedom."""
    from scipy.special import stdtrit  # This is the quantile function of Student's t. SciPy is slow to import.

    total = _total(variances)
    if total < _NO_ERROR**2:
        return 0.0
    degrees_of_freedom = total**2 / sum(each.value**2 / each.degrees_of_freedom for each in variances)
    return float(stdtrit(degrees_of_freedom, 0.975)) ** 2 * total


def _residual_variance(matrix: Matrix) -> float:
    """The part of the overall mean's variance that neither the problem nor the seed explains."""
    seeds, problems = matrix.shape
    if problems == 1:
        return 0.0
    residuals = matrix - matrix.mean(axis=0)
    return float(residuals.var(axis=1, ddof=1).sum()) / (seeds - 1) / matrix.size


def _wilson(value: float, error: float, problems: int, responses: int) -> Estimate:
    """Wilson's interval at the sample size that the observed error implies. It keeps a width at 0% and 100%."""
    spread = value * (1 - value)
    size = min(spread / error**2, responses) if error > _NO_ERROR else problems
    pull = _Z**2 / size
    centre = (value + pull / 2) / (1 + pull)
    half_width = math.sqrt(pull * spread + pull**2 / 4) / (1 + pull)
    low = max(centre - half_width, 0.0)
    high = min(centre + half_width, 1.0)
    return Estimate(value, min(low, value), max(high, value), error)
