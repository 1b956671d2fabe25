"""Grade a file of responses."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, get_args

from anabranch.core.markup import for_grading
from anabranch.core.progress import log
from anabranch.data.cells import MISSING, Cells, fold, is_blank, is_nested
from anabranch.data.columns import PROMPTS, RESPONSES, RowRoles
from anabranch.data.row import Row
from anabranch.data.sources import read_rows
from anabranch.errors import AnabranchError
from anabranch.grading import Grade, Grader, Verdict, gold_fault
from anabranch.grading.grader import TIMEOUT
from anabranch.storage import outputs
from anabranch.storage.files import write_lines

# Enough that the workers stay busy behind a slow answer, and few enough that a file of any size streams.
_ROWS_AHEAD = 1024


def grade_file(
    source: str | Path, out: str | Path, *, workers: int | None = None, timeout: float = TIMEOUT
) -> dict[Verdict, int]:
    """Write each row to `out` as JSON Lines, in order, with `extracted` and `verdict`, and count the verdicts."""
    outputs.check_output(Path(out), outputs.GRADED, source)
    counts: dict[Verdict, int] = dict.fromkeys(get_args(Verdict), 0)
    renamed: dict[str, str] = {}

    def graded(grader: Grader) -> Iterator[dict[str, Any]]:
        for row, future in _in_order(read_rows(source), grader):
            values = _keeping_own_columns(row.values, renamed)
            verdict, extracted = future.result()
            counts[verdict] += 1
            yield values | {"extracted": extracted, "verdict": verdict}
        if not any(counts.values()):
            raise AnabranchError(f"{source} has no rows to grade.")

    with Grader(workers, timeout) as grader:
        write_lines(Path(out), graded(grader))
    for column, new_name in renamed.items():
        log.warning(f"{source} has its own '{column}' column, which {out} keeps as '{new_name}'.")
    return counts


def as_written(response: str, cells: Cells) -> str:
    """Return a row's response as the grader reads it, using the prefill and tag names that a trace records."""
    prefill = cells.get("prefill")[1]
    names = cells.get("tag_names")[1]
    return for_grading(response, prefill if isinstance(prefill, str) else "", names if isinstance(names, dict) else {})


def _keeping_own_columns(values: dict[str, Any], renamed: dict[str, str]) -> dict[str, Any]:
    """Rename the user's columns that grading would overwrite, and record their new names in `renamed`."""
    is_graded_row = list(values)[-2:] == ["extracted", "verdict"] and values["verdict"] in get_args(Verdict)
    if is_graded_row or "prompt_ids" in values:
        return values
    kept = {}
    for column, value in values.items():
        name = column
        if fold(column) in ("extracted", "verdict"):
            while name in values:
                name = f"original_{name}"
            renamed[column] = name
        kept[name] = value
    return kept


def _in_order(rows: Iterable[Row], grader: Grader) -> Iterator[tuple[Row, Future[Grade]]]:
    waiting: deque[tuple[Row, Future[Grade]]] = deque()
    for row in rows:
        roles = RowRoles(Cells(row), named={})
        waiting.append((row, grader.submit(_response(roles), _gold(roles))))
        while waiting and (waiting[0][1].done() or len(waiting) > _ROWS_AHEAD):
            yield waiting.popleft()
    yield from waiting


def _response(roles: RowRoles) -> str:
    """Unlike the loader, this never takes a reference solution for the response."""
    cells = roles.cells
    response = roles.response(None, (*RESPONSES, "output", *PROMPTS))
    if response is None:
        column, value = cells.get(roles.taken.get("response", "output"))
        if value is MISSING:
            raise AnabranchError(
                f"{cells.where}: there is no 'response' or 'text' column. The columns are: {cells.names}"
            )
        if is_nested(value):
            raise AnabranchError(f"{cells.where}: '{column}' is not text. Give each response a row of its own.")
    return as_written(response or "", cells)


def _gold(roles: RowRoles) -> str:
    cells = roles.cells
    gold = roles.answer()
    if "answer" not in roles.taken:
        raise AnabranchError(f"{cells.where}: there is no 'gold' or 'answer' column. The columns are: {cells.names}")
    column, value = cells.get(roles.taken["answer"])
    fault = gold_fault(gold or "")
    if gold is None and not is_blank(value):
        fault = "it is not a single value" if is_nested(value) else "it names no single answer or option"
    if gold is None or fault:
        raise AnabranchError(f"{cells.where}: the gold {value!r:.60} in '{column}' is unreadable: {fault}.")
    return gold
