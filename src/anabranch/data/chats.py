"""Chats in OpenAI's or ShareGPT's layout, read as the messages that transformers' chat templates take."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from anabranch.core.problem import Message
from anabranch.data.cells import SPACE, fold, is_nested, parsed, scalar, without_nulls
from anabranch.errors import AnabranchError

REASONING = ("reasoning_content", "reasoning", "reasoning_details", "thinking", "thought", "chain_of_thought", "cot")
ROLES = ("system", "user", "assistant", "tool")
_SPEAKERS = {
    "human": "user",
    "developer": "system",
    **dict.fromkeys(("gpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
}
# A reply that is not to be trained on has 0 or false in one of these fields, or is `masked`.
_LOSS_SWITCHES = ("loss_mask", "step_loss_mask", "loss", "weight", "train", "training", "trainable")
_TEXT_KEYS = ("text", "content", "summary", "thinking", "reasoning", "thought")


class Chat(tuple[Message, ...]):
    """A cell that was read as messages."""


def roles_in(value: Any) -> list[str]:
    """Return the role of each message, or none if the value is not a list of messages."""
    if not (isinstance(value, list | tuple) and all(isinstance(turn, Mapping) for turn in value)):
        return []
    speakers = [_speaker(_fields(turn)) for turn in value]
    return [_SPEAKERS.get(speaker, speaker) for speaker in speakers] if all(speakers) else []


def read_chat(turns: Sequence[Mapping[str, Any]], where: str) -> Chat:
    return Chat(_message(_fields(turn), where) for turn in turns)


def is_reply(message: Message) -> bool:
    """Whether the assistant wrote the message, and it is to be trained on."""
    return message["role"] == "assistant" and not message.get("masked")


def masked(messages: Sequence[Message]) -> list[Message]:
    return [{**message, "masked": True} if is_reply(message) else message for message in messages]


def with_reasoning(response: str, reasoning: str | None) -> str:
    if not reasoning or reasoning in response:
        return response
    reasoning = reasoning.removeprefix("<think>").removesuffix("</think>").strip()
    return f"<think>\n{reasoning}\n</think>\n\n{response}"


def is_switched_off(switch: Any) -> bool:
    return (scalar(switch) or "").lower() in ("0", "0.0", "false")


def texts_in(value: Any) -> list[str]:
    """Return the strings in a value, at any depth of lists, and of objects under the keys that hold their text."""
    if isinstance(value, str):
        return [text] if (text := value.strip(SPACE)) else []
    items = [value.get(key) for key in _TEXT_KEYS] if isinstance(value, Mapping) else parsed(value)
    return [text for item in items for text in texts_in(item)] if isinstance(items, list | tuple) else []


def _fields(turn: Mapping[str, Any]) -> dict[str, Any]:
    return {fold(key): value for key, value in turn.items() if value is not None}


def _speaker(fields: Mapping[str, Any]) -> str:
    speaker = fields.get("role", fields.get("from"))
    return speaker.strip().lower() if isinstance(speaker, str) else ""


def _message(fields: dict[str, Any], where: str) -> Message:
    speaker, content = _speaker(fields), fields.get("content", fields.get("value", ""))
    role = _SPEAKERS.get(speaker, speaker)
    if speaker == "function_call":
        fields["tool_calls"], content = content, ""
    text, thoughts = (content, []) if isinstance(content, str) else _parts(parsed(content), role, where)
    more = {"name": fields.get("name"), "tool_call_id": fields.get("tool_call_id")}
    if role == "assistant":
        thoughts = texts_in([fields.get(name) for name in (*REASONING, "analysis")]) + thoughts
        calls = _as_written(fields.get("tool_calls", fields.get("function_call"))) or []
        more |= {
            "reasoning_content": "\n".join(dict.fromkeys(thoughts)),
            "tool_calls": [_call(call, where) for call in (calls if isinstance(calls, list) else [calls])],
            "masked": fields.get("masked") is True or any(map(is_switched_off, map(fields.get, _LOSS_SWITCHES))),
        }
    return {"role": role, "content": text} | {key: value for key, value in more.items() if value}


def _parts(content: Any, role: str, where: str) -> tuple[str, list[str]]:
    """Return the text and the reasoning of content that is not one string."""
    texts, thoughts = [], []
    for part in content if isinstance(content, list | tuple) else [content]:
        if isinstance(part, Mapping) and (part.get("type") in REASONING or part.get("thought") is True):
            thoughts += texts_in(part)
        elif isinstance(part, Mapping) and part.get("text") is not None:
            texts.append(str(part["text"]))
        elif role == "tool":  # A tool's result is often data, which a model reads as JSON.
            return json.dumps(without_nulls(content), ensure_ascii=False, default=str), []
        elif is_nested(part):
            raise AnabranchError(f"{where}: a message holds something other than text.")
        else:
            texts.append(part if isinstance(part, str) else scalar(part) or "")
    return "\n".join(texts), thoughts


def _call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if isinstance(function, Mapping) and scalar(function.get("name")):
        arguments = _as_written(function.get("arguments") or function.get("parameters") or {})
        if isinstance(arguments, dict):
            known_as = {"id": call["id"]} if "id" in call else {}
            return known_as | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    raise AnabranchError(f"{where}: a tool call needs a name, and arguments that are a JSON object: {call!r:.100}")


def _as_written(value: Any) -> Any:
    """A null inside a JSON string was written on purpose, and so stays."""
    return parsed(value.strip()) if isinstance(value, str) else without_nulls(value)
