"""CSV and TSV as spreadsheets save them: any usual delimiter, a title above the header, blank rows and columns."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, product
from typing import IO

from anabranch.core.progress import log
from anabranch.core.wording import counted
from anabranch.data.cells import fold
from anabranch.data.columns import known_names
from anabranch.data.decimal_commas import watch_golds
from anabranch.data.row import MAX_ROW_CHARACTERS, ReadOptions, Row, check_size
from anabranch.errors import AnabranchError

_DELIMITERS = ",\t;|"
_HEADER_LINES = 30
_LONGEST_NAME = 40
_BLANK = re.compile(rf'[\s"{_DELIMITERS}]*')
_QUOTED_CELL = re.compile(rf'(?<![^\n{_DELIMITERS}]) *+"(?:[^"]++|"")*+(?:"|\Z)')


def read_table(file: IO[str], name: str, options: ReadOptions) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), "")
    head: list[str] = []
    size = filled = 0
    for line in lines:
        head.append(line)
        size += len(line)
        filled += not _BLANK.fullmatch(line)
        if filled == _HEADER_LINES or size > MAX_ROW_CHARACTERS:
            break
    if filled:
        start, delimiter = _find_header(head, name, options.columns)
        records = _records(chain(head[start:], lines), delimiter, name, start)
        yield from watch_golds(_rows(records, delimiter), options, delimiter)


def _find_header(head: list[str], name: str, columns: Sequence[str]) -> tuple[int, str]:
    """Return the index of the line that is most like a header, and the delimiter that makes it so."""
    known = known_names(columns)
    lines = _QUOTED_CELL.sub(_hide_table, "".join(head)).split("\n")
    filled = [index for index, line in enumerate(head) if not _BLANK.fullmatch(line)]
    scores = {guess: _header_score(lines[guess[0]], guess[1], known) for guess in product(filled, _DELIMITERS)}
    # The first line with two known names settles the delimiter, whatever the cells below it hold.
    delimiter = max(scores, key=lambda guess: min(scores[guess], (2, False)))[1]
    start = max(filled, key=lambda index: scores[index, delimiter])
    if start != filled[0]:
        log.info(f"{name}: skipped {counted(filled.index(start), 'line')} above the header on line {start + 1}.")
    return start, delimiter


def _hide_table(cell: re.Match[str]) -> str:
    """Blank a quoted cell that has delimiters or line ends inside, since it might pass for a header."""
    is_plain = not any(character in cell[0] for character in f"\n{_DELIMITERS}")
    return cell[0] if is_plain else "\n" * cell[0].count("\n")


def _header_score(line: str, delimiter: str, known: frozenset[str]) -> tuple[int, bool]:
    """Score a line as the header: first by the known names in it, and then by having several short cells."""
    names = {fold(cell.strip(' "')) for cell in line[:100_000].split(delimiter)} - {""}
    return len(names & known), len(names) > 1 and all(len(name) <= _LONGEST_NAME for name in names)


def _rows(records: Iterator[tuple[list[str], str]], delimiter: str) -> Iterator[Row]:
    cells, where = next(records, ([], ""))
    header = [cell.strip() for cell in cells]
    for column, count in Counter(header).items():
        if column and count > 1:
            raise AnabranchError(f"{where}: two columns are called '{column}'. Rename one.")
    width = max((index for index, column in enumerate(header, 1) if column), default=0)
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
        yield Row({column: cell for column, cell in zip(header, cells, strict=False) if column}, where)


def _records(lines: Iterator[str], delimiter: str, name: str, skipped: int) -> Iterator[tuple[list[str], str]]:
    size = 0

    def counted_lines() -> Iterator[str]:
        """The limit is on a whole record, which may have many lines."""
        nonlocal size
        for line in lines:
            size += len(line)
            check_size(size, where)
            yield line

    reader = csv.reader(counted_lines(), delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        where = f"{name}, line {skipped + reader.line_num + 1}"
        size = 0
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
