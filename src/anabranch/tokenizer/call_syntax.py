"""How a model writes calls and reads their results: in tags, or in its chat template's own form."""

import ast
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from anabranch.core.calls import Schema, function_in, parameters_in
from anabranch.core.grammar import CALL, CALL_END, RESULT, RESULT_END
from anabranch.core.problem import Message
from anabranch.errors import AnabranchError
from anabranch.tokenizer import prompts, thinking
from anabranch.tokenizer.chat_template import MARK

if TYPE_CHECKING:
    from anabranch.tokenizer.tokenizer import Tokenizer

_UNREADABLE = (SyntaxError, ValueError, TypeError, LookupError, RecursionError, MemoryError)
_PYTHON_TYPES = {
    "string": "str",
    "integer": "int",
    "number": "float",
    "boolean": "bool",
    "array": "list",
    "object": "dict",
}


class Asked(NamedTuple):
    """A call as the model wrote it."""

    name: str
    arguments: dict[str, Any]
    error: str = ""
    """Why it could not be read, in words for the model."""

    @property
    def tool_call(self) -> dict[str, Any]:
        return {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}


class TagSyntax:
    """`<Call>lookup("Ada", field="city")</Call><Result>London</Result>`. Calls that `;` divides run at once."""

    opening = CALL

    def __init__(self, tokenizer: "Tokenizer") -> None:
        self._tokenizer = tokenizer

    def read(self, text: str, schemas: Sequence[Schema]) -> list[Asked]:
        """The calls that a turn ends with."""
        return read_python(text.rpartition(CALL)[2].removesuffix(CALL_END), schemas) if text.endswith(CALL_END) else []

    def frame(self, calls: Sequence[Asked], results: Sequence[str], chat_arguments: Mapping[str, Any]) -> list[int]:
        """The ids that the runtime inserts after the calls."""
        return self._tokenizer.encode(self._results(results))

    def folded(self, turns: Sequence[Message]) -> list[Message]:
        """The chat with its calls and results in tags, inside the replies that they belong to."""
        chat: list[Message] = []
        for previous, turn in zip([{}, *turns], turns, strict=False):
            text = self._results([turn["content"]]) if turn["role"] == "tool" else turn["content"] + self._calls(turn)
            goes_on = turn["role"] == "tool" or (turn["role"], previous.get("role")) == ("assistant", "tool")
            if goes_on and chat and chat[-1]["role"] == "assistant":
                chat[-1] = {**chat[-1], "content": chat[-1]["content"] + text}
            elif turn["role"] == "assistant":
                chat.append({key: value for key, value in turn.items() if key != "tool_calls"} | {"content": text})
            else:
                chat.append(turn)
        return chat

    def description(self, schemas: Sequence[Schema]) -> str:
        tools = self._tokenizer.escape("\n".join(map(_signature, schemas)))
        return f"Call a tool by writing {CALL}name(arguments){CALL_END}, as in Python. The tools are:\n{tools}\n\n"

    def _calls(self, turn: Message) -> str:
        written = "; ".join(_as_python(function_in(call)) for call in turn.get("tool_calls") or ())
        return written and CALL + self._tokenizer.escape(written) + CALL_END

    def _results(self, results: Sequence[str]) -> str:
        return "".join(RESULT + self._tokenizer.escape(result) + RESULT_END for result in results)


class TemplateSyntax:
    """The model ends its turn after its calls, and the chat template puts their results into turns of their own."""

    def __init__(self, tokenizer: "Tokenizer") -> None:
        self._tokenizer = tokenizer
        self._is_parsed = bool(getattr(tokenizer.hf, "response_template", None))

    @cached_property
    def opening(self) -> str:
        """The text that a call starts with."""
        written = self._tokenizer.template.reply(_calling([Asked(MARK, {})]))
        for start in (match.start() for match in re.finditer(r"[\[{]", written)):
            with suppress(*_UNREADABLE):
                if _read_json(written[start:])[0].name == MARK:
                    return written[:start].strip() or written[start]
        if not self._is_parsed:
            raise AnabranchError(
                "The model's chat template writes calls in a form other than JSON, and its tokenizer has no "
                "response_template by which transformers could read them. Add one to its tokenizer_config.json."
            )
        return written.partition(MARK)[0].strip()

    def read(self, text: str, schemas: Sequence[Schema]) -> list[Asked]:
        """The calls in a turn that has ended. One that the model only thinks of is not made."""
        text = thinking.split(text, {})[1]
        if thinking.left_open(text, {}):
            return []
        if self.opening in ("{", "["):  # With no marker of its own, a call is a whole reply.
            with suppress(*_UNREADABLE):
                return _read_json(text)
            return []
        if self._is_parsed and self.opening in text:
            with suppress(*_UNREADABLE):
                message = self._tokenizer.hf.parse_response(text, prefix="", tools=list(schemas))
                if calls := [_asked(call) for call in message["tool_calls"]]:
                    return calls
        return [call for written in text.split(self.opening)[1:] for call in _json_or_error(written)]

    def frame(self, calls: Sequence[Asked], results: Sequence[str], chat_arguments: Mapping[str, Any]) -> list[int]:
        """The ids that follow the model's end token, up to where it writes again."""
        names = [call.name if re.fullmatch(r"[\w.-]+", call.name) else "unknown" for call in calls]
        reply = _calling([Asked(name, {"": MARK}) for name in names])
        turns = [
            {"role": "tool", "tool_call_id": call["id"], "name": name, "content": result}
            for call, name, result in zip(reply["tool_calls"], names, results, strict=True)
        ]
        return self._tokenizer.encode_after(reply, turns, chat_arguments)

    def written(self, calls: Sequence[Asked]) -> list[int]:
        """What the model must write to make these calls, with its end token."""
        tokenizer = self._tokenizer
        text = tokenizer.render_reply("", "", prompts.escape_within(_calling(calls)["tool_calls"], tokenizer.escape))
        return [*tokenizer.encode(text), tokenizer.grammar.ends[0]]


