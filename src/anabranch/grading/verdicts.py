"""Gives traces their verdicts, by the maths grader, by exact text, or by a user's function."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from itertools import islice
from typing import Annotated, Self, TypeVar

from anabranch.core.markup import for_grading, without_calls
from anabranch.core.problem import Problem
from anabranch.core.trace import Trace
from anabranch.errors import AnabranchError
from anabranch.functions.calling import (
    TIMEOUT,
    Function,
    FunctionError,
    UserFunction,
    built_in_or_function,
    digest_function,
    is_number,
    locate,
)
from anabranch.grading.extraction import extract
from anabranch.grading.grader import Grade, Grader
from anabranch.grading.rules import canonical

RULES_VERSION = 2
"""The version of the maths and exact graders. It rises whenever they would give some response another verdict."""

_BUILT_IN = ("math", "exact")
_ONE_GRADER = built_in_or_function([*_BUILT_IN, "environment"])
GraderSetting = Annotated[Function, _ONE_GRADER]

# Enough rows that workers and async graders stay busy, and few enough that a file of long traces streams.
_ROWS_AT_ONCE = 256

_Item = TypeVar("_Item")


class TraceGrader:
    """A grader setting, loaded and ready to call. The maths grader's workers end with the `with` block.

    `timeout` is the seconds that a call of a user's function has. `maths` replaces the default workers.
    """

    def __init__(self, setting: Function = "math", timeout: float = TIMEOUT, maths: Grader | None = None) -> None:
        try:
            _ONE_GRADER.func(setting)  # type: ignore[call-arg]
        except ValueError as error:
            raise AnabranchError(f"grader: {error}") from None
        self.is_maths = setting == "math"
        self.needs_gold = setting in _BUILT_IN
        function = _is_rewarded if setting == "environment" else setting
        self._users = None if self.needs_gold else UserFunction(function, "grader", ("trace", "problem"), timeout)
        self.digest = digest_function(setting)
        self._maths = maths

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        maths, self._maths = self._maths, None
        if maths:
            maths.close(wait=error_type is None)

    def check_golds(self, problems: Iterable[Problem]) -> None:
        """Refuse a problem that this grader could give no verdict."""
        for problem in problems if self.needs_gold else ():
            if problem.answer is None:
                raise AnabranchError(
                    f"Problem {problem.id} has no gold answer to compare with. Name the column with --answer-column "
                    "(answer_column in a recipe), or give a grader of your own."
                )

    def extract(self, trace: Trace) -> str | None:
        """The answer that a trace marks. Only the maths grader narrows a sentence to its value."""
        return extract(as_read(trace), trace.problem, whole=not self.is_maths)

    def answer_key(self, answer: str) -> str:
        """Answers with the same key count as one in a vote."""
        return canonical(answer) if self.is_maths else answer.strip()

    def grade(self, pairs: Iterable[tuple[Trace, Problem]]) -> list[Trace]:
        """Return the traces with `extracted` and `verdict`. Under a built-in grader, one with no gold has no verdict.

        `pairs` may still be being sampled. The maths grader's slow comparisons then run beside the sampling.
        """
        if self.is_maths:
            submitted = [(trace, self._submit(trace)) for trace, _ in pairs]
            return [
                replace(trace, **grade.result()._asdict()) if grade else self._marked(trace)
                for trace, grade in submitted
            ]
        marked = [(self._marked(trace), problem) for trace, problem in pairs]
        if self._users:
            return _graded_by(self._users, marked)
        return [_compared_exactly(trace) for trace, _ in marked]

    def grade_stream(
        self, items: Iterable[_Item], pair_of: Callable[[_Item], tuple[Trace, Problem]]
    ) -> Iterator[tuple[_Item, Trace]]:
        """Yield each item with its graded trace, in order, while holding only a few hundred at a time."""
        remaining = iter(items)
        while some := list(islice(remaining, _ROWS_AT_ONCE)):
            yield from zip(some, self.grade(map(pair_of, some)), strict=True)

    def _submit(self, trace: Trace) -> Future[Grade] | None:
        if trace.answer is None:
            return None
        self._maths = self._maths or Grader()
        return self._maths.submit(as_read(trace), trace.answer, trace.problem)

    def _marked(self, trace: Trace) -> Trace:
        return replace(trace, extracted=self.extract(trace), verdict=None)


def as_read(trace: Trace) -> str:
    """The response as a grader reads it."""
    return for_grading(without_calls(trace.text) if trace.has_results else trace.text, trace.prefill, trace.tag_names)


def _is_rewarded(trace: Trace, problem: Problem) -> bool:
    if trace.environment_reward is None:
        raise FunctionError(f"The response to problem {trace.id} had no environment with a get_reward method.")
    return trace.environment_reward > 0


def _compared_exactly(trace: Trace) -> Trace:
    if trace.answer is None:
        return trace
    if trace.extracted is None:
        return replace(trace, verdict="no_answer")
    return replace(trace, verdict="correct" if trace.extracted.strip() == trace.answer.strip() else "wrong")


def _graded_by(function: UserFunction, pairs: Sequence[tuple[Trace, Problem]]) -> list[Trace]:
    results = function.on_each([trace for trace, _ in pairs], [problem for _, problem in pairs])
    graded = []
    for (trace, problem), result in zip(pairs, results, strict=True):
        if not is_number(result) or result not in (0, 1):
            raise function.bad_result(result, locate(trace, problem), "True or False")
        graded.append(replace(trace, verdict="correct" if result else "wrong"))
    return graded
