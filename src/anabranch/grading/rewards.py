"""Rewards: the paper's rules, schedules of them, and a user's own function."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import cycle
from typing import Annotated, Any, NamedTuple, cast

from pydantic import BeforeValidator, Field

from anabranch.core.problem import Problem
from anabranch.core.settings import Settings
from anabranch.core.trace import Trace
from anabranch.errors import AnabranchError
from anabranch.functions.calling import TIMEOUT, Function, UserFunction, built_in_or_function, is_number, locate

RewardFunction = Callable[[Trace, Problem], float]


def accuracy(trace: Trace, problem: Problem) -> float:
    return 1.0 if trace.correct else -1.0


def parallel_accuracy(trace: Trace, problem: Problem) -> float:
    return 1.0 if trace.correct and trace.blocks else -1.0


def tiered(trace: Trace, problem: Problem) -> float:
    return 1.2 if trace.correct and trace.blocks else accuracy(trace, problem)


def parallel_only(trace: Trace, problem: Problem) -> float:
    return 1.0 if trace.blocks else -1.0


def shaped(trace: Trace, problem: Problem) -> float:
    """For models that are rarely right: it still tells their wrong responses apart."""
    return accuracy(trace, problem) + 0.2 * bool(trace.blocks) + 0.2 * (trace.extracted is not None)


def latency(trace: Trace, problem: Problem) -> float:
    """ThreadWeaver's: 0 if wrong, and if right 1 and up to 0.1 more for the share of tokens off the critical path."""
    return trace.correct * (1 + 0.5 * min(1 - _critical_tokens(trace) / trace.total_tokens, 0.2))


def cutoff(trace: Trace, problem: Problem, *, tokens: int, cost: float) -> float:
    """DC-CoT's: `accuracy`, less a cost for each critical token past a cutoff."""
    return accuracy(trace, problem) - cost * max(_critical_tokens(trace) - tokens, 0)


def environment(trace: Trace, problem: Problem) -> float:
    """It adds nothing to the environment's own reward, which every reward includes."""
    if trace.environment_reward is None:
        raise AnabranchError(f"The response to problem {trace.id} had no environment with a get_reward method.")
    return 0.0


def _critical_tokens(trace: Trace) -> int:
    if not trace.critical_tokens:
        raise AnabranchError(f"The reward needs a count of tokens, and the response to problem {trace.id} has none.")
    return trace.critical_tokens


RULES: dict[str, RewardFunction] = {
    "accuracy": accuracy,
    "parallel-accuracy": parallel_accuracy,
    "tiered": tiered,
    "parallel-only": parallel_only,
    "shaped": shaped,
    "latency": latency,
    "environment": environment,
}
_SCHEDULES: dict[str, list[dict[str, Any]]] = {
    "alternating": [{"reward": "accuracy", "steps": 8}, {"reward": "tiered", "steps": 2}],
    "scaffold": [{"reward": "alternating", "steps": 200}, {"reward": "accuracy"}],
}
_CUTOFF = re.compile(r"cutoff:(?P<tokens>[1-9][0-9]{0,8})(?::(?P<cost>[0-9]*\.?[0-9]+(?:e-[0-9]+)?))?")
_NAME_OR_FUNCTION = built_in_or_function([*RULES, *_SCHEDULES])


def _rule(function: Function) -> RewardFunction | None:
    """The built-in rule that a setting names, if it names one."""
    if not isinstance(function, str):
        return None
    if numbers := _CUTOFF.fullmatch(function):
        tokens = int(numbers["tokens"])
        return partial(cutoff, tokens=tokens, cost=float(numbers["cost"] or 1 / tokens))
    return RULES.get(function)


def _check_one(reward: Any) -> Any:
    if _rule(reward):
        return reward
    if isinstance(reward, str) and reward.partition(":")[0] == "cutoff":
        raise ValueError(f"write '{reward}' as cutoff:TOKENS or cutoff:TOKENS:COST, such as cutoff:200:0.005")
    return _NAME_OR_FUNCTION.func(reward)  # type: ignore[call-arg]


