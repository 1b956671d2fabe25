"""A model's chat template, which turns messages into text. What it would leave out is given to it as plain text."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from anabranch.core import dates
from anabranch.core.graph import shared_length
from anabranch.core.problem import Message
from anabranch.errors import AnabranchError

MARK = "probe"
_QUESTION = {"role": "user", "content": "?"}


class ChatTemplate:
    """A model that has no template gets the messages' text, with a blank line between them."""

    def __init__(self, hf_tokenizer: Any) -> None:
        self._hf = hf_tokenizer

    @property
    def writes_date(self) -> bool:
        return "strftime_now" in str(self._hf.chat_template)

    def prompt(self, chat: Sequence[Message], **arguments: Any) -> str:
        """The chat, and whatever opens the reply to it."""
        chat = [self._writable(message) for message in chat]
        if not self._hf.chat_template:
            return "\n\n".join(message["content"] for message in chat) + "\n"
        return self._apply(chat, add_generation_prompt=True, **arguments)

    def reply(self, message: Message) -> str:
        """What the model must write for this message: its content, and its tool calls in the template's form."""
        message = self._writable(message)
        if not message.get("tool_calls"):
            return message["content"]
        before, after = self._around_reply
        text = self._apply([_QUESTION, message])
        return text[shared_length(text, before) :].removesuffix(after)

    def after(self, reply: Message, turns: Sequence[Message], **arguments: Any) -> str:
        """What follows `MARK` in a reply, when more turns come after it and the model is to answer them."""
        return self.prompt([_QUESTION, reply, *turns], **arguments).partition(MARK)[2]

    @cached_property
    def has_tools(self) -> bool:
        """Whether the template shows the model the tools that it is given."""
        parameters = {"type": "object", "properties": {}}
        tool = {"type": "function", "function": {"name": f"{MARK}_name", "description": "", "parameters": parameters}}
        try:
            return f"{MARK}_name" in self.prompt([_QUESTION], tools=[tool])
        except AnabranchError:
            return False

    @property
    def after_reply(self) -> str:
        return self._around_reply[1] if self._hf.chat_template else ""

    @cached_property
    def reply_openings(self) -> list[str]:
        """What may follow the user's last words in a prompt, with thinking on or off."""
        asked = [{"role": "user", "content": MARK}]
        modes: list[dict[str, Any]] = [{}, {"enable_thinking": True}, {"enable_thinking": False}]
        openings = (self.prompt(asked, **mode).rpartition(MARK)[2] for mode in modes)
        return [opening for opening in openings if opening.strip()]

    @cached_property
    def bos(self) -> str:
        """The BOS token, if the template's prompts start with it."""
        bos = self._hf.bos_token or ""
        return bos if self.prompt([_QUESTION]).startswith(bos) else ""

    @cached_property
    def _around_reply(self) -> tuple[str, str]:
        before, _, after = self._apply([_QUESTION, {"role": "assistant", "content": MARK}]).rpartition(MARK)
        return before, after

    def _writable(self, message: Message) -> Message:
        """Calls take the JSON form that most templates ask for, and a result becomes a user's turn."""
        if message.get("tool_calls") and f"{MARK}_name" not in self._with_tools:
            functions = (call.get("function", call) for call in message["tool_calls"])
            calls = (json.dumps(function, ensure_ascii=False) for function in functions)
            texts = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
            return {"role": "assistant", "content": "\n".join(filter(None, texts))}
        if message["role"] == "tool" and f"{MARK}_result" not in self._with_tools:
            return {"role": "user", "content": message["content"]}
        return message

    @cached_property
    def _with_tools(self) -> str:
        """What the template makes of a call and its result."""
        call = {"id": "123456789", "type": "function", "function": {"name": f"{MARK}_name", "arguments": {}}}
        result = {"role": "tool", "tool_call_id": call["id"], "content": f"{MARK}_result"}
        try:
            return self._apply([_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, result])
        except AnabranchError:
            return ""

    def _apply(self, chat: Sequence[Message], **arguments: Any) -> str:
        try:
            if self.writes_date:
                arguments.setdefault("chat_template", dates.written_into(self._hf.get_chat_template()))
            return self._hf.apply_chat_template(chat, tokenize=False, **arguments)
        except Exception as error:  # A template is a program, and an argument of the wrong type can raise anything.
            raise AnabranchError(f"The model's chat template refused the prompt: {error}") from None
