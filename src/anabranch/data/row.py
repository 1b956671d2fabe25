"""A row as its source holds it."""

from typing import Any, NamedTuple

MAX_CELL_CHARACTERS = 16_000_000


class Row(NamedTuple):
    values: dict[str, Any]
    where: str
    """The row's place as messages give it, such as `f.jsonl, line 3`."""
    delimiter: str | None = None
    """This is set for a row of a CSV or TSV file, where every value had to be written as text."""

    @property
    def file(self) -> str:
        return self.where.rpartition(", ")[0]
