"""The settings that give a model tools."""

from typing import Annotated, Any

from pydantic import Field, field_validator

from anabranch.core.settings import Settings
from anabranch.functions.calling import Function, built_in_or_function

BUILT_IN = {"calculator": "anabranch.tools.calculator", "lookup": "anabranch.data.tasks.research"}
"""The module of each built-in tool."""
TOOL_KEYS = ("tools", "environment")


def _is_unset(value: Any) -> bool:
    return value is None


class ToolSettings(Settings):
    """What a response may call. These keys go at the top level, or replace those there in a stage or in `[eval]`."""

    tools: list[Annotated[Function, built_in_or_function(BUILT_IN)]] | None = Field(default=None, exclude_if=_is_unset)
    """Plain or async functions that the model may call: `calculator`, or `file.py:function`."""
    environment: Annotated[Function, built_in_or_function(())] | None = Field(default=None, exclude_if=_is_unset)
    """`file.py:Class`, of which each response gets an instance. Its public methods are tools."""
    tool_timeout: float | None = Field(default=None, gt=0, exclude_if=_is_unset)
    """Seconds that one call of a tool has; by default 60."""

    @field_validator("tools", mode="before")
    @classmethod
    def _one_or_many(cls, tools: Any) -> Any:
        return [tools] if isinstance(tools, str) or callable(tools) else tools

    @property
    def has_tools(self) -> bool:
        return bool(self.tools or self.environment)

    @staticmethod
    def of(*tables: "ToolSettings | None") -> "ToolSettings":
        """Each key comes from the first of the tables that sets it."""
        values = (
            (key, getattr(table, key)) for table in reversed(tables) if table for key in ToolSettings.model_fields
        )
        return ToolSettings.parse({key: value for key, value in values if value is not None})
