"""Rows that hold a response: our traces, plain text, or the paper's `prompt`, `response`, `reward`."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from anabranch.core.problem import Problem
from anabranch.core.trace import Trace
from anabranch.data import Data, Row
from anabranch.data.cells import MISSING, Cells
from anabranch.data.graded import problem_columns, trace_of
from anabranch.data.reader import Reader, fingerprint
from anabranch.errors import AnabranchError
from anabranch.grading import gold_fault
from anabranch.grading.verdicts import TraceGrader

SIGNS = {"1": 1, "+1": 1, "true": 1, "0": -1, "-1": -1, "false": -1, "correct": 1, "wrong": -1, "no_answer": -1}


@dataclass
class Tally:
    """What a step did."""

    unit: str
    """What the counts count."""
    kept: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    """Further counts, such as positives and negatives."""

    def __str__(self) -> str:
        lines = [f"kept {self.kept:,} {self.unit}, dropped {self.dropped.total():,}"]
        lines += [f"  dropped {count:,}: {reason}" for reason, count in self.dropped.most_common()]
        return "\n".join([*lines, *(f"  {name}: {count:,}" for name, count in self.notes.items())])


class ProblemRow(NamedTuple):
    row: Row
    problem: Problem

    @property
    def group(self) -> bytes:
        """Ids may clash between files, so a problem is known by its text."""
        return fingerprint(self.problem.text)

    def gold(self, grader: TraceGrader) -> str | None:
        answer = self.problem.answer
        return None if answer is None or (grader.is_maths and gold_fault(answer)) else answer

    def to_grade(self, grader: TraceGrader) -> tuple[Trace, Problem]:
        problem = replace(self.problem, answer=self.gold(grader), response=None)
        return trace_of(self.row, self.problem.response or "", problem, whole=not grader.needs_gold), problem

    @property
    def sign(self) -> int | None:
        return sign_of(self.row.values, self.row.where)


def sign_of(columns: Mapping[str, Any], where: str) -> int | None:
    """+1 or -1 from a row's verdict, or else from a reward of 1/0 or +1/-1. None where it is unknown.

    The verdict comes first because a GRPO rollout's reward may be shaped.
    """
    cells = Cells(Row(dict(columns), where))
    if (verdict := cells.get("verdict")[1]) not in (MISSING, None, ""):
        return SIGNS.get(str(verdict))
    if (reward := cells.get("reward")[1]) in (MISSING, None, ""):
        return None
    if (sign := SIGNS.get(str(reward).lower().strip().removesuffix(".0"))) is None:
        raise AnabranchError(f"{where}: the reward is {reward!r:.40}, and offline RL takes 1/0 or +1/-1.")
    return sign


def read_candidates(sources: Iterable[Data], problems: Iterable[Problem] = ()) -> Iterator[ProblemRow]:
    """A response may be empty, but a source in which every one is has none.

    A row whose problem is among `problems` gets that one's other columns, which may hold what a file cannot.
    """
    extras = {problem.text: problem.extra for problem in problems}
    for data in sources:
        reader, any_response = Reader(data, "train"), False
        for row, problem in islice(reader.with_rows(), data.limit):
            any_response |= problem.response is not None
            yield ProblemRow(
                row, replace(problem, extra=extras.get(problem.text) or problem_columns(row, problem.extra))
            )
        reader.finish()
        if not any_response:
            raise reader.lacks("response", "a response")


def token_counter(tokenizer: str | Path | None) -> Callable[[ProblemRow], int]:
    """A trace knows its length. Other rows need a model's tokenizer, which is loaded when the first comes."""

    @cache
    def encoder() -> Callable[[str], list[int]]:
        from anabranch.model.loading import load_tokenizer

        return load_tokenizer(str(tokenizer)).encode

    def count(candidate: ProblemRow) -> int:
        if isinstance(known := candidate.row.values.get("total_tokens"), int):
            return known
        if tokenizer is None:
            raise AnabranchError(
                f"{candidate.row.where} has no total_tokens. Give --model, to count with its tokenizer."
            )
        return len(encoder()(candidate.problem.response or ""))

    return count
