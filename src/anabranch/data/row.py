"""A row as its source holds it, and the limits on one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from anabranch.errors import AnabranchError

MAX_ROW_CHARACTERS = 16_000_000
MAX_DEPTH = 64
# `str.strip` alone would also take the form feed that a damaged `\frac` starts with.
SPACE = " \t\r\n\xa0"


class Row(NamedTuple):
    values: dict[str, Any]
    where: str
    """The row's place as messages give it, such as `f.jsonl, line 3`."""


class ReadOptions(NamedTuple):
    """What the file readers need to know about the use of their rows."""

    columns: Sequence[str] = ()
    """The columns that the user named, which help to find a table's header."""
    gold_column: str | None = None
    strict_golds: bool = True
    """Whether an ambiguous gold may be an error. A user's own grader may read golds in its own way."""


def check_size(size: int, where: str, unit: str = "characters") -> None:
    if size > MAX_ROW_CHARACTERS:
        raise AnabranchError(f"{where}: a row may hold {MAX_ROW_CHARACTERS:,} {unit} at most.")
