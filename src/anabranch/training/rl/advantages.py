"""Advantages: how much better each response to a problem is than the others in its group."""

from collections.abc import Callable, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from anabranch.core.trace import Trace

Advantage = Callable[[Sequence[Trace]], Sequence[float | Sequence[float]]]
"""Takes one problem's rewarded traces, and returns for each a number, or a list with a number for each of its ids."""

_EPSILON = 1e-6


class WeightedTrace(NamedTuple):
    trace: Trace
    advantages: list[float]
    """One for each sampled token. Tokens that the runtime forced have none."""


def group_relative(traces: Sequence[Trace], *, scaled: bool = True) -> list[float]:
    """GRPO's advantage: each reward less the group's mean, and if `scaled`, divided by their standard deviation."""
    rewards = [trace.reward or 0.0 for trace in traces]
    if min(rewards) == max(rewards):  # Scaling would blow up the rounding error of their mean.
        return [0.0] * len(rewards)
    mean = fmean(rewards)
    scale = stdev(rewards) + _EPSILON if scaled else 1.0
    return [(reward - mean) / scale for reward in rewards]


def weigh(traces: Sequence[Trace], advantage: Advantage) -> list[WeightedTrace]:
    """Give every sampled token of a group its advantage. A group that another rank sampled has no traces here."""
    weighted = []
    for trace, value in zip(traces, advantage(traces) if traces else [], strict=True):
        by_id = value if isinstance(value, Sequence) else [value] * len(trace.ids)
        sampled = [each for each, logprob in zip(by_id, trace.logprobs, strict=True) if logprob is not None]
        weighted.append(WeightedTrace(trace, sampled))
    return weighted
