"""Chats in OpenAI's or ShareGPT's layout, read as a prompt and a reply."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from anabranch.data.cells import fold, parsed, scalar
from anabranch.errors import AnabranchError

Messages = tuple[dict[str, str], ...]

REASONING = ("reasoning_content", "reasoning", "thinking", "thought", "chain_of_thought")
_SPEAKERS = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}
# A reply that is not to be trained on has 0 or false in one of these fields.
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
        if role == "assistant" and all(fields.get(switch) not in (0, "0") for switch in _LOSS_SWITCHES):
            replies[index] = with_reasoning(text, reasoning)
    is_masked = messages[-1]["role"] == "assistant" and len(messages) - 1 not in replies
    last = max(replies) if is_masked and replies else len(messages) - 1
    return ChatCell(tuple(messages[: last + 1]), replies.get(last), is_masked)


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
    thoughts = [scalar(fields.get(name)) for name in REASONING]
    texts = []
    for part in parts if isinstance(parts, list) else [parts]:
        if isinstance(part, Mapping) and part.get("type") in REASONING:
            thoughts.append(scalar(part.get(part["type"]) or part.get("text")))
        elif isinstance(part, Mapping) and part.get("text") is not None:
            texts.append(str(part["text"]))
        elif isinstance(part, str):
            texts.append(part)
        else:
            raise AnabranchError(f"{where}: a message holds something other than text.")
    return "\n".join(texts), "\n".join(dict.fromkeys(filter(None, thoughts)))
