"""Self-consistency: the commonest answer wins, and sampling stops once more samples would hardly change it."""

from math import comb

from anabranch.core.decision import Candidate
from anabranch.strategies.interface import StrategyInputs, Waves

_WAVE = 4
_SAFE = 0.95


def vote(inputs: StrategyInputs) -> Waves:
    candidates: list[Candidate] = []
    while left := inputs.samples - len(candidates):
        first, second, *_ = [len(voters) for voters in inputs.tally(candidates)] + [0, 0]
        if first - second > left or _chance_of_leading(first, second) >= _SAFE:
            break
        candidates += yield inputs.requests(range(len(candidates), len(candidates) + min(_WAVE, left)))
    return candidates


def _chance_of_leading(first: int, second: int) -> float:
    """How likely the leader is to be the likelier of the two answers, under a uniform prior (arXiv 2305.11860)."""
    trials = first + second + 1
    return sum(comb(trials, wins) for wins in range(first + 1)) / 2**trials
