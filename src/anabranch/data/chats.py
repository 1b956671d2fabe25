"""Chats in OpenAI's or ShareGPT's layout, read as a prompt and a reply."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from anabranch.data.cells import fold, parsed, scalar, texts_in
from anabranch.errors import AnabranchError

Messages = tuple[dict[str, str], ...]

REASONING = ("reasoning_content", "reasoning", "reasoning_details", "thinking", "thought", "chain_of_thought", "cot")
_SPEAKERS = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}
# A reply that is not to be trained on has 0 or false in one of these fields, or is `masked`.
_LOSS_SWITCHES = ("loss_mask", "step_loss_mask", "loss", "weight", "train", "training", "trainable")


class ChatCell(NamedTuple):
    messages: Messages
    """These end before any last turns that are masked from the loss."""
    reply: str | None
    """The last message with its reasoning, if that message is the assistant's."""
    has_masked_reply: bool


def read_chat(value: Any, where: str) -> ChatCell | None:
    """Return None for a value that is not a chat."""
    value = parsed(value)
    if not (isinstance(value, list | tuple) and value and all(isinstance(turn, Mapping) for turn in value)):
        return None
    messages, replies = [], {}
    for index, turn in enumerate(value):
        fields = {fold(key): inner for key, inner in turn.items()}
        role = fields.get("role", fields.get("from"))
        if not isinstance(role, str):
            return None
        role = _SPEAKERS.get(role.lower(), role.lower())
        text, reasoning = _content(fields, where)
        messages.append({"role": role, "content": text})
        if role == "assistant" and not is_masked(fields):
            replies[index] = with_reasoning(text, reasoning)
    ends_masked = messages[-1]["role"] == "assistant" and len(messages) - 1 not in replies
    last = max(replies) if ends_masked and replies else len(messages) - 1
    return ChatCell(tuple(messages[: last + 1]), replies.get(last), ends_masked)


def is_masked(fields: Mapping[str, Any]) -> bool:
    switches = [(scalar(fields.get(name)) or "").lower() for name in _LOSS_SWITCHES]
    return any(switch in ("0", "0.0", "false") for switch in switches) or fields.get("masked") is True


def with_reasoning(response: str, reasoning: str | None) -> str:
    if not reasoning or reasoning in response:
        return response
    reasoning = reasoning.removeprefix("<think>").removesuffix("</think>").strip()
    return f"<think>\n{reasoning}\n</think>\n\n{response}"


def from_user(text: str) -> Messages:
    return ({"role": "user", "content": text},)


def _content(fields: dict[str, Any], where: str) -> tuple[str, str | None]:
    """Return a message's text and its reasoning, which is in a field of its own or among the content's parts."""
    content = fields.get("content", fields.get("value"))
    parts = [content] if isinstance(content, str) else parsed(content) or []
    thoughts = texts_in([fields.get(name) for name in (*REASONING, "analysis")])
    texts = []
    for part in parts if isinstance(parts, list) else [parts]:
        if isinstance(part, Mapping) and (part.get("type") in REASONING or part.get("thought") is True):
            thoughts += texts_in(part)
        elif isinstance(part, Mapping) and part.get("text") is not None:
            texts.append(str(part["text"]))
        elif isinstance(part, str):
            texts.append(part)
        else:
            raise AnabranchError(f"{where}: a message holds something other than text.")
    return "\n".join(texts), "\n".join(dict.fromkeys(thoughts))
