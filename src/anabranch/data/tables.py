"""CSV and TSV as spreadsheets save them: any usual delimiter, a title above the header, blank rows and columns."""

import csv
from collections.abc import Iterable, Iterator, Set
from itertools import chain, islice
from typing import IO

from anabranch.core.progress import log
from anabranch.data.cells import fold
from anabranch.data.row import MAX_CELL_CHARACTERS, Row
from anabranch.errors import AnabranchError

_DELIMITERS = ",\t;|"
_HEADER_LINES = 200


def read_table(file: IO[str], name: str, known: Set[str]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    head = list(islice(file, _HEADER_LINES))
    start, delimiter = _find_header(head, name, known)
    if start > 1:
        log.info(f"{name}: the header is on line {start}, and the lines above it are skipped.")
    records = _records(chain(head[start - 1 :], file), delimiter, name, start, strict=True)
    header = [cell.strip() for cell in next(records, (0, []))[1]]
    while header and not header[-1]:
        header.pop()
    if repeated := next((column for column in header if column and header.count(column) > 1), None):
        raise AnabranchError(f"{name}, line {start}: two columns are called '{repeated}'. Rename one.")
    for line, cells in records:
        if any(cell.strip() for cell in cells[len(header) :]):
            raise AnabranchError(
                f"{name}, line {line}: {len(cells)} cells under a header of {len(header)}. "
                f"Put quotes around a cell that holds {delimiter!r}."
            )
        if [cell.strip() for cell in cells[: len(header)]] != header:  # Files that were joined repeat it.
            values = zip(header, chain(cells, [""] * len(header)), strict=False)
            yield Row({column: cell for column, cell in values if column}, f"{name}, line {line}", delimiter)


def _find_header(head: list[str], name: str, known: Set[str]) -> tuple[int, str]:
    """Return the first line that names a known column, and its delimiter. A title may be such a name, but alone."""
    headers = [
        (sum(map(bool, cells)) < 2, line, _DELIMITERS.index(delimiter))
        for delimiter in _DELIMITERS
        for line, cells in _records(head, delimiter, name, 1, strict=False)
        if any(fold(cell[:100]) in known for cell in cells)
    ]
    if not headers:
        return 1, max(_DELIMITERS, key="".join(head[:1]).count)
    _, line, index = min(headers)
    return line, _DELIMITERS[index]


def _records(
    lines: Iterable[str], delimiter: str, name: str, first: int, *, strict: bool
) -> Iterator[tuple[int, list[str]]]:
    """Yield each record that is not blank, with the line that it starts on."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = first
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        raise AnabranchError(
            f"{name}, line {line}: {error}. A cell that opens with a quote must end with one, and double any inside it."
        ) from None
