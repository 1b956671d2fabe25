"""Digests of users' functions, so that a result is never taken for that of another reward.

A function in a file is known by the file's text, and by that of the files beside it that it imports. A callable is
known by its code and the immutable values that it reaches, and then by any mutable data that it reaches.
"""

import ast
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import partial
from importlib.util import decode_source
from pathlib import Path, PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from anabranch.functions.contents import code_in, data_in, is_library_file, variables_of
from anabranch.storage.identity import digest

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, Enum, Decimal, Fraction, PurePath)

_at_start: ContextVar[dict[int, tuple[Any, str]]] = ContextVar("at_start")
"""By their ids, the values that the current run's functions reach, with the digests that they started with."""
_left_by_runs: dict[int, tuple[str, str]] = {}
"""By a value's id, the digests with which it started and ended its latest run."""


def digest_file(path: Path) -> str:
    """Line endings and a byte-order mark do not count."""
    texts: dict[Path, str] = {}
    unread = [path]
    while unread:
        file = unread.pop()
        if file not in texts:
            texts[file] = decode_source(file.read_bytes())
            unread += _imported_files(texts[file], file.parent, path.parent)
    return digest(*texts.values())


def _imported_files(text: str, package: Path, root: Path) -> list[Path]:
    candidates = []
    with suppress(SyntaxError):  # A file that is imported only on some branch may never have been run.
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                candidates += [root.joinpath(*alias.name.split(".")) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                module = (package if node.level else root).joinpath(*(node.module or "").split("."))
                candidates += [module, *(module / alias.name for alias in node.names)]
    files = (file for name in candidates for file in (Path(f"{name}.py"), name / "__init__.py"))
    return [file for file in files if file.is_file()]


def digest_callable(function: Any) -> str:
    """`CODE`, or `CODE+DATA` if it reaches mutable data. Version 0.1.0 stored `CODE` alone, which must not change."""
    code, further_code, found = _walk(function, code_in)
    data = list(filter(None, map(_digest_at_start, found)))
    return f"{code}+{digest(further_code, data)}" if data else code


@contextmanager
def one_run() -> Iterator[None]:
    """What changes within the block, such as a function's cache, counts as unchanged in this process's later runs."""
    at_start: dict[int, tuple[Any, str]] = {}
    token = _at_start.set(at_start)
    try:
        yield
    finally:
        _at_start.reset(token)
        _left_by_runs.update({key: (first, _digest_now(value)) for key, (value, first) in at_start.items()})


def _digest_at_start(value: Any) -> str:
    at_start = _at_start.get({})
    if id(value) not in at_start:
        now = _digest_now(value)
        first, last = _left_by_runs.get(id(value), (now, now))
        at_start[id(value)] = value, first if now == last else now
    return at_start[id(value)][1]


def _digest_now(value: Any) -> str:
    """It is empty for a value that has no data."""
    if (data := data_in(value)) is None:
        return ""
    own, inner, _ = _walk(data, lambda each: (data_in(each), code_in(each)))
    return digest(own, inner)


def _walk(start: Any, parts_of: Callable[[Any], Any]) -> tuple[str, str, list[Any]]:
    """The digest of a value, that of the parts of all the values that are found from it, and those values."""
    seen: set[int] = set()
    found: list[Any] = []
    numbers: dict[int, int] = {}
    own, parts = digest(_describe(start, seen, found)), []
    for value in found:  # Describing a value's parts may find more. A repeated value is only a number.
        if id(value) not in numbers:
            numbers[id(value)] = len(numbers)
            parts.append(digest(_describe(parts_of(value), seen, found)))
    return own, digest(parts, [numbers[id(value)] for value in found]), found


def _describe(value: Any, seen: set[int], found: list[Any]) -> Any:
    """Describe code and immutable values. Whatever may hold more than that is added to `found`."""
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, re.Pattern):
        return value.pattern, value.flags
    if isinstance(value, tuple):
        return [_describe(item, seen, found) for item in value]
    if isinstance(value, frozenset):
        return sorted(repr(_describe(item, set(seen), found)) for item in sorted(value, key=repr))
    if isinstance(value, CodeType):
        return value.co_code.hex(), value.co_names, _describe(value.co_consts, seen, found)
    if isinstance(value, partial):
        return _describe((value.func, value.args, tuple(sorted(value.keywords.items()))), seen, found)
    found.append(value.__self__ if isinstance(value, MethodType | BuiltinFunctionType) else value)
    if isinstance(value, type | ModuleType | BuiltinFunctionType):
        return value.__name__
    if isinstance(value, MethodType):
        return type(value.__self__).__name__, _describe(value.__func__, seen, found)
    if isinstance(value, FunctionType):
        return _describe_function(value, seen, found)
    call = inspect.getattr_static(value, "__call__", None)
    wrapped = getattr(value, "__dict__", {}).get("__wrapped__")
    functions = [each for each in (call, wrapped) if isinstance(each, FunctionType)]
    return type(value).__name__, [_describe(each, seen, found) for each in functions]


def _describe_function(function: FunctionType, seen: set[int], found: list[Any]) -> Any:
    if id(function) in seen:
        return function.__name__
    seen.add(id(function))
    code = function.__code__
    defaults = function.__defaults__, tuple(sorted((function.__kwdefaults__ or {}).items()))
    described, variables = _describe((code, defaults), seen, found), []
    for name, value in variables_of(function).items():
        is_global = name not in code.co_freevars
        kept = [] if is_global and is_library_file(code.co_filename) else found  # A library's state is not the user's.
        # A library's functions count by name, so that upgrading it does not stop a run from going on.
        if is_global and isinstance(value, FunctionType) and is_library_file(value.__code__.co_filename):
            kept.append(value)
            value = value.__qualname__
        variables.append(_describe((name, value), seen, kept))
    return [*described, variables]
