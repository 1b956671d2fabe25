"""Flags that several commands share. Those of a settings class come from its declaration."""

import functools
import inspect
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from anabranch.errors import AnabranchError
from anabranch.settings import Prompt, Settings, read_template

ModelName = Annotated[str, typer.Option("--model", metavar="M", help="A Hub id, a model's folder or a run's folder.")]
Device = Annotated[str, typer.Option(metavar="D", help="auto, cpu, cuda, cuda:1, mps and so on.")]
Precision = Annotated[str, typer.Option(metavar="P", help="auto, fp32, bf16 or fp16.")]
PromptName = Annotated[
    str | None,
    typer.Option(metavar="NAME|FILE", help="parallel, baseline, think, as-is, raw, or a template with {problem}."),
]
System = Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")]
ChatArguments = Annotated[
    list[str] | None,
    typer.Option("--chat-argument", metavar="KEY=VALUE", help="For the chat template, such as enable_thinking=false."),
]
Limit = Annotated[int | None, typer.Option(min=1, metavar="N", help="Use only the first N problems.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Turn each parameter whose type is a settings class into one flag for each of its fields."""
    parameters: list[inspect.Parameter] = []
    groups: dict[str, type[Settings]] = {}
    for parameter in inspect.signature(command).parameters.values():
        if not (isinstance(parameter.annotation, type) and issubclass(parameter.annotation, Settings)):
            parameters.append(parameter)
            continue
        groups[parameter.name] = parameter.annotation
        for name, field in parameter.annotation.model_fields.items():
            kind: Any = field.annotation
            option = Annotated[kind | None, typer.Option(help=(field.description or "").replace("`", ""))]
            parameters.append(inspect.Parameter(name, parameter.KEYWORD_ONLY, default=None, annotation=option))

    @functools.wraps(command)
    def expanded(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group.parse(
                {key: value for key in group.model_fields if (value := given.pop(key)) is not None}
            )
        command(**given)

    expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded


def prompt_from(name: str | None, system: str | None, chat_arguments: list[str] | None) -> Prompt:
    given = {
        "template": name and read_template(name, Path()),
        "system": system,
        "chat_arguments": dict(map(parse_change, chat_arguments)) if chat_arguments else None,
    }
    return Prompt.parse({key: value for key, value in given.items() if value is not None})


def parse_change(text: str) -> tuple[str, Any]:
    """`KEY=VALUE`, where the value is TOML or else a bare string."""
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise AnabranchError(f"Expected KEY=VALUE, such as seed=1 or stage.hard.lr=2e-6, not '{text}'.")
    try:
        return key.strip(), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key.strip(), value
