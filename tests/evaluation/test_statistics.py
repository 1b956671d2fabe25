import random
from itertools import combinations
from statistics import fmean, stdev

import pytest

from anabranch import AnabranchError
from anabranch.evaluation import statistics


def test_pass_at_k_is_the_mean_over_all_subsets():
    samples = [True, True, False, False, False, False]
    for k in range(1, 7):
        assert statistics.pass_at(k, 6, 2) == pytest.approx(fmean(map(any, combinations(samples, k))))
    with pytest.raises(AnabranchError, match="pass@7"):
        statistics.pass_at(7, 6, 2)


def test_a_tied_vote_counts_by_chance():
    assert statistics.vote([("1", True), ("2", False), ("2", False)]) == 0
    assert statistics.vote([("1", True), ("2", False)]) == 0.5
    assert statistics.vote([]) == 0


def test_a_ballot_without_an_answer_abstains_unless_all_do():
    assert statistics.vote([(None, False), (None, False), ("1", True)]) == 1
    assert statistics.vote([(None, True), (None, False)]) == 0.5


def test_a_mean_without_bounds_has_students_interval():
    rewards = [-3.0, 0.5, 2.0, 7.0, 1.0]
    half = 2.7764 * stdev(rewards) / 5**0.5
    assert statistics.mean_over_seeds([[rewards]])[:3] == pytest.approx((1.5, 1.5 - half, 1.5 + half), abs=1e-3)
    assert statistics.mean_difference([[rewards]], [[[-5] * 5]])[:3] == pytest.approx(
        (6.5, 6.5 - half, 6.5 + half), abs=1e-3
    )
    assert statistics.mean_over_seeds([[[1.0]]]) is None


def test_an_interval_is_not_empty_at_the_ends():
    assert statistics.share([0.0] * 30, 16)[:3] == pytest.approx((0, 0, 0.1135), abs=1e-4)
    assert statistics.share([1.0] * 30, 16)[:3] == pytest.approx((1, 0.8865, 1), abs=1e-4)


@pytest.mark.parametrize(("alpha", "beta"), [(0.2, 0.8), (0.3, 4.0), (5.0, 5.0)])
def test_intervals_cover_the_truth_when_problems_differ_in_difficulty(alpha, beta):
    rng, covered = random.Random(0), []
    for _ in range(600):
        chances = [rng.betavariate(alpha, beta) for _ in range(30)]
        found = statistics.share([fmean(rng.random() < chance for _ in range(16)) for chance in chances], 16)
        covered.append(found.low <= alpha / (alpha + beta) <= found.high)
    assert 0.92 <= fmean(covered) <= 0.985
