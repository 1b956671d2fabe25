"""A user's function: a callable in Python, or `file.py:name` in a recipe or a flag.

All are loaded and called here, so they all get copies of their arguments, and fail with the same messages.
"""

import inspect
import math
import reprlib
import traceback
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any

from pydantic import BeforeValidator

from anabranch.core.problem import Problem
from anabranch.core.settings import suggest
from anabranch.core.trace import Trace
from anabranch.errors import AnabranchError
from anabranch.functions import time_limits, user_files
from anabranch.functions.contents import is_library_file
from anabranch.functions.identity import digest_callable, digest_file
from anabranch.functions.isolation import copied, process_restored

Function = str | Callable[..., Any]
"""A setting that holds a built-in name, `file.py:name`, or a callable."""

TIMEOUT = 60.0
_FRAMES_SHOWN = 6


class FunctionError(AnabranchError):
    """A user's function raised, hung, or returned something that cannot be used."""


class _Batched:
    """This name and the code of `__call__` are part of the digests that runs have stored."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        update_wrapper(self, function, updated=())

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.function(*arguments, **keywords)


def batched(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a reward or a grader as `f(traces, problems)`, which returns a list with one result for each trace."""
    return _Batched(function)


def names_file(setting: object) -> bool:
    return isinstance(setting, str) and ".py:" in setting


def built_in_or_function(names: Collection[str]) -> BeforeValidator:
    """The validator of a setting such as `Annotated[Function, built_in_or_function(NAMES)]`."""

    def check(value: Any) -> Any:
        if callable(value) or names_file(value) or (isinstance(value, str) and value in names):
            return value
        if isinstance(value, str) and value.endswith(".py"):
            raise ValueError(f"name the function too, as in '{value}:NAME'")
        if not names:
            raise ValueError(f"write {value!r} as file.py:Name")
        raise ValueError(f"{value!r} is neither a built-in name nor file.py:function. {suggest(str(value), names)}")

    return BeforeValidator(check)


def digest_function(setting: Function) -> str:
    """A function from a file is `DIGEST:NAME`, and a built-in one is its name."""
    if callable(setting):
        return digest_callable(setting)
    file, _, name = setting.rpartition(":")
    return f"{digest_file(Path(file).expanduser())}:{name}" if names_file(setting) else setting


class UserFunction:
    """Making one loads the function and checks that it takes `parameters`. `role` names it in messages.

    With a `timeout`, each call has that many seconds. `key` is the setting that it came from.
    """

    def __init__(
        self,
        setting: Function,
        role: str,
        parameters: Sequence[str],
        timeout: float | None = None,
        key: str = "reward_timeout",
    ) -> None:
        self._role = role
        self._timeout = timeout
        self._key = key
        self._function = load_function(setting, role)
        self._is_batched = isinstance(self._function, _Batched)
        self._check_signature([f"{name}s" for name in parameters] if self._is_batched else parameters)

    def __call__(self, first: Any, *others: Any, where: str = "") -> Any:
        """`where` ends the messages, as in "on problem 7".

        If `first` is a list and the function reorders its copy, the caller's own items are put in that order.
        """
        given = copied(first)
        copies = list(given) if isinstance(given, list) else []
        (result,) = self._call_all([([given, *copied(others)], where)])
        if copies:
            originals = dict(zip(map(id, copies), first, strict=True))
            if sorted(map(id, given)) != sorted(originals):
                raise self.error(f"added, removed or replaced items of its list {where}; it may only reorder them.")
            first[:] = [originals[id(each)] for each in given]
        return result

    def call(self, where: str = "") -> Any:
        """Call a function that takes no arguments."""
        return self._call_all([([], where)])[0]

    def on_each(self, traces: Sequence[Trace], problems: Sequence[Problem]) -> list[Any]:
        """The result for each trace, from a plain, an async or a batched function."""
        if not self._is_batched or not traces:
            return self._call_all([(copied(pair), locate(*pair)) for pair in zip(traces, problems, strict=True)])
        where = f"on a batch of {len(traces)} traces that starts with problem {problems[0].id}"
        results = as_python(self._call_all([(copied([list(traces), list(problems)]), where)])[0])
        if not isinstance(results, list | tuple):
            raise self.bad_result(results, where, "a list with one result for each trace")
        if len(results) != len(traces):
            raise self.error(f"returned {len(results)} results {where}; it must return one for each trace.")
        return list(results)

    def error(self, complaint: str) -> FunctionError:
        return FunctionError(f"The {self._role} function {complaint}")

    def bad_result(self, result: object, where: str, expected: str) -> FunctionError:
        return self.error(f"returned {reprlib.repr(result)} {where}; it must return {expected}.")

    def _check_signature(self, parameters: Sequence[str]) -> None:
        try:
            signature = inspect.signature(self._function, follow_wrapped=self._is_batched)
        except ValueError:  # A function written in C may have none.
            return
        try:
            signature.bind(*parameters)
        except TypeError:
            raise self.error(f"must take ({', '.join(parameters)}), but it takes {signature}.") from None

    @process_restored()
    def _call_all(self, calls: Sequence[tuple[Sequence[Any], str]]) -> list[Any]:
        results = []
        for arguments, where in calls:
            call = partial(self._function, *arguments)
            with self._reporting(where):
                results.append(time_limits.call_within(self._timeout, call) if self._timeout else call())
        waiting = [index for index, result in enumerate(results) if inspect.isawaitable(result)]
        started = [time_limits.start(self._await(results[index], calls[index][1])) for index in waiting]
        try:
            awaited = time_limits.wait_within(self._timeout, started)
        except time_limits.Overdue as overdue:
            raise self._too_slow(calls[waiting[overdue.args[0]]][1], overdue) from None
        for index, result in zip(waiting, awaited, strict=True):
            results[index] = result
        return results

    async def _await(self, result: Awaitable[Any], where: str) -> Any:
        with self._reporting(where):
            return await result

    @contextmanager
    def _reporting(self, where: str) -> Iterator[None]:
        try:
            yield
        except time_limits.Overdue as overdue:
            raise self._too_slow(where, overdue) from None
        except FunctionError:
            raise
        except (Exception, SystemExit) as error:
            raise self.error(failure_of(error, where)) from error

    def _too_slow(self, where: str, overdue: BaseException) -> FunctionError:
        return self.error(f"took more than {self._key} = {self._timeout:g} s {where}.{_users_lines(overdue)}")