class Phase(Settings):
    """One entry of a reward schedule. A schedule whose entries all have `steps` repeats."""

    reward: Annotated[Function, BeforeValidator(_check_one)]
    """A built-in name or `file.py:function`."""
    steps: int | None = Field(default=None, ge=1)
    """How long it lasts; the last entry may leave this out, and then lasts to the end."""


def _check(reward: Any) -> Any:
    if not isinstance(reward, list | tuple):
        return _check_one(reward)
    phases = [Phase.parse(phase, "reward") for phase in reward]
    if not phases or any(phase.steps is None for phase in phases[:-1]):
        raise ValueError("a schedule needs at least one entry, and `steps` in all but the last")
    return phases


RewardSetting = Annotated[Function | list[Phase], BeforeValidator(_check)]


class RewardValue(NamedTuple):
    total: float
    parts: Mapping[str, float]
    """The numbers that it is the sum of, if the function returned a dict."""


class Reward:
    """A reward setting, loaded and ready to call. `timeout` is the seconds that a call of a user's function has."""

    def __init__(self, setting: RewardSetting, timeout: float = TIMEOUT) -> None:
        try:
            self._setting = _check(setting)
        except ValueError as error:
            raise AnabranchError(str(error)) from None
        functions = functions_of(self._setting)
        self._users = {
            id(each): UserFunction(each, "reward", ("trace", "problem"), timeout)
            for each in functions
            if not _rule(each)
        }
        self.needs_verdict = any(_rule(each) and each not in ("parallel-only", "environment") for each in functions)

    def __call__(self, traces: Sequence[Trace], problems: Sequence[Problem], step: int = 1) -> list[RewardValue]:
        """As in TRL, an environment's reward is added to the setting's."""
        values = self._of_setting(function_at(self._setting, step), traces, problems)
        return [_plus(value, trace.environment_reward) for value, trace in zip(values, traces, strict=True)]

    def _of_setting(
        self, function: Function, traces: Sequence[Trace], problems: Sequence[Problem]
    ) -> list[RewardValue]:
        pairs = list(zip(traces, problems, strict=True))
        if rule := _rule(function):
            return [RewardValue(rule(*pair), {}) for pair in pairs]
        users = self._users[id(function)]
        results = users.on_each(traces, problems)
        return [_read_result(users, result, locate(*pair)) for result, pair in zip(results, pairs, strict=True)]


def functions_of(setting: RewardSetting) -> list[Function]:
    """Every function that a setting names, with its schedules spelled out."""
    return [each for phase in _phases(setting) for each in functions_of(phase.reward)] or [cast(Function, setting)]


def function_at(setting: RewardSetting, step: int) -> Function:
    """The function that a setting uses at a step, which counts from 1."""
    for phase in cycle(_phases(setting)):
        if phase.steps is None or step <= phase.steps:
            return function_at(phase.reward, step)
        step -= phase.steps
    return cast(Function, setting)


def main_function(setting: RewardSetting) -> Function:
    """The one function that stands for a schedule: the phase that lasts to the end, or else the first."""
    phases = _phases(setting)
    return main_function(phases[0 if phases[-1].steps else -1].reward) if phases else cast(Function, setting)


def _phases(setting: RewardSetting) -> list[Phase]:
    """A single function has none."""
    if isinstance(setting, str):
        return [Phase.parse(phase) for phase in _SCHEDULES.get(setting, ())]
    return setting if isinstance(setting, list) else []


def _plus(value: RewardValue, of_environment: float | None) -> RewardValue:
    if of_environment is None:
        return value
    parts = {**value.parts, "environment": value.parts.get("environment", 0) + of_environment} if value.parts else {}
    return RewardValue(value.total + of_environment, parts)


def _read_result(function: UserFunction, result: Any, where: str) -> RewardValue:
    if is_number(result):
        return RewardValue(float(result), {})
    if isinstance(result, Mapping) and result and all(map(is_number, result.values())):
        parts = {str(name): float(value) for name, value in result.items()}
        return RewardValue(sum(parts.values()), parts)
    raise function.bad_result(result, where, "a finite number, or a dict of finite numbers")
