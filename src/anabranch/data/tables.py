"""CSV and TSV as spreadsheets save them: any usual delimiter, a title above the header, blank rows and columns."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, product
from typing import IO

from anabranch.core.progress import log
from anabranch.data.cells import fold
from anabranch.data.columns import USUAL, USUAL_NAMES
from anabranch.data.row import MAX_ROW_CHARACTERS, Row, check_size, counted, first_few
from anabranch.errors import AnabranchError

_DELIMITERS = ",\t;|"
_HEADER_LINES = 30
_LONGEST_NAME = 40
_BLANK = re.compile(rf'[\s"{_DELIMITERS}]*')
_GROUPED = re.compile(r"[-−]?[1-9]\d{0,2}(?:(?:,\d{3})+|\.\d{3})")
_DECIMAL_POINT = re.compile(r"[-−]?\d*\.\d+")
_DECIMAL_COMMA = re.compile(r"[-−]?\d+(?:[.\s]\d{3})*,\d+|[-−]?\d{1,3}(?:\.\d{3}){2,}")


def read_table(file: IO[str], name: str, columns: Sequence[str] = ()) -> Iterator[Row]:
    """Read the rows under the header. The header is found by the usual column names, and by `columns`."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = _lines(file, name)
    head: list[str] = []
    filled: list[int] = []
    for index, line in enumerate(lines):
        head.append(line)
        if not _BLANK.fullmatch(line):
            filled.append(index)
        if len(filled) == _HEADER_LINES:
            break
    if not filled:
        return
    known = USUAL_NAMES | {fold(column.partition(".")[0]) for column in columns}
    guesses = product(filled, _DELIMITERS)
    start, delimiter = max(guesses, key=lambda guess: _header_score(head[guess[0]], guess[1], known))
    if start != filled[0]:
        log.info(f"{name}: skipped {counted(filled.index(start), 'line')} above the header on line {start + 1}.")
    records = _records(chain(head[start:], lines), delimiter, name, start)
    cells, where = next(records)
    header = [cell.strip() for cell in cells]
    for column, count in Counter(header).items():
        if column and count > 1:
            raise AnabranchError(f"{where}: two columns are called '{column}'. Rename one.")
    width = max(index for index, column in enumerate(header, 1) if column)
    golds = {*USUAL["answer"], *map(fold, columns)}
    # Spreadsheets separate by semicolons where the comma is the decimal sign.
    local = [index for index, column in enumerate(header) if delimiter == ";" and fold(column) in golds]
    commas = _DecimalSign()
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


class _DecimalSign:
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
                f"{first_few(self.decimal)}. In a file separated by semicolons, that may be a decimal comma or a list. "
                "Write a number as 1234.5, and a list with a space after each comma."
            )
        doubtful = self.decimal if self.point else self.grouped
        if doubtful:
            log.warning(f"Taking the point, and not the comma, as the decimal sign: {first_few(doubtful)}")


def _lines(file: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        check_size(len(line), f"{name}, line {number}")
        yield line


def _header_score(line: str, delimiter: str, known: frozenset[str]) -> tuple[int, bool]:
    """Score a line as the header: first by the known names in it, and then by having several short cells."""
    names = {fold(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))} - {""}
    return len(names & known), len(names) > 1 and all(len(name) <= _LONGEST_NAME for name in names)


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
