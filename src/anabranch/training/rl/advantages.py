"""Advantages: how much more likely each sampled token should become.

An advantage function takes one problem's rewarded traces, and returns for each a number, or a list with a number for
each of its ids. The built-in ones are called and checked just as a user's is.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean, stdev
from typing import Any, NamedTuple

import torch

from anabranch.core.trace import Trace
from anabranch.functions.calling import UserFunction, as_python, is_number
from anabranch.model.model import Model
from anabranch.training.rl.distill import distill, load_teacher
from anabranch.training.rl.pass_at_k import pass_at_k
from anabranch.training.rl.rollouts import RolloutGroup
from anabranch.training.settings import FUNCTION_PARAMETERS, GrpoStage

_EPSILON = 1e-6
_LARGEST = torch.finfo(torch.float32).max


class WeightedTrace(NamedTuple):
    trace: Trace
    advantages: list[float]
    """One for each sampled token. Tokens that the runtime forced have none."""

    def to_store(self) -> Trace:
        """The trace with its advantage, which is one number unless its tokens' differ."""
        if len(set(self.advantages)) <= 1:
            return replace(self.trace, advantage=next(iter(self.advantages), None))
        sampled = iter(self.advantages)
        return replace(self.trace, advantage=[None if each is None else next(sampled) for each in self.trace.logprobs])


@dataclass(frozen=True)
class WeightedGroup(RolloutGroup):
    """A group with its advantages. Here `has_signal` says whether dynamic sampling keeps it."""

    weighted: list[WeightedTrace]


def group_relative(traces: Sequence[Trace], *, scaled: bool = True) -> list[float]:
    """GRPO's advantage: each reward less the group's mean, and if `scaled`, divided by their standard deviation."""
    rewards = [trace.reward or 0.0 for trace in traces]
    if min(rewards) == max(rewards):  # Scaling would blow up the rounding error of their mean.
        return [0.0] * len(rewards)
    mean = fmean(rewards)
    scale = stdev(rewards) + _EPSILON if scaled else 1.0
    return [(reward - mean) / scale for reward in rewards]


def advantage_of(stage: GrpoStage, model: Model) -> UserFunction:
    """A user's function has a time limit. A built-in one has none, since a large teacher may be slow."""
    function = stage.advantage
    if stage.compares_rewards:
        function = partial(group_relative, scaled=stage.scale_advantages)
    elif function == "pass-at-k":
        function = partial(pass_at_k, k=stage.k or stage.samples // 2)
    elif function == "distill":
        assert stage.teacher is not None
        teacher = load_teacher(stage.teacher, model)
        function = partial(distill, teacher=teacher, micro_batch_tokens=stage.micro_batch_tokens)
    timeout = stage.reward_timeout if function is stage.advantage else None
    return UserFunction(function, "advantage", FUNCTION_PARAMETERS["advantage"], timeout)


def weigh(traces: Sequence[Trace], advantage: UserFunction) -> list[WeightedTrace]:
    """Give every sampled token of a group its advantage. A group that another rank sampled has no traces here."""
    if not traces:
        return []
    where = f"on problem {traces[0].id}"
    given = list(traces)  # If the function sorts them, its results are in that order too.
    values = as_python(advantage(given, where=where))
    if not isinstance(values, list | tuple) or not len(values) == len(given) == len(traces):
        found = f"{len(values)} values" if isinstance(values, list | tuple) else f"a {type(values).__name__}"
        raise advantage.error(f"returned {found} {where}; it must return a list of {len(traces)}, one for each trace.")
    return [
        WeightedTrace(trace, _by_token(trace, value, advantage)) for trace, value in zip(given, values, strict=True)
    ]


def teaches(weighted: Sequence[WeightedTrace]) -> bool:
    return any(any(each.advantages) for each in weighted)


def _by_token(trace: Trace, result: Any, advantage: UserFunction) -> list[float]:
    where = f"on problem {trace.id} (sample {trace.sample})"
    value = as_python(result)
    if not isinstance(value, list | tuple):
        if not _is_finite(value):
            raise advantage.bad_result(result, where, "a finite number, or a list with one for each id")
        return [float(value)] * (len(trace.ids) - trace.logprobs.count(None))
    if len(value) != len(trace.ids):
        raise advantage.error(
            f"returned an array of length {len(value)} {where}; it must return one number, or one for each of the "
            f"trace's {len(trace.ids)} ids, forced ones included."
        )
    sampled = []
    for index, (each, logprob) in enumerate(zip(map(as_python, value), trace.logprobs, strict=True)):
        if not _is_finite(each) and not (each is None and logprob is None):
            raise advantage.bad_result(each, f"for id {index} {where}", "a finite number")
        if logprob is not None:
            sampled.append(float(each))
    return sampled


def _is_finite(value: Any) -> bool:
    return is_number(value) and abs(float(value)) <= _LARGEST
