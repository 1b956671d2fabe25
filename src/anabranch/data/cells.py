"""A row's values: found by name in any case and with dots, and read as text."""

import ast
import json
import math
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache, reduce
from typing import Any

from anabranch.data.row import SPACE, Row
from anabranch.errors import AnabranchError

MISSING: Any = object()

_TEXT_KEYS = ("text", "content", "summary", "thinking", "reasoning", "thought")
# NumPy prints an array with no commas, so one is put after each string or object that another follows.
_LITERAL_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|\})(\s+(?=['"{]))?""")


@lru_cache(maxsize=4096)
def fold(name: object) -> str:
    """`Final Answer`, `final-answer` and `finalAnswer` are all `final_answer`."""
    return re.sub(r"[\s_-]+|(?<=[a-z])(?=[A-Z])", "_", str(name).strip()).lower()


class Cells:
    """One row's values, by column name."""

    def __init__(self, row: Row) -> None:
        self.values, self.where = row
        self.spellings: dict[str, list[str]] = {}
        for key in self.values:
            self.spellings.setdefault(fold(key), []).append(key)

    @property
    def names(self) -> str:
        return ", ".join(map(str, self.values))[:300] or "none"

    def get(self, name: str, named: Collection[str] = ()) -> tuple[str, Any]:
        """Return the column as the row spells it, and its value or MISSING. A spelling in `named` wins a tie."""
        keys = self.spellings.get(fold(name))
        if not keys:
            is_path = "." in name and fold(name.partition(".")[0]) in self.spellings
            return name, reduce(_inside, name.split("."), self.values) if is_path else MISSING
        if name in named and name in keys:
            return name, self.values[name]
        key, *others = [key for key in keys if key in named] or keys
        for other in others:
            if scalar(self.values[other]) != scalar(self.values[key]):
                raise AnabranchError(
                    f"{self.where}: the columns '{key}' and '{other}' differ, and either could be '{name}'. "
                    "Rename one, or name the right one with its flag."
                )
        return key, self.values[key]


def scalar(value: Any) -> str | None:
    """Write a single value as a person would: 27.0 is 27, and 1e-07 is 0.0000001. Return None for anything else."""
    if isinstance(value, str):
        return value.strip(SPACE) or None
    value = parsed(value)
    if isinstance(value, list | tuple) and len(value) == 1:
        return scalar(value[0])
    if value is None or value is MISSING or is_nested(value):
        return None
    if isinstance(value, float):
        return None if math.isnan(value) else format(Decimal(repr(value)), "f").removesuffix(".0")
    return str(value)


def texts_in(value: Any) -> list[str]:
    """Return the strings in a value, at any depth of lists, and of objects under the keys that hold their text."""
    if isinstance(value, str):
        return [] if is_blank(value) else [value.strip(SPACE)]
    items = [value.get(key) for key in _TEXT_KEYS] if isinstance(value, Mapping) else parsed(value)
    return [text for item in items for text in texts_in(item)] if isinstance(items, list | tuple) else []


def is_nested(value: Any) -> bool:
    return isinstance(value, list | tuple | Mapping | bytes)


def is_blank(value: Any) -> bool:
    """Whether a cell is null, NaN, white space, or an empty list or object."""
    if isinstance(value, str):
        return not value.strip(SPACE)
    value = parsed(value)
    return not value if is_nested(value) else scalar(value) is None


def _inside(value: Any, part: str) -> Any:
    value = parsed(value)
    if isinstance(value, Mapping):
        if part in value:
            return value[part]
        return next((inner for key, inner in value.items() if fold(key) == fold(part)), MISSING)
    if isinstance(value, list | tuple) and re.fullmatch(r"-?\d{1,9}", part) and -len(value) <= int(part) < len(value):
        return value[int(part)]
    return MISSING


def parsed(value: Any) -> Any:
    """Return the list or object that a JSON string, a Python literal or a NumPy array stands for."""
    if not isinstance(value, str):
        return value.tolist() if hasattr(value, "tolist") else value
    if value.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    # pandas writes nested values to CSV as Python literals.
    if value.startswith(("{'", "[{'", "['", '["')):
        literal = _LITERAL_ITEM.sub(lambda item: item[1] + (", " if item[2] else ""), value)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(literal)
    return value
