"""CSV and TSV as spreadsheets save them: any usual delimiter, a title above the header, blank rows and columns."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import IO

from anabranch.data.cells import fold
from anabranch.data.columns import USUAL, USUAL_NAMES
from anabranch.data.row import MAX_ROW_CHARACTERS, Row, counted, some
from anabranch.errors import AnabranchError
from anabranch.progress import log

_DELIMITERS = ",\t;|"
_HEADER_LINES = 30
_GROUPED = re.compile(r"[-−]?[1-9]\d{0,2}(?:(?:,\d{3})+|\.\d{3})")
_DECIMAL_POINT = re.compile(r"[-−]?\d*\.\d+")
_DECIMAL_COMMA = re.compile(r"[-−]?\d+(?:[.\s]\d{3})*,\d+|[-−]?\d{1,3}(?:\.\d{3}){2,}")


def read_table(file: IO[str], name: str, columns: Sequence[str] = ()) -> Iterator[Row]:
    """Read the rows under the header. `columns` are names to know it by, besides the usual ones."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = _lines(file, name)
    head = list(islice(lines, _HEADER_LINES))
    if not any(line.strip() for line in head):
        return
    start, delimiter = _find_header(head, USUAL_NAMES | {fold(column.partition(".")[0]) for column in columns})
    if above := sum(bool(line.strip(f"{_DELIMITERS} \n")) for line in head[:start]):
        log.info(f"{name}: skipped {counted(above, 'line')} above the header on line {start + 1}.")
    records = _records(chain(head[start:], lines), delimiter, name, start)
    cells, where = next(records)
    header = [cell.strip() for cell in cells]
    if repeated := [column for column, count in Counter(header).items() if column and count > 1]:
        raise AnabranchError(f"{where}: two columns are called '{repeated[0]}'. Rename one.")
    width = max(index for index, column in enumerate(header, 1) if column)
    golds = {*USUAL["answer"], *map(fold, columns)}
    # Spreadsheets separate by semicolons where the comma is the decimal sign.
    local = [index for index, column in enumerate(header) if delimiter == ";" and fold(column) in golds]
    commas = _Commas()
    for cells, where in records:
        if any(cell.strip() for cell in cells[width:]):
            raise AnabranchError(
                f"{where}: {len(cells)} cells under a header of {width}. "
                f"Put quotes around a cell that holds {delimiter!r}."
            )
        if [cell.strip() for cell in cells] == header:
            log.info(f"{where}: skipped a repeat of the header.")
            continue
        cells += [""] * (width - len(cells))
        for index in local:
            commas.note(cells[index].strip(), where)
        yield Row({column: cell for column, cell in zip(header, cells, strict=False) if column}, where)
    commas.settle()


class _Commas:
    """Watches for golds whose meaning depends on the decimal sign, until one shows that the sign is a point."""

    def __init__(self) -> None:
        self.point = False
        self.grouped: list[str] = []
        self.decimal: list[str] = []

    def note(self, gold: str, where: str) -> None:
        if _GROUPED.fullmatch(gold):
            self.grouped.append(f"{where} has {gold}")
        elif _DECIMAL_COMMA.fullmatch(gold):
            self.decimal.append(f"{where} has {gold}")
        elif _DECIMAL_POINT.fullmatch(gold):
            self.point = True

    def settle(self) -> None:
        if self.decimal and not self.point:
            raise AnabranchError(
                f"{some(self.decimal)}. In a file separated by semicolons, that may be a decimal comma or a list. "
                "Write a number as 1234.5, and a list with a space after each comma."
            )
        if doubtful := self.decimal or ([] if self.point else self.grouped):
            log.warning(f"Taking the point, and not the comma, as the decimal sign: {some(doubtful)}")


def _lines(file: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise AnabranchError(f"{name}, line {number}: a row may hold {MAX_ROW_CHARACTERS:,} characters at most.")
        yield line


def _find_header(head: Sequence[str], known: frozenset[str]) -> tuple[int, str]:
    """The header's line and delimiter: where most known names are, or else the first of the widest lines."""

    def merit(candidate: tuple[int, str]) -> tuple[int, int]:
        number, delimiter = candidate
        cells = next(csv.reader([head[number]], delimiter=delimiter, skipinitialspace=True), [])
        names = {fold(cell) for cell in cells} - {""}
        # Prose has commas too, but a header's cells are short.
        plausible = bool(names) and all(len(name) <= 64 and name.count("_") < 4 for name in names)
        return len(names & known), (-number if plausible and len(names) > 1 else -len(head) - number)

    filled = [number for number, line in enumerate(head) if line.strip(f'{_DELIMITERS} "\t\n')] or [0]
    return max(((number, delimiter) for number in filled for delimiter in _DELIMITERS), key=merit)


def _records(lines: Iterator[str], delimiter: str, name: str, skipped: int) -> Iterator[tuple[list[str], str]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        where = f"{name}, line {skipped + reader.line_num + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise AnabranchError(
                f"{where}: {error}. A cell that opens with a quote must end with one, and double any inside it."
            ) from None
        if any(cell.strip() for cell in cells):
            yield cells, where
