"""Grade a file of responses."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, get_args

from anabranch.core.markup import for_grading
from anabranch.data.cells import MISSING, Cells, is_nested, scalar
from anabranch.data.row import Row
from anabranch.data.sources import read_rows
from anabranch.errors import AnabranchError
from anabranch.grading import Grade, Grader, Verdict, extract, gold_fault
from anabranch.grading.grader import TIMEOUT
from anabranch.storage.files import write_lines

# Enough that the workers stay busy behind a slow answer, and few enough that a file of any size streams.
_ROWS_AHEAD = 1024


def grade_file(
    source: str | Path, out: str | Path, *, workers: int | None = None, timeout: float = TIMEOUT
) -> dict[Verdict, int]:
    """Write each row to `out` as JSON Lines, in order, with `extracted` and `verdict`, and count the verdicts."""
    counts: dict[Verdict, int] = dict.fromkeys(get_args(Verdict), 0)

    def graded(grader: Grader) -> Iterator[dict[str, Any]]:
        for row, (verdict, extracted) in _in_order(read_rows(str(source)), grader):
            counts[verdict] += 1
            yield row.values | {"extracted": extracted, "verdict": verdict}
        if not any(counts.values()):
            raise AnabranchError(f"{source} has no rows to grade.")

    with Grader(workers, timeout) as grader:
        write_lines(Path(out), graded(grader))
    return counts


def _in_order(rows: Iterable[Row], grader: Grader) -> Iterator[tuple[Row, Grade]]:
    waiting: deque[tuple[Row, Future[Grade]]] = deque()
    for row in rows:
        cells = Cells(row)
        waiting.append((row, grader.submit(_response(cells), _gold(cells))))
        while waiting and (waiting[0][1].done() or len(waiting) > _ROWS_AHEAD):
            first, grade = waiting.popleft()
            yield first, grade.result()
    for row, grade in waiting:
        yield row, grade.result()


def _response(cells: Cells) -> str:
    column, value = _column(cells, "response", "text")
    if is_nested(value):
        raise AnabranchError(f"{cells.where}: '{column}' is not text. Give each response a row of its own.")
    return as_written(value if isinstance(value, str) else scalar(value) or "", cells)


def as_written(response: str, cells: Cells) -> str:
    """A row's response, with what a trace records about how to read it."""
    (_, prefill), (_, names) = cells.get("prefill"), cells.get("tag_names")
    return for_grading(response, prefill if isinstance(prefill, str) else "", names if isinstance(names, dict) else {})


def _gold(cells: Cells) -> str:
    column, value = _column(cells, "gold", "answer")
    gold = scalar(value) or ""
    if "####" in gold:
        gold = gold.rpartition("####")[2].strip()
    elif "\\boxed" in gold:
        gold = extract(gold) or gold
    if fault := "it is not a single value" if is_nested(value) and not gold else gold_fault(gold):
        raise AnabranchError(f"{cells.where}: the gold {value!r:.60} in '{column}' is unreadable: {fault}.")
    return gold


def _column(cells: Cells, name: str, other: str) -> tuple[str, Any]:
    for column, value in map(cells.get, (name, other)):
        if value is not MISSING:
            return column, value
    found = ", ".join(map(str, cells.values))
    raise AnabranchError(f"{cells.where}: there is no '{name}' or '{other}' column. The columns are: {found:.300}")