def as_python(value: Any) -> Any:
    """NumPy's and PyTorch's arrays and scalars become Python's lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def is_number(value: Any) -> bool:
    """Whether a result is one finite number. NumPy's and PyTorch's scalars count, but an array does not."""
    is_scalar = hasattr(value, "__float__") and not isinstance(value, str | complex) and getattr(value, "ndim", 0) == 0
    try:
        return is_scalar and math.isfinite(value)
    except (ArithmeticError, TypeError, ValueError):
        return False


def locate(trace: Trace, problem: Problem) -> str:
    return f"on problem {problem.id} (sample {trace.sample})"


def load_function(setting: Function, role: str) -> Callable[..., Any]:
    return setting if callable(setting) else _load(setting, role)


def failure_of(error: BaseException, where: str) -> str:
    """The end of a sentence about a function that raised, with the user's lines that led to it."""
    return f"{_what_it_did(error)} {where}".rstrip() + f".{_users_lines(error)}"


@process_restored()
def _load(reference: str, role: str) -> Callable[..., Any]:
    path, _, name = reference.rpartition(":")
    file = Path(path).expanduser()
    if not file.is_file():
        raise AnabranchError(f"The {role} file {file} does not exist.")
    try:
        module = user_files.import_file(file)
    except (Exception, SystemExit) as error:
        message = f"Importing the {role} file {file} {_what_it_did(error)}.{_users_lines(error)}"
        raise AnabranchError(message) from error
    functions = {key: value for key, value in vars(module).items() if callable(value)}
    if name not in functions:
        raise AnabranchError(f"{file} has no function '{name}'. {suggest(name, functions)}")
    return functions[name]


def _what_it_did(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"called sys.exit({error.code!r})"
    return f"raised SyntaxError({error.msg!r})" if isinstance(error, SyntaxError) else f"raised {error!r}"


def _users_lines(error: BaseException) -> str:
    """The places in the user's own code that led to an error, innermost last, each on a line of its own."""
    frames = list(traceback.extract_tb(error.__traceback__))
    if isinstance(error, SyntaxError) and error.filename:
        frames.append(traceback.FrameSummary(error.filename, error.lineno, "", line=error.text or ""))
    own = [frame for frame in frames if not is_library_file(frame.filename)]
    return "".join(f"\n  {frame.filename}, line {frame.lineno}: {frame.line}" for frame in own[-_FRAMES_SHOWN:])