CallSyntax = TagSyntax | TemplateSyntax


def read_python(text: str, schemas: Sequence[Schema]) -> list[Asked]:
    """Read calls whose arguments are literals. Nothing is evaluated."""
    known = {_identifier(function_in(schema)["name"]): schema for schema in schemas}
    with suppress(*_UNREADABLE), warnings.catch_warnings(action="ignore"):
        if calls := [_from_statement(statement, known) for statement in ast.parse(text.strip()).body]:
            return calls
    return [Asked("", {}, "Write a call as name(arguments), with Python literals as the arguments.")]


def _from_statement(statement: ast.stmt, known: Mapping[str, Schema]) -> Asked:
    match statement:
        case ast.Expr(ast.Call(ast.Name(name), positional, keywords)) if all(each.arg for each in keywords):
            if name not in known:
                return Asked(name, {})
            names = list(parameters_in(known[name]))
            pairs = [*zip(names, positional, strict=False), *((each.arg, each.value) for each in keywords)]
            arguments = _as_json({key: ast.literal_eval(value) for key, value in pairs})
            fits = len(arguments) == len(positional) + len(keywords)
            error = "" if fits else f"The arguments of {name} are: {', '.join(names) or 'none'}."
            return Asked(function_in(known[name])["name"], arguments, error)
    raise ValueError("not a call")


def _json_or_error(text: str) -> list[Asked]:
    with suppress(*_UNREADABLE):
        return _read_json(text)
    return [Asked("", {}, 'Write a call as valid JSON, with a "name" and an object of "arguments".')]


def _read_json(text: str) -> list[Asked]:
    value, _ = json.JSONDecoder(strict=False).raw_decode(text.lstrip())
    return [_asked(each) for each in (value if isinstance(value, list) and value else [value])]


def _asked(call: Any) -> Asked:
    function = function_in(call) if isinstance(call, dict) else {}
    name, arguments = function["name"], function.get("arguments", function.get("parameters")) or {}
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise TypeError("not a call")
    return Asked(_as_json(name), _as_json(arguments))


def _as_json(value: Any) -> Any:
    """A tool gets the same values in either syntax, and a trace can store them."""
    return json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())


def _calling(calls: Sequence[Asked]) -> dict[str, Any]:
    numbered = [{"id": f"{number:09}", **call.tool_call} for number, call in enumerate(calls)]
    return {"role": "assistant", "content": "", "tool_calls": numbered}


def _as_python(function: Mapping[str, Any]) -> str:
    def literal(value: Any) -> str:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)

    arguments = ", ".join(f"{key}={literal(value)}" for key, value in function["arguments"].items())
    return f"{_identifier(function['name'])}({arguments})"


def _signature(schema: Schema) -> str:
    function, parameters = function_in(schema), parameters_in(schema)
    required = (function.get("parameters") or {}).get("required") or ()
    typed = [f"{name}: {_type(each)}{'' if name in required else ' = ...'}" for name, each in parameters.items()]
    notes = [f"\n  {name}: {each['description']}" for name, each in parameters.items() if each.get("description")]
    head = f"{_identifier(function['name'])}({', '.join(typed)})"
    return (f"{head}: {function['description']}" if function.get("description") else head) + "".join(notes)


def _type(parameter: Mapping[str, Any]) -> str:
    choices = " | ".join(map(json.dumps, parameter.get("enum") or ()))
    return choices or _PYTHON_TYPES.get(str(parameter.get("type")), "Any")


def _identifier(name: str) -> str:
    """OpenAI's API lets a name have hyphens."""
    return re.sub(r"\W", "_", name)
