"""Advantages: how much more likely each sampled token should become.

An advantage function takes one problem's rewarded traces, and returns for each a number, or a list with a number for
each of its ids. The built-in ones are called and checked just as a user's is.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean, stdev
from typing import Any

import torch

from anabranch.core.trace import Trace
from anabranch.functions.calling import UserFunction, as_python, is_number
from anabranch.model.model import Model
from anabranch.training.rl.distill import distill, load_teacher
from anabranch.training.rl.pass_at_k import pass_at_k
from anabranch.training.settings import FUNCTION_PARAMETERS, GrpoStage

_EPSILON = 1e-6
_LARGEST = torch.finfo(torch.float32).max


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


def weigh(traces: Sequence[Trace], advantage: UserFunction) -> list[Trace]:
    """Give each trace of a group its advantage."""
    where = f"on problem {traces[0].id}"
    given = list(traces)  # If the function sorts them, its results are in that order too.
    values = as_python(advantage(given, where=where))
    if not isinstance(values, list | tuple) or not len(values) == len(given) == len(traces):
        found = f"{len(values)} values" if isinstance(values, list | tuple) else f"a {type(values).__name__}"
        raise advantage.error(f"returned {found} {where}; it must return a list of {len(traces)}, one for each trace.")
    pairs = zip(given, values, strict=True)
    return [replace(trace, advantage=_checked(trace, value, advantage)) for trace, value in pairs]


def teaches(traces: Sequence[Trace]) -> bool:
    return any(any(trace.sampled_advantages) for trace in traces)


def _checked(trace: Trace, result: Any, advantage: UserFunction) -> float | list[float | None]:
    where = f"on problem {trace.id} (sample {trace.sample})"
    value = as_python(result)
    if not isinstance(value, list | tuple):
        if not _is_finite(value):
            raise advantage.bad_result(result, where, "a finite number, or a list with one for each id")
        return float(value)
    if len(value) != len(trace.ids):
        raise advantage.error(
            f"returned an array of length {len(value)} {where}; it must return one number, or one for each of the "
            f"trace's {len(trace.ids)} ids, forced ones included."
        )
    by_id = []
    for index, (each, logprob) in enumerate(zip(map(as_python, value), trace.logprobs, strict=True)):
        if not _is_finite(each) and not (each is None and logprob is None):
            raise advantage.bad_result(each, f"for id {index} {where}", "a finite number")
        by_id.append(None if logprob is None else float(each))
    return by_id


def _is_finite(value: Any) -> bool:
    return is_number(value) and abs(float(value)) <= _LARGEST
