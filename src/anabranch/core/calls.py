"""Calls of tools, as a trace records them."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

from anabranch.errors import AnabranchError

Fault = Literal["malformed", "raised", "timeout"]
Schema = Mapping[str, Any]
"""A tool as chat templates and OpenAI's API describe one: `{"type": "function", "function": {"name": ...}}`."""


class CallError(AnabranchError):
    """The model wrote a call that cannot be answered. The message is for the model."""


@dataclass(frozen=True, kw_only=True)
class Call:
    name: str
    """It is empty if the call could not be read."""
    arguments: dict[str, Any]
    result: str
    """What the model read, which may be an error message, or have been cut to fit."""
    seconds: float
    block: int
    path: int
    round: int
    """1 more than the calls that had to return, one after another, before this one could be written."""
    fault: Fault | None = None
    """`malformed` covers an unknown name and arguments that do not fit."""
    error: str | None = None
    """The fault's message, however little of it the model had room for."""

    def to_row(self) -> dict[str, Any]:
        """The arguments are stored as JSON text, since Parquet and `datasets` need the same keys in every row."""
        return asdict(self) | {"arguments": json.dumps(self.arguments)}

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> Self:
        return cls(**{**row, "arguments": json.loads(row["arguments"])})


def function_in(schema: Schema) -> Mapping[str, Any]:
    """Some data sets leave out the wrapper around a function's schema, or around a call."""
    return schema.get("function", schema)


def parameters_in(schema: Schema) -> Mapping[str, Any]:
    return (function_in(schema).get("parameters") or {}).get("properties") or {}
