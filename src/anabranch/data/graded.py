"""Grade a file of responses."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, cast, get_args

from anabranch.core.problem import Problem
from anabranch.core.progress import log
from anabranch.core.trace import Trace
from anabranch.data.cells import fold, is_blank, is_nested
from anabranch.data.entry import Entry
from anabranch.data.reader import TOTAL, Reader
from anabranch.data.settings import Data
from anabranch.errors import AnabranchError
from anabranch.functions.calling import Function
from anabranch.grading import Grader, Verdict, gold_fault
from anabranch.grading.extraction import extract
from anabranch.grading.grader import TIMEOUT
from anabranch.grading.verdicts import TraceGrader
from anabranch.storage import outputs

_LETTER = re.compile(r"(?:\\\w+|[\W_])*+[A-Z](?:[.):}*$]|\Z)")
_TOTAL = re.compile(rf"\s*{TOTAL}:?\s*")


def grade_file(
    source: str | Path,
    out: str | Path,
    *,
    grader: Function = "math",
    workers: int | None = None,
    timeout: float = TIMEOUT,
    answer_column: str | None = None,
    response_column: str | None = None,
    options_column: str | None = None,
) -> dict[Verdict, int]:
    """Write each row to `out` as JSON Lines, in order, with `extracted` and `verdict`, and count the verdicts.

    `workers` and `timeout` are those of the maths grader. Columns are named as in `Data`.
    """
    named = {"answer_column": answer_column, "response_column": response_column, "options_column": options_column}
    reader = Reader(Data.parse({"source": source, **named}))
    outputs.check_output(Path(out), outputs.GRADED, source)
    counts: dict[Verdict, int] = dict.fromkeys(get_args(Verdict), 0)
    renamed: dict[str, str] = {}

    def graded(rules: TraceGrader) -> Iterator[dict[str, Any]]:
        for entry, trace in rules.grade_stream(reader.every_row(grading=True), lambda entry: _to_grade(entry, rules)):
            counts[cast(Verdict, trace.verdict)] += 1
            yield _keeping_own_columns(entry, renamed) | {"extracted": trace.extracted, "verdict": trace.verdict}
        reader.finish()

    with TraceGrader(grader, maths=Grader(workers, timeout)) as rules:
        outputs.GRADED.write(Path(out), graded(rules))
    for column, new_name in renamed.items():
        log.warning(f"{source} has its own '{column}' column, which {out} keeps as '{new_name}'.")
    return counts


def _keeping_own_columns(entry: Entry, renamed: dict[str, str]) -> dict[str, Any]:
    """Rename the user's columns that grading would overwrite, and record their new names in `renamed`."""
    values = entry.row.values
    if entry.trace or values.get(outputs.KIND) == outputs.GRADED.name:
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


def _to_grade(entry: Entry, grader: TraceGrader) -> tuple[Trace, Problem]:
    where, response = entry.row.where, entry.record.cells.get("response")
    if is_nested(response) and entry.problem.response is None:
        column = entry.record.columns["response"]
        raise AnabranchError(f"{where}: '{column}' is not text, nor a chat that ends with a reply to grade.")
    _require(entry, "response")
    if entry.row.delimiter and any(map(_TOTAL.fullmatch, entry.row.values.values())):
        log.warning(f"{where} looks like a row of totals, and is graded as a response.")
    trace, problem = entry.to_grade(_gold(entry, grader) if grader.needs_gold else entry.problem.answer)
    return trace, problem if entry.trace else replace(problem, extra={**entry.row.values, **problem.extra})


def _require(entry: Entry, role: str) -> None:
    if not (entry.trace or role in entry.record.columns):
        raise AnabranchError(
            f"{entry.row.where} lacks the {role}'s column. It has: {', '.join(entry.row.values)[:300]}. "
            f"Name the right one with --{role}-column."
        )


def _gold(entry: Entry, grader: TraceGrader) -> str:
    _require(entry, "answer")
    record, gold = entry.record, entry.problem.answer
    column, value = record.columns.get("answer", "answer"), record.cells.get("answer", gold)
    fault = gold_fault(gold or "") if grader.is_maths or gold is None else None
    if gold is None and not is_blank(value):
        fault = "it is not a single value" if is_nested(value) else "it names no single answer or option"
    if gold is None or fault:
        raise AnabranchError(f"{entry.row.where}: the gold {value!r:.60} in '{column}' is unreadable: {fault}.")
    # A response that was written elsewhere may never have seen the options' letters, and then gives the text.
    is_options_text = any((option.letter, option.text) == (gold, value) for option in record.options)
    return str(value) if is_options_text and not _LETTER.match(extract(entry.problem.response or "") or "") else gold
