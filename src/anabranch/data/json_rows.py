"""JSON Lines, which streams, and other JSON, which is read whole. People give either suffix to either layout."""

import json
import re
from collections.abc import Iterator, Set
from itertools import chain, dropwhile, islice
from typing import IO, Any

from anabranch.data.cells import fold
from anabranch.data.row import Row
from anabranch.errors import AnabranchError

MAX_DEPTH = 64
# Files that were joined have byte-order marks between rows, and some Windows programs end a file with Ctrl-Z.
_GAP = re.compile(r"[\s,\ufeff\x1a]*")
_WRAPPERS = {"data", "rows", "records", "items", "examples", "problems", "questions", "train", "test"}
_TOO_DEEP = f"values may be nested {MAX_DEPTH} deep at most"


def read_json(file: IO[str], name: str, known: Set[str]) -> Iterator[Row]:
    """Read objects that follow one another, a list of them, or one object that holds a whole table."""
    lines = dropwhile(lambda numbered: numbered[1].isspace(), enumerate(file, 1))
    number, first = next(lines, (1, ""))
    is_lines = first.strip().startswith("{") and first.strip().endswith("}")
    texts = chain([(number, first)], lines) if is_lines else [(number, first + file.read())]
    values = chain.from_iterable(_decode(text, name, line) for line, text in texts)
    opening = list(islice(values, 2))
    for value, where in chain(opening, values):
        items = _unwrap(value, name, known) if len(opening) == 1 and isinstance(value, dict) else value
        if isinstance(items, list):
            yield from (_row(item, f"{where} (row {index})") for index, item in enumerate(items, 1))
        else:
            yield _row(value, where)


def _decode(text: str, name: str, line: int) -> Iterator[tuple[Any, str]]:
    """Yield each JSON value in a text that starts on `line`, with its place."""
    start = end = 0
    while (following := _GAP.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, start = line + text.count("\n", start, following), following
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            at = min(error.pos, len(text.rstrip()))
            line += text.count("\n", start, at)
            found = repr(text[at : at + 40].rstrip()) if text[at:].strip() else "the end"
            hint = " In JSON, LaTeX's backslashes are doubled." if "escape" in error.msg else ""
            cause = f"{error.msg.removesuffix(' at')} at {found}"
            raise AnabranchError(f"{name}, line {line}: not valid JSON: {cause}.{hint}") from None
        except RecursionError:
            raise AnabranchError(f"{name}, line {line}: {_TOO_DEEP}.") from None
        except ValueError as error:
            raise AnabranchError(f"{name}, line {line}: {error}.") from None
        yield value, f"{name}, line {line}"


def _row(values: Any, where: str) -> Row:
    if not isinstance(values, dict):
        raise AnabranchError(f'{where}: expected a JSON object such as {{"problem": ...}}, not {values!r:.40}.')
    if _is_too_deep(values):
        raise AnabranchError(f"{where}: {_TOO_DEEP}.")
    return Row(values, where)


def _unwrap(table: dict[str, Any], name: str, known: Set[str]) -> list[Any] | None:
    """Return any rows inside a file's only object: `{"data": [...]}`, or a layout of pandas' `to_json`."""
    keys = [key for key, value in table.items() if key.lower() in _WRAPPERS and _all_are(dict, value)]
    if len(keys) > 1:
        raise AnabranchError(f"{name} holds several lists of rows ({', '.join(keys)}). Save each in its own file.")
    if keys:
        return table[keys[0]]
    if _all_are(str, table.get("columns")) and _all_are(list, table.get("data")):
        return [dict(zip(table["columns"], cells, strict=False)) for cells in table["data"]]
    values, texts = list(table.values()), [cells for column, cells in table.items() if fold(column) in known]
    if _all_are(dict, values) and not texts:
        return [{**inner, "index": inner.get("index", key)} for key, inner in table.items()]
    if _all_are(dict, values):
        return [{column: table[column].get(key) for column in table} for key in texts[0]]
    if _all_are(list, values) and len(set(map(len, values))) == 1 and any(_all_are(str, cells) for cells in texts):
        return [dict(zip(table, cells, strict=True)) for cells in zip(*values, strict=True)]
    return None


def _all_are(kind: type, items: Any) -> bool:
    return isinstance(items, list) and bool(items) and all(isinstance(item, kind) for item in items)


def _is_too_deep(value: Any, depth: int = 1) -> bool:
    items = value.values() if isinstance(value, dict) else value
    return depth > MAX_DEPTH or any(_is_too_deep(item, depth + 1) for item in items if isinstance(item, dict | list))


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    for key, value in pairs:
        if values[key] is not value and values[key] != value:
            raise ValueError(f"the key '{key}' appears twice, with different values")
    return values


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeated_keys)
