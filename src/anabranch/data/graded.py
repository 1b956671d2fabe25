"""Grade a file of responses."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast, get_args

from anabranch.core.problem import Problem
from anabranch.core.progress import log
from anabranch.core.trace import Trace
from anabranch.data.cells import MISSING, Cells, fold, is_blank, is_nested, scalar
from anabranch.data.columns import PROMPTS, RESPONSES, RowRoles
from anabranch.data.reader import TOTAL
from anabranch.data.row import Row
from anabranch.data.sources import read_rows
from anabranch.errors import AnabranchError
from anabranch.functions.calling import Function
from anabranch.grading import Grader, Verdict, gold_fault
from anabranch.grading.extraction import extract
from anabranch.grading.grader import TIMEOUT
from anabranch.grading.verdicts import TraceGrader
from anabranch.storage import outputs

_LETTER = re.compile(r"(?:\\\w+|[\W_])*+[A-Z](?:[.):}*$]|\Z)")


def grade_file(
    source: str | Path,
    out: str | Path,
    *,
    grader: Function = "math",
    workers: int | None = None,
    timeout: float = TIMEOUT,
) -> dict[Verdict, int]:
    """Write each row to `out` as JSON Lines, in order, with `extracted` and `verdict`, and count the verdicts.

    `workers` and `timeout` are those of the maths grader.
    """
    outputs.check_output(Path(out), outputs.GRADED, source)
    counts: dict[Verdict, int] = dict.fromkeys(get_args(Verdict), 0)
    renamed: dict[str, str] = {}

    def graded(rules: TraceGrader) -> Iterator[dict[str, Any]]:
        numbered = enumerate(read_rows(source))
        for (_, row), trace in rules.grade_stream(numbered, lambda pair: _to_grade(*pair, rules)):
            counts[cast(Verdict, trace.verdict)] += 1
            yield _keeping_own_columns(row.values, renamed) | {"extracted": trace.extracted, "verdict": trace.verdict}
        if not any(counts.values()):
            raise AnabranchError(f"{source} has no rows to grade.")

    with TraceGrader(grader, maths=Grader(workers, timeout)) as rules:
        outputs.GRADED.write(Path(out), graded(rules))
    for column, new_name in renamed.items():
        log.warning(f"{source} has its own '{column}' column, which {out} keeps as '{new_name}'.")
    return counts


def trace_of(row: Row, response: str, problem: Problem, *, whole: bool) -> Trace:
    """A row's response as a trace. Unless it is asked for `whole`, a stored trace gives only what a grader reads."""
    if whole and _is_stored_trace(row):
        return replace(Trace.from_row(row.values), text=response, answer=problem.answer, reward=None)
    cells = Cells(row)
    prefill, names = cells.get("prefill")[1], cells.get("tag_names")[1]
    return replace(
        Trace.of_text(response, problem),
        prefill=prefill if isinstance(prefill, str) else "",
        tag_names=names if isinstance(names, dict) else {},
        finish="length" if row.values.get("finish") == "length" else "stop",
    )


def problem_columns(row: Row, columns: Mapping[str, Any]) -> Mapping[str, Any]:
    """The other columns that a row's problem came with. A stored trace keeps them apart from its own."""
    return (row.values.get("extra") or {}) if _is_stored_trace(row) else columns


def _is_stored_trace(row: Row) -> bool:
    return {"version", "prompt_ids", "ids", "grammar"} <= row.values.keys()


def _keeping_own_columns(values: dict[str, Any], renamed: dict[str, str]) -> dict[str, Any]:
    """Rename the user's columns that grading would overwrite, and record their new names in `renamed`."""
    if values.get(outputs.KIND) == outputs.GRADED.name or "prompt_ids" in values:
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


def _to_grade(number: int, row: Row, grader: TraceGrader) -> tuple[Trace, Problem]:
    roles = RowRoles(Cells(row), named={})
    response = _response(roles)
    if re.fullmatch(rf"\s*{TOTAL}:?\s*", response):
        log.warning(f"{row.where} looks like a row of totals, and is graded as a response.")
    if grader.needs_gold:
        problem = Problem(str(number), "", _gold(roles, response, grader))
    else:
        gold = roles.answer()
        has_problem = RowRoles(roles.cells, named={}).first("problem") is not MISSING
        problem = Problem(scalar(roles.first("id")) or str(number), roles.prompt()[0] if has_problem else "", gold)
        problem = replace(problem, extra=problem_columns(row, row.values))
    return trace_of(row, response, problem, whole=not grader.needs_gold), problem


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
    return response or ""


def _gold(roles: RowRoles, response: str, grader: TraceGrader) -> str:
    cells = roles.cells
    gold = roles.answer()
    if "answer" not in roles.taken:
        raise AnabranchError(f"{cells.where}: there is no 'gold' or 'answer' column. The columns are: {cells.names}")
    column, value = cells.get(roles.taken["answer"])
    fault = gold_fault(gold or "") if grader.is_maths or gold is None else None
    if gold is None and not is_blank(value):
        fault = "it is not a single value" if is_nested(value) else "it names no single answer or option"
    if gold is None or fault:
        raise AnabranchError(f"{cells.where}: the gold {value!r:.60} in '{column}' is unreadable: {fault}.")
    # A response that was written elsewhere may never have seen the options' letters, and then gives the text.
    is_options_text = any((option.letter, option.text) == (gold, value) for option in roles.options)
    return value if is_options_text and not _LETTER.match(extract(response) or "") else gold
