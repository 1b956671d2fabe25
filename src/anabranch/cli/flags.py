"""Flags that several commands share. Those of a settings class come from its declaration."""

import functools
import tomllib
from collections.abc import Callable, Iterable, Iterator, Sequence
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, NamedTuple, NoReturn, get_args

import typer

import anabranch
from anabranch.core.imports import import_models
from anabranch.core.settings import EndpointSettings, EngineSettings, Prompt, Remote, Sampling, Settings, read_template
from anabranch.data import Data
from anabranch.distributed.launch import launch
from anabranch.errors import AnabranchError
from anabranch.model.settings import Quantize
from anabranch.tools.settings import ToolSettings

Given = dict[str, Any]
"""The values of those flags of a group that the user gave."""
Source = Annotated[
    str,
    typer.Argument(metavar="SRC", help="A file, a folder, a Hub data set (ID[:config][@split]) or a built-in name."),
]
Out = Annotated[Path, typer.Option(metavar="FILE", help="The JSON Lines file to write.")]
ModelName = Annotated[str, typer.Option("--model", metavar="M", help="A Hub id, a model's folder or a run's folder.")]
GraderName = Annotated[
    str | None,
    typer.Option("--grader", metavar="NAME|FILE.py:FUNCTION", help="math (unless a run had another), exact, or yours."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Changes = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Such as stage.hard.lr=2e-6.")]
Nproc = Annotated[int, typer.Option(min=1, metavar="N", help="Shard over N devices of this machine.")]
_COLUMNS = [name for name in Data.model_fields if name.endswith("_column")]


def flags_for(settings: type[Settings], *names: str) -> list[Parameter]:
    """Return a flag for each of these fields. `Annotated[Given, flags_for(...)]` is the type of their group."""
    flags = []
    for name in names:
        field = settings.model_fields[name]
        kind: Any = field.annotation
        if not _members(kind):
            kind = Annotated[kind | None, typer.Option(help=(field.description or "").replace("`", ""))]
        flags.append(Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=kind))
    return flags


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Replace each parameter whose type is a group by the flags of its members, which may be groups themselves."""
    own = signature(command).parameters.values()

    @functools.wraps(command)
    def expanded(**given: Any) -> None:
        command(**{each.name: _value_of(each, given) for each in own})

    expanded.__signature__ = Signature(list(_flattened(own)))  # type: ignore[attr-defined]
    expanded.__annotations__ = {flag.name: flag.annotation for flag in _flattened(own)}
    return expanded


def _members(kind: Any) -> Sequence[Parameter]:
    """A group is a settings class, a named tuple, or some fields that `flags_for` picked. Other types have none."""
    if not isinstance(kind, type):
        return next((each for each in get_args(kind) if isinstance(each, list)), [])
    if issubclass(kind, Settings):
        return flags_for(kind, *(name for name in kind.model_fields if name != "remote"))
    return list(signature(kind).parameters.values()) if issubclass(kind, tuple) else []


def _flattened(parameters: Iterable[Parameter]) -> Iterator[Parameter]:
    for each in parameters:
        members = _members(each.annotation)
        yield from _flattened(members) if members else [each.replace(kind=Parameter.KEYWORD_ONLY)]


def _value_of(parameter: Parameter, given: Given) -> Any:
    kind = parameter.annotation
    if not (members := _members(kind)):
        return given[parameter.name]
    values = {each.name: value for each in members if (value := _value_of(each, given)) is not None}
    if not isinstance(kind, type):
        return values
    return kind.parse(values) if issubclass(kind, Settings) else kind(**values)


class Reading(NamedTuple):
    """How a data set is read."""

    given: Annotated[Given, flags_for(Data, "limit", *_COLUMNS, "same_if")]

    def data(self, source: str) -> Data:
        return Data.parse({"source": source, **self.given})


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


class Tools(NamedTuple):
    """What a model may call."""

    timeout: Annotated[Given, flags_for(ToolSettings, "tool_timeout")]
    tool: Annotated[
        list[str] | None, typer.Option(metavar="NAME|FILE.py:FUNCTION", help="A tool, such as calculator. Repeatable.")
    ] = None

    def arguments(self) -> dict[str, Any]:
        return {"tools": self.tool or None, **self.timeout}


class Machine(NamedTuple):
    """Where a model runs."""

    device: Annotated[str, typer.Option(metavar="D", help="auto, cpu, cuda, cuda:1, mps and so on.")] = "auto"
    precision: Annotated[str, typer.Option(metavar="P", help="auto, fp32, bf16 or fp16.")] = "auto"
    quantize: Annotated[Quantize | None, typer.Option(help="Hold the weights in 8 bits.")] = None

    def load(self, name: str) -> "anabranch.Model":
        import_models()
        from anabranch.model.inference import announce

        model = anabranch.load_model(name, **self._asdict())
        announce(model.network, model.device, chosen_for_user=self.precision == "auto", always=False)
        return model


class Inference(NamedTuple):
    """How a model is sampled, on this machine or on servers."""

    sampling: Sampling
    asking: Asking
    machine: Machine
    engine: EngineSettings
    servers: Annotated[Given, flags_for(Remote, "served_model", *EndpointSettings.model_fields)]
    remote: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="Sample on this vLLM, SGLang or llama.cpp. Repeatable.")
    ] = None

    def arguments(self, model: str) -> dict[str, Any]:
        """Return the keywords that the functions which sample have in common. Servers need no weights here."""
        if self.servers and not self.remote:
            raise AnabranchError(f"--{next(iter(self.servers)).replace('_', '-')} needs --remote.")
        if self.remote and self.machine != Machine():
            raise AnabranchError("--device, --precision and --quantize are the server's to choose under --remote.")
        engine = self.engine.replace(remote={"urls": self.remote, **self.servers}) if self.remote else self.engine
        settings = {"prompt": self.asking.changes(), "sampling": self.sampling, "engine": engine}
        return settings | {"model": model if self.remote else self.machine.load(model)}

    def endpoint_arguments(self, model: str, endpoint: str) -> dict[str, Any]:
        """Likewise for a model behind OpenAI's chat API."""
        if self.remote or self.machine != Machine() or self.engine.given() or "served_model" in self.servers:
            raise AnabranchError("The server runs the model under --endpoint, so no flag may say where or how it runs.")
        settings = {"prompt": self.asking.changes(), "sampling": self.sampling}
        return settings | {"model": model, "endpoint": endpoint, "requests": EndpointSettings.parse(self.servers)}


def launch_ranks(context: typer.Context, nproc: int) -> NoReturn:
    """Run this same command line once for each rank. Of two `--nproc` flags, the later one counts."""
    words = list(context.obj)
    words.insert(words.index("--") if "--" in words else len(words), "--nproc=1")
    raise typer.Exit(launch(words, nproc))


def parse_change(text: str) -> tuple[str, Any]:
    """`KEY=VALUE`, where the value is TOML or else a bare string."""
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise AnabranchError(f"Expected KEY=VALUE, such as seed=1 or stage.hard.lr=2e-6, not '{text}'.")
    try:
        return key.strip(), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key.strip(), value
