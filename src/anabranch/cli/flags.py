"""Flags that several commands share. Those of a settings class come from its declaration."""

import functools
import inspect
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

import typer

from anabranch.core.decision import StrategyName
from anabranch.core.settings import EngineSettings, Prompt, Remote, Settings, read_template
from anabranch.errors import AnabranchError

if TYPE_CHECKING:
    from anabranch.data import Data
    from anabranch.model.model import Model

Source = Annotated[
    str,
    typer.Argument(metavar="SRC", help="A file, a folder, a Hub data set (ID[:config][@split]) or a built-in name."),
]
Out = Annotated[Path, typer.Option(metavar="FILE", help="The JSON Lines file to write.")]
ModelName = Annotated[str, typer.Option("--model", metavar="M", help="A Hub id, a model's folder or a run's folder.")]
Strategy = Annotated[
    StrategyName | None,
    typer.Option(metavar="NAME", help="Make one answer of the samples: vote, confidence or aggregate."),
]
Rounds = Annotated[int, typer.Option(min=1, metavar="N", help="How many times aggregate writes new answers.")]
GraderName = Annotated[
    str | None,
    typer.Option("--grader", metavar="NAME|FILE.py:FUNCTION", help="math (the default), exact, or your own."),
]
AnswerColumn = Annotated[str | None, typer.Option(metavar="NAME", help="The gold answer.")]
ResponseColumn = Annotated[str | None, typer.Option(metavar="NAME", help="A response.")]
OptionsColumn = Annotated[
    str | None, typer.Option(metavar="NAME", help="The options to choose from: one column, several as A,B,C, or none.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Changes = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Such as stage.hard.lr=2e-6.")]
Nproc = Annotated[int, typer.Option(min=1, metavar="N", help="Shard over N devices of this machine.")]
_REMOTE_FLAGS = ("urls", "served_model", "concurrency", "timeout", "retries", "backoff", "key_variable")


class Reading(NamedTuple):
    """How a data set is read."""

    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Take only the first N.")] = None
    problem_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="The problem. Dots reach into nested values and JSON strings.")
    ] = None
    answer_column: AnswerColumn = None
    response_column: ResponseColumn = None
    id_column: Annotated[str | None, typer.Option(metavar="NAME", help="The problem's id.")] = None
    options_column: OptionsColumn = None
    same_if: Annotated[
        Literal["text", "prompt", "columns"] | None, typer.Option(help="What two rows must share to be one problem.")
    ] = None

    def data(self, source: str) -> "Data":
        from anabranch.data import Data

        return Data.parse({"source": source, **self._asdict()})


class Asking(NamedTuple):
    """How a problem is put to a model."""

    prompt: Annotated[
        str | None,
        typer.Option(
            metavar="NAME|FILE", help="parallel, planned, baseline, think, as-is, raw, or text with {problem}."
        ),
    ] = None
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None
    chat_argument: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="For the chat template, as in enable_thinking=false.")
    ] = None

    def changes(self) -> Prompt:
        given = {
            "template": self.prompt and read_template(self.prompt, Path()),
            "system": self.system,
            "chat_arguments": dict(map(parse_change, self.chat_argument)) if self.chat_argument else None,
        }
        return Prompt.parse({key: value for key, value in given.items() if value is not None})


class Machine(NamedTuple):
    """Where a model runs."""

    device: Annotated[str, typer.Option(metavar="D", help="auto, cpu, cuda, cuda:1, mps and so on.")] = "auto"
    precision: Annotated[str, typer.Option(metavar="P", help="auto, fp32, bf16 or fp16.")] = "auto"

    def load(self, name: str) -> "Model":
        from anabranch.model.inference import announce
        from anabranch.model.loading import load_model

        model = load_model(name, device=self.device, precision=self.precision)
        announce(model.network, model.device, chosen_for_user=self.precision == "auto", always=False)
        return model

    def load_unless_served(self, name: str, engine: EngineSettings) -> "Model | str":
        if not engine.remote:
            return self.load(name)
        if self != Machine():
            raise AnabranchError("--device and --precision are the server's to choose under --remote.")
        return name


class ServedEngine(EngineSettings):
    """As a parameter's type, it adds the flags of `remote` to the engine's. The command gets `EngineSettings`."""


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Turn each parameter whose type is one of the groups above, or a settings class, into a flag for each field."""
    own = inspect.signature(command).parameters
    groups = {name: flags for name, each in own.items() if (flags := _flags_of(each.annotation))}
    parameters = [flag for name, each in own.items() for flag in groups.get(name, [each])]

    @functools.wraps(command)
    def expanded(**given: Any) -> None:
        for name, flags in groups.items():
            values = {flag.name: value for flag in flags if (value := given.pop(flag.name)) is not None}
            given[name] = _group_of(own[name].annotation, values)
        command(**given)

    expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded


def _flags_of(group: Any) -> list[inspect.Parameter]:
    if group in (Reading, Asking, Machine):
        return [each.replace(kind=each.KEYWORD_ONLY) for each in inspect.signature(group).parameters.values()]
    if not (isinstance(group, type) and issubclass(group, Settings)):
        return []
    fields = {name: field for name, field in group.model_fields.items() if name != "remote"}
    if group is ServedEngine:
        fields |= {name: Remote.model_fields[name] for name in _REMOTE_FLAGS}
    flags = []
    for name, field in fields.items():
        kind: Any = field.annotation
        text = (field.description or "").replace("`", "")
        flag = typer.Option("--remote", metavar="URL", help=f"{text} Repeat it for each.") if name == "urls" else None
        option = Annotated[kind | None, flag or typer.Option(help=text)]
        flags.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=option))
    return flags


def _group_of(group: Any, values: dict[str, Any]) -> Any:
    if group is not ServedEngine:
        return group.parse(values) if issubclass(group, Settings) else group(**values)
    remote = {name: values.pop(name) for name in _REMOTE_FLAGS if name in values}
    if remote and "urls" not in remote:
        raise AnabranchError(f"--{next(iter(remote)).replace('_', '-')} needs --remote.")
    return EngineSettings.parse(values | ({"remote": remote} if remote else {}))


def parse_change(text: str) -> tuple[str, Any]:
    """`KEY=VALUE`, where the value is TOML or else a bare string."""
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise AnabranchError(f"Expected KEY=VALUE, such as seed=1 or stage.hard.lr=2e-6, not '{text}'.")
    try:
        return key.strip(), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key.strip(), value
