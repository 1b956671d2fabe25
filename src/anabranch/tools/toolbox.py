"""A toolbox: the functions that a response may call, and how they are described to the model."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from typing import Any, NamedTuple

from pydantic import PydanticUserError, TypeAdapter

from anabranch.core.calls import Schema, function_in
from anabranch.core.problem import Problem
from anabranch.errors import AnabranchError
from anabranch.functions.calling import TIMEOUT, Function, UserFunction, digest_function, load_function
from anabranch.tools.settings import BUILT_IN, ToolSettings

_NOT_TOOLS = ("reset", "get_reward", "get_reply")


class Start(NamedTuple):
    """How the environment starts on one problem. All responses to that problem start alike."""

    row: Mapping[str, Any]
    seed: int
    opening: str | None
    """What `reset` returned."""
    is_random: bool = True
    """Whether `reset` draws from the process's random numbers, which must then be seeded for it."""
    takes_seed: bool = False


class Toolbox(NamedTuple):
    """A problem carries one to its sampler, which may be on another rank."""

    schemas: tuple[Schema, ...] = ()
    functions: Mapping[str, Callable[..., Any]] = {}
    environment: Callable[[], Any] | None = None
    methods: frozenset[str] = frozenset()
    """The environment's tools."""
    has_reward: bool = False
    timeout: float = TIMEOUT
    digests: Mapping[str, str] = {}
    """Those of the code behind the settings `tools` and `environment`."""
    start: Start | None = None
    handed_back: frozenset[str] = frozenset()
    """The tools of a server's client. A call of one ends the response, for the client to answer."""

    @property
    def names(self) -> list[str]:
        return [function_in(schema)["name"] for schema in self.schemas]


def load_toolbox(settings: ToolSettings) -> Toolbox | None:
    if not settings.has_tools:
        return None
    functions = [_load_tool(setting) for setting in settings.tools or ()]
    digests = {"tools": " ".join(map(digest_function, settings.tools))} if settings.tools else {}
    environment, instance, methods = None, None, {}
    if settings.environment:
        environment = load_function(settings.environment, "environment")
        digests["environment"] = digest_function(settings.environment)
        methods = _methods(instance := UserFunction(environment, "environment", ()).call())
    named = [*((_name(each), each) for each in functions), *methods.items()]
    for name, count in Counter(name for name, _ in named).items():
        if count > 1:
            raise AnabranchError(f"{count} tools are called '{name}'. Rename all but one.")
    return Toolbox(
        schemas=tuple(_schema(name, function) for name, function in named),
        functions=dict(named[: len(functions)]),
        environment=environment,
        methods=frozenset(methods),
        has_reward=hasattr(instance, "get_reward"),
        timeout=settings.tool_timeout or TIMEOUT,
        digests=digests,
    )


def equipped(problems: Iterable[Problem], toolbox: Toolbox | None) -> Iterator[Problem]:
    """A problem that an environment has posed has its own toolbox already."""
    return (replace(each, toolbox=toolbox) if toolbox and not each.toolbox else each for each in problems)


def _load_tool(setting: Function) -> Callable[..., Any]:
    if isinstance(setting, str) and setting in BUILT_IN:
        return getattr(import_module(BUILT_IN[setting]), setting)
    return load_function(setting, "tool")


def _name(function: Callable[..., Any]) -> str:
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    if not name.isidentifier():
        raise AnabranchError("The model calls a tool by its name, so a lambda cannot be one. Define it with def.")
    return name


def _methods(instance: Any) -> dict[str, Callable[..., Any]]:
    if not callable(getattr(instance, "reset", None)):
        raise AnabranchError(f"The environment {type(instance).__name__} needs a method reset(self, **row).")
    members = inspect.getmembers_static(instance, lambda each: inspect.isroutine(each) and callable(each))
    return {name: getattr(instance, name) for name, _ in members if name[0] != "_" and name not in _NOT_TOOLS}


def _schema(name: str, function: Callable[..., Any]) -> Schema:
    """transformers needs a hint and a description for every argument. Other functions are described more sparely."""
    from transformers.utils.chat_template_utils import (
        DocstringParsingException,
        TypeHintParsingException,
        get_json_schema,
    )

    with suppress(DocstringParsingException, TypeHintParsingException, TypeError):
        return {"type": "function", "function": function_in(get_json_schema(function)) | {"name": name}}  # type: ignore[operator]
    described: Any = function if inspect.isroutine(function) or hasattr(function, "func") else function.__call__  # type: ignore[operator]
    try:
        parameters = TypeAdapter(described).json_schema()
    except (PydanticUserError, NameError, TypeError, ValueError):
        parameters = {}
    if parameters.get("type") != "object":
        raise AnabranchError(f"The tool {name} must take named arguments whose types JSON has, such as str or list.")
    description = inspect.getdoc(getattr(function, "func", function)) or ""
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}
