"""A problem: one row of a data set, whatever its columns were called."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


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
    messages: tuple[Mapping[str, str], ...] | None = None
    """The prompt as the row gives it, where that differs from `text`. The `as-is` and `raw` prompts send this."""
    benchmark: str | None = None
    """The row's `data_source`. An evaluation reports each benchmark separately."""
    extra: Mapping[str, Any] = field(default_factory=dict)
    """The row's other columns, and the column that served as the gold, all as they were stored."""
