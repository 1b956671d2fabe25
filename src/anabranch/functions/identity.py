"""Digests of users' functions, so that a result is never taken for that of another reward.

A function in a file is known by the file's text, and by that of the files beside it that it imports. A callable is
known by its code and by the plain immutable values that it can reach. Any other object counts by its type alone.
"""

import ast
import dis
import inspect
import re
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import partial
from importlib.util import decode_source
from pathlib import Path, PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from anabranch.storage.identity import digest

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, Enum, Decimal, Fraction, PurePath)
_LIBRARY_FOLDERS = (Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1])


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
    return digest(_describe(function, set()))


def _describe(value: Any, seen: set[int]) -> Any:
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, re.Pattern):
        return value.pattern, value.flags
    if isinstance(value, tuple):
        return [_describe(item, seen) for item in value]
    if isinstance(value, frozenset):
        return sorted(repr(_describe(item, set(seen))) for item in value)
    if isinstance(value, type | ModuleType | BuiltinFunctionType):
        return value.__name__
    if isinstance(value, CodeType):
        return value.co_code.hex(), value.co_names, _describe(value.co_consts, seen)
    if isinstance(value, partial):
        return _describe((value.func, value.args, tuple(sorted(value.keywords.items()))), seen)
    if isinstance(value, MethodType):
        return type(value.__self__).__name__, _describe(value.__func__, seen)
    if isinstance(value, FunctionType):
        return _describe_function(value, seen)
    call = inspect.getattr_static(value, "__call__", None)
    wrapped = getattr(value, "__dict__", {}).get("__wrapped__")
    return type(value).__name__, [_describe(each, seen) for each in (call, wrapped) if isinstance(each, FunctionType)]


def _describe_function(function: FunctionType, seen: set[int]) -> Any:
    if id(function) in seen:
        return function.__name__
    seen.add(id(function))
    instructions = list(_instructions(function.__code__))
    # What a function assigns to, such as a count of its calls, is its state and not a setting.
    assigned = {each.argval for each in instructions if each.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    named = {each.argval for each in instructions if each.opname == "LOAD_GLOBAL"}
    reached = {name: function.__globals__[name] for name in named & function.__globals__.keys()}
    for name, value in reached.items():
        # A library's functions count by name, so that upgrading it does not stop a run from going on.
        if isinstance(value, FunctionType) and is_library_file(value.__code__.co_filename):
            reached[name] = value.__qualname__
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is still empty.
            reached[name] = cell.cell_contents
    values = tuple((name, reached[name]) for name in sorted(reached.keys() - assigned))
    defaults = function.__defaults__, tuple(sorted((function.__kwdefaults__ or {}).items()))
    return _describe((function.__code__, defaults, values), seen)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def is_library_file(name: str) -> bool:
    """Whether code is Python's, Anabranch's or an installed package's, and so not the user's own."""
    file = Path(name)
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    return is_installed or name.startswith("<frozen ") or any(map(file.is_relative_to, _LIBRARY_FOLDERS))
