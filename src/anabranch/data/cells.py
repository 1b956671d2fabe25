"""A row's values: found by name in any case and with dots, and read as text."""

import ast
import json
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache, reduce
from typing import Any

MISSING: Any = object()
# `str.strip` alone would also take the form feed that a damaged `\frac` starts with.
SPACE = " \t\r\n\xa0"

# NumPy prints an array with no commas, so one is put after each string or object that another follows.
_LITERAL_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|\})(\s+(?=['"{]))?""")


@lru_cache(maxsize=4096)
def fold(name: object) -> str:
    """`Final Answer`, `final-answer` and `finalAnswer` are all `final_answer`."""
    return re.sub(r"[\s_-]+|(?<=[a-z])(?=[A-Z])", "_", str(name).strip()).lower()


def cell(values: Mapping[str, Any], name: str) -> Any:
    """Return a column's value or MISSING. Dots in the name reach into objects, lists and JSON strings."""
    return values[name] if name in values else reduce(_inside, name.split("."), values)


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


def is_nested(value: Any) -> bool:
    return isinstance(value, list | tuple | bytes | Mapping)


def is_blank(value: Any) -> bool:
    """Whether a cell is missing, null, NaN, white space, or an empty list or object."""
    if isinstance(value, str):
        return not value.strip(SPACE)
    value = parsed(value)
    return not value if is_nested(value) else scalar(value) is None


def mostly(findings: Iterable[object]) -> bool:
    """Whether more than half are true. What a column holds must not turn on one odd cell."""
    return sum(1 if finding else -1 for finding in findings) > 0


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


def without_nulls(value: Any) -> Any:
    """Parquet gives every object of a column the same keys, and fills in the absent ones with null."""
    if isinstance(value, Mapping):
        return {key: without_nulls(inner) for key, inner in value.items() if inner is not None}
    value = value if isinstance(value, str) else parsed(value)
    return list(map(without_nulls, value)) if isinstance(value, list | tuple) else value


def _inside(value: Any, part: str) -> Any:
    value = parsed(value)
    if isinstance(value, Mapping):
        if part in value:
            return value[part]
        return next((inner for key, inner in value.items() if fold(key) == fold(part)), MISSING)
    if isinstance(value, list | tuple) and re.fullmatch(r"-?\d{1,9}", part) and -len(value) <= int(part) < len(value):
        return value[int(part)]
    return MISSING
