"""JSON Lines and JSON, which `json` decodes one row at a time. People give either suffix to either layout.

`ijson` would stream a list too, but it refuses the NaN that Python writes for a missing value, and it counts no lines.
"""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import IO, Any

from anabranch.data.cells import fold
from anabranch.data.columns import RESPONSES, USUAL, known_names
from anabranch.data.row import MAX_DEPTH, Row, check_size
from anabranch.errors import AnabranchError

_CHUNK = 1 << 20
# Files that were joined have byte-order marks between rows, and some Windows programs end a file with Ctrl-Z.
_BETWEEN_ROWS = re.compile(r"[\s,\[\]\ufeff\x1a]*")
_WRAPPERS = {"data", "rows", "records", "items", "examples", "problems", "questions", "train", "test"}
_TOO_DEEP = f"values may be nested {MAX_DEPTH} deep at most"


def read_json(file: IO[str], name: str, columns: Sequence[str] = ()) -> Iterator[Row]:
    """Read objects that follow one another, a list of them, or one object that holds a whole table."""
    rows = _objects(file, name)
    first = list(islice(rows, 2))
    if len(first) == 1:
        first = _unwrap(first[0], name, columns)
    return chain(first, rows)


def _objects(file: IO[str], name: str) -> Iterator[Row]:
    text, end, line = "", 0, 1
    count = open_lists = 0
    while True:
        gap = _BETWEEN_ROWS.match(text, end)[0]  # type: ignore[index]
        start = end + len(gap)
        line_of_row = line + gap.count("\n")
        where = f"{name}, line {line_of_row}"
        try:
            values, next_end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # No token spans lines, so an error on the last line that was read may only mean that the row goes on.
            if text.find("\n", error.pos) < 0:
                check_size(len(text) - end, where)
                if more := file.read(max(_CHUNK, len(text) - end)):
                    text, end = text[end:] + more, 0
                    continue
            if start == len(text):
                break
            raise _invalid(error, start, line_of_row, where) from None
        except RecursionError:
            raise AnabranchError(f"{where}: {_TOO_DEEP}.") from None
        except ValueError as error:
            raise AnabranchError(f"{where}: {error}.") from None
        if open_lists and not gap.strip():
            raise AnabranchError(f"{where}: a comma or ] must follow row {count}.")
        if not isinstance(values, dict):
            raise _not_an_object(text, start, where)
        check_size(next_end - start, where)
        if _is_too_deep(values):
            raise AnabranchError(f"{where}: {_TOO_DEEP}.")
        count += 1
        open_lists += gap.count("[") - gap.count("]")
        # A whole list is often on one line.
        yield Row(values, f"{where} (row {count})" if open_lists else where)
        line += text.count("\n", end, next_end)
        end = next_end
    if open_lists + gap.count("[") != gap.count("]"):
        raise AnabranchError(f"{where}: the list is never closed. Is the file cut short?")


def _unwrap(row: Row, name: str, columns: Sequence[str]) -> list[Row]:
    """Return the rows inside a file's only object, as in `{"data": [...]}`, or else that object."""
    keys = [key for key, value in row.values.items() if key.lower() in _WRAPPERS and _all_are(dict, value)]
    if len(keys) > 1:
        raise AnabranchError(f"{name} holds several lists of rows ({', '.join(keys)}). Save each in its own file.")
    rows = row.values[keys[0]] if keys else _table_rows(row.values, known_names(columns))
    return [Row(values, f"{name}, row {number}") for number, values in enumerate(rows, 1)] or [row]


def _table_rows(table: dict[str, Any], known: frozenset[str]) -> list[dict[str, Any]]:
    """Return the rows of a table in a layout of pandas' `to_json`, or with a list for each column."""
    values = list(table.values())
    if _all_are(str, table.get("columns")) and _all_are(list, table.get("data")):
        return [dict(zip(table["columns"], cells, strict=False)) for cells in table["data"]]
    if _all_are(dict, values):
        by_column = all(map(str.isdigit, values[0])) or not known.isdisjoint(map(fold, table))
        if not by_column:
            return [{**inner, "index": inner.get("index", key)} for key, inner in table.items()]
        if all(inner.keys() == values[0].keys() for inner in values):
            return [{column: table[column][key] for column in table} for key in values[0]]
    texts = [cells for column, cells in table.items() if fold(column) in (*USUAL["problem"], *RESPONSES)]
    if _all_are(list, values) and len(set(map(len, values))) == 1 and any(_all_are(str, cells) for cells in texts):
        return [dict(zip(table, cells, strict=True)) for cells in zip(*values, strict=True)]
    return []


def _all_are(kind: type, items: Any) -> bool:
    return isinstance(items, list) and bool(items) and all(isinstance(item, kind) for item in items)


def _is_too_deep(value: Any, depth: int = 1) -> bool:
    items = value.values() if isinstance(value, dict) else value
    return depth > MAX_DEPTH or any(_is_too_deep(item, depth + 1) for item in items if isinstance(item, dict | list))


def _invalid(error: json.JSONDecodeError, start: int, line: int, where: str) -> AnabranchError:
    if error.pos == start:
        return _not_an_object(error.doc, start, where)
    line += error.doc.count("\n", start, error.pos)
    cause = f"{error.msg.removesuffix(' at')} at line {line}, column {error.colno}"
    hint = " In JSON, LaTeX's backslashes are doubled." if "escape" in error.msg else ""
    return AnabranchError(f"{where}: not valid JSON: {cause}.{hint}")


def _not_an_object(text: str, start: int, where: str) -> AnabranchError:
    found = text[start : start + 40].partition("\n")[0]
    return AnabranchError(
        f'{where}: expected a JSON object such as {{"problem": ..., "answer": ...}}, not {found!r}. '
        "(A table needs the suffix .csv or .tsv.)"
    )


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    for key, value in pairs:
        if values[key] is not value and values[key] != value:
            raise ValueError(f"the key '{key}' appears twice, with different values")
    return values


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeated_keys)
