"""JSON Lines and JSON. One scanner reads both, since people give either suffix to either layout."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from anabranch.data.row import MAX_DEPTH, MAX_ROW_CHARACTERS, Row
from anabranch.errors import AnabranchError

_CHUNK = 1 << 20
_CONTENT = re.compile(r"[^\s\ufeff\x1a]")
_WRAPPERS = {"data", "rows", "records", "items", "examples", "problems", "questions", "train", "test"}


def read_json(file: IO[str], name: str) -> Iterator[Row]:
    """Read objects that follow one another, a list of them, or one object around such a list."""
    scanner = _Scanner(file, name)
    while scanner.peek():
        if scanner.peek() == "[":
            yield from scanner.listed()
            continue
        row = scanner.row()
        lists = [key for key, value in row.values.items() if key.lower() in _WRAPPERS and _is_rows(value)]
        alone = scanner.rows == 1 and not scanner.peek()
        if not (lists and alone):
            yield row
        elif len(lists) > 1:
            raise AnabranchError(f"{name} holds several lists of rows ({', '.join(lists)}). Save each in its own file.")
        else:
            yield from (Row(values, f"{name}, row {number}") for number, values in enumerate(row.values[lists[0]], 1))


def _is_rows(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        for key, value in pairs:
            if values[key] != value:
                raise ValueError(f"the key '{key}' appears twice, with different values")
    return values


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        inner = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
    return bool(level)


class _Scanner:
    """Parses one value at a time from a window of the file."""

    def __init__(self, file: IO[str], name: str) -> None:
        self.file = file
        self.name = name
        self.decoder = json.JSONDecoder(object_pairs_hook=_object)
        self.window = ""
        self.at = 0
        self.line = 1
        self.rows = 0

    def peek(self) -> str:
        """Skip white space, and return the next character, or nothing at the end."""
        while not (match := _CONTENT.search(self.window, self.at)):
            self._move(len(self.window))
            if not self._read_more():
                return ""
        self._move(match.start())
        return match[0]

    def listed(self) -> Iterator[Row]:
        self._move(self.at + 1)
        while self.peek() not in ("]", ""):
            values, where = self.row()
            # A whole list is often on one line.
            yield Row(values, f"{where} (row {self.rows})")
            if self.peek() == ",":
                self._move(self.at + 1)
            elif self.peek() not in ("]", ""):
                raise AnabranchError(f"{self.name}, line {self.line}: a comma or ] must follow row {self.rows}.")
        if not self.peek():
            raise AnabranchError(f"{self.name}, line {self.line}: the list is never closed. Is the file cut short?")
        self._move(self.at + 1)

    def row(self) -> Row:
        where = f"{self.name}, line {self.line}"
        if self.peek() != "{":
            found = self.window[self.at : self.at + 40].partition("\n")[0]
            raise AnabranchError(
                f'{where}: expected a JSON object such as {{"problem": ..., "answer": ...}}, not {found!r}. '
                "(A table needs the suffix .csv or .tsv.)"
            )
        try:
            values, end = self._decode()
        except json.JSONDecodeError as error:
            line = self.line + self.window.count("\n", self.at, error.pos)
            hint = " In JSON, LaTeX's backslashes are doubled." if "escape" in error.msg else ""
            cause = f"{error.msg.removesuffix(' at')} at line {line}, column {error.colno}"
            raise AnabranchError(f"{where}: not valid JSON: {cause}.{hint}") from None
        except ValueError as error:
            raise AnabranchError(f"{where}: {error}.") from None
        self._move(end)
        self.rows += 1
        return Row(values, where)

    def _decode(self) -> tuple[dict[str, Any], int]:
        too_long = ValueError(f"a row may hold {MAX_ROW_CHARACTERS:,} characters at most")
        too_deep = ValueError(f"values may be nested {MAX_DEPTH} deep at most")
        while True:
            try:
                values, end = self.decoder.raw_decode(self.window, self.at)
                break
            except RecursionError:
                raise too_deep from None
            except json.JSONDecodeError as error:
                # No token spans lines, so a fault before a line's end is not the window's doing.
                if self.window.find("\n", error.pos) >= 0:
                    raise
                if len(self.window) - self.at > MAX_ROW_CHARACTERS:
                    raise too_long from None
                if not self._read_more():
                    raise
        if end - self.at > MAX_ROW_CHARACTERS:
            raise too_long
        brackets = self.window.count("{", self.at, end) + self.window.count("[", self.at, end)
        if brackets > MAX_DEPTH and _too_deep(values):
            raise too_deep
        return values, end

    def _move(self, to: int) -> None:
        self.line += self.window.count("\n", self.at, to)
        self.at = to

    def _read_more(self) -> bool:
        more = self.file.read(max(_CHUNK, len(self.window) - self.at))
        if more:
            self.window, self.at = self.window[self.at :] + more, 0
        return bool(more)
