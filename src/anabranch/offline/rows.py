"""Rows that hold a response: our traces, plain text, or the paper's `prompt`, `response`, `reward`."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from anabranch.core.problem import Problem
from anabranch.core.trace import Trace
from anabranch.data import Data
from anabranch.data.cells import cell, is_blank, scalar
from anabranch.data.entry import PROBLEM_KEY, Entry
from anabranch.data.reader import Reader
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


class Candidate(NamedTuple):
    entry: Entry
    group: str
    """The key of its problem. Ids may clash between files, so a problem is known by its content."""

    def gold(self, grader: TraceGrader) -> str | None:
        answer = self.entry.problem.answer
        return None if answer is None or (grader.is_maths and gold_fault(answer)) else answer

    def to_grade(self, grader: TraceGrader) -> tuple[Trace, Problem]:
        return self.entry.to_grade(self.gold(grader))

    @property
    def sign(self) -> int | None:
        return sign_of(self.entry)


def sign_of(entry: Entry) -> int | None:
    """+1 or -1 from a row's verdict, or else from a reward of 1/0 or +1/-1. None where it is unknown.

    The verdict comes first because a GRPO rollout's reward may be shaped.
    """
    columns = entry.row.values if entry.trace else entry.problem.extra
    if verdict := scalar(cell(columns, "verdict")):
        return SIGNS.get(verdict.lower())
    if is_blank(reward := cell(columns, "reward")):
        return None
    if (sign := SIGNS.get((scalar(reward) or "").lower().removesuffix(".0"))) is None:
        raise AnabranchError(f"{entry.row.where}: the reward is {reward!r:.40}, and offline RL takes 1/0 or +1/-1.")
    return sign


def read_candidates(
    sources: Iterable[Data], grader: TraceGrader | None = None, problems: Iterable[Problem] = ()
) -> Iterator[Candidate]:
    """A row may lack its response, but a source in which every row does is an error.

    `problems` are those that the rows were sampled from. They are distinct, and may hold what a file cannot.
    """
    sampled = {problem.id: problem for problem in problems}
    for data in sources:
        data = data.for_function(bool(sampled or (grader and not grader.needs_gold)))
        reader, any_response = Reader(data, "train"), False
        for entry in reader.up_to_limit():
            any_response |= entry.problem.response is not None
            if problem := sampled.get(entry.problem.id):
                entry = entry._replace(problem=replace(problem, response=entry.problem.response))
            if grader or data.same_if:
                yield Candidate(entry, entry.key(data.same_if).hex())
            else:  # A trace's `extra` is all about its problem, while a plain row's other columns may not be.
                stored = entry.row.values.get(PROBLEM_KEY)
                yield Candidate(entry, stored or entry.key("columns" if entry.trace else "prompt").hex())
        if not any_response:
            raise reader.lacks("response", "a response")


def token_counter(tokenizer: str | Path | None) -> Callable[[Candidate], int]:
    """A trace knows its length. Other rows need a model's tokenizer, which is loaded when the first comes."""

    @cache
    def encoder() -> Callable[[str], list[int]]:
        from anabranch.model.loading import load_tokenizer

        return load_tokenizer(str(tokenizer)).encode

    def count(candidate: Candidate) -> int:
        if isinstance(known := candidate.entry.row.values.get("total_tokens"), int):
            return known
        if tokenizer is None:
            raise AnabranchError(
                f"{candidate.entry.row.where} has no total_tokens. Give --model, to count with its tokenizer."
            )
        return len(encoder()(candidate.entry.problem.response or ""))

    return count
