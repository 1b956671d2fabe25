"""A row as its source holds it, the limits on one, and how messages name rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from anabranch.core.progress import log

MAX_ROW_CHARACTERS = 16_000_000
MAX_DEPTH = 64
# `str.strip` alone would also take the form feed that a damaged `\frac` starts with.
SPACE = " \t\r\n\xa0"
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


def warn_of(places: Sequence[str], opening: str, noun: str, cause: str) -> None:
    if places:
        log.warning(f"{opening} {counted(len(places), noun)} {cause}: {some(places)}")
