"""A row as its source holds it, and the limits on one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

MAX_ROW_CHARACTERS = 16_000_000
MAX_DEPTH = 64
_ROWS_NAMED = 5


class Row(NamedTuple):
    values: dict[str, Any]
    where: str
    """For messages, such as `f.jsonl, line 3`."""


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(places: Sequence[str]) -> str:
    """The first few of the places that a message is about."""
    rest = len(places) - _ROWS_NAMED
    return "; ".join(places[:_ROWS_NAMED]) + (f"; and {rest:,} more" if rest > 0 else "")
