"""A problem: one row of a data set, whatever its columns were called."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from anabranch.core.calls import Schema

Message = Mapping[str, Any]
"""One turn of a chat, with a `role` and its `content` as text. It may also have `tool_calls` in transformers' form,
`tool_call_id`, `name` and `reasoning_content`. A reply that is to have no loss has `masked`."""


@dataclass(frozen=True, slots=True)
class Problem:
    """What a model is asked, and what is known about the answer."""

    id: str
    text: str
    """The problem alone, without an instruction wrapped around it."""
    answer: str | None = None
    """The gold answer."""
    response: str | None = None
    """A demonstration to imitate."""
    messages: tuple[Message, ...] | None = None
    """The prompt as the row gives it, up to the user's last turn, where that is more than `text`.

    A chat that was given to `generate` may go on to a turn of the assistant's, which the response continues.
    """
    benchmark: str | None = None
    """The row's `data_source`. An evaluation reports each benchmark separately."""
    extra: Mapping[str, Any] = field(default_factory=dict)
    """The row's other columns, and the column that served as the gold, all as they were stored."""
    dialogue: tuple[Message, ...] | None = None
    """A whole chat to imitate, where that is more than one plain reply to the prompt. SFT trains each reply."""
    is_templated: bool = False
    """Whether its source is in the model's chat format already, so that it is sent as raw text under any prompt."""
    toolbox: Any = field(default=None, repr=False, compare=False)
    """The `Toolbox` with what a response may call, once a sampler or a stage has been given tools."""

    @property
    def tools(self) -> list[Schema]:
        """The schemas that the model is shown: those of the toolbox, or else those in a `tools` column."""
        if self.toolbox:
            return list(self.toolbox.schemas)
        tools = self.extra.get("tools")
        return tools if isinstance(tools, list) and all(isinstance(tool, Mapping) for tool in tools) else []
