"""The code and the data that a value holds, as far as they can decide what a user's function returns."""

import dis
import hashlib
import inspect
import os
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Iterator, Mapping, MutableSequence, Set
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

_LIBRARY_FOLDERS = (Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1])


def is_library_file(name: str) -> bool:
    """Whether code is Python's, Anabranch's or an installed package's, and so not the user's own."""
    file = Path(name)
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    return is_installed or name.startswith("<frozen ") or any(map(file.is_relative_to, _LIBRARY_FOLDERS))


def variables_of(function: FunctionType) -> dict[str, Any]:
    """The globals that it names, and its closure. What it assigns to, such as a count of its calls, is left out."""
    named = _names(function.__code__, "LOAD_GLOBAL") & function.__globals__.keys()
    variables = {name: function.__globals__[name] for name in named}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is still empty.
            variables[name] = cell.cell_contents
    assigned = _names(function.__code__, "STORE_GLOBAL", "STORE_DEREF")
    return {name: variables[name] for name in sorted(variables.keys() - assigned)}


def code_in(value: Any) -> tuple[Any, ...]:
    """An object's class, a class's bases and methods, and what a function wraps or takes from the user's modules."""
    code = [each for _, each in _attributes(value) if _is_code(each)]
    methods = [getattr(each, "__func__", None) or getattr(each, "fget", each) for each in code]
    classes = value.__bases__ if isinstance(value, type) else [type(value)]
    return *methods, *filter(_is_own, classes), _wrapped(value)


def data_in(value: Any) -> Any:
    """What can change in a value, or None. A library's other objects, such as clients and loggers, have no data."""
    with suppress(Exception):  # It may be closed, or on a device that cannot be read.
        if isinstance(value, type | FunctionType):
            return tuple(pair for pair in _attributes(value) if not _is_code(pair[1])) or None
        if isinstance(value, Mapping) and value is not os.environ:
            return tuple(sorted(value.items(), key=lambda item: repr(item[0])))
        if isinstance(value, MutableSequence | Set):
            return frozenset(value) if isinstance(value, Set) else tuple(value)
        if hasattr(type(value), "__array__"):
            array = (value.detach().cpu().double() if hasattr(value, "detach") else value).__array__()
            content = array.tolist() if array.dtype.hasobject else hashlib.blake2b(array.tobytes()).hexdigest()
            return array.shape, str(array.dtype), content
        if isinstance(value, SimpleNamespace | Namespace) or is_dataclass(value) or _is_own(type(value)):
            return object.__getstate__(value)
    # The digest of code passes over a wrapped partial or method, so it must count here.
    return None if isinstance(_wrapped(value), FunctionType | None) else ()


def _attributes(value: Any) -> Iterator[tuple[str, Any]]:
    """Those of the user's own class or function. A function also has those that it names in the user's modules."""
    if not isinstance(value, type | FunctionType) or not _is_own(value):
        return
    for name, each in vars(value).items():
        if _is_code(each) or not name.startswith(("__", "_abc_")):
            yield name, each
    if isinstance(value, FunctionType):
        names = _names(value.__code__, "LOAD_ATTR", "LOAD_METHOD")
        modules = [each for each in variables_of(value).values() if isinstance(each, ModuleType)]
        for module in filter(_is_own, modules):
            named = {name: vars(module)[name] for name in sorted(names & vars(module).keys())}
            modules += [each for each in named.values() if isinstance(each, ModuleType) and each not in modules]
            yield from named.items()


def _is_own(value: type | FunctionType | ModuleType) -> bool:
    if isinstance(value, FunctionType):
        return not is_library_file(value.__code__.co_filename)
    if isinstance(value, type) and issubclass(value, Enum | tuple):  # Their attributes are constants.
        return False
    name = value.__module__ if isinstance(value, type) else value.__name__
    file = getattr(sys.modules.get(name), "__file__", None)
    return not is_library_file(file) if file else name.partition(".")[0] not in sys.stdlib_module_names


def _is_code(value: Any) -> bool:
    return inspect.isroutine(value) or inspect.isdatadescriptor(value) or isinstance(value, type | ModuleType)


def _wrapped(value: Any) -> Any:
    return getattr(value, "__dict__", {}).get("__wrapped__")


def _names(code: CodeType, *operations: str) -> set[str]:
    names = {each.argval for each in dis.get_instructions(code) if each.opname in operations}
    return names.union(*(_names(each, *operations) for each in code.co_consts if isinstance(each, CodeType)))
