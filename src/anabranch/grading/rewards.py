"""Rewards: the paper's rules, schedules of them, and a user's own function."""

import importlib.util
import math
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from anabranch.core.problem import Problem
from anabranch.core.settings import Settings, suggest
from anabranch.core.trace import Trace
from anabranch.errors import AnabranchError
from anabranch.storage.function_identity import digest_callable, digest_file

RewardFunction = Callable[[Trace, Problem], float]


class RewardError(AnabranchError):
    """A reward function raised, hung, or gave no finite number."""


def accuracy(trace: Trace, problem: Problem) -> float:
    return 1.0 if trace.correct else -1.0


def parallel_accuracy(trace: Trace, problem: Problem) -> float:
    return 1.0 if trace.correct and trace.spans else -1.0


def tiered(trace: Trace, problem: Problem) -> float:
    return 1.2 if trace.correct and trace.spans else accuracy(trace, problem)


def parallel_only(trace: Trace, problem: Problem) -> float:
    return 1.0 if trace.spans else -1.0


def shaped(trace: Trace, problem: Problem) -> float:
    """For models that are rarely right: it still tells their wrong responses apart."""
    return accuracy(trace, problem) + 0.2 * bool(trace.spans) + 0.2 * (trace.extracted is not None)


def latency(trace: Trace, problem: Problem) -> float:
    """ThreadWeaver's: 0 if wrong, and if right 1 and up to 0.1 more for the share of tokens off the critical path."""
    return trace.correct * (1 + 0.5 * min(1 - trace.critical_tokens / trace.total_tokens, 0.2))


RULES: dict[str, RewardFunction] = {
    "accuracy": accuracy,
    "parallel-accuracy": parallel_accuracy,
    "tiered": tiered,
    "parallel-only": parallel_only,
    "shaped": shaped,
    "latency": latency,
}
_SCHEDULES: dict[str, list[dict[str, Any]]] = {
    "alternating": [{"reward": "accuracy", "steps": 8}, {"reward": "tiered", "steps": 2}],
    "scaffold": [{"reward": "alternating", "steps": 200}, {"reward": "accuracy"}],
}


def _check_one(reward: Any) -> Any:
    if callable(reward) or (isinstance(reward, str) and (reward in RULES or reward in _SCHEDULES or ".py:" in reward)):
        return reward
    raise ValueError(f"{reward!r} is not a reward or file.py:function. {suggest(str(reward), [*RULES, *_SCHEDULES])}")


class Phase(Settings):
    """One entry of a reward schedule. A schedule whose entries all have `steps` repeats."""

    reward: Annotated[str | RewardFunction, BeforeValidator(_check_one)]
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


RewardSetting = Annotated[str | RewardFunction | list[Phase], BeforeValidator(_check)]


class Reward:
    """A reward setting, loaded and ready to call. `timeout` is the seconds that a user's function has for a trace."""

    def __init__(self, setting: str | RewardFunction | Sequence[Phase], timeout: float = 60) -> None:
        self._timeout = timeout
        self._phases: list[tuple[Reward, float]] = []
        self._function: RewardFunction | None = None
        try:
            setting = _check(_SCHEDULES.get(setting, setting) if isinstance(setting, str) else setting)
        except ValueError as error:
            raise AnabranchError(str(error)) from None
        if isinstance(setting, str):
            self._function = RULES.get(setting) or _load(setting)
        elif callable(setting):
            self._function = setting
        else:
            self._phases = [(Reward(phase.reward, timeout), phase.steps or math.inf) for phase in setting]

    @property
    def needs_answer(self) -> bool:
        graded = self._function in RULES.values() and self._function is not parallel_only
        return graded or any(reward.needs_answer for reward, _ in self._phases)

    def __call__(self, trace: Trace, problem: Problem, step: int = 1) -> float:
        if self._function is not None:
            return self._guarded(self._function, trace, problem)
        offset = (step - 1) % sum(steps for _, steps in self._phases)
        for reward, steps in self._phases:
            if offset < steps:
                return reward(trace, problem, int(offset) + 1)
            offset -= steps
        raise AssertionError("a step always falls in a phase")

    def _guarded(self, function: RewardFunction, trace: Trace, problem: Problem) -> float:
        if function in RULES.values():
            return function(trace, problem)
        where = f"on problem {problem.id} (sample {trace.sample})"
        try:
            value = _within(self._timeout, lambda: function(trace, problem))
        except _Overdue:
            raise RewardError(f"The reward function took more than {self._timeout:g} s {where}.") from None
        except Exception as error:
            raise RewardError(f"The reward function raised {error!r} {where}.") from error
        if not hasattr(value, "__float__") or not math.isfinite(value):
            raise RewardError(f"The reward function returned {value!r} {where}; it must return a finite number.")
        return float(value)


def digest_functions(setting: Any) -> list[str]:
    """A digest of each function in a setting. One from a file is `DIGEST:NAME`, and a built-in one is its name."""
    if isinstance(setting, list):
        return [each for phase in setting for each in digest_functions(phase.reward)]
    if isinstance(setting, str) and ".py:" in setting:
        file, _, name = setting.rpartition(":")
        return [f"{digest_file(Path(file))}:{name}"]
    if callable(setting):
        return [digest_callable(setting)]
    return [setting] if setting else []


def _load(reference: str) -> RewardFunction:
    file, _, name = reference.rpartition(":")
    spec = importlib.util.spec_from_file_location(f"anabranch_reward_{Path(file).stem}", file)
    if not Path(file).is_file() or spec is None or spec.loader is None:
        raise AnabranchError(f"The reward file {file} does not exist.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise AnabranchError(f"Importing the reward file {file} raised {error!r}.") from error
    functions = {key: value for key, value in vars(module).items() if callable(value)}
    if name not in functions:
        raise AnabranchError(f"{file} has no function '{name}'. {suggest(name, functions)}")
    return functions[name]


class _Overdue(BaseException):
    """Not an `Exception`, so that a function which catches those cannot swallow it."""


def _within(seconds: float, call: Callable[[], float]) -> float:
    """Stay on the main thread where possible, since reward functions often use signals themselves."""
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "setitimer"):
        return _within_thread(seconds, call)

    def overdue(*_: object) -> None:
        raise _Overdue

    previous = signal.signal(signal.SIGALRM, overdue)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        return call()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def _within_thread(seconds: float, call: Callable[[], float]) -> float:
    outcome: Future[float] = Future()

    def work() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        raise _Overdue
    return outcome.result()
